"""Runs one trial of benchmarks/checkpoints.py. `resurge run` starts it on each rank."""

import json
import logging
import mmap
import os
import re
import shutil
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import staging, state_dict_saver

from ckpt import ipc
from resurge import Checkpointer

GIB = 1 << 30
LAYERS = 98  # with AdamW's two moments, 588 tensors
ROUNDS = 5
DEVICE = torch.device(os.environ.get("BENCHMARK_DEVICE", "cpu"))
IS_ON_GPU = DEVICE.type == "cuda"
STEPS_PER_SAVE = 200 if IS_ON_GPU else 8
NEVER = 10**9

samples: dict[str, list[float]] = defaultdict(list)


class Network(nn.Module):
    def __init__(self, size: float, layers: int) -> None:
        super().__init__()
        self.width = int((size / 4 / layers) ** 0.5)
        self.layers = nn.ModuleList(nn.Linear(self.width, self.width) for _ in range(layers))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            batch = batch + 0.1 * layer(batch).tanh()
        return batch.square().mean()


class Training:
    """Trains `size` bytes of weights and optimizer state, which are the same on every rank."""

    def __init__(self, size: float = GIB, layers: int = LAYERS, frozen_share: float = 0) -> None:
        torch.manual_seed(0)
        self.network = Network(size * (1 - frozen_share) / 3, layers).to(DEVICE)
        self.model: nn.Module = self.network
        if dist.get_world_size() > 1:
            self.model = nn.parallel.DistributedDataParallel(self.network)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        if frozen_share:
            self.state["base"] = Network(size * frozen_share, layers).requires_grad_(False)
        torch.manual_seed(dist.get_rank())
        self.step()

    def step(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)
        self.model(torch.randn(64, self.network.width, device=DEVICE)).backward()
        self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {name: item.state_dict() for name, item in self.state.items()}


def max_over_ranks(value: float) -> float:
    values = torch.tensor(value)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def await_gpu() -> None:
    if IS_ON_GPU:
        torch.cuda.synchronize(DEVICE)


def timed(name: str, work: Callable[[], object]) -> None:
    """Time `work` on the slowest rank, including what it has queued on the training's stream."""
    await_gpu()
    dist.barrier()
    started = time.perf_counter()
    work()
    if IS_ON_GPU:
        torch.cuda.current_stream(DEVICE).synchronize()
    samples[name].append(max_over_ranks(time.perf_counter() - started))


def delete(*folders: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        os.sync()
    dist.barrier()


def discard_warm_up(rounds: int) -> None:
    for values in samples.values():
        del values[:rounds]


def stalls(root: Path) -> None:
    """Measure how long each method's save stalls training, and how much it slows the next steps."""
    training, group = Training(), dist.new_group(backend="gloo")

    def async_save(**settings: Any) -> Callable[[], Any]:
        def save() -> Any:
            state = training.state_dict()
            return dcp.async_save(
                state, checkpoint_id=root / "dcp", process_group=group, **settings
            )

        return save

    with Checkpointer(root / "ours", training.state, every=1, keep=100) as checkpointer:
        methods = {"none": lambda: None, "resurge": checkpointer.step}
        methods["default"] = async_save()
        if hasattr(staging, "DefaultStager"):  # older releases of torch cannot be tuned so
            options = staging.StagingOptions(IS_ON_GPU, True, False, IS_ON_GPU)  # pinned, shared
            process = state_dict_saver.AsyncCheckpointerType.PROCESS
            stager = staging.DefaultStager(options)
            methods["tuned"] = async_save(async_checkpointer_type=process, async_stager=stager)
        for _ in range(2 + ROUNDS):
            for name, save in methods.items():
                pending = []
                timed(f"stall {name}", lambda: pending.append(save()))  # noqa: B023
                started = time.perf_counter()
                for _ in range(STEPS_PER_SAVE):
                    training.step()
                await_gpu()
                checkpointer.wait()
                for future in filter(None, pending):
                    getattr(future, "upload_completion", future).result()
                seconds = (
                    max_over_ranks(time.perf_counter() - started) + samples[f"stall {name}"][-1]
                )
                samples[f"stretch {name}"].append(seconds)
                samples[f"lost {name}"].append(seconds - samples["stretch none"][-1])
                delete(root / "dcp", *(root / "ours").glob("step_*"))
    discard_warm_up(2)  # every method sets up its memory first


def durability(root: Path, size: float = GIB, layers: int = LAYERS, rounds: int = ROUNDS) -> None:
    """Measure the time until a save is on disk, beside a raw write of as many bytes."""
    training, share = Training(size, layers), int(size) // dist.get_world_size()
    raw = mmap.mmap(-1, share)
    torch.frombuffer(raw, dtype=torch.int64).random_()

    def write_raw() -> None:
        path = root / "raw" / str(dist.get_rank())
        path.parent.mkdir(exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        for start in range(0, share, GIB):
            os.write(descriptor, memoryview(raw)[start : start + GIB])
        os.fsync(descriptor)
        os.close(descriptor)

    with Checkpointer(root / "ours", training.state, every=1, keep=100) as checkpointer:
        for _ in range(1 + rounds):
            training.step()
            timed("raw write", write_raw)
            delete(root / "raw")
            timed("durable", lambda: (checkpointer.step(), checkpointer.wait()))
            delete(*(root / "ours").glob("step_*"))
            training.step()
            timed("stall", checkpointer.step)
            checkpointer.wait()
            delete(*(root / "ours").glob("step_*"))
    discard_warm_up(1)  # its two saves have set up the two buffers


def increments(root: Path) -> None:
    """Measure a save in which most weights are frozen, and so are hard-linked."""
    training = Training(frozen_share=0.97)
    with Checkpointer(root, training.state, every=1, keep=100) as checkpointer:
        for _ in range(2 + ROUNDS):
            training.step()
            timed("3% changed", lambda: (checkpointer.step(), checkpointer.wait()))
    discard_warm_up(2)


def loads(root: Path) -> None:
    """Measure loads in place: ours from disk, and `dcp.load` of a `dcp.save`."""
    training = Training()
    dcp.save(training.state_dict(), checkpoint_id=root / "dcp")

    def load_with_dcp() -> None:
        dcp.load(state := training.state_dict(), checkpoint_id=root / "dcp")
        for name, item in training.state.items():
            item.load_state_dict(state[name])

    def drop_page_cache() -> None:
        dist.barrier()
        for path in root.rglob("*.distcp"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    Checkpointer(root / "ours", training.state).close()
    for _ in range(ROUNDS):
        drop_page_cache()
        with Checkpointer(root / "ours", training.state) as checkpointer:
            timed("load cold", checkpointer.restore)
        drop_page_cache()
        timed("dcp.load cold", load_with_dcp)
        timed("dcp.load warm", load_with_dcp)


def idle_steps(root: Path) -> None:
    """Measure `step()` with no save due, and the guard against loss spikes at its most active."""
    state, loss = {"model": nn.Linear(8, 8)}, torch.ones((), requires_grad=True, device=DEVICE) * 2
    with Checkpointer(root, state, on_spike="skip") as checkpointer:
        for _ in range(ROUNDS):
            timed("100,000 steps", lambda: [checkpointer.step(loss) for _ in range(100_000)])


def footprint(root: Path) -> None:
    """Measure the peak memory that saving adds."""

    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    training = Training()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident("VmRSS")
    with Checkpointer(root, training.state, every=1) as checkpointer:
        for _ in range(5):
            checkpointer.step()
    samples["extra memory"].append(max_over_ranks(resident("VmHWM") - before))


def snapshot_interval(root: Path) -> None:
    """Measure the interval that the snapshots settle on."""
    training, times = Training(), {}
    with Checkpointer(root, training.state, every=NEVER) as checkpointer:
        while max_over_ranks(len(times)) < 6:
            training.step()
            checkpointer.step()
            snapshots = filter(None, (buffer.shard() for buffer in ipc.node_buffers()))
            times |= {shard.id.step: shard.destination.manifest.time for shard in snapshots}
    if dist.get_rank() == 0:
        ordered = sorted(times.values())
        samples["between snapshots"] = [b - a for a, b in pairwise(ordered[2:])]


TRIALS: dict[str, Callable[[Path], None]] = {
    "stalls": stalls,
    "durability": durability,
    "increments": increments,
    "loads": loads,
    "idle steps": idle_steps,
    "footprint": footprint,
    "snapshot interval": snapshot_interval,
    "many tensors": lambda root: durability(root, layers=10 * LAYERS, rounds=3),
    "4 GiB": lambda root: durability(root, size=4 * GIB, rounds=3),
}

if __name__ == "__main__":
    trial, folder = sys.argv[1], Path(sys.argv[2])
    logging.getLogger("resurge").setLevel(logging.WARNING)
    dist.init_process_group("gloo")
    TRIALS[trial](folder)
    if dist.get_rank() == 0:
        medians = {name: statistics.median(values) for name, values in samples.items()}
        (folder / "medians.json").write_text(json.dumps(medians))
    dist.destroy_process_group()
