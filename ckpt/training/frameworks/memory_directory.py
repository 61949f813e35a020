"""Provides a directory in memory, for a framework that can only save to a path."""

import os
import shutil
import subprocess
from pathlib import Path

from slurm_hooks.core.events import one_line

_UNSHARE = ("unshare", "--map-root-user", "--mount")
# It holds the mount until its input is closed.
_MOUNT = 'mount -n -t tmpfs -o "size=$1" resurge /dev/shm && mkdir -p "/dev/shm/$2" && echo && cat'


class MemoryDirectory:
    """Holds a tmpfs of at most `size` bytes. The constructor raises OSError if it cannot have one.

    A child process mounts it in namespaces of its own, which takes no privileges, and ends. Then
    only our descriptor refers to it, so the kernel frees it however this process ends.
    """

    def __init__(self, size: int) -> None:
        # Code that resolves our path gets /proc/<name>, and fails instead of writing elsewhere.
        inner = f"proc/resurge-{os.urandom(8).hex()}"
        command = [*_UNSHARE, "sh", "-c", _MOUNT, "sh", str(max(size, 1)), inner]  # 0 is no limit
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as child:
            assert child.stdout and child.stderr
            if not child.stdout.readline():
                problem = one_line(child.stderr.read().decode(errors="replace").strip())
                raise OSError(f"cannot mount a tmpfs in a user namespace: {problem}")
            self._descriptor = os.open(f"/proc/{child.pid}/root/dev/shm/{inner}", os.O_DIRECTORY)
        self.path = Path(f"/proc/self/fd/{self._descriptor}/checkpoint")

    def clear(self) -> None:
        """Delete `path`, and free the memory of its files."""
        shutil.rmtree(self.path, ignore_errors=True)

    def close(self) -> None:
        """Give up the file system."""
        self.clear()  # a forked child, such as a loader's worker, may have the descriptor too
        os.close(self._descriptor)
