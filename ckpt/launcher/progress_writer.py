"""Writes the run's step, speed and loss to its record, for `resurge status` and the report."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ckpt.launcher.protocol import WorkerState
from ckpt.runs import output
from ckpt.runs.job_context import CurrentRun
from ckpt.runs.local import open_local_run
from ckpt.runs.progress import HEARTBEAT_SECONDS, LossPoint, RunProgress, Writer, thin
from ckpt.runs.record import RunRecord
from ckpt.runs.recorder import Recorder
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import SlurmError

_WRITE_SECONDS = 3
_CLOSE_SECONDS = 2
_SPEED_WINDOW_SECONDS = 600  # long enough to hold saves and evaluations, as an ETA must


class ProgressWriter:
    """Takes the workers' states from the leader's thread, and does all I/O in a thread of its own.

    Outside Slurm it also creates the record, and copies the recorder's events into it.
    """

    def __init__(self, run: CurrentRun, recorder: Recorder, command: Sequence[str]) -> None:
        self._run, self._recorder, self._command = run, recorder, command
        self._speeds: deque[tuple[float, int]] = deque()  # seconds and steps
        self._lock = threading.Lock()  # guards the next three, and is never held for I/O
        self._fields: dict[str, Any] = {}  # of RunProgress
        self._recent: dict[int, LossPoint] = {}  # by number; the worker may still add to the last
        self._settled: list[LossPoint] = []
        self._is_closed = threading.Event()
        self._thread = threading.Thread(None, self._keep_writing, "resurge-progress", daemon=True)
        # The thread's own
        self._record, self._attempt = run.record, run.attempt
        self._stored: RunProgress | None = None
        self._copied_events = 0

    def begin_generation(self, nodes: int) -> None:
        """Expect the states of new workers."""
        self._speeds.clear()
        with self._lock:
            self._settle(list(self._recent))
            self._fields["nodes"] = nodes
        if not self._thread.ident and (self._record or not self._attempt):
            self._thread.start()

    def update(self, workers: Sequence[WorkerState]) -> None:
        """Take the workers' latest states. It reads only the first and the last."""
        if not (workers and (first := workers[0]).steps):
            return
        changes = {
            "step": first.step,
            "total_steps": first.total_steps or None,
            "stepped_at": first.stepped_at,
            "saving": first.saving,
        }
        if seconds := self._step_seconds(first):
            changes["step_seconds"] = seconds
        # In a pipeline, only the last stage has a loss.
        source = first if first.losses else workers[-1]
        with self._lock:
            self._fields |= changes
            if source.losses:
                self._fields["loss"] = source.loss
                self._recent |= source.losses
                oldest = min(source.losses)
                self._settle([number for number in self._recent if number < oldest])

    def close(self) -> None:
        """Write for the last time, unless the file system takes too long."""
        if self._thread.ident and not self._is_closed.is_set():
            self._is_closed.set()
            self._thread.join(_CLOSE_SECONDS)

    def _step_seconds(self, worker: WorkerState) -> float | None:
        speeds = self._speeds
        if speeds and worker.steps < speeds[-1][1]:  # the script has begun another stage
            speeds.clear()
        if not speeds or worker.steps > speeds[-1][1]:
            speeds.append((worker.seconds, worker.steps))
        while len(speeds) > 2 and worker.seconds - speeds[1][0] > _SPEED_WINDOW_SECONDS:
            speeds.popleft()
        seconds, steps = speeds[0] if len(speeds) > 1 else (0, 1)
        return (worker.seconds - seconds) / (worker.steps - steps) if worker.steps > steps else None

    def _settle(self, numbers: Sequence[int]) -> None:
        self._settled = thin(self._settled + [self._recent.pop(number) for number in numbers])

    def _keep_writing(self) -> None:
        has_warned = is_last = False
        while not is_last:
            is_last = self._is_closed.is_set()
            try:
                self._write(is_last=is_last)
            except (OSError, ResurgeError) as error:
                if not has_warned:
                    log.warning("`resurge status` may not show this run's progress: %s", error)
                has_warned = True
            self._is_closed.wait(_WRITE_SECONDS)

    def _write(self, *, is_last: bool) -> None:
        """Write events only while the file names a writer, or the run would seem to have died."""
        if not self._record:
            self._record, self._attempt = open_local_run(Path.cwd(), self._command)
        record = self._record
        if self._stored is None:
            self._stored = RunProgress.load(record)
            with self._lock:
                self._settled = self._stored.losses + self._settled
            self._store(record, self._stored, Writer.own())
            self._remember_output(record)
        if not self._run.record:
            for event in self._recorder.history().events[self._copied_events :]:
                record.store(replace(event, run=record.id, attempt=self._attempt))
                self._copied_events += 1
        self._store(record, self._stored, None if is_last else Writer.own())

    def _store(self, record: RunRecord, stored: RunProgress, writer: Writer | None) -> None:
        with self._lock:
            fields = self._fields | {"losses": self._settled + list(self._recent.values())}
        progress = replace(stored, writer=writer, attempt=self._attempt, **fields)
        if progress != stored or time.time() - stored.time > HEARTBEAT_SECONDS:
            progress = replace(progress, time=time.time())
            progress.store(record)
            self._stored = progress

    def _remember_output(self, record: RunRecord) -> None:
        if not (job := self._run.job):
            output.remember_own_output(record)
        elif not self._run.lacks_slurm:
            with suppress(SlurmError):  # `resurge logs` then asks for itself
                output.remember_job_output(record, self._run.slurm, job)
