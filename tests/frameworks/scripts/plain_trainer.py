"""A script on the Hugging Face Trainer that knows nothing of Resurge, and never resumes."""

import sys

import torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments, set_seed

set_seed(0)
config = GPT2Config(vocab_size=256, n_positions=16, n_embd=64, n_layer=2, n_head=2)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (88, 16))]
arguments = TrainingArguments(
    "output",
    max_steps=int(sys.argv[1]),
    save_steps=5,
    save_total_limit=2,
    per_device_train_batch_size=4,
    use_cpu=True,
    disable_tqdm=True,
)
Trainer(AutoModelForCausalLM.from_config(config), arguments, train_dataset=rows).train()
