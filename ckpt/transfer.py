"""The protocol by which workers and launchers read shards out of a launcher's memory.

Rank 0 also sends its events to the leader by it.

Each side of a connection begins with a nonce. Every request and reply is then signed with the job's
key, both nonces and its number. A shard's bytes follow a reply as they are, and the reader checks
them against the checksums in the signed description.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ckpt.runs.job_key import JobKey
from ckpt.storage.directory import Block, Checksums, CorruptCheckpoint, rank_of_file
from ckpt.storage.io import BlockSource
from ckpt.storage.node_cache import NodeCache
from ckpt.storage.snapshot import Shard, SnapshotBuffer, SnapshotId, sealed
from slurm_hooks.core.events import Event

HostAndPort = tuple[str, int]

RESUME_VARIABLE = "RESURGE_SNAPSHOT"  # holds a `SnapshotOffer`
TIMEOUT_SECONDS = 30
_NONCE_BYTES, _LENGTH_BYTES = 16, 4
_MAX_REQUEST_BYTES, _MAX_REPLY_BYTES = 1 << 13, 1 << 26


class Request(msgspec.Struct, frozen=True, tag=True):
    """The base of all that a launcher can be asked."""


class Locate(Request, frozen=True):
    """Asks which launcher holds a rank's shard of the snapshot that the workers resume from."""

    rank: int


class Open(Request, frozen=True):
    """Asks for the description of a shard, which this connection then reads from."""

    id: SnapshotId
    rank: int


class Read(Request, frozen=True):
    """Asks for a range of the open shard's buffer."""

    start: int
    size: int


class CopyFrom(Request, frozen=True):
    """Asks a partner to copy a shard, and to reply when it has."""

    id: SnapshotId
    rank: int
    source: HostAndPort
    agent_id: int


class Hold(Request, frozen=True):
    """Asks that the connection stay open, so that its end shows the launcher's."""


class Record(Request, frozen=True):
    """Asks the leader to add an event to the run record."""

    event: Event


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    """Answers any request."""

    error: str = ""
    shard: Shard | None = None
    holder: HostAndPort | None = None


AnyRequest = Locate | Open | Read | CopyFrom | Hold | Record


class SnapshotOffer(msgspec.Struct, frozen=True):
    """Tells a new worker of the snapshot that it may resume from."""

    id: SnapshotId
    launcher: HostAndPort  # its own
    secret: str


class Connection:
    """One end of a connection, for one thread. Whatever goes wrong is an OSError."""

    def __init__(self, stream: socket.socket, secret: str, *, is_client: bool) -> None:
        self.stream, self._count = stream, 0
        stream.settimeout(TIMEOUT_SECONDS)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream.sendall(ours := os.urandom(_NONCE_BYTES))
        theirs = self._receive_bytes(_NONCE_BYTES)
        self._key = JobKey(secret, (ours + theirs if is_client else theirs + ours).hex())

    @classmethod
    def to(cls, launcher: HostAndPort, secret: str) -> "Connection":
        """Connect to a launcher."""
        return cls(socket.create_connection(launcher, TIMEOUT_SECONDS), secret, is_client=True)

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.stream.close()

    def call(self, request: AnyRequest) -> Reply:
        """Send a request, and return its reply."""
        self.send(request)
        reply: Reply = self._receive(Reply, _MAX_REPLY_BYTES)
        if reply.error:
            raise OSError(reply.error)
        return reply

    def open_shard(self, snapshot_id: SnapshotId, rank: int) -> Shard:
        """Return a shard's description, and make it the one that `read_into` reads."""
        shard = self.call(Open(snapshot_id, rank)).shard
        assert shard
        return shard

    def read_into(self, data: memoryview, start: int) -> None:
        """Fill `data` from the open shard."""
        self.call(Read(start, len(data)))
        self._fill(data)

    def next_request(self) -> AnyRequest:
        """Wait for the client's next request."""
        request: AnyRequest = self._receive(AnyRequest, _MAX_REQUEST_BYTES)
        return request

    def send(self, message: AnyRequest | Reply) -> None:
        """Send one message."""
        signed = self._key.sign(self._next_name(), msgspec.msgpack.encode(message))
        self.stream.sendall(len(signed).to_bytes(_LENGTH_BYTES, "big") + signed)

    def _receive(self, kind: Any, limit: int) -> Any:
        size = int.from_bytes(self._receive_bytes(_LENGTH_BYTES), "big")
        signed = self._receive_bytes(size) if size <= limit else b""
        if not (text := self._key.verify(self._next_name(), signed)):
            raise ConnectionError("the other side lacks the job's key")
        return msgspec.msgpack.decode(text, type=kind)

    def _next_name(self) -> str:
        self._count += 1
        return f"transfer/{self._count}"

    def _receive_bytes(self, size: int) -> bytes:
        self._fill(memoryview(data := bytearray(size)))
        return bytes(data)

    def _fill(self, data: memoryview) -> None:
        while data:
            if not (count := self.stream.recv_into(data)):
                raise ConnectionError("the other launcher has closed the connection")
            data = data[count:]


def accept_in_background(
    listener: socket.socket, serve: Callable[[socket.socket], None], name: str
) -> None:
    """Call `serve` for each connection, in a thread of its own, until the process ends."""

    def accept() -> None:
        while True:
            try:
                stream, _ = listener.accept()
                threading.Thread(target=serve, args=[stream], daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(1)

    threading.Thread(target=accept, name=name, daemon=True).start()


def take_offer() -> SnapshotOffer | None:
    """Return the launcher's offer. Only the first caller in a worker gets it."""
    text = os.environ.pop(RESUME_VARIABLE, "")
    return msgspec.json.decode(text, type=SnapshotOffer) if text else None


class SnapshotReader(BlockSource):
    """Reads a snapshot from this node's buffers, and what they lack from other launchers.

    A shard that cannot be read, for whatever reason, raises CorruptCheckpoint.
    """

    def __init__(
        self,
        offer: SnapshotOffer,
        buffers: Iterable[SnapshotBuffer],
        rank: int,
        cache: NodeCache | None = None,
    ) -> None:
        self._offer, self._cache = offer, cache
        local = [(shard, buffer) for shard, buffer in sealed(buffers) if shard.id == offer.id]
        self._shards = {shard.rank: shard for shard, _ in local}
        self._buffers = {shard.rank: buffer for shard, buffer in local}
        self._connections: dict[int, tuple[int, Connection]] = {}  # by thread, with its rank
        self.destination = self._shard(rank % offer.id.world_size).destination
        manifest = self.destination.manifest
        super().__init__(self.destination.writer.path / manifest.label, manifest)

    def blocks(self, name: str) -> tuple[Block, ...]:
        return self._shard(rank_of_file(name)).checksums[name]

    def files_of(self, rank: int) -> Checksums:
        return self._shard(rank).checksums

    def close(self) -> None:
        """Close the connections to other launchers."""
        for _, connection in self._connections.values():
            connection.stream.close()

    def _read_into(self, data: memoryview, name: str, start: int, *, is_shared: bool) -> int:
        rank = rank_of_file(name)
        start += self._shard(rank).extents[name].start
        if buffer := self._buffers.get(rank):
            return os.preadv(buffer.descriptor, [data], start)  # quicker than mapping its pages

        def fetch() -> None:
            self._connect(rank).read_into(data, start)

        try:
            if is_shared and self._cache:
                self._cache.read_into(data, rank, start, fetch)
            else:
                fetch()
        except OSError as error:
            raise _unreachable(rank, error) from None
        return len(data)

    def _shard(self, rank: int) -> Shard:
        if rank not in self._shards:
            try:
                self._connect(rank)
            except OSError as error:
                raise _unreachable(rank, error) from None
        return self._shards[rank]

    def _connect(self, rank: int) -> Connection:
        """Return this thread's one connection, with that rank's shard open."""
        offer, thread = self._offer, threading.get_ident()
        if known := self._connections.get(thread):
            if known[0] == rank:
                return known[1]
            self._connections.pop(thread)[1].stream.close()
        with Connection.to(offer.launcher, offer.secret) as own:
            holder = own.call(Locate(rank)).holder
        assert holder
        connection = Connection.to(holder, offer.secret)
        self._connections[thread] = rank, connection
        self._shards[rank] = connection.open_shard(offer.id, rank)
        return connection


def _unreachable(rank: int, error: OSError) -> CorruptCheckpoint:
    return CorruptCheckpoint(f"rank {rank}'s shard cannot be read: {error}")
