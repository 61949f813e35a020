"""Moves a checkpoint's bytes between memory and its files, with a checksum on every block."""

import errno
import fcntl
import functools
import mmap
import os
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from ckpt.storage import directory
from ckpt.storage.commit import DirectoryWriter, sync
from ckpt.storage.directory import Block, Checksums, CorruptCheckpoint, Manifest, revalidate
from slurm_hooks.core.log import log
from slurm_hooks.core.processes import memory_file

T = TypeVar("T")
R = TypeVar("R")
# For each group of ranks that save one copy between them, a digest of that copy on this rank.
ReplicaDigests = dict[str, str]

THREADS = 4
PAGE = 4096  # the alignment that O_DIRECT needs
LARGE_BYTES = 1 << 20  # below this, neither a hard link nor O_DIRECT pays off
_HEADER = struct.Struct("QQ")  # in a buffer's first page: the offset and size of its `Snapshot`
_EXTERNAL_BLOCK_BYTES = 16 << 20  # for the files that a framework has written
_SCRATCH_GRAIN = 32 << 20


class FileExtent(msgspec.Struct, frozen=True):
    """Says where a file lies in a snapshot buffer."""

    start: int
    block_sizes: list[int]


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    """Holds all it takes to turn a buffer into this rank's files, and those into a checkpoint."""

    serial: int
    manifest: Manifest
    writer: DirectoryWriter
    extents: dict[str, FileExtent] = msgspec.field(name="spans")
    small_files: dict[str, bytes]
    digests: ReplicaDigests = msgspec.field(default_factory=dict, name="proof")


class SnapshotBuffer:
    """Holds one rank's part of a checkpoint in memory, laid out as its files will be.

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

    def seal(self, snapshot: Snapshot, after: int) -> None:
        """Declare the first `after` bytes complete. The header goes last, in one system call."""
        text = msgspec.msgpack.encode(snapshot)
        with open(self.descriptor, "wb", closefd=False) as file:
            file.seek(after)
            file.write(text)
        os.pwrite(self.descriptor, _HEADER.pack(after, len(text)), 0)

    def unseal(self) -> None:
        """Declare the contents incomplete, so that nobody uses them."""
        if os.fstat(self.descriptor).st_size:
            os.pwrite(self.descriptor, _HEADER.pack(0, 0), 0)

    def snapshot(self) -> Snapshot | None:
        """Return the description of the contents, or None if the buffer is not sealed."""
        header = os.pread(self.descriptor, _HEADER.size, 0)
        start, size = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        text = os.pread(self.descriptor, size, start)
        if not size or len(text) < size:  # its owner can free it at any moment
            return None
        return msgspec.msgpack.decode(text, type=Snapshot)

    def size_in_memory(self) -> int:
        """Return the bytes that it occupies, even if nobody has mapped it, as after a restart."""
        return os.fstat(self.descriptor).st_blocks * 512

    def free(self) -> None:
        """Give the memory back to the kernel."""
        os.ftruncate(self.descriptor, 0)


class WrittenFile(NamedTuple):
    """Describes a file that is on disk."""

    name: str
    blocks: tuple[Block, ...]
    stamp: tuple[int, int]  # its size and mtime


class PreviousSave(NamedTuple):
    """Lists this rank's files in the last save. The next save hard-links the unchanged ones."""

    path: Path
    files: list[WrittenFile]


@dataclass
class BufferSource:
    """Gives access to a buffer whose first files may be written while its last are being filled."""

    memory: memoryview
    await_file: Callable[[str], object] = lambda _name: None
    checksums: Checksums = field(default_factory=dict)  # whoever changes a file drops its entry


def digests_match(by_rank: Iterable[ReplicaDigests]) -> bool:
    """Return whether the replicas were identical on all ranks, so that their parts fit together."""
    seen: ReplicaDigests = {}
    pairs = (pair for digests in by_rank for pair in digests.items())
    return all(seen.setdefault(group, digest) == digest for group, digest in pairs)


def write_files(
    path: Path, snapshot: Snapshot, source: BufferSource, previous: PreviousSave | None = None
) -> list[WrittenFile]:
    """Write and fsync this rank's files of the checkpoint at `path`."""
    revalidate(path.parent)  # the name may have been another checkpoint's a moment ago
    known = {file.blocks: file for file in previous.files} if previous else {}

    def write(name: str) -> WrittenFile:
        if extent := snapshot.extents.get(name):
            edges = list(accumulate(extent.block_sizes, initial=extent.start))
            data = source.memory[edges[0] : edges[-1]]
            source.await_file(name)
            blocks = source.checksums[name] = source.checksums.get(name) or tuple(
                Block.of(source.memory[start:end]) for start, end in pairwise(edges)
            )
        else:
            data = memoryview(snapshot.small_files[name])
            blocks = (Block.of(data),)
        is_large = bool(extent) and len(data) >= LARGE_BYTES
        same = known.get(blocks) if is_large else None
        if not (previous and same and _link(previous.path / same.name, path / name, same.stamp)):
            _write(path / name, data, is_direct=is_large)
        return WrittenFile(name, blocks, _stamp(path / name))

    return in_threads(write, [*snapshot.extents, *snapshot.small_files])


def checksums(written: Iterable[WrittenFile]) -> Checksums:
    """Return the files' checksums, as a manifest lists them."""
    return {file.name: file.blocks for file in written}


def list_files(checkpoint: Path) -> list[str]:
    """Return the relative names of the files that a framework has written."""
    paths = (path for path in checkpoint.rglob("*") if path.name != directory.UNFINISHED)
    return sorted(str(path.relative_to(checkpoint)) for path in paths if directory.is_file(path))


def checksum_files(checkpoint: Path, names: list[str]) -> Checksums:
    """Fsync files that a framework has written, and return their checksums."""

    def checksum(name: str) -> tuple[Block, ...]:
        with (checkpoint / name).open("rb") as file:
            blocks = tuple(map(Block.of, iter(lambda: file.read(_EXTERNAL_BLOCK_BYTES), b"")))
            os.fsync(file.fileno())
        return blocks

    files = dict(zip(names, in_threads(checksum, names), strict=True))
    for parent in {parent for name in names for parent in Path(name).parents}:
        sync(checkpoint / parent)
    return files


class BlockReader:
    """Reads verified blocks, from memory if a snapshot has them. Any thread may call it."""

    def __init__(
        self, path: Path, manifest: Manifest, buffers: Iterable[SnapshotBuffer] = ()
    ) -> None:
        self._path, self._files = path, manifest.files
        self.starts = {  # the offset of each block of each file, and then the file's size
            name: list(accumulate((block.size for block in blocks), initial=0))
            for name, blocks in manifest.files.items()
        }
        self._local = threading.local()
        self._in_memory: dict[str, tuple[SnapshotBuffer, int]] = {}
        for buffer in buffers:
            # A wrong guess fails its checksum, and the block is then read from disk.
            if (snapshot := buffer.snapshot()) and snapshot.manifest.step == manifest.step:
                self._in_memory |= {name: (buffer, e.start) for name, e in snapshot.extents.items()}

    def check_sizes(self, names: Iterable[str]) -> None:
        """Raise CorruptCheckpoint if one of these files is missing or has the wrong size."""
        for name in names:
            try:
                size = (self._path / name).stat().st_size
            except FileNotFoundError:
                raise CorruptCheckpoint(f"{name} is missing") from None
            if size != self.starts[name][-1]:
                raise CorruptCheckpoint(f"{name} has {size} bytes, not {self.starts[name][-1]}")

    def read(self, name: str, index: int, *, through_cache: bool = False) -> memoryview:
        """Return one block of a file, in a view that is valid until this thread's next call.

        The page cache is slow, and pays only if other ranks of this node want the same block.
        """
        block, start = self._files[name][index], self.starts[name][index]
        data = self._scratch(block.size)
        if name in self._in_memory:
            buffer, base = self._in_memory[name]
            os.preadv(buffer.descriptor, [data], base + start)  # quicker than mapping its pages
            if Block.of(data) == block:
                return data
        is_direct = not through_cache and block.size % PAGE == 0
        try:
            size = _read_into(data, self._path / name, start, is_direct=is_direct)
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{name} is missing") from None
        if Block.of(data[:size]) != block:
            raise CorruptCheckpoint(f"{name} fails its checksum")
        return data

    def verify(
        self, on_progress: Callable[[int], object] | None = None, only: slice = slice(None)
    ) -> None:
        """Read every block, or `only` one rank's. `on_progress` is given each block's size."""
        self.check_sizes(list(self._files)[only])
        blocks = [(name, i) for name, blocks in self._files.items() for i in range(len(blocks))]
        report = on_progress or (lambda _size: None)
        in_threads(lambda block: report(len(self.read(*block))), blocks[only])

    def _scratch(self, size: int) -> memoryview:
        if len(getattr(self._local, "memory", b"")) <= size:
            length = size + _SCRATCH_GRAIN - size % _SCRATCH_GRAIN
            self._local.memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel without huge pages
                self._local.memory.madvise(mmap.MADV_HUGEPAGE)
        return memoryview(self._local.memory)[:size]


def in_threads(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map `work` over `items` in a few threads. An executor would refuse once the script ends."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def work_loop() -> None:
        with suppress(IndexError):  # nothing is left
            while not errors:
                index, item = waiting.popleft()
                try:
                    results[index] = work(item)
                except BaseException as error:
                    errors.append(error)

    threads = [threading.Thread(target=work_loop) for _ in range(min(THREADS, len(waiting)) - 1)]
    for thread in threads:
        thread.start()
    work_loop()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in sorted(results)]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _link(source: Path, target: Path, stamp: tuple[int, int]) -> bool:
    """Hard-link, unless the source has changed or is gone, or the file system cannot."""
    with suppress(OSError):
        if _stamp(source) == stamp:
            os.link(source, target)
            return True
    return False


def _write(path: Path, data: memoryview, *, is_direct: bool) -> None:
    # Exclusive, so that a writer left over from an earlier attempt cannot overwrite anything.
    with path.open("xb", buffering=0) as file:
        while data:
            try:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT if is_direct else 0)
                data = data[file.write(data) :]
            except OSError as error:
                if not is_direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                is_direct = False
                _log_once(f"{path.parents[1]} refuses O_DIRECT; saves go through the page cache")
        os.fsync(file.fileno())


@functools.cache
def _log_once(message: str) -> None:
    log.info("%s", message)


def _read_into(data: memoryview, path: Path, start: int, *, is_direct: bool) -> int:
    """Fill `data` from the file's offset `start`, and return how many bytes there were."""
    try:
        descriptor, size = os.open(path, os.O_RDONLY | (os.O_DIRECT if is_direct else 0)), 0
        try:
            while (rest := data[size:]) and (count := os.preadv(descriptor, [rest], start + size)):
                size += count
            return size
        finally:
            os.close(descriptor)
    except OSError as error:
        if not is_direct or error.errno != errno.EINVAL:
            raise
    return _read_into(data, path, start, is_direct=False)
