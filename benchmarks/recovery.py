"""Time to recover from a dead GPU: Resurge beside a plain `scontrol requeue` of the same job.

Each trial starts a new sandbox, trains examples/train.sbatch to step 30, gives one of its GPUs
XID 79, and measures the time to the next finished step.

The plain requeue is given every advantage: a person who sees the fault at once, and drains the
node and requeues the job without a moment's delay. Where Slurm has --requeue=expedite (25.11 and
later), the same person also requeues a job that was submitted with it.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from resurge.sandbox.cluster import Sandbox
from resurge.sandbox.demo import ExampleRun
from resurge.sandbox.layout import find_program

BASELINE = "plain `scontrol requeue`"
EXPEDITED = "the same, with --requeue=expedite"
SETUPS = ("Resurge, job from `resurge sbatch`", "Resurge, job from `sbatch`", BASELINE)


def has_expedited_requeue() -> bool:
    """Return whether the installed Slurm has it."""
    version = subprocess.check_output([find_program("slurmd"), "-V"], text=True)
    return tuple(map(int, re.findall("[0-9]+", version)[:2])) >= (25, 11)


def expedite(run: ExampleRun) -> None:
    """Allow expedited requeues on the run's cluster, and have its script ask for one."""
    with (run.sandbox.folder / "slurm.conf").open("a") as conf:
        conf.write("SlurmctldParameters=enable_expedited_requeue\n")
    run.command("scontrol", "reconfigure")
    script = run.folder / "train.sbatch"
    script.write_text(script.read_text().replace("#SBATCH ", "#SBATCH --requeue=expedite ", 1))


def seconds_to_recover(setup: str) -> float:
    """Run one trial, and return the seconds from the fault to the next finished step."""
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as folder:
        sandbox = Sandbox(Path(folder, "sandbox"))
        is_by_hand = setup in (BASELINE, EXPEDITED)
        sandbox.up(bare=is_by_hand)
        try:
            run = ExampleRun(sandbox, Path(folder, "run"))
            if setup == EXPEDITED:
                expedite(run)
            run.submit(steps=10_000, step_seconds=0.1, plain=setup != SETUPS[0])
            run.await_step(30)
            fault = run.fail_gpu()
            if is_by_hand:
                run.command("scontrol", "requeue", run.first_job)
                sandbox.slurm.update_node(fault.node, State="DRAIN", Reason="XID 79")
            return run.await_recovery(fault, timeout=400).time - fault.time
        finally:
            sandbox.down()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=3)
    trials = parser.parse_args().trials

    setups = [*SETUPS, EXPEDITED] if has_expedited_requeue() else SETUPS
    seconds: dict[str, list[float]] = {setup: [] for setup in setups}
    for trial in range(1, trials + 1):
        for setup in setups:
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
