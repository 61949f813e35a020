"""Reads the job's memory limit: how much it can spare for snapshots, and its OOM kills."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_USABLE_FRACTION = 0.5  # the rest is left for later peaks, such as an evaluation's
_MIN_FREE_FRACTION = 0.5  # snapshots are dropped once less than this much of their size is free
_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _CgroupFiles(NamedTuple):
    limit: str
    used: str
    peak: str
    events: str
    evictable: tuple[str, ...]  # the lines of memory.stat that the kernel can reclaim


_V2 = _CgroupFiles(
    "memory.max", "memory.current", "memory.peak", "memory.events", ("active_file", "inactive_file")
)
_V1 = _CgroupFiles(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "memory.max_usage_in_bytes",
    "memory.oom_control",
    ("total_active_file", "total_inactive_file"),
)


class MemoryLimit(NamedTuple):
    """Holds a cgroup's limit and its peak usage, in bytes."""

    size: int
    peak: int | None  # cgroup v2 reports it from Linux 5.19 on


class Cgroup:
    """Reads this process's memory cgroup, v1 or v2, and those above it, where Slurm sets limits."""

    def __init__(self, membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> None:
        self._levels: list[tuple[Path, _CgroupFiles]] = []  # from the innermost outwards
        lines = membership.read_text().splitlines() if membership.exists() else []
        for _, controllers, path in (line.split(":", 2) for line in lines):
            if not controllers or "memory" in controllers.split(","):
                group, files = Path(path.lstrip("/")), _V1 if controllers else _V2
                paths = (mount / controllers / level for level in (group, *group.parents))
                self._levels += [(p, files) for p in paths if (p / files.used).exists()]

    def limit(self) -> MemoryLimit | None:
        """Return the tightest limit, if there is any."""
        for size, group, files in sorted(self._limits()):
            with suppress(OSError):
                return MemoryLimit(size, int((group / files.peak).read_text()))
            return MemoryLimit(size, None)
        return None

    def available(self) -> Iterator[int]:
        """Yield the bytes that are free or reclaimable under each limit."""
        for size, group, files in self._limits():
            with suppress(OSError):
                stat = _read_counters(group / "memory.stat")
                cache = sum(stat.get(name, 0) for name in files.evictable)
                yield size - int((group / files.used).read_text()) + cache

    def oom_kills(self) -> int:
        """Return how many of its processes the kernel has killed for lack of memory."""
        for group, files in self._levels[:1]:
            with suppress(OSError):
                return _read_counters(group / files.events).get("oom_kill", 0)
        return 0

    def _limits(self) -> Iterator[tuple[int, Path, _CgroupFiles]]:
        for group, files in self._levels:
            with suppress(OSError, ValueError):  # no limit is "max" in v2, and about 2**63 in v1
                if (size := int((group / files.limit).read_text())) < 2**62:
                    yield size, group, files


def usable(budget: int) -> int:
    """Return how many bytes of its memory budget a rank may fill."""
    return int(budget * _USABLE_FRACTION)


def buffers_that_fit(size: int, budget: int) -> int:
    """Return how many buffers of `size` bytes a rank may allocate, given its memory budget."""
    return usable(budget) // size


def is_under_pressure(held: int, budget: int) -> bool:
    """Return whether a rank whose buffers hold `held` bytes of its budget should free them."""
    return budget - held < held * _MIN_FREE_FRACTION


def snapshot_budget(held: int, cgroup: Cgroup) -> int:
    """Return this rank's budget: its part of the free memory, plus the bytes that it holds."""
    free = min([psutil.virtual_memory().available, *cgroup.available(), *_left_by_slurm(held)])
    return free // ranks_on_node() + held


def _left_by_slurm(held: int) -> Iterator[int]:
    """Yield the bytes left under `--mem`, which some sites enforce by polling, not by cgroup."""
    per_cpu = _env_number("SLURM_MEM_PER_CPU") * _env_number("SLURM_CPUS_ON_NODE")
    if limit := (_env_number("SLURM_MEM_PER_NODE") or per_cpu) << 20:
        memory = psutil.Process().memory_info()
        yield limit - (memory.rss - memory.shared + held) * ranks_on_node()


def ranks_on_node() -> int:
    """Return the number of ranks on this node."""
    return _env_number("LOCAL_WORLD_SIZE") or 1


def local_rank() -> int:
    """Return this rank's index on its node."""
    return _env_number("LOCAL_RANK")


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


def _env_number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
