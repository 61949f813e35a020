"""Runs the demo: the example survives a dead GPU and a preemption, with identical weights."""

import hashlib
import importlib.util
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import msgspec

from resurge.sandbox.cluster import Sandbox
from resurge.sandbox.faults import inject
from resurge.site.files import shipped_path
from resurge.site.run_watcher import Milestone, Timeline, WatchedRun, wait_until
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind

STEPS = 90
_FAULT_STEP = 25
_PREEMPTION_STEP = 35
# Slurm needs seconds to preempt the job. Slow steps give it those without keeping a core busy.
_STEP_SECONDS = 0.2
_REPORT_FILE = "resurge-demo.html"
_ShowStep = Callable[[str, int], None]  # takes the label of a run, and its last step


class InjectedFault(NamedTuple):
    """Says when and where a fault was injected."""

    time: float
    node: str
    description: str


class ExampleRun(WatchedRun):
    """Runs examples/train.sbatch on a sandbox."""

    def __init__(
        self, sandbox: Sandbox, directory: Path, on_poll: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(directory, sandbox.environment, on_poll)
        self.sandbox = sandbox
        directory.mkdir(parents=True)
        for name in ("train.py", "train.sbatch"):
            shutil.copyfile(shipped_path(f"examples/{name}"), directory / name)

    def submit(self, steps: int, step_seconds: float = 0, *, plain: bool = False) -> None:
        """Submit the example on CPUs, with steps that take at least `step_seconds`."""
        options = ["--cpu", "--save-every=20", f"--steps={steps}", f"--step-seconds={step_seconds}"]
        self.sbatch("train.sbatch", *options, plain=plain)

    @property
    def steps_done(self) -> list[int]:
        """Return the steps in the logs, in order. A step that was redone is there twice."""
        logs = sorted(self.folder.glob("slurm-*.out"), key=lambda path: int(path.stem[6:]))
        text = "".join(path.read_text(errors="replace") for path in logs)
        return [int(step) for step in re.findall(r"^step (\d+) loss", text, re.MULTILINE)]

    @property
    def steps_lost(self) -> int:
        """Return how many steps were redone."""
        steps = self.steps_done
        return len(steps) - len(set(steps))

    @property
    def weights(self) -> bytes:
        """Read the final weights."""
        return (self.folder / "runs/sums/weights.pt").read_bytes()

    def await_step(self, step: int) -> None:
        """Wait until the logs show a step."""
        self.wait(lambda: step in self.steps_done, f"step {step}; see the logs in {self.folder}")

    def await_recovery(self, fault: InjectedFault, timeout: float = 120) -> Event:
        """Wait for the next job's first step. A restart in place may come before the drain."""
        started = self.await_event(Kind.STARTED, fault.time, timeout)
        return self.await_event(Kind.TRAINING, started.time)

    def fail_gpu(self) -> InjectedFault:
        """Inject XID 79 into a GPU that the job uses, on its last node."""
        job = self.sandbox.slurm.job(self.history.jobs[-1])
        if job is None or job.state != "RUNNING":
            raise ResurgeError(f"the job is not running; see the logs in {self.folder}")
        node = job.hosts[-1]
        return InjectedFault(time.time(), node, inject(self.sandbox, node, "xid:79", gpu=1))

    def preempt(self) -> str:
        """Submit a short urgent job that needs every node in service, and return its id."""
        nodes = sum(not node.out_of_service for node in self.sandbox.slurm.nodes().values())
        options = ["--partition=urgent", f"--nodes={nodes}", "--exclusive", "--output=/dev/null"]
        return self.command("sbatch", "--parsable", *options, "--wrap=sleep 2").strip()


class DemoResult(msgspec.Struct):
    """Holds what `resurge demo --json` prints."""

    identical: bool
    drained: list[str]
    jobs: list[int]
    recovery_seconds: float
    steps_lost_to_fault: int
    steps_lost_to_preemption: int
    weights_sha256: str
    reference_sha256: str
    timeline: list[Milestone]
    report: str  # the page's path


def run_demo(show_milestone: Callable[[Milestone], None], show_step: _ShowStep) -> DemoResult:
    """Run the demo on a new sandbox. Its logs are kept only if something went wrong."""
    if not importlib.util.find_spec("torch"):
        raise ResurgeError("the demo needs PyTorch; install Resurge with its [torch] extra")
    root = Path(tempfile.mkdtemp(prefix="resurge-demo-"))
    with ExitStack() as cleanup:
        result = _Demo(Timeline(show_milestone), show_step, root).run(cleanup)
    if result.identical:
        shutil.rmtree(root)
    return result


class _Demo:
    def __init__(self, timeline: Timeline, show_step: _ShowStep, root: Path) -> None:
        self._timeline, self._show_step, self._root = timeline, show_step, root
        self._sandbox = Sandbox(root / "sandbox")

    def run(self, cleanup: ExitStack) -> DemoResult:
        self._timeline.add(f"starting real Slurm on 4 nodes with simulated GPUs in {self._root}")
        self._sandbox.up()
        cleanup.callback(self._sandbox.down)
        run = self._run = ExampleRun(self._sandbox, self._root / "interrupted", self._show_run)
        run.submit(STEPS, _STEP_SECONDS)
        run.await_step(_FAULT_STEP)
        fault = run.fail_gpu()
        self._timeline.add(f"FAULT: {fault.description}", fault.time)
        reason = wait_until(lambda: self._drained().get(fault.node), "the drain")
        self._timeline.add(f'{fault.node} is drained, with the reason "{reason}"')
        recovered = run.await_recovery(fault)

        run.await_step(max(_PREEMPTION_STEP, max(run.steps_done) + 1))
        lost_to_fault = run.steps_lost
        self._timeline.add(f"PREEMPTION: urgent job {run.preempt()} wants every healthy node")
        resumed = run.await_event(Kind.TRAINING, after=recovered.time)
        run.await_event(Kind.FINISHED, after=resumed.time)

        self._timeline.add("training again from step 0, without faults, to compare the weights")
        directory = self._root / "reference"
        reference = self._run = ExampleRun(self._sandbox, directory, self._show_progress)
        reference.submit(STEPS)
        reference.await_event(Kind.FINISHED)
        return DemoResult(
            identical=run.weights == reference.weights,
            drained=list(self._drained()),
            jobs=run.history.jobs,
            recovery_seconds=round(recovered.time - fault.time, 2),
            steps_lost_to_fault=lost_to_fault,
            steps_lost_to_preemption=run.steps_lost - lost_to_fault,
            weights_sha256=hashlib.sha256(run.weights).hexdigest(),
            reference_sha256=hashlib.sha256(reference.weights).hexdigest(),
            timeline=self._timeline.milestones,
            report=str(self._write_report(reference)),
        )

    def _write_report(self, last: ExampleRun) -> Path:
        def has_both_runs() -> bool:
            runs = json.loads(last.command("resurge", "report", "--json"))["runs"]
            return [run["state"] for run in runs] == ["finished"] * 2

        wait_until(has_both_runs, "the ledger to have both runs")
        directory = Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.mkdtemp())
        last.command("resurge", "report", "--since=1h", f"--html={directory / _REPORT_FILE}")
        return directory / _REPORT_FILE

    def _drained(self) -> dict[str, str]:
        nodes = self._sandbox.slurm.nodes().values()
        return {node.name: node.reason for node in nodes if node.drained_by_resurge}

    def _show_run(self) -> None:
        self._timeline.follow(self._run.history)
        self._show_progress()

    def _show_progress(self) -> None:
        step = next(reversed(self._run.steps_done), 0)
        self._show_step(f"{self._run.folder.name} run", step)
