"""A run's directory, its lease, its mirror and its record. Rank 0 acts on them for all ranks.

Choosing the checkpoint to go on from: the newest that every rank finds whole.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from ckpt.ipc import own_status_block
from ckpt.runs import identity, retry
from ckpt.runs.job_context import CurrentRun, retry_limits
from ckpt.runs.record import History
from ckpt.storage import directory
from ckpt.storage.commit import CrashLoopGuard, DirectoryWriter
from ckpt.storage.directory import Checkpoint, CorruptCheckpoint, Manifest, is_dir, read_manifest
from ckpt.storage.lease import Lease, LeaseHolder
from ckpt.storage.mirror import Mirror
from ckpt.training.collectives import StoreCollectives
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, RetryConfig
from slurm_hooks.core.errors import ResurgeError, is_disk_full
from slurm_hooks.core.events import Attempt, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import (
    CheckpointInfo,
)

T = TypeVar("T")


class _Candidate(NamedTuple):
    checkpoint: Checkpoint
    is_mirrored: bool


def newest_valid(
    writer: DirectoryWriter,
    mirror: Mirror | None,
    ranks: StoreCollectives,
    limits: RetryConfig,
    load: Callable[[Checkpoint], T],
) -> T | None:
    """What `load` returns for it, or None if nothing was ever committed. Rank 0 has the mirror."""
    damaged: dict[_Candidate, CorruptCheckpoint] = {}

    def fetch(candidate: _Candidate) -> Checkpoint:
        if not (mirror and candidate.is_mirrored):
            return candidate.checkpoint
        return candidate.checkpoint._replace(path=mirror.fetch(candidate.checkpoint, writer))

    def tidy_up() -> None:
        for (checkpoint, is_mirrored), damage in damaged.items():
            if is_mirrored:
                log.warning("the mirror's %s is damaged (%s)", checkpoint.path, damage)
            else:
                moved = writer.quarantine(checkpoint.path, "damaged")
                log.warning("%s is damaged (%s); moved to %s", checkpoint.path, damage, moved)
        if candidate.is_mirrored:
            writer.prune()  # gives the copy its plain name

    for candidate in ranks.first("restore()", lambda: _candidates(writer, mirror, limits)):
        try:
            checkpoint = ranks.first("restore()", partial(fetch, candidate))
            loaded = ranks.run_on_all("restore()", partial(load, checkpoint))
        except CorruptCheckpoint as damage:
            damaged[candidate] = damage
        else:
            ranks.first("restore()", tidy_up)
            return loaded
    if damaged:
        details = "; ".join(f"{c.checkpoint.path.name}: {why}" for c, why in damaged.items())
        raise ResurgeError(
            f"every checkpoint in {writer.path} is damaged ({details}); "
            "restore one from a backup, or move them away to start over"
        )
    return None


def check_against_record(
    history: History, attempt: Attempt | None, directory: str, found: int | None
) -> str | None:
    """Compare the step that was found with what the run has saved. Return a warning, if any."""
    saves = history.all(Kind.SAVED, Kind.RESTORED)
    here = [event for event in saves if event.payload(CheckpointInfo).directory == directory]
    if any(event.attempt == attempt for event in here):
        return None  # nothing was interrupted since, so whatever has changed was meant
    # A script may go through several directories, but its first is the same in each attempt.
    first_of_attempt = all(event.attempt != attempt for event in saves)
    expected = here[-1] if here else saves[-1] if saves and first_of_attempt else None
    if expected is None:
        is_lost = not saves and found is None and history.last(Kind.TRAINING)
        return (
            "STARTING OVER FROM STEP 0: this run never committed a checkpoint" if is_lost else None
        )
    saved = expected.payload(CheckpointInfo)
    step, place = saved.step, saved.directory
    if found is None:
        raise ResurgeError(
            f"this run saved step {step} in {place}, but {directory} has no checkpoint; "
            "bring it back there, or submit a new job to start over"
        )
    if here and found < step:
        return f"this run saved step {step}, but falls back to step {found}"
    return None


def _candidates(
    writer: DirectoryWriter, mirror: Mirror | None, limits: RetryConfig
) -> list[_Candidate]:
    _get_over_failures(writer, limits)
    found = [_Candidate(checkpoint, False) for checkpoint in directory.steps(writer.path)]
    try:
        copies = mirror.checkpoints() if mirror else []
    except ResurgeError as error:
        if not found:  # it may hold the whole run
            raise ResurgeError(f"{error}; mend that, or drop mirror= to start over") from None
        log.warning("%s; going on without it", error)
        copies = []
    found += [_Candidate(c, True) for c in copies if not (c.step is None or writer.was_rejected(c))]
    return sorted(found, key=lambda candidate: -(candidate.checkpoint.step or 0))


def _get_over_failures(writer: DirectoryWriter, limits: RetryConfig) -> None:
    """The failures are counted beside the checkpoints, since there may be no launcher or record."""
    failures, checkpoints = CrashLoopGuard(writer.path), directory.steps(writer.path)
    if not (count := failures.count()):
        return
    failure = retry.Failure(Cause.USER_ERROR)
    past = retry.RetryHistory(
        [retry.Retry(failure)] * (count - 1), has_rolled_back=failures.went_back
    )
    decision = retry.decide_retry(
        past, failure, retry.RetryOptions(checkpoints=len(checkpoints)), limits
    )
    if decision.action is retry.RetryAction.STOP:
        raise ResurgeError(
            f"{decision.reason}; mend the cause, then delete {failures.path}/failed.* to try again"
        )
    if decision.action is retry.RetryAction.ROLL_BACK:
        failures.note_going_back()
        log.warning(
            "%s; going back to %s, and keeping the newer checkpoint as %s",
            decision.reason,
            checkpoints[1].label,
            writer.quarantine(checkpoints[0].path, "suspect"),
        )


class DiskFull(ResurgeError):
    """The directory's disk is full, or the owner's quota used up."""


class CheckpointDirectory:
    def __init__(
        self,
        place: str,
        mirror: str | None,
        keep: int,
        ranks: StoreCollectives,
        config: Config,
        run: identity.RunId | None,
    ) -> None:
        """`run` is the job's, if that has been worked out before."""
        self._ranks, self.limits = ranks, retry_limits(config)
        self._run = CurrentRun(config, create=False) if ranks.rank == 0 else None
        self._lease: Lease | None = None
        self.mirror: Mirror | None = None
        self.path, self.job_run, self.run_id = ranks.first(
            "Checkpointer()", lambda: self._find(place, mirror, run)
        )
        self.writer = DirectoryWriter(os.fsencode(self.path), "", keep)
        self._lock = self.mirror.lock if self.mirror else threading.Lock()
        self._in_use: set[Path] = self.mirror.in_use if self.mirror else set()

    def acquire_lease(self) -> None:
        """A meeting. Only from here on can this process change the directory."""
        self.writer = self._ranks.first("the start of training", self._take_lease)

    def require_empty(self) -> None:
        if directory.steps(self.path):
            raise ResurgeError(
                f"{self.path} holds checkpoints; call restore() first, or use a new directory"
            )

    def fetch(self, copy: Checkpoint) -> Path:
        assert self.mirror
        self.mirror.wait()
        return self.mirror.fetch(copy, self._take_lease())

    def begin(self, manifest: Manifest) -> Path:
        assert self._lease and self._run
        with self._lock:
            if self._lease.renew_if_deleted():
                self._lease.has_vanished = False
                identity.note_owner(self.path, self.job_run.text, self._run)
                self.warn(
                    f"{self.path} has been deleted or moved, and its checkpoints with it; "
                    f"making it again, to save {manifest.label}"
                )
            return self.writer.begin(manifest.label)

    def has_just_vanished(self) -> bool:
        """True once after the directory has been deleted, which leaves the run unsaved."""
        if not (self._lease and self._lease.has_vanished):
            return False
        self._lease.has_vanished = False
        return True

    def what_is_kept(self) -> str:
        """For a message about a save that has failed."""
        try:
            newest = directory.steps(self.path)[:1]
        except OSError:
            return "the directory cannot be read"
        return f"the newest checkpoint is {newest[0].label}" if newest else "there is no checkpoint"

    def disown(self) -> None:
        """Training has ended, so any job may have the directory."""
        if self._lease:
            identity.forget_owner(self.path)

    def commit(self, folder: Path, manifest: Manifest, started: float) -> Path:
        with self._lock:
            folder = self.writer.commit(folder, manifest, self._in_use)
        reason = f"saved step {manifest.step} in {time.monotonic() - started:.2f} s"
        if manifest.name:
            log.info("%s as %s", reason, manifest.name)
        else:
            self.report(Kind.SAVED, reason, manifest.step)
            CrashLoopGuard(self.path).forget_before(manifest.step)
        if self.mirror:
            self.mirror.follow(self.writer, Checkpoint(manifest.label, 0, folder))
        return folder

    def sweep(self) -> None:
        """Give back the room that a failed save has taken."""
        if self._lease:
            with suppress(OSError), self._lock:
                self.writer.sweep()

    def catch_up_mirror(self) -> None:
        """With what the launcher wrote out, or what an earlier attempt left uncopied."""
        if self.mirror:
            found = list(filter(directory.is_committed, directory.checkpoints(self.path)))
            for checkpoint in reversed(found):
                self.mirror.follow(self.writer, checkpoint)

    def await_mirror(self) -> None:
        if self.mirror and self.writer.token:
            self.mirror.wait()
            with suppress(OSError), self._lock:
                self.writer.prune()  # what was in use

    def check_against_record(self, found: int | None) -> None:
        assert self._run
        must_resume, own_status_block().must_resume = own_status_block().must_resume, False
        if must_resume and found is None:
            raise ResurgeError(
                f"the workers saved before their restart, but {self.path} has no checkpoint; "
                "keep the directory's name the same from one start to the next"
            )
        history, place = self._run.history(), one_line(str(self.path))
        if warning := check_against_record(history, self._run.attempt, place, found):
            self.warn(warning)

    def require_own(self, checkpoint: Checkpoint, manifest: Manifest) -> None:
        if reason := identity.refusal_reason(manifest, self.job_run, identity.array_task()):
            raise ResurgeError(
                f"{checkpoint.path} is another run's: {reason}; put {{run}} in the directory's path"
            )

    def note_restored(self, step: int, run: str | None) -> None:
        self.run_id = run or self.run_id
        self.report(Kind.RESTORED, f"restored step {step} from {self.path}", step)

    def report(self, kind: Kind, reason: str, step: int) -> None:
        if self._run:
            own_status_block().saved_step = step
            log.info("%s", reason)
            self._run.note(kind, reason, payloads=[CheckpointInfo(step, one_line(str(self.path)))])

    def note_training(self, step: int) -> None:
        if self._run:
            self._run.note(Kind.TRAINING, f"finished step {step}", payloads=[CheckpointInfo(step)])

    def warn(self, warning: str) -> None:
        if self._run:
            log.warning("%s", warning)
            self._run.note(Kind.TROUBLE, warning)

    def close(self, *, leave_to_launcher: bool) -> None:
        if self._lease:
            self._lease.close(leave_to_launcher=leave_to_launcher)

    def _take_lease(self) -> DirectoryWriter:
        assert self._run
        holder = LeaseHolder(
            run=self.job_run.text, attempt=self._run.attempt, restarts=own_status_block().restarts
        )
        try:
            if not self._lease:
                identity.require_unowned(self.path, self.job_run.text, self._run)
                self._lease = Lease(self.path, holder)
            identity.note_owner(self.path, self.job_run.text, self._run)
        except OSError as error:
            problem = f"cannot write in {self.path}: {error.strerror}"
            if is_disk_full(error):
                raise DiskFull(f"{problem}; make room there, and resume") from None
            raise ResurgeError(f"{problem}; get permission, or choose another directory") from None
        return msgspec.structs.replace(self.writer, token=self._lease.token)

    def _find(
        self, place: str, mirror: str | None, run: identity.RunId | None
    ) -> tuple[Path, identity.RunId, str]:
        assert self._run
        run = run or identity.run_id(self._run.record)
        path = path_of(place, run)
        if mirror:
            self.mirror = Mirror(mirror.replace("{run}", run.text))
        try:  # now, so that a wrong path does not come to light only at the first save
            if not is_dir(path):
                path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if not is_disk_full(error):  # which the claim waits out
                raise ResurgeError(
                    f"cannot make {path}: {error.strerror}; choose another directory"
                ) from None
        if "{run}" in place + (mirror or "") and not run.stable:
            log.info(
                "this is run %s; set %s=%s to resume it", run.text, identity.VARIABLE, run.text
            )
        return path, run, run_in(path, run)


def path_of(place: str, run: identity.RunId) -> Path:
    return Path(place.replace("{run}", run.text)).resolve()


def run_in(path: Path, run: identity.RunId) -> str:
    """A directory's run goes on, whichever job runs it."""
    for checkpoint in [] if run.chosen or not is_dir(path) else directory.steps(path):
        with suppress(CorruptCheckpoint):
            return read_manifest(checkpoint.path).run
    return run.text


def as_text(name: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ResurgeError(f"{name}={path!r} must be a path")
    return os.fsdecode(path)
