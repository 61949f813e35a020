"""A checkpoint's files: from a buffer to disk, and back, with a checksum on every block."""

import errno
import fcntl
import functools
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from ckpt.store.buffer import PAGE, Buffer, Snapshot
from ckpt.store.manifest import Block, Damaged, Files, Manifest
from ckpt.store.threads import in_threads
from slurm_hooks.core.log import log

# Below this, neither a hard link nor O_DIRECT is worth having.
LARGE_BYTES = 1 << 20


class Written(NamedTuple):
    name: str
    blocks: tuple[Block, ...]
    stamp: tuple[int, int]


class Earlier(NamedTuple):
    """This rank's last save, to whose files the next one may link."""

    folder: Path
    files: list[Written]


def write_files(
    folder: Path, snapshot: Snapshot, memory: memoryview, earlier: Earlier | None = None
) -> list[Written]:
    """The files are on disk when this returns."""
    known = {file.blocks: file for file in earlier.files} if earlier else {}

    def write(name: str) -> Written:
        if span := snapshot.spans.get(name):
            edges = list(accumulate(span.block_sizes, initial=span.start))
            data = memory[edges[0] : edges[-1]]
            blocks = tuple(Block.of(memory[start:end]) for start, end in pairwise(edges))
        else:
            data = memoryview(snapshot.small_files[name])
            blocks = (Block.of(data),)
        large = bool(span) and len(data) >= LARGE_BYTES
        same = known.get(blocks) if large else None
        if not (earlier and same and _link(earlier.folder / same.name, folder / name, same.stamp)):
            _write(folder / name, data, direct=large)
        return Written(name, blocks, _stamp(folder / name))

    return in_threads(write, [*snapshot.spans, *snapshot.small_files])


def checksums(written: Iterable[Written]) -> Files:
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


class BlockReader:
    """Hands out verified blocks. Any thread may call it."""

    def __init__(self, folder: Path, manifest: Manifest, buffers: Iterable[Buffer] = ()) -> None:
        self._folder, self._files = folder, manifest.files
        self.starts = {
            name: list(accumulate((block.size for block in blocks), initial=0))
            for name, blocks in manifest.files.items()
        }
        self._scratch = threading.local()
        self._in_memory: Mapping[str, tuple[Buffer, int]] = {
            name: (buffer, span.start)
            for buffer in buffers
            if (snapshot := buffer.snapshot()) and snapshot.manifest.time == manifest.time
            for name, span in snapshot.spans.items()
        }

    def check_sizes(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                size = (self._folder / name).stat().st_size
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None
            if size != self.starts[name][-1]:
                raise Damaged(f"{name} has {size} bytes, not {self.starts[name][-1]}")

    def read(self, name: str, index: int) -> memoryview:
        """The view is good until this thread's next call."""
        block, start = self._files[name][index], self.starts[name][index]
        if len(getattr(self._scratch, "memory", b"")) <= block.size:
            self._scratch.memory = mmap.mmap(-1, block.size + PAGE, flags=mmap.MAP_PRIVATE)
        data = memoryview(self._scratch.memory)[: block.size]
        if name in self._in_memory:
            buffer, base = self._in_memory[name]
            os.preadv(buffer.descriptor, [data], base + start)
            if Block.of(data) == block:
                return data
        try:
            with (self._folder / name).open("rb") as file:
                file.seek(start)
                size = file.readinto(data)
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        if Block.of(data[:size]) != block:
            raise Damaged(f"{name} fails its checksum")
        return data

    def verify(self, advance: Callable[[int], object] = id) -> None:
        """Read everything. `advance` is told each block's size."""
        self.check_sizes(self._files)
        blocks = [(name, i) for name, blocks in self._files.items() for i in range(len(blocks))]
        in_threads(lambda block: advance(len(self.read(*block))), blocks)
