"""The cause of a worker's exception, told from its text."""

import re

from slurm_hooks.core.causes import Cause

# The first match wins, so the specific come before the general.
_PATTERNS = [
    (Cause.GPU_OOM, r"(CUDA|HIP)[^\n]{0,40}out of memory|OutOfMemoryError"),
    (Cause.HOST_OOM, r"\bMemoryError|can't allocate memory|killed by signal: Killed"),
    (
        Cause.GPU_FAULT,
        r"uncorrectable (ECC|NVLink)|GPU is lost|fallen off the bus|unspecified launch failure"
        r"|CUDA error: unknown error|busy or unavailable|ncclUnhandledCudaError",
    ),
    (Cause.NETWORK, r"NET/IB|ncclSystemError|Network is unreachable|No route to host"),
    (Cause.COLLECTIVE_TIMEOUT, r"collective operation timeout|Timed out waiting \d+ms"),
    (
        Cause.PEER_DIED,
        r"Connection (closed|reset) by peer|ncclRemoteError|DistNetworkError"
        r"|gloo/transport|communicator was aborted",
    ),
    (Cause.RENDEZVOUS, r"DistStoreError|Gloo connectFullMesh failed"),
    (
        Cause.STORAGE,
        r"No space left on device|Disk quota exceeded|Stale file handle|Input/output error"
        r"|file write failed",
    ),
    (Cause.NUMERICS, r"returned nan values|FloatingPointError|is not finite at step"),
]


def diagnose(error: str) -> Cause:
    """An exception that points nowhere else is the script's own."""
    matches = (cause for cause, pattern in _PATTERNS if re.search(pattern, error, re.IGNORECASE))
    return next(matches, Cause.USER_ERROR)


def is_scripts_own(error: BaseException) -> bool:
    """Whether it could stem from the state, and not from the cluster or a person."""
    cause = diagnose(f"{type(error).__name__}: {error}")
    return isinstance(error, Exception) and cause in (Cause.USER_ERROR, Cause.NUMERICS)
