"""Counts steps on every rank until a file called `finish` appears, or fails as its flags say."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from resurge import Checkpointer

parser = argparse.ArgumentParser()
parser.add_argument("--bug-at", type=int)
parser.add_argument("--segfault-at", type=int)
parser.add_argument("--directory", default="checkpoints")
options = parser.parse_args()

if "RANK" in os.environ:
    dist.init_process_group("gloo")
rank, last_rank = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)) - 1
Path(f"pid-{rank}").write_text(str(os.getpid()))
state = {"count": torch.zeros(())}

with Checkpointer(options.directory, {"state": state}, every=10) as checkpointer:
    step = checkpointer.restore()
    finish = torch.zeros(())
    while not finish:
        assert state["count"] == step
        step += 1
        state["count"] += 1
        if rank == last_rank and step == options.bug_at:
            raise KeyError("labels")
        if rank == last_rank and step == options.segfault_at:
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(0.05)
        finish = torch.tensor(float(Path("finish").exists()))
        if dist.is_initialized():
            dist.all_reduce(finish)
        if rank == 0:
            os.write(1, f"step {step}\n".encode())
        checkpointer.step()
if dist.is_initialized():
    dist.destroy_process_group()
