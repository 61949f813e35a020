"""Reading tensors out of one checkpoint, however they were sharded when it was saved.

Each rank reads for itself: nothing here is a collective.
"""

import io
import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ckpt.storage.directory import (
    INDEX,
    Block,
    CorruptCheckpoint,
    is_native_dcp,
    read_manifest,
    skeleton_name,
)
from ckpt.storage.io import BlockReader, SnapshotBuffer, in_threads
from ckpt.storage.memory_limit import local_rank, ranks_on_node
from ckpt.training import dcp_format
from ckpt.training.dcp_format import Skeleton, StoredChunk
from ckpt.training.state.tensors import RESERVED_NAME, AnyTensor, FlatShard, Shape, local_chunks
from slurm_hooks.core.errors import ResurgeError

# If more of a node's ranks than this want a block, one read through the page cache beats O_DIRECT.
_MAX_DIRECT_READERS = 2


class CheckpointReader:
    """Reads one of Resurge's checkpoints. No byte reaches a tensor before it passes a checksum."""

    def __init__(self, path: Path, buffers: Iterable[SnapshotBuffer], *, is_trusted: bool) -> None:
        self.path, self.manifest, self._is_trusted = path, read_manifest(path), is_trusted
        if framework := self.manifest.framework:
            raise ResurgeError(f"{path} is in the format of {framework}; load it with that")
        self._blocks = BlockReader(path, self.manifest, buffers)
        index = dcp_format.unpickle_index(self._blocks.read(INDEX, 0))
        self.tensors, _ = dcp_format.decode_index(index)
        self._per_rank_fqns = defaultdict(list)  # by the FQN that the lowest rank's tensor has
        for fqn, (key_path, *_) in self.tensors.items():
            if key_path[0] == RESERVED_NAME and str(key_path[1]).startswith("rank_"):
                self._per_rank_fqns[key_path[2]].append(fqn)

    def skeleton(self, rank: int) -> Skeleton:
        """Return the skeleton of that rank, modulo the world size at the save."""
        name = skeleton_name(rank % self.manifest.world_size)
        file = io.BytesIO(self._blocks.read(name, 0))
        return Skeleton.read(file, self.manifest.version, is_trusted=self._is_trusted)

    def differs_between_ranks(self, fqn: str) -> bool:
        """Compare the ranks' copies of a tensor. One that differed once stays stored per rank."""
        others = self._per_rank_fqns.get(fqn, [])
        first = self._checksum(fqn) if others else None
        return any(self._checksum(other) != first for other in others)

    def _checksum(self, fqn: str) -> object:
        _, dtype, shape, _ = self.tensors[fqn]
        self.read_into([(fqn, tensor := torch.empty(shape, dtype=dtype))])
        return dtype, shape, Block.of(tensor.view(-1).view(torch.uint8).numpy().data)

    def check_files(self, rank: int, world_size: int) -> None:
        """Check this rank's part of the files, so that corruption shows also where none reads."""
        self._blocks.check_sizes(sorted(self.manifest.files)[rank::world_size])
        if rank == 0:
            self._blocks.read(dcp_format.VALUES_FILE, 0)

    @torch.no_grad()
    def read_into(self, targets: Iterable[tuple[str, AnyTensor]]) -> None:
        """Fill this rank's shard of each target from the tensor with that FQN, in a few threads."""
        copies = defaultdict(list)  # by file and block
        use_cache = set()
        tail = dcp_format.frame_tail_bytes(self.manifest.version)
        has_many_readers = ranks_on_node() > _MAX_DIRECT_READERS
        wanted = ((fqn, t, *chunk) for fqn, t in targets for chunk in local_chunks(t))
        for fqn, target, offsets, local in wanted:
            if 0 in (strides := local.stride()):  # an expanded tensor takes each value once
                local = local[tuple(slice(None if stride else 1) for stride in strides)]
            for chunk in self.tensors[fqn].chunks:
                if slices := _overlap(chunk, offsets, tuple(local.shape)):
                    starts = self._blocks.starts[chunk.file]
                    block = bisect_right(starts, chunk.start) - 1
                    end = chunk.start + chunk.length - tail - starts[block]
                    copies[chunk.file, block].append((local, end, chunk.sizes, *slices))
                    if has_many_readers and local.shape == target.shape:  # not sharded
                        use_cache.add((chunk.file, block))

        @torch.inference_mode()
        def read_block(block: tuple[str, int]) -> None:
            data = self._blocks.read(*block, through_cache=block in use_cache)
            for local, end, sizes, source_slices, target_slices in copies[block]:
                count = math.prod(sizes)
                start = end - count * local.dtype.itemsize
                source = torch.frombuffer(data, dtype=local.dtype, count=count, offset=start)
                local[target_slices].copy_(source.view(sizes)[source_slices])

        # A node's ranks begin at different blocks, and so fill the page cache for each other.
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

    def read_into(self, targets: Iterable[tuple[str, AnyTensor]]) -> None:
        """Fill this rank's shard of each target from the tensor with that FQN."""
        tensors = dict(targets)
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


def open_checkpoint(
    path: Path, buffers: Iterable[SnapshotBuffer] = (), *, is_trusted: bool = True
) -> AnyReader:
    """Return the reader for a checkpoint. It reads from a snapshot in `buffers` where it can."""
    if is_native_dcp(path):
        return NativeDcpReader(path)
    return CheckpointReader(path, buffers, is_trusted=is_trusted)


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
