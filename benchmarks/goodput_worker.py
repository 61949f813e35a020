"""Trains for benchmarks/goodput.py. Rank 0 appends each step and its end time to `steps`."""

import os
import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from train import Transformer, loss_on_a_batch

saver, step_seconds, save_every = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
rank = dist.get_rank()
Path(f"pid-{rank}").write_text(str(os.getpid()))
model = torch.nn.parallel.DistributedDataParallel(Transformer())
optimizer = torch.optim.AdamW(model.parameters())
step, checkpointer = 0, None


def state() -> dict[str, object]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def saved_steps() -> list[int]:
    return sorted(int(path.parent.name) for path in Path("checkpoints").glob("*/.metadata"))


if saver == "resurge":
    from resurge import Checkpointer

    kept = {"model": model, "optimizer": optimizer}
    checkpointer = Checkpointer("checkpoints", kept, every=save_every)
    step = checkpointer.restore()
else:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    if step := max(saved_steps(), default=0):
        dcp.load(loaded := state(), checkpoint_id=f"checkpoints/{step}")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

with checkpointer or nullcontext(), Path("steps").open("a", buffering=1) as step_log:
    while True:
        started = time.monotonic()
        optimizer.zero_grad()
        loss_on_a_batch(model, torch.device("cpu")).backward()
        optimizer.step()
        time.sleep(max(0, started + step_seconds - time.monotonic()))
        step += 1
        if rank == 0:
            step_log.write(f"{step} {time.monotonic()}\n")
        if checkpointer:
            checkpointer.step()
        elif step % save_every == 0:
            dcp.save(state(), checkpoint_id=f"checkpoints/{step}")
            for old in saved_steps()[:-3] if rank == 0 else ():
                shutil.rmtree(f"checkpoints/{old}")
