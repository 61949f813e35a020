"""The controller at scale: one pass over a big cluster, and a burst of failed jobs.

The pass reads a real slurmctld, whose nodes and jobs benchmarks/big_cluster.py generates. Its peer
is Slurm's own `squeue` and `sinfo`, printing their usual tables. The burst is real throughout.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from big_cluster import big_cluster

from requeue.controller.loop import Controller
from resurge.sandbox.cluster import Sandbox
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import Config
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm

PASSES = 7


def time_passes(config: Config) -> tuple[list[float], set[int]]:
    """Return each pass's seconds and its reads of Slurm. Run it in a process of its own."""
    log.setLevel("ERROR")
    commands: list[str] = []
    sys.addaudithook(lambda event, args: event == "subprocess.Popen" and commands.append(args[0]))
    controller, seconds, reads = Controller(config), [], set()
    for _ in range(PASSES):
        commands.clear()
        start = time.perf_counter()
        controller.run_once()
        seconds.append(time.perf_counter() - start)
        reads.add(sum(Path(command).name in ("squeue", "sinfo") for command in commands))
        time.sleep(config.controller.poll_interval)
    return seconds, reads


def megabytes(process: psutil.Process) -> float:
    """Return the memory of a process and its children: squeue, sinfo and the batches."""
    total = process.memory_info().rss
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if child.cmdline() != process.cmdline():  # else it has yet to exec, and shares it all
                total += child.memory_info().rss
    return total / 1e6


def scale(nodes: int, jobs: int) -> float:
    """Measure passes over a cluster of this size, and return their median seconds."""
    with big_cluster(nodes, jobs) as config:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            process = psutil.Process(pool.submit(os.getpid).result())
            passes, peak = pool.submit(time_passes, config), 0.0
            while not passes.done():
                peak = max(peak, megabytes(process))
                time.sleep(0.05)
            seconds, reads = passes.result()
        slurm, peer = Slurm(config.slurm), []
        for _ in range(PASSES):
            start = time.perf_counter()
            slurm.run("squeue", "--states=all", "--array"), slurm.run("sinfo")
            peer.append(time.perf_counter() - start)
    median = statistics.median(seconds)
    print(
        f"{nodes:6} nodes, {jobs:6} jobs: a pass in {median:.2f} s (at most {max(seconds):.2f}), "
        f"{median / statistics.median(peer):.1f} times plain squeue and sinfo; "
        f"reads of Slurm: {sorted(reads)}; at most {peak:.0f} MB with its children",
        flush=True,
    )
    return median


def burst(count: int) -> None:
    """Time the recovery of jobs that have all failed. Half are resubmitted, and half requeued."""
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as folder:
        sandbox = Sandbox(Path(folder, "sandbox"))
        sandbox.up(bare=True)
        try:
            _burst(sandbox, Path(folder), count)
        finally:
            sandbox.down()


def _burst(sandbox: Sandbox, folder: Path, count: int) -> None:
    slurm, options = sandbox.slurm, {"cwd": folder, "env": sandbox.environment}
    with (sandbox.folder / "slurm.conf").open("a") as conf:
        conf.write("MinJobAge=3600\n")  # submitting them takes longer than the default
    slurm.run("scontrol", "reconfigure")
    (folder / "job.sh").write_text(
        "#!/bin/sh\n#SBATCH --comment=resurge --output=/dev/null\necho >>$SLURM_JOB_NAME.starts\n"
        "[ $(wc -l <$SLURM_JOB_NAME.starts) = 1 ] && kill -9 $$\nexit 0\n"
    )
    for number in range(count):
        sbatch = ["resurge", "sbatch"][number % 2 :]
        subprocess.run([*sbatch, "--quiet", f"-J{number}", "job.sh"], check=True, **options)
    wait_until(lambda: all(job.ended for job in slurm.jobs()), "all to fail", 1800)
    slurm.run("scontrol", "update", "PartitionName=main", "State=DOWN")  # to time Resurge alone

    def waiting() -> int:
        time.sleep(0.5)
        return sum(job.state == "PENDING" and not job.held_by_user for job in slurm.jobs())

    start = time.perf_counter()
    controller = psutil.Popen(["resurge", "controller"], stderr=subprocess.DEVNULL, **options)
    try:
        wait_until(lambda: waiting() >= count, "all to be back in the queue", 1800)
        seconds = time.perf_counter() - start
        slurm.run("scontrol", "update", "PartitionName=main", "State=UP")
        wait_until(lambda: all(job.ended for job in slurm.jobs()), "all to finish", 1800)
    finally:
        controller.terminate()
    starts = [len((folder / f"{number}.starts").read_text()) for number in range(count)]
    print(
        f"A burst of {count} failed jobs: all back in the queue after {seconds:.0f} s; "
        f"{starts.count(2)} ran once more, {starts.count(1)} were lost, "
        f"{sum(number > 2 for number in starts)} were duplicated"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=12_500, help="0 leaves the pass out")
    parser.add_argument("--jobs", type=int, default=50_000)
    parser.add_argument("--burst", type=int, default=1000, help="0 leaves it out")
    options = parser.parse_args()
    print(f"On {os.cpu_count()} cores. slurmctld is real; the pass's nodes and jobs are generated.")
    if options.nodes:
        tenth = scale(options.nodes // 10, options.jobs // 10)
        ratio = scale(options.nodes, options.jobs) / tenth
        print(f"Ten times the size takes {ratio:.1f} times as long")
    if options.burst:
        burst(options.burst)


if __name__ == "__main__":
    main()
