"""Writing out the newest snapshot that all ranks completed, once the workers are dead."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from ckpt.launcher.coordination.membership import Membership
from ckpt.launcher.protocol import CommandReply, FlushSnapshot, ShardInfo, SnapshotId
from ckpt.storage import directory, io, lease
from ckpt.storage.commit import CrashLoopGuard
from ckpt.storage.io import Snapshot, SnapshotBuffer, digests_match
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.log import log


def newest_complete(shares: Iterable[ShardInfo]) -> SnapshotId | None:
    proofs = defaultdict(list)
    for share in shares:
        proofs[share.snapshot_id].append(share.proof)
    complete = (s for s in proofs if len(proofs[s]) == s.world_size and digests_match(proofs[s]))
    return max(complete, default=None)


class NodeSnapshots:
    """What one launcher's workers have left in their buffers."""

    def __init__(self, buffers: Sequence[SnapshotBuffer]) -> None:
        self._buffers = buffers
        self._held: list[tuple[Snapshot, SnapshotBuffer]] = []
        self._dealt_with: set[str] = set()

    def offer(self) -> list[ShardInfo]:
        found = ((buffer.snapshot(), buffer) for buffer in self._buffers)
        self._held = [
            (snapshot, buffer)
            for snapshot, buffer in found
            if snapshot
            and not (snapshot.manifest.name or snapshot.writer.token in self._dealt_with)
        ]
        return [
            ShardInfo(_name(s), s.proof, (s.manifest, s.writer) if _is_rank_0s(s) else None)
            for s, _ in self._held
        ]

    def write(self, order: FlushSnapshot) -> CommandReply:
        folder = Path(os.fsdecode(order.folder))
        written = (
            file
            for snapshot, buffer in self._held
            if _name(snapshot) == order.snapshot_id
            for file in io.write_files(folder, snapshot, io.Source(buffer.view()))
        )
        try:
            return CommandReply(files=io.checksums(written))
        except OSError as error:
            return CommandReply(error=one_line(str(error)))

    def settle(self, *, keep: bool) -> None:
        """What is kept, the next workers restore from, but it is not offered again."""
        self._dealt_with |= {snapshot.writer.token for snapshot, _ in self._held}
        self._held = []
        for buffer in () if keep else self._buffers:
            buffer.free()


def flush_snapshot(
    roster: Membership, offers: dict[int, list[ShardInfo]]
) -> tuple[int, str] | None:
    """The chair's part. Return the step and its directory, if one was written."""
    shares = [share for offer in offers.values() for share in offer]
    try:
        return _commit(roster, offers, sealed) if (sealed := newest_complete(shares)) else None
    except (OSError, ResurgeError) as error:
        log.warning("cannot write out the snapshot in the workers' memory: %s", error)
        return None
    finally:
        for writer in {share.head[1] for share in shares if share.head}:
            lease.release(writer.path, writer.token)


def _commit(
    roster: Membership, offers: dict[int, list[ShardInfo]], sealed: SnapshotId
) -> tuple[int, str] | None:
    holders = [
        (i, share) for i, offer in offers.items() for share in offer if share.snapshot_id == sealed
    ]
    manifest, writer = next(share.head for _, share in holders if share.head)
    if any((checkpoint.step or 0) >= sealed.step for checkpoint in directory.steps(writer.path)):
        return None
    folder = writer.begin(manifest.label)
    replies = roster.command(FlushSnapshot(sealed, os.fsencode(folder)))
    for launcher, _ in holders:
        lost = f"lost contact with {roster.known[launcher].node}"
        if problem := replies[launcher].error if launcher in replies else lost:
            writer.sweep()
            raise ResurgeError(problem)
    sums = {name: blocks for reply in replies.values() for name, blocks in reply.files.items()}
    writer.commit(folder, msgspec.structs.replace(manifest, files=sums))
    CrashLoopGuard(writer.path).forget_before(sealed.step)
    return sealed.step, str(writer.path)


def _is_rank_0s(snapshot: Snapshot) -> bool:
    return directory.outline_name(0) in snapshot.small_files


def _name(snapshot: Snapshot) -> SnapshotId:
    manifest = snapshot.manifest
    return SnapshotId(manifest.step, snapshot.serial, snapshot.writer.token, manifest.world_size)
