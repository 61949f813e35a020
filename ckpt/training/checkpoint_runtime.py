"""Extends a rank's runtime with a checkpoint directory, for the Checkpointer and the callbacks.

It acquires the lease, and retries failed saves. A `SaveBackend` does the saving.
"""

import os
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from ckpt.diagnosis.classify import cause_to_propagate, classify
from ckpt.ipc import WorkerActivity
from ckpt.runs import identity
from ckpt.storage import save_interval
from ckpt.storage.commit import await_deletions
from ckpt.storage.directory import Manifest
from ckpt.storage.save_interval import Interval, SaveKind, SaveSchedule, SnapshotPace
from ckpt.training.checkpoint_directory import CheckpointDirectory, DiskFull
from ckpt.training.heartbeat import WorkerReporter
from ckpt.training.runtime import RankRuntime, RankState
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.model import current_attempt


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
    """Writes a `CheckpointRuntime`'s checkpoints, and passes each result to `record_result`."""

    @abstractmethod
    def save_now(self) -> None:
        """Collective: save the current step, and wait for the result."""

    def wait_for_save(self) -> None:  # noqa: B027
        """Wait for the save in flight. A backend whose saves block has none."""

    @abstractmethod
    def shut_down(self, *, leave_to_launcher: bool) -> bool:
        """Free the backend's resources. Return whether it has left snapshots to the launcher."""


class CheckpointRuntime(RankRuntime):
    """Adds the saves into a directory that Resurge manages. Collective, like its base class."""

    backend: SaveBackend  # set by the owner, right after construction

    def __init__(
        self,
        options: RuntimeOptions,
        *,
        mirror: str | None = None,
        flops_per_step: float = 0,
        run: identity.RunId | None = None,
    ) -> None:
        super().__init__(options.every, options.keep_every, flops_per_step)
        path, keep, ranks = options.directory, options.keep, self.collectives
        try:
            self.directory = CheckpointDirectory(
                path, mirror, keep, run, self._config, ranks, self.reporter
            )
        except BaseException:
            self.close()
            raise
        self.retries = SaveRetryState(self.directory, self.schedule, self.reporter)
        self._array_task, self._attempt = identity.array_task(), current_attempt()
        self._has_checkpoint = False

    def pace_snapshots(self, every: Interval) -> None:
        """Collective: take `snapshot_every=`, and what the launcher knows from earlier workers."""
        status = self._status
        if every.steps and not self.collectives.gather_broadcast(
            "Checkpointer()", lambda: bool(status.pid), all
        ):
            every = Interval()  # only a launcher could use a snapshot
        self.schedule.pace = SnapshotPace(
            every, status.snapshot_cost, status.seconds_between_failures
        )

    def acquire_lease(self) -> None:
        """Collective: become the directory's writer. On a full disk, wait as a save would."""
        for check in range(save_interval.DISK_SPACE_CHECKS):
            with suppress(DiskFull):
                self.directory.acquire_lease()
                return
            if not check:
                self.reporter.warn(f"waiting for disk space or quota in {self.directory.path}")
            if self._wait_for_disk_space():
                self.exit_after_save()
        self.directory.acquire_lease()

    def on_restored(self, step: int, state: RankState = RankState.RESTORED) -> None:
        """Record that the checkpoint of `step` has been loaded."""
        self.transition(state)
        self.step, self._has_checkpoint = step, True

    def begin_training(self) -> None:
        """Start the schedule from `step`. The lease must be held."""
        super().begin_training()
        self.directory.catch_up_mirror()

    def new_manifest(self, **fields: Any) -> Manifest:
        """Return the manifest for a save of the current step, without its files."""
        return Manifest(
            step=self.step,
            is_milestone=self.schedule.is_milestone(self.step),
            spike_step=self.spikes.unrecovered_step,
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
        if result.error:
            self.retries.on_failure(result, result.error)
            return
        is_step_save = result.is_durable and result.manifest.name is None
        self.schedule.on_saved(
            self.step, result.cost if is_step_save else None, result.snapshot_cost
        )
        self._status.snapshot_cost = self.schedule.pace.steady_cost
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
        """Collective: wait for the save in flight and for the mirror. Raise if one has failed."""
        self.backend.wait_for_save()
        phase = WorkerActivity.PHASE if self.directory.has_mirror else WorkerActivity.SAVING
        if self.state is not RankState.CLOSED:
            with self.heartbeat.during(phase):
                self.directory.await_mirror()
                await_deletions()
        self.retries.raise_if_failed(self.step)

    def save_final(self) -> None:
        """Collective: save the last step. On a full disk, retry until that or the job must end."""
        self.backend.save_now()
        while self.retries.blocked_on_io_error:
            must_exit = self._wait_for_disk_space()
            self.backend.save_now()
            if must_exit and self.retries.blocked_on_io_error:
                self.exit_after_save()
        self.require_saved()
        self.directory.forget_crashes()

    def finish(self) -> None:
        """Collective: close after training has ended, so that any job may use the directory."""
        self.directory.disown()
        super().finish()

    def exit_after_save(self) -> NoReturn:
        """Collective: exit with 75 once the save has ended. The next start updates the mirror."""
        self.backend.wait_for_save()
        self.exit(has_saved=self.directory.has_lease and not self.retries.has_failed_save)

    def _due_by_clock(self, *, can_snapshot: bool) -> tuple[SaveKind, int]:
        if self.directory.has_just_vanished():
            self.schedule.due_in(0, is_durable=True)
        if self.directory.is_ready_to_catch_up():
            self.schedule.save_soon()
        return super()._due_by_clock(can_snapshot=can_snapshot)

    def _before_abort(self, error: BaseException) -> None:
        with suppress(Exception):  # the script's own error is the one to show
            self.backend.wait_for_save()
        self.record_crash(error)

    def _stop_threads(self) -> None:
        super()._stop_threads()
        if hasattr(self, "directory"):
            self.directory.stop_uploads()

    def _release(self, *, leave_to_launcher: bool) -> None:
        if hasattr(self, "backend"):  # or else the construction has failed
            has_left_snapshots = self.backend.shut_down(leave_to_launcher=leave_to_launcher)
            self.directory.close(leave_to_launcher=has_left_snapshots)

    def _wait_for_disk_space(self) -> bool:
        """Collective: sleep until the next try, and return whether any rank is asked to exit."""
        retry_at, name = time.monotonic() + save_interval.seconds_until_retry(1), "disk space wait"
        with self.heartbeat.phase(name):
            while time.monotonic() < retry_at and not self.is_exit_requested:
                time.sleep(0.05)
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
            if isinstance(error, ResurgeError):  # such as for NaN, which is not the disk's fault
                raise error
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
