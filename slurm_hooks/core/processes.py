"""Linux calls for managing child processes and the files that are shared with them."""

import ctypes
import mmap
import os
import resource
import signal
import time
from contextlib import suppress

MADV_HUGEPAGE, MADV_POPULATE_WRITE = 14, 23
_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61


def memory_file(name: str) -> int:
    """Open an anonymous file in memory. conda-forge's Python has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def madvise(address: int, size: int, advice: int) -> None:
    """Give advice on the pages that hold a range of memory. An older kernel ignores it."""
    start = address - address % mmap.PAGESIZE
    length = ctypes.c_size_t(address + size - start)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, advice)


def die_with_parent() -> None:
    """Have the kernel send SIGKILL to this process when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """Become a subreaper, so that descendants whose parent dies can still be found."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_process_name(name: str) -> None:
    """Set the name in `top`, as a fork has its parent's. A space in it hides it from Slurm."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def allow_tracing(ancestor: int) -> None:
    """Let `ancestor` and its descendants ptrace us, where Yama would allow only a parent."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ancestor, 0, 0, 0)


def raise_open_file_limit() -> None:
    """Raise the limit on open files to the hard limit."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def reap_children() -> bool:
    """Reap the children that have exited, and return whether others are left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_descendants(timeout: float) -> list[int]:
    """Kill and reap all descendants. Return those left after `timeout`, as if stuck in a driver."""
    import psutil  # here, because the hooks use this module and must start quickly

    deadline = time.monotonic() + timeout
    while reap_children():
        descendants = psutil.Process().children(recursive=True)  # which reads all of /proc
        if time.monotonic() > deadline:
            return [process.pid for process in descendants]
        # All are stopped first, so that none reacts to another's death. Children go before their
        # parents, because the kernel wakes a stopped group that is orphaned, with SIGHUP.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in reversed(descendants):
                with suppress(psutil.Error):
                    process.send_signal(number)
        time.sleep(0.01)
    return []
