"""torch.distributed.checkpoint's files.

DCP's index gives a file and a byte range for each chunk of a tensor, and its reader hands that
range to `torch.load`. To that, a tensor is its raw bytes within a short frame, which makes a zip
archive of them. So a buffer of frames and tensors is a DCP file as it stands, and needs no
serializing.
"""

import functools
import io
import math
import pickle
import struct
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION

from ckpt.store.manifest import CorruptCheckpoint
from ckpt.training.outline import ValuePickler, is_too_large_to_pickle
from ckpt.training.shards import Shape
from ckpt.training.torch_internals import StorageInfo, rebuild_tensor
from ckpt.training.tree import Route, key_of
from slurm_hooks.core.errors import ResurgeError

VALUES_FILE = "__0_values.distcp"
_SYSTEM = {
    "protocol_version": PROTOCOL_VERSION,
    "little_endian": sys.byteorder == "little",
    "type_sizes": {"short": 2, "int": 4, "long": 4},
}
_PREAMBLE = b"".join(pickle.dumps(part, 2) for part in (MAGIC_NUMBER, PROTOCOL_VERSION, _SYSTEM))

_RECORDS = (b"t/data.pkl", b"t/version", b"t/data/0")
# Of a zip archive: before each record, for each in the directory, and at the end
_LOCAL_HEADER = struct.Struct("<4sH12xIIH2x")
_DIRECTORY_ENTRY = struct.Struct("<4sHH12xIIH12xI")
_END = struct.Struct("<4s4xHHII2x")
_ZIP_VERSION = 20


class Chunk(NamedTuple):
    """A box within a tensor, and the byte range that holds its elements within their frame."""

    offsets: Shape
    sizes: Shape
    file: str
    start: int
    length: int


class Stored(NamedTuple):
    route: Route
    dtype: torch.dtype
    shape: Shape
    chunks: list[Chunk]


class ValueRange(NamedTuple):
    route: Route
    start: int
    length: int


@functools.lru_cache(4096)
def tensor_frame(dtype: torch.dtype, sizes: Shape) -> tuple[bytes, bytes]:
    """What precedes and follows a contiguous tensor's bytes. torch reads no CRC, so they are 0."""
    size, storage = math.prod(sizes) * dtype.itemsize, object()
    strides = tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))

    class Frame:
        def __reduce__(self) -> tuple[Any, ...]:
            arguments: Any = (storage, 0, sizes, strides, False, OrderedDict(), dtype)
            return rebuild_tensor, arguments

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if item is storage:
                return "storage", torch.ByteStorage, "0", "cpu", size
            return None

    file = io.BytesIO()
    Pickler(file, 2).dump(Frame())
    contents, head, directory = (file.getvalue(), b"3\n", b""), b"", b""
    for name, text in zip(_RECORDS, contents, strict=True):
        sizes_and_name = len(text) or size, len(text) or size, len(name)
        versions = _ZIP_VERSION, _ZIP_VERSION
        directory += _DIRECTORY_ENTRY.pack(b"PK\1\2", *versions, *sizes_and_name, len(head)) + name
        head += _LOCAL_HEADER.pack(b"PK\3\4", _ZIP_VERSION, *sizes_and_name) + name + text
    count = len(_RECORDS)
    return head, directory + _END.pack(b"PK\5\6", count, count, len(directory), len(head) + size)


def tail_bytes(version: int) -> int:
    """How many follow a chunk's elements. Format 1 used torch's older kind of file, with none."""
    return 0 if version == 1 else len(tensor_frame(torch.uint8, ())[1])


def encode_values(values: Iterable[tuple[Route, Any]]) -> tuple[bytes, list[ValueRange]]:
    """Each value has room to grow, so that the index seldom changes from one save to the next."""
    file, ranges = bytearray(), []
    for route, value in values:
        try:
            _SmallValuePickler(pickled := io.BytesIO(), 2).dump(value)
        except _TooLarge:  # the outline has it, and its large parts are tensors of their own
            continue
        text = _PREAMBLE + pickled.getvalue() + pickle.dumps([], 2)
        ranges.append(ValueRange(route, len(file), 1 << len(text).bit_length()))
        file += text.ljust(ranges[-1].length, b"\0")
    return bytes(file), ranges


class _TooLarge(Exception):
    pass


class _SmallValuePickler(ValuePickler):
    def reducer_override(self, item: Any) -> Any:
        if is_too_large_to_pickle(item):
            raise _TooLarge
        return super().reducer_override(item)


def encode_index(tensors: Mapping[str, Stored], values: Iterable[ValueRange]) -> bytes:
    index = dcp.Metadata({}, {}, {}, StorageMeta())
    index.version = "1.0.0"  # torch 2.6 has no such argument
    for key, (route, dtype, shape, chunks) in tensors.items():
        boxes = [dcp.ChunkStorageMetadata(*map(torch.Size, chunk[:2])) for chunk in chunks]
        index.state_dict_metadata[key] = dcp.TensorStorageMetadata(
            TensorProperties(dtype), torch.Size(shape), boxes
        )
        index.planner_data[key] = route
        for offsets, _, file, start, length in chunks:
            index.storage_data[MetadataIndex(key, offsets)] = StorageInfo(file, start, length)
    for route, start, length in values:
        if (key := key_of(route)) not in index.planner_data:
            index.state_dict_metadata[key] = dcp.BytesStorageMetadata()
            index.planner_data[key] = route
            index.storage_data[MetadataIndex(key)] = StorageInfo(VALUES_FILE, start, length)
    _IndexPickler(pickled := io.BytesIO(), 4).dump(index)
    return pickled.getvalue()


class _IndexPickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """torch 2.16 pickles a tensor's properties in a form that earlier releases cannot read."""
        return (
            (TensorProperties, (item.dtype,)) if type(item) is TensorProperties else NotImplemented
        )


def decode_index(text: bytes | memoryview) -> tuple[dict[str, Stored], dict[str, Route]]:
    """The tensors, and the other values."""
    index = pickle.loads(text)
    tensors, values = {}, {}
    for key, item in index.state_dict_metadata.items():
        route = (index.planner_data or {}).get(key, (key,))
        if isinstance(item, dcp.BytesStorageMetadata):
            values[key] = route
            continue
        places = [index.storage_data[MetadataIndex(key, box.offsets)] for box in item.chunks]
        chunks = [
            Chunk(tuple(box.offsets), tuple(box.sizes), at.relative_path, at.offset, at.length)
            for box, at in zip(item.chunks, places, strict=True)
        ]
        tensors[key] = Stored(route, item.properties.dtype, tuple(item.size), chunks)
    return tensors, values


def load_with_dcp(folder: Path, flat: dict[str, Any]) -> None:
    """Through DCP's own reader, for files that `dcp.save` wrote. Each rank reads for itself.

    In torch 2.6 `dcp.load` is always a collective, so this takes its steps one by one.
    """
    reader, planner = dcp.FileSystemReader(folder), dcp.DefaultLoadPlanner()
    try:
        with torch.no_grad():
            index = reader.read_metadata()
            planner.set_up_planner(flat, index, True)
            reader.set_up_storage_reader(index, True)
            reader.read_data(planner.create_local_plan(), planner).wait()
    except Exception as error:  # a broken pickle can raise anything
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise ResurgeError(f"cannot read {folder}: {error}") from None
        raise CorruptCheckpoint(f"DCP cannot load it: {error}") from None
