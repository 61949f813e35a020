"""What a directory holds, for people."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from ckpt.storage import directory
from ckpt.storage.directory import CorruptCheckpoint, exists, is_dir, read_manifest
from ckpt.storage.io import BlockReader
from slurm_hooks.core.errors import ResurgeError

State = Literal["committed", "whole", "damaged", "stock", "set_aside", "deleted"]
_SET_ASIDE = ("damaged", "suspect", "abandoned")


class ListedCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    path: str
    step: int | None = None
    time: float | None = None
    bytes: int | None = None
    world_size: int | None = None
    run: str | None = None
    state: State
    reason: str | None = None


def list_checkpoints(path: Path) -> list[ListedCheckpoint]:
    """Reads the manifests and the files' sizes, and no data."""
    if not is_dir(path):
        raise ResurgeError(f"there is no directory {path}; check the path")
    if directory.is_checkpoint(path):
        return [_listed(path.resolve())]
    found = [_listed(checkpoint.path) for checkpoint in directory.checkpoints(path)]
    return found + [
        ListedCheckpoint(name=folder.name, path=str(folder), state="set_aside", reason=reason)
        for reason in _SET_ASIDE
        for folder in sorted(path.glob(f"step_*.{reason}*"))
    ]


def verified(entry: ListedCheckpoint, advance: Callable[[int], object]) -> ListedCheckpoint:
    if entry.state != "committed":
        return entry
    folder = Path(entry.path)
    try:
        BlockReader(folder, read_manifest(folder)).verify(advance)
    except CorruptCheckpoint as damage:
        return _after(damage, entry)
    return msgspec.structs.replace(entry, state="whole")


def _listed(folder: Path) -> ListedCheckpoint:
    step = directory.step_of(folder.name.partition(".")[0])
    entry = ListedCheckpoint(name=folder.name, path=str(folder), step=step, state="committed")
    if directory.is_native_dcp(folder):
        return msgspec.structs.replace(entry, state="stock", reason="it has no checksums")
    try:
        manifest = read_manifest(folder)
        entry = msgspec.structs.replace(
            entry,
            step=manifest.step,
            time=manifest.time,
            bytes=manifest.size,
            world_size=manifest.world_size,
            run=manifest.run,
        )
        if step not in (None, manifest.step):
            raise CorruptCheckpoint(f"it holds step {manifest.step}")
        BlockReader(folder, manifest).check_sizes(manifest.files)
    except CorruptCheckpoint as damage:
        return _after(damage, entry)
    return entry


def _after(damage: CorruptCheckpoint, entry: ListedCheckpoint) -> ListedCheckpoint:
    """A run that is still going may have rotated the checkpoint away meanwhile."""
    folder = Path(entry.path)
    if exists(folder / directory.UNFINISHED) or not exists(folder):
        return msgspec.structs.replace(entry, state="deleted")
    return msgspec.structs.replace(entry, state="damaged", reason=str(damage))
