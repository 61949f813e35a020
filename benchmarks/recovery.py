"""Time to recover from a dead GPU: Resurge beside a plain `scontrol requeue` of the same job.

Each trial starts a new sandbox, trains examples/train.sbatch to step 30, gives one of its GPUs
XID 79, and times the way to the next finished step.

The plain requeue is given every advantage: a person who sees the fault at once, and drains the
node and requeues the job without a moment's delay.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from resurge.sandbox.cluster import Sandbox
from resurge.sandbox.demo import ExampleRun

PEER = "plain `scontrol requeue`"
WAYS = ("Resurge, job from `resurge sbatch`", "Resurge, job from `sbatch`", PEER)


def seconds_to_recover(way: str) -> float:
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as folder:
        sandbox = Sandbox(Path(folder, "sandbox"))
        sandbox.up(bare=way == PEER)
        try:
            run = ExampleRun(sandbox, Path(folder, "run"))
            run.submit(steps=10_000, step_seconds=0.1, plain=way != WAYS[0])
            run.await_step(30)
            fault = run.fail_gpu()
            if way == PEER:
                run.command("scontrol", "requeue", run.first_job)
                sandbox.slurm.update_node(fault.node, State="DRAIN", Reason="XID 79")
            return run.await_recovery(fault, timeout=400).time - fault.time
        finally:
            sandbox.down()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=3)
    trials = parser.parse_args().trials

    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    for trial in range(1, trials + 1):
        for way in WAYS:
            seconds[way].append(seconds_to_recover(way))
            print(f"trial {trial}: {seconds[way][-1]:6.1f} s  {way}", flush=True)

    print(f"\nFrom XID 79 (simulated) to the next finished step, on {os.cpu_count()} cores:")
    peer = statistics.median(seconds[PEER])
    for way, times in seconds.items():
        median = statistics.median(times)
        spread = f"({min(times):.1f} to {max(times):.1f})"
        print(f"{way:36} median {median:6.1f} s {spread:18} 1/{peer / median:.1f} of the peer")


if __name__ == "__main__":
    main()
