"""A trial's worker: one for each GPU, or one on the CPU. It runs only in a probe.

Work whose answer is known. All numbers are small and whole, so any order of adding is exact.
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

from ckpt.launcher.coordination.rendezvous import Address
from ckpt.launcher.coordination.store import serve
from resurge.preflight.protocol import Check, GroupSpec, RunnerRequest
from slurm_hooks.core.processes import die_with_parent
from slurm_hooks.health.probes import Measurement

_REPEATS = 20
# Primes, so that no tile of a kernel lines up with the pattern.
_ROWS, _COLUMNS = 61, 67
_GPU_LOAD_SECONDS = 5


def multiply(device: torch.device) -> dict[str, float]:
    """On a GPU, the ordinary cores and then the tensor cores. The speed is that of the last."""
    if device.type == "cpu":
        return _multiply(device, torch.float32, largest=32, size=256, seconds=0.1)
    first = _multiply(device, torch.float32, largest=32, size=4096, seconds=_GPU_LOAD_SECONDS)
    last = _multiply(device, torch.float16, largest=2, size=8192, seconds=_GPU_LOAD_SECONDS)
    return last | {"wrong": first["wrong"] + last["wrong"]}


def all_reduce(device: torch.device) -> dict[str, float]:
    count = 1 << 26 if device.type == "cuda" else 1 << 19
    pattern = (torch.arange(count, device=device) % _ROWS).float()
    own = pattern + dist.get_rank() % 7
    known = pattern * dist.get_world_size() + sum(r % 7 for r in range(dist.get_world_size()))
    result, wrong, times = torch.empty_like(own), 0, []
    for _ in range(_REPEATS):
        result.copy_(own)
        times.append(_timed(device, lambda: dist.all_reduce(result)))
        wrong += int((result != known).sum())
    return {"wrong": wrong, "speed": own.nbytes / min(times)}


def save_and_restore(device: torch.device, folder: str, size: int) -> dict[str, float]:
    """The second save is timed, since the first also sets up the buffers."""
    from ckpt.training.checkpointer import Checkpointer
    from ckpt.training.state.objects import PerRank

    # Or the job's record would tell the run that follows to expect this checkpoint.
    for name in ("SLURM_JOB_ID", "RESURGE_RUN_ID"):
        os.environ.pop(name, None)
    torch.manual_seed(dist.get_rank())
    place, noise = Path(folder), torch.rand(size // 4, device=device)
    with Checkpointer(place, {"own": PerRank({"noise": noise})}, every=1, keep=1) as saver:
        for _ in range(2):
            noise.uniform_()  # or the last save's files would be linked, and not written
            dist.barrier()
            seconds = _timed(device, saver.step) + _timed(device, saver.wait)
    restored = {"noise": torch.zeros_like(noise)}
    with Checkpointer(place, {"own": PerRank(restored)}) as loader:
        loader.restore()
    wrong = int((restored["noise"] != noise).sum())
    return {"wrong": wrong, "speed": noise.nbytes * dist.get_world_size() / seconds}


def _multiply(
    device: torch.device, dtype: torch.dtype, largest: int, size: int, seconds: float
) -> dict[str, float]:
    """A few rows and columns are repeated, so the answer comes cheaply from the CPU's integers."""
    torch.manual_seed(0)
    rows = torch.randint(-largest, largest + 1, (_ROWS, size))
    columns = torch.randint(-largest, largest + 1, (size, _COLUMNS))
    down, across = (torch.arange(size, device=device) % period for period in (_ROWS, _COLUMNS))
    left, right = rows.to(device, dtype)[down], columns.to(device, dtype)[:, across]
    known = (rows @ columns).to(device, dtype)[down][:, across]
    result, wrong, times = torch.empty_like(known), 0, list[float]()
    while len(times) < _REPEATS or sum(times) < seconds:
        result.zero_()
        times.append(_timed(device, lambda: torch.mm(left, right, out=result)))
        wrong += int((result != known).sum())
    # The best one, since noise only slows. Of the second half, when a GPU has warmed up.
    return {"wrong": wrong, "speed": 2 * size**3 / min(times[len(times) // 2 :])}


def _timed(device: torch.device, work: Callable[[], object]) -> float:
    def settled() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    started = settled()
    work()
    return settled() - started


def count() -> list[Measurement]:
    gpus = torch.cuda.device_count()
    model = torch.cuda.get_device_name(0) if gpus else "CPU"
    return [Measurement(str(torch.__version__), {"gpus": gpus}, model)]


class DeviceWorker(NamedTuple):
    number: int
    gpus: int  # of this node
    address: str  # node.address

    @property
    def name(self) -> str:
        return f"device cuda:{self.number}" if self.gpus else "device cpu"

    def run(self, order: RunnerRequest) -> list[Measurement]:
        die_with_parent()
        torch.set_num_threads(1)
        device = torch.device("cuda", self.number) if self.gpus else torch.device("cpu")
        if self.gpus:
            torch.cuda.set_device(device)
        if not order.group:
            return [Measurement(self.name, multiply(device))]
        with self._group(order.group, device, timedelta(seconds=order.timeout)):
            if order.check is Check.ALL_REDUCE:
                values = all_reduce(device)
            else:
                values = save_and_restore(device, order.folder, order.bytes_per_rank)
        return [Measurement(self.name, values)]

    @contextmanager
    def _group(self, seat: GroupSpec, device: torch.device, timeout: timedelta) -> Iterator[None]:
        """It is never destroyed, which can hang. The process ends with the trial."""
        rank, server = seat.first_rank + self.number, None
        if rank == 0:
            endpoint, listener = Address(seat.host, bool(self.address)).listen(seat.port)
            server = serve(endpoint, listener.detach())
        # torch's own timeouts come after the probe's, which says more plainly what has happened.
        store = dist.TCPStore(seat.host, seat.port, timeout=2 * timeout, wait_for_workers=False)
        dist.init_process_group(
            "nccl" if self.gpus else "gloo",
            store=store,
            rank=rank,
            world_size=seat.size,
            timeout=2 * timeout,
            device_id=device if self.gpus else None,
        )
        yield
        # A rank that left early would break the last collective of the others.
        if store.add("done", 1) == seat.size:
            store.set("all done", "")
        with suppress(dist.DistError):  # rank 0 has seen it first, and taken the store away
            store.wait(["all done"])
        del server
