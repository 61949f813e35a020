"""A directory of checkpoints: which exist, and which are worth keeping."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ckpt.store import manifest
from ckpt.store.paths import exists, is_dir
from slurm_hooks.core.errors import ResurgeError

# Marks a folder that is being written or deleted. Only such folders are ever swept away, so one
# that has lost its manifest, or that another program wrote, is not taken for a torn save.
UNFINISHED = ".unfinished"
INDEX = ".metadata"
_LABEL = r"[A-Za-z][A-Za-z0-9_-]{0,63}"
_STEP = re.compile(r"step_([0-9]+)")
_FOLDER = re.compile(rf"({_LABEL})(?:\.([0-9]+))?")


class Checkpoint(NamedTuple):
    label: str  # `step_<n>`, or the name that it was saved under
    # A label that is saved again goes to `<label>.<revision>` until it is safe to drop the first.
    revision: int
    folder: Path

    @property
    def step(self) -> int | None:
        return step_of(self.label)


def step_of(label: str) -> int | None:
    """None for a named checkpoint."""
    match = _STEP.fullmatch(label)
    return int(match[1]) if match else None


def outline_name(rank: int) -> str:
    return f"rank_{rank}.pickle"


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(_LABEL, name) or _STEP.fullmatch(name):
        raise ResurgeError(
            f"{name!r} cannot name a checkpoint; begin with a letter, use up to 64 letters, "
            "digits, - and _, and leave step_<n> to Resurge"
        )


def parse(folders: Iterable[Path]) -> list[Checkpoint]:
    """Those whose names fit: the steps from the newest down, then the named ones."""
    matches = ((_FOLDER.fullmatch(folder.name), folder) for folder in folders)
    entries = [Checkpoint(m[1], int(m[2] or 0), folder) for m, folder in matches if m]
    return sorted(entries, key=lambda e: (e.step is None, -(e.step or 0), e.label, -e.revision))


def entries(directory: Path) -> list[Checkpoint]:
    """Whatever is named like a checkpoint."""
    # Not glob, which takes a folder that it cannot read for an empty one.
    folders = directory.iterdir() if exists(directory) else []
    return [entry for entry in parse(folders) if is_dir(entry.folder)]


def checkpoints(directory: Path) -> list[Checkpoint]:
    """They may be damaged, but none is a save that was merely cut short."""
    return [
        entry
        for entry in entries(directory)
        if (entry.step is not None or is_committed(entry) or _holds(entry, outline_name(0)))
        and not is_unfinished(entry)
    ]


def steps(directory: Path) -> list[Checkpoint]:
    return [entry for entry in checkpoints(directory) if entry.step is not None]


def is_checkpoint(folder: Path) -> bool:
    return exists(folder / manifest.NAME) or exists(folder / INDEX)


def one_checkpoint(path: Path) -> Path:
    """`path` itself, or the newest step in it."""
    if is_checkpoint(path):
        return path.resolve()
    if found := steps(path) if is_dir(path) else None:
        return found[0].folder.resolve()
    raise ResurgeError(f"{path} is not a checkpoint, and holds none; check the path")


def is_committed(entry: Checkpoint) -> bool:
    return _holds(entry, manifest.NAME)


def is_unfinished(entry: Checkpoint) -> bool:
    if entry.step is None:
        return _holds(entry, UNFINISHED) and not is_committed(entry)
    try:
        names = {path.name for path in entry.folder.iterdir()}
    except FileNotFoundError:  # its writer has just deleted it
        return True
    return manifest.NAME not in names and (UNFINISHED in names or not names)


def is_native_dcp(folder: Path) -> bool:
    """Whether `dcp.save` wrote it. One of ours that has lost its manifest is damaged instead."""
    ours = (folder / manifest.NAME, folder / outline_name(0), folder / UNFINISHED)
    return exists(folder / INDEX) and not any(exists(path) for path in ours)


def superseded(
    newest_first: list[Checkpoint], keep: int, is_milestone: Callable[[Checkpoint], bool]
) -> list[Checkpoint]:
    """All but the last revision of each name, each milestone and the newest `keep` steps."""
    latest = {entry.label: entry for entry in reversed(newest_first)}
    recent = sorted({e.step for e in newest_first if e.step is not None}, reverse=True)[:keep]
    return [
        entry
        for entry in newest_first
        if entry != latest[entry.label]
        or not (entry.step is None or entry.step in recent or is_milestone(entry))
    ]


def _holds(entry: Checkpoint, name: str) -> bool:
    try:
        return exists(entry.folder / name)
    except PermissionError:  # such as lost+found
        if entry.step is not None:
            raise
        return False
