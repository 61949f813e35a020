"""A directory of checkpoints: which exist, and which are worth keeping.

The manifest. A checkpoint exists from the moment that its manifest does.

Whether a path exists. From Python 3.14 on, pathlib takes an I/O error for a missing file.
"""

import errno
import re
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt
from slurm_hooks.core.files import decode_versioned

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def exists(path: Path) -> bool:
    return bool(_mode(path))


def is_dir(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return 0


MANIFEST = "manifest.json"
VERSION = 2  # 2 frames tensors as zip archives, and adds the notes to each rank's outline
_BLANK = "0" * 32


class CorruptCheckpoint(ResurgeError):
    """A checkpoint is not what was committed. An error in reading it proves no such thing."""


class Block(msgspec.Struct, frozen=True, array_like=True):
    """A stretch of a file with a checksum of its own, so that a rank reads only what it needs."""

    size: int
    xxh3: str

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Block":
        digest = xxhash.xxh3_128()
        digest.update(data)  # lets go of the GIL, which the one-shot function may not
        return cls(len(data), digest.hexdigest())


Files = dict[str, tuple[Block, ...]]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    checksum: str = _BLANK  # of the manifest's own text, with zeros in this place
    step: int
    name: str | None = None
    is_milestone: bool = False
    time: float = 0
    world_size: int
    run: str = ""
    array_task: str | None = None
    attempt: Attempt | None = None
    config: dict[str, str] | None = None
    modules: list[str] = []
    framework: str | None = None  # whose format the files have, if not the Checkpointer's
    files: Files = {}

    @property
    def label(self) -> str:
        return self.name or f"step_{self.step}"

    @property
    def size(self) -> int:
        return sum(block.size for blocks in self.files.values() for block in blocks)


def encode_manifest(manifest: Manifest) -> bytes:
    blank = msgspec.structs.replace(manifest, checksum=_BLANK)
    text = msgspec.json.format(msgspec.json.encode(blank))
    return text.replace(_BLANK.encode(), Block.of(text).xxh3.encode(), 1)


def decode_manifest(text: bytes, origin: object) -> Manifest:
    """The checksum comes first, or damage to the version would pass for a newer format."""
    if found := re.search(rb'"checksum": "([0-9a-f]{32})"', text):
        blank = text.replace(found[1], _BLANK.encode(), 1)
        if Block.of(blank).xxh3.encode() != found[1]:
            raise CorruptCheckpoint(f"{MANIFEST} fails its checksum")
    with suppress(ValueError):
        manifest = decode_versioned(text, Manifest, VERSION, origin)
        if found:
            return manifest
    raise CorruptCheckpoint(f"{MANIFEST} is garbled")


def read_manifest(folder: Path) -> Manifest:
    try:
        return decode_manifest((folder / MANIFEST).read_bytes(), folder)
    except FileNotFoundError:
        raise CorruptCheckpoint(f"{MANIFEST} is missing") from None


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
    path: Path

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


def parse_names(folders: Iterable[Path]) -> list[Checkpoint]:
    """Those whose names fit: the steps from the newest down, then the named ones."""
    matches = ((_FOLDER.fullmatch(folder.name), folder) for folder in folders)
    entries = [Checkpoint(m[1], int(m[2] or 0), folder) for m, folder in matches if m]
    return sorted(entries, key=lambda e: (e.step is None, -(e.step or 0), e.label, -e.revision))


def entries(directory: Path) -> list[Checkpoint]:
    """Whatever is named like a checkpoint."""
    # Not glob, which takes a folder that it cannot read for an empty one.
    folders = directory.iterdir() if exists(directory) else []
    return [entry for entry in parse_names(folders) if is_dir(entry.path)]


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
    return exists(folder / MANIFEST) or exists(folder / INDEX)


def one_checkpoint(path: Path) -> Path:
    """`path` itself, or the newest step in it."""
    if is_checkpoint(path):
        return path.resolve()
    if found := steps(path) if is_dir(path) else None:
        return found[0].path.resolve()
    raise ResurgeError(f"{path} is not a checkpoint, and holds none; check the path")


def is_committed(entry: Checkpoint) -> bool:
    return _holds(entry, MANIFEST)


def is_unfinished(entry: Checkpoint) -> bool:
    if entry.step is None:
        return _holds(entry, UNFINISHED) and not is_committed(entry)
    try:
        names = {path.name for path in entry.path.iterdir()}
    except FileNotFoundError:  # its writer has just deleted it
        return True
    return MANIFEST not in names and (UNFINISHED in names or not names)


def is_native_dcp(folder: Path) -> bool:
    """Whether `dcp.save` wrote it. One of ours that has lost its manifest is damaged instead."""
    ours = (folder / MANIFEST, folder / outline_name(0), folder / UNFINISHED)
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
        return exists(entry.path / name)
    except PermissionError:  # such as lost+found
        if entry.step is not None:
            raise
        return False
