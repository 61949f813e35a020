"""A snapshot in memory. Each rank's *shard* of it is a sealed buffer with that rank's files."""

import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

import msgspec

from ckpt.storage.commit import DirectoryWriter
from ckpt.storage.directory import Block, Checksums, Manifest
from slurm_hooks.core.processes import memory_file

# For each group of ranks that save one copy between them, a digest of that copy on this rank.
ReplicaDigests = dict[str, str]

PAGE = 4096  # the alignment that O_DIRECT needs
_HEADER = struct.Struct("QQ")  # in a buffer's first page: the offset and size of its `Shard`


class SnapshotId(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Identifies one snapshot."""

    step: int
    serial: int
    token: str  # of the lease, and so of one generation of workers
    world_size: int


class FileExtent(msgspec.Struct, frozen=True):
    """Says where a file lies in a snapshot buffer."""

    start: int
    block_sizes: list[int]

    @property
    def edges(self) -> list[int]:
        """The offset of each block in the buffer, and then that of the file's end."""
        return list(accumulate(self.block_sizes, initial=self.start))


class Destination(msgspec.Struct, frozen=True):
    """Says which checkpoint a snapshot would become."""

    manifest: Manifest  # without its files
    writer: DirectoryWriter
    requested_path: bytes  # with its links unresolved, so that it is compared without the disk
    job_run: str  # for a lease


class Shard(msgspec.Struct, frozen=True, kw_only=True):
    """Describes the contents of a sealed buffer."""

    id: SnapshotId
    rank: int
    destination: Destination
    extents: dict[str, FileExtent]
    checksums: Checksums
    digests: ReplicaDigests

    @property
    def end(self) -> int:
        """The offset at which the last file ends."""
        return max(extent.start + sum(extent.block_sizes) for extent in self.extents.values())

    def blocks(self) -> Iterator[tuple[int, Block]]:
        """Yield every block, with its offset in the buffer."""
        for name, extent in self.extents.items():
            yield from zip(extent.edges, self.checksums[name], strict=False)


class SnapshotBuffer:
    """Holds one shard, laid out as its files will be.

    It is a memfd, so it outlives a worker whose launcher holds it too, and the kernel frees it
    with the last of the two. Nothing is ever left in /dev/shm.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = memory_file("resurge-snapshot") if descriptor is None else descriptor

    def allocate(self, size: int) -> mmap.mmap:
        """Reserve and map the pages. One that was missing later would be a SIGBUS, not an error."""
        os.posix_fallocate(self.descriptor, 0, size)
        return mmap.mmap(self.descriptor, size)

    def view(self) -> memoryview:
        """Map the whole buffer."""
        return memoryview(mmap.mmap(self.descriptor, 0))

    def append(self, files: Mapping[str, bytes], start: int) -> dict[str, FileExtent]:
        """Write small files from that offset on, and return where they lie."""
        extents = {}
        for name, text in files.items():
            start += -start % PAGE
            self._write(text, start)
            extents[name] = FileExtent(start, [len(text)])
            start += len(text)
        return extents

    def seal(self, shard: Shard) -> None:
        """Declare the contents complete. The header goes last, in one system call."""
        text = msgspec.msgpack.encode(shard)
        self._write(text, shard.end)
        os.pwrite(self.descriptor, _HEADER.pack(shard.end, len(text)), 0)

    def unseal(self) -> None:
        """Declare the contents incomplete, so that nobody uses them."""
        if os.fstat(self.descriptor).st_size:
            os.pwrite(self.descriptor, _HEADER.pack(0, 0), 0)

    def shard(self) -> Shard | None:
        """Return the description of the contents, or None if the buffer is not sealed."""
        header = os.pread(self.descriptor, _HEADER.size, 0)
        start, size = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        text = os.pread(self.descriptor, size, start)
        # Its owner can free or refill it at any moment.
        if not size or len(text) < size or os.pread(self.descriptor, _HEADER.size, 0) != header:
            return None
        return msgspec.msgpack.decode(text, type=Shard)

    def size_in_memory(self) -> int:
        """Return the bytes that it occupies, even if nobody has mapped it, as after a restart."""
        return os.fstat(self.descriptor).st_blocks * 512

    def free(self) -> None:
        """Give the memory back to the kernel."""
        os.ftruncate(self.descriptor, 0)

    def _write(self, text: bytes, start: int) -> None:
        rest = memoryview(text)
        while rest:  # not through the file's offset, which other processes share
            rest = rest[os.pwrite(self.descriptor, rest, start + len(text) - len(rest)) :]


def sealed(buffers: Iterable[SnapshotBuffer]) -> list[tuple[Shard, SnapshotBuffer]]:
    """Return the buffers that hold a shard, each with its description."""
    return [(shard, buffer) for buffer in buffers if (shard := buffer.shard())]


def digests_match(by_rank: Iterable[ReplicaDigests]) -> bool:
    """Return whether the replicas were identical on all ranks, so that their parts fit together."""
    seen: ReplicaDigests = {}
    pairs = (pair for digests in by_rank for pair in digests.items())
    return all(seen.setdefault(group, digest) == digest for group, digest in pairs)
