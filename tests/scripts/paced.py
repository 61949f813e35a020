"""Takes 1,000 steps whose loss is 1 / step. It waits after step N while a file hold-N exists."""

import os
import time
from pathlib import Path

import torch.distributed as dist

from resurge import Checkpointer

dist.init_process_group("gloo")
Path(f"pid-{dist.get_rank()}").write_text(str(os.getpid()))
options = {"every": 100, "snapshot_every": "1h", "total_steps": 1000}
with Checkpointer("checkpoints", {"state": {}}, **options) as checkpointer:
    for step in range(checkpointer.restore() + 1, 1001):
        dist.barrier()
        if dist.get_rank() == 0:
            os.write(1, f"step {step}\n".encode())
        checkpointer.step(1 / step)
        while Path(f"hold-{step}").exists():
            time.sleep(0.05)
dist.destroy_process_group()
