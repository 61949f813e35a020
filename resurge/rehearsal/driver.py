"""Submitting the example to a sandbox, breaking things, and watching what follows."""

import re
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from ckpt.runs.history import History
from ckpt.runs.record import RunRecord
from resurge.rehearsal.faults import inject
from resurge.rehearsal.sandbox import Sandbox
from resurge.rehearsal.waiting import wait_until
from resurge.site.files import shipped
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, one_line

T = TypeVar("T")


class Fault(NamedTuple):
    time: float
    node: str
    description: str


class ExampleRun:
    """One run of examples/train.sbatch, in a folder of its own."""

    def __init__(
        self, sandbox: Sandbox, folder: Path, on_look: Callable[["ExampleRun"], None] | None = None
    ) -> None:
        self.sandbox, self.folder, self._on_look = sandbox, folder, on_look
        self.first_job = ""
        folder.mkdir(parents=True)
        for name in ("train.py", "train.sbatch"):
            shutil.copyfile(shipped(f"examples/{name}"), folder / name)

    def submit(self, steps: int, step_seconds: float = 0, *, plain: bool = False) -> None:
        """`plain` uses Slurm's own sbatch."""
        sbatch = ["sbatch", "--open-mode=append"] if plain else ["resurge", "sbatch"]
        options = ["--cpu", "--save-every=20", f"--steps={steps}", f"--step-seconds={step_seconds}"]
        self.first_job = self.command(*sbatch, "--parsable", "train.sbatch", *options).strip()

    def command(self, *argv: str) -> str:
        done = subprocess.run(
            argv, cwd=self.folder, env=self.sandbox.environment, capture_output=True, text=True
        )
        if done.returncode:
            raise ResurgeError(f"`{' '.join(argv)}` failed: {one_line(done.stderr)}")
        return done.stdout

    @property
    def history(self) -> History:
        record = RunRecord.find(self.folder, self.first_job)
        return record.history() if record else History([])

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
        self._await(lambda: step in self.steps_done, f"step {step}")

    def await_event(self, kind: Kind, after: float = 0, timeout: float = 120) -> Event:
        def look() -> Event | None:
            return next((event for event in self.history.all(kind) if event.time > after), None)

        return self._await(look, f"the event {kind.value!r}", timeout)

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

    def _await(self, look: Callable[[], T | None], what: str, timeout: float = 120) -> T:
        def look_or_give_up() -> T | None:
            found = look()
            if self._on_look:
                self._on_look(self)
            if not found and (end := self.history.last(Kind.FAILED, Kind.STOPPED)):
                raise ResurgeError(f"the run has stopped ({end.reason}); see {self.folder}")
            return found

        return wait_until(look_or_give_up, f"{what}; see the logs in {self.folder}", timeout)
