"""What killed workers leave behind: processes that do not die, and GPU memory that is not freed."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from ckpt.launcher.gpus import visible_gpus
from ckpt.launcher.messages import StopRequest
from slurm_hooks.core.causes import Cause

_TOLERANCE_MIB = 1024
# NVML can block for minutes on a sick GPU, and a check that cannot be made holds up nothing.
_NVML_SECONDS = 2


class Leftovers:
    def __init__(self) -> None:
        """Make it before the first workers start, and after the fork server has."""
        self._thread = ThreadPoolExecutor(1, "resurge-nvml")
        self._gpus: list[Any] = []
        self._baseline = self._reading = self._thread.submit(self._first_reading)

    def find(self, workers: Collection[int], survivors: Collection[int]) -> StopRequest | None:
        """Say what stands in the way of new workers. Both arguments are ids of killed processes."""
        for gpu, mib in self._read(workers).items():
            if (held := mib - self._baseline.result().get(gpu, mib)) > _TOLERANCE_MIB:
                return StopRequest(Cause.GPU_FAULT, f"GPU {gpu} has not freed {held} MiB")
        if stuck := next(filter(psutil.pid_exists, survivors), None):
            return StopRequest(Cause.NODE_FAILURE, f"process {stuck} has outlived SIGKILL")
        return None

    def _first_reading(self) -> dict[int, int]:
        self._gpus = visible_gpus()
        return _orphaned_memory(self._gpus, ())

    def _read(self, workers: Collection[int]) -> dict[int, int]:
        if not (self._reading.done() and self._baseline.result()):
            return {}
        self._reading = self._thread.submit(_orphaned_memory, self._gpus, workers)
        return self._reading.result() if wait([self._reading], _NVML_SECONDS).done else {}


def _orphaned_memory(gpus: Sequence[Any], workers: Collection[int]) -> dict[int, int]:
    """For each GPU, the MiB that are in use by `workers`, or by no process at all."""
    found = {}
    for index, gpu in enumerate(gpus):
        with suppress(pynvml.NVMLError):  # MIG does not tell
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            others = sum(p.usedGpuMemory or 0 for p in processes if p.pid not in workers)
            used = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used
            found[index] = (used - others) >> 20
    return found
