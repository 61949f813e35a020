"""The shipped example on a sandbox, and the faults that are aimed at it."""

import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from resurge.rehearsal.driver import WatchedRun
from resurge.rehearsal.faults import inject
from resurge.rehearsal.sandbox import Sandbox
from resurge.site.files import shipped
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind


class Fault(NamedTuple):
    time: float
    node: str
    description: str


class ExampleRun(WatchedRun):
    def __init__(
        self, sandbox: Sandbox, folder: Path, on_look: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(folder, sandbox.environment, on_look)
        self.sandbox = sandbox
        folder.mkdir(parents=True)
        for name in ("train.py", "train.sbatch"):
            shutil.copyfile(shipped(f"examples/{name}"), folder / name)

    def submit(self, steps: int, step_seconds: float = 0, *, plain: bool = False) -> None:
        options = ["--cpu", "--save-every=20", f"--steps={steps}", f"--step-seconds={step_seconds}"]
        self.sbatch("train.sbatch", *options, plain=plain)

    @property
    def steps_done(self) -> list[int]:
        """The steps in the order in which the logs show them. One that was lost is there twice."""
        logs = sorted(self.folder.glob("slurm-*.out"), key=lambda path: int(path.stem[6:]))
        text = "".join(path.read_text(errors="replace") for path in logs)
        return [int(step) for step in re.findall(r"^step (\d+) loss", text, re.MULTILINE)]

    @property
    def steps_lost(self) -> int:
        steps = self.steps_done
        return len(steps) - len(set(steps))

    @property
    def weights(self) -> bytes:
        return (self.folder / "runs/sums/weights.pt").read_bytes()

    def await_step(self, step: int) -> None:
        self.wait(lambda: step in self.steps_done, f"step {step}; see the logs in {self.folder}")

    def await_recovery(self, fault: Fault, timeout: float = 120) -> Event:
        """The first step of the next job. A restart in place may come before the drain."""
        started = self.await_event(Kind.STARTED, fault.time, timeout)
        return self.await_event(Kind.TRAINING, started.time)

    def fail_gpu(self) -> Fault:
        """XID 79 on a GPU that the job uses, on its last node."""
        job = self.sandbox.slurm.job(self.history.jobs[-1])
        if job is None or job.state != "RUNNING":
            raise ResurgeError(f"the job is not running; see the logs in {self.folder}")
        node = job.hosts[-1]
        return Fault(time.time(), node, inject(self.sandbox, node, "xid:79", gpu=1))

    def preempt(self) -> str:
        """Submit a short urgent job that needs every node in service, and return its id."""
        nodes = sum(not node.out_of_service for node in self.sandbox.slurm.nodes().values())
        options = ["--partition=urgent", f"--nodes={nodes}", "--exclusive", "--output=/dev/null"]
        return self.command("sbatch", "--parsable", *options, "--wrap=sleep 2").strip()
