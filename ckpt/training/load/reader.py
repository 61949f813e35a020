"""Reading tensors out of one checkpoint, however they were split when it was saved."""

import io
import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ckpt.storage.directory import (
    INDEX,
    Block,
    CorruptCheckpoint,
    is_native_dcp,
    outline_name,
    read_manifest,
)
from ckpt.storage.io import BlockReader, SnapshotBuffer, in_threads
from ckpt.storage.memory_limit import local_rank, ranks_on_node
from ckpt.training import dcp_format
from ckpt.training.dcp_format import Chunk, Outline
from ckpt.training.state.tensors import RESERVED_NAME, FlatShard, Leaf, Shape, regions_of
from slurm_hooks.core.errors import ResurgeError

Wanted = Iterable[tuple[str, Leaf]]

_DIRECT_READS_WORTH_ONE_CACHED = 2


def open_checkpoint(
    folder: Path, buffers: Iterable[SnapshotBuffer] = ()
) -> "Reader | NativeDcpReader":
    return NativeDcpReader(folder) if is_native_dcp(folder) else Reader(folder, buffers)


class Reader:
    """No byte reaches a tensor before its block has passed its checksum."""

    def __init__(self, folder: Path, buffers: Iterable[SnapshotBuffer] = ()) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        if framework := self.manifest.framework:
            raise ResurgeError(f"{folder} is in the format of {framework}; load it with that")
        self._blocks = BlockReader(folder, self.manifest, buffers)
        self.tensors, _ = dcp_format.decode_index(self._blocks.read(INDEX, 0))
        self._other_ranks_keys = defaultdict(list)
        for key, (route, *_) in self.tensors.items():
            if route[0] == RESERVED_NAME and str(route[1]).startswith("rank_"):
                self._other_ranks_keys[route[2]].append(key)

    def outline(self, rank: int) -> Outline:
        name = outline_name(rank % self.manifest.world_size)
        return Outline.read(io.BytesIO(self._blocks.read(name, 0)), self.manifest.version)

    def differs_between_ranks(self, key: str) -> bool:
        """By its bytes, since ranks also keep their own copy of what has differed before."""
        others = self._other_ranks_keys.get(key, [])
        first = self._contents(key) if others else None
        return any(self._contents(other) != first for other in others)

    def _contents(self, key: str) -> object:
        _, dtype, shape, _ = self.tensors[key]
        self.fill([(key, tensor := torch.empty(shape, dtype=dtype))])
        return dtype, shape, Block.of(tensor.view(-1).view(torch.uint8).numpy().data)

    def check_files(self, rank: int, world_size: int) -> None:
        """Between them the ranks notice damage also where none of them would read."""
        self._blocks.check_sizes(sorted(self.manifest.files)[rank::world_size])
        if rank == 0:
            self._blocks.read(dcp_format.VALUES_FILE, 0)

    @torch.no_grad()
    def fill(self, wanted: Wanted) -> None:
        copies, in_demand = defaultdict(list), set()
        tail = dcp_format.tail_bytes(self.manifest.version)
        is_crowded = ranks_on_node() > _DIRECT_READS_WORTH_ONE_CACHED
        regions = ((key, target, *found) for key, target in wanted for found in regions_of(target))
        for key, target, offsets, part in regions:
            if 0 in (strides := part.stride()):  # an expanded tensor takes each value once
                part = part[tuple(slice(None if stride else 1) for stride in strides)]
            for chunk in self.tensors[key].chunks:
                if cuts := _overlap(chunk, offsets, tuple(part.shape)):
                    starts = self._blocks.starts[chunk.file]
                    block = bisect_right(starts, chunk.start) - 1
                    end = chunk.start + chunk.length - tail - starts[block]
                    copies[chunk.file, block].append((part, end, chunk.sizes, *cuts))
                    if is_crowded and part.shape == target.shape:
                        in_demand.add((chunk.file, block))

        @torch.inference_mode()
        def fill_from(block: tuple[str, int]) -> None:
            data = self._blocks.read(*block, through_cache=block in in_demand)
            for part, end, sizes, source_cut, target_cut in copies[block]:
                count = math.prod(sizes)
                start = end - count * part.dtype.itemsize
                source = torch.frombuffer(data, dtype=part.dtype, count=count, offset=start)
                part[target_cut].copy_(source.view(sizes)[source_cut])

        # Neighbours begin at different places, and so fill the cache for each other.
        blocks = deque(sorted(copies))
        blocks.rotate(len(blocks) * local_rank() // ranks_on_node())
        in_threads(fill_from, blocks)


class NativeDcpReader:
    """For what `dcp.save` wrote, which has no checksums."""

    def __init__(self, folder: Path) -> None:
        self._folder, text = folder, (folder / INDEX).read_bytes()
        try:
            self.tensors, self.value_routes = dcp_format.decode_index(text)
        except Exception as error:  # a broken pickle can raise anything
            raise CorruptCheckpoint(f"{INDEX} is garbled: {error}") from None

    def values(self) -> dict[str, Any]:
        flat = dict.fromkeys(self.value_routes)
        dcp_format.load_with_dcp(self._folder, flat)
        return flat

    def fill(self, wanted: Wanted) -> None:
        tensors = dict(wanted)
        flat = {key: shard for key, shard in tensors.items() if isinstance(shard, FlatShard)}
        dcp_format.load_with_dcp(self._folder, {k: t for k, t in tensors.items() if k not in flat})
        for key, shard in flat.items():  # one by one, as each is read whole
            whole = torch.empty(shard.shape, dtype=shard.dtype)
            dcp_format.load_with_dcp(self._folder, {key: whole})
            shard.part.copy_(whole.view(-1)[shard.start :][: len(shard.part)])


def _overlap(chunk: Chunk, offsets: Shape, sizes: Shape) -> tuple[Any, Any] | None:
    """Where a chunk meets a local tensor: as a cut of the first, and of the second."""
    source_cut, target_cut = [], []
    for theirs, their_size, ours, our_size in zip(*chunk[:2], offsets, sizes, strict=True):
        low, high = max(theirs, ours), min(theirs + their_size, ours + our_size)
        if low >= high:
            return None
        source_cut.append(slice(low - theirs, high - theirs))
        target_cut.append(slice(low - ours, high - ours))
    return tuple(source_cut), tuple(target_cut)
