"""Training that can lose and gain nodes, and still takes the same steps.

    resurge sbatch elastic.sbatch

The global batch and the learning rate depend only on the step. With fewer ranks, each accumulates
more micro-batches. Only the order of floating-point sums differs between world sizes.
"""

import argparse
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from resurge import Checkpointer, GlobalBatches

SAMPLES, BATCH_SIZE, MICRO_BATCH_SIZE = 10_000, 96, 16


def train(directory: str, steps: int, device: torch.device) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 8)
    targets = inputs.sin().sum(1, keepdim=True)
    network = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 1)).to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batches = GlobalBatches(SAMPLES, batch_size=BATCH_SIZE, micro_batch_size=MICRO_BATCH_SIZE)

    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    flops = 6 * sum(parameter.numel() for parameter in model.parameters()) * BATCH_SIZE
    with Checkpointer(directory, state, every=200, flops_per_step=flops) as checkpointer:
        for step in range(checkpointer.restore(), steps):
            optimizer.zero_grad()
            micro_batches = batches.at(step)
            for batch in micro_batches:
                with nullcontext() if batch is micro_batches[-1] else model.no_sync():
                    outputs = model(inputs[batch.indices].to(device))
                    loss = nn.functional.mse_loss(outputs, targets[batch.indices].to(device))
                    (loss * batch.weight).backward()
            optimizer.step()
            schedule.step()
            checkpointer.step(loss=loss)
            if (step + 1) % 100 == 0 and dist.get_rank() == 0:
                with checkpointer.phase("eval"), torch.no_grad():
                    error = nn.functional.mse_loss(network(inputs.to(device)).cpu(), targets)
                print(f"step {step + 1} on {dist.get_world_size()} ranks: error {error:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", default="runs/elastic")
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options.directory, options.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
