"""Runs one rank's lifecycle, under the Checkpointer and the framework callbacks alike.

It acquires the lease, decides when to save, retries failed saves, and exits on request. A
`SaveBackend` does the saving.
"""

import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

from ckpt.diagnosis.classify import cause_to_propagate, classify
from ckpt.ipc import (
    WorkerActivity,
    install_signal_handlers,
    is_checkpointer_handler,
    own_status_block,
)
from ckpt.runs import identity
from ckpt.runs.job_context import config_or_defaults
from ckpt.storage import save_interval
from ckpt.storage.directory import Manifest
from ckpt.storage.save_interval import Interval, SaveKind, SaveSchedule
from ckpt.training.checkpoint_directory import CheckpointDirectory, DiskFull
from ckpt.training.collectives import CollectiveError, SaveStepConsensus, StoreCollectives
from ckpt.training.instrumentation import Heartbeat, WorkerReporter
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.slurm.model import current_attempt

_COLD_SNAPSHOTS = 2  # the first snapshot in each buffer is slow, as it maps the pages
_ABORT_SECONDS = 10  # how long a failing rank waits for the others
_SETUP_STEPS = 3  # in which libraries start, and may replace signal handlers


class RankState(Enum):
    """Says where a Checkpointer or a callback is in its lifecycle."""

    NEW = auto()  # nothing is restored or trained yet
    RESTORED = auto()  # nothing is trained since restore(), so close() saves nothing
    TRAINING = auto()  # the state may have changed, so close() saves it
    INSPECTING = auto()  # restore(name) has loaded a checkpoint that close() must not save
    CLOSED = auto()


_TRANSITIONS = {
    RankState.NEW: {RankState.RESTORED, RankState.TRAINING, RankState.INSPECTING, RankState.CLOSED},
    RankState.RESTORED: {RankState.TRAINING, RankState.INSPECTING, RankState.CLOSED},
    RankState.TRAINING: {RankState.INSPECTING, RankState.CLOSED},
    RankState.INSPECTING: {RankState.RESTORED, RankState.TRAINING, RankState.CLOSED},
    RankState.CLOSED: set(),
}


class RuntimeOptions(NamedTuple):
    """Holds the arguments that the Checkpointer and the callbacks share."""

    directory: str
    every: Interval
    keep: int
    keep_every: int  # 0 for never

    @classmethod
    def parse(
        cls, directory: str | os.PathLike[str], every: int | str, keep: int, keep_every: int | None
    ) -> "RuntimeOptions":
        """Validate the arguments as the user gave them."""
        counts = {"keep": keep, "keep_every": 1 if keep_every is None else keep_every}
        for name, count in counts.items():
            if type(count) is not int or count < 1:
                raise ResurgeError(f"{name}={count!r} must be a whole number from 1 up")
        return cls(parse_path("directory", directory), Interval.parse(every), keep, keep_every or 0)


class SaveResult(NamedTuple):
    """Says how a save or a snapshot ended. Success or failure is the same on every rank."""

    manifest: Manifest
    is_durable: bool  # written to disk, and not just a snapshot in memory
    cost: float = 0  # in seconds of training time, at most
    snapshot_cost: float = 0  # the training time that the copy to memory took
    error: Exception | None = None
    failed_at: float = 0  # by rank 0's clock


class SaveBackend(ABC):
    """Writes the checkpoints for a `RankRuntime`, and passes each result to its `record_result`."""

    @abstractmethod
    def save_now(self) -> None:
        """Collective: save the current step, and wait for the result."""

    def wait_for_save(self) -> None:  # noqa: B027
        """Wait for the save in flight. A backend whose saves block has none."""

    @abstractmethod
    def shut_down(self, *, leave_to_launcher: bool) -> bool:
        """Free the backend's resources. Return whether it has left snapshots to the launcher."""


class RankRuntime:
    """Holds one rank's part in a run. Collective: every rank must construct it.

    Until it is closed, USR1 and TERM ask it to save and exit. It belongs to the main thread.
    """

    backend: SaveBackend  # set by the owner, right after construction

    def __init__(
        self,
        options: RuntimeOptions,
        *,
        mirror: str | None = None,
        flops_per_step: float = 0,
        run: identity.RunId | None = None,
    ) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ResurgeError("train in the main thread, where signals arrive")
        config = config_or_defaults()
        self.collectives = ranks = StoreCollectives()
        self.heartbeat = Heartbeat(flops_per_step, ranks.size)
        self.heartbeat.await_launcher()
        self.reporter = WorkerReporter(config, ranks.rank)
        self.directory = CheckpointDirectory(
            options.directory, mirror, options.keep, run, config, ranks, self.reporter
        )
        seconds_between_failures = config.checkpoint.gpu_hours_between_failures * 3600 / ranks.size
        self.schedule = SaveSchedule(options.every, options.keep_every, seconds_between_failures)
        self.retries = SaveRetryState(self.directory, self.schedule, self.reporter)
        self._consensus = SaveStepConsensus(
            ranks.connect("consensus"), ranks.rank, ranks.size, ranks.poll_seconds
        )
        self._consensus_seconds = ranks.poll_seconds if ranks.size > 1 else 0
        self._array_task, self._attempt = identity.array_task(), current_attempt()
        self._status = own_status_block()
        self._old_handlers = install_signal_handlers()
        self._replaced_handlers: set[signal.Signals] = set()
        self._check_handlers_at = 0.0
        self._results = 0
        self._has_checkpoint = False
        self._began_at: int | None = None
        self._training_state = RankState.TRAINING  # the one that `begin_training` enters
        self.state, self.step = RankState.NEW, 0

    @property
    def is_exit_requested(self) -> bool:
        """Whether a signal or the launcher has asked this rank to save and exit."""
        return bool(self._status.signal or self._status.exit_requested)

    def transition(self, state: RankState) -> None:
        """Enter `state`, or stay in it."""
        assert state is self.state or state in _TRANSITIONS[self.state], (self.state, state)
        self.state = state
        if state in (RankState.RESTORED, RankState.TRAINING):
            self._training_state = state

    def acquire_lease(self) -> None:
        """Collective: become the directory's writer. On a full disk, wait as a save would."""
        for check in range(save_interval.DISK_SPACE_CHECKS):
            with suppress(DiskFull):
                self.directory.acquire_lease()
                return
            if not check:
                self.reporter.warn(f"waiting for disk space or quota in {self.directory.path}")
            if self._wait_for_disk_space():
                self.exit()
        self.directory.acquire_lease()

    def on_restored(self, step: int, state: RankState = RankState.RESTORED) -> None:
        """Record that the checkpoint of `step` has been loaded."""
        self.transition(state)
        self.step, self._has_checkpoint = step, True

    def begin_training(self) -> None:
        """Start the schedule from `step`. The lease must be held."""
        self.transition(self._training_state)
        self._began_at = self.step
        self._status.step, self._status.activity = self.step, WorkerActivity.TRAINING
        self.schedule.start(self.step)
        self.directory.catch_up_mirror()
        if is_checkpointer_handler(self._old_handlers[signal.SIGUSR1]):
            self.reporter.warn(
                "another Checkpointer is open, and only one will save before an interruption; "
                "give all the state to one"
            )

    def on_step(self, step: int) -> None:
        """Record that training has finished `step`."""
        is_first, self.step = self.step == self._began_at, step
        self.heartbeat.step(step)
        if is_first:
            self.transition(RankState.TRAINING)
            self.reporter.first_step(step)

    def check_signal_handlers(self) -> None:
        """Warn, once, if the script or a library has replaced our handler for a signal."""
        status = self._status
        if status.steps > _SETUP_STEPS and status.seconds < self._check_handlers_at:
            return
        self._check_handlers_at = status.seconds + 1
        for number in self._old_handlers.keys() - self._replaced_handlers:
            if not is_checkpointer_handler(handler := signal.getsignal(number)):
                self._replaced_handlers.add(number)
                name = getattr(handler, "__qualname__", None) or getattr(handler, "name", handler)
                self.reporter.warn(
                    f"the Checkpointer's handler for {number.name} has been replaced by {name}, so "
                    "that signal may not lead to a save; set other handlers before making the "
                    "Checkpointer, or have them call the one that they replace"
                )

    def next_action(
        self, *, is_saving: bool = False, can_snapshot: bool = False, needs_plan: bool = False
    ) -> SaveKind:
        """Return what all ranks do after this step. Every rank must call it after every step."""
        schedule, step = self.schedule, self.step
        wanted, lead = SaveKind.NOTHING, 0
        if self.is_exit_requested:
            wanted = SaveKind.EXIT
        elif self.collectives.rank == 0 and not is_saving:
            if self.directory.has_just_vanished():
                schedule.due_in(0, is_durable=True)
            wanted, lead = schedule.due_by_clock(step, self._consensus_seconds, can_snapshot)
            if needs_plan and not wanted:
                wanted, lead = SaveKind.PREPARE, 0
        agreed = self._consensus.after_step(wanted, lead)
        return max(agreed, SaveKind.SAVE) if schedule.is_due_by_step(step) else agreed

    def new_manifest(self, **fields: Any) -> Manifest:
        """Return the manifest for a save of the current step, without its files."""
        return Manifest(
            step=self.step,
            is_milestone=self.schedule.is_milestone(self.step),
            time=time.time(),
            world_size=self.collectives.size,
            run=self.directory.run_id,
            array_task=self._array_task,
            attempt=self._attempt,
            **fields,
        )

    def abort_save(self, manifest: Manifest, error: Exception, *, is_durable: bool) -> SaveResult:
        """Collective, from any thread: delete a failed save's files, and return its result."""
        self.directory.sweep()
        failed_at = self.collectives.run_on_rank0(f"the save of {manifest.label}", time.monotonic)
        return SaveResult(manifest, is_durable, error=error, failed_at=failed_at)

    def record_result(self, result: SaveResult) -> None:
        """Schedule the next save or the retry. Raise if saves have failed too often."""
        self._results += 1
        if result.error:
            self.retries.on_failure(result, result.error)
            return
        is_step_save = result.is_durable and result.manifest.name is None
        snapshot_cost = result.snapshot_cost if self._results > _COLD_SNAPSHOTS else 0
        self.schedule.on_saved(self.step, result.cost if is_step_save else None, snapshot_cost)
        if is_step_save:
            self._has_checkpoint, self._status.save_cost = True, result.cost
        if result.is_durable:
            self.retries.on_success(result.manifest.name)

    def record_crash(self, error: BaseException) -> None:
        """Count an error towards a rollback, if the restored state could be its cause."""
        cause, is_ours = classify(error).cause, isinstance(error, ResurgeError)
        is_bug = cause is Cause.USER_ERROR and isinstance(error, Exception) and not is_ours
        if self._has_checkpoint and (is_bug or cause is Cause.NUMERICS):
            self.directory.record_crash(self.step)

    def require_saved(self) -> None:
        """Wait for the save in flight and for the mirror. Raise if a save has failed."""
        self.backend.wait_for_save()
        phase = WorkerActivity.PHASE if self.directory.mirror else WorkerActivity.SAVING
        with self.heartbeat.during(phase):
            self.directory.await_mirror()
        self.retries.raise_if_failed(self.step)

    def save_final(self) -> None:
        """Collective: save the last step. On a full disk, retry until that or the job must end."""
        self.backend.save_now()
        while self.retries.blocked_on_io_error:
            must_exit = self._wait_for_disk_space()
            self.backend.save_now()
            if must_exit and self.retries.blocked_on_io_error:
                self.exit()
        self.require_saved()
        self.directory.forget_crashes()

    def finish(self) -> None:
        """Collective: close after training has ended, so that any job may use the directory."""
        self.directory.disown()
        self.collectives.exit_barrier()
        self.close()

    def exit(self) -> NoReturn:
        """Collective: close, and exit with 75. The next start brings the mirror up to date."""
        self.backend.wait_for_save()
        if self.directory.has_lease and not self.retries.has_failed_save:
            self._status.activity = WorkerActivity.EXITING
        # Slurm may send TERM again, which must not turn the exit code into 143.
        self._old_handlers = dict.fromkeys(self._old_handlers, signal.SIG_IGN)
        self.collectives.exit_barrier()
        self.close(leave_to_launcher=self.retries.has_failed_save)
        raise SystemExit(EXIT_INTERRUPTED)

    def abort(self, error: BaseException) -> None:
        """Close after an exception, without a new save. The other ranks may be gone."""
        self.collectives.deadline = time.monotonic() + _ABORT_SECONDS
        self._consensus.abandon()
        try:
            with suppress(Exception):  # the script's own error is the one to show
                self.backend.wait_for_save()
            self.record_crash(error)
            # Our own errors reach all ranks through the store, which may end with rank 0.
            if isinstance(error, ResurgeError) and not isinstance(error, CollectiveError):
                with suppress(CollectiveError, RuntimeError):
                    self.collectives.exit_barrier()
        finally:
            self.close(leave_to_launcher=True)

    def close(self, *, leave_to_launcher: bool = False) -> None:
        """Release everything, or leave the snapshots and the lease for the launcher to flush."""
        self.transition(RankState.CLOSED)
        self.heartbeat.close()
        self._consensus.close()
        has_left_snapshots = self.backend.shut_down(leave_to_launcher=leave_to_launcher)
        self.directory.close(leave_to_launcher=has_left_snapshots)
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _wait_for_disk_space(self) -> bool:
        """Collective: sleep until the next try, and return whether any rank is asked to exit."""
        retry_at, name = time.monotonic() + save_interval.seconds_until_retry(1), "disk space wait"
        with self.heartbeat.phase(name):
            while time.monotonic() < retry_at and not self.is_exit_requested:
                time.sleep(self.collectives.poll_seconds)
        return self.collectives.gather_broadcast(f"the {name}", lambda: self.is_exit_requested, any)


class SaveRetryState:
    """Tracks the failed saves: which are outstanding, when to retry, and when to give up."""

    def __init__(
        self, directory: CheckpointDirectory, schedule: SaveSchedule, reporter: WorkerReporter
    ) -> None:
        self._directory, self._schedule, self._reporter = directory, schedule, reporter
        self._failures_in_a_row = 0
        self._retry_at = 0.0  # by rank 0's clock, so that all ranks count alike
        self._errors: dict[str | None, Exception] = {}  # by name, which is None for `step_<n>`

    @property
    def has_failed_save(self) -> bool:
        """Whether the last save of a step has failed."""
        return None in self._errors

    @property
    def blocked_on_io_error(self) -> bool:
        """Whether it failed with an I/O error, such as a full disk."""
        return isinstance(self._errors.get(None), OSError)

    def on_success(self, name: str | None) -> None:
        """Clear the failure that a durable save has made up for."""
        self._errors.pop(name, None)
        self._failures_in_a_row, self._retry_at = 0, 0

    def on_failure(self, result: SaveResult, error: Exception) -> None:
        """Schedule a retry and warn, or raise after too many I/O errors in a row."""
        manifest, is_durable = result.manifest, result.is_durable
        if is_durable:
            self._errors[manifest.name] = error
        if not isinstance(error, OSError):  # the next try blocks, or compares the replicas first
            self._schedule.due_in(0, is_durable=is_durable)
            return
        # A save before the retry is due does not count, or frequent saves would use up all tries.
        is_early = is_durable and result.failed_at < self._retry_at
        if is_durable and not is_early:
            self._failures_in_a_row = count = self._failures_in_a_row + 1
            if count >= save_interval.MAX_FAILED_SAVES:
                raise self._cannot_save(f"{count} times in a row", error)
            self._retry_at = result.failed_at + save_interval.seconds_until_retry(count)
        first_delay = save_interval.seconds_until_retry(1)
        seconds = self._retry_at - result.failed_at if is_durable else first_delay
        self._schedule.due_in(seconds, is_durable=is_durable)
        if manifest.name:
            outlook = f"{manifest.name} stays as it was until you save it again"
        elif is_early:
            return
        else:
            outlook = f"{self._directory.describe()}, and the next try is within {seconds:.0f} s"
        self._reporter.warn(f"could not save {manifest.label}: {error}; {outlook}")

    def raise_if_failed(self, step: int) -> None:
        """Raise for one outstanding failure, and forget it."""
        if self._errors:
            name, error = self._errors.popitem()
            raise self._cannot_save(name or f"step {step}", error)

    def _cannot_save(self, what: str, error: Exception) -> ResurgeError:
        return ResurgeError(
            f"could not save {what}: {error}; {self._directory.describe()}; free disk space in "
            f"{self._directory.path} or fix its file system, and resume",
            cause=cause_to_propagate(error),
        )


def parse_path(name: str, path: object) -> str:
    """Return the argument `name` as text, or raise if it is not a path."""
    if not isinstance(path, str | os.PathLike):
        raise ResurgeError(f"{name}={path!r} must be a path")
    return os.fsdecode(path)
