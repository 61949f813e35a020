"""The sole right to give an attempt its successor.

Claims are numbered files, made by exclusive create, which works where flock does not. None is
ever deleted: whoever finds one expired makes the next, so two can never both take one over.
"""

import itertools
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

# Far longer than the few Slurm calls that are made under a claim.
LEASE_SECONDS = 300


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Wait for the current holder, if there is one."""
    folder.mkdir(exist_ok=True)
    for number in itertools.count():
        path = folder / f"claim-{number}"
        try:
            with path.open("x") as file:
                file.write(f"{socket.gethostname()} {os.getpid()}\n")
            break
        except FileExistsError:
            while _is_held(path):
                time.sleep(0.1)
    try:
        yield
    finally:
        os.utime(path, (0, 0))


def _is_held(path: Path) -> bool:
    holder = path.read_text()  # opened first, which refreshes what NFS knows of the file
    if time.time() - path.stat().st_mtime > LEASE_SECONDS:
        return False
    host, _, pid = holder.partition(" ")
    return host != socket.gethostname() or not pid.endswith("\n") or psutil.pid_exists(int(pid))
