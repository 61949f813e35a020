"""--numa-binding: the CPUs near each GPU, in torchrun's four modes."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import pynvml

from ckpt.launcher.gpus import visible_gpus
from slurm_hooks.core.log import log
from slurm_hooks.slurm.hostlist import numbers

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
