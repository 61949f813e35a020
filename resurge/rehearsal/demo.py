"""The demo's plot: a run survives a dead GPU and a preemption, and ends with the same bits."""

import hashlib
import importlib.util
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Protocol

import msgspec

from resurge.rehearsal.driver import Moment, Timeline
from resurge.rehearsal.example import ExampleRun
from resurge.rehearsal.sandbox import Sandbox
from resurge.rehearsal.waiting import wait_until
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind

STEPS = 90
_FAULT_STEP = 25
_PREEMPTION_STEP = 35
# Slurm needs seconds to preempt the job. Slow steps give it those without keeping a core busy.
_STEP_SECONDS = 0.2
_PAGE = "resurge-demo.html"


class DemoResult(msgspec.Struct):
    identical: bool
    drained: list[str]
    jobs: list[int]
    recovery_seconds: float
    steps_lost_to_fault: int
    steps_lost_to_preemption: int
    weights_sha256: str
    reference_sha256: str
    timeline: list[Moment]
    report: str  # the page's path


class Audience(Protocol):
    def tell(self, moment: Moment) -> None: ...

    def show_progress(self, label: str, step: int) -> None: ...


def run_demo(audience: Audience) -> DemoResult:
    """The logs are deleted if all went well, and kept if not."""
    if not importlib.util.find_spec("torch"):
        raise ResurgeError("the demo needs PyTorch; install Resurge with its [torch] extra")
    folder = Path(tempfile.mkdtemp(prefix="resurge-demo-"))
    result = _Demo(audience, folder).play()
    if result.identical:
        shutil.rmtree(folder)
    return result


class _Demo:
    def __init__(self, audience: Audience, folder: Path) -> None:
        self._audience, self._folder = audience, folder
        self._sandbox = Sandbox(folder / "sandbox")
        self._timeline = Timeline(audience.tell)

    def play(self) -> DemoResult:
        self._timeline.tell(
            f"starting real Slurm, four nodes with simulated GPUs, in {self._folder}"
        )
        self._sandbox.up()
        try:
            return self._plot()
        finally:
            self._sandbox.down()

    def _plot(self) -> DemoResult:
        run = self._run = ExampleRun(self._sandbox, self._folder / "interrupted", self._narrate)
        run.submit(STEPS, _STEP_SECONDS)
        run.await_step(_FAULT_STEP)
        fault = run.fail_gpu()
        self._timeline.tell(f"FAULT: {fault.description}", fault.time)
        reason = wait_until(lambda: self._drained().get(fault.node), "the drain")
        self._timeline.tell(f'{fault.node} is drained, with the reason "{reason}"')
        recovered = run.await_recovery(fault)

        run.await_step(max(_PREEMPTION_STEP, max(run.steps_done) + 1))
        lost_to_fault = run.steps_lost
        self._timeline.tell(f"PREEMPTION: urgent job {run.preempt()} wants every healthy node")
        back = run.await_event(Kind.TRAINING, after=recovered.time)
        run.await_event(Kind.FINISHED, after=back.time)

        self._timeline.tell("training again from step 0, undisturbed, to compare the weights")
        reference: ExampleRun = ExampleRun(
            self._sandbox, self._folder / "reference", lambda: self._show_progress(reference)
        )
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
            timeline=self._timeline.moments,
            report=str(self._write_report(reference)),
        )

    def _write_report(self, last: ExampleRun) -> Path:
        def has_all() -> bool:
            runs = json.loads(last.command("resurge", "report", "--json"))["runs"]
            return [run["state"] for run in runs] == ["finished"] * 2

        wait_until(has_all, "the ledger to have both runs")
        folder = Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.mkdtemp())
        last.command("resurge", "report", "--since=1h", f"--html={folder / _PAGE}")
        return folder / _PAGE

    def _drained(self) -> dict[str, str]:
        nodes = self._sandbox.slurm.nodes().values()
        return {node.name: node.reason for node in nodes if node.drained_by_resurge}

    def _narrate(self) -> None:
        self._timeline.follow(self._run.history)
        self._show_progress(self._run)

    def _show_progress(self, run: ExampleRun) -> None:
        self._audience.show_progress(f"{run.folder.name} run", next(reversed(run.steps_done), 0))
