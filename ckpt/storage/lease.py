"""One live writer for each directory, without flock, which Lustre and NFS may not have.

The lease is a folder. Its holder commits by moving a file out of that folder, and a successor
takes over by moving the folder away, so the file system itself turns a former holder down.
"""

import errno
import itertools
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from ckpt.storage.directory import exists
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt
from slurm_hooks.core.files import decode_versioned

FOLDER = ".run"
VERSION = 1
HEARTBEAT_SECONDS = 1.0
_BEATS_UNTIL_DEAD = 10


class LeaseHolder(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    host: str = msgspec.field(default_factory=socket.gethostname)
    pid: int = msgspec.field(default_factory=os.getpid)
    run: str  # as the job knows it, whatever the directory says
    attempt: Attempt | None
    restarts: int = 0  # of the workers, within that attempt


def can_preempt(old: LeaseHolder, new: LeaseHolder, old_pid_is_alive: bool) -> bool:
    """Whether `new` may take over at once. If not, only silence lets it."""
    if old.host == new.host and (old.pid == new.pid or not old_pid_is_alive):
        return True
    if old.run == new.run and old.attempt == new.attempt:
        return old.restarts < new.restarts
    return bool(old.run == new.run and old.attempt and new.attempt and old.attempt < new.attempt)


class Lease:
    def __init__(self, directory: Path, holder: LeaseHolder) -> None:
        self.token = os.urandom(8).hex()
        self._directory, self._holder = directory, holder
        for folder in _leases(directory):
            _take_from(folder, holder)
        own = self._make()
        self._device = directory.stat().st_dev
        self.has_vanished = False  # set once each time that the directory is deleted
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, args=[own], name="resurge-lease", daemon=True).start()

    def renew_if_deleted(self) -> bool:
        """Make the directory and the lease again, if both are gone. Return whether they were."""
        if exists(self._directory / FOLDER):
            return False
        nearest = next(path for path in (self._directory, *self._directory.parents) if exists(path))
        if nearest.stat().st_dev != self._device:
            raise OSError(errno.ENODEV, "its file system is not mounted", str(self._directory))
        self._make()
        return True

    def close(self, *, leave_to_launcher: bool = False) -> None:
        self._stopped.set()
        if not leave_to_launcher:
            release(self._directory, self.token)

    def _make(self) -> Path:
        own = _folder(self._directory, self.token)
        own.mkdir(parents=True)
        (own / "holder.json").write_bytes(msgspec.json.encode(self._holder))
        if _leases(self._directory) != [own]:
            release(self._directory, self.token)
            raise _taken(self._directory, "another process, which started at the same moment,")
        return own

    def _beat(self, folder: Path) -> None:
        was_there = True
        for count in itertools.count():
            with suppress(OSError):  # a full disk, or a lost lease, shows at the next save
                is_there = exists(folder.parent)
                self.has_vanished |= was_there and not is_there
                was_there = is_there
                (folder / "beat").write_text(str(count))
            if self._stopped.wait(HEARTBEAT_SECONDS):
                return


@contextmanager
def held(directory: Path, token: str) -> Iterator[Path]:
    folder = _folder(directory, token)
    try:
        yield folder
    except FileNotFoundError:
        if exists(folder) or not exists(folder.parent):
            raise
        raise ResurgeError(
            f"another process has taken over {directory}, so this one may no longer save there; "
            "give each run a directory of its own",
            cause=Cause.USER_ERROR,
        ) from None


def release(directory: Path, token: str) -> None:
    with suppress(OSError):  # the next writer finds it silent
        _remove(_folder(directory, token))


def _folder(directory: Path, token: str) -> Path:
    return directory / FOLDER / f"writer-{token}"


def _leases(directory: Path) -> list[Path]:
    return list((directory / FOLDER).glob("writer-*"))


def _take_from(folder: Path, new: LeaseHolder) -> None:
    old = None
    with suppress(FileNotFoundError, ValueError):  # it was killed while it took the lease
        old = decode_versioned((folder / "holder.json").read_bytes(), LeaseHolder, VERSION, folder)
    if old and not can_preempt(old, new, _is_alive(old.pid)) and _is_beating(folder):
        job = f" of job {old.attempt.job}" if old.attempt else ""
        raise _taken(folder.parents[1], f"process {old.pid}{job} on {old.host}")
    with suppress(FileNotFoundError):
        _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(folder.with_name(f"former-{folder.name}")), ignore_errors=True)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def _is_beating(folder: Path) -> bool:
    """By content, not by time stamp, so that the two hosts' clocks do not matter."""
    seen = set()
    for _ in range(4 * _BEATS_UNTIL_DEAD):
        with suppress(FileNotFoundError):
            seen.add((folder / "beat").read_text())
        if len(seen - {""}) > 1 or not exists(folder):
            return exists(folder)
        time.sleep(HEARTBEAT_SECONDS / 4)
    return False


def _taken(directory: Path, who: str) -> ResurgeError:
    return ResurgeError(
        f"{who} is saving to {directory}; end it, or give each run a directory of its own, "
        "for instance with {run} in the path"
    )
