"""Lets one process at a time resubmit an attempt.

Claims are numbered files, made by exclusive create, which works where flock does not. None is
ever deleted: whoever finds one expired makes the next, so two can never both take one over.
"""

import itertools
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from slurm_hooks.core.errors import ResurgeError

# A holder that outlasts this can submit a second job, but never start it.
LEASE_SECONDS = 60


class Busy(ResurgeError):
    """Raised when another process holds the claim."""


@contextmanager
def claim(directory: Path, *, wait: bool = True) -> Iterator[Path]:
    """Claim `directory` and yield the claim's file. Without `wait`, raise Busy if it is held."""
    directory.mkdir(exist_ok=True)
    for number in itertools.count():
        path = directory / f"claim-{number}"
        try:
            path.touch(exist_ok=False)
            break
        except FileExistsError:
            while _is_held(path):
                if not wait:
                    raise Busy("another process is resubmitting it") from None
                time.sleep(0.1)
    try:  # a claim that a full disk has left empty is given up too
        path.write_text(f"{socket.gethostname()} {os.getpid()}\n")
        yield path
    finally:
        os.utime(path, (0, 0))


def is_first(claimed: Path) -> bool:
    """Return whether no process has held the claim before."""
    return claimed.name == "claim-0"


def is_lost(claimed: Path) -> bool:
    """Return whether another process has taken the claim over."""
    return claimed.with_name(f"claim-{int(claimed.name.removeprefix('claim-')) + 1}").exists()


def _file_server_time(directory: Path) -> float:
    """Return the time by the clock that dates the claims, which may differ from this host's."""
    (clock := directory / "clock").touch()
    return clock.stat().st_mtime


def _is_held(path: Path) -> bool:
    holder = path.read_text()  # opened first, which refreshes what NFS knows of the file
    if _file_server_time(path.parent) - path.stat().st_mtime > LEASE_SECONDS:
        return False
    host, _, pid = holder.partition(" ")
    if host != socket.gethostname() or not pid.endswith("\n"):
        return True
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False
