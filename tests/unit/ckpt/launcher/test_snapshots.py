"""Which snapshot the leader chooses, who copies whose, and what a copy sends."""

import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt.launcher.coordination.store import Address
from ckpt.launcher.options import Endpoint
from ckpt.launcher.protocol import AgentStatus, ShardInfo
from ckpt.launcher.snapshots.job import newest_complete
from ckpt.launcher.snapshots.node import NodeSnapshots
from ckpt.launcher.snapshots.peers import SnapshotServer, choose_partners
from ckpt.storage.commit import DirectoryWriter
from ckpt.storage.directory import Block, Manifest
from ckpt.storage.snapshot import PAGE, Destination, Shard, SnapshotBuffer, SnapshotId
from ckpt.transfer import Connection, CopyFrom

OLDER, NEWER = SnapshotId(5, 1, "token", 2), SnapshotId(9, 2, "token", 2)
DESTINATION = Destination(Manifest(step=1, world_size=2), DirectoryWriter(b"", "", 1), b"", "run")


def info(snapshot_id, rank, digest="a", copied_from=0):
    return ShardInfo(snapshot_id, rank, {"all": digest}, DESTINATION, copied_from)


def chosen(by_agent):
    found = newest_complete(by_agent)
    return found and (found.id, found.holders)


def test_only_a_snapshot_that_every_rank_has_sealed_alike_is_complete():
    first = [info(OLDER, 0), info(NEWER, 0)]
    assert chosen({1: first, 2: [info(OLDER, 1)]}) == (OLDER, [1, 2])
    assert chosen({1: first, 2: [info(OLDER, 1), info(NEWER, 1, "b")]}) == (OLDER, [1, 2])
    assert chosen({1: first, 2: [info(OLDER, 1), info(NEWER, 1)]}) == (NEWER, [1, 2])
    assert chosen({1: [info(OLDER, 0)], 2: [info(NEWER, 1)]}) is None


def test_a_copy_stands_in_for_a_lost_agent_but_not_for_a_discarded_shard():
    held = [info(NEWER, 0), info(NEWER, 1, copied_from=2)]
    assert chosen({1: held}) == (NEWER, [1, 1])
    assert chosen({1: held, 2: []}) is None


def agent(number, switch=""):
    name, endpoint = str(number), Endpoint(str(number), 1)
    return AgentStatus(
        id=number,
        node=name,
        node_id=name,
        master_endpoint=endpoint,
        snapshot_endpoint=endpoint,
        switch=switch,
    )


@given(st.lists(st.sampled_from("abc"), min_size=2, max_size=9))
def test_each_node_copies_one_other_and_across_switches_where_that_is_possible(switches):
    partners = choose_partners([agent(*pair) for pair in enumerate(switches)], [])
    pairs = [(number, int(partner.node)) for number, partner in partners.items()]
    assert sorted(theirs for _, theirs in pairs) == list(range(len(switches)))
    assert all(ours != theirs for ours, theirs in pairs)
    if max(map(switches.count, switches)) <= len(switches) / 2:
        assert all(switches[ours] != switches[theirs] for ours, theirs in pairs)


def test_a_node_that_trains_alone_is_copied_by_a_spare():
    assert choose_partners([agent(1)], [agent(1), agent(2)])[1].node == "2"
    assert choose_partners([agent(1)], [agent(1)]) == {}


def serve(*buffers):
    endpoint, listener = Address("127.0.0.1", is_exclusive=True).listen()
    SnapshotServer(listener, "secret", snapshots := NodeSnapshots(buffers, 1e9))
    return endpoint, snapshots


def seal(buffer, serial, contents):
    """Seal one file for each byte of `contents`."""
    files = {str(number): bytes([byte]) * PAGE for number, byte in enumerate(contents)}
    shard = Shard(
        id=SnapshotId(serial, serial, "token", 1),
        rank=0,
        destination=DESTINATION,
        extents=buffer.append(files, PAGE),
        checksums={name: (Block.of(text),) for name, text in files.items()},
        digests={},
    )
    buffer.seal(shard)
    return shard


@pytest.fixture
def pair():
    """Return a buffer, the partner's snapshots, and a function that has a shard copied."""
    (source, _), (endpoint, partner) = serve(buffer := SnapshotBuffer()), serve()

    def copy(shard):
        with Connection.to(endpoint, "secret") as connection:
            connection.call(CopyFrom(shard.id, 0, source, 7))

    return buffer, partner, copy


def test_a_copy_sends_only_the_blocks_that_have_changed(pair, monkeypatch):
    (buffer, partner, copy), reads, read_into = pair, [], Connection.read_into
    monkeypatch.setattr(Connection, "read_into", lambda *given: reads.append(read_into(*given)))
    counts = []
    for serial, contents in enumerate([b"abc", b"abd", b"abe", b"Xbd"], 1):
        copy(shard := seal(buffer, serial, contents))
        counts.append(len(reads) - sum(counts))
        assert partner.find(shard.id, 0)[1].view()[PAGE : 4 * PAGE : PAGE] == contents
    assert counts == [3, 3, 1, 1]


def test_a_copy_that_fails_its_checksum_leaves_the_one_before(pair):
    buffer, partner, copy = pair
    for serial in (1, 2):
        copy(seal(buffer, serial, b"abc"))
    shard = seal(buffer, 3, b"def")
    buffer.view()[2 * PAGE] = 0
    with pytest.raises(OSError, match="replaced during its copy"):
        copy(shard)
    assert [(s.snapshot_id.step, s.copied_from) for s in partner.list_shards()] == [(2, 7)]


def test_a_partner_that_is_short_of_memory_keeps_one_copy_or_none(pair, monkeypatch, caplog):
    buffer, partner, copy = pair
    monkeypatch.setattr(partner, "_free_memory", lambda: 0)
    with pytest.raises(OSError, match="no memory to spare"):
        copy(seal(buffer, 1, b"a"))
    monkeypatch.setattr(partner, "_free_memory", lambda: 1 << 30)
    copy(seal(buffer, 2, b"a"))
    monkeypatch.setattr(partner, "_free_memory", lambda: 0)
    copy(seal(buffer, 3, b"b"))
    assert [shard.snapshot_id.step for shard in partner.list_shards()] == [3]
    assert "keeping one copy" in caplog.text
    partner.relieve_memory()
    assert partner.list_shards() == []


def test_nothing_is_served_without_the_key_or_to_a_replayed_request(monkeypatch):
    endpoint, _ = serve(buffer := SnapshotBuffer())
    shard = seal(buffer, 1, b"a")
    with Connection.to(endpoint, "another") as connection, pytest.raises(ConnectionError):
        connection.open_shard(shard.id, 0)

    class Recording(socket.socket):
        sent = b""

        def sendall(self, data):
            self.sent += data
            super().sendall(data)

    with Recording() as first, socket.create_connection(endpoint) as second:
        first.connect(endpoint)
        assert Connection(first, "secret", is_client=True).open_shard(shard.id, 0) == shard
        second.sendall(first.sent)
        assert len(second.makefile("rb").read()) == 16  # the nonce, and no reply
