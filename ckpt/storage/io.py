"""Reading a checkpoint's files, block by block, against their checksums.

Files that a framework has written into a checkpoint's folder, on their way to a manifest.

From a buffer to a checkpoint's files, with a checksum on every block.

Memory that holds one rank's share of a checkpoint, laid out as its files will be.

It is an anonymous file, so it outlives a worker whose launcher holds it too, and the kernel frees
it with the last of the two. Nothing is ever left in /dev/shm.

Spreading reads, writes and checksums over a few threads.
"""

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

from ckpt.storage.commit import DirectoryWriter, sync
from ckpt.storage.directory import UNFINISHED, Block, CorruptCheckpoint, Files, Manifest, is_file
from slurm_hooks.core.log import log
from slurm_hooks.core.processes import memory_file

T = TypeVar("T")
R = TypeVar("R")

THREADS = 4


def in_threads(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Like `map`. An executor would refuse to finish a save once the script has ended."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def drain() -> None:
        while not errors:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                errors.append(error)

    helpers = [threading.Thread(target=drain) for _ in range(min(THREADS, len(waiting)) - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[index] for index in sorted(results)]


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


# Below this, neither a hard link nor O_DIRECT is worth having.
LARGE_BYTES = 1 << 20


class WrittenFile(NamedTuple):
    name: str
    blocks: tuple[Block, ...]
    stamp: tuple[int, int]


class PreviousSave(NamedTuple):
    """This rank's last save, to whose files the next one may link."""

    path: Path
    files: list[WrittenFile]


@dataclass
class Source:
    """A buffer's memory. Its first files may be written while its last are being filled."""

    memory: memoryview
    await_file: Callable[[str], object] = id
    checksums: Files = field(default_factory=dict)  # whoever changes a file drops its entry


def write_files(
    folder: Path, snapshot: Snapshot, source: Source, earlier: PreviousSave | None = None
) -> list[WrittenFile]:
    """The files are on disk when this returns."""
    known = {file.blocks: file for file in earlier.files} if earlier else {}

    def write(name: str) -> WrittenFile:
        if span := snapshot.spans.get(name):
            edges = list(accumulate(span.block_sizes, initial=span.start))
            data = source.memory[edges[0] : edges[-1]]
            source.await_file(name)
            blocks = source.checksums[name] = source.checksums.get(name) or tuple(
                Block.of(source.memory[start:end]) for start, end in pairwise(edges)
            )
        else:
            data = memoryview(snapshot.small_files[name])
            blocks = (Block.of(data),)
        large = bool(span) and len(data) >= LARGE_BYTES
        same = known.get(blocks) if large else None
        if not (earlier and same and _link(earlier.path / same.name, folder / name, same.stamp)):
            _write(folder / name, data, direct=large)
        return WrittenFile(name, blocks, _stamp(folder / name))

    return in_threads(write, [*snapshot.spans, *snapshot.small_files])


def checksums(written: Iterable[WrittenFile]) -> Files:
    return {file.name: file.blocks for file in written}


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _link(source: Path, target: Path, stamp: tuple[int, int]) -> bool:
    """Not if the source was touched since, or is gone, or the file system has no hard links."""
    with suppress(OSError):
        if _stamp(source) == stamp:
            os.link(source, target)
            return True
    return False


def _write(path: Path, data: memoryview, *, direct: bool) -> None:
    # Exclusive, so that a writer left over from an earlier attempt cannot overwrite anything.
    with path.open("xb", buffering=0) as file:
        while data:
            try:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
                data = data[file.write(data) :]
            except OSError as error:
                if not direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                direct = False
                _say_once(f"{path.parents[1]} refuses O_DIRECT; saves go through the page cache")
        os.fsync(file.fileno())


@functools.cache
def _say_once(message: str) -> None:
    log.info("%s", message)


_BLOCK_BYTES = 16 << 20


def list_files(folder: Path) -> list[str]:
    return sorted(
        str(path.relative_to(folder))
        for path in folder.rglob("*")
        if is_file(path) and path.name != UNFINISHED
    )


def checksum_files(folder: Path, names: list[str]) -> Files:
    """They are on disk when this returns."""

    def seal(name: str) -> tuple[Block, ...]:
        with (folder / name).open("rb") as file:
            blocks = tuple(map(Block.of, iter(lambda: file.read(_BLOCK_BYTES), b"")))
            os.fsync(file.fileno())
        return blocks

    files = dict(zip(names, in_threads(seal, names), strict=True))
    for parent in {parent for name in names for parent in Path(name).parents}:
        sync(folder / parent)
    return files


_SCRATCH_GRAIN = 32 << 20


class BlockReader:
    """Hands out verified blocks, from memory if a snapshot has them. Any thread may call it."""

    def __init__(
        self, folder: Path, manifest: Manifest, buffers: Iterable[SnapshotBuffer] = ()
    ) -> None:
        self._folder, self._files = folder, manifest.files
        self.starts = {
            name: list(accumulate((block.size for block in blocks), initial=0))
            for name, blocks in manifest.files.items()
        }
        self._scratch = threading.local()
        self._in_memory: dict[str, tuple[SnapshotBuffer, int]] = {}
        for buffer in buffers:
            # A wrong guess fails its checksum, and the block is then read from disk.
            if (snapshot := buffer.snapshot()) and snapshot.manifest.step == manifest.step:
                self._in_memory |= {name: (buffer, at.start) for name, at in snapshot.spans.items()}

    def check_sizes(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                size = (self._folder / name).stat().st_size
            except FileNotFoundError:
                raise CorruptCheckpoint(f"{name} is missing") from None
            if size != self.starts[name][-1]:
                raise CorruptCheckpoint(f"{name} has {size} bytes, not {self.starts[name][-1]}")

    def read(self, name: str, index: int, *, through_cache: bool = False) -> memoryview:
        """The view is good until this thread's next call.

        The page cache is slow, and pays only if other ranks of this node want the same block.
        """
        block, start = self._files[name][index], self.starts[name][index]
        data = self._room(block.size)
        if name in self._in_memory:
            buffer, base = self._in_memory[name]
            os.preadv(buffer.descriptor, [data], base + start)  # quicker than mapping its pages
            if Block.of(data) == block:
                return data
        is_direct = not through_cache and block.size % PAGE == 0
        try:
            size = _read_into(data, self._folder / name, start, is_direct=is_direct)
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{name} is missing") from None
        if Block.of(data[:size]) != block:
            raise CorruptCheckpoint(f"{name} fails its checksum")
        return data

    def verify(self, advance: Callable[[int], object] = id, share: slice = slice(None)) -> None:
        """Read everything, or one rank's share. `advance` is told each block's size."""
        self.check_sizes(list(self._files)[share])
        blocks = [(name, i) for name, blocks in self._files.items() for i in range(len(blocks))]
        in_threads(lambda block: advance(len(self.read(*block))), blocks[share])

    def _room(self, size: int) -> memoryview:
        if len(getattr(self._scratch, "memory", b"")) <= size:
            length = size + _SCRATCH_GRAIN - size % _SCRATCH_GRAIN
            self._scratch.memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel without huge pages
                self._scratch.memory.madvise(mmap.MADV_HUGEPAGE)
        return memoryview(self._scratch.memory)[:size]


def _read_into(data: memoryview, path: Path, start: int, *, is_direct: bool) -> int:
    """Return how many bytes there were."""
    try:
        descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if is_direct else 0))
        try:
            size = 0
            while size < len(data) and (
                count := os.preadv(descriptor, [data[size:]], start + size)
            ):
                size += count
            return size
        finally:
            os.close(descriptor)
    except OSError as error:
        if not is_direct or error.errno != errno.EINVAL:
            raise
    return _read_into(data, path, start, is_direct=False)
