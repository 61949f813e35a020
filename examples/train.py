"""A small transformer that learns sums from generated text, trained with DDP.

    python train.py                           one process
    resurge run --nproc-per-node=2 train.py   one machine
    resurge sbatch train.sbatch               a cluster

However often it is interrupted, it ends with the same weights.
"""

import argparse
import os
import random
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from resurge import Checkpointer

ALPHABET = "0123456789+= "
CONTEXT = 32


class Transformer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.tokens = nn.Embedding(len(ALPHABET), width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.1, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        hidden = self.tokens(tokens) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def generate_text() -> str:
    """Such as "12+7=19 40+41=81 ...". The Checkpointer restores each rank's RNG state."""
    pairs = ((random.randrange(50), random.randrange(50)) for _ in range(6))
    return "".join(f"{a}+{b}={a + b} " for a, b in pairs)[: CONTEXT + 1]


def loss_on_a_batch(model: nn.Module, device: torch.device) -> torch.Tensor:
    batch = [[ALPHABET.index(letter) for letter in generate_text()] for _ in range(8)]
    tokens = torch.tensor(batch, device=device)
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def train(options: argparse.Namespace, device: torch.device, rank: int) -> None:
    torch.manual_seed(rank)
    random.seed(rank)
    model = bare_model = Transformer().to(device)
    if dist.is_initialized():
        model = DistributedDataParallel(bare_model)
        # DDP rebuilds its buckets after the first backward pass, which changes the order of its
        # sums. One pass up front makes the first step after a resume exact too.
        loss_on_a_batch(model, device).backward()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    checkpointer = Checkpointer(
        options.directory, state, every=options.save_every, total_steps=options.steps
    )
    with checkpointer:
        for step in range(checkpointer.restore(), options.steps):
            started = time.monotonic()
            optimizer.zero_grad()
            loss = loss_on_a_batch(model, device)
            loss.backward()
            optimizer.step()
            schedule.step()
            time.sleep(max(0, started + options.step_seconds - time.monotonic()))
            if rank == 0:
                print(f"step {step + 1} loss {loss.item():.4f}", flush=True)
            checkpointer.step(loss=loss)
    if rank == 0:
        torch.save(bare_model.state_dict(), options.directory / "weights.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", type=Path, default=Path("runs/sums"))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--step-seconds", type=float, default=0, help="slow each step down to this")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there are GPUs")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available() and not options.cpu:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(options, device, int(os.environ.get("RANK", 0)))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
