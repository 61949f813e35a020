"""An Accelerate loop with a Monitor. The accelerator writes and loads the checkpoints.

resurge run --nproc-per-node=2 --checkpoints runs/accelerate with_accelerate.py
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn

from resurge import Monitor

DIRECTORY = Path("runs/accelerate")

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--save-every", type=int, default=200)
arguments = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available())
set_seed(0, device_specific=True)
model = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 1))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
start = max((int(path.name[5:]) for path in DIRECTORY.glob("step_*")), default=0)
if start:
    accelerator.load_state(DIRECTORY / f"step_{start}")

with Monitor(every=arguments.save_every) as monitor:
    for step in range(start, arguments.steps):
        inputs = torch.randn(32, 8, device=accelerator.device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if monitor.step(step + 1, loss=loss):
            path = accelerator.save_state(DIRECTORY / f"step_{step + 1}")
            monitor.saved(step + 1, path)
