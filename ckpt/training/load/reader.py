"""Reading tensors out of one checkpoint, however they were sharded when it was saved.

Nothing here is a collective. A block that several ranks of a node want comes through a cache.
"""

import io
import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from ckpt.storage.directory import (
    INDEX,
    Block,
    CorruptCheckpoint,
    chunk_list_name,
    is_native_dcp,
    skeleton_name,
)
from ckpt.storage.io import BlockSource, RankBlockReader, in_threads
from ckpt.storage.memory_limit import local_rank, ranks_on_node
from ckpt.training import dcp_format
from ckpt.training.dcp_format import Skeleton, StoredChunk, StoredTensor, TensorEntry
from ckpt.training.state.tensors import (
    RESERVED_NAME,
    AnyTensor,
    FlatShard,
    Shape,
    advise_huge_pages,
    local_chunks,
    sharding_of,
    to_local,
)
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.processes import MADV_POPULATE_WRITE, madvise


class CheckpointReader:
    """Reads one of Resurge's checkpoints. No byte reaches a tensor before it passes a checksum."""

    def __init__(self, blocks: BlockSource, *, is_trusted: bool = True) -> None:
        self.blocks, self.path, self.manifest = blocks, blocks.path, blocks.manifest
        self._is_trusted = is_trusted
        if framework := self.manifest.framework:
            raise ResurgeError(f"{self.path} is in the format of {framework}; load it with that")

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """DCP's index, which grows with the ranks. A restore at the same layout skips it."""
        return dcp_format.decode_index(dcp_format.unpickle_index(self.blocks.read(INDEX, 0)))[0]

    @cached_property
    def _per_rank_fqns(self) -> dict[str | int, list[str]]:
        """The FQNs of other ranks' tensors, by the one that the lowest rank's has."""
        found = defaultdict(list)
        for fqn, (key_path, *_) in self.tensors.items():
            if key_path[0] == RESERVED_NAME and str(key_path[1]).startswith("rank_"):
                found[key_path[2]].append(fqn)
        return found

    def skeleton(self, rank: int) -> Skeleton:
        """Return the skeleton of that rank, modulo the world size at the save."""
        name = skeleton_name(rank % self.manifest.world_size)
        file = io.BytesIO(self.blocks.read(name, 0))
        return Skeleton.read(file, self.manifest.version, is_trusted=self._is_trusted)

    def differs_between_ranks(self, fqn: str) -> bool:
        """Compare the ranks' copies of a tensor. One that differed once stays stored per rank."""
        others = self._per_rank_fqns.get(fqn, [])
        first = self._checksum(fqn) if others else None
        return any(self._checksum(other) != first for other in others)

    def _checksum(self, fqn: str) -> object:
        _, dtype, shape, _ = self.tensors[fqn]
        entry = TensorEntry(fqn, dtype, shape, "cpu", owner=0, alias_of=0)
        self.read_into([(entry, tensor := torch.empty(shape, dtype=dtype))])
        return dtype, shape, Block.of(tensor.view(-1).view(torch.uint8).numpy().data)

    def _chunks_of_writers(self, entries: Iterable[TensorEntry]) -> dict[str, list[StoredChunk]]:
        """Return the chunks that other holders of those tensors have written, by FQN."""
        fqns_by_writer = defaultdict(set)
        for entry in entries:
            for writer in entry.writers:
                fqns_by_writer[writer].add(entry.fqn)

        def read_list(writer: int) -> list[tuple[str, list[StoredChunk]]]:
            if (name := chunk_list_name(writer)) not in self.blocks.files_of(writer):
                return []  # its state was not like this rank's, and the index will tell
            listed = dcp_format.decode_chunk_list(self.blocks.read(name, 0))
            return [pair for pair in listed.items() if pair[0] in fqns_by_writer[writer]]

        found = defaultdict[str, list[StoredChunk]](list)
        for fqn, chunks in chain.from_iterable(in_threads(read_list, fqns_by_writer)):
            found[fqn] += chunks
        return found

    def _chunks_in_index(self, entry: TensorEntry) -> list[StoredChunk]:
        per_rank = dcp_format.per_rank_fqn(entry.fqn, entry.owner)
        return self.tensors[per_rank if per_rank in self.tensors else entry.fqn].chunks

    @torch.no_grad()
    def read_into(self, targets: Iterable[tuple[TensorEntry, AnyTensor]]) -> None:
        """Fill this rank's shard of each target from the saved tensor, in a few threads."""
        targets = list(targets)
        of_writers = self._chunks_of_writers(entry for entry, _ in targets)
        copies = defaultdict(list)  # by file and block
        shared, known = set(), dict[object, bool]()
        tail = dcp_format.frame_tail_bytes(self.manifest.version)
        wanted = ((entry, t, *chunk) for entry, t in targets for chunk in local_chunks(t))
        for entry, target, offsets, local in wanted:
            if 0 in (strides := local.stride()):  # an expanded tensor takes each value once
                local = local[tuple(slice(None if stride else 1) for stride in strides)]
            chunks = [*starmap(StoredChunk, entry.chunks), *of_writers.get(entry.fqn, ())]
            if needs_index := not _covers(chunks, offsets, tuple(local.shape)):
                chunks = self._chunks_in_index(entry)
            is_shared = (needs_index or entry.is_replicated) and _is_also_on_node(target, known)
            for chunk in chunks:
                if slices := _overlap(chunk, offsets, tuple(local.shape)):
                    starts = self.blocks.starts(chunk.file)
                    block = bisect_right(starts, chunk.start) - 1
                    end = chunk.start + chunk.length - tail - starts[block]
                    copies[chunk.file, block].append((local, end, chunk.sizes, *slices))
                    if is_shared:
                        shared.add((chunk.file, block))

        @torch.inference_mode()
        def read_block(block: tuple[str, int]) -> None:
            data = self.blocks.read(*block, is_shared=block in shared)
            for local, end, sizes, source_slices, target_slices in copies[block]:
                count = math.prod(sizes)
                start = end - count * local.dtype.itemsize
                source = torch.frombuffer(data, dtype=local.dtype, count=count, offset=start)
                local[target_slices].copy_(source.view(sizes)[source_slices])

        _prefault(to_local(target) for _, target in targets)
        # A node's ranks begin at different blocks, and so fill the cache for each other.
        blocks = deque(sorted(copies))
        blocks.rotate(len(blocks) * local_rank() // ranks_on_node())
        in_threads(read_block, blocks)


class NativeDcpReader:
    """Reads a checkpoint that `dcp.save` wrote, which has no checksums, with DCP's own reader."""

    def __init__(self, path: Path) -> None:
        self.path = path
        data = (path / INDEX).read_bytes()
        try:
            self._index = dcp_format.unpickle_index(data)
            self.tensors, self.value_paths = dcp_format.decode_index(self._index)
        except Exception as error:  # a broken pickle can raise anything
            raise CorruptCheckpoint(f"{INDEX} cannot be unpickled: {error}") from None

    def values(self) -> dict[str, Any]:
        """Return the values that are not tensors, by FQN."""
        return self._load(dict.fromkeys(self.value_paths))

    def read_into(self, targets: Iterable[tuple[TensorEntry, AnyTensor]]) -> None:
        """Fill this rank's shard of each target from the saved tensor."""
        tensors = {entry.fqn: target for entry, target in targets}
        shards = {fqn: shard for fqn, shard in tensors.items() if isinstance(shard, FlatShard)}
        self._load({fqn: tensor for fqn, tensor in tensors.items() if fqn not in shards})
        for fqn, shard in shards.items():  # one by one, as each is read in full
            self._load({fqn: (full := torch.empty(shard.shape, dtype=shard.dtype))})
            shard.local.copy_(full.view(-1)[shard.start :][: len(shard.local)])

    def _load(self, flat: dict[str, Any]) -> dict[str, Any]:
        """Take the steps of `dcp.load` one by one, since in torch 2.6 it is always a collective."""
        reader, planner = dcp.FileSystemReader(self.path), dcp.DefaultLoadPlanner()
        try:
            with torch.no_grad():
                planner.set_up_planner(flat, self._index, True)
                reader.set_up_storage_reader(self._index, True)
                reader.read_data(planner.create_local_plan(), planner).wait()
        except Exception as error:  # a broken pickle can raise anything
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise ResurgeError(f"cannot read {self.path}: {error}") from None
            raise CorruptCheckpoint(f"DCP cannot load it: {error}") from None
        return flat


AnyReader = CheckpointReader | NativeDcpReader


def open_checkpoint(path: Path, rank: int = 0, *, is_trusted: bool = True) -> AnyReader:
    """Return the reader for a checkpoint on disk."""
    if is_native_dcp(path):
        return NativeDcpReader(path)
    return CheckpointReader(RankBlockReader(path, rank), is_trusted=is_trusted)


def _is_also_on_node(target: AnyTensor, known: dict[object, bool]) -> bool:
    """Return whether another rank of this node has the same shard. `known` keeps the answers."""
    if ranks_on_node() == 1:
        return False
    key = (id(target.device_mesh), target.placements) if isinstance(target, DTensor) else id(target)
    if key not in known:
        known[key] = True
        if sharding := sharding_of(target):
            first = dist.get_rank() - local_rank()
            known[key] = sum(0 <= r - first < ranks_on_node() for r in sharding.replicas) > 1
    return known[key]


def _covers(chunks: list[StoredChunk], offsets: Shape, sizes: Shape) -> bool:
    overlaps = filter(None, (_overlap(chunk, offsets, sizes) for chunk in chunks))
    volumes = (math.prod(part.stop - part.start for part in parts) for parts, _ in overlaps)
    return sum(volumes) == math.prod(sizes)


def _prefault(tensors: Iterable[torch.Tensor]) -> None:
    """Map the CPU tensors' pages in bulk, which is several times quicker than a fault for each."""
    in_threads(lambda region: madvise(*region, MADV_POPULATE_WRITE), advise_huge_pages(tensors))


def _overlap(chunk: StoredChunk, offsets: Shape, sizes: Shape) -> tuple[Any, Any] | None:
    """Return where a stored chunk meets a local one, as slices of the first and of the second."""
    source, target = [], []
    for theirs, their_size, ours, our_size in zip(*chunk[:2], offsets, sizes, strict=True):
        low, high = max(theirs, ours), min(theirs + their_size, ours + our_size)
        if low >= high:
            return None
        source.append(slice(low - theirs, high - theirs))
        target.append(slice(low - ours, high - ours))
    return tuple(source), tuple(target)
