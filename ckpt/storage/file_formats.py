"""Tells whether a file of torch.save, safetensors or DCP is complete, without torch.

Pickles are read with a placeholder for every class and function, so no code from a file runs.
"""

import functools
import io
import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from ckpt.storage.directory import INDEX, CorruptCheckpoint, exists

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar")
# Other programs use these too, so such a file is checked only if it begins as torch's do.
_SHARED_SUFFIXES = (".bin", ".pkl")
STATE_SUFFIXES = (*TORCH_SUFFIXES, *_SHARED_SUFFIXES, ".safetensors", ".distcp", INDEX)

_ZIP_MAGIC, _PICKLE_MAGIC = b"PK\x03\x04", b"\x80"
_MAX_INDEX_BYTES = 64 << 20  # a larger pickle or header is not read
_CHUNK_BYTES = 1 << 24

Header = Mapping[str, int | None]  # a saved dict's keys that are not None, with any integer values


class _Summary(NamedTuple):
    """Holds what one version of a file says about itself."""

    problem: str = ""
    header: Header = MappingProxyType({})
    # Of a DCP index: the least size of each file that it names
    shard_sizes: Mapping[str, int] = MappingProxyType({})


def is_torch_file(path: Path) -> bool:
    """Return whether torch.save has written this file, or has begun to."""
    if not path.name.endswith(TORCH_SUFFIXES):
        return False
    with path.open("rb") as file:  # a crash of the node can leave zeros
        return file.read(1) in (b"", b"\0", _ZIP_MAGIC[:1], _PICKLE_MAGIC)


def check_file(path: Path) -> Header:
    """Raise CorruptCheckpoint if a file is incomplete. Return the header of one of torch's."""
    if path.suffix == ".distcp" and not exists(path.with_name(INDEX)):
        raise CorruptCheckpoint(f"{INDEX} is missing")
    status = path.stat()
    summary = _summarize(path, status.st_size, status.st_mtime_ns)
    if summary.problem:
        raise CorruptCheckpoint(f"{path.name} {summary.problem}")
    for name, size in summary.shard_sizes.items():
        if not exists(shard := path.parent / name) or shard.stat().st_size < size:
            raise CorruptCheckpoint(f"{name} is missing or truncated")
    return summary.header


def verify_crcs(path: Path) -> Iterator[int]:
    """Compare a torch file's CRCs, and yield the sizes of the parts that had one."""
    if not (path.name.endswith(TORCH_SUFFIXES + _SHARED_SUFFIXES) and zipfile.is_zipfile(path)):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            for record in archive.infolist():
                if record.CRC:  # torch.serialization.set_crc32_options(False) leaves zeros
                    with archive.open(record) as file:
                        while chunk := file.read(_CHUNK_BYTES):
                            yield len(chunk)
    except (zipfile.BadZipFile, EOFError):
        raise CorruptCheckpoint(f"{path.name} fails its CRC") from None


@functools.lru_cache(maxsize=1 << 16)
def _summarize(path: Path, size: int, _mtime: int) -> _Summary:
    if path.name == INDEX:
        return _summarize_dcp_index(path) if size <= _MAX_INDEX_BYTES else _Summary()
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors" and size < _safetensors_size(path):
            return _Summary("is truncated")
        elif path.name.endswith(TORCH_SUFFIXES + _SHARED_SUFFIXES):
            return _summarize_torch_file(path)
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile):
        return _Summary("is truncated")
    return _Summary()


def _safetensors_size(path: Path) -> int:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(min(length, _MAX_INDEX_BYTES)))
    ends = (tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__")
    return 8 + length + int(max(ends, default=0))


def _summarize_torch_file(path: Path) -> _Summary:
    with path.open("rb") as file:
        magic = file.read(len(_ZIP_MAGIC))
    is_other_format = path.suffix in _SHARED_SUFFIXES and not _ZIP_MAGIC.startswith(magic)
    if is_other_format or magic.startswith(_PICKLE_MAGIC):  # the format before torch 1.6
        return _Summary()
    with zipfile.ZipFile(path) as archive:  # its directory comes last
        records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
        if "data.pkl" not in records or records["data.pkl"].file_size > _MAX_INDEX_BYTES:
            return _Summary()
        unpickler = _InertUnpickler(archive.read(records["data.pkl"]))
    saved = None
    with suppress(Exception):  # an object that placeholders cannot stand in for
        saved = unpickler.load()
    # After an exception, torch closes the archive properly, with only some of the tensors.
    if not all(f"data/{key}" in records for key in unpickler.storage_keys):
        return _Summary("lacks some of its tensors")
    entries = saved.items() if isinstance(saved, dict) else ()
    return _Summary(header={k: v if type(v) is int else None for k, v in entries if v is not None})


def _summarize_dcp_index(path: Path) -> _Summary:
    text, sizes = path.read_bytes(), dict[str, int]()
    if not text.endswith(pickle.STOP):
        return _Summary("is truncated")
    with suppress(Exception):  # its structure is torch's to change
        for part in _InertUnpickler(text).load()["storage_data"].values():
            name = part["relative_path"]
            sizes[name] = max(sizes.get(name, 0), part["offset"] + part["length"])
    return _Summary(shard_sizes=sizes)


class _Placeholder(dict[Any, Any]):
    """Stands in for any object in a pickle, and keeps its attributes as items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *_: object) -> "_Placeholder":
        return _Placeholder()

    append = extend = add = __call__


def placeholder_class() -> type:
    """Return a class that stands in for any other. It is a new one, as a pickle can change it."""
    return type("Placeholder", (_Placeholder,), {})


class _InertUnpickler(pickle.Unpickler):
    """Reads a pickle's plain values, and imports nothing."""

    def __init__(self, text: bytes) -> None:
        super().__init__(io.BytesIO(text))
        self.storage_keys: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        return placeholder_class()

    def persistent_load(self, saved_id: Any) -> _Placeholder:
        self.storage_keys.add(saved_id[2])
        return _Placeholder()
