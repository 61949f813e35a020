"""Defines the layout of a checkpoint directory, and reads it. `commit.py` changes it.

A checkpoint is a subdirectory, `step_<n>` or a name. It exists from the moment its manifest does.
"""

import errno
import functools
import itertools
import os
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

VERSION = 2  # 2 frames tensors as zip archives, and adds the hints to each rank's pickle
MANIFEST = "manifest.json"
INDEX = ".metadata"  # DCP's index of the tensors
VALUES_FILE = "__0_values.distcp"  # rank 0's values that are not tensors, for DCP's own reader
# Marks a checkpoint that is being written or deleted. Only those are ever swept away, so one that
# has lost its manifest, or that another program wrote, is not mistaken for a torn save.
UNFINISHED = ".unfinished"
RUN_STATE = ".run"  # beside the checkpoints: the lease, the owning run and the failure markers
SPIKE_JOURNAL = "spikes.json"  # in `RUN_STATE`
RANKS_FOLDER = "ranks_from_"  # and the first rank whose files are in that subdirectory

_RANKS_PER_FOLDER = 256
_MAX_HASHED_MANIFEST_BYTES = 1 << 20  # for the sake of its head alone
_BLANK_CHECKSUM = "0" * 32
_CHECKSUM = re.compile(rb'"checksum": "([0-9a-f]{32})"')
_FILES = b'  "files":'  # begins the line of a manifest's last key
_LABEL = r"[A-Za-z][A-Za-z0-9_-]{0,63}"
_RANK_IN_NAME = re.compile(r"[0-9]+")
_STEP_LABEL = re.compile(r"step_([0-9]+)")
_LABEL_AND_REVISION = re.compile(rf"({_LABEL})(?:\.([0-9]+))?")


class CorruptCheckpoint(ResurgeError):
    """A checkpoint differs from what was committed. An I/O error proves no such thing."""


class Block(msgspec.Struct, frozen=True, array_like=True):
    """A byte range of a file with its own checksum, so that a rank reads only what it needs."""

    size: int
    xxh3: str

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Block":
        """Return the size and checksum of `data`."""
        digest = xxhash.xxh3_128()
        digest.update(data)  # releases the GIL, which the one-shot function may not
        return cls(len(data), digest.hexdigest())


Checksums = dict[str, tuple[Block, ...]]  # the checksums of each file, by its name
_ManifestReader = Callable[[Path], "Manifest"]  # the mirror has its own


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """Describes a checkpoint, and holds the checksums of its files."""

    version: int = VERSION
    checksum: str = _BLANK_CHECKSUM  # of the manifest's own text, with zeros in this place
    step: int
    name: str | None = None
    is_milestone: bool = False  # a multiple of `keep_every`, which is never rotated away
    spike_step: int | None = None  # of a loss spike from which the run had not recovered
    time: float = 0
    world_size: int
    run: str = ""
    array_task: str | None = None
    attempt: Attempt | None = None
    config: dict[str, str] | None = None
    modules: list[str] = []
    framework: str | None = None  # whose format the files have, if not the Checkpointer's
    files: Checksums = {}

    @property
    def label(self) -> str:
        """The name of the checkpoint's directory."""
        return self.name or f"step_{self.step}"

    @property
    def size(self) -> int:
        """The bytes in all its files."""
        return sum(block.size for blocks in self.files.values() for block in blocks)

    def require_step(self, step: int | None) -> None:
        """Raise CorruptCheckpoint if the directory's name gives another step than this one."""
        if step not in (None, self.step):
            raise CorruptCheckpoint(f"it holds step {self.step}")


class Checkpoint(NamedTuple):
    """A subdirectory that is named like a checkpoint."""

    label: str  # `step_<n>`, or the name that it was saved under
    # A label that is saved again goes to `<label>.<revision>` until it is safe to drop the first.
    revision: int
    path: Path  # absolute, or else relative to the mirror

    @property
    def step(self) -> int | None:
        """Its step, or None for a named checkpoint."""
        return step_of(self.label)


def encode_manifest(manifest: Manifest) -> bytes:
    """Return the manifest as JSON, with its own checksum filled in."""
    blank = msgspec.structs.replace(manifest, checksum=_BLANK_CHECKSUM)
    text = msgspec.json.format(msgspec.json.encode(blank))
    return text.replace(_BLANK_CHECKSUM.encode(), Block.of(text).xxh3.encode(), 1)


def decode_manifest(text: bytes, origin: object) -> Manifest:
    """Verify a manifest, then parse it. Otherwise a corrupt version could pass for a newer one."""
    if checksum := _CHECKSUM.search(text):
        blank = text.replace(checksum[1], _BLANK_CHECKSUM.encode(), 1)
        if Block.of(blank).xxh3.encode() != checksum[1]:
            raise CorruptCheckpoint(f"{MANIFEST} fails its checksum")
    with suppress(ValueError):
        manifest = decode_versioned(text, Manifest, VERSION, origin)
        if checksum:
            return manifest
    raise CorruptCheckpoint(f"{MANIFEST} cannot be parsed")


def read_manifest(checkpoint: Path) -> Manifest:
    """Return a checkpoint's manifest, or raise CorruptCheckpoint."""
    try:
        return decode_manifest((checkpoint / MANIFEST).read_bytes(), checkpoint)
    except FileNotFoundError:
        raise CorruptCheckpoint(f"{MANIFEST} is missing") from None


def read_manifest_head(checkpoint: Path, *, verify: bool = True) -> Manifest:
    """Return a manifest without its files, in memory that does not grow with them.

    It reads only as far as those begin, unless it is to `verify` a small manifest, or a large one
    whose head is not that of rank 0's manifest.
    """
    with suppress(FileNotFoundError, ValueError), (checkpoint / MANIFEST).open("rb") as file:
        lines = itertools.takewhile(lambda line: not line.startswith(_FILES), file)
        text = b"".join(lines).removesuffix(b",\n")
        head = msgspec.json.decode(text + b"}", type=Manifest)
        if head.version <= VERSION and (checksum := _CHECKSUM.search(text)):
            is_large = os.fstat(file.fileno()).st_size > _MAX_HASHED_MANIFEST_BYTES
            if not verify or (is_large and _rank_0_confirms(checkpoint, head)):
                return head
            digest = xxhash.xxh3_128(text.replace(checksum[1], _BLANK_CHECKSUM.encode(), 1))
            file.seek(len(text))
            for chunk in iter(lambda: file.read(1 << 20), b""):
                digest.update(chunk)
            if digest.hexdigest() == head.checksum:
                return head
    return read_manifest(checkpoint)  # which says what is wrong


def read_rank_manifest(checkpoint: Path, rank: int) -> Manifest | None:
    """Return the manifest of one rank's files. Format 1 and the frameworks' formats have none."""
    try:
        return decode_manifest((checkpoint / rank_manifest_name(rank)).read_bytes(), checkpoint)
    except FileNotFoundError:
        return None


def _rank_0_confirms(checkpoint: Path, head: Manifest) -> bool:
    with suppress(CorruptCheckpoint):
        if own := read_rank_manifest(checkpoint, 0):
            return msgspec.structs.replace(own, checksum=head.checksum, files={}) == head
    return False


def step_of(label: str) -> int | None:
    """Return the n of `step_<n>`, or None for a named checkpoint."""
    match = _STEP_LABEL.fullmatch(label)
    return int(match[1]) if match else None


def skeleton_name(rank: int) -> str:
    """Return the name of the file that holds all of a rank's state but the tensors' data."""
    return f"rank_{rank}.pickle"


def rank_manifest_name(rank: int) -> str:
    """Return the name of a manifest that lists one rank's files alone."""
    return f"{_folder_of(rank)}rank_{rank}.json"


def chunk_list_name(rank: int) -> str:
    """Return the name of the file that locates a rank's chunks of replicated tensors."""
    return f"{_folder_of(rank)}rank_{rank}.chunks"


def tensor_file_name(rank: int, number: int) -> str:
    """Return the name of one of the files that hold a rank's chunks."""
    return f"{_folder_of(rank)}__{rank}_{number}.distcp"


def _folder_of(rank: int) -> str:
    """Spread a large job's files, since creating files in one directory takes one lock."""
    first = rank - rank % _RANKS_PER_FOLDER
    return f"{RANKS_FOLDER}{first}/" if first else ""


def is_tensor_file(name: str) -> bool:
    """Return whether `tensor_file_name` gives this name."""
    return name.endswith(".distcp") and name != VALUES_FILE


def rank_of_file(name: str) -> int:
    """Return which rank saves a file of the Checkpointer's."""
    match = _RANK_IN_NAME.search(name.rpartition("/")[2])
    return int(match[0]) if match else 0


def check_name(name: object) -> None:
    """Raise unless a checkpoint can be saved under this name."""
    if not isinstance(name, str) or not re.fullmatch(_LABEL, name) or _STEP_LABEL.fullmatch(name):
        raise ResurgeError(
            f"{name!r} cannot name a checkpoint; begin with a letter, use up to 64 letters, "
            "digits, - and _, and leave step_<n> to Resurge"
        )


def parse_names(paths: Iterable[Path]) -> list[Checkpoint]:
    """Return the paths that are named like checkpoints: steps, newest first, then named ones."""
    matches = ((_LABEL_AND_REVISION.fullmatch(path.name), path) for path in paths)
    found = [Checkpoint(m[1], int(m[2] or 0), path) for m, path in matches if m]
    return sorted(found, key=lambda c: (c.step is None, -(c.step or 0), c.label, -c.revision))


def entries(directory: Path) -> list[Checkpoint]:
    """Return every subdirectory that is named like a checkpoint, whatever it holds."""
    # Not glob, which treats an unreadable directory as an empty one.
    paths = directory.iterdir() if exists(directory) else []
    return [entry for entry in parse_names(paths) if is_dir(entry.path)]


def checkpoints(directory: Path) -> list[Checkpoint]:
    """Return the checkpoints. They may be corrupt, but none is merely an interrupted save."""
    return [
        entry
        for entry in entries(directory)
        if (entry.step is not None or is_committed(entry) or _holds(entry, skeleton_name(0)))
        and not is_unfinished(entry)
    ]


def steps(directory: Path) -> list[Checkpoint]:
    """Return the `step_<n>` checkpoints, newest first."""
    return [entry for entry in checkpoints(directory) if entry.step is not None]


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` is itself a checkpoint, ours or native DCP's."""
    return exists(path / MANIFEST) or exists(path / INDEX)


def resolve_checkpoint(path: Path) -> Path:
    """Return `path` if it is a checkpoint, and else the newest step in it."""
    if is_checkpoint(path):
        return path.resolve()
    if is_dir(path) and (found := steps(path)):
        return found[0].path.resolve()
    raise ResurgeError(f"{path} is not a checkpoint, and holds none; check the path")


def is_committed(entry: Checkpoint) -> bool:
    """Return whether it has a manifest."""
    return _holds(entry, MANIFEST)


def is_unfinished(entry: Checkpoint) -> bool:
    """Return whether it is a save or a deletion that has not completed."""
    if entry.step is None:
        return _holds(entry, UNFINISHED) and not is_committed(entry)
    if is_committed(entry):  # without listing what may be 100,000 files
        return False
    try:
        names = {path.name for path in entry.path.iterdir()}
    except FileNotFoundError:  # its writer has just deleted it
        return True
    return MANIFEST not in names and (UNFINISHED in names or not names)


def _read_head_once(checkpoint: Path) -> Manifest:
    """Spare each save a read of every milestone's manifest."""
    try:
        status = (checkpoint / MANIFEST).stat()
    except FileNotFoundError:
        raise CorruptCheckpoint(f"{MANIFEST} is missing") from None
    return _cached_head(checkpoint, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=1 << 16)
def _cached_head(checkpoint: Path, *_stamp: int) -> Manifest:
    return read_manifest_head(checkpoint)


def is_milestone(entry: Checkpoint, read: _ManifestReader = _read_head_once) -> bool:
    """Return whether it was saved as a milestone, whatever `keep_every` is today."""
    try:
        return read(entry.path).is_milestone
    except CorruptCheckpoint:
        return False


def is_native_dcp(path: Path) -> bool:
    """Return whether `dcp.save` wrote it. One of ours without its manifest is corrupt instead."""
    ours = (MANIFEST, skeleton_name(0), UNFINISHED)
    return exists(path / INDEX) and not any(exists(path / name) for name in ours)


def digest_of(value: object) -> str:
    """Return a checksum of a value's `repr`, which is the same in every process."""
    return Block.of(ascii(value).encode()).xxh3


def last_safe_step(spike_step: int) -> int:
    """Return the last step from before both a loss spike and the update that may have caused it."""
    return max(spike_step - 2, 0)


def superseded(
    newest_first: list[Checkpoint], keep: int, read: _ManifestReader = _read_head_once
) -> list[Checkpoint]:
    """Return all but the last revision of each name, each milestone and the newest `keep` steps.

    While the loss has not recovered from a spike, the last step from before it is kept too.
    """
    latest = {entry.label: entry for entry in reversed(newest_first)}
    by_step = {entry.step: entry for entry in latest.values() if entry.step is not None}
    steps = sorted(by_step, reverse=True)
    recent = steps[:keep]
    with suppress(CorruptCheckpoint):
        if steps[keep:] and (spike_step := read(by_step[steps[0]].path).spike_step):
            recent += [step for step in steps if step <= last_safe_step(spike_step)][:1]
    return [
        entry
        for entry in newest_first
        if entry != latest[entry.label]
        or not (entry.step is None or entry.step in recent or is_milestone(entry, read))
    ]


def revalidate(directory: Path) -> None:
    """Open a directory, which makes NFS drop what it has cached about the names in it."""
    os.close(os.open(directory, os.O_RDONLY))


def exists(path: Path) -> bool:
    """Like `Path.exists`, but raise on an I/O error, which pathlib hides from Python 3.14 on."""
    return bool(_mode(path))


def is_dir(path: Path) -> bool:
    """Like `Path.is_dir`, but raise on an I/O error."""
    return stat.S_ISDIR(_mode(path))


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but raise on an I/O error."""
    return stat.S_ISREG(_mode(path))


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return 0


def _holds(entry: Checkpoint, name: str) -> bool:
    try:
        return exists(entry.path / name)
    except PermissionError:  # such as lost+found
        if entry.step is not None:
            raise
        return False
