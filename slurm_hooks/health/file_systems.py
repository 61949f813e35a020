"""Checks that a file system for checkpoints is mounted, writable and not full."""

import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import FileSystemConfig
from slurm_hooks.core.findings import Action, Finding, Verdict, verdict_of

LOCAL_FS_TYPES = ("btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")


class Mount(msgspec.Struct, tag=True):
    """The reading of one mount point."""

    path: str
    problem: str = ""
    kind: str = ""  # the file system's type
    used_percent: int = 0  # of its blocks or its inodes, whichever is more
    errno: int = 0


def read_mount(path: str) -> Mount:
    """Read a mount point. It can hang, so call it only in a probe."""
    try:
        status = os.statvfs(f"{path}/.")  # which sets off an automounter
        kind = _mounted_fs_types().get(os.path.realpath(path), "autofs")
    except OSError as error:
        return Mount(path, error.strerror or "cannot be read", errno=error.errno or 0)
    if kind == "autofs":
        return Mount(path, "not mounted")
    pairs = (status.f_bavail, status.f_blocks), (status.f_favail, status.f_files)
    used = max((100 - 100 * free // total for free, total in pairs if total), default=0)
    return Mount(path, "read-only" if status.f_flag & os.ST_RDONLY else "", kind, used)


def judge_mount(mount: Mount, config: FileSystemConfig) -> Iterator[Finding]:
    """Yield the findings on whether it is mounted and on its space."""

    def finding(action: Action, check: str, reading: str, limit: str = "") -> Finding:
        what = mount.path, check, reading, limit
        return Finding(verdict_of(action), *what, action, cause=Cause.STORAGE)

    if mount.errno not in (0, errno.ENOENT):
        # A server may well refuse root.
        action = Action.WARN if mount.errno == errno.EACCES else Action.DRAIN
        what = mount.path, "mount", mount.problem, ""
        yield Finding(Verdict.COULD_NOT_CHECK, *what, action, config.patience, Cause.STORAGE)
        return
    action = Action.DRAIN if mount.problem else Action.IGNORE
    yield finding(action, "mount", mount.problem or mount.kind)
    if mount.kind:
        # A shared one is as full on every other node.
        if_full = Action.DRAIN if mount.kind in LOCAL_FS_TYPES else Action.WARN
        action = if_full if mount.used_percent > config.max_used_percent else Action.IGNORE
        yield finding(action, "space used", f"{mount.used_percent}%", f"{config.max_used_percent}%")


def _mounted_fs_types() -> dict[str, str]:
    rows = (line.split(b" ") for line in Path("/proc/self/mounts").read_bytes().splitlines())
    return {_unescape(mount_point): fs_type.decode() for _, mount_point, fs_type, *_ in rows}


def _unescape(path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\(\d{3})", lambda octal: bytes([int(octal[1], 8)]), path))
