"""Counts steps in a replicated tensor and a rank's own, and checks both after every restore.

It runs until a file called `finish` appears. Its arguments are the Checkpointer's, as JSON.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from resurge import Checkpointer

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
Path(f"pid-{rank}").write_text(str(os.getpid()))
options = {"directory": "checkpoints", "every": "1h"} | json.loads(next(iter(sys.argv[1:]), "{}"))
shared = {name: torch.zeros(1 << 19) for name in "abcd"}
own = {"count": torch.zeros(1 << 18), "rank": rank}

with Checkpointer(state={"shared": shared, "own": own}, **options) as checkpointer:
    step, finish = checkpointer.restore(), torch.zeros(())
    assert all(tensor.eq(step).all() for tensor in shared.values())
    assert own["count"].eq(step * (own["rank"] + 1)).all()
    while not finish:
        time.sleep(0.05)
        step += 1
        for tensor in shared.values():
            tensor += 1
        own["count"] += own["rank"] + 1
        dist.all_reduce(finish := torch.tensor(float(Path("finish").exists())))
        if rank == 0:
            os.write(1, f"step {step} of {size}\n".encode())
        checkpointer.step()
dist.destroy_process_group()
