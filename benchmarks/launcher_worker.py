"""The training script of benchmarks/launcher.py. Rank 0 records each step's end in `steps`."""

import math
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

saver, width = sys.argv[1], int(sys.argv[2])
rank, device = int(os.environ["RANK"]), os.environ.get("BENCHMARK_DEVICE", "cpu")
with Path("starts").open("a") as starts:
    starts.write("." * (rank == 0))
dist.init_process_group("gloo")
Path(f"pid-{rank}").write_text(str(os.getpid()))
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
model = nn.parallel.DistributedDataParallel(network.to(device))
optimizer = torch.optim.AdamW(model.parameters())
state, step, checkpointer = {"model": model, "optimizer": optimizer}, 0, None

if saver not in ("torch.save", "never"):
    from ckpt.storage import save_interval
    from resurge import Checkpointer

    if saver == "no snapshots":  # their cost is the checkpoint benchmark's subject
        save_interval.SHORTEST_SNAPSHOT_SECONDS = math.inf
    checkpointer = Checkpointer("checkpoints", state, every="1h")
    step = checkpointer.restore()
elif Path("state.pt").exists():
    step, saved = torch.load("state.pt")
    for name, item in state.items():
        item.load_state_dict(saved[name])

with checkpointer or nullcontext(), Path("steps").open("a", buffering=1) as record:
    while True:
        optimizer.zero_grad()
        model(torch.randn(width, width, device=device)).square().mean().backward()
        optimizer.step()
        step += 1
        if rank == 0:
            record.write(f"{os.getpid()} {step} {time.monotonic()}\n")
        if checkpointer:
            checkpointer.step()
        elif saver == "torch.save" and rank == 0 and step % 100 == 0:
            torch.save((step, {name: item.state_dict() for name, item in state.items()}), "draft")
            Path("draft").replace("state.pt")
