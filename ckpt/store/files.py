"""From a buffer to a checkpoint's files, with a checksum on every block."""

import errno
import fcntl
import functools
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from ckpt.store.buffer import Snapshot
from ckpt.store.manifest import Block, Files
from ckpt.store.threads import in_threads
from slurm_hooks.core.log import log

# Below this, neither a hard link nor O_DIRECT is worth having.
LARGE_BYTES = 1 << 20


class Written(NamedTuple):
    name: str
    blocks: tuple[Block, ...]
    stamp: tuple[int, int]


class PreviousSave(NamedTuple):
    """This rank's last save, to whose files the next one may link."""

    folder: Path
    files: list[Written]


@dataclass
class Source:
    """A buffer's memory. Its first files may be written while its last are being filled."""

    memory: memoryview
    await_file: Callable[[str], object] = id
    checksums: Files = field(default_factory=dict)  # whoever changes a file drops its entry


def write_files(
    folder: Path, snapshot: Snapshot, source: Source, earlier: PreviousSave | None = None
) -> list[Written]:
    """The files are on disk when this returns."""
    known = {file.blocks: file for file in earlier.files} if earlier else {}

    def write(name: str) -> Written:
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
