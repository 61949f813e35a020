"""The training script of benchmarks/restore.py: 1 GiB of replicated weights and AdamW state.

Rank 0 records each step's end in `steps`. Its arguments are how to save, the least length of a
step in seconds, and the Checkpointer's arguments as JSON.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

LAYERS, WIDTH = 98, 955  # with AdamW's two moments, 588 tensors

saver, step_seconds, options = sys.argv[1], float(sys.argv[2]), json.loads(sys.argv[3])
dist.init_process_group("gloo")
rank = dist.get_rank()
Path(f"pid-{rank}").write_text(str(os.getpid()))
is_new = not Path("steps").stat().st_size
with torch.device("meta"):  # as large models are built, so that a restart initialises nothing
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
layers.to_empty(device="cpu")
torch.manual_seed(0)
for layer in layers if is_new else ():
    layer.reset_parameters()
optimizer = torch.optim.AdamW(layers.parameters(), lr=1e-5, fused=True)
step, checkpointer = 0, None


def train(trained: nn.ModuleList) -> None:
    """Take a step. Only a GPU could train all layers in the time of a typical one."""
    optimizer.zero_grad()
    batch = torch.ones(4, WIDTH)
    for each in trained:
        batch = batch + 0.1 * each(batch).tanh()
    batch.square().mean().backward()
    dist.all_reduce(trained[0].bias.grad)
    optimizer.step()


def state() -> dict[str, object]:
    return dict(zip(("model", "optimizer"), get_state_dict(layers, optimizer), strict=True))


def saved_steps() -> list[int]:
    return sorted(int(path.parent.name) for path in Path("checkpoints").glob("*/.metadata"))


if saver == "resurge":
    from ckpt.ipc import own_status_block
    from resurge import Checkpointer

    checkpointer = Checkpointer("checkpoints", {"model": layers, "optimizer": optimizer}, **options)
    step = checkpointer.restore()
else:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    if step := max(saved_steps(), default=0):
        dcp.load(loaded := state(), checkpoint_id=f"checkpoints/{step}")
        set_state_dict(
            layers,
            optimizer,
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizer"],
        )

with Path("steps").open("a", buffering=1) as record:
    while True:
        started = time.monotonic()
        train(layers[:1] if step else layers)
        time.sleep(max(0, started + step_seconds - time.monotonic()))
        step += 1
        if rank == 0:
            record.write(f"{os.getpid()} {step} {time.monotonic()}\n")
        if checkpointer:
            checkpointer.step()
            if rank == 0:
                Path("cost").write_text(str(own_status_block().snapshot_cost))
        elif step % options["every"] == 0:
            dcp.save(state(), checkpoint_id=f"checkpoints/{step}")
            for old in saved_steps()[:-2] if rank == 0 else ():
                shutil.rmtree(f"checkpoints/{old}")
