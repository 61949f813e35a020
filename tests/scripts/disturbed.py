"""Trains with a framework: awaits a preemption at step 2, and loses a rank after step 3's save.

Then it trains once more, undisturbed and without Resurge, and leaves both results.
"""

import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

import resurge
from ckpt.ipc import own_status_block

script, callback_name, options = sys.argv[1:]
train, options = importlib.import_module(script).train, json.loads(options)
rank, last_rank = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
callback = getattr(resurge, callback_name)("checkpoints", every=3, snapshot_every="1h")
with Path("run-ids").open("a") as file:  # as a tracker would ask, before the process group
    print(callback.run_id, file=file)


def on_step(step):
    if step == 2 and not Path("checkpoints/step_2").exists():
        Path(f"waiting-{rank}").touch()
        while not (own_status_block().signal or own_status_block().exit_requested):
            time.sleep(0.05)
    if step == 4 and rank == last_rank and not Path("killed").exists():
        while not Path("checkpoints/step_3/manifest.json").exists():
            time.sleep(0.05)
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


results = train([callback], on_step, **options), train([], **options)
if rank == 0:
    torch.save(results, "results.pt")
