"""The manifest. A checkpoint exists from the moment that its manifest does."""

import os
from pathlib import Path

import msgspec
import xxhash

from slurm_hooks.core.events import Attempt
from slurm_hooks.core.formats import decode_versioned

NAME = "manifest.json"
VERSION = 1
_CHUNK_BYTES = 4 << 20


class Damaged(Exception):
    """A checkpoint is not what was committed. An error in reading it proves no such thing."""


class FileSum(msgspec.Struct, frozen=True):
    size: int
    xxh3: str


class Manifest(msgspec.Struct, kw_only=True):
    version: int = VERSION
    step: int
    world_size: int
    attempt: Attempt | None
    files: dict[str, FileSum]


def sum_file(path: Path) -> FileSum:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
        return FileSum(file.tell(), digest.hexdigest())


def verify_file(path: Path, expected: FileSum) -> None:
    try:
        actual = sum_file(path)
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None
    if actual.size != expected.size:
        raise Damaged(f"{path.name} has {actual.size} bytes, not {expected.size}")
    if actual != expected:
        raise Damaged(f"{path.name} fails its checksum")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """The files that it lists must be on disk already."""
    draft = folder / f"{NAME}.draft"
    with draft.open("wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(manifest)))
        file.flush()
        os.fsync(file.fileno())
    sync_folder(folder)  # or a power cut could keep the manifest and lose what it lists
    draft.replace(folder / NAME)
    sync_folder(folder)
    sync_folder(folder.parent)


def read_manifest(folder: Path) -> Manifest:
    try:
        return decode_versioned((folder / NAME).read_bytes(), Manifest, VERSION, folder)
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None
    except ValueError:
        raise Damaged(f"{NAME} is garbled") from None


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
