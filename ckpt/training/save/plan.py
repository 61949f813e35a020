"""The save plan: which chunks this rank writes, and where each lies in its buffer and its files.

`collect_metadata` describes the tensors, and `SavePlan` splits those that several ranks hold
between these ranks. The results are kept from save to save.
"""

import math
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, cycle
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ckpt.storage.directory import Checksums, is_tensor_file, tensor_file_name
from ckpt.storage.io import LARGE_BYTES
from ckpt.storage.snapshot import PAGE, FileExtent
from ckpt.training import dcp_format
from ckpt.training.dcp_format import StoredChunk, StoredTensor, TensorEntry
from ckpt.training.state import tensors
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import RESERVED_NAME, FlatStateDict, RankGroup, Shape
from slurm_hooks.core.errors import ResurgeError

MAX_CHUNK_BYTES = 16 << 20
_MIN_BLOCK_BYTES = 2 << 20  # a block is the unit that has a checksum
_MIN_FILE_BYTES = 16 << 20
# A file is the unit that a later save can link to. Lustre's metadata servers want few of them.
_FILES_IN_ALL, _MIN_FILES_PER_RANK = 32, 2
_CHUNK_ALIGNMENT = 64
# Small tensors outside the model often agree across ranks by chance, and are cheap to keep apart.
_MIN_DEDUP_BYTES = 64 << 10
_TRAITS = attrgetter("shape", "dtype", "requires_grad")


class TensorMeta(NamedTuple):
    """Describes one tensor of a flat state dict."""

    fqn: str
    path: tensors.KeyPath
    dtype: torch.dtype
    shape: Shape
    device: torch.device
    stored_device: str  # with a GPU's position among the rank's own in the place of its index
    # These three are of this rank's shard.
    offsets: Shape
    sizes: Shape
    strides: Shape
    is_flat: bool  # the shard is a range of the flattened tensor
    alias_of: int  # the first tensor with the same memory, as with tied weights; else its own index
    requires_grad: bool
    is_parameter: bool
    is_frozen: bool
    changes_in_forward: bool
    waits_for_optimizer: bool  # nothing but an optimizer's step should change it
    must_be_finite: bool
    may_be_replicated: bool  # it is not sharded, and is worth comparing with other ranks'
    sharding: tensors.Sharding | None
    spec: tensors.PlacementSpec | None

    @property
    def has_replicated_shard(self) -> bool:
        """Whether it is sharded, and other ranks should have the same shard."""
        return bool(self.sharding and len(self.sharding.replicas) > 1 and 0 not in self.sizes)


def metadata_signature(flat: FlatStateDict, shards: list[torch.Tensor]) -> list[Any]:
    """Return a cheap value that changes whenever the result of `collect_metadata` would."""
    addresses = list(map(torch.Tensor.data_ptr, shards))
    aliases = []
    if len(last_at := dict(zip(addresses, count()))) < len(shards):
        pairs = ((index, last_at[address]) for index, address in enumerate(addresses))
        aliases = [(a, b, shards[a].stride(), shards[b].stride()) for a, b in pairs if a != b]
    devices = list(map(attrgetter("device"), shards))
    classes = list(map(type, flat.tensors))
    return [flat.paths, list(map(_TRAITS, flat.tensors)), classes, devices, aliases]


def collect_metadata(
    flat: FlatStateDict, shards: list[torch.Tensor], state: TrainingState
) -> list[TensorMeta]:
    """Describe each tensor in `flat`, whose local tensors are `shards`. Main thread only."""
    roles = state.roles()
    positions = {gpu: f"cuda:{position}" for position, gpu in enumerate(state.gpus)}
    first_with: dict[Any, int] = {}
    metas = []
    for index, (fqn, tensor) in enumerate(flat.by_fqn().items()):
        local, path, sharding = shards[index], flat.paths[index], tensors.sharding_of(tensor)
        address = local.device, local.data_ptr()
        # Ranks must see the same aliases in a sharded tensor, also one whose local shard is empty.
        view = address, local.dtype, local.shape, local.stride(), local.is_conj(), local.is_neg()
        memory = id(tensor) if sharding or not local.numel() else view
        is_parameter = address in roles.parameters
        is_optimizer_state = path[0] in state.optimizers and path[1] == "state"
        is_model = is_parameter or is_optimizer_state
        changes_in_forward = address in roles.changed_by_forward
        meta = TensorMeta(
            fqn=fqn,
            path=path,
            dtype=tensor.dtype,
            shape=tuple(tensor.shape),
            device=local.device,
            stored_device=positions.get(local.device, local.device.type),
            offsets=tensors.local_offsets(tensor),
            sizes=tuple(local.shape),
            strides=local.stride(),
            is_flat=isinstance(tensor, tensors.FlatShard),
            alias_of=first_with.setdefault(memory, index),
            requires_grad=local.requires_grad and local.is_leaf,
            is_parameter=is_parameter,
            is_frozen=is_parameter and not roles.parameters[address],
            changes_in_forward=changes_in_forward,
            waits_for_optimizer=(is_optimizer_state or address in roles.optimized)
            and not changes_in_forward,
            must_be_finite=(is_model or path[0] in state.modules)
            and fqn not in state.non_finite_at_init,
            may_be_replicated=(is_model or local.nbytes >= _MIN_DEDUP_BYTES)
            and not (sharding or changes_in_forward or path[0] in state.per_rank),
            sharding=sharding,
            spec=tensors.spec_of(fqn, tensor) if isinstance(tensor, DTensor) else None,
        )
        metas.append(meta)
    return metas


class IncompleteTensorError(ResurgeError):
    """The ranks' chunks of a tensor do not add up to it."""


class ChunkSpec(NamedTuple):
    """Locates a chunk in this rank's shard of a tensor, and in the global tensor."""

    tensor: int  # its index in the flat state dict
    offsets: Shape
    sizes: Shape
    nbytes: int
    global_offsets: Shape
    global_sizes: Shape


class WriteItem(NamedTuple):
    """Places a chunk in the staging buffer, and in a file."""

    chunk: ChunkSpec
    file: str
    slices: tuple[slice, ...] | None  # of the shard; None for all of it
    start: int  # of its elements in the buffer
    frame: tuple[bytes, bytes]  # goes right before and after them


class LocalIndex(NamedTuple):
    """Holds what rank 0 needs from one rank to write DCP's index."""

    tensors: dict[tuple[str, int], StoredTensor]  # by FQN and owner
    aliases: dict[str, tuple[StoredTensor, tuple[str, int]]]  # with the key of the original


class SavePlan:
    """Lays out this rank's chunks in its staging buffer, exactly as its files will be."""

    def __init__(
        self, metas: list[TensorMeta], groups: Mapping[str, RankGroup], rank: int, world_size: int
    ) -> None:
        self.metas, self.groups = metas, groups
        self.gpu = next((meta.device for meta in metas if meta.device.type == "cuda"), None)
        self.write_items: list[WriteItem] = []
        self.extents: dict[str, FileExtent] = {}
        self.padding: list[tuple[int, int]] = []  # starts and sizes
        self.size = PAGE  # the buffer's header comes first
        holders = [m.sharding.replicas if m.sharding else groups.get(m.fqn, (rank,)) for m in metas]
        # The tensors that other ranks write a part of, with all the ranks whose copies must agree
        self.replicated = {
            index: holders[index]
            for index, meta in enumerate(metas)
            if meta.alias_of == index
            and (meta.has_replicated_shard if meta.sharding else meta.fqn in groups)
        }
        self._owners = [
            m.sharding.first_rank if m.sharding else holders[m.alias_of][0] for m in metas
        ]
        self.local_index = LocalIndex({}, {})
        self._own_chunks = defaultdict[int, list[StoredChunk]](list)  # by tensor
        for index, (meta, owner) in enumerate(zip(metas, self._owners, strict=True)):
            stored = StoredTensor(meta.path, meta.dtype, meta.shape, [])
            if meta.alias_of != index:
                self.local_index.aliases[meta.fqn] = stored, (metas[meta.alias_of].fqn, owner)
            elif owner == rank or meta.sharding:
                self.local_index.tensors[meta.fqn, owner] = stored

        writers = defaultdict[int, set[int]](set)  # by tensor, without this rank
        self._unlisted: set[ChunkSpec] = set()  # these are not in DCP's index
        chunks: list[ChunkSpec] = []
        shared = set[int]()  # the tensors whose chunks other ranks may read
        for assigned in _assign_chunks(metas, holders):
            others = {chunk: writer for chunk, writer in assigned.items() if writer != rank}
            chunks += assigned.keys() - others.keys()
            # With copies of a few small replicas, such as Adam's steps, a restore needs no others.
            if sum(chunk.nbytes for chunk in others) < LARGE_BYTES:
                self._unlisted.update(others)
            else:
                for chunk, writer in others.items():
                    writers[chunk.tensor].add(writer)
            if sum(chunk.nbytes for chunk in assigned) >= LARGE_BYTES:
                shared.update(c.tensor for c in assigned if c.tensor in self.replicated)
        chunks = sorted([*chunks, *self._unlisted])
        files = max(_MIN_FILES_PER_RANK, _FILES_IN_ALL // world_size)
        file_bytes = max(_MIN_FILE_BYTES, sum(chunk.nbytes for chunk in chunks) // files)
        for group in _file_groups(chunks, metas):
            for in_file in _batches(group, file_bytes):
                self._add_file(tensor_file_name(rank, len(self.extents)), in_file)
        entries = [
            _tensor_entry(meta, self._owners[index], self._own_chunks[index])._replace(
                writers=tuple(sorted(writers[index])), is_replicated=index in shared
            )
            for index, meta in enumerate(metas)
        ]
        self.entries = pickle.dumps(list(map(tuple, entries)), protocol=5)  # begins the skeleton
        keys = ((metas[index].fqn, self._owners[index]) for index in sorted(shared))
        listed = self.local_index.tensors
        own = {key[0]: listed[key].chunks for key in keys if key in listed and listed[key].chunks}
        self.chunk_list = dcp_format.encode_chunk_list(own) if own else None

    def _add_file(self, name: str, chunks: list[ChunkSpec]) -> None:
        extent = self.extents[name] = FileExtent(self.size, [])
        for block in _batches(chunks, _MIN_BLOCK_BYTES):
            block_start = self.size
            for chunk in block:
                self._add_chunk(chunk, name, extent.start)
            self._pad(-self.size % PAGE)
            extent.block_sizes.append(self.size - block_start)

    def _add_chunk(self, chunk: ChunkSpec, file: str, file_start: int) -> None:
        meta = self.metas[chunk.tensor]
        head, tail = frame = dcp_format.tensor_frame(meta.dtype, chunk.global_sizes)
        self._pad(-(self.size + len(head)) % _CHUNK_ALIGNMENT)
        ranges = zip(chunk.offsets, chunk.sizes, strict=True)
        slices = None if chunk.sizes == meta.sizes else tuple(slice(at, at + n) for at, n in ranges)
        self.write_items.append(WriteItem(chunk, file, slices, self.size + len(head), frame))
        start, length = self.size - file_start, len(head) + chunk.nbytes + len(tail)
        stored = StoredChunk(chunk.global_offsets, chunk.global_sizes, file, start, length)
        self._own_chunks[chunk.tensor].append(stored)
        if chunk not in self._unlisted:
            self.local_index.tensors.setdefault(
                (meta.fqn, self._owners[chunk.tensor]),
                StoredTensor(meta.path, meta.dtype, meta.shape, []),
            ).chunks.append(stored)
        self.size += length

    def _pad(self, size: int) -> None:
        self.padding.append((self.size, size))
        self.size += size


def saved_buffer_size(files: Checksums) -> int:
    """Return the size of the staging buffer from which a rank wrote these files."""
    own = (blocks for name, blocks in files.items() if is_tensor_file(name))
    return PAGE + sum(block.size for blocks in own for block in blocks)


def merge_indexes(indexes: Sequence[LocalIndex]) -> dict[str, StoredTensor]:
    """Return all ranks' tensors by their FQNs in DCP's index. Rank 0's writer thread calls it."""
    by_owner: dict[tuple[str, int], StoredTensor] = {}
    for index in indexes:
        for key, stored in index.tensors.items():
            by_owner.setdefault(key, stored._replace(chunks=[])).chunks.extend(stored.chunks)
    merged: dict[str, StoredTensor] = {}
    for (fqn, owner), stored in sorted(by_owner.items(), key=lambda pair: pair[0][1]):
        volumes = {chunk.offsets: math.prod(chunk.sizes) for chunk in stored.chunks}
        if sum(volumes.values()) != math.prod(stored.shape):
            raise IncompleteTensorError(
                f"only some shards of {fqn} are in state; add it on every rank of its device mesh"
            )
        if fqn in merged:
            stored = stored._replace(path=(RESERVED_NAME, f"rank_{owner}", fqn))
        merged[dcp_format.per_rank_fqn(fqn, owner) if fqn in merged else fqn] = stored
    for index in indexes:
        for fqn, (stored, original) in index.aliases.items():
            merged.setdefault(fqn, stored._replace(chunks=by_owner[original].chunks))
    return merged


def _tensor_entry(meta: TensorMeta, owner: int, chunks: Iterable[StoredChunk]) -> TensorEntry:
    return TensorEntry(
        meta.fqn,
        meta.dtype,
        meta.shape,
        meta.stored_device,
        owner,
        meta.alias_of,
        spec=meta.spec,
        strides=None if meta.sharding else meta.strides,
        requires_grad=meta.requires_grad,
        is_parameter=meta.is_parameter and not meta.changes_in_forward,
        chunks=tuple(map(tuple, chunks)),
    )


def _assign_chunks(
    metas: list[TensorMeta], holders: list[RankGroup]
) -> Iterator[dict[ChunkSpec, int]]:
    """For each group of holders, yield the rank that saves each chunk, by a round robin."""
    by_group = defaultdict[RankGroup, list[ChunkSpec]](list)
    for index, meta in enumerate(metas):
        if meta.alias_of == index and not (meta.sharding and 0 in meta.sizes):
            by_group[holders[index]] += _chunks(index, meta)
    for group, chunks in by_group.items():
        chunks.sort(key=lambda chunk: (-chunk.nbytes, metas[chunk.tensor].fqn, chunk.offsets))
        yield dict(zip(chunks, cycle(group)))


def _chunks(index: int, meta: TensorMeta) -> Iterator[ChunkSpec]:
    regions: Iterable[tuple[Shape, Shape]] = [(meta.offsets, meta.sizes)]
    if meta.is_flat:
        start = meta.offsets[0]
        regions = tensors.flat_range_chunks(meta.shape, start, start + meta.sizes[0])
    done = 0
    for region_offsets, region_sizes in regions:
        for offsets, sizes in _split(region_sizes, meta.dtype.itemsize):
            numel = math.prod(sizes)
            local = ((done,), (numel,)) if meta.is_flat else (offsets, sizes)
            global_offsets = tuple(map(sum, zip(region_offsets, offsets, strict=True)))
            yield ChunkSpec(index, *local, numel * meta.dtype.itemsize, global_offsets, sizes)
            done += numel


def _split(sizes: Shape, itemsize: int) -> list[tuple[Shape, Shape]]:
    """Return the offsets and sizes of parts of at most `MAX_CHUNK_BYTES`, split by rows."""
    if math.prod(sizes) * itemsize <= MAX_CHUNK_BYTES:
        return [((0,) * len(sizes), sizes)]
    rows = max(1, MAX_CHUNK_BYTES // (math.prod(sizes[1:]) * itemsize))
    return [
        ((row, *offsets), (min(rows, sizes[0] - row), *rest))
        for row in range(0, sizes[0], rows)
        for offsets, rest in _split(sizes[1:], itemsize)
    ]


def _file_groups(chunks: list[ChunkSpec], metas: list[TensorMeta]) -> list[list[ChunkSpec]]:
    """Group the chunks that are likely to change together, so that other files can be linked."""
    groups = defaultdict(list)
    for chunk in chunks:
        meta = metas[chunk.tensor]
        groups[meta.path[0], meta.is_parameter, meta.is_frozen].append(chunk)
    large, rest = [], []
    for group in groups.values():
        if sum(chunk.nbytes for chunk in group) >= LARGE_BYTES:
            large.append(group)
        else:
            rest += group
    return [*large, rest]


def _batches(chunks: list[ChunkSpec], min_bytes: int) -> Iterator[list[ChunkSpec]]:
    """Yield consecutive chunks in batches of at least `min_bytes`, but for the last."""
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        if (size := size + chunk.nbytes) >= min_bytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
