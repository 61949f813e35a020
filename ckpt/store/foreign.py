"""Files that a framework has written into a checkpoint's folder, on their way to a manifest."""

import os
from pathlib import Path

from ckpt.store.directory import UNFINISHED
from ckpt.store.manifest import Block, Files
from ckpt.store.paths import is_file
from ckpt.store.threads import in_threads
from ckpt.store.writer import sync

_BLOCK_BYTES = 16 << 20


def list_files(folder: Path) -> list[str]:
    return sorted(
        str(path.relative_to(folder))
        for path in folder.rglob("*")
        if is_file(path) and path.name != UNFINISHED
    )


def seal_files(folder: Path, names: list[str]) -> Files:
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
