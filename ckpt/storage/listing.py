"""Lists and verifies checkpoints, for `resurge ckpt ls` and `resurge ckpt verify`."""

import os
from collections.abc import Callable
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Literal

import msgspec

from ckpt.storage import directory, layouts
from ckpt.storage.directory import CorruptCheckpoint, exists, is_dir, read_manifest
from ckpt.storage.file_formats import STATE_SUFFIXES, is_torch_file, verify_crcs
from ckpt.storage.io import BlockReader
from slurm_hooks.core.errors import ResurgeError

_REASONS = ("damaged", "suspect", "abandoned")  # for which Resurge quarantines its own


class ListedCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    """Holds one row of the listing, as `--json` prints it."""

    name: str
    path: str
    step: int | None = None
    time: float | None = None
    bytes: int | None = None
    world_size: int | None = None
    run: str | None = None
    # "whole" is verified, "damaged" is corrupt, "set_aside" is quarantined, and "stock" is
    # complete, but without checksums from Resurge.
    state: Literal["committed", "whole", "damaged", "stock", "set_aside", "deleted"]
    reason: str | None = None
    layout: str | None = None  # of a checkpoint that Resurge has not written


def list_checkpoints(path: Path) -> list[ListedCheckpoint]:
    """Describe the checkpoints at `path`, Resurge's first, without reading their tensors."""
    if not exists(path) or not (is_dir(path) or is_torch_file(path)):
        raise ResurgeError(f"there is no directory {path}; check the path")
    if is_dir(path) and directory.is_checkpoint(path) and not directory.is_native_dcp(path):
        return [_describe(path.resolve())]
    external = layouts.find_checkpoints(path)
    theirs = {checkpoint.path for checkpoint in external}
    stages = map(partial(layouts.callback_directory, path), count(1))
    places = [path, *takewhile(is_dir, stages)] if is_dir(path) else []
    ours = (
        c.path for place in places for c in directory.checkpoints(place) if c.path not in theirs
    )
    found = [*map(_describe, ours), *map(_describe_external, external)]
    moved = [(p, why) for d in places for why in _REASONS for p in sorted(d.glob(f"step_*.{why}*"))]
    moved += [(torn, "incomplete") for torn in sorted(path.glob(f"{layouts.QUARANTINE}/*"))]
    found += [
        ListedCheckpoint(name=p.name, path=str(p), state="set_aside", reason=why)
        for p, why in moved
    ]
    names = (os.path.relpath(e.path, path) if Path(e.path) != path else e.name for e in found)
    return [msgspec.structs.replace(e, name=name) for e, name in zip(found, names, strict=True)]


def verify_checkpoint(
    entry: ListedCheckpoint, on_progress: Callable[[int], object] = lambda _: None
) -> ListedCheckpoint:
    """Read every byte that has a checksum, and return the entry with the resulting state."""
    path = Path(entry.path)
    try:
        if entry.state == "committed":
            BlockReader(path, read_manifest(path)).verify(on_progress)
            return msgspec.structs.replace(entry, state="whole")
        if entry.state == "stock":
            return _verify_external(entry, on_progress)
    except CorruptCheckpoint as error:
        return _corrupt_or_deleted(entry, error)
    except FileNotFoundError:
        return msgspec.structs.replace(entry, state="deleted")
    return entry


def _verify_external(
    entry: ListedCheckpoint, on_progress: Callable[[int], object]
) -> ListedCheckpoint:
    """Compare the CRCs in torch's files. safetensors and DCP have none."""
    has_unchecked = False
    for file in layouts.files_of(Path(entry.path)):
        checked = 0
        for size in verify_crcs(file):
            checked += size
            on_progress(size)
        has_unchecked |= not checked and file.name.endswith(STATE_SUFFIXES)
    if has_unchecked:
        return msgspec.structs.replace(entry, reason="it has no checksums")
    return msgspec.structs.replace(entry, state="whole", reason=None)


def _describe_external(checkpoint: layouts.ExternalCheckpoint) -> ListedCheckpoint:
    is_dcp = checkpoint.layout == layouts.DCP.name
    return ListedCheckpoint(
        name=checkpoint.path.resolve().name,
        path=str(checkpoint.path),
        step=checkpoint.step,
        time=checkpoint.time,
        bytes=checkpoint.size,
        state="damaged" if checkpoint.problem else "stock",
        reason=checkpoint.problem or ("it has no checksums" if is_dcp else None),
        layout=checkpoint.layout,
    )


def _describe(path: Path) -> ListedCheckpoint:
    step = directory.step_of(path.name.partition(".")[0])
    entry = ListedCheckpoint(name=path.name, path=str(path), step=step, state="committed")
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
