"""What killed workers leave behind: processes that do not die, and GPU memory that is not freed.

--numa-binding: the CPUs near each GPU, in torchrun's four modes.

The job's GPUs as NVML shows them, since a process that has asked CUDA cannot fork workers.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml

from ckpt.launcher.protocol import StopRequest
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.hostlist import numbers
from slurm_hooks.core.log import log


def visible_gpus() -> list[Any]:
    """NVML's handles, in the order of CUDA's devices. Empty if NVML cannot tell.

    Under a device cgroup, NVML and CUDA_VISIBLE_DEVICES both count the job's GPUs from 0.
    """
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        every = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
        names = os.environ.get("CUDA_VISIBLE_DEVICES", every).replace(",", " ").split()
        return [
            pynvml.nvmlDeviceGetHandleByIndex(int(name))
            if name.isdecimal()
            else pynvml.nvmlDeviceGetHandleByUUID(name)
            for name in names
        ]
    return []


Cpus = frozenset[int]


def cpus_by_gpu(mode: str) -> list[Cpus]:
    """For each visible GPU. A worker whose GPU has none is left unbound, with a warning."""
    try:
        places = (pynvml.nvmlDeviceGetPciInfo(gpu) for gpu in visible_gpus())
        bus_ids = [f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" for pci in places]
        found = choose_cpus(mode, bus_ids, frozenset(os.sched_getaffinity(0)), Path("/sys"))
    except (pynvml.NVMLError, OSError, ValueError) as error:
        log.warning("--numa-binding has no effect, since the topology is unknown: %s", error)
        return []
    if not found:
        log.warning("--numa-binding has no effect, since NVML shows no GPU")
    elif not all(found):
        log.warning("--numa-binding leaves some workers unbound: the job has no CPU near their GPU")
    return found


def choose_cpus(mode: str, bus_ids: Sequence[str], allowed: Cpus, sysfs: Path) -> list[Cpus]:
    def groups(cpus: Cpus, pattern: str) -> list[Cpus]:
        """The allowed CPUs, by a list that each CPU has. Of several, the last file counts."""
        folders = (sysfs / f"devices/system/cpu/cpu{cpu}" for cpu in cpus)
        lists = {_read_list(max(folder.glob(pattern))) & allowed for folder in folders}
        return sorted(filter(None, lists), key=min)

    local = [_read_list(sysfs / "bus/pci/devices" / bus / "local_cpulist") for bus in bus_ids]
    chosen = []
    for index, near in enumerate(local):
        turn, sharing, cpus = local[:index].count(near), local.count(near), near & allowed
        if mode == "socket":
            cpus = _union(groups(near, "topology/core_siblings_list"))
        elif mode == "exclusive":
            cores = groups(cpus, "topology/thread_siblings_list")
            cpus = _union(cores[len(cores) * turn // sharing : len(cores) * (turn + 1) // sharing])
        elif mode == "core-complex" and cpus:
            complexes = groups(cpus, "cache/index*/shared_cpu_list")
            cpus &= complexes[turn % len(complexes)]
        chosen.append(cpus)
    return chosen


def _read_list(path: Path) -> Cpus:
    return frozenset(map(int, numbers(path.read_text().strip())))


def _union(sets: Iterable[Cpus]) -> Cpus:
    return frozenset().union(*sets)


_TOLERANCE_MIB = 1024
# NVML can block for minutes on a sick GPU, and a check that cannot be made holds up nothing.
_NVML_SECONDS = 2


class LeftoverCheck:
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
