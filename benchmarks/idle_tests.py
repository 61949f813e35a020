"""How long a user's job waits for the nodes of an idle test, beside the wait without tests.

Each trial submits a job that needs all four nodes of a sandbox, and times it from sbatch to its
script's first line. With tests, it comes in the first seconds of one. The controller polls at its
default interval.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from resurge.sandbox.cluster import Sandbox
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import ControllerConfig


def seconds_to_start(sandbox: Sandbox, with_tests: bool) -> float:
    """Run one trial."""
    slurm, started = sandbox.slurm, sandbox.folder / "started"

    def test_runs() -> bool:
        return any(job.is_node_test and job.running for job in slurm.jobs())

    wait_until(lambda: all(job.ended or job.is_node_test for job in slurm.jobs()), "the last job")
    while True:
        wait_until(lambda: test_runs() == with_tests, "a test")
        time.sleep(random.uniform(0, ControllerConfig().poll_interval))
        if test_runs() == with_tests:
            break
    submitted = time.time()
    options = "--nodes=4", "--exclusive", "--output=/dev/null", f"--wrap=date +%s.%N >{started}"
    slurm.submit(options, cwd=sandbox.folder)
    text = wait_until(lambda: started.exists() and started.read_text(), "the job's start")
    started.unlink()
    return float(text) - submitted


def measure(with_tests: bool, trials: int) -> list[float]:
    """Run the trials of one setup in a new sandbox."""
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as folder:
        sandbox = Sandbox(Path(folder))
        sandbox.up(
            node_tests={"when_idle": with_tests, "interval": "1s"},
            controller={"poll_interval": f"{ControllerConfig().poll_interval:g}s"},
        )
        try:
            return [seconds_to_start(sandbox, with_tests) for _ in range(trials)]
        finally:
            sandbox.down()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=10)
    trials = parser.parse_args().trials
    print(f"From sbatch to the job's first line, on {os.cpu_count()} cores:")
    for name, with_tests in (("without tests", False), ("during a test", True)):
        times = measure(with_tests, trials)
        spread = f"({min(times):.1f} to {max(times):.1f})"
        print(f"{name}  median {statistics.median(times):4.1f} s {spread}", flush=True)


if __name__ == "__main__":
    main()
