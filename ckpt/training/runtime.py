"""One rank's part in a run, whoever writes the checkpoints: when to save, and how to leave.

What became of the saves: which are still owed, when to try again, and when to give up.

When rank 0 wishes for the next snapshot or save.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ckpt import ipc
from ckpt.diagnosis.classify import cause_to_carry, classify
from ckpt.ipc import WorkerPhase, own_status_block
from ckpt.runs import identity
from ckpt.runs.job_context import config_or_defaults
from ckpt.storage import save_interval
from ckpt.storage.commit import CrashLoopGuard
from ckpt.storage.directory import Manifest
from ckpt.storage.save_interval import Interval
from ckpt.training.checkpoint_directory import CheckpointDirectory, DiskFull, as_text
from ckpt.training.collectives import CollectiveError, SaveKind, SaveStepConsensus, StoreCollectives
from ckpt.training.instrumentation import Heartbeat
from ckpt.training.save.saver import SaveResult
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.model import current_attempt

# A round takes one poll for the bids and one for the outcome.
_POLLS_AHEAD = 3


class SaveSchedule:
    def __init__(
        self, every: Interval, keep_every: int, seconds_between_failures: float, poll_seconds: float
    ) -> None:
        """`poll_seconds` is 0 where there are no other ranks to wait for."""
        self._every, self._keep_every = every, keep_every
        self._seconds_between_failures, self._poll_seconds = seconds_between_failures, poll_seconds
        self.start(0)

    def start(self, step: int) -> None:
        self._mark = now, _ = time.monotonic(), step
        self._save_at = now + self._every.seconds_until_due(None, self._seconds_between_failures)
        self._snapshot_at = now + save_interval.SHORTEST_SNAPSHOT_SECONDS

    def is_milestone(self, step: int) -> bool:
        return self._keep_every > 0 and step % self._keep_every == 0

    def is_due_by_step(self, step: int) -> bool:
        steps, milestones = self._every.steps, self._keep_every
        return bool((steps and not step % steps) or (milestones and not step % milestones))

    def wish(self, step: int, *, snapshots: bool) -> tuple[SaveKind, int]:
        """And how many steps ahead to propose it."""
        now = time.monotonic()
        if now < self._save_at and (now < self._snapshot_at or not snapshots):
            return SaveKind.NOTHING, 0
        steps_per_second = (step - self._mark[1]) / (now - self._mark[0])
        lead = math.ceil(_POLLS_AHEAD * self._poll_seconds * steps_per_second)
        if now >= self._save_at:
            return SaveKind.SAVE, lead
        # A snapshot right behind a save would have to wait for its write.
        is_near_save = self._every.steps and -step % self._every.steps < lead
        return SaveKind.NOTHING if is_near_save else SaveKind.SNAPSHOT, lead

    def took(self, step: int, save_cost: float | None, snapshot_cost: float) -> None:
        """`save_cost` is None unless it was one of the run's own durable saves."""
        self._mark = now, _ = time.monotonic(), step
        self._snapshot_at = now + save_interval.seconds_until_snapshot(snapshot_cost)
        if save_cost is not None:
            self._save_at = now + self._every.seconds_until_due(
                save_cost, self._seconds_between_failures
            )

    def save_soon(self) -> None:
        self._save_at = time.monotonic()

    def failed(self, seconds_until_retry: float, *, is_durable: bool) -> None:
        retry_at = time.monotonic() + seconds_until_retry
        if is_durable:
            self._save_at = retry_at
        else:
            self._snapshot_at = retry_at


# Each of the two buffers has its pages mapped by its first snapshot.
_COLD_SNAPSHOTS = 2


class SaveRetryState:
    def __init__(self, home: CheckpointDirectory, schedule: SaveSchedule) -> None:
        self._home, self._schedule = home, schedule
        self.has_checkpoint = False
        self._outcomes = self._failures_in_a_row = 0
        self._retry_at = 0.0  # by rank 0's clock, so that all ranks count alike
        self._unsaved: dict[str | None, Exception] = {}  # by name; None for the run's own saves

    @property
    def has_failed_save(self) -> bool:
        return None in self._unsaved

    @property
    def blocked_on_io_error(self) -> bool:
        return isinstance(self._unsaved.get(None), OSError)

    def note(self, outcome: SaveResult, step: int) -> None:
        self._outcomes += 1
        if outcome.problem:
            self._note_failure(outcome, outcome.problem)
            return
        name, is_durable = outcome.order.manifest.name, outcome.order.is_durable
        is_own_save, is_warm = is_durable and name is None, self._outcomes > _COLD_SNAPSHOTS
        snapshot_cost = outcome.snapshot_cost if is_warm else 0
        self._schedule.took(step, outcome.cost if is_own_save else None, snapshot_cost)
        if is_own_save:
            self.has_checkpoint, own_status_block().save_cost = True, outcome.cost
        if is_durable:
            self._unsaved.pop(name, None)
            self._failures_in_a_row, self._retry_at = 0, 0

    def require_saved(self, step: int) -> None:
        if self._unsaved:
            name, problem = self._unsaved.popitem()
            raise self._cannot_save(name or f"step {step}", problem)

    def _note_failure(self, outcome: SaveResult, problem: Exception) -> None:
        manifest, is_durable = outcome.order.manifest, outcome.order.is_durable
        if is_durable:
            self._unsaved[manifest.name] = problem
        if not isinstance(problem, OSError):  # the next try will be taken with more care
            self._schedule.failed(0, is_durable=is_durable)
            return
        is_news, seconds = True, save_interval.seconds_until_retry(1)
        if is_durable:
            is_news = self._count(outcome.failed_at, problem)
            seconds = self._retry_at - outcome.failed_at
        self._schedule.failed(seconds, is_durable=is_durable)
        outlook = (
            f"{manifest.name} stays as it was until you save it again"
            if manifest.name
            else f"{self._home.what_is_kept()}, and the next try is within {seconds:.0f} s"
        )
        if is_news or manifest.name:
            self._home.warn(f"could not save {manifest.label}: {problem}; {outlook}")

    def _count(self, failed_at: float, problem: OSError) -> bool:
        """A save before the next try is due does not count, or frequent ones would use all up."""
        if failed_at < self._retry_at:
            return False
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= save_interval.MAX_FAILED_SAVES:
            raise self._cannot_save(f"{self._failures_in_a_row} times in a row", problem)
        self._retry_at = failed_at + save_interval.seconds_until_retry(self._failures_in_a_row)
        return True

    def _cannot_save(self, what: str, problem: Exception) -> ResurgeError:
        return ResurgeError(
            f"could not save {what}: {problem}; {self._home.what_is_kept()}; make room in "
            f"{self._home.path} or mend it, and resume",
            cause=cause_to_carry(problem),
        )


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
        self.directory = CheckpointDirectory(
            settings.directory, mirror, settings.keep, ranks, site, run
        )
        self.schedule = SaveSchedule(
            settings.every,
            settings.keep_every,
            site.checkpoint.gpu_hours_between_failures * 3600 / ranks.size,
            ranks.poll_seconds if ranks.size > 1 else 0,
        )
        self.retries = SaveRetryState(self.directory, self.schedule)
        self._agreement = SaveStepConsensus(
            ranks.connect("bids"), ranks.rank, ranks.size, ranks.poll_seconds
        )
        self._status = ipc.own_status_block()
        self._old_handlers = ipc.listen()
        self._displaced: set[signal.Signals] = set()
        self._check_handlers_at = 0.0
        self.step = 0
        self.first_step: int | None = None  # None until it is known where the run goes on
        self.is_closed = False

    @property
    def is_asked_to_leave(self) -> bool:
        return bool(self._status.signal or self._status.leave)

    def acquire_lease(self, leave: Callable[[], None]) -> None:
        """A meeting. On a full disk it waits for room as long as a save would, or must leave."""
        for look in range(save_interval.DISK_SPACE_CHECKS):
            with suppress(DiskFull):
                self.directory.acquire_lease()
                return
            if not look:
                self.directory.warn(f"waiting for room on the disk of {self.directory.path}")
            if self._await_room():
                leave()
        self.directory.acquire_lease()

    def begin(self) -> None:
        """Training goes on from `step`."""
        self.first_step = self.step + 1
        self._status.step, self._status.activity = self.step, WorkerPhase.TRAINING
        self.schedule.start(self.step)
        self.directory.catch_up_mirror()
        if ipc.is_a_checkpointers(self._old_handlers[signal.SIGUSR1]):
            self.directory.warn(
                "another Checkpointer is open, and only one will save before an interruption; "
                "give all the state to one"
            )

    def reach(self, step: int) -> None:
        before, self.step = self.step, step
        self.heartbeat.step(step)
        if before + 1 == self.first_step:
            self.directory.note_training(step)

    def check_handlers(self) -> None:
        """Warn, once, if the script or a library has replaced our handler for a signal."""
        slot = self._status
        if slot.steps > _STEPS_OF_SET_UP and slot.seconds < self._check_handlers_at:
            return
        self._check_handlers_at = slot.seconds + 1
        for number in self._old_handlers.keys() - self._displaced:
            if not ipc.is_a_checkpointers(handler := signal.getsignal(number)):
                self._displaced.add(number)
                name = getattr(handler, "__qualname__", None) or getattr(handler, "name", handler)
                self.directory.warn(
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
            wish = SaveKind.EXIT
        elif self.ranks.rank == 0 and not is_saving:
            if self.directory.has_just_vanished():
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
            run=self.directory.run_id,
            array_task=identity.array_task(),
            attempt=current_attempt(),
            **fields,
        )

    def insist_on(self, save: Callable[[], None], leave: Callable[[], None]) -> None:
        """The final save waits for room on the disk, until the tally gives up or we must leave."""
        save()
        while self.retries.blocked_on_io_error:
            must_leave = self._await_room()
            save()
            if must_leave and self.retries.blocked_on_io_error:
                leave()

    def count_failure(self, error: BaseException) -> None:
        """If it could stem from the restored state, and not from the cluster or a person."""
        cause, is_ours = classify(error).cause, isinstance(error, ResurgeError)
        is_bug = cause is Cause.USER_ERROR and isinstance(error, Exception) and not is_ours
        if (
            self.retries.has_checkpoint
            and self.directory.writer.token
            and (is_bug or cause is Cause.NUMERICS)
        ):
            CrashLoopGuard(self.directory.path).note(self.step, self.directory.writer.token)

    def leave(self) -> None:
        """A meeting, after the last save. What is left is to close, and to exit with 75.

        It does not wait for the mirror, which the next start brings up to date.
        """
        if self.directory.writer.token and not self.retries.has_failed_save:
            self._status.activity = WorkerPhase.LEFT
        # Slurm may send TERM again, which must not turn the exit code into 143.
        self._old_handlers = dict.fromkeys(self._old_handlers, signal.SIG_IGN)
        self.ranks.exit_barrier()

    def fail(self, error: BaseException, settle: Callable[[], None] = lambda: None) -> None:
        """`settle` waits for a save in flight. The other ranks may be gone."""
        self.ranks.deadline = time.monotonic() + _PARTING_SECONDS
        with suppress(Exception):  # the script's own error is the one to show
            settle()
        self.count_failure(error)
        # Our own errors reach all ranks through the store, which may end with rank 0.
        if isinstance(error, ResurgeError) and not isinstance(error, CollectiveError):
            with suppress(CollectiveError, RuntimeError):
                self.ranks.exit_barrier()

    def close(
        self, *, leave_to_launcher: bool = False, stop_saving: Callable[[], None] = lambda: None
    ) -> None:
        self.is_closed = True
        self.heartbeat.close()
        self._agreement.close()
        stop_saving()
        self.directory.close(leave_to_launcher=leave_to_launcher)
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _await_room(self) -> bool:
        """A meeting, once it is time for another look. Return whether the job must leave."""
        retry_at = time.monotonic() + save_interval.seconds_until_retry(1)
        self._status.write("phase", "the wait for room to save")
        with self.heartbeat.during(WorkerPhase.PHASE):
            while time.monotonic() < retry_at and not self.is_asked_to_leave:
                time.sleep(self.ranks.poll_seconds)
        return self.ranks.decide("the wait for room", lambda: self.is_asked_to_leave, any)
