"""A training with the Hugging Face Trainer, whose weights depend on every random stream."""

import itertools
import os

import torch
import transformers
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments


class OnStep(transformers.TrainerCallback):
    def __init__(self, on_step):
        self.on_step = on_step

    def on_step_end(self, args, state, control, **_):
        self.on_step(state.global_step)


def mask_at_random(rows):
    tokens = torch.tensor([row["input_ids"] for row in rows])
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.3), "labels": tokens}


class Shifted(list):
    """Rows that depend on the epoch which the loader announces."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__((index + self.epoch) % len(self))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return itertools.cycle(self.rows)


def build_llava():
    """`save_pretrained` gives its weights other names than they have in the model."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=64, num_attention_heads=1, **sizes),
        vision_config=transformers.CLIPVisionConfig(image_size=32, num_attention_heads=1, **sizes),
    )
    return transformers.LlavaForConditionalGeneration(config)


def build_model(name):
    if name == "llava":
        return build_llava()
    if name is None:
        config = GPT2Config(vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        return AutoModelForCausalLM.from_config(config)
    model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    model.transformer.h[-1].attn.requires_grad_()
    return model


def build(callbacks=(), *, name=None, rows=7, dataset=list, **options):
    """`rows` is for each rank."""
    transformers.set_seed(0)
    usual = {
        "output_dir": "output",
        "num_train_epochs": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "logging_strategy": "no",
    }
    arguments = TrainingArguments(
        use_cpu=True, per_device_train_batch_size=1, disable_tqdm=True, **usual | options
    )
    tokens = torch.randint(64, (rows * int(os.environ.get("WORLD_SIZE", 1)), 4))
    data = [{"input_ids": row} for row in tokens.tolist()]
    model = build_model(name)
    return Trainer(
        model, arguments, mask_at_random, dataset(data), data[:1], callbacks=list(callbacks)
    )


def train(callbacks, on_step=id, **options):
    """Return the weights."""
    trainer = build([OnStep(on_step), *callbacks], **options)
    torch.rand(trainer.args.process_index)
    trainer.train(callbacks[0].checkpoint_for(trainer) if callbacks else None)
    return trainer.model.state_dict()


def own_saves(folder):
    return {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 3}


BY_LENGTH = (
    {"train_sampling_strategy": "group_by_length"}
    if hasattr(TrainingArguments, "train_sampling_strategy")
    else {"group_by_length": True}
)
VARIANTS = [
    {**BY_LENGTH, "eval_strategy": "steps", "eval_steps": 3},
    {"dataloader_num_workers": 1, "save_only_model": True, "save_total_limit": 1},
    {"dataset": Shifted},
    {"dataset": Stream, "max_steps": 5},
    {"name": "llava", "max_steps": 3, "eval_strategy": "no"},  # it ends within an epoch
]
