"""Connects a launcher to its peers: it serves its shards, and has a partner copy each new one."""

import os
import socket
import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ckpt import transfer
from ckpt.ipc import WorkerStatusBlock
from ckpt.launcher.protocol import AgentStatus, Partner, SnapshotSource
from ckpt.launcher.snapshots.node import NodeSnapshots
from ckpt.storage.snapshot import SnapshotBuffer, sealed
from ckpt.transfer import Connection, Reply
from slurm_hooks.core.log import log

_POLL_SECONDS = 0.01
_FAILURES_TO_WARN = 3  # for each worker; a partner that has just been lost causes fewer
_SLOWEST_RATE = 1e6  # bytes a second, for the timeout of a copy


def choose_partners(
    training: Sequence[AgentStatus], spares: Iterable[AgentStatus]
) -> dict[int, Partner]:
    """Return who copies each agent's shards: another node, under another switch if there is one.

    The nodes form a ring, so each gets one node's copies. A node that trains alone uses a spare.
    """
    by_node = defaultdict(list)
    for agent in training:
        by_node[agent.node_id].append(agent)
    ring = sorted(by_node.values(), key=lambda tasks: tasks[0].switch)
    if len(ring) > 1:
        largest = max(Counter(tasks[0].switch for tasks in ring).values())
        shift = min(largest, len(ring) // 2)
        pairs = zip(ring, ring[shift:] + ring[:shift], strict=True)
    else:
        others = [[spare] for spare in spares if spare.node_id not in by_node]
        pairs = zip(ring, others, strict=False)
    return {
        agent.id: Partner(partner.node, partner.snapshot_endpoint)
        for tasks, theirs in pairs
        for index, agent in enumerate(tasks)
        if (partner := theirs[index % len(theirs)]).snapshot_endpoint
    }


class SnapshotServer:
    """Answers the requests of `ckpt.transfer`, with a thread for each connection."""

    def __init__(self, listener: socket.socket, secret: str, snapshots: NodeSnapshots) -> None:
        self.source: SnapshotSource | None = None  # what this generation resumes from
        self._secret, self._snapshots = secret, snapshots
        transfer.accept_in_background(listener, self._serve, "resurge-snapshots")

    def _serve(self, stream: socket.socket) -> None:
        with stream, suppress(OSError):
            connection = Connection(stream, self._secret, is_client=False)
            opened: SnapshotBuffer | None = None
            while True:
                request = connection.next_request()
                stream.settimeout(None)  # it has shown the key
                try:
                    reply, opened = self._answer(request, opened)
                except OSError as error:
                    reply = Reply(error=str(error) or type(error).__name__)
                connection.send(reply)
                if isinstance(request, transfer.Read) and opened:
                    _send_range(stream, opened, request.start, request.size)

    def _answer(
        self, request: transfer.AnyRequest, opened: SnapshotBuffer | None
    ) -> tuple[Reply, SnapshotBuffer | None]:
        match request:
            case transfer.Locate():
                if not (source := self.source):
                    raise OSError("the snapshot has been dropped")
                index = bisect_right(source.holders, request.rank, key=lambda run: run[0]) - 1
                return Reply(holder=source.holders[index][1]), opened
            case transfer.Open():
                shard, opened = self._snapshots.find(request.id, request.rank)
                return Reply(shard=shard), opened
            case transfer.CopyFrom():
                self._snapshots.copy(request, self._secret)
        return Reply(), opened


def _send_range(stream: socket.socket, buffer: SnapshotBuffer, start: int, size: int) -> None:
    end = start + size
    while start < end:
        if not (count := os.sendfile(stream.fileno(), buffer.descriptor, start, end - start)):
            raise OSError("the buffer has been freed")
        start += count


class PeerCopier:
    """Has the partner copy each shard that one generation of workers seals. It has a thread."""

    def __init__(
        self,
        blocks: Sequence[WorkerStatusBlock],
        buffers: Sequence[SnapshotBuffer],
        own: AgentStatus,
        partner: Partner,
        secret: str,
    ) -> None:
        self._blocks, self._buffers = blocks, buffers
        self._own, self._partner, self._secret = own, partner, secret
        self._earlier = {shard.id for shard, _ in sealed(buffers)}
        self._failures = 0
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="resurge-peer-copy", daemon=True).start()

    def stop(self) -> None:
        """Copy no more."""
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            for block in self._blocks:
                if (serial := block.sealed_serial) != block.copied_serial:
                    self._copy(block.sealed_rank, serial)
                    if self._stopped.is_set():
                        return
                    block.copied_serial = serial  # also after a failure, or the worker would wait

    def _copy(self, rank: int, serial: int) -> None:
        own = self._own
        assert own.snapshot_endpoint
        for shard, _ in sealed(self._buffers):
            if (shard.rank, shard.id.serial) != (rank, serial) or shard.id in self._earlier:
                continue
            try:
                with Connection.to(self._partner.endpoint, self._secret) as partner:
                    partner.stream.settimeout(transfer.TIMEOUT_SECONDS + shard.end / _SLOWEST_RATE)
                    partner.call(transfer.CopyFrom(shard.id, rank, own.snapshot_endpoint, own.id))
            except OSError as error:
                # One that a save has overwritten says nothing about the partner.
                self._failures += any(s.id == shard.id for s, _ in sealed(self._buffers))
                if self._failures == _FAILURES_TO_WARN * len(self._blocks):
                    self._failures += 1
                    log.warning(
                        "%s cannot copy the snapshots of %s (%s); if %s is lost, the job resumes "
                        "from disk",
                        self._partner.node,
                        own.node,
                        error,
                        own.node,
                    )
