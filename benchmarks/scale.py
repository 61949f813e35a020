"""Measures what one rank's restore costs under FSDP, HSDP and DDP, from 64 to 16,384 ranks.

The other ranks are simulated. One rank of torch's fake process group saves and loads its real
shard, beside a manifest that lists every rank's files. Each rank that holds chunks of its
replicated tensors has files with just those.
"""

import os
import re
import tempfile
import tracemalloc
from collections import defaultdict
from multiprocessing import get_context
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from ckpt.storage import directory, io
from ckpt.storage.snapshot import SnapshotBuffer
from ckpt.training import dcp_format
from ckpt.training.load.reader import CheckpointReader, open_checkpoint
from ckpt.training.load.state_dict import load_state
from ckpt.training.save.plan import SavePlan, TensorMeta, collect_metadata
from ckpt.training.save.staging import StagingBuffer
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import FlatStateDict

LAYOUTS, SIZES = ("FSDP", "HSDP", "DDP"), (64, 1024, 4096, 16_384)
# With AdamW's three tensors for each, as many as a 70B model has. Only the rows are fewer.
PARAMETERS, ROWS_PER_RANK, COLUMNS = 720, 4, 64
RANK, HSDP_SHARDS = 1, 8


def build(layout: str, ranks: int) -> TrainingState:
    if layout == "DDP":
        weights = [torch.zeros(ROWS_PER_RANK, COLUMNS) for _ in range(PARAMETERS)]
    else:
        shards = ranks if layout == "FSDP" else HSDP_SHARDS
        mesh = dist.init_device_mesh("cpu", (ranks // shards, shards))
        shape, placed = (shards * ROWS_PER_RANK, COLUMNS), [dtensor.Replicate(), dtensor.Shard(0)]
        weights = [
            dtensor.zeros(shape, device_mesh=mesh, placements=placed) for _ in range(PARAMETERS)
        ]
    model = torch.nn.ParameterList(map(torch.nn.Parameter, weights))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return TrainingState({"model": model, "optimizer": optimizer})


def save(path: Path, state: TrainingState, ranks: int) -> None:
    """Write the files that one rank needs. DCP's index is left out, so nothing can read it."""
    flat = FlatStateDict(state_dict := state.state_dict({}))
    pickled = dcp_format.pickle_state_dict((state_dict, {}), flat)
    metas = collect_metadata(flat, flat.local_tensors(), state)
    everyone = tuple(range(ranks))
    plan = SavePlan(metas, {m.fqn: everyone for m in metas if m.may_be_replicated}, RANK, ranks)
    hints = dcp_format.pickle_hints(dcp_format.Skeleton.of_entries([]).hints)
    manifest, skeleton = (
        directory.Manifest(step=1, world_size=ranks),
        plan.entries + hints + pickled,
    )
    own = write_rank(path, manifest, RANK, plan, {directory.skeleton_name(RANK): skeleton})
    files = {name.replace(f"_{RANK}", f"_{r}", 1): own[name] for r in everyone for name in own}
    text = directory.encode_manifest(msgspec.structs.replace(manifest, files=files))
    (path / directory.MANIFEST).write_bytes(text)

    reader = open_checkpoint(path, RANK)
    assert isinstance(reader, CheckpointReader)
    by_writer = defaultdict[int, list[TensorMeta]](list)
    for meta, entry in zip(metas, reader.skeleton(RANK).entries, strict=True):
        for writer in entry.writers:  # at most one, as each tensor is one chunk
            by_writer[writer].append(meta._replace(alias_of=len(by_writer[writer]), sharding=None))
    for writer, written in by_writer.items():
        plan = SavePlan(written, {}, writer, ranks)
        chunks = {fqn: stored.chunks for (fqn, _), stored in plan.local_index.tensors.items()}
        chunk_list = {directory.chunk_list_name(writer): dcp_format.encode_chunk_list(chunks)}
        write_rank(path, manifest, writer, plan, chunk_list)


def write_rank(
    path: Path, manifest: directory.Manifest, rank: int, plan: SavePlan, small: dict[str, bytes]
) -> directory.Checksums:
    buffer = StagingBuffer(SnapshotBuffer())
    buffer.grow(plan.size, None)
    buffer.lay_out(plan)
    source = io.BufferSource(memoryview(buffer.memory), plan.extents, {})
    for name, text in small.items():
        source.add_small_file(name, text)
    written = io.write_files(path, source)
    os.close(buffer.buffer.descriptor)
    return io.checksums([*written, io.write_rank_manifest(path, manifest, rank, written)])


def bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def measure_restore(layout: str, ranks: int) -> tuple[int, int]:
    """Return the bytes that a restore reads, and its peak of Python's memory."""
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=ranks)
    state = build(layout, ranks)
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        save(Path(name), state, ranks)
        before = bytes_read()
        tracemalloc.start()
        reader = open_checkpoint(Path(name), RANK)
        assert isinstance(reader, CheckpointReader)
        reader.blocks.check_files(RANK, ranks)
        load_state(reader, state, RANK, ranks)
        return bytes_read() - before, tracemalloc.get_traced_memory()[1]


def main() -> None:
    print("layout  ranks  a restore reads  its peak memory")
    for layout in LAYOUTS:
        for ranks in SIZES:
            with get_context("fork").Pool(1) as pool:
                read, peak = pool.apply(measure_restore, [layout, ranks])
            print(f"{layout:6} {ranks:6} {read / 1e6:13.2f} MB {peak / 1e6:13.1f} MB", flush=True)


if __name__ == "__main__":
    main()
