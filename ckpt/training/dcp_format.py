"""The files of a checkpoint: torch.distributed.checkpoint's (DCP's), and a skeleton for each rank.

DCP's *index*, `.metadata`, gives a file and a byte range for each chunk of a tensor, and its reader
hands that range to `torch.load`. A short *frame* around a chunk's raw bytes makes the zip archive
that it expects. So a buffer of frames and chunks is a DCP file as it stands, with no serializing.

DCP keeps one rank's value for an FQN, turns keys into strings and drops what is empty. So each rank
also stores its *skeleton*, three pickles: an entry for each tensor, the restore hints, and its
whole state dict with a reference in the place of each tensor. The first two need none of the
script's classes. None names a class of ours: named tuples are stored as plain ones, so keep their
fields in order.

The index grows with the ranks, so a restore at the same layout does without it. A skeleton locates
the rank's own chunks, and names the ranks that wrote the rest of each replicated tensor. Each of
those has a *chunk list*, which locates its part.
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
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION

from ckpt.storage.directory import VALUES_FILE
from ckpt.training import allow_list
from ckpt.training.state.tensors import (
    LARGE_ARRAY_BYTES,
    RESERVED_NAME,
    Composite,
    CompositeKind,
    FlatStateDict,
    KeyPath,
    PlacementSpec,
    Shape,
    find_class,
    is_dense,
    is_large_array,
    to_fqn,
)
from ckpt.training.torch_internals import StorageInfo, rebuild_tensor
from slurm_hooks.core.errors import ResurgeError

NESTED_PATH = RESERVED_NAME, "nested"  # where large tensors go that were found within other values
_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError)

# How a file in `torch.save`'s legacy format begins
_SYSTEM = {
    "protocol_version": PROTOCOL_VERSION,
    "little_endian": sys.byteorder == "little",
    "type_sizes": {"short": 2, "int": 4, "long": 4},
}
_PREAMBLE = b"".join(pickle.dumps(part, 2) for part in (MAGIC_NUMBER, PROTOCOL_VERSION, _SYSTEM))

_ZIP_MEMBERS = (b"t/data.pkl", b"t/version", b"t/data/0")
_ZIP_HEADER = struct.Struct("<4sH12xIIH2x")
_ZIP_DIRECTORY_ENTRY = struct.Struct("<4sHH12xIIH12xI")
_ZIP_END = struct.Struct("<4s4xHHII2x")
_ZIP_VERSION = 20


class TensorEntry(NamedTuple):
    """Describes a plain tensor in a skeleton. Format 1 ended after `shard_dims`."""

    fqn: str
    dtype: torch.dtype
    shape: Shape
    device: str  # a GPU goes by its position among the rank's own
    owner: int  # the lowest rank that has this very tensor
    alias_of: int  # the first entry with the same memory, as with tied weights; else its own index
    shard_dims: tuple[int | None, ...] | None = None  # format 1 had this for `spec`
    spec: PlacementSpec | None = None
    strides: Shape | None = None
    requires_grad: bool = False
    is_parameter: bool = False
    chunks: tuple[tuple[Any, ...], ...] = ()  # each `StoredChunk` of it in this rank's own files
    writers: tuple[int, ...] = ()  # the other ranks whose chunk lists have the rest of its shard
    is_replicated: bool = False  # other ranks may read this rank's chunks


class CompositeEntry(NamedTuple):
    """Says how to rebuild a composite from its inner tensors. See `CompositeParts`."""

    fqn: str
    kind: str
    class_name: str
    inner: dict[str, int]
    main: str | None
    context: bytes
    dtype: torch.dtype | None = None
    shape: Shape = ()
    strides: Shape = ()


class ViewSpec(NamedTuple):
    """Locates a tensor in a group of tensors that overlap in memory."""

    group: int  # the lowest index among them
    offset: int  # in bytes
    strides: Shape


class RestoreHints(NamedTuple):
    """Holds what a restore needs to know beside the values. Format 1 has none of it."""

    composite_entries: list[CompositeEntry]
    views: dict[int, ViewSpec]
    rebound: dict[str, bool] | None  # see `InitialObjects.rebound`
    changes: dict[str, tuple[Any, Any]]  # see `TrainingState.changes`
    # For each parameter whose gradient has been applied, and so is not saved, whether the loop
    # zeroes that gradient instead of dropping it.
    applied: dict[str, bool] | None


class Skeleton(NamedTuple):
    """Holds all of a rank's state dict but the elements of its tensors."""

    entries: list[TensorEntry]
    hints: RestoreHints
    version: int
    pickled: io.BytesIO  # the state dict
    is_trusted: bool = False  # else its pickles are read through the allow-list

    @classmethod
    def read(cls, file: io.BytesIO, version: int, *, is_trusted: bool) -> "Skeleton":
        """Read the entries and the hints, and leave the state dict pickled."""
        load = pickle.load if is_trusted else allow_list.load_with_placeholders
        entries = [TensorEntry(*fields) for fields in load(file)]
        if version == 1:
            return cls.of_entries(entries)._replace(pickled=file, is_trusted=is_trusted)
        composites, views, *rest = load(file)
        composites = [CompositeEntry(*fields) for fields in composites]
        views = {index: ViewSpec(*view) for index, view in views.items()}
        return cls(entries, RestoreHints(composites, views, *rest), version, file, is_trusted)

    @classmethod
    def of_entries(cls, entries: list[TensorEntry]) -> "Skeleton":
        """Return a skeleton for tensors of which nothing else is known."""
        return cls(entries, RestoreHints([], {}, None, {}, None), 1, io.BytesIO())

    def fqn(self, reference: int) -> str:
        """Return the FQN of a tensor or a composite."""
        composites = self.hints.composite_entries
        return (self.entries[reference] if reference >= 0 else composites[~reference]).fqn

    def outer_references(self) -> dict[str, int]:
        """Return the reference of each tensor as the script saw it, without the inner ones."""
        composites = self.hints.composite_entries
        inner = {reference for entry in composites for reference in entry.inner.values()}
        references = [*range(len(self.entries)), *(~index for index in range(len(composites)))]
        return {self.fqn(ref): ref for ref in references if ref not in inner}

    def context(self, entry: CompositeEntry) -> Any:
        """Return what a composite needs beside its inner tensors."""
        return (pickle.load if self.is_trusted else allow_list.load)(io.BytesIO(entry.context))

    def tensor_class(self, entry: CompositeEntry, live: object) -> Any:
        """Return the tensor subclass of a composite."""
        if self.is_trusted:
            return find_class(entry.fqn, entry.class_name, live)
        module, _, name = entry.class_name.partition(":")
        return allow_list.find_allowed(module, name)

    def unpickle(self, resolve: Callable[[int], Any]) -> Any:
        """Return the state dict, with `resolve(reference)` in the place of each tensor."""
        try:
            return _SkeletonUnpickler(self.pickled, resolve).load()
        except (ImportError, AttributeError) as error:
            raise ResurgeError(
                f"the checkpoint holds an object whose class cannot be imported ({error}); "
                "define or install it as before"
            ) from None


def pickle_state_dict(state_dict: object, flat: FlatStateDict) -> bytes:
    """Pickle a state dict without its tensors. Large ones inside other values join `flat`."""
    try:
        _SkeletonPickler(file := io.BytesIO(), flat).dump(state_dict)
    except _UNPICKLABLE as error:
        culprits = (to_fqn(path) for path, value in flat.values if not _can_pickle(value))
        raise _cannot_save(next(culprits, "the state"), error) from None
    return file.getvalue()


def pickle_hints(hints: RestoreHints) -> bytes:
    """Pickle the restore hints as plain tuples."""
    views = {index: tuple(view) for index, view in hints.views.items()}
    return pickle.dumps((list(map(tuple, hints.composite_entries)), views, *hints[2:]), protocol=5)


def composite_entry(fqn: str, composite: Composite) -> CompositeEntry:
    """Describe a composite in the form that is stored."""
    kind, class_name, inner, main, context = composite.parts
    original = composite.original
    try:
        _ValuePickler(file := io.BytesIO(), protocol=5).dump(context)
    except _UNPICKLABLE as error:
        raise _cannot_save(f"{fqn}, a {type(original).__name__}", error) from None
    entry = CompositeEntry(fqn, kind.value, class_name, inner, main, file.getvalue())
    if kind is CompositeKind.ARRAY:
        return entry
    strides = original.stride() if isinstance(original, torch.Tensor) else ()
    return entry._replace(dtype=original.dtype, shape=tuple(original.shape), strides=strides)


def _cannot_save(what: str, error: Exception) -> ResurgeError:
    return ResurgeError(f"cannot save {what}: {error}; leave it out of state")


def _can_pickle(value: object) -> bool:
    try:
        return bool(pickle.dumps(value))
    except _UNPICKLABLE:
        return False


def _is_too_large_to_pickle(item: Any) -> bool:
    if type(item) is torch.Tensor:
        return is_dense(item) and item.nbytes >= LARGE_ARRAY_BYTES
    return is_large_array(item)


class _Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _ValuePickler(pickle.Pickler):
    """Pickles tensors through `torch.save`, as their own way cannot read newer dtypes, as FP8."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is not torch.Tensor:
            return NotImplemented
        torch.save(item, file := io.BytesIO())
        load = functools.partial(torch.load, weights_only=False), (io.BytesIO(file.getvalue()),)
        # A sparse tensor must be able to grow, and what torch.load has read cannot.
        return load if item.layout is torch.strided else (torch.clone, (_Call(*load),))


class _SkeletonPickler(_ValuePickler):
    """Pickles each tensor and composite of a flat state dict as its reference."""

    def __init__(self, file: io.BytesIO, flat: FlatStateDict) -> None:
        super().__init__(file, protocol=5)
        objects = [*flat.tensors, *(composite.original for composite in flat.composites)]
        references = [*range(len(flat.tensors)), *range(-1, ~len(flat.composites), -1)]
        # An object that is there twice gets its first reference, which is a module's if any is.
        self._references = dict(zip(map(id, reversed(objects)), reversed(references), strict=True))
        self._flat = flat

    def persistent_id(self, item: Any) -> int | None:
        return self._references.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        if not _is_too_large_to_pickle(item):
            return super().reducer_override(item)
        path = (*NESTED_PATH, str(len(self._flat.tensors)))
        self._references[id(item)] = self._flat.add(path, item)
        return operator.getitem, ([item], 0)  # so that pickle asks `persistent_id` again


class _SkeletonUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, resolve: Callable[[int], Any]) -> None:
        super().__init__(file)
        self._resolve = resolve

    def persistent_load(self, pid: Any) -> Any:
        return self._resolve(pid)


class StoredChunk(NamedTuple):
    """Locates a chunk in its tensor, and the chunk with its frame in a file."""

    offsets: Shape
    sizes: Shape
    file: str
    start: int
    length: int


class StoredTensor(NamedTuple):
    """Describes a tensor in the index."""

    path: KeyPath
    dtype: torch.dtype
    shape: Shape
    chunks: list[StoredChunk]


class ValueRange(NamedTuple):
    """Locates a value in `VALUES_FILE`."""

    path: KeyPath
    start: int
    length: int


def encode_chunk_list(chunks: Mapping[str, list[StoredChunk]]) -> bytes:
    """Return the file that locates one rank's chunks of replicated tensors, by FQN."""
    return msgspec.msgpack.encode(
        {fqn.encode(errors="surrogatepass"): each for fqn, each in chunks.items()}
    )


def decode_chunk_list(data: memoryview) -> dict[str, list[StoredChunk]]:
    """Return the chunks in that file."""
    chunks = msgspec.msgpack.decode(data, type=dict[bytes, list[StoredChunk]])
    return {fqn.decode(errors="surrogatepass"): each for fqn, each in chunks.items()}


def per_rank_fqn(fqn: str, owner: int) -> str:
    """Return the index's FQN for a tensor that differs from a lower rank's of the same name."""
    return f"{RESERVED_NAME}.rank_{owner}.{fqn}"


@functools.lru_cache(4096)
def tensor_frame(dtype: torch.dtype, sizes: Shape) -> tuple[bytes, bytes]:
    """Return what precedes and follows a chunk's bytes. torch reads no CRC, so those are 0."""
    size, storage = math.prod(sizes) * dtype.itemsize, object()
    strides = tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            return ("storage", torch.ByteStorage, "0", "cpu", size) if item is storage else None

    tensor = _Call(rebuild_tensor, (storage, 0, sizes, strides, False, OrderedDict(), dtype))
    Pickler(file := io.BytesIO(), 2).dump(tensor)
    head = directory = b""
    for name, data in zip(_ZIP_MEMBERS, (file.getvalue(), b"3\n", b""), strict=True):
        fields = _ZIP_VERSION, len(data) or size, len(data) or size, len(name)
        directory += _ZIP_DIRECTORY_ENTRY.pack(b"PK\1\2", _ZIP_VERSION, *fields, len(head)) + name
        head += _ZIP_HEADER.pack(b"PK\3\4", *fields) + name + data
    count = len(_ZIP_MEMBERS)
    end = _ZIP_END.pack(b"PK\5\6", count, count, len(directory), len(head) + size)
    return head, directory + end


def frame_tail_bytes(version: int) -> int:
    """Return how many bytes follow a chunk. Format 1 used torch's legacy files, which have none."""
    return 0 if version == 1 else len(tensor_frame(torch.uint8, ())[1])


def encode_values(values: Iterable[tuple[KeyPath, Any]]) -> tuple[bytes, list[ValueRange]]:
    """Return `VALUES_FILE`. Each value is padded, so that the index seldom changes as it grows."""
    file, ranges = bytearray(), []
    for path, value in values:
        try:
            _SmallValuePickler(pickled := io.BytesIO(), 2).dump(value)
        except _TooLarge:
            continue
        data = _PREAMBLE + pickled.getvalue() + pickle.dumps([], 2)
        ranges.append(ValueRange(path, len(file), 1 << len(data).bit_length()))
        file += data.ljust(ranges[-1].length, b"\0")
    return bytes(file), ranges


class _TooLarge(Exception):
    """A value holds large tensors. The skeleton has the value, and those are chunks already."""


class _SmallValuePickler(_ValuePickler):
    def reducer_override(self, item: Any) -> Any:
        if _is_too_large_to_pickle(item):
            raise _TooLarge
        return super().reducer_override(item)


def encode_index(tensors: Mapping[str, StoredTensor], values: Iterable[ValueRange]) -> bytes:
    """Return the contents of DCP's `.metadata` file."""
    index = dcp.Metadata({}, {}, {}, StorageMeta())
    index.version = "1.0.0"  # torch 2.6 has no such argument
    for fqn, (path, dtype, shape, chunks) in tensors.items():
        regions = [dcp.ChunkStorageMetadata(*map(torch.Size, chunk[:2])) for chunk in chunks]
        index.state_dict_metadata[fqn] = dcp.TensorStorageMetadata(
            TensorProperties(dtype), torch.Size(shape), regions
        )
        index.planner_data[fqn] = path
        for offsets, _, file, start, length in chunks:
            index.storage_data[MetadataIndex(fqn, offsets)] = StorageInfo(file, start, length)
    for path, start, length in values:
        if (fqn := to_fqn(path)) not in index.planner_data:
            index.state_dict_metadata[fqn] = dcp.BytesStorageMetadata()
            index.planner_data[fqn] = path
            index.storage_data[MetadataIndex(fqn)] = StorageInfo(VALUES_FILE, start, length)
    _IndexPickler(pickled := io.BytesIO(), 4).dump(index)
    return pickled.getvalue()


class _IndexPickler(pickle.Pickler):
    """Avoids torch 2.16's way to pickle `TensorProperties`, which earlier releases cannot read."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is not TensorProperties:
            return NotImplemented
        return TensorProperties, (item.dtype,)


def unpickle_index(data: bytes | memoryview) -> Any:
    """Return the `dcp.Metadata` in a `.metadata` file, without what another planner has added."""
    return allow_list.load_with_placeholders(io.BytesIO(data))


def decode_index(index: Any) -> tuple[dict[str, StoredTensor], dict[str, KeyPath]]:
    """Return the tensors in an index, and the key paths of its other values, by FQN."""
    tensors, values = {}, {}
    for fqn, item in index.state_dict_metadata.items():
        path = (index.planner_data or {}).get(fqn, (fqn,))
        if isinstance(item, dcp.BytesStorageMetadata):
            values[fqn] = path
            continue
        chunks = []
        for chunk in item.chunks:
            at = index.storage_data[MetadataIndex(fqn, chunk.offsets)]
            region = tuple(chunk.offsets), tuple(chunk.sizes)
            chunks.append(StoredChunk(*region, at.relative_path, at.offset, at.length))
        tensors[fqn] = StoredTensor(path, item.properties.dtype, tuple(item.size), chunks)
    return tensors, values
