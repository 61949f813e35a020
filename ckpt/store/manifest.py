"""The manifest. A checkpoint exists from the moment that its manifest does."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt
from slurm_hooks.core.formats import decode_versioned

NAME = "manifest.json"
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
            raise CorruptCheckpoint(f"{NAME} fails its checksum")
    with suppress(ValueError):
        manifest = decode_versioned(text, Manifest, VERSION, origin)
        if found:
            return manifest
    raise CorruptCheckpoint(f"{NAME} is garbled")


def read_manifest(folder: Path) -> Manifest:
    try:
        return decode_manifest((folder / NAME).read_bytes(), folder)
    except FileNotFoundError:
        raise CorruptCheckpoint(f"{NAME} is missing") from None
