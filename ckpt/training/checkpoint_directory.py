"""Manages a run's checkpoint directory for its ranks: the lease, restores, commits and mirror."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from ckpt.ipc import await_flush, node_buffers, own_status_block
from ckpt.runs import identity, retry
from ckpt.runs.job_context import CurrentRun, retry_limits
from ckpt.runs.record import History
from ckpt.storage import directory, rollbacks
from ckpt.storage.commit import (
    CommitTransaction,
    CrashLoopGuard,
    DirectoryWriter,
    Lease,
    LeaseHolder,
    new_token,
)
from ckpt.storage.directory import Checkpoint, Checksums, CorruptCheckpoint, Manifest, is_dir
from ckpt.storage.memory_limit import ranks_on_node
from ckpt.storage.mirror import Mirror
from ckpt.storage.snapshot import Destination
from ckpt.training.collectives import StoreCollectives
from ckpt.training.heartbeat import WorkerReporter
from ckpt.training.mirror_uploads import NodeUploader, UploadDispatcher
from ckpt.transfer import SnapshotOffer, SnapshotReader, take_offer
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError, is_disk_full
from slurm_hooks.core.events import Attempt, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import CheckpointInfo

T = TypeVar("T")
_START = "the start of training"  # names a collective in error messages


class DiskFull(ResurgeError):
    """The directory's file system is full, or its owner's quota is used up."""


class _Location(NamedTuple):
    """Says which directory rank 0 has found for the script's template."""

    path: Path
    requested: bytes  # the same, before links are followed
    job_run: identity.RunId
    run_id: str  # that of the checkpoints in it
    is_offered: bool  # the launcher's snapshot is of this directory


class CheckpointDirectory:
    """Lets rank 0 act on the directory for all ranks. Collective: every rank must construct it.

    Any rank may call a method that is marked neither "Collective" nor "Rank 0". The writer thread
    calls `begin`, `commit` and `sweep`.
    """

    # Only rank 0 has these.
    _run: CurrentRun
    _transaction: CommitTransaction

    def __init__(
        self,
        template: str,
        mirror: str | None,
        keep: int,
        run: identity.RunId | None,  # the job's, if that has been looked up before
        config: Config,
        collectives: StoreCollectives,
        reporter: WorkerReporter,
    ) -> None:
        self._collectives, self._reporter = collectives, reporter
        self._limits = retry_limits(config)
        if reporter.run:
            self._run = reporter.run
        self._lease: Lease | None = None
        self.mirror: Mirror | None = None
        self._background_lease: threading.Thread | None = None
        self._has_lost_snapshot = self._has_caught_up = False
        offer = take_offer()
        found = collectives.run_on_rank0(
            "Checkpointer()", lambda: self._create(template, mirror, run, offer)
        )
        self.path, self._requested = found.path, found.requested
        self.job_run, self.run_id = found.job_run, found.run_id
        self.offer = offer if found.is_offered else None  # until it is accepted or declined
        self.writer = DirectoryWriter(os.fsencode(self.path), "", keep)
        self._lock = self.mirror.lock if self.mirror else threading.Lock()
        self._in_use: set[Path] = self.mirror.in_use if self.mirror else set()
        self._uploader: NodeUploader | None = None
        self.has_mirror = bool(mirror)
        if mirror:
            self._share_uploads(mirror.replace("{run}", self.job_run.text))

    @property
    def has_lease(self) -> bool:
        """Whether the run holds the directory's lease."""
        return bool(self.writer.token)

    @property
    def has_snapshot(self) -> bool:
        """Rank 0: whether this start is offered a snapshot, or has resumed from one."""
        return bool(self.offer or self._background_lease)

    def acquire_lease(self) -> None:
        """Collective: become the directory's only writer, or raise DiskFull or ResurgeError."""
        self.decline_offer()
        self.writer = self._collectives.run_on_rank0(_START, self._take_lease)

    def accept_offer(self, step: int) -> None:
        """Collective: go on from the snapshot. The lease is taken later, as the disk may hang."""
        self.offer, own_status_block().must_resume = None, False
        token = self._collectives.run_on_rank0("restore()", new_token)
        self.writer = msgspec.structs.replace(self.writer, token=token)
        if self._collectives.rank == 0:
            self._reporter.restored_from_memory(step)
            self._background_lease = threading.Thread(target=self._try_lease, daemon=True)
            self._background_lease.start()

    def decline_offer(self) -> None:
        """Collective: have the launchers write their snapshot to disk, before it is overwritten."""
        if self.offer:
            self.offer = None
            self._collectives.run_on_rank0(_START, await_flush)

    def fall_back_to_disk(self, error: CorruptCheckpoint) -> None:
        """Collective: give up the snapshot, of which some may be in the script's tensors now."""
        self._reporter.warn(f"cannot restore from memory ({error}); all ranks resume from disk")
        self._has_lost_snapshot = True
        self.decline_offer()

    def destination(self, manifest: Manifest) -> Destination:
        """Return what a launcher needs to turn a snapshot into a checkpoint here."""
        return Destination(manifest, self.writer, self._requested, self.job_run.text)

    def require_empty(self) -> None:
        """Collective: refuse to start a new run over existing checkpoints."""
        self.decline_offer()
        if self._collectives.run_on_rank0(_START, lambda: directory.steps(self.path)):
            raise ResurgeError(
                f"{self.path} holds checkpoints; call restore() first, or use a new directory"
            )

    def load_newest(self, load: Callable[[Checkpoint], T]) -> T | None:
        """Collective: return `load` of the newest checkpoint that is valid on every rank.

        Newer ones, for which it raised CorruptCheckpoint, are quarantined. A new run gets None.
        """
        on_rank0 = partial(self._collectives.run_on_rank0, "restore()")
        corrupt: dict[Checkpoint, CorruptCheckpoint] = {}
        for candidate in on_rank0(self._candidates):
            try:
                checkpoint = on_rank0(partial(self._local_copy, candidate))
                loaded = self._collectives.run_on_all("restore()", partial(load, checkpoint))
            except CorruptCheckpoint as error:
                corrupt[candidate] = error
            else:
                on_rank0(partial(self._accept, candidate, corrupt))
                return loaded
        if corrupt:
            details = "; ".join(f"{c.path.name}: {why}" for c, why in corrupt.items())
            raise ResurgeError(
                f"every checkpoint in {self.path} is corrupt ({details}); "
                "restore one from a backup, or move them away to start over"
            )
        if self._has_lost_snapshot:  # the next workers start with tensors of their own
            raise ResurgeError(
                f"the snapshot is lost, and {self.path} is empty", cause=Cause.NETWORK
            )
        on_rank0(partial(self._check_against_record, None))
        return None

    def find(self, label: str) -> Checkpoint:
        """Rank 0: return the checkpoint with this label, fetching it from the mirror if need be."""
        found = directory.checkpoints(self.path)
        if self.mirror and all(checkpoint.label != label for checkpoint in found):
            found += self.mirror.checkpoints(self.path)
        checkpoint = next((checkpoint for checkpoint in found if checkpoint.label == label), None)
        if checkpoint is None:
            labels = ", ".join(dict.fromkeys(checkpoint.label for checkpoint in found)) or "none"
            raise ResurgeError(f"{self.path} has no checkpoint called {label!r}; it has {labels}")
        if self.mirror and not checkpoint.path.is_absolute():
            self.mirror.wait()
            return checkpoint._replace(path=self.mirror.fetch(checkpoint, self._take_lease()))
        return checkpoint

    def roll_back(self, rollback: rollbacks.Rollback) -> None:
        """Rank 0: take the run back, as the script has asked."""
        with self._lock:
            self.writer.roll_back(rollback)
        self._reporter.rolled_back(rollback.step, self.path)

    def require_same_run(self, checkpoint: Path, manifest: Manifest) -> None:
        """Refuse a checkpoint that another run or array task has saved."""
        if reason := identity.refusal_reason(manifest, self.job_run, identity.array_task()):
            raise ResurgeError(
                f"{checkpoint} is another run's: {reason}; put {{run}} in the directory's path, "
                "or start a new run from it with `resurge ckpt fork`"
            )

    def report_restored(
        self, step: int, run_id: str | None = None, source: Path | None = None
    ) -> None:
        """Record the restore, and adopt the run id that the checkpoint was saved with."""
        self.run_id = run_id or self.run_id
        reason = f"restored step {step} from {source or self.path}"
        self._reporter.checkpoint(Kind.RESTORED, reason, step, self.path)

    def begin(self, manifest: Manifest) -> Path:
        """Rank 0: begin a commit, and return the path that the ranks write their files into."""
        self._await_lease()
        with self._lock:
            if self._lease and not directory.exists(self.path / directory.RUN_STATE):
                self._lease.recreate()
                identity.write_owner(self.path, self.job_run.text, self._run)
                self._reporter.warn(
                    f"{self.path} has been deleted or moved, and its checkpoints with it; "
                    f"creating it again, to save {manifest.label}"
                )
            self._transaction = CommitTransaction(self.writer, manifest)
        return self._transaction.path

    def commit(self, checksums: Iterable[Checksums], started: float) -> Path:
        """Rank 0: commit the ranks' files, report that, and mirror them. Return the final path."""
        manifest = self._transaction.manifest
        with self._lock:
            path = self._transaction.commit(checksums, self._in_use)
        reason = f"saved step {manifest.step} in {time.monotonic() - started:.2f} s"
        if manifest.name:
            log.info("%s as %s", reason, manifest.name)
        else:
            self._reporter.checkpoint(Kind.SAVED, reason, manifest.step, self.path)
        if self.mirror:
            self.mirror.enqueue(self.writer, Checkpoint(manifest.label, 0, path))
        return path

    def oldest_step(self) -> int:
        """Rank 0: return the step of the oldest checkpoint, or 0 if the run would start anew."""
        self._await_lease()
        return min((found.step or 0 for found in directory.steps(self.path)), default=0)

    def roll_back_for_spike(self, step: int) -> None:
        """Rank 0: abandon the checkpoints of later steps, here and in the mirror."""
        with self._lock:
            self.writer.roll_back(rollbacks.Rollback(name="", step=step, attempt=None))

    def sweep(self) -> None:
        """Free the disk space that a failed save has taken."""
        if self._lease:
            with suppress(OSError), self._lock:
                self.writer.sweep()

    def is_ready_to_catch_up(self) -> bool:
        """Return True once after a restore from memory, when the disk has answered."""
        thread = self._background_lease
        if self._has_caught_up or not thread or thread.is_alive():
            return False
        self._has_caught_up = True
        return True

    def has_just_vanished(self) -> bool:
        """Return True once after the directory has been deleted, which leaves the run unsaved."""
        if not (self._lease and self._lease.has_vanished):
            return False
        self._lease.has_vanished = False
        return True

    def describe(self) -> str:
        """Name the newest checkpoint, for the message about a failed save."""
        try:
            found = directory.steps(self.path)
        except OSError:
            return "the directory cannot be read"
        return f"the newest checkpoint is {found[0].label}" if found else "there is no checkpoint"

    def record_crash(self, step: int) -> None:
        """Count a failure at `step`, which the next restore weighs for a rollback."""
        if self.has_lease:
            CrashLoopGuard(self.path).record_failure(step, self.writer.token)

    def forget_crashes(self) -> None:
        """Forget all failures, once training has ended."""
        CrashLoopGuard(self.path).forget_before(math.inf)

    def catch_up_mirror(self) -> None:
        """Start uploading what the launcher has flushed, or an earlier attempt did not upload."""
        if self.mirror and self._lease:
            found = list(filter(directory.is_committed, directory.checkpoints(self.path)))
            for checkpoint in reversed(found):
                self.mirror.enqueue(self.writer, checkpoint)

    def await_mirror(self) -> None:
        """Collective: wait for the uploads, and then prune what they kept in use."""

        def wait_and_prune() -> None:
            if self.mirror and self._lease:
                self.mirror.wait()
                with suppress(OSError), self._lock:
                    self.writer.prune()

        if self.has_mirror and self.has_lease:
            self._collectives.run_on_rank0("the mirror's upload", wait_and_prune)

    def disown(self) -> None:
        """Let any job use the directory from now on."""
        if self._lease:
            identity.remove_owner(self.path)

    def close(self, *, leave_to_launcher: bool) -> None:
        """Release the lease, or leave it to the launcher."""
        if self._lease:
            self._lease.close(leave_to_launcher=leave_to_launcher)

    def stop_uploads(self) -> None:
        """End this node's part in the uploads."""
        if self._uploader:
            self._uploader.close()

    def _share_uploads(self, url: str) -> None:
        """Collective: have the first rank of each node upload a part of every checkpoint."""
        ranks = self._collectives
        stride = ranks.run_on_rank0("Checkpointer()", ranks_on_node)
        others = range(stride, ranks.size, stride)
        if self.mirror and others:
            self.mirror.upload = UploadDispatcher(ranks, self.mirror, others).upload
        elif ranks.rank in others:
            self._uploader = NodeUploader(ranks, url)

    def _create(
        self,
        template: str,
        mirror: str | None,
        run: identity.RunId | None,
        offer: SnapshotOffer | None,
    ) -> _Location:
        """Find the directory, and create it unless the workers resume from its snapshot."""
        run = run or identity.run_id(self._run.record)
        requested = os.fsencode(Path(template.replace("{run}", run.text)).absolute())
        if mirror:
            self.mirror = Mirror(mirror.replace("{run}", run.text))
        if offer and (offered := _destination_or_flush(offer, requested)):
            return _Location(offered.writer.path, requested, run, offered.manifest.run, True)
        path = identity.expand_path(template, run)
        if warning := identity.dated_directory_warning(str(path)):
            self._reporter.warn(warning)
        try:  # now, so that a wrong path does not come to light only at the first save
            if not is_dir(path):
                path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if not is_disk_full(error):  # acquiring the lease waits for disk space
                raise ResurgeError(
                    f"cannot make {path}: {error.strerror}; choose another directory"
                ) from None
        if "{run}" in template + (mirror or "") and not run.stable:
            setting = f"{identity.RUN_ID_VARIABLE}={run.text}"
            log.info("this is run %s; set %s to resume it", run.text, setting)
        return _Location(path, requested, run, run_id_in(path, run), False)

    def _take_lease(self) -> DirectoryWriter:
        try:
            self._await_lease()
            lease = self._acquire()
        except OSError as error:
            problem = f"cannot write in {self.path}: {error.strerror}"
            if is_disk_full(error):
                raise DiskFull(f"{problem}; free disk space there, and resume") from None
            raise ResurgeError(f"{problem}; get permission, or choose another directory") from None
        return msgspec.structs.replace(self.writer, token=lease.token)

    def _acquire(self) -> Lease:
        run, status = self.job_run.text, own_status_block()
        if not self._lease:
            identity.require_unowned(self.path, run, self._run)
            holder = LeaseHolder(
                run=run,
                attempt=self._run.attempt,
                restarts=status.restarts,
                launcher=status.launcher_pid,
            )
            self._lease = Lease(self.path, holder, self.writer.token)
        identity.write_owner(self.path, run, self._run)
        return self._lease

    def _try_lease(self) -> None:
        with suppress(OSError, ResurgeError):  # the first save tries again, and reports it
            self._acquire()
            self.catch_up_mirror()

    def _await_lease(self) -> None:
        if self._background_lease:
            self._background_lease.join()
            if not self._lease:
                self._acquire()

    def _candidates(self) -> list[Checkpoint]:
        """Return the steps in the directory and in the mirror, newest first."""
        self._break_crash_loop()
        found = directory.steps(self.path)
        try:
            copies = self.mirror.checkpoints(self.path) if self.mirror else []
        except ResurgeError as error:
            if not found:  # it may hold the whole run
                raise ResurgeError(f"{error}; fix that, or drop mirror= to start over") from None
            log.warning("%s; continuing without it", error)
            copies = []
        copies = [copy for copy in copies if copy.step is not None]
        is_new_fork = copies and _run_of(found[:1]) == ""
        if self.mirror and is_new_fork and (run := _run_of(copies, self.mirror.manifest)):
            raise ResurgeError(
                f"{self.path} is a new fork, but {self.mirror.name} holds run {run}; "
                "give the fork a mirror of its own"
            )
        return sorted(found + copies, key=lambda checkpoint: -(checkpoint.step or 0))

    def _break_crash_loop(self) -> None:
        """Roll back by one checkpoint, or stop the run, if starts from the newest keep failing."""
        guard, checkpoints = CrashLoopGuard(self.path), directory.steps(self.path)
        if not (count := guard.count()):
            return
        failure = retry.Failure(Cause.USER_ERROR)
        earlier = [retry.Retry(failure)] * (count - 1)
        history = retry.RetryHistory(earlier, has_rolled_back=guard.has_rolled_back)
        options = retry.RetryOptions(checkpoints=len(checkpoints))
        decision = retry.decide_retry(history, failure, options, self._limits)
        if decision.action is retry.RetryAction.STOP:
            raise ResurgeError(
                f"{decision.reason}; fix the cause, then delete {guard.path}/failed.* to try again"
            )
        if decision.action is retry.RetryAction.ROLL_BACK:
            guard.record_rollback()
            moved = self.writer.quarantine(checkpoints[0].path, "suspect")
            older = checkpoints[1].label
            log.warning("%s; rolling back to %s, and keeping %s", decision.reason, older, moved)

    def _local_copy(self, checkpoint: Checkpoint) -> Checkpoint:
        if self.mirror and not checkpoint.path.is_absolute():
            return checkpoint._replace(path=self.mirror.fetch(checkpoint, self.writer))
        return checkpoint

    def _accept(self, valid: Checkpoint, corrupt: dict[Checkpoint, CorruptCheckpoint]) -> None:
        """Quarantine the corrupt checkpoints, now that an older one has proved to be valid."""
        for checkpoint, error in corrupt.items():
            if checkpoint.path.is_absolute():
                moved = self.writer.quarantine(checkpoint.path, "damaged")
                log.warning("%s is corrupt (%s); moved to %s", checkpoint.path, error, moved)
            else:
                log.warning("the mirror's %s is corrupt (%s)", checkpoint.path, error)
        if not valid.path.is_absolute():
            self.writer.prune()  # gives the fetched copy its plain name
        self._check_against_record(valid.step)

    def _check_against_record(self, found: int | None) -> None:
        must_resume, own_status_block().must_resume = own_status_block().must_resume, False
        if must_resume and found is None:
            raise ResurgeError(
                f"the workers saved before their restart, but {self.path} has no checkpoint; "
                "keep the directory's name the same from one start to the next"
            )
        history, path = self._run.history(), one_line(str(self.path))
        if found in [rollback.step for rollback in rollbacks.read_log(self.path)[-1:]]:
            return  # a rollback explains the earlier step
        if warning := _lost_progress(history, self._run.attempt, path, found):
            self._reporter.warn(warning)


def run_id_in(path: Path, run: identity.RunId) -> str:
    """Return the run id of the checkpoints in `path`, unless the user chose one or it has none."""
    return _run_of([] if run.chosen or not is_dir(path) else directory.steps(path)) or run.text


def _run_of(
    checkpoints: Iterable[Checkpoint],
    read: Callable[[Path], Manifest] = directory.read_manifest_head,
) -> str | None:
    """Return the run that the first valid manifest names, which is empty in a new fork."""
    for checkpoint in checkpoints:
        with suppress(CorruptCheckpoint):
            return read(checkpoint.path).run
    return None


def _destination_or_flush(offer: SnapshotOffer, requested: bytes) -> Destination | None:
    """Return a snapshot's destination if it is that directory. Otherwise have it written out."""
    with suppress(CorruptCheckpoint), closing(SnapshotReader(offer, node_buffers(), 0)) as reader:
        if reader.destination.requested_path == requested:
            return reader.destination
    await_flush()  # it is of another of the script's directories, or out of reach
    return None


def _lost_progress(
    history: History, attempt: Attempt | None, path: str, found: int | None
) -> str | None:
    """Return a warning if the run record has a later step than `found`. Raise if all are gone."""
    events = history.all(Kind.SAVED, Kind.RESTORED)
    # A restore from memory names no directory, and shows nothing of what is on disk.
    saves = [e for e in events if e.kind is Kind.SAVED or e.payload(CheckpointInfo).directory]
    if not saves:
        if found is None and history.last(Kind.TRAINING):
            return "STARTING OVER FROM STEP 0: this run never committed a checkpoint"
        return None
    here = [event for event in saves if event.payload(CheckpointInfo).directory == path]
    # If this attempt has saved or restored, nothing interrupted it since, so any change was meant.
    # A script may go through several directories, but its first is the same in each attempt.
    if any(event.attempt == attempt for event in here or saves):
        return None
    saved = (here or saves)[-1].payload(CheckpointInfo)
    if found is None:
        raise ResurgeError(
            f"this run saved step {saved.step} in {saved.directory}, but {path} has no checkpoint; "
            "put it back there, or submit a new job to start over"
        )
    if here and found < saved.step:
        return f"this run saved step {saved.step}, but falls back to step {found}"
    return None
