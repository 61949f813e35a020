"""Admits one writer to a checkpoint directory, without flock, which Lustre and NFS may lack.

The lease is a subdirectory. Its holder commits by renaming a file out of it, and a successor takes
over by renaming it away, so the file system itself fences off a former holder.
"""

import errno
import itertools
import os
import shutil
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from ckpt.storage.directory import RUN_STATE, exists, lease_path
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt
from slurm_hooks.core.files import decode_versioned

VERSION = 1
HEARTBEAT_SECONDS = 1.0
_HEARTBEATS_UNTIL_DEAD = 10


class LeaseHolder(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies the process that holds a lease."""

    version: int = VERSION
    host: str = msgspec.field(default_factory=socket.gethostname)
    pid: int = msgspec.field(default_factory=os.getpid)
    run: str  # the job's run id, whatever the checkpoints say
    attempt: Attempt | None
    restarts: int = 0  # of the workers, within that attempt


def can_preempt(old: LeaseHolder, new: LeaseHolder, old_pid_is_alive: bool) -> bool:
    """Return whether `new` may take over at once, or else only if the old heartbeat has stopped."""
    if old.host == new.host and (old.pid == new.pid or not old_pid_is_alive):
        return True
    if old.run == new.run and old.attempt == new.attempt:
        return old.restarts < new.restarts
    return bool(old.run == new.run and old.attempt and new.attempt and old.attempt < new.attempt)


class Lease:
    """Acquires a directory's lease when constructed, and keeps a heartbeat thread until closed."""

    def __init__(self, directory: Path, holder: LeaseHolder) -> None:
        self.token = os.urandom(8).hex()
        self._directory, self._holder = directory, holder
        self._path = lease_path(directory, self.token)
        for other in _leases(directory):
            _take_over(other, holder)
        self._create()
        self._device = directory.stat().st_dev
        self.has_vanished = False  # set by the heartbeat each time the directory is deleted
        self._stopped = threading.Event()
        threading.Thread(target=self._heartbeat_loop, name="resurge-lease", daemon=True).start()

    def recreate(self) -> None:
        """Create the directory and the lease again, after someone has deleted both."""
        nearest = next(path for path in (self._directory, *self._directory.parents) if exists(path))
        if nearest.stat().st_dev != self._device:
            raise OSError(errno.ENODEV, "its file system is not mounted", str(self._directory))
        self._create()
        self.has_vanished = False

    def close(self, *, leave_to_launcher: bool = False) -> None:
        """Release the lease, unless the launcher needs it to flush a snapshot."""
        self._stopped.set()
        if not leave_to_launcher:
            release(self._directory, self.token)

    def _create(self) -> None:
        self._path.mkdir(parents=True)
        (self._path / "holder.json").write_bytes(msgspec.json.encode(self._holder))
        if _leases(self._directory) != [self._path]:
            release(self._directory, self.token)
            raise _in_use(self._directory, "another process, which started at the same moment,")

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


def release(directory: Path, token: str) -> None:
    """Give up a lease. If that fails, the next writer finds that its heartbeat has stopped."""
    with suppress(OSError):
        _remove(lease_path(directory, token))


def _leases(directory: Path) -> list[Path]:
    return list((directory / RUN_STATE).glob("writer-*"))


def _take_over(lease: Path, new: LeaseHolder) -> None:
    old = None
    with suppress(FileNotFoundError, ValueError):  # it was killed while it took the lease
        old = decode_versioned((lease / "holder.json").read_bytes(), LeaseHolder, VERSION, lease)
    if old and not can_preempt(old, new, _is_alive(old.pid)) and _has_heartbeat(lease):
        job = f" of job {old.attempt.job}" if old.attempt else ""
        raise _in_use(lease.parents[1], f"process {old.pid}{job} on {old.host}")
    with suppress(FileNotFoundError):
        _remove(lease)


def _remove(lease: Path) -> None:
    shutil.rmtree(lease.rename(lease.with_name(f"former-{lease.name}")), ignore_errors=True)


def _is_alive(pid: int) -> bool:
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


def _in_use(directory: Path, holder: str) -> ResurgeError:
    return ResurgeError(
        f"{holder} is saving to {directory}; stop it, or give each run a directory of its own, "
        "for instance with {run} in the path"
    )
