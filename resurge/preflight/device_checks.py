"""Runs the checks that need torch, in one probe for each GPU, or in a single one on the CPU.

Each computes a known answer. All operands are small integers, so any order of adding is exact.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from ckpt.launcher.coordination.store import Address, serve
from resurge.preflight.protocol import Check, GroupSpec, RunnerRequest
from slurm_hooks.core.processes import die_with_parent
from slurm_hooks.health.probes import Measurement

_REPEATS = 20
_ROWS, _COLUMNS = 61, 67  # primes, so that no tile of a kernel lines up with the pattern
_GPU_LOAD_SECONDS = 5


def count_gpus() -> list[Measurement]:
    """Return torch's version, the number of GPUs that it sees, and their model."""
    gpus = torch.cuda.device_count()
    model = torch.cuda.get_device_name(0) if gpus else "CPU"
    return [Measurement(str(torch.__version__), {"gpus": gpus}, model)]


class DeviceWorker(NamedTuple):
    """Runs checks on one device, as one rank."""

    local_rank: int
    gpus: int  # of this node
    address: str  # the config's node.address

    @property
    def name(self) -> str:
        """The device, as the findings name it."""
        return f"device cuda:{self.local_rank}" if self.gpus else "device cpu"

    def run(self, request: RunnerRequest) -> list[Measurement]:
        """Measure the speed, and count wrong values. Collective, if the request names a group."""
        die_with_parent()
        torch.set_num_threads(1)
        device = torch.device("cuda", self.local_rank) if self.gpus else torch.device("cpu")
        if self.gpus:
            torch.cuda.set_device(device)
        if not request.group:
            check = _check_matmul if request.check is Check.MATMUL else check_host_copy
            return [Measurement(self.name, check(device))]
        with self._join(request.group, device, timedelta(seconds=request.timeout)):
            if request.check is Check.CHECKPOINT:
                values = _check_checkpoint(device, Path(request.directory), request.bytes_per_rank)
            else:
                values = _check_all_reduce(device)
        return [Measurement(self.name, values)]

    @contextmanager
    def _join(self, group: GroupSpec, device: torch.device, timeout: timedelta) -> Iterator[None]:
        """Join the process group. Destroying it can hang, so it just ends with the process."""
        rank, server = group.first_rank + self.local_rank, None
        if rank == 0:
            endpoint, listener = Address(group.host, bool(self.address)).listen(group.port)
            server = serve(endpoint, listener.detach())
        # torch's own timeouts come after the probe's, which says more plainly what has happened.
        store = dist.TCPStore(group.host, group.port, timeout=2 * timeout, wait_for_workers=False)
        dist.init_process_group(
            "nccl" if self.gpus else "gloo",
            store=store,
            rank=rank,
            world_size=group.world_size,
            timeout=2 * timeout,
            device_id=device if self.gpus else None,
        )
        yield
        # A rank that exited early would break the last collective of the others.
        if store.add("done", 1) == group.world_size:
            store.set("all done", "")
        with suppress(dist.DistError):  # rank 0 has seen it first, and closed the store
            store.wait(["all done"])
        del server


def _check_matmul(device: torch.device) -> dict[str, float]:
    """Test a GPU in FP32, and then its tensor cores in FP16. The speed is that of FP16."""
    if device.type == "cpu":
        return _matmul(device, torch.float32, largest=32, size=256, seconds=0.1)
    fp32 = _matmul(device, torch.float32, largest=32, size=4096, seconds=_GPU_LOAD_SECONDS)
    fp16 = _matmul(device, torch.float16, largest=2, size=8192, seconds=_GPU_LOAD_SECONDS)
    return fp16 | {"wrong": fp32["wrong"] + fp16["wrong"]}


def _matmul(
    device: torch.device, dtype: torch.dtype, largest: int, size: int, seconds: float
) -> dict[str, float]:
    """Multiply matrices that repeat a few rows and columns, so the CPU finds the answer cheaply."""
    torch.manual_seed(0)
    rows = torch.randint(-largest, largest + 1, (_ROWS, size))
    columns = torch.randint(-largest, largest + 1, (size, _COLUMNS))
    down, across = (torch.arange(size, device=device) % period for period in (_ROWS, _COLUMNS))
    left, right = rows.to(device, dtype)[down], columns.to(device, dtype)[:, across]
    expected = (rows @ columns).to(device, dtype)[down][:, across]
    result, wrong, times = torch.empty_like(expected), 0, list[float]()
    while len(times) < _REPEATS or sum(times) < seconds:
        result.zero_()
        times.append(_timed(device, lambda: torch.mm(left, right, out=result)))
        wrong += int((result != expected).sum())
    # Noise only slows, so take the best time, from the second half, when a GPU has warmed up.
    return {"wrong": wrong, "speed": 2 * size**3 / min(times[len(times) // 2 :])}


def check_host_copy(device: torch.device, count: int = 1 << 25) -> dict[str, float]:
    """Copy from pinned memory to the device and back. The speed is that of the way there."""
    sent = torch.arange(count, dtype=torch.int32, pin_memory=device.type == "cuda")
    received, wrong, times = torch.empty_like(sent, device=device), 0, []
    for _ in range(_REPEATS):
        received.zero_()
        times.append(_timed(device, lambda: received.copy_(sent)))
        wrong += int((received.cpu() != sent).sum())
    return {"wrong": wrong, "speed": sent.nbytes / min(times)}


def _check_all_reduce(device: torch.device) -> dict[str, float]:
    count = 1 << 26 if device.type == "cuda" else 1 << 19
    pattern = (torch.arange(count, device=device) % _ROWS).float()
    own = pattern + dist.get_rank() % 7
    expected = pattern * dist.get_world_size() + sum(r % 7 for r in range(dist.get_world_size()))
    result, wrong, times = torch.empty_like(own), 0, []
    for _ in range(_REPEATS):
        result.copy_(own)
        times.append(_timed(device, lambda: dist.all_reduce(result)))
        wrong += int((result != expected).sum())
    return {"wrong": wrong, "speed": own.nbytes / min(times)}


def _check_checkpoint(device: torch.device, directory: Path, size: int) -> dict[str, float]:
    """Save twice and restore. Only the second save is timed: the first also allocates buffers."""
    from ckpt.training.checkpointer import Checkpointer
    from ckpt.training.state.objects import PerRank

    # Otherwise the run record would tell the training that follows to expect this checkpoint.
    for name in ("SLURM_JOB_ID", "RESURGE_RUN_ID"):
        os.environ.pop(name, None)
    torch.manual_seed(dist.get_rank())
    noise = torch.rand(size // 4, device=device)
    with Checkpointer(directory, {"own": PerRank({"noise": noise})}, every=1, keep=1) as saver:
        for _ in range(2):
            noise.uniform_()  # unchanged files would be linked instead of written
            dist.barrier()
            seconds = _timed(device, saver.step) + _timed(device, saver.wait)
    restored = {"noise": torch.zeros_like(noise)}
    with Checkpointer(directory, {"own": PerRank(restored)}) as loader:
        loader.restore()
    wrong = int((restored["noise"] != noise).sum())
    return {"wrong": wrong, "speed": noise.nbytes * dist.get_world_size() / seconds}


def _timed(device: torch.device, work: Callable[[], object]) -> float:
    def synchronized_time() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    started = synchronized_time()
    work()
    return synchronized_time() - started
