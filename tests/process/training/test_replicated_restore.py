"""What ranks read to restore replicated tensors. Their nodes are simulated by LOCAL_RANK."""

import os
import sys

import msgspec
import psutil
import pytest
import torch
import torch.distributed as dist
from kinds import mesh
from ranks import on_ranks
from torch.distributed.tensor import DTensor, Replicate, Shard
from training import flip_a_byte, stock_load

from ckpt import ipc
from ckpt.launcher.coordination.store import Address
from ckpt.launcher.protocol import SnapshotSource
from ckpt.launcher.snapshots import peers
from ckpt.launcher.snapshots.node import NodeSnapshots
from ckpt.storage.snapshot import SnapshotBuffer, sealed
from ckpt.transfer import RESUME_VARIABLE, SnapshotOffer
from resurge import Checkpointer, ResurgeError

MIB = 1 << 20
NAMES, NUMEL = "abcdefgh", MIB // 2  # 16 MiB a rank


def build(layout, factor):
    """Under HSDP, ranks 0 and 2 have one shard, and 1 and 3 the other."""
    shard = dist.get_rank() % 2 if layout == "hsdp" else 0
    values = torch.arange(shard * NUMEL, (shard + 1) * NUMEL).float()
    tensors = {name: (values + number) * factor for number, name in enumerate(NAMES)}
    if layout == "hsdp":
        placed = mesh(2, 2), [Replicate(), Shard(0)]
        tensors = {name: DTensor.from_local(local, *placed) for name, local in tensors.items()}
    return {"tensors": tensors}


def save(folder, layout):
    with Checkpointer(folder, build(layout, 1), every=1) as checkpointer:
        checkpointer.step()


def restore(folder, layout):
    with Checkpointer(folder, state := build(layout, 0)) as checkpointer:
        assert checkpointer.restore() == 1
    expected = build(layout, 1)["tensors"]
    assert all(torch.equal(state["tensors"][name], expected[name]) for name in NAMES)


def restore_from_disk(folder, layout):
    """Return the names of the files that this rank opens, and the bytes that the disk gives it."""
    save(folder, layout)
    restore(folder, layout)  # so that nothing is left to import
    for path in (folder / "step_1").glob("*.distcp"):
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dist.barrier()
    opened, before = set(), psutil.Process().io_counters().read_bytes
    sys.addaudithook(lambda event, given: event == "open" and opened.add(str(given[0])))
    restore(folder, layout)
    names = {path.rpartition("/")[2] for path in opened if "step_1" in path}
    return names, psutil.Process().io_counters().read_bytes - before


@pytest.mark.parametrize(("layout", "stored_mib"), [("ddp", 16), ("hsdp", 32)])
def test_a_node_reads_replicas_from_disk_once_and_without_the_index(folder, layout, stored_mib):
    opened, counts = zip(*on_ranks(4, restore_from_disk, folder, layout), strict=True)
    writers = {f"rank_{rank}.json" for rank in ([1, 3] if layout == "hsdp" else range(4))}
    assert {name for name in opened[3] if name.startswith("rank_") and "json" in name} == writers
    assert ".metadata" not in opened[3]
    assert stock_load(folder / "step_1")["tensors"]["b"][-1] == stored_mib // 16 * NUMEL
    if not any(counts):
        pytest.skip("this file system does not count what it reads")
    assert stored_mib <= sum(counts) / MIB < 1.5 * stored_mib


def test_a_corrupt_chunk_list_is_noticed(folder):
    on_ranks(2, save, folder, "ddp")
    flip_a_byte(folder / "step_1/rank_1.chunks")
    with pytest.raises(ResurgeError, match=r"rank_1\.chunks fails its checksum"):
        on_ranks(2, restore, folder, "ddp")


def restore_from_memory(folder, ranks_on_node):
    """Serve each shard as a launcher on another node would, and return the bytes that it sends."""
    rank, held, sent, send_range = dist.get_rank(), SnapshotBuffer(), [], peers._send_range
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks_on_node), LOCAL_RANK=str(rank % ranks_on_node))
    lent = [SnapshotBuffer(), SnapshotBuffer()]
    ipc.node_buffers = lambda: lent
    with Checkpointer(folder, build("ddp", 1), every=1) as checkpointer:
        checkpointer.step()
        checkpointer.wait()
        [(shard, buffer)] = sealed(lent)
        os.write(held.descriptor, bytes(buffer.view()))
    endpoint, listener = Address("127.0.0.1", is_exclusive=True).listen()
    server = peers.SnapshotServer(listener, "secret", NodeSnapshots([held], 0))
    dist.all_gather_object(holders := [None] * dist.get_world_size(), (rank, endpoint))
    server.source = SnapshotSource(shard.id, holders)
    peers._send_range = lambda *given: sent.append(given[-1]) or send_range(*given)
    offer = SnapshotOffer(shard.id, tuple(endpoint), "secret")
    os.environ[RESUME_VARIABLE] = msgspec.json.encode(offer).decode()
    restore(folder, "ddp")
    dist.barrier()
    assert not any("resurge-cache" in os.path.realpath(f) for f in os.scandir("/proc/self/fd"))
    return sum(sent)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_node_fetches_replicas_from_memory_once(folder, nodes):
    assert sum(on_ranks(4, restore_from_memory, folder, 4 // nodes)) // MIB == nodes * 16
