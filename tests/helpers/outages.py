"""Breaks a mount or limits memory for real, through the kernel. Both need root."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from resurge.site.run_watcher import wait_until

_MNT_DETACH = 2


def can_lose_mounts():
    return os.geteuid() == 0 and os.access("/dev/fuse", os.W_OK)


@contextmanager
def lost_mount(folder, *, hangs=False):
    """Make all of `folder` fail with ENOTCONN, as when a FUSE file system's daemon has died.

    With `hangs`, every call blocks instead, as when that daemon is stuck, and fails at the end.
    """
    if not can_lose_mounts():
        pytest.skip("needs root and /dev/fuse")
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/dev/fuse").open("r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id=0,group_id=0,allow_other"
        if libc.mount(b"lost", os.fsencode(folder), b"fuse", 0, options.encode()):
            pytest.skip(f"cannot mount: {os.strerror(ctypes.get_errno())}")
        if not hangs:
            device.close()
        try:
            yield
        finally:
            libc.umount2(os.fsencode(folder), _MNT_DETACH)


def own_memory_cgroup():
    """Return our memory cgroup, if it is of version 1 and we may create others below it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "memory" and os.access(own := f"/sys/fs/cgroup/memory{path}", os.W_OK):
            return Path(own)
    return None


@contextmanager
def memory_limit(mib, uid=-1):
    """Create a cgroup below ours, and yield the file to which a process writes its pid to join."""
    if not (own := own_memory_cgroup()):
        pytest.skip("needs a version 1 memory cgroup that may be written to")
    (group := own / f"resurge-test-{os.urandom(4).hex()}").mkdir()
    members = group / "cgroup.procs"
    try:
        (group / "memory.limit_in_bytes").write_text(str(mib << 20))
        (group / "memory.swappiness").write_text("0")
        os.chown(members, uid, -1)
        yield members
    finally:
        wait_until(lambda: not members.read_text(), "the cgroup's processes to end")
        group.rmdir()
