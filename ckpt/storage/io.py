"""Moves a checkpoint's bytes between memory and its files, with a checksum on every block."""

import errno
import fcntl
import functools
import mmap
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from ckpt.storage import directory
from ckpt.storage.commit import sync
from ckpt.storage.directory import (
    INDEX,
    VALUES_FILE,
    Block,
    Checksums,
    CorruptCheckpoint,
    Manifest,
    is_tensor_file,
    rank_of_file,
    revalidate,
)
from ckpt.storage.snapshot import PAGE, FileExtent
from slurm_hooks.core.log import log

T = TypeVar("T")
R = TypeVar("R")

THREADS = 4
LARGE_BYTES = 1 << 20  # below this, neither a hard link nor O_DIRECT pays off
_EXTERNAL_BLOCK_BYTES = 16 << 20  # for the files that a framework has written
_SCRATCH_GRAIN = 32 << 20
_MAX_UNUSED_BYTES = 16 << 20  # a restore verifies a larger index only if it needs it


class WrittenFile(NamedTuple):
    """Describes a file that is on disk."""

    name: str
    blocks: tuple[Block, ...]
    stamp: tuple[int, int]  # its size and mtime


class PreviousSave(NamedTuple):
    """Lists this rank's files in the last save. The next save hard-links the unchanged ones."""

    path: Path
    files: list[WrittenFile]


class BufferSource:
    """Gives access to a shard's files, the first of which may be read while the last are filled.

    `known` has the checksums of the files in `extents`, as far as anyone has computed them.
    """

    def __init__(
        self,
        memory: memoryview,
        extents: Mapping[str, FileExtent],
        known: Checksums,
        await_file: Callable[[str], object] = lambda _name: None,
    ) -> None:
        self._memory, self._extents, self._known = memory, extents, known
        self._await_file = await_file
        self._locks = {name: threading.Lock() for name in extents}
        self.small_files: dict[str, bytes] = {}  # those that are not in `memory`
        self._small_blocks: dict[str, Block] = {}

    def add_small_file(self, name: str, text: bytes) -> None:
        """Add a file that is not in `memory`."""
        self.small_files[name], self._small_blocks[name] = text, Block.of(text)

    def file(self, name: str) -> tuple[memoryview, tuple[Block, ...]]:
        """Return a file's bytes and checksums, once it is complete. Any thread may call it."""
        if name in self.small_files:
            return memoryview(self.small_files[name]), (self._small_blocks[name],)
        self._await_file(name)
        edges = self._extents[name].edges
        with self._locks[name]:
            if name not in self._known:
                blocks = (Block.of(self._memory[start:end]) for start, end in pairwise(edges))
                self._known[name] = tuple(blocks)
            return self._memory[edges[0] : edges[-1]], self._known[name]

    @property
    def names(self) -> list[str]:
        """The names of all its files."""
        return [*self._extents, *self.small_files]


def write_files(
    path: Path, source: BufferSource, previous: PreviousSave | None = None
) -> list[WrittenFile]:
    """Write and fsync this rank's files of the checkpoint at `path`."""
    revalidate(path.parent)  # the name may have been another checkpoint's a moment ago
    known = {file.blocks: file for file in previous.files} if previous else {}
    folders = sorted({path / parent for name in source.names for parent in Path(name).parents})[1:]
    for folder in folders:
        folder.mkdir(exist_ok=True)

    def write(name: str) -> WrittenFile:
        data, blocks = source.file(name)
        is_large = is_tensor_file(name) and len(data) >= LARGE_BYTES
        same = known.get(blocks) if is_large else None
        if not (previous and same and _link(previous.path / same.name, path / name, same.stamp)):
            _write(path / name, data, is_direct=is_large)
        return WrittenFile(name, blocks, _stamp(path / name))

    written = in_threads(write, source.names)
    for folder in folders:
        sync(folder)
    return written


def write_rank_manifest(
    path: Path, manifest: Manifest, rank: int, written: list[WrittenFile]
) -> WrittenFile:
    """List a rank's own files, so that it need not read the list of everyone's."""
    config = None if rank else manifest.config  # rank 0's vouches for the head of the manifest
    own = msgspec.structs.replace(manifest, config=config, files=checksums(written))
    source = BufferSource(memoryview(b""), {}, {})
    source.add_small_file(directory.rank_manifest_name(rank), directory.encode_manifest(own))
    return write_files(path, source)[0]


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


def lay_out_files(checkpoint: Path) -> dict[str, FileExtent]:
    """Return where the files that a framework has written are to lie in a snapshot buffer."""
    extents, start = {}, PAGE  # after the buffer's header
    for name in list_files(checkpoint):
        size = (checkpoint / name).stat().st_size
        edges = [*range(0, size, _EXTERNAL_BLOCK_BYTES), size]
        extents[name] = FileExtent(start, [end - begin for begin, end in pairwise(edges)])
        start += size + -size % PAGE
    return extents


def read_files(
    checkpoint: Path, extents: Mapping[str, FileExtent], memory: memoryview
) -> BufferSource:
    """Read those files into a buffer's memory, and compute their checksums."""
    source = BufferSource(memory, extents, {})

    def read(name: str) -> None:
        data = memory[extents[name].start : extents[name].edges[-1]]
        if _read_into(data, checkpoint / name, 0, is_direct=False) != len(data):
            raise OSError(f"{name} has changed since it was saved")
        source.file(name)

    in_threads(read, extents)
    return source


class BlockSource(ABC):
    """Reads verified blocks of one checkpoint's files. Any thread may call it."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self._starts: dict[str, list[int]] = {}
        self._local = threading.local()

    @abstractmethod
    def blocks(self, name: str) -> tuple[Block, ...]:
        """Return the sizes and checksums of a file's blocks."""

    @abstractmethod
    def files_of(self, rank: int) -> Checksums:
        """Return the checksums of the files that one rank has saved."""

    def check_files(self, rank: int, world_size: int) -> None:  # noqa: B027
        """Check this rank's part of the files, so that corruption shows also where none reads."""

    def starts(self, name: str) -> list[int]:
        """Return the offset of each block of a file, and then the file's size."""
        if name not in self._starts:
            self._starts[name] = list(accumulate((b.size for b in self.blocks(name)), initial=0))
        return self._starts[name]

    def read(self, name: str, index: int, *, is_shared: bool = False) -> memoryview:
        """Return one block of a file, in a view that is valid until this thread's next call.

        If other ranks of this node want it too, it `is_shared`, and goes through a cache.
        """
        block = self.blocks(name)[index]
        data = self._scratch(block.size)
        size = self._read_into(data, name, self.starts(name)[index], is_shared=is_shared)
        if Block.of(data[:size]) != block:
            raise CorruptCheckpoint(f"{name} fails its checksum")
        return data

    @abstractmethod
    def _read_into(self, data: memoryview, name: str, start: int, *, is_shared: bool) -> int:
        """Fill `data` from the file's offset `start`, and return how many bytes there were."""

    def _scratch(self, size: int) -> memoryview:
        if len(getattr(self._local, "memory", b"")) <= size:
            length = size + _SCRATCH_GRAIN - size % _SCRATCH_GRAIN
            self._local.memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel without huge pages
                self._local.memory.madvise(mmap.MADV_HUGEPAGE)
        return memoryview(self._local.memory)[:size]


class BlockReader(BlockSource):
    """Reads the blocks of a checkpoint on disk."""

    def blocks(self, name: str) -> tuple[Block, ...]:
        return self.manifest.files[name]

    def files_of(self, rank: int) -> Checksums:
        return {n: blocks for n, blocks in self.manifest.files.items() if rank_of_file(n) == rank}

    def check_sizes(self, names: Iterable[str]) -> None:
        """Raise CorruptCheckpoint if one of these files is missing or has the wrong size."""
        for name in names:
            try:
                size = (self.path / name).stat().st_size
            except FileNotFoundError:
                raise CorruptCheckpoint(f"{name} is missing") from None
            if size != self.starts(name)[-1]:
                raise CorruptCheckpoint(f"{name} has {size} bytes, not {self.starts(name)[-1]}")

    def verify(
        self, on_progress: Callable[[int], object] | None = None, only: slice = slice(None)
    ) -> None:
        """Read every block, or `only` one rank's. `on_progress` is given each block's size."""
        files = self.manifest.files
        self.check_sizes(list(files)[only])
        blocks = [(name, i) for name, blocks in files.items() for i in range(len(blocks))]
        report = on_progress or (lambda _size: None)
        in_threads(lambda block: report(len(self.read(*block))), blocks[only])

    def _read_into(self, data: memoryview, name: str, start: int, *, is_shared: bool) -> int:
        is_direct = not is_shared and len(data) % PAGE == 0  # the page cache is slower
        try:
            return _read_into(data, self.path / name, start, is_direct=is_direct)
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{name} is missing") from None


class RankBlockReader(BlockReader):
    """Reads a checkpoint for one rank, with the manifests of only the ranks whose files it needs.

    It reads the list of all files if one of those is missing, and at another world size.
    """

    def __init__(self, path: Path, rank: int) -> None:
        super().__init__(path, directory.read_manifest_head(path, verify=rank == 0))
        self._by_rank: dict[int, Checksums] = {}
        self._lock = threading.Lock()
        self._listed_by(rank)

    def blocks(self, name: str) -> tuple[Block, ...]:
        files = self.manifest.files or self._listed_by(rank_of_file(name))
        return files[name] if name in files else self._all_files()[name]

    def files_of(self, rank: int) -> Checksums:
        if files := self._listed_by(rank):
            return files
        self._all_files()
        return super().files_of(rank)

    def check_files(self, rank: int, world_size: int) -> None:
        own = self._listed_by(rank)
        if not own or world_size != self.manifest.world_size:
            self.check_sizes(sorted(self._all_files())[rank::world_size])
        self.check_sizes(own)
        for name in (INDEX, VALUES_FILE) if rank == 0 else ():
            if self.starts(name)[-1] <= _MAX_UNUSED_BYTES:
                self.read(name, 0)

    def _listed_by(self, rank: int) -> Checksums:
        if rank not in self._by_rank:
            own, head = directory.read_rank_manifest(self.path, rank), self.manifest
            if own and (own.step, own.time) != (head.step, head.time):
                raise CorruptCheckpoint(f"rank {rank}'s files are of another checkpoint")
            self._by_rank[rank] = own.files if own else {}
        return self._by_rank[rank]

    def _all_files(self) -> Checksums:
        with self._lock:
            if not self.manifest.files:
                self.manifest = directory.read_manifest(self.path)
        return self.manifest.files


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
