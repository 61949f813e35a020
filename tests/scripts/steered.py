"""Counts steps, from the checkpoint that --resume-from names, until --steps or a file `finish`."""

import argparse
import os
import time
from pathlib import Path

from resurge import Checkpointer

parser = argparse.ArgumentParser()
parser.add_argument("--resume-from")
parser.add_argument("--steps", type=int, default=1_000_000)
parser.add_argument("--note", default="")
args = parser.parse_args()
Path("pid-0").write_text(str(os.getpid()))
log = {"notes": []}

with Checkpointer("checkpoints", {"log": log}, every=5, snapshot_every=1) as checkpointer:
    step = checkpointer.restore(args.resume_from)
    print(f"from step {step} with [{args.note}]", flush=True)
    assert len(log["notes"]) == step
    while step < args.steps and not Path("finish").exists():
        time.sleep(0.02)
        step += 1
        log["notes"].append(args.note)
        print(f"step {step} of 1", flush=True)
        checkpointer.step()
