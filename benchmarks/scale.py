"""Measures what one rank's restore and a vote on a save cost, from 64 to 16,384 ranks.

The other ranks are simulated. For the restore, one rank of torch's fake process group saves and
loads its real shard, beside a manifest that lists every rank's files. For the vote, each rank is a
thread with the real protocol and its own connection to a real TCPStore.
"""

import gc
import os
import re
import statistics
import sys
import tempfile
import time
import tracemalloc
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from ckpt.launcher.coordination.store import Address, serve
from ckpt.launcher.options import Endpoint
from ckpt.storage import directory, io
from ckpt.storage.save_interval import SaveKind
from ckpt.storage.snapshot import SnapshotBuffer
from ckpt.training import dcp_format
from ckpt.training.collectives import SignedMessages
from ckpt.training.consensus import SaveStepConsensus
from ckpt.training.load.reader import CheckpointReader, open_checkpoint
from ckpt.training.load.state_dict import load_state
from ckpt.training.save.plan import SavePlan, collect_metadata
from ckpt.training.save.staging import StagingBuffer
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import FlatStateDict
from slurm_hooks.core.processes import raise_open_file_limit

SIZES = (64, 1024, 4096, 16_384)
# With AdamW's three tensors for each, as many as a 70B model has. Only the rows are fewer.
PARAMETERS, ROWS_PER_RANK, COLUMNS = 720, 2, 64
RANK = 1
FORKS = get_context("fork")


def build(ranks: int) -> TrainingState:
    mesh = dist.init_device_mesh("cpu", (ranks,))
    shape, sharded = (ranks * ROWS_PER_RANK, COLUMNS), [dtensor.Shard(0)]
    weights = (
        dtensor.zeros(shape, device_mesh=mesh, placements=sharded) for _ in range(PARAMETERS)
    )
    model = torch.nn.ParameterList(map(torch.nn.Parameter, weights))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return TrainingState({"model": model, "optimizer": optimizer})


def save(path: Path, state: TrainingState, ranks: int) -> None:
    """Write one rank's files and the manifest. DCP's index is left out, so nothing can read it."""
    flat = FlatStateDict(state_dict := state.state_dict({}))
    pickled = dcp_format.pickle_state_dict((state_dict, {}), flat)
    metas = collect_metadata(flat, flat.local_tensors(), state)
    everyone = tuple(range(ranks))
    plan = SavePlan(metas, {m.fqn: everyone for m in metas if m.may_be_replicated}, RANK, ranks)
    buffer = StagingBuffer(SnapshotBuffer())
    buffer.grow(plan.size, None)
    buffer.lay_out(plan)
    source = io.BufferSource(memoryview(buffer.memory), plan.extents, {})
    hints = dcp_format.pickle_hints(dcp_format.Skeleton.of_entries([]).hints)
    source.small_files[directory.skeleton_name(RANK)] = plan.entries + hints + pickled
    manifest, written = directory.Manifest(step=1, world_size=ranks), io.write_files(path, source)
    own = io.checksums([*written, io.write_rank_manifest(path, manifest, RANK, written)])
    files = {name.replace(f"_{RANK}", f"_{r}", 1): own[name] for r in everyone for name in own}
    text = directory.encode_manifest(msgspec.structs.replace(manifest, files=files))
    (path / directory.MANIFEST).write_bytes(text)


def bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def measure_restore(ranks: int) -> tuple[int, int]:
    """Return the bytes that a restore reads, and its peak of Python's memory."""
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=ranks)
    state = build(ranks)
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        save(Path(name), state, ranks)
        before = bytes_read()
        tracemalloc.start()
        reader = open_checkpoint(Path(name), RANK)
        assert isinstance(reader, CheckpointReader)
        reader.blocks.check_files(RANK, ranks)
        load_state(reader, state, RANK, ranks)
        return bytes_read() - before, tracemalloc.get_traced_memory()[1]


def run_store(endpoint: Endpoint, listener: int) -> None:
    _server = serve(endpoint, listener)
    time.sleep(3600)


def measure_vote(ranks: int) -> tuple[float, float]:
    """Return the seconds until every rank knows the decision, and the store's CPU seconds."""
    sys.setswitchinterval(100)  # or thousands of threads would keep waking to ask for the GIL
    endpoint, listener = Address("127.0.0.1", is_exclusive=True).listen()
    if not (store_pid := os.fork()):
        run_store(endpoint, listener.fileno())
    store = psutil.Process(store_pid)

    def connect() -> SignedMessages:
        return SignedMessages(dist.TCPStore(*endpoint, wait_for_workers=False), "benchmark")

    try:
        shared, samples = connect(), []
        voters = [SaveStepConsensus(connect(), shared, rank, ranks) for rank in range(ranks)]
        gc.freeze()
        for _ in range(3):
            time.sleep(1 + ranks / 4000)  # until all wait for the next vote
            started, cpu = time.monotonic(), sum(store.cpu_times()[:2])
            answers = [voters[-1].after_step(SaveKind.EXIT)]
            answers += [voter.after_step(SaveKind.NOTHING) for voter in voters[:-1]]
            samples.append((time.monotonic() - started, sum(store.cpu_times()[:2]) - cpu))
            assert set(answers) == {SaveKind.EXIT}
    finally:
        store.kill()
    seconds, cpu_seconds = zip(*samples, strict=True)
    return statistics.median(seconds), statistics.median(cpu_seconds)


def in_new_process(work: Any, ranks: int) -> Any:
    with FORKS.Pool(1) as pool:
        return pool.apply(work, [ranks])


def main() -> None:
    raise_open_file_limit()
    os.environ["RES_OPTIONS"] = "attempts:0"  # or torch asks DNS about each connection's address
    print(" ranks  restore reads  its peak memory   a vote  the store's CPU")
    for ranks in SIZES:
        read, peak = in_new_process(measure_restore, ranks)
        seconds, cpu = in_new_process(measure_vote, ranks)
        sizes = f"{read / 1e6:11.2f} MB {peak / 1e6:13.1f} MB"
        print(f"{ranks:6} {sizes} {seconds:6.2f} s {cpu:14.2f} s", flush=True)


if __name__ == "__main__":
    main()
