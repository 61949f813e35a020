"""The shards that one launcher holds: those of its own workers, and copies of a partner's."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ckpt.launcher.protocol import CommandReply, FlushSnapshot, ShardInfo
from ckpt.storage import io, memory_limit
from ckpt.storage.directory import Block
from ckpt.storage.snapshot import Shard, SnapshotBuffer, SnapshotId, sealed
from ckpt.transfer import Connection, CopyFrom
from slurm_hooks.core.events import one_line
from slurm_hooks.core.log import log

_COPIES_PER_RANK = 2  # so that one is complete while the other is written
_SIZE_STEP = 1 << 20  # so that a shard that grows a little does not cost a new mapping


@dataclass
class _Copy:
    """A buffer for one of a partner's shards."""

    buffer: SnapshotBuffer = field(default_factory=SnapshotBuffer)
    memory: memoryview = field(default_factory=lambda: memoryview(b""))
    blocks: dict[int, Block] = field(default_factory=dict)  # what it holds, by offset
    agent_id: int = 0  # whose shard it is

    def free(self) -> None:
        self.memory, self.blocks = memoryview(b""), {}
        self.buffer.free()


class NodeSnapshots:
    """Lists, keeps, copies and writes out this launcher's shards.

    The server's threads call `find` and `copy`, and the main thread calls the rest.
    """

    def __init__(self, buffers: Sequence[SnapshotBuffer], bytes_per_second: float) -> None:
        self._own, self._rate = buffers, bytes_per_second
        self._copies = defaultdict[int, list[_Copy]](list)  # by rank
        self._copying = threading.Lock()  # one at a time, so that the rate holds for the node
        self._resumed: SnapshotId | None = None  # the one that the workers have started from
        self._epoch = 0  # a copy that began in an earlier one is given up
        self._cgroup = memory_limit.Cgroup()
        self._has_warned = False

    def list_shards(self) -> list[ShardInfo]:
        """Stop any copy in progress, and describe every shard. The workers must be dead."""
        self._epoch += 1
        origins = {copy.buffer: copy.agent_id for copy in self._all_copies()}
        return [
            ShardInfo(
                shard.id,
                shard.rank,
                shard.digests,
                None if shard.rank else shard.destination,
                origins.get(buffer, 0),
            )
            for shard, buffer in sealed([*self._own, *origins])
            if not shard.destination.manifest.name
        ]

    def find(self, snapshot_id: SnapshotId, rank: int) -> tuple[Shard, SnapshotBuffer]:
        """Return a shard and its buffer, or raise OSError."""
        for shard, buffer in sealed([*self._own, *(c.buffer for c in self._copies.get(rank, []))]):
            if (shard.id, shard.rank) == (snapshot_id, rank):
                return shard, buffer
        raise OSError(f"its launcher no longer holds step {snapshot_id.step}")

    def keep_only(
        self, snapshot_id: SnapshotId | None, *, frees_own: bool, frees_copies: bool
    ) -> None:
        """Discard all other snapshots. Buffers that are not freed are quicker to fill again."""
        self._resumed = snapshot_id
        # A copy from a partner that hangs keeps its buffer, and so holds nothing up.
        frees_copies &= not self._copying.locked()
        holders = [(buffer, buffer.free if frees_own else None) for buffer in self._own]
        holders += [(c.buffer, c.free if frees_copies else None) for c in self._all_copies()]
        for buffer, free in holders:
            if not ((shard := buffer.shard()) and shard.id == snapshot_id):
                (free or buffer.unseal)()

    def write(self, command: FlushSnapshot, agent_id: int) -> CommandReply:
        """Write this agent's shards of a snapshot, and reply with their checksums."""
        target, written = Path(os.fsdecode(command.directory)), []
        try:
            for rank in (r for r, holder in enumerate(command.holders) if holder == agent_id):
                shard, buffer = self.find(command.snapshot_id, rank)
                source = io.BufferSource(buffer.view(), shard.extents, dict(shard.checksums))
                files, manifest = io.write_files(target, source), shard.destination.manifest
                written += files
                if not manifest.framework:
                    written.append(io.write_rank_manifest(target, manifest, rank, files))
        except OSError as error:
            return CommandReply(error=one_line(str(error)))
        return CommandReply(files=io.checksums(written))

    def copy(self, request: CopyFrom, secret: str) -> None:
        """Fetch the blocks of a partner's shard that have changed, verify them, and seal it."""
        epoch = self._epoch
        with self._copying, Connection.to(request.source, secret) as source:
            shard = source.open_shard(request.id, request.rank)
            target = self._make_room(shard)
            target.buffer.unseal()
            if len(target.memory) < shard.end:
                size = shard.end + -shard.end % _SIZE_STEP
                target.memory = memoryview(target.buffer.allocate(size))
            wanted = dict(shard.blocks())
            target.blocks = {at: b for at, b in target.blocks.items() if wanted.get(at) == b}
            due = time.monotonic()
            for start in sorted(wanted.keys() - target.blocks.keys()):
                time.sleep(max(due - time.monotonic(), 0))
                data = target.memory[start : start + wanted[start].size]
                source.read_into(data, start)
                if epoch != self._epoch or Block.of(data) != wanted[start]:
                    raise OSError("the snapshot was replaced during its copy")
                target.blocks[start] = wanted[start]
                due += len(data) / self._rate
            target.agent_id = request.agent_id
            target.buffer.seal(shard)

    def relieve_memory(self) -> None:
        """Free the copies, if the job is near its memory limit."""
        held = sum(copy.buffer.size_in_memory() for copy in self._all_copies())
        is_short = held and memory_limit.is_under_pressure(held, self._free_memory() + held)
        if is_short and self._copying.acquire(blocking=False):
            for copy in self._all_copies():
                copy.free()
            self._copying.release()

    def _make_room(self, shard: Shard) -> _Copy:
        """Return the buffer to copy into: a new one if that fits, or else the least needed."""
        copies = self._copies[shard.rank]
        ids = {c.buffer: held.id for c in self._all_copies() if (held := c.buffer.shard())}
        is_same_start = {b: held.token == shard.id.token for b, held in ids.items()}
        if any(is_same_start.get(copy.buffer) for copy in copies):
            # Every rank has a copy from these workers by now, so earlier partners' can go.
            for others in list(self._copies.values()):
                if not any(is_same_start.get(copy.buffer) for copy in others):
                    for copy in others:
                        copy.free()
        if len(copies) < _COPIES_PER_RANK:
            copies.append(_Copy())

        def need(copy: _Copy) -> tuple[bool, bool, int]:
            held = ids.get(copy.buffer)
            is_current = is_same_start.get(copy.buffer, False)
            return is_current, bool(held and held == self._resumed), held.serial if held else 0

        for copy in sorted(copies, key=need):
            missing = shard.end - len(copy.memory)
            if missing <= 0 or memory_limit.buffers_that_fit(missing, self._free_memory()):
                return copy
            if not self._has_warned and any(each.memory for each in copies):
                self._has_warned = True
                log.warning("memory is short; keeping one copy of each partner's shard, not two")
        raise OSError(f"it has no memory to spare for {shard.end >> 20} MiB")

    def _all_copies(self) -> list[_Copy]:
        return [copy for copies in list(self._copies.values()) for copy in copies]

    def _free_memory(self) -> int:
        return min([psutil.virtual_memory().available, *self._cgroup.available()])
