"""The leader's view of the snapshots that dead workers have left: which to resume from or flush."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ckpt.launcher.coordination.membership import Membership
from ckpt.launcher.protocol import FlushSnapshot, ShardInfo, SnapshotSource
from ckpt.storage import directory
from ckpt.storage.commit import (
    CommitTransaction,
    DirectoryWriter,
    Lease,
    LeaseHolder,
    release_lease,
)
from ckpt.storage.snapshot import Destination, SnapshotId, digests_match
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log


class CompleteSnapshot(NamedTuple):
    """A snapshot of which a live launcher holds every shard."""

    id: SnapshotId
    destination: Destination
    holders: list[int]  # the agent that holds each rank's shard


def newest_complete(by_agent: Mapping[int, Sequence[ShardInfo]]) -> CompleteSnapshot | None:
    """Return the newest snapshot that has a shard for every rank, with matching replicas.

    A copy counts only once its agent is gone, since a worker may have discarded the original.
    """
    found = defaultdict[SnapshotId, dict[int, tuple[int, ShardInfo]]](dict)
    for agent_id, shards in by_agent.items():
        for shard in shards:
            if shard.copied_from not in by_agent:
                found[shard.snapshot_id][shard.rank] = agent_id, shard
    for snapshot_id, by_rank in sorted(found.items(), key=lambda pair: pair[0], reverse=True):
        is_whole = len(by_rank) == snapshot_id.world_size
        if is_whole and digests_match(shard.digests for _, shard in by_rank.values()):
            destination = by_rank[0][1].destination
            assert destination
            holders = [by_rank[rank][0] for rank in range(len(by_rank))]
            return CompleteSnapshot(snapshot_id, destination, holders)
    return None


class JobSnapshots:
    """What the launchers held when the workers were last killed. The leader's thread owns it."""

    def __init__(self, members: Membership, by_agent: Mapping[int, Sequence[ShardInfo]]) -> None:
        self._members, self._by_agent = members, by_agent
        self._has_tried_flush = False
        self.is_on_disk = False  # `flush` has written the newest, or has found it there

    @property
    def newest(self) -> CompleteSnapshot | None:
        """The newest complete snapshot, which workers discard once a later step is on disk."""
        alive = self._members.alive
        return newest_complete({i: held for i, held in self._by_agent.items() if i in alive})

    @property
    def was_lost(self) -> bool:
        """Whether there are shards, but no complete snapshot."""
        return any(self._by_agent.values()) and not self.newest

    def source(self) -> SnapshotSource | None:
        """Return where new workers find the newest snapshot."""
        if not (snapshot := self.newest):
            return None
        runs, rank = [], 0
        for agent_id, ranks in groupby(snapshot.holders):
            endpoint = self._members.known[agent_id].snapshot_endpoint
            assert endpoint
            runs.append((rank, endpoint))
            rank += len(list(ranks))
        return SnapshotSource(snapshot.id, runs)

    def flush(self, restarts: int) -> tuple[int, Path] | None:
        """Commit the newest snapshot, once, and return its step and directory if that was new.

        `restarts` is that of the next generation. Workers must not hold the directory's lease.
        """
        if self._has_tried_flush:
            return None
        self._has_tried_flush = True
        try:
            return self._commit(snapshot, restarts) if (snapshot := self.newest) else None
        except (OSError, ResurgeError) as error:
            log.warning("cannot write the workers' in-memory snapshot to disk: %s", error)
            return None
        finally:
            shards = (shard for held in self._by_agent.values() for shard in held)
            for writer in {shard.destination.writer for shard in shards if shard.destination}:
                release_lease(writer.path, writer.token)

    def _commit(self, snapshot: CompleteSnapshot, restarts: int) -> tuple[int, Path] | None:
        manifest, old = snapshot.destination.manifest, snapshot.destination.writer
        if any((found.step or 0) >= manifest.step for found in directory.steps(old.path)):
            self.is_on_disk = True
            return None
        # A lease of its own, as later workers may have taken that of the snapshot's.
        run = snapshot.destination.job_run
        lease = Lease(old.path, LeaseHolder(run=run, attempt=manifest.attempt, restarts=restarts))
        try:
            writer, members = DirectoryWriter(old.raw_path, lease.token, old.keep), self._members
            transaction = CommitTransaction(writer, manifest)
            command = FlushSnapshot(snapshot.id, os.fsencode(transaction.path), snapshot.holders)
            replies = members.publish_and_wait(command)
            for agent_id in set(snapshot.holders):
                lost = f"lost contact with {members.known[agent_id].node}"
                if problem := replies[agent_id].error if agent_id in replies else lost:
                    writer.sweep()
                    raise ResurgeError(problem)
            transaction.commit(reply.files for reply in replies.values())
        finally:
            lease.close()
        self.is_on_disk = True
        return manifest.step, old.path
