"""Follows the checkpoints that a script writes by itself, for `resurge run --checkpoints`.

The leader's thread owns the watcher. Another thread reads the directory, since it may hang.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckpt.ipc import WorkerActivity
from ckpt.launcher.protocol import WorkerState
from ckpt.runs.record import History
from ckpt.runs.recorder import Recorder
from ckpt.storage import directory, layouts
from ckpt.storage.layouts import ExternalCheckpoint
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import CheckpointInfo

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 2, 30
_MAX_SHARE_SPENT_READING = 0.01
_READ_TIMEOUT_SECONDS = 120


class Recovery(NamedTuple):
    """Says what to do with a directory before the workers start."""

    newest: ExternalCheckpoint | None  # of the complete ones
    to_quarantine: list[ExternalCheckpoint]
    refusal: str = ""  # why they must not start


def plan_recovery(
    root: Path, found: Sequence[ExternalCheckpoint], history: History, *, has_own: bool
) -> Recovery:
    """Choose the torn checkpoints that a script might resume from, or refuse to start over.

    `found` is newest first, and `has_own` says whether Resurge has checkpoints there itself.
    """
    newest = next(iter(_resume_points(found)), None)
    torn = [checkpoint for checkpoint in found if checkpoint.problem]
    if newest or has_own:
        return Recovery(newest, [c for c in torn if not (newest and _is_older(c, newest))])
    saves = (event.payload(CheckpointInfo) for event in history.all(Kind.SAVED))
    here = [save for save in saves if Path(save.directory or "/").is_relative_to(root)]
    was_first_save = len(torn) == 1 and history.last(Kind.STARTED) and not here
    if torn and not was_first_save:
        details = "; ".join(f"{c.path.relative_to(root)}: {c.problem}" for c in torn[:3])
        problem = f"every checkpoint in {root} is incomplete ({details})"
        return Recovery(None, [], f"{problem}; restore one, or move them away to start over")
    if here and not history.last(Kind.FINISHED):  # a script may clean up when it has finished
        problem = f"this run saved step {here[-1].step}, but {root} has no checkpoint"
        return Recovery(None, [], f"{problem}; put it back, or submit a new job to start over")
    return Recovery(None, torn)


def _resume_points(found: Sequence[ExternalCheckpoint]) -> list[ExternalCheckpoint]:
    """Return the complete checkpoints, without mere exports such as `best.pt` beside real ones."""
    complete = [checkpoint for checkpoint in found if not checkpoint.problem]
    return [checkpoint for checkpoint in complete if checkpoint.step is not None] or complete


def _is_older(torn: ExternalCheckpoint, newest: ExternalCheckpoint) -> bool:
    """Return whether it is an earlier entry of the same series, which the script has thinned."""
    is_sibling = torn.path.parent == newest.path.parent and torn.path.is_dir()
    return is_sibling and (torn.step or 0) <= (newest.step or 0) and torn.time < newest.time


class CheckpointWatcher:
    """Quarantines torn checkpoints before each start, and records new complete ones as progress."""

    def __init__(self, root: Path, recorder: Recorder) -> None:
        self.root, self._recorder = root, recorder
        self.resume_step = 0  # of the checkpoint that the current generation found
        self.saved_step: int | None = None  # of the last one that it has written
        self._found_at = 0.0
        self._ranks = 0
        self._has_stepped = self._has_warned = False
        self._known: set[ExternalCheckpoint] | None = None  # None after a takeover
        self._unconfirmed: ExternalCheckpoint | None = None
        self._thread = ThreadPoolExecutor(1, "resurge-checkpoints")
        self._reading: Future[list[ExternalCheckpoint]] | None = None
        self._read_at = 0.0

    def prepare(self, ranks: int) -> str:
        """Make the directory safe to resume from. Return why the workers must not start, if so."""
        self._ranks, self._has_stepped, self.saved_step = ranks, False, None
        if (found := self._read_now()) is None:
            return ""
        history, self._known = self._recorder.history(), set(found)
        try:
            has_own = self._has_own_checkpoints()
            recovery = plan_recovery(self.root, found, history, has_own=has_own)
            if not recovery.refusal:
                self._quarantine(recovery, found)
        except OSError as error:
            self._warn(error)
            return ""
        self.resume_step = 0
        if (newest := recovery.newest) and not has_own:
            self.resume_step = (history.saved_step or 0) if newest.step is None else newest.step
            if self.resume_step != history.saved_step:
                self._record(newest, self.resume_step, "found")
        return recovery.refusal

    def poll(self, workers: Sequence[WorkerState]) -> None:
        """Record the first step, and a new checkpoint once it has looked the same twice."""
        self._record_first_step(workers)
        if self._reading and self._reading.done():
            reading, self._reading = self._reading, None
            with suppress(OSError, ResurgeError):  # the next start says so
                previous, self._unconfirmed = self._unconfirmed, self._find_new(reading.result())
                if previous and previous == self._unconfirmed:
                    self._record_new(previous, workers)
        if not self._reading and time.monotonic() > self._read_at:
            self._reading = self._thread.submit(self._read)

    def settle(self, workers: Sequence[WorkerState]) -> None:
        """Record what the workers saved last, now that they are dead."""
        self._record_first_step(workers)
        if (found := self._read_now()) and (new := self._find_new(found)):
            self._record_new(new, workers)

    def saved_since(self, moment: float) -> int | None:
        """Return the last saved step, if it was found after that wall-clock time."""
        return self.saved_step if self._found_at >= moment else None

    def _read(self) -> list[ExternalCheckpoint]:
        began = time.monotonic()
        try:
            return layouts.find_checkpoints(self.root, self._ranks, only_newest=True)
        finally:
            pause = (time.monotonic() - began) / _MAX_SHARE_SPENT_READING
            self._read_at = time.monotonic() + min(max(pause, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)

    def _read_now(self) -> list[ExternalCheckpoint] | None:
        self._reading, reading = None, self._thread.submit(self._read)
        try:
            if wait([reading], _READ_TIMEOUT_SECONDS).done:
                return reading.result()
            self._warn(f"no answer in {_READ_TIMEOUT_SECONDS} s")
        except (OSError, ResurgeError) as error:
            self._warn(error)
        return None

    def _has_own_checkpoints(self) -> bool:
        places = (self.root, layouts.callback_directory(self.root))
        steps = (step for place in places if place.is_dir() for step in directory.steps(place))
        return any(map(directory.is_committed, steps))

    def _quarantine(self, recovery: Recovery, found: Sequence[ExternalCheckpoint]) -> None:
        for torn in recovery.to_quarantine:
            moved = layouts.quarantine(self.root, torn.path)
            self._recorder.warn(f"{torn.path} is incomplete ({torn.problem}); moved it to {moved}")
        for parent in {checkpoint.path.parent for checkpoint in found}:
            here = _resume_points([c for c in found if c.path.parent == parent])
            newest = next(iter(here), None)
            is_inside = parent.is_relative_to(self.root)  # the root may itself be a checkpoint
            if is_inside and (file := layouts.update_latest(self.root, parent, newest)):
                action = f"pointed it at {newest.path.name}" if newest else "quarantined it"
                self._recorder.warn(f"{file} did not name the newest complete checkpoint; {action}")

    def _find_new(self, found: Sequence[ExternalCheckpoint]) -> ExternalCheckpoint | None:
        if self._known is None:
            self._known = set(found)
        return next((c for c in _resume_points(found)[:1] if c not in self._known), None)

    def _record_new(self, checkpoint: ExternalCheckpoint, workers: Sequence[WorkerState]) -> None:
        self._known = {checkpoint}
        last, step = self._recorder.history().saved_step or 0, checkpoint.step
        if any(worker.activity is not WorkerActivity.UNKNOWN for worker in workers):
            if step is None or step <= last:  # a callback or a Monitor reports its own saves
                return
        elif step is None:
            step = max(last + 1, *(worker.step for worker in workers), 0)
        self.saved_step, self._found_at = step, time.time()
        self._record(checkpoint, step, "the script saved")

    def _record(self, checkpoint: ExternalCheckpoint, step: int, verb: str) -> None:
        about = "about " if checkpoint.step is None else ""
        what = f"{about}step {step}" if step else "a checkpoint"
        reason = f"{verb} {what} in {checkpoint.path}"
        log.info("%s", one_line(reason))
        payloads = [CheckpointInfo(step, one_line(str(self.root)))]
        self._recorder.emit(Kind.SAVED, reason, payloads=payloads)

    def _record_first_step(self, workers: Sequence[WorkerState]) -> None:
        stepped = (w for w in workers if w.steps and w.activity is WorkerActivity.UNKNOWN)
        if not self._has_stepped and (worker := next(stepped, None)):
            self._has_stepped, step = True, worker.step - worker.steps + 1
            self._recorder.emit(
                Kind.TRAINING, f"finished step {step}", None, [CheckpointInfo(step)]
            )

    def _warn(self, problem: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._recorder.warn(
                f"cannot check {self.root}, so a torn checkpoint may be loaded: {problem}"
            )
