"""DeepSpeed's ZeRO with a Monitor. The engine writes and loads the checkpoints.

resurge run --nproc-per-node=2 --checkpoints runs/deepspeed with_deepspeed.py --zero-stage=3
"""

import argparse

import deepspeed
import torch
from torch import nn

from resurge import Monitor

DIRECTORY = "runs/deepspeed"

parser = argparse.ArgumentParser()
parser.add_argument("--zero-stage", type=int, default=2)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--save-every", type=int, default=200)
arguments = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 1))
buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3),
    config={
        "train_micro_batch_size_per_gpu": 32,
        "zero_optimization": {"stage": arguments.zero_stage, **buckets},
    },
)
engine.load_checkpoint(DIRECTORY)

with Monitor(every=arguments.save_every) as monitor:
    for step in range(engine.global_steps, arguments.steps):
        torch.manual_seed(step * engine.world_size + engine.global_rank)
        inputs = torch.randn(32, 8, device=engine.device)
        loss = nn.functional.mse_loss(engine(inputs), inputs.sin().sum(1, keepdim=True))
        engine.backward(loss)
        engine.step()
        if monitor.step(step + 1, loss=loss):
            engine.save_checkpoint(DIRECTORY)
            monitor.saved(step + 1, f"{DIRECTORY}/global_step{step + 1}")
