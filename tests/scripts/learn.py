"""DDP training until a file called `finish` appears. Other files make it go wrong.

`deadlock-<rank>` and `evaluate-<rank>` act once. `slow-<rank or node>` holds while it is there.
Each step reads $DATA_URL, if that is set. With $SNAPSHOT_STEPS, snapshots replace most saves.
"""

import os
import sys
import threading
import time
import urllib.request
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from resurge import Checkpointer, GlobalBatches


def learn(directory, dropout, last_step=None):
    """Train. With `last_step`, stop there, and inject no faults."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    inputs, targets = torch.randn(2, 100, 4).double()
    bare = nn.Sequential(
        nn.Linear(4, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 4)
    ).double()
    model = nn.parallel.DistributedDataParallel(bare, find_unused_parameters=True)
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    batches = GlobalBatches(100, batch_size=10, micro_batch_size=5)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    pace = int(os.environ.get("SNAPSHOT_STEPS", 0))
    every = 1000 if last_step or pace else 20
    with Checkpointer(directory, state, every=every, snapshot_every=pace or "auto") as checkpointer:
        step, finish = checkpointer.restore(), torch.zeros(())
        while not finish:
            if not last_step:
                misbehave(rank, checkpointer)
            optimizer.zero_grad()
            for indices, weight in batches.at(step):
                (
                    nn.functional.mse_loss(model(inputs[indices]), targets[indices]) * weight
                ).backward()
            optimizer.step()
            schedule.step()
            step += 1
            finish = torch.tensor(
                float(step == last_step if last_step else Path("finish").exists())
            )
            dist.all_reduce(finish)
            if rank == 0 and not last_step:
                os.write(1, f"step {step} of {dist.get_world_size()}\n".encode())
            checkpointer.step()
    return step, bare.state_dict()


def misbehave(rank, checkpointer):
    node = os.environ.get("SLURMD_NODENAME")
    time.sleep(0.4 if Path(f"slow-{rank}").exists() or Path(f"slow-{node}").exists() else 0.08)
    if url := os.environ.get("DATA_URL"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()
    if (trigger := Path(f"deadlock-{rank}")).exists():
        trigger.unlink()
        wait_for_nobody()
    if (trigger := Path(f"evaluate-{rank}")).exists():
        with checkpointer.phase("eval"):
            time.sleep(float(trigger.read_text()))
        trigger.unlink()


def wait_for_nobody():
    lock = threading.Lock()
    with lock:
        lock.acquire()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    Path(f"pid-{dist.get_rank()}").write_text(str(os.getpid()))
    result = learn("checkpoints", dropout=float(next(iter(sys.argv[1:]), 0.1)))
    if dist.get_rank() == 0:
        torch.save(result, "result.pt")
    dist.destroy_process_group()
