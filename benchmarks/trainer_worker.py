"""A Hugging Face Trainer that resumes by itself, for benchmarks/launcher.py. It has no Resurge."""

import os
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

rank = int(os.environ["RANK"])
with Path("starts").open("a") as starts:
    starts.write("." * (rank == 0))
Path(f"pid-{rank}").write_text(str(os.getpid()))


class Record(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if rank == 0:
            with Path("steps").open("a") as record:
                record.write(f"{os.getpid()} {state.global_step} {time.monotonic()}\n")

    def on_save(self, args, state, control, **_):
        torch.distributed.barrier()  # so that a kill in mid-save costs torchrun no second start
        if rank == 0:
            Path("draft").write_text(f"output/checkpoint-{state.global_step}")
            Path("draft").replace("latest")


config = GPT2Config(vocab_size=256, n_positions=16, n_embd=64, n_layer=2, n_head=2)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (256, 16))]
arguments = TrainingArguments(
    "output", max_steps=10**6, save_steps=20, save_total_limit=3, use_cpu=True, disable_tqdm=True
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[Record()])
trainer.train(Path("latest").read_text() if Path("latest").exists() else None)
