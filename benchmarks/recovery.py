"""Time to recover from a dead GPU: Resurge beside a plain `scontrol requeue` of the same job.

Each trial starts a new sandbox, trains examples/train.sbatch to step 30, gives one of its GPUs
XID 79, and measures the time to the next finished step.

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

BASELINE = "plain `scontrol requeue`"
SETUPS = ("Resurge, job from `resurge sbatch`", "Resurge, job from `sbatch`", BASELINE)


def seconds_to_recover(setup: str) -> float:
    """Run one trial, and return the seconds from the fault to the next finished step."""
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as folder:
        sandbox = Sandbox(Path(folder, "sandbox"))
        sandbox.up(bare=setup == BASELINE)
        try:
            run = ExampleRun(sandbox, Path(folder, "run"))
            run.submit(steps=10_000, step_seconds=0.1, plain=setup != SETUPS[0])
            run.await_step(30)
            fault = run.fail_gpu()
            if setup == BASELINE:
                run.command("scontrol", "requeue", run.first_job)
                sandbox.slurm.update_node(fault.node, State="DRAIN", Reason="XID 79")
            return run.await_recovery(fault, timeout=400).time - fault.time
        finally:
            sandbox.down()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=3)
    trials = parser.parse_args().trials

    seconds: dict[str, list[float]] = {setup: [] for setup in SETUPS}
    for trial in range(1, trials + 1):
        for setup in SETUPS:
            seconds[setup].append(seconds_to_recover(setup))
            print(f"trial {trial}: {seconds[setup][-1]:6.1f} s  {setup}", flush=True)

    print(f"\nFrom XID 79 (simulated) to the next finished step, on {os.cpu_count()} cores:")
    baseline = statistics.median(seconds[BASELINE])
    for setup, times in seconds.items():
        median = statistics.median(times)
        share = f"1/{baseline / median:.1f} of the baseline"
        spread = f"({min(times):.1f} to {max(times):.1f})"
        print(f"{setup:36} median {median:6.1f} s {spread:18} {share}")


if __name__ == "__main__":
    main()
