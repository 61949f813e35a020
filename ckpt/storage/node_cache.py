"""Lets the ranks of a node fetch each block of a snapshot once between them."""

import fcntl
import os
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ckpt.storage import memory_limit
from ckpt.storage.snapshot import PAGE
from slurm_hooks.core.processes import memory_file

# The file is sparse. It begins with a byte for each page, which says that a block starts there,
# and then has a range for each rank's shard.
_SHARD_BYTES, _FLAG_BYTES = 1 << 40, 1 << 50
# Unlike lockf's, these locks see no false deadlock between threads. Some builds lack the name.
_F_OFD_SETLKW = 38
_FLOCK = struct.Struct("hhqqi4x")


class NodeCache:
    """Keeps blocks in a memfd that the node's ranks share, until the last of them closes it.

    Each rank proposes a memfd of its own, and `elect` returns the first proposal on its node. The
    first rank to want a block fetches it under a lock, which ends with that rank's failure or
    death. A rank that cannot use the cache fetches for itself. Any thread may call `read_into`.
    """

    def __init__(self, elect: Callable[[bytes], bytes]) -> None:
        self._elect, self._lock = elect, threading.Lock()
        self._proposed: int | None = None
        self._shared: int | None = None
        self._capacity = 0

    def read_into(
        self, data: memoryview, rank: int, start: int, fetch: Callable[[], object]
    ) -> None:
        """Fill `data` with the block at `start` of a rank's shard. `fetch` does, if it is new."""
        if (shared := self._open()) is None:
            fetch()
            return
        place = rank * _SHARD_BYTES + start
        flag = place // PAGE
        _lock_byte(shared, flag, fcntl.F_WRLCK)
        try:
            if os.pread(shared, 1, flag) != b"\1":
                fetch()
                has_room = os.fstat(shared).st_blocks * 512 + len(data) <= self._capacity
                with suppress(OSError):  # as under `ulimit -f`
                    if has_room and os.pwrite(shared, data, _FLAG_BYTES + place) == len(data):
                        os.pwrite(shared, b"\1", flag)
                return
        finally:
            _lock_byte(shared, flag, fcntl.F_UNLCK)
        os.preadv(shared, [data], _FLAG_BYTES + place)

    def close(self) -> None:
        """Let go of the memory. A rank that has not opened the cache by now may not find it."""
        for descriptor in (self._proposed, self._shared):
            if descriptor is not None:
                os.close(descriptor)

    def _open(self) -> int | None:
        with self._lock:
            if self._proposed is None:
                self._proposed = memory_file(name := f"resurge-cache-{os.urandom(8).hex()}")
                self._capacity = memory_limit.snapshot_budget(0, memory_limit.Cgroup())
                proposal = f"{name} /proc/{os.getpid()}/fd/{self._proposed}"
                name, path = self._elect(proposal.encode()).decode().split()
                with suppress(OSError):
                    if name in str(Path(path).readlink()):  # or it is of another PID namespace
                        self._shared = os.open(path, os.O_RDWR)
            return self._shared


def _lock_byte(descriptor: int, offset: int, kind: int) -> None:
    fcntl.fcntl(descriptor, _F_OFD_SETLKW, _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0))
