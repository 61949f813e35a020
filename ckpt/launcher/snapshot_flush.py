"""Flushes the newest complete in-memory snapshot to disk, once the workers are dead."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ckpt.launcher.coordination.membership import Membership
from ckpt.launcher.protocol import CommandReply, FlushSnapshot, ShardInfo, SnapshotId
from ckpt.storage import directory, io
from ckpt.storage.commit import CommitTransaction, release_lease
from ckpt.storage.io import Snapshot, SnapshotBuffer, digests_match
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.log import log


def newest_complete(shards: Iterable[ShardInfo]) -> SnapshotId | None:
    """Return the newest snapshot of which every rank has a shard, with matching replicas."""
    digests = defaultdict(list)
    for shard in shards:
        digests[shard.snapshot_id].append(shard.digests)
    complete = (s for s, of in digests.items() if len(of) == s.world_size and digests_match(of))
    return max(complete, default=None)


class NodeSnapshots:
    """The shards that one agent's dead workers left in their buffers. The main thread owns it."""

    def __init__(self, buffers: Sequence[SnapshotBuffer]) -> None:
        self._buffers = buffers
        self._held: list[tuple[Snapshot, SnapshotBuffer]] = []
        self._released: set[str] = set()  # by their writer's token

    def list_shards(self) -> list[ShardInfo]:
        """Describe the shards that could be flushed, and hold them until `release`."""
        found = ((buffer.snapshot(), buffer) for buffer in self._buffers)
        self._held = [
            (snapshot, buffer)
            for snapshot, buffer in found
            if snapshot and not (snapshot.manifest.name or snapshot.writer.token in self._released)
        ]
        return [
            ShardInfo(_id_of(s), s.digests, (s.manifest, s.writer) if _is_from_rank_0(s) else None)
            for s, _ in self._held
        ]

    def write(self, command: FlushSnapshot) -> CommandReply:
        """Write this agent's shards of a snapshot, and reply with their checksums."""
        target = Path(os.fsdecode(command.directory))
        written = (
            file
            for snapshot, buffer in self._held
            if _id_of(snapshot) == command.snapshot_id
            for file in io.write_files(target, snapshot, io.BufferSource(buffer.view()))
        )
        try:
            return CommandReply(files=io.checksums(written))
        except OSError as error:
            return CommandReply(error=one_line(str(error)))

    def release(self, *, keep: bool) -> None:
        """Never list these shards again. Free them, or `keep` them for the next workers."""
        self._released |= {snapshot.writer.token for snapshot, _ in self._held}
        self._held = []
        for buffer in () if keep else self._buffers:
            buffer.free()


def flush_snapshot(
    members: Membership, by_agent: dict[int, list[ShardInfo]]
) -> tuple[int, str] | None:
    """In the leader: commit the newest complete snapshot, and return its step and directory."""
    shards = [shard for held in by_agent.values() for shard in held]
    try:
        return _commit(members, by_agent, sealed) if (sealed := newest_complete(shards)) else None
    except (OSError, ResurgeError) as error:
        log.warning("cannot write the workers' in-memory snapshot to disk: %s", error)
        return None
    finally:
        for writer in {shard.head[1] for shard in shards if shard.head}:
            release_lease(writer.path, writer.token)


def _commit(
    members: Membership, by_agent: dict[int, list[ShardInfo]], sealed: SnapshotId
) -> tuple[int, str] | None:
    holders = [(i, s) for i, held in by_agent.items() for s in held if s.snapshot_id == sealed]
    manifest, writer = next(shard.head for _, shard in holders if shard.head)
    if any((checkpoint.step or 0) >= sealed.step for checkpoint in directory.steps(writer.path)):
        return None
    transaction = CommitTransaction(writer, manifest)
    replies = members.publish_and_wait(FlushSnapshot(sealed, os.fsencode(transaction.path)))
    for agent_id, _ in holders:
        lost = f"lost contact with {members.known[agent_id].node}"
        if problem := replies[agent_id].error if agent_id in replies else lost:
            writer.sweep()
            raise ResurgeError(problem)
    transaction.commit(reply.files for reply in replies.values())
    return sealed.step, str(writer.path)


def _is_from_rank_0(snapshot: Snapshot) -> bool:
    return directory.skeleton_name(0) in snapshot.small_files


def _id_of(snapshot: Snapshot) -> SnapshotId:
    manifest = snapshot.manifest
    return SnapshotId(manifest.step, snapshot.serial, snapshot.writer.token, manifest.world_size)
