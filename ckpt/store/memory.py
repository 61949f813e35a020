"""How much memory the job can spare for snapshots."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# The rest is left for the script to grow into.
_USABLE_SHARE = 0.75
# For cgroup v2 and v1: the limit, the use, and the lines of memory.stat that the kernel can evict.
_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def buffers_that_fit(size: int, held: int, spare: int, ranks_on_node: int) -> int:
    """Of `size` bytes each, for a rank that holds `held` bytes of them already."""
    return int((held + spare / ranks_on_node) * _USABLE_SHARE // size)


def spare_bytes(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> int:
    return min(psutil.virtual_memory().available, *_cgroup_room(membership, mount), _slurm_room())


def _cgroup_room(membership: Path, mount: Path) -> Iterator[int]:
    """Slurm sets its limit on the job, a few levels above the task."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, used, evictable = _V1 if controllers else _V2
        group = Path(path.lstrip("/"))
        for folder in (mount / controllers / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no limit is "max", or no file
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = sum(int(stat.get(name, 0)) for name in evictable)
                yield int((folder / limit).read_text()) - int((folder / used).read_text()) + cache


def _slurm_room() -> int:
    """Some sites enforce `--mem` by polling, which no cgroup shows."""
    per_cpu = _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    limit = (_number("SLURM_MEM_PER_NODE") or per_cpu) << 20
    used = psutil.Process().memory_info().rss * ranks_on_node()
    return limit - used if limit else psutil.virtual_memory().total


def ranks_on_node() -> int:
    return _number("LOCAL_WORLD_SIZE") or 1


def local_rank() -> int:
    return _number("LOCAL_RANK")


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
