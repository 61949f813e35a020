"""Work whose answer is known. All numbers are small and whole, so any order of adding is exact."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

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
    from ckpt.training.state import PerRank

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
