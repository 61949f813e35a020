"""The share of time spent on steps that were kept, with one fault every 30 s.

The example's model trains on four ranks and two nodes of a sandbox. Every way meets the same faults
at the same times. One that falls due while nothing trains finds nothing to strike, which favours
the ways that are slow to come back. So does the plain requeue's person, who acts at once.
"""

import argparse
import os
import random
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from resurge.sandbox.cluster import Sandbox
from resurge.sandbox.demo import ExampleRun
from resurge.sandbox.faults import inject, repair
from resurge.sandbox.layout import free_ports

WORKER = Path(__file__).with_name("goodput_worker.py")
FAULT_SECONDS, STEP_SECONDS = 30, 0.2
# Near Young and Daly's optimum for dcp.save, which takes about 0.15 s here.
SAVE_EVERY = 12
RANKS = 4
# At this rate of faults, Resurge would rightly conclude that something else is wrong.
NO_LIMITS = {
    "breaker": {"max_drains": 1000, "drains_to_hold_a_job": 1000},
    "recovery": {"max_faults": 1000},
}


class Way(NamedTuple):
    fault: str
    name: str
    is_ours: bool = False
    is_requeued: bool = False


KILL, XID = "a killed worker", "XID 79 (simulated)"
WAYS = (
    Way(KILL, "Resurge, in place", is_ours=True),
    Way(KILL, "torchrun, in place"),
    Way(KILL, "torchrun, plain requeue", is_requeued=True),
    Way(XID, "Resurge, resubmitted", is_ours=True),
    Way(XID, "torchrun, plain requeue", is_requeued=True),
)


def batch_script(way: Way) -> str:
    launcher, saver = "resurge run", "resurge"
    if not way.is_ours:
        meeting = f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{next(free_ports())}"
        flags = f"--nnodes=2 --nproc-per-node=2 --max-restarts={0 if way.is_requeued else 1000}"
        launcher, saver = f"torchrun {flags} {meeting} --local-addr=127.0.0.1", "dcp"
    return f"""\
#!/bin/sh
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=2 --cpus-per-task=2
export OMP_NUM_THREADS=1 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
srun {launcher} {WORKER.name} {saver} {STEP_SECONDS} {SAVE_EVERY}
"""


def steps(run: ExampleRun) -> list[tuple[int, float]]:
    with suppress(FileNotFoundError):
        lines = (run.folder / "steps").read_text().split("\n")[:-1]
        return [(int(step), float(end)) for step, end in map(str.split, lines)]
    return []


def strike(run: ExampleRun, way: Way, rank: int) -> str:
    """Return the node that was struck, if the job was training."""
    job = next((job for job in run.sandbox.slurm.jobs() if job.running), None)
    if job is None or steps(run)[-1][1] < time.monotonic() - 2:
        return ""
    worker = psutil.Process(int((run.folder / f"pid-{rank}").read_text()))
    node = worker.environ()["SLURMD_NODENAME"]
    if way.fault == XID:
        inject(run.sandbox, node, "xid:79", gpu=rank % 2)
    else:
        worker.kill()
    if way.is_requeued:
        run.command("scontrol", "requeue", str(job.id))
    return node


def share_of_time_kept(run: ExampleRun, way: Way, faults: int) -> tuple[float, int]:
    """And how many faults struck. Each comes at a random moment in the first third of its turn."""
    shutil.copy(WORKER, run.folder)
    (run.folder / "job.sh").write_text(batch_script(way))
    run.sbatch("job.sh", plain=not way.is_ours)
    first_step, start = run.wait(lambda: steps(run)[2 * SAVE_EVERY :], "training")[0]
    dice, struck = random.Random(0), 0
    for turn in range(faults):
        begin = start + turn * FAULT_SECONDS
        sleep_until(begin + dice.uniform(0, FAULT_SECONDS / 3))
        node = strike(run, way, dice.randrange(RANKS))
        struck += bool(node)
        sleep_until(begin + FAULT_SECONDS * 2 / 3)
        if node and way.fault == XID:
            repair(run.sandbox, node)
    sleep_until(end := start + faults * FAULT_SECONDS)
    done = [step for step in steps(run) if step[1] <= end]
    last_step, last_end = done[-1]
    if last_end < end - 2:  # it is down, and would go on from its last save
        last_step -= last_step % SAVE_EVERY
    return (last_step - first_step) * STEP_SECONDS / (end - start), struck


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def trial(way: Way, faults: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as folder:
        sandbox = Sandbox(Path(folder, "sandbox"))
        sandbox.up(bare=not way.is_ours)
        try:
            sandbox.configure(**NO_LIMITS)
            return share_of_time_kept(ExampleRun(sandbox, Path(folder, "run")), way, faults)
        finally:
            sandbox.down()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=8)
    faults = parser.parse_args().faults
    print(f"Time spent on steps that were kept, over {faults} faults, on {os.cpu_count()} cores:")
    for way in WAYS:
        share, struck = trial(way, faults)
        print(f"{way.fault:20} {way.name:24} {share:6.1%}  {struck} struck", flush=True)


if __name__ == "__main__":
    main()
