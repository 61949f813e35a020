"""What one line of a log, or of an exception, says about the cause of a failure."""

import re
from enum import IntEnum
from typing import NamedTuple

from slurm_hooks.core.causes import Cause


class Weight(IntEnum):
    """Of two clues the weightier names the cause, and of two equal ones the earlier."""

    WRAPPER = 0  # only says that something else failed
    ECHO = 1  # what others see once a rank is gone
    ENDING = 2  # it ended the job, but may itself be due to an earlier error
    ERROR = 3
    PRECISE = 4


class Clue(NamedTuple):
    cause: Cause
    weight: Weight
    is_permanent: bool = False  # no retry can help, although this cause is usually worth one
    is_cuda_startup: bool = False  # the node's fault for certain, if the run has used GPUs before
    may_be_echo: bool = False  # a GPU also reports it when a neighbour's process is killed


_SLURM = r"\*\*\* (JOB|STEP) .* CANCELLED AT "
# The first match wins, so the specific come before the general.
_RULES = [
    (Cause.NODE_FAILURE, Weight.PRECISE, rf"{_SLURM}.*NODE FAILURE|error: Node failure on"),
    (Cause.TIME_LIMIT, Weight.ENDING, rf"{_SLURM}.*TIME LIMIT"),
    (Cause.PREEMPTED, Weight.ENDING, rf"{_SLURM}.*PREEMPTION"),
    (Cause.SIGNAL, Weight.ECHO, rf"{_SLURM}.*JOB REQUEUE"),
    (Cause.UNKNOWN, Weight.WRAPPER, rf"{_SLURM}.*TASK FAILURE"),
    (Cause.CANCELLED, Weight.ECHO, rf"{_SLURM}|\bKeyboardInterrupt$"),
    (
        Cause.GPU_OOM,
        Weight.PRECISE,
        r"\b(cuda|hip)\b.{0,40}out of memory|OutOfMemoryError|cu(blas|dnn)_status_alloc_failed"
        r"|cudaErrorMemoryAllocation",
    ),
    (
        Cause.HOST_OOM,
        Weight.PRECISE,
        r"\b(_Array)?MemoryError(:|$)|can(no|')t allocate memory|killed by signal: Killed"
        r"|oom.kill event|task \d+: Out Of Memory|out of memory: Kill|exceeded (job )?memory limit"
        r"|std::bad_alloc|error.*out of shared memory|error.*insufficient shared memory",
    ),
    (
        Cause.GPU_FAULT,
        Weight.PRECISE,
        r"uncorrectable (ECC|NVLink)|GPU is lost|fallen off the bus|unspecified launch failure"
        r"|(CUDA error:|Cuda failure \d* ?') ?unknown error|CUDA unknown error|busy or unavailable"
        r"|over nvlink or a hardware error|CUDA error: (uncontained|contained|system not yet init)",
    ),
    (
        Cause.STORAGE,
        Weight.PRECISE,
        r"No space left on device|Disk quota exceeded|Stale (NFS )?file handle|Input/output error"
        r"|file write failed|enforce fail.*unexpected pos|transport endpoint shutdown"
        r"|Errno 30\] Read-only file system",
    ),
    (
        Cause.NUMERICS,
        Weight.PRECISE,
        r"returned nan values|FloatingPointError|is not finite at step"
        r"|error\b.*\b(loss|grad\w*|norm)\b.*\b(nan|inf|non-finite)\b"
        r"|error\b.*\b(nan|non-finite)\b.*\b(loss|grad)|tensor contains either .inf., .nan.",
    ),
    (
        Cause.USER_ERROR,
        Weight.ERROR,
        r"device-side assert|illegal memory access|misaligned address|invalid device ordinal"
        r"|ncclInvalid(Usage|Argument)|Duplicate GPU detected|no kernel image is available"
        r"|: command not found$|python[\d.]*: (can't open file|No module named)",
    ),
    (Cause.GPU_FAULT, Weight.ENDING, r"ncclUnhandledCudaError"),
    (
        Cause.NETWORK,
        Weight.ERROR,
        r"NET/IB.*(error|fail|fatal)|ibv_\w+ failed|Network is unreachable|No route to host"
        r"|failure in name resolution",
    ),
    (Cause.NETWORK, Weight.ENDING, r"ncclSystemError"),
    (
        Cause.COLLECTIVE_TIMEOUT,
        Weight.ENDING,
        r"collective operation timeout|Timed out waiting \d+ms|watchdog got stuck"
        r"|failed to pass monitoredBarrier",
    ),
    (
        Cause.RENDEZVOUS,
        Weight.ENDING,
        r"DistStoreError|Rendezvous(Timeout|Connection|Closed)Error|connectFullMesh failed"
        r"|client socket has timed out|EADDRINUSE|server socket has failed to (listen|bind)",
    ),
    (
        Cause.PEER_DIED,
        Weight.ECHO,
        r"Connection (closed|reset) by (remote )?peer|ncclRemoteError|DistNetworkError"
        r"|gloo/transport|communicator was aborted|remote process exited",
    ),
    (
        Cause.UNKNOWN,
        Weight.ENDING,
        r"Segmentation fault|Bus error|Signal (6|7|9|11) \(SIG\w+\) received|task \d+: Killed",
    ),
    (
        Cause.UNKNOWN,
        Weight.WRAPPER,
        r"(ChildFailed|DistBackend|CalledProcess|BrokenPipe)Error|SignalException"
        r"|Process(Raised|Exited)Exception|DataLoader worker .*(killed by signal|exited unexp)",
    ),
]
_PATTERNS = [(Clue(cause, weight), re.compile(text, re.I)) for cause, weight, text in _RULES]
_EXCEPTION = re.compile(r"(?:^|[\s:\]])(?:\w+\.)*(?:[A-Z]\w*)?(?:[a-zS]Error|Exception)(?:: |$)")
_NOT_A_FAILURE = re.compile(r"Warning: |NCCL INFO|^(\S+:)?\s{3,}(raise|except|#) ")
_SLURMS_WORD = re.compile(_SLURM)

# A line that holds none of these, in lower case, is no clue. Searching for them is much quicker.
KEYWORDS = (
    "error", "exception", "cancelled at", "interrupt", "memory", "nccl", "gpu", "cuda", "fail",
    "assert", "timeout", "timed out", "peer", "gloo", "fault", "sig", "killed", "space left",
    "quota", "stale", "unreachable", "route to", "bad_alloc", "not found", "python", "finite",
    "nan values", "eaddrinuse", "watchdog", "remote process", "endpoint", "net/ib",
)  # fmt: skip


def read_clue(line: str) -> Clue | None:
    if _NOT_A_FAILURE.search(line):
        return None
    clue = next((clue for clue, pattern in _PATTERNS if pattern.search(line)), None)
    # An exception that points nowhere else is the script's own.
    return clue or (Clue(Cause.USER_ERROR, Weight.ERROR) if _EXCEPTION.search(line) else None)


def is_slurms_word(line: str) -> bool:
    """From here on, errors come from the job's being killed."""
    return bool(_SLURMS_WORD.search(line))


def weigh(text: str) -> tuple[Clue, str] | None:
    """The clue that names the cause, and its line."""
    found = ((clue, line) for line in text.splitlines() if (clue := read_clue(line.rstrip())))
    return max(found, key=lambda pair: pair[0].weight, default=None)


def diagnose(error: str) -> Clue:
    """For the text of one exception, whatever its type is called."""
    return found[0] if (found := weigh(error)) else Clue(Cause.USER_ERROR, Weight.ERROR)


def is_scripts_own(error: BaseException) -> bool:
    """Whether it could stem from the state, and not from the cluster or a person."""
    cause = diagnose(f"{type(error).__name__}: {error}").cause
    return isinstance(error, Exception) and cause in (Cause.USER_ERROR, Cause.NUMERICS)
