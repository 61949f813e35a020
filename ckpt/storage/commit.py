"""Lets one writer at a time, the holder of the lease, commit, rotate and quarantine checkpoints.

The lease needs no flock, which Lustre and NFS may lack: it is a subdirectory. Its holder commits by
renaming a file out of it, and a successor takes over by renaming it away, so the file system itself
fences off a former holder.
"""

import errno
import itertools
import math
import os
import re
import shutil
import socket
import threading
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from ckpt.storage import directory, rollbacks
from ckpt.storage.directory import MANIFEST, UNFINISHED, Checkpoint, Checksums, Manifest, exists
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt
from slurm_hooks.core.files import decode_versioned
from slurm_hooks.core.log import log

HEARTBEAT_SECONDS = 1.0
_HEARTBEATS_UNTIL_DEAD = 10
_LEASE_VERSION = 1
_REMOVAL_TRIES = 40
# gcsfuse gives EMFILE for a directory with more entries than its --rename-dir-limit.
_CANNOT_RENAME = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EINVAL, errno.EMFILE)
_FAILURE_MARKER = re.compile(r"failed\.([0-9]+)\.\w+")  # with the step and the lease's token
_ROLLBACK_MARKER = "failed.went-back"
_TRASH = "deleted-"  # begins the name of a checkpoint in `RUN_STATE` whose files are yet to go

_deleters: list[threading.Thread] = []


class DirectoryInUse(ResurgeError):
    """Another process holds the directory's lease."""

    def __init__(self, message: str, *, holder: str = "") -> None:
        super().__init__(message)
        self.holder = holder


class CommitTransaction:
    """Creates one checkpoint, for the Checkpointer, a callback or the launcher's snapshot flush.

    Construct it, have every rank write its files into `path`, and call `commit`. What a failed
    transaction leaves is never restored, and `DirectoryWriter.sweep` deletes it.
    """

    def __init__(self, writer: "DirectoryWriter", manifest: Manifest) -> None:
        self._writer, self.manifest = writer, manifest
        self.path = writer.begin(manifest.label)

    def commit(self, checksums: Iterable[Checksums], in_use: Container[Path] = ()) -> Path:
        """Publish the ranks' files, and only then drop older checkpoints. Return the final path."""
        files = {name: blocks for of_rank in checksums for name, blocks in of_rank.items()}
        writer, manifest = self._writer, self.manifest
        writer.publish(self.path, msgspec.structs.replace(manifest, files=files))
        writer.drop_superseded(manifest, in_use)
        if manifest.name is None:
            CrashLoopGuard(writer.path).forget_before(manifest.step)
        return self.path if exists(self.path) else writer.path / manifest.label


class DirectoryWriter(msgspec.Struct, frozen=True):
    """Changes a checkpoint directory. As plain data, it can pass from a worker to its launcher."""

    raw_path: bytes = msgspec.field(name="place")  # msgspec refuses text that is not UTF-8
    token: str  # of the lease; empty until that is acquired
    keep: int

    @property
    def path(self) -> Path:
        """The checkpoint directory."""
        return Path(os.fsdecode(self.raw_path))

    def begin(self, label: str) -> Path:
        """Sweep, then create the subdirectory for a new checkpoint and mark it as unfinished."""
        self.sweep()
        same = [entry for entry in directory.entries(self.path) if entry.label == label]
        path = self.path / (f"{label}.{same[0].revision + 1}" if same else label)
        path.mkdir()
        self._fenced_write(path / UNFINISHED)
        return path

    def sweep(self) -> None:
        """Delete what interrupted or failed saves have left, and finish earlier deletions."""
        await_deletions()
        for entry in directory.entries(self.path):
            if directory.is_unfinished(entry):
                self._discard(entry.path)
        _empty_trash(self.path)

    def publish(self, path: Path, manifest: Manifest) -> None:
        """Write the manifest, which makes `path` a checkpoint. Its files must be on disk."""
        sync(path)  # or a power cut could keep the manifest and lose what it lists
        self._fenced_write(path / MANIFEST, directory.encode_manifest(manifest))
        sync(path)
        sync(self.path)
        with suppress(OSError):  # beside a manifest it means nothing
            (path / UNFINISHED).unlink()

    def drop_superseded(self, saved: Manifest, in_use: Container[Path]) -> None:
        """Quarantine the steps later than the one just saved, and prune. An error only warns."""
        try:
            if saved.name is None:
                self._abandon_after(saved.step)
            self.prune(in_use, rotate=saved.name is None)
        except OSError as error:  # the save itself is safe
            log.warning("cannot delete old checkpoints in %s: %s", self.path, error)

    def roll_back(self, rollback: rollbacks.Rollback) -> list[Path]:
        """Quarantine the later steps, log the rollback, and return those steps' new paths.

        A user's rollback also clears the failures and the loss spikes that those steps met.
        """
        earlier = rollbacks.read_log(self.path)
        moved = self._abandon_after(rollback.step)
        sync(self.path)
        if not rollback.is_for_spike:  # a spike's replay needs its journal
            CrashLoopGuard(self.path).forget_before(math.inf)
            (self.path / directory.RUN_STATE / directory.SPIKE_JOURNAL).unlink(missing_ok=True)
        rollbacks.write_log(self.path, [*earlier, rollback])
        return moved

    def prune(self, in_use: Container[Path] = (), *, rotate: bool = True) -> None:
        """Delete old revisions and, with `rotate`, old steps. Give the rest their plain names.

        The files go in the background, until `await_deletions`.
        """
        committed = self._committed()
        keep = self.keep if rotate else len(committed)
        for entry in directory.superseded(committed, keep):
            if entry.path not in in_use:
                self._discard(entry.path)
        (thread := threading.Thread(target=_empty_trash, args=[self.path])).start()
        _deleters.append(thread)
        for entry in self._committed():
            plain = self.path / entry.label
            if entry.path not in in_use and not os.path.lexists(plain):
                entry.path.rename(plain)

    def quarantine(self, path: Path, reason: str) -> Path:
        """Rename a checkpoint to `<name>.<reason>`, which is neither restored nor deleted."""
        target = path.with_name(f"{path.name}.{reason}")
        while exists(target):
            target = target.with_name(f"{target.name}.again")
        return path.rename(target)

    def _abandon_after(self, step: int) -> list[Path]:
        """Quarantine the steps later than this one, and return their new paths."""
        later = [entry for entry in self._committed() if (entry.step or 0) > step]
        # The newest goes last, so that a crash leaves the run where it was.
        moved = [self.quarantine(entry.path, "abandoned") for entry in reversed(later)]
        if moved:
            kept = ", ".join(path.name for path in moved)
            log.warning("the run went back to step %d; the later steps are kept as %s", step, kept)
        return moved

    def _committed(self) -> list[Checkpoint]:
        return list(filter(directory.is_committed, directory.entries(self.path)))

    def _fenced_write(self, target: Path, text: bytes = b"") -> None:
        """Rename the file out of the lease's directory, which fails once the lease is lost."""
        lease = _lease_path(self.path, self.token)
        try:
            with (lease / "draft").open("wb") as file:
                file.write(text)
                file.flush()
                if text:
                    os.fsync(file.fileno())
            (lease / "draft").replace(target)
        except FileNotFoundError:
            if exists(lease) or not exists(lease.parent):
                raise
            raise ResurgeError(
                f"another process has taken over {self.path}, so this one may no longer save "
                "there; give each run a directory of its own",
                cause=Cause.USER_ERROR,
            ) from None

    def _discard(self, checkpoint: Path) -> None:
        """Move a checkpoint to the trash. The marker is what a former holder cannot write."""
        if checkpoint.is_symlink():  # to another run's checkpoint, which is not ours to delete
            checkpoint.unlink()
            return
        self._fenced_write(checkpoint / UNFINISHED)
        checkpoint.rename(self.path / directory.RUN_STATE / f"{_TRASH}{new_token()}")


def _empty_trash(root: Path) -> None:
    with suppress(OSError):
        for path in list((root / directory.RUN_STATE).glob(f"{_TRASH}*")):
            shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file that someone has open


def await_deletions() -> None:
    """Block until the files of the checkpoints that this process has pruned are gone."""
    with suppress(IndexError):
        while True:
            _deleters.pop().join()


class LeaseHolder(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies the process that holds a lease."""

    version: int = _LEASE_VERSION
    host: str = msgspec.field(default_factory=socket.gethostname)
    pid: int = msgspec.field(default_factory=os.getpid)
    run: str  # the job's run id, whatever the checkpoints say
    attempt: Attempt | None
    restarts: int = 0  # of the workers, within that attempt
    launcher: int = 0  # the pid of its `resurge run`


def can_preempt(old: LeaseHolder, new: LeaseHolder, old_pid_is_alive: bool) -> bool:
    """Return whether `new` may take over at once, or else only if the old heartbeat has stopped."""
    if old.host == new.host and (old.pid == new.pid or not old_pid_is_alive):
        return True
    if old.run == new.run and old.attempt == new.attempt:
        return old.restarts < new.restarts
    return bool(old.run == new.run and old.attempt and new.attempt and old.attempt < new.attempt)


class Lease:
    """Acquires a directory's lease when constructed, and keeps a heartbeat thread until closed."""

    def __init__(self, root: Path, holder: LeaseHolder, token: str = "") -> None:
        self.token = token or new_token()
        self._root, self._holder = root, holder
        self._path = _lease_path(root, self.token)
        for other in _leases(root):
            _take_over(other, holder)
        self._create()
        self._device = root.stat().st_dev
        self.has_vanished = False  # set by the heartbeat each time the directory is deleted
        self._stopped = threading.Event()
        threading.Thread(target=self._heartbeat_loop, name="resurge-lease", daemon=True).start()

    def recreate(self) -> None:
        """Create the directory and the lease again, after someone has deleted both."""
        nearest = next(path for path in (self._root, *self._root.parents) if exists(path))
        if nearest.stat().st_dev != self._device:
            raise OSError(errno.ENODEV, "its file system is not mounted", str(self._root))
        self._create()
        self.has_vanished = False

    def close(self, *, leave_to_launcher: bool = False) -> None:
        """Release the lease, unless the launcher needs it to flush a snapshot."""
        await_deletions()
        self._stopped.set()
        if not leave_to_launcher:
            release_lease(self._root, self.token)

    def _create(self) -> None:
        # Under another name at first, so that a mount which cannot rename is found out now.
        draft = self._path.with_name(f"former-{self._path.name}")
        draft.mkdir(parents=True, exist_ok=True)
        (draft / "holder.json").write_bytes(msgspec.json.encode(self._holder))
        try:
            draft.rename(self._path)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            shutil.rmtree(draft, ignore_errors=True)
            raise ResurgeError(
                f"the file system of {self._root} cannot rename a directory ({error.strerror}), "
                "as with a mounted bucket; save to a POSIX file system, and copy to the bucket "
                "with mirror=",
                cause=Cause.USER_ERROR,
            ) from None
        if _leases(self._root) != [self._path]:
            release_lease(self._root, self.token)
            raise _in_use(self._root, "another process, which started at the same moment,")

    def _heartbeat_loop(self) -> None:
        existed = True
        for count in itertools.count():
            with suppress(OSError):  # a full disk, or a lost lease, shows at the next save
                exists_now = exists(self._path.parent)
                self.has_vanished |= existed and not exists_now
                existed = exists_now
                (self._path / "beat").write_text(str(count))
            if self._stopped.wait(HEARTBEAT_SECONDS):
                return


def new_token() -> str:
    """Return a token for a lease that is yet to be acquired."""
    return os.urandom(8).hex()


def release_lease(root: Path, token: str) -> None:
    """Give up a lease. If that fails, the next writer finds that its heartbeat has stopped."""
    with suppress(OSError):
        _remove_lease(_lease_path(root, token))


def _lease_path(root: Path, token: str) -> Path:
    return root / directory.RUN_STATE / f"writer-{token}"


def _leases(root: Path) -> list[Path]:
    return list((root / directory.RUN_STATE).glob("writer-*"))


def live_launcher(root: Path) -> int | None:
    """Return the pid of a launcher on this host whose worker holds the lease, dead or alive."""
    holders = filter(None, map(_read_holder, _leases(root)))
    pids = (holder.launcher for holder in holders if holder.host == socket.gethostname())
    return next((pid for pid in pids if pid and _is_alive(pid)), None)


def _read_holder(lease: Path) -> LeaseHolder | None:
    with suppress(FileNotFoundError, ValueError):  # it was killed while it took the lease
        text = (lease / "holder.json").read_bytes()
        return decode_versioned(text, LeaseHolder, _LEASE_VERSION, lease)
    return None


def _take_over(lease: Path, new: LeaseHolder) -> None:
    old = _read_holder(lease)
    if old and not can_preempt(old, new, _is_alive(old.pid)) and _has_heartbeat(lease):
        job = f" of job {old.attempt.job}" if old.attempt else ""
        raise _in_use(lease.parents[1], f"process {old.pid}{job} on {old.host}")
    with suppress(FileNotFoundError):
        _remove_lease(lease)


def _remove_lease(lease: Path) -> None:
    """Rename it, and delete it too: on NFS its holder can still reach a renamed directory."""
    former = lease.rename(lease.with_name(f"former-{lease.name}"))
    for _ in range(_REMOVAL_TRIES):  # its holder's heartbeat may put a file back
        shutil.rmtree(former, ignore_errors=True)
        if not exists(former):
            return
        time.sleep(HEARTBEAT_SECONDS / _REMOVAL_TRIES)


def _is_alive(pid: int) -> bool:
    import psutil  # here, so that commands which only read checkpoints start quickly

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def _has_heartbeat(lease: Path) -> bool:
    """Watch the file's content, not its time stamp, so that the hosts' clocks do not matter."""
    seen = set()
    for _ in range(4 * _HEARTBEATS_UNTIL_DEAD):
        with suppress(FileNotFoundError):
            seen.add((lease / "beat").read_text())
        if len(seen - {""}) > 1 or not exists(lease):
            return exists(lease)
        time.sleep(HEARTBEAT_SECONDS / 4)
    return False


def _in_use(root: Path, holder: str) -> DirectoryInUse:
    return DirectoryInUse(
        f"{holder} is saving to {root}; stop it, or give each run a directory of its own, "
        "for instance with {run} in the path",
        holder=holder,
    )


class CrashLoopGuard:
    """Counts the starts that failed without progress, as even a valid checkpoint may cause that.

    It keeps marker files beside the checkpoints, since there may be no launcher or run record.
    """

    def __init__(self, checkpoints: Path) -> None:
        self.path = checkpoints / directory.RUN_STATE

    def count(self) -> int:
        """Return the number of failed starts. The ranks of one start share the lease's token."""
        return len({path.suffix for path in self._markers()})

    @property
    def has_rolled_back(self) -> bool:
        """Whether the run has already rolled back a checkpoint."""
        return exists(self.path / _ROLLBACK_MARKER)

    def record_rollback(self) -> None:
        """Remember that the run has already rolled back to an older checkpoint."""
        (self.path / _ROLLBACK_MARKER).touch()

    def record_failure(self, step: int, token: str) -> None:
        """Count a failure at `step`. Any rank may call it."""
        with suppress(OSError):
            (self.path / f"failed.{step}.{token}").touch()

    def forget_before(self, step: float) -> None:
        """Forget the failures before `step`, since a checkpoint shows the run got past them."""
        with suppress(OSError):
            for path, failed_at in self._markers().items():
                if failed_at < step:
                    path.unlink()
            if not self._markers():
                (self.path / _ROLLBACK_MARKER).unlink(missing_ok=True)

    def _markers(self) -> dict[Path, int]:
        matches = (_FAILURE_MARKER.fullmatch(path.name) for path in self.path.glob("failed.*"))
        return {self.path / match[0]: int(match[1]) for match in matches if match}


def sync(path: Path) -> None:
    """Call fsync on a file or a directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
