"""One rank's part in a run, whoever writes the checkpoints: when to save, and how to leave."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ckpt.diagnosis.exceptions import classify
from ckpt.runs import identity
from ckpt.runs.current import config_or_defaults
from ckpt.store import interval
from ckpt.store.failures import CrashLoopGuard
from ckpt.store.interval import Interval
from ckpt.store.manifest import Manifest
from ckpt.training import leaving, slot
from ckpt.training.agreement import SaveKind, SaveStepConsensus
from ckpt.training.heartbeat import Heartbeat
from ckpt.training.home import CheckpointDirectory, DiskFull, as_text
from ckpt.training.ranks import CollectiveError, StoreCollectives
from ckpt.training.schedule import Schedule
from ckpt.training.slot import WorkerPhase
from ckpt.training.tally import SaveRetryState
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.model import current_attempt

# How long a failing rank waits for the others.
_PARTING_SECONDS = 10
_STEPS_OF_SET_UP = 3  # in which libraries start, and may take signals


class RuntimeOptions(NamedTuple):
    directory: str
    every: Interval
    keep: int
    keep_every: int  # 0 for never

    @classmethod
    def parse(
        cls, directory: str | os.PathLike[str], every: int | str, keep: int, keep_every: int | None
    ) -> "RuntimeOptions":
        counts = {"keep": keep, "keep_every": 1 if keep_every is None else keep_every}
        for name, count in counts.items():
            if type(count) is not int or count < 1:
                raise ResurgeError(f"{name}={count!r} must be a whole number from 1 up")
        return cls(as_text("directory", directory), Interval.parse(every), keep, keep_every or 0)


class RankRuntime:
    """Making one is a meeting. From then until it is closed, USR1 and TERM ask it to leave."""

    def __init__(
        self,
        settings: RuntimeOptions,
        *,
        mirror: str | None = None,
        flops_per_step: float = 0,
        run: identity.RunId | None = None,
    ) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ResurgeError("train in the main thread, where signals arrive")
        site = config_or_defaults()
        self.ranks = ranks = StoreCollectives()
        self.heartbeat = Heartbeat(flops_per_step, ranks.size)
        self.heartbeat.await_launcher()
        self.home = CheckpointDirectory(settings.directory, mirror, settings.keep, ranks, site, run)
        self.schedule = Schedule(
            settings.every,
            settings.keep_every,
            site.checkpoint.gpu_hours_between_failures * 3600 / ranks.size,
            ranks.poll_seconds if ranks.size > 1 else 0,
        )
        self.tally = SaveRetryState(self.home, self.schedule)
        self._agreement = SaveStepConsensus(
            ranks.connect("bids"), ranks.rank, ranks.size, ranks.poll_seconds
        )
        self._slot = slot.own_status_block()
        self._old_handlers = leaving.listen()
        self._displaced: set[signal.Signals] = set()
        self._check_handlers_at = 0.0
        self.step = 0
        self.first_step: int | None = None  # None until it is known where the run goes on
        self.is_closed = False

    @property
    def is_asked_to_leave(self) -> bool:
        return bool(self._slot.signal or self._slot.leave)

    def claim(self, leave: Callable[[], None]) -> None:
        """A meeting. On a full disk it waits for room as long as a save would, or must leave."""
        for look in range(interval.LOOKS_FOR_ROOM):
            with suppress(DiskFull):
                self.home.claim()
                return
            if not look:
                self.home.warn(f"waiting for room on the disk of {self.home.path}")
            if self._await_room():
                leave()
        self.home.claim()

    def begin(self) -> None:
        """Training goes on from `step`."""
        self.first_step = self.step + 1
        self._slot.step, self._slot.activity = self.step, WorkerPhase.TRAINING
        self.schedule.start(self.step)
        self.home.catch_up_mirror()
        if leaving.is_a_checkpointers(self._old_handlers[signal.SIGUSR1]):
            self.home.warn(
                "another Checkpointer is open, and only one will save before an interruption; "
                "give all the state to one"
            )

    def reach(self, step: int) -> None:
        before, self.step = self.step, step
        self.heartbeat.step(step)
        if before + 1 == self.first_step:
            self.home.note_training(step)

    def check_handlers(self) -> None:
        """Warn, once, if the script or a library has replaced our handler for a signal."""
        slot = self._slot
        if slot.steps > _STEPS_OF_SET_UP and slot.seconds < self._check_handlers_at:
            return
        self._check_handlers_at = slot.seconds + 1
        for number in self._old_handlers.keys() - self._displaced:
            if not leaving.is_a_checkpointers(handler := signal.getsignal(number)):
                self._displaced.add(number)
                name = getattr(handler, "__qualname__", None) or getattr(handler, "name", handler)
                self.home.warn(
                    f"the Checkpointer's handler for {number.name} has been replaced by {name}, so "
                    "that signal may not lead to a save; set other handlers before making the "
                    "Checkpointer, or have them call the one that they replace"
                )

    def agree(
        self, *, is_saving: bool = False, snapshots: bool = False, prepares: bool = False
    ) -> SaveKind:
        """What all ranks do after the step that they have reached."""
        schedule, step = self.schedule, self.step
        wish, lead = SaveKind.NOTHING, 0
        if self.is_asked_to_leave:
            wish = SaveKind.LEAVE
        elif self.ranks.rank == 0 and not is_saving:
            if self.home.has_just_vanished():
                schedule.save_soon()
            wish, lead = schedule.wish(step, snapshots=snapshots)
            if prepares and not wish:
                wish, lead = SaveKind.PREPARE, 0
        agreed = self._agreement.after_step(wish, lead)
        return max(agreed, SaveKind.SAVE) if schedule.is_due_by_step(step) else agreed

    def manifest(self, **fields: Any) -> Manifest:
        return Manifest(
            step=self.step,
            is_milestone=self.schedule.is_milestone(self.step),
            time=time.time(),
            world_size=self.ranks.size,
            run=self.home.run_id,
            array_task=identity.array_task(),
            attempt=current_attempt(),
            **fields,
        )

    def insist_on(self, save: Callable[[], None], leave: Callable[[], None]) -> None:
        """The final save waits for room on the disk, until the tally gives up or we must leave."""
        save()
        while self.tally.awaits_room:
            must_leave = self._await_room()
            save()
            if must_leave and self.tally.awaits_room:
                leave()

    def count_failure(self, error: BaseException) -> None:
        """If it could stem from the restored state, and not from the cluster or a person."""
        cause, is_ours = classify(error).cause, isinstance(error, ResurgeError)
        is_bug = cause is Cause.USER_ERROR and isinstance(error, Exception) and not is_ours
        if (
            self.tally.has_checkpoint
            and self.home.writer.token
            and (is_bug or cause is Cause.NUMERICS)
        ):
            CrashLoopGuard(self.home.path).note(self.step, self.home.writer.token)

    def leave(self) -> None:
        """A meeting, after the last save. What is left is to close, and to exit with 75.

        It does not wait for the mirror, which the next start brings up to date.
        """
        if self.home.writer.token and not self.tally.owes_a_save:
            self._slot.activity = WorkerPhase.LEFT
        # Slurm may send TERM again, which must not turn the exit code into 143.
        self._old_handlers = dict.fromkeys(self._old_handlers, signal.SIG_IGN)
        self.ranks.part()

    def fail(self, error: BaseException, settle: Callable[[], None] = lambda: None) -> None:
        """`settle` waits for a save in flight. The other ranks may be gone."""
        self.ranks.deadline = time.monotonic() + _PARTING_SECONDS
        with suppress(Exception):  # the script's own error is the one to show
            settle()
        self.count_failure(error)
        # Our own errors reach all ranks through the store, which may end with rank 0.
        if isinstance(error, ResurgeError) and not isinstance(error, CollectiveError):
            with suppress(CollectiveError, RuntimeError):
                self.ranks.part()

    def close(
        self, *, leave_to_launcher: bool = False, stop_saving: Callable[[], None] = lambda: None
    ) -> None:
        self.is_closed = True
        self.heartbeat.close()
        self._agreement.close()
        stop_saving()
        self.home.close(leave_to_launcher=leave_to_launcher)
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _await_room(self) -> bool:
        """A meeting, once it is time for another look. Return whether the job must leave."""
        retry_at = time.monotonic() + interval.seconds_until_retry(1)
        self._slot.write("phase", "the wait for room to save")
        with self.heartbeat.during(WorkerPhase.PHASE):
            while time.monotonic() < retry_at and not self.is_asked_to_leave:
                time.sleep(self.ranks.poll_seconds)
        return self.ranks.decide("the wait for room", lambda: self.is_asked_to_leave, any)
