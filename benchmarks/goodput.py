"""Measures goodput, the share of time spent on steps that were kept, with a fault every 30 s.

The example's model trains on four ranks and two nodes of a sandbox. Every setup gets the same
faults at the same times. A fault that is due while nothing trains is skipped, which favours the
setups that recover slowly. So does the plain requeue, which is issued without any delay.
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


class Setup(NamedTuple):
    """Pairs a fault with a way of recovering from it."""

    fault: str
    name: str
    uses_resurge: bool = False
    is_requeued: bool = False


KILL, XID = "a killed worker", "XID 79 (simulated)"
SETUPS = (
    Setup(KILL, "Resurge, in place", uses_resurge=True),
    Setup(KILL, "torchrun, in place"),
    Setup(KILL, "torchrun, plain requeue", is_requeued=True),
    Setup(XID, "Resurge, resubmitted", uses_resurge=True),
    Setup(XID, "torchrun, plain requeue", is_requeued=True),
)


def batch_script(setup: Setup) -> str:
    launcher, saver = "resurge run", "resurge"
    if not setup.uses_resurge:
        rendezvous = f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{next(free_ports())}"
        flags = f"--nnodes=2 --nproc-per-node=2 --max-restarts={0 if setup.is_requeued else 1000}"
        launcher, saver = f"torchrun {flags} {rendezvous} --local-addr=127.0.0.1", "dcp"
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


def inject_fault(run: ExampleRun, setup: Setup, rank: int) -> str:
    """Inject the setup's fault and return its node, or "" if the job was not training."""
    job = next((job for job in run.sandbox.slurm.jobs() if job.running), None)
    if job is None or steps(run)[-1][1] < time.monotonic() - 2:
        return ""
    worker = psutil.Process(int((run.folder / f"pid-{rank}").read_text()))
    node = worker.environ()["SLURMD_NODENAME"]
    if setup.fault == XID:
        inject(run.sandbox, node, "xid:79", gpu=rank % 2)
    else:
        worker.kill()
    if setup.is_requeued:
        run.command("scontrol", "requeue", str(job.id))
    return node


def measure_goodput(run: ExampleRun, setup: Setup, faults: int) -> tuple[float, int]:
    """Return the goodput and the count of faults. Each comes in the first third of its 30 s."""
    shutil.copy(WORKER, run.folder)
    (run.folder / "job.sh").write_text(batch_script(setup))
    run.sbatch("job.sh", plain=not setup.uses_resurge)
    first_step, start = run.wait(lambda: steps(run)[2 * SAVE_EVERY :], "training")[0]
    rng, injected = random.Random(0), 0
    for turn in range(faults):
        begin = start + turn * FAULT_SECONDS
        sleep_until(begin + rng.uniform(0, FAULT_SECONDS / 3))
        node = inject_fault(run, setup, rng.randrange(RANKS))
        injected += bool(node)
        sleep_until(begin + FAULT_SECONDS * 2 / 3)
        if node and setup.fault == XID:
            repair(run.sandbox, node)
    sleep_until(end := start + faults * FAULT_SECONDS)
    done = [step for step in steps(run) if step[1] <= end]
    last_step, last_end = done[-1]
    if last_end < end - 2:  # it is down, and would go on from its last save
        last_step -= last_step % SAVE_EVERY
    return (last_step - first_step) * STEP_SECONDS / (end - start), injected


def sleep_until(deadline: float) -> None:
    time.sleep(max(0, deadline - time.monotonic()))


def trial(setup: Setup, faults: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory(prefix="resurge-benchmark-") as folder:
        sandbox = Sandbox(Path(folder, "sandbox"))
        sandbox.up(bare=not setup.uses_resurge)
        try:
            sandbox.configure(**NO_LIMITS)
            return measure_goodput(ExampleRun(sandbox, Path(folder, "run")), setup, faults)
        finally:
            sandbox.down()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=8)
    faults = parser.parse_args().faults
    print(f"Time spent on steps that were kept, over {faults} faults, on {os.cpu_count()} cores:")
    for setup in SETUPS:
        goodput, injected = trial(setup, faults)
        print(f"{setup.fault:20} {setup.name:24} {goodput:6.1%}  {injected} injected", flush=True)


if __name__ == "__main__":
    main()
