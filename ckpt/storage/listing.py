"""Lists and verifies checkpoints, for `resurge ckpt ls` and `resurge ckpt verify`."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from ckpt.storage import directory
from ckpt.storage.directory import CorruptCheckpoint, exists, is_dir, read_manifest
from ckpt.storage.io import BlockReader
from slurm_hooks.core.errors import ResurgeError

_QUARANTINE_REASONS = ("damaged", "suspect", "abandoned")


class ListedCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    """Holds one row of the listing, as `--json` prints it."""

    name: str
    path: str
    step: int | None = None
    time: float | None = None
    bytes: int | None = None
    world_size: int | None = None
    run: str | None = None
    # "whole" is verified, "damaged" is corrupt, "stock" is native DCP, "set_aside" is quarantined.
    state: Literal["committed", "whole", "damaged", "stock", "set_aside", "deleted"]
    reason: str | None = None


def list_checkpoints(path: Path) -> list[ListedCheckpoint]:
    """Describe the checkpoints at `path`, from their manifests and file sizes alone."""
    if not is_dir(path):
        raise ResurgeError(f"there is no directory {path}; check the path")
    if directory.is_checkpoint(path):
        return [_describe(path.resolve())]
    found = [_describe(checkpoint.path) for checkpoint in directory.checkpoints(path)]
    return found + [
        ListedCheckpoint(name=moved.name, path=str(moved), state="set_aside", reason=reason)
        for reason in _QUARANTINE_REASONS
        for moved in sorted(path.glob(f"step_*.{reason}*"))
    ]


def verify_checkpoint(
    entry: ListedCheckpoint, on_progress: Callable[[int], object] | None = None
) -> ListedCheckpoint:
    """Read every byte of a committed checkpoint, and return its entry with the resulting state."""
    if entry.state != "committed":
        return entry
    path = Path(entry.path)
    try:
        BlockReader(path, read_manifest(path)).verify(on_progress)
    except CorruptCheckpoint as error:
        return _corrupt_or_deleted(entry, error)
    return msgspec.structs.replace(entry, state="whole")


def _describe(path: Path) -> ListedCheckpoint:
    step = directory.step_of(path.name.partition(".")[0])
    entry = ListedCheckpoint(name=path.name, path=str(path), step=step, state="committed")
    if directory.is_native_dcp(path):
        return msgspec.structs.replace(entry, state="stock", reason="it has no checksums")
    try:
        manifest = read_manifest(path)
        entry = msgspec.structs.replace(
            entry,
            step=manifest.step,
            time=manifest.time,
            bytes=manifest.size,
            world_size=manifest.world_size,
            run=manifest.run,
        )
        manifest.require_step(step)
        BlockReader(path, manifest).check_sizes(manifest.files)
    except CorruptCheckpoint as error:
        return _corrupt_or_deleted(entry, error)
    return entry


def _corrupt_or_deleted(entry: ListedCheckpoint, error: CorruptCheckpoint) -> ListedCheckpoint:
    path = Path(entry.path)
    if exists(path / directory.UNFINISHED) or not exists(path):  # a live run has rotated it away
        return msgspec.structs.replace(entry, state="deleted")
    return msgspec.structs.replace(entry, state="damaged", reason=str(error))
