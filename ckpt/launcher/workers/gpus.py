"""The job's GPUs: the CPUs near each, and the memory that killed workers have not freed.

It asks NVML, since a process that has used CUDA cannot fork workers that use it.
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
from slurm_hooks.core.hostlist import expand_ranges
from slurm_hooks.core.log import log

_TOLERANCE_MIB = 1024
# NVML can block for minutes on a sick GPU, and a check that cannot be made must block nothing.
_NVML_SECONDS = 2

Cpus = frozenset[int]


def visible_gpus() -> list[Any]:
    """Return NVML's handles in the order of CUDA's devices, or nothing if NVML cannot tell.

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


def cpus_by_gpu(mode: str) -> list[Cpus]:
    """Return the CPUs for --numa-binding for each visible GPU, and warn if any GPU has none."""
    try:
        devices = (pynvml.nvmlDeviceGetPciInfo(gpu) for gpu in visible_gpus())
        bus_ids = [f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" for pci in devices]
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
    """Choose each GPU's CPUs from sysfs, in one of torchrun's four modes."""

    def groups(cpus: Cpus, pattern: str) -> list[Cpus]:
        """Group the allowed CPUs by a list that each has. Of several files, the last counts."""
        paths = (sysfs / f"devices/system/cpu/cpu{cpu}" for cpu in cpus)
        lists = {_read_list(max(path.glob(pattern))) & allowed for path in paths}
        return sorted(filter(None, lists), key=min)

    local = [_read_list(sysfs / "bus/pci/devices" / bus / "local_cpulist") for bus in bus_ids]
    chosen = []
    for index, near in enumerate(local):
        turn, sharing = local[:index].count(near), local.count(near)  # among GPUs with these CPUs
        cpus = near & allowed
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
    return frozenset(map(int, expand_ranges(path.read_text().strip())))


def _union(sets: Iterable[Cpus]) -> Cpus:
    return frozenset().union(*sets)


class LeftoverCheck:
    """Finds what killed workers still hold. Create it after the fork server, before any worker."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "resurge-nvml")
        self._gpus: list[Any] = []
        self._baseline = self._reading = self._thread.submit(self._first_reading)

    def find(self, workers: Collection[int], survivors: Collection[int]) -> StopRequest | None:
        """Return what blocks new workers. Both arguments are the ids of killed processes."""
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
    """Return each GPU's MiB that are in use by `workers`, or by no process at all."""
    found = {}
    for index, gpu in enumerate(gpus):
        with suppress(pynvml.NVMLError):  # MIG does not tell
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            others = sum(p.usedGpuMemory or 0 for p in processes if p.pid not in workers)
            used = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used
            found[index] = (used - others) >> 20
    return found
