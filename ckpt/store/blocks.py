"""Reading a checkpoint's files, block by block, against their checksums."""

import errno
import mmap
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from ckpt.store.buffer import PAGE, SnapshotBuffer
from ckpt.store.manifest import Block, CorruptCheckpoint, Manifest
from ckpt.store.threads import in_threads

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
