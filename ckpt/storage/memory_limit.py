"""The job's memory limit: how much it can spare for snapshots, and whether it has killed anyone."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# The rest is left for later peaks, such as an evaluation's.
_USABLE_SHARE = 0.5
# Snapshots are dropped once less than this share of their own size is free.
_LEAST_SPARE_SHARE = 0.5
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
    size: int
    peak: int | None  # cgroup v2 tells it from Linux 5.19 on


class Cgroup:
    """This process's memory cgroup, v1 or v2. Slurm sets its limit a few levels above the task."""

    def __init__(self, membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> None:
        self._levels: list[tuple[Path, _CgroupFiles]] = []  # from the innermost outwards
        lines = membership.read_text().splitlines() if membership.exists() else []
        for _, controllers, path in (line.split(":", 2) for line in lines):
            if not controllers or "memory" in controllers.split(","):
                group, files = Path(path.lstrip("/")), _V1 if controllers else _V2
                folders = (mount / controllers / level for level in (group, *group.parents))
                self._levels += [(f, files) for f in folders if (f / files.used).exists()]

    def limit(self) -> MemoryLimit | None:
        """The tightest one."""
        for size, folder, files in sorted(self._limits()):
            with suppress(OSError):
                return MemoryLimit(size, int((folder / files.peak).read_text()))
            return MemoryLimit(size, None)
        return None

    def room(self) -> Iterator[int]:
        """The bytes that are free or reclaimable, under each limit."""
        for size, folder, files in self._limits():
            with suppress(OSError):
                cache = sum(_table(folder / "memory.stat").get(name, 0) for name in files.evictable)
                yield size - int((folder / files.used).read_text()) + cache

    def oom_kills(self) -> int:
        """How many of its processes the kernel has killed for lack of memory."""
        for folder, files in self._levels[:1]:
            with suppress(OSError):
                return _table(folder / files.events).get("oom_kill", 0)
        return 0

    def _limits(self) -> Iterator[tuple[int, Path, _CgroupFiles]]:
        for folder, files in self._levels:
            with suppress(OSError, ValueError):  # no limit is "max" in v2, and about 2**63 in v1
                if (size := int((folder / files.limit).read_text())) < 2**62:
                    yield size, folder, files


def buffers_that_fit(size: int, room: int) -> int:
    """Of `size` bytes each, for a rank that would have `room` without any."""
    return int(room * _USABLE_SHARE // size)


def is_under_pressure(held: int, room: int) -> bool:
    """For a rank whose buffers hold `held` bytes of that `room`."""
    return room - held < held * _LEAST_SPARE_SHARE


def room_for_snapshots(held: int, cgroup: Cgroup) -> int:
    """This rank's share of the free memory, and the `held` bytes that its buffers have already."""
    free = min([psutil.virtual_memory().available, *cgroup.room(), *_slurm_room(held)])
    return free // ranks_on_node() + held


def _slurm_room(held: int) -> Iterator[int]:
    """Some sites enforce `--mem` by polling, which no cgroup shows."""
    per_cpu = _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    if limit := (_number("SLURM_MEM_PER_NODE") or per_cpu) << 20:
        memory = psutil.Process().memory_info()
        yield limit - (memory.rss - memory.shared + held) * ranks_on_node()


def ranks_on_node() -> int:
    return _number("LOCAL_WORLD_SIZE") or 1


def local_rank() -> int:
    return _number("LOCAL_RANK")


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
