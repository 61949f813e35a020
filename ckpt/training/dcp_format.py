"""torch.distributed.checkpoint's files.

DCP's index gives a file and a byte range for each chunk of a tensor, and its reader hands that
range to `torch.load`. To that, a tensor is its raw bytes within a short frame, which makes a zip
archive of them. So a buffer of frames and tensors is a DCP file as it stands, and needs no
serializing.

A rank's outline: all of its state but the elements of its tensors.

Left to itself, DCP keeps one rank's value for a key, turns keys into strings and drops what is
empty. So each rank also stores three pickles: an entry for each tensor, its notes, and its whole
tree with a reference in the place of each tensor. The first two need none of the script's classes.
"""

import functools
import io
import math
import operator
import pickle
import struct
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION

from ckpt.storage.directory import CorruptCheckpoint
from ckpt.training.state.tensors import (
    LARGE_ARRAY_BYTES,
    RESERVED_NAME,
    Composite,
    Distribution,
    FlatStateDict,
    Form,
    Route,
    Shape,
    is_dense,
    is_large_array,
    key_of,
)
from ckpt.training.torch_internals import StorageInfo, rebuild_tensor
from slurm_hooks.core.errors import ResurgeError

NESTED = RESERVED_NAME, "nested"  # where large tensors go that were found within other values
_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError)


class Entry(NamedTuple):
    """A plain tensor. It is stored as a plain tuple, which format 1 ended after `shard_dims`."""

    key: str
    dtype: torch.dtype
    shape: Shape
    device: str  # a GPU goes by its position among the rank's own
    holder: int  # the lowest rank that has this very tensor
    same_as: int
    shard_dims: tuple[int | None, ...] | None = None  # format 1 had this for `distribution`
    distribution: Distribution | None = None
    strides: Shape | None = None
    requires_grad: bool = False
    is_parameter: bool = False


class Recipe(NamedTuple):
    """How to rebuild a composite. It is stored as a plain tuple."""

    key: str
    form: str
    kind: str
    inner: dict[str, int]
    main: str | None
    context: bytes
    dtype: torch.dtype | None = None
    shape: Shape = ()
    strides: Shape = ()


class View(NamedTuple):
    """Where a tensor lies among those that it overlaps. It is stored as a plain tuple."""

    group: int  # the lowest number among them
    offset: int  # in bytes
    strides: Shape


class Notes(NamedTuple):
    """What a restore needs to know beside the values. Format 1 has none of it."""

    recipes: list[Recipe]
    views: dict[int, View]
    # For each key of a plain dict that the script has bound to another object since its start,
    # whether the first object may be overwritten.
    rebound: dict[str, bool] | None
    # How tensors and optimizers were at the start and how they are now, where that differs.
    changes: dict[str, tuple[Any, Any]]
    # For each parameter whose gradient has been applied, and so is not saved, whether the loop
    # zeroes that gradient instead of dropping it.
    applied: dict[str, bool] | None


class Outline(NamedTuple):
    entries: list[Entry]
    notes: Notes
    version: int
    tree: io.BytesIO

    @classmethod
    def read(cls, file: io.BytesIO, version: int) -> "Outline":
        entries = [Entry(*fields) for fields in pickle.load(file)]
        if version == 1:
            return cls.of(entries)._replace(tree=file)
        recipes, views, *rest = pickle.load(file)
        views = {number: View(*view) for number, view in views.items()}
        return cls(entries, Notes([Recipe(*r) for r in recipes], views, *rest), version, file)

    @classmethod
    def of(cls, entries: list[Entry]) -> "Outline":
        """For tensors of which nothing else is known."""
        return cls(entries, Notes([], {}, None, {}, None), 1, io.BytesIO())

    def wholes(self) -> dict[str, int]:
        """The key and the reference of each tensor as the script saw it."""
        inner = {number for recipe in self.notes.recipes for number in recipe.inner.values()}
        keys = {number: entry.key for number, entry in enumerate(self.entries)}
        keys |= {~number: recipe.key for number, recipe in enumerate(self.notes.recipes)}
        return {key: reference for reference, key in keys.items() if reference not in inner}

    def load_tree(self, make: Callable[[int], Any]) -> Any:
        try:
            return _TreeUnpickler(self.tree, make).load()
        except (ImportError, AttributeError) as error:
            raise ResurgeError(
                f"the checkpoint holds an object whose class cannot be imported ({error}); "
                "define or install it as before"
            ) from None


class _Call:
    """It is unpickled as the result of the call."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class ValuePickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """A tensor's own way of pickling cannot read the newer types back, such as FP8."""
        if type(item) is not torch.Tensor:
            return NotImplemented
        torch.save(item, file := io.BytesIO())
        load = partial(torch.load, weights_only=False), (io.BytesIO(file.getvalue()),)
        # A sparse tensor must be able to grow, and what torch.load has read cannot.
        return load if item.layout is torch.strided else (torch.clone, (_Call(*load),))


def is_too_large_to_pickle(item: Any) -> bool:
    if type(item) is torch.Tensor:
        return is_dense(item) and item.nbytes >= LARGE_ARRAY_BYTES
    return is_large_array(item)


class _TreePickler(ValuePickler):
    def __init__(self, file: io.BytesIO, leaves: FlatStateDict) -> None:
        super().__init__(file, protocol=5)
        objects = [*leaves.tensors, *(composite.whole for composite in leaves.composites)]
        numbers = [*range(len(leaves.tensors)), *range(-1, ~len(leaves.composites), -1)]
        # An object that is there twice gets its first reference, which is a module's if any is.
        self._references = dict(zip(map(id, reversed(objects)), reversed(numbers), strict=True))
        self._leaves = leaves

    def persistent_id(self, item: Any) -> int | None:
        return self._references.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        if not is_too_large_to_pickle(item):
            return super().reducer_override(item)
        route = (*NESTED, str(len(self._leaves.tensors)))
        self._references[id(item)] = self._leaves.add(route, item)
        return operator.getitem, ([item], 0)


class _TreeUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, make: Callable[[int], Any]) -> None:
        super().__init__(file)
        self._make = make

    def persistent_load(self, pid: Any) -> Any:
        return self._make(pid)


def pickle_tree(tree: object, leaves: FlatStateDict) -> bytes:
    """Large tensors and arrays within other values, such as tuples, are added to `leaves`."""
    try:
        _TreePickler(file := io.BytesIO(), leaves).dump(tree)
    except _UNPICKLABLE as error:
        culprits = (key_of(route) for route, value in leaves.values if not _can_pickle(value))
        raise _cannot_save(next(culprits, "the state"), error) from None
    return file.getvalue()


def pickle_notes(notes: Notes) -> bytes:
    views = {number: tuple(view) for number, view in notes.views.items()}
    return pickle.dumps((list(map(tuple, notes.recipes)), views, *notes[2:]), protocol=5)


def recipe_of(key: str, composite: Composite) -> Recipe:
    (form, kind, inner, main, context), whole = composite.parts, composite.whole
    try:
        ValuePickler(file := io.BytesIO(), protocol=5).dump(context)
    except _UNPICKLABLE as error:
        raise _cannot_save(f"{key}, a {type(whole).__name__}", error) from None
    recipe = Recipe(key, form.value, kind, inner, main, file.getvalue())
    if form is Form.ARRAY:
        return recipe
    strides = whole.stride() if isinstance(whole, torch.Tensor) else ()
    return recipe._replace(dtype=whole.dtype, shape=tuple(whole.shape), strides=strides)


def _cannot_save(what: str, error: Exception) -> ResurgeError:
    return ResurgeError(f"cannot save {what}: {error}; leave it out of state")


def _can_pickle(value: object) -> bool:
    try:
        return bool(pickle.dumps(value))
    except _UNPICKLABLE:
        return False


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
