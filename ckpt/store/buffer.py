"""Memory that holds one rank's share of a checkpoint, laid out as its files will be.

It is an anonymous file, so it outlives a worker whose launcher holds it too, and the kernel frees
it with the last of the two. Nothing is ever left in /dev/shm.
"""

import mmap
import os
import struct
from collections.abc import Iterable

import msgspec

from ckpt.store.manifest import Manifest
from ckpt.store.writer import DirectoryWriter
from slurm_hooks.core.processes import memory_file

# What O_DIRECT asks of addresses and sizes. A buffer's first page says where its seal is.
PAGE = 4096
_HEADER = struct.Struct("QQ")

# For each group of ranks that save one copy between them, a digest of that copy on this rank.
Proof = dict[str, str]


class FileExtent(msgspec.Struct, frozen=True):
    """Where a file lies in a buffer."""

    start: int
    block_sizes: list[int]


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    """All that it takes to turn a buffer into this rank's files, and those into a checkpoint."""

    serial: int
    manifest: Manifest
    writer: DirectoryWriter
    spans: dict[str, FileExtent]
    small_files: dict[str, bytes]
    proof: Proof = {}


def digests_match(proofs: Iterable[Proof]) -> bool:
    """If not, the ranks' shares do not fit together."""
    seen: Proof = {}
    pairs = (pair for proof in proofs for pair in proof.items())
    return all(seen.setdefault(group, digest) == digest for group, digest in pairs)


class SnapshotBuffer:
    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = memory_file("resurge-snapshot") if descriptor is None else descriptor

    def allocate(self, size: int) -> mmap.mmap:
        """Reserve the pages now: one that is missing later would be a SIGBUS, not an error."""
        os.posix_fallocate(self.descriptor, 0, size)
        return mmap.mmap(self.descriptor, size)

    def view(self) -> memoryview:
        return memoryview(mmap.mmap(self.descriptor, 0))

    def seal(self, snapshot: Snapshot, after: int) -> None:
        """Declare the first `after` bytes complete. The header goes last, in one system call."""
        text = msgspec.msgpack.encode(snapshot)
        with open(self.descriptor, "wb", closefd=False) as file:
            file.seek(after)
            file.write(text)
        os.pwrite(self.descriptor, _HEADER.pack(after, len(text)), 0)

    def unseal(self) -> None:
        if os.fstat(self.descriptor).st_size:
            os.pwrite(self.descriptor, _HEADER.pack(0, 0), 0)

    def snapshot(self) -> Snapshot | None:
        header = os.pread(self.descriptor, _HEADER.size, 0)
        start, size = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        text = os.pread(self.descriptor, size, start)
        if not size or len(text) < size:  # its owner can free it at any moment
            return None
        return msgspec.msgpack.decode(text, type=Snapshot)

    def size_in_memory(self) -> int:
        """Whoever has mapped it, as after a restart nobody has."""
        return os.fstat(self.descriptor).st_blocks * 512

    def free(self) -> None:
        os.ftruncate(self.descriptor, 0)
