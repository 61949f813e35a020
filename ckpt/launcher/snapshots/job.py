"""The leader's view of the snapshots that dead workers have left: which to resume from or flush."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from ckpt.launcher.coordination.membership import Membership
from ckpt.launcher.protocol import FlushSnapshot, ShardInfo, SnapshotSource
from ckpt.runs import retry
from ckpt.runs.recorder import Recorder
from ckpt.storage import directory
from ckpt.storage.commit import (
    CommitTransaction,
    DirectoryWriter,
    Lease,
    LeaseHolder,
    release_lease,
)
from ckpt.storage.snapshot import Destination, SnapshotId, digests_match
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import CheckpointInfo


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


def must_go_through_disk(cause: Cause) -> bool:
    """Return whether the workers that follow this failure are to restore from disk."""
    # After the script's own error, the directory's count of crashes may call for a rollback.
    may_roll_back = retry.class_of(cause) is retry.FailureClass.SCRIPT or cause is Cause.NUMERICS
    return may_roll_back or cause is Cause.HOST_OOM  # the snapshots' memory is about to be freed


class JobSnapshots:
    """What the launchers held when the workers were last killed. The leader's thread owns it.

    `restarts` is that of the generation that follows those workers.
    """

    def __init__(
        self,
        members: Membership,
        recorder: Recorder,
        by_agent: Mapping[int, Sequence[ShardInfo]],
        restarts: int,
    ) -> None:
        self._members, self._recorder = members, recorder
        self._by_agent, self._restarts = by_agent, restarts
        self._newest: dict[frozenset[int], CompleteSnapshot | None] = {}  # by the live holders
        self._has_tried_flush = False
        self._is_on_disk = False  # `flush` has written the newest, or has found it there
        self.has_written = False

    @property
    def newest(self) -> CompleteSnapshot | None:
        """The newest complete snapshot, which workers discard once a later step is on disk."""
        alive = frozenset(self._by_agent.keys() & self._members.alive.keys())
        if alive not in self._newest:
            held = {i: shards for i, shards in self._by_agent.items() if i in alive}
            self._newest[alive] = newest_complete(held)
        return self._newest[alive]

    def choose(self, cause: Cause | None, *, has_lost_nodes: bool) -> SnapshotSource | None:
        """Return the snapshot to resume from, or None if the workers are to read the disk."""
        if not (newest := self.newest):
            if has_lost_nodes and any(self._by_agent.values()):
                warning = "no snapshot is whole without the lost nodes; all ranks resume from disk"
                self._recorder.warn(warning)
            return None
        is_leaving = any(self._members.known[holder].signalled for holder in newest.holders)
        if is_leaving or must_go_through_disk(cause or Cause.UNKNOWN):
            self.flush()
            if self._is_on_disk:
                return None
        return self._source()

    def flush(self) -> None:
        """Commit the newest snapshot, once. Workers must not hold the directory's lease."""
        if self._has_tried_flush:
            return
        self._has_tried_flush = True
        try:
            if snapshot := self.newest:
                self._commit(snapshot)
                self._is_on_disk = True
        except (OSError, ResurgeError) as error:
            log.warning("cannot write the workers' in-memory snapshot to disk: %s", error)
        finally:
            shards = (shard for held in self._by_agent.values() for shard in held)
            for writer in {shard.destination.writer for shard in shards if shard.destination}:
                release_lease(writer.path, writer.token)

    def _source(self) -> SnapshotSource | None:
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

    def _commit(self, snapshot: CompleteSnapshot) -> None:
        manifest, old = snapshot.destination.manifest, snapshot.destination.writer
        if any((found.step or 0) >= manifest.step for found in directory.steps(old.path)):
            return
        # A lease of its own, as later workers may have taken that of the snapshot's.
        run, restarts = snapshot.destination.job_run, self._restarts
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
        self.has_written = True
        log.info("%s", reason := f"saved step {manifest.step} from the workers' memory")
        payloads = [CheckpointInfo(manifest.step, one_line(str(old.path)))]
        self._recorder.emit(Kind.SAVED, reason, payloads=payloads)
