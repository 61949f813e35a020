"""What a worker shares with its launcher: a status block, snapshot buffers, and signals.

The block and the buffers are shared memory, so they outlive the worker. Signals only set a flag.
"""

import ctypes
import functools
import mmap
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from enum import IntEnum
from multiprocessing.process import BaseProcess, parent_process
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ckpt.storage.snapshot import SnapshotBuffer

STATUS_BLOCK_VARIABLE = "RESURGE_SLOT"
BUFFERS_VARIABLE = "RESURGE_BUFFERS"  # those of the whole node, beginning with this worker's own
BUFFERS_PER_WORKER = 2
LOSS_BUCKETS = 64
CHECKPOINTS_VARIABLE = "RESURGE_CHECKPOINTS"  # the directory of `resurge run --checkpoints`
NODE_STORE_VARIABLE = "RESURGE_NODE_STORE"  # a NodeStore, as JSON
SIGNAL_VARIABLE = "RESURGE_SIGNAL"  # the value of sbatch's --signal
# These cannot be caught, or arrive for other reasons too.
_UNUSABLE_SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT, signal.SIGCHLD, signal.SIGTSTP)
_POLL_SECONDS = 0.002

_borrowed: list[SnapshotBuffer] = []


class NodeStore(NamedTuple):
    """Tells a worker where its launcher serves a store for the node's ranks, and its own place."""

    host: str
    port: int
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    node_rank: int
    nodes: int


class WorkerActivity(IntEnum):
    """What a worker is doing, as far as its Checkpointer, callback or Monitor knows."""

    UNKNOWN = 0  # the script has made none of those, so far or at all
    TRAINING = 1
    SAVING = 2  # or restoring
    PHASE = 3  # inside `Checkpointer.phase()`, or another long stretch without steps
    CLOSED = 4
    EXITING = 5  # after the save that it was asked for

    @property
    def has_checkpointer(self) -> bool:
        """Whether there is an open Checkpointer, callback or Monitor to answer a request."""
        return WorkerActivity.UNKNOWN < self < WorkerActivity.CLOSED


class LossBucket(ctypes.Structure):
    """Sums up the losses of consecutive steps, as `LossPoint` does."""

    _fields_ = (
        ("first", ctypes.c_int64),
        ("last", ctypes.c_int64),
        ("finite", ctypes.c_int64),
        ("mean", ctypes.c_double),
        ("peak", ctypes.c_double),  # infinite if any loss was not finite
    )


class WorkerStatusBlock(ctypes.Structure):
    """The fields through which one worker and its launcher talk, without locks or system calls."""

    __slots__ = ()  # so that setting a misspelt field raises
    _fields_ = (
        # Written by the launcher
        ("launcher_pid", ctypes.c_int64),
        ("restarts", ctypes.c_int64),
        ("exit_requested", ctypes.c_bool),
        ("must_wait", ctypes.c_bool),  # for the start to be recorded, or for a flush
        ("must_resume", ctypes.c_bool),  # that generation left a checkpoint
        ("is_short_of_memory", ctypes.c_bool),  # an OOM kill, while there were snapshots
        ("is_warm", ctypes.c_bool),
        ("hang_timeout", ctypes.c_double),
        ("seconds_between_failures", ctypes.c_double),  # of this job so far; 0 before the first
        ("has_partner", ctypes.c_bool),  # another launcher copies this worker's snapshots
        ("copied_serial", ctypes.c_int64),  # the last one that it has copied, or has failed to
        # Any sign of life is a heartbeat. A Checkpointer clears it, so that only its steps are.
        ("is_observed", ctypes.c_bool),
        # Written by the fork server
        ("pid", ctypes.c_int64),
        ("exit_code", ctypes.c_int64),
        ("exited_at", ctypes.c_double),
        # Written by the worker, for later generations
        ("needs_cold_start", ctypes.c_bool),
        ("snapshot_cost", ctypes.c_double),  # the steady one, in seconds
        ("has_gone_back", ctypes.c_bool),  # for a loss spike
        # Written by the worker: its snapshots
        ("sealed_rank", ctypes.c_int64),
        ("sealed_serial", ctypes.c_int64),
        ("needs_flush", ctypes.c_bool),  # it will not resume from the one that it was offered
        # Written by the worker: its progress
        ("activity", ctypes.c_uint8),  # a WorkerActivity
        ("in_epoch_end", ctypes.c_bool),  # after an epoch's last batch, where no steps are due
        ("signal", ctypes.c_uint8),  # the last preemption signal that it received
        ("heartbeat_count", ctypes.c_int64),
        ("long_call", ctypes.c_uint8),  # the WorkerActivity that a compile or a save stands for
        ("has_started_afresh", ctypes.c_bool),  # its optimizer shows no earlier training
        ("step", ctypes.c_int64),  # at first, the one that the launcher expects it to resume from
        ("saved_step", ctypes.c_int64),  # on rank 0; -1 for none
        ("steps", ctypes.c_int64),  # how many this process has taken
        ("seconds", ctypes.c_double),  # from the end of its first step to that of its last
        ("waited", ctypes.c_double),  # the part of them that was not its own work
        ("saving", ctypes.c_double),  # the part of them for which saves stalled it
        ("stepped_at", ctypes.c_double),  # the end of its last step
        ("loss", ctypes.c_double),
        ("loss_buckets", LossBucket * LOSS_BUCKETS),  # a ring
        ("loss_bucket_count", ctypes.c_int64),  # how many it has ever begun
        ("total_steps", ctypes.c_int64),  # 0 if unknown
        ("spike_step", ctypes.c_int64),  # it exits in order to go back before this one; else 0
        ("is_suspect", ctypes.c_bool),  # it has computed something else in a replay
        ("save_cost", ctypes.c_double),  # in seconds, of the last durable save
        ("flops_per_step", ctypes.c_double),
        ("device", ctypes.c_char * 100),
        ("phase", ctypes.c_char * 100),  # the name given to `Checkpointer.phase()`
        # Written by the worker: its exception
        ("failed_at", ctypes.c_double),
        ("is_final", ctypes.c_bool),  # one of Resurge's own errors, which no restart would fix
        ("classification", ctypes.c_char * 200),  # as JSON
        ("origin", ctypes.c_char * 400),  # its type and line; empty for Resurge's own errors
        ("error", ctypes.c_char * 4000),
        ("traceback", ctypes.c_char * 8000),
    )

    def write(self, field: str, text: str) -> None:
        """Set a text field to as much of the text as fits."""
        size = getattr(WorkerStatusBlock, field).size
        setattr(self, field, text.encode(errors="replace")[:size])

    def read(self, field: str) -> str:
        """Return a text field."""
        return str(getattr(self, field), errors="replace")


def map_status_block(descriptor: int) -> WorkerStatusBlock:
    """Map the status block in a memory file, or for -1 an anonymous one."""
    return WorkerStatusBlock.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(WorkerStatusBlock)))


@functools.cache
def own_status_block() -> WorkerStatusBlock:
    """Return this worker's status block. Without a launcher, nobody else reads it."""
    return map_status_block(next(iter(_inherited_descriptors(STATUS_BLOCK_VARIABLE)), -1))


def await_release() -> None:
    """Block while the launcher holds this worker back."""
    while own_status_block().must_wait:
        time.sleep(_POLL_SECONDS)


def await_flush() -> None:
    """Ask the launchers to write out the snapshot that they hold, and block until they have."""
    status = own_status_block()
    status.must_wait = status.needs_flush = bool(status.pid)
    await_release()


@functools.cache
def node_buffers() -> list[SnapshotBuffer]:
    """Return the snapshot buffers of all of the launcher's workers, this worker's first."""
    return [SnapshotBuffer(descriptor) for descriptor in _inherited_descriptors(BUFFERS_VARIABLE)]


def borrow_buffers() -> list[SnapshotBuffer]:
    """Return this worker's buffers, unless it has no launcher or another Checkpointer has them."""
    lent = [] if _borrowed else node_buffers()[:BUFFERS_PER_WORKER]
    _borrowed.extend(lent)
    return lent


def return_buffers(lent: list[SnapshotBuffer]) -> None:
    """Give back what `borrow_buffers` returned."""
    if lent:
        _borrowed.clear()


def _inherited_descriptors(variable: str) -> list[int]:
    """Return nothing if a --no-python wrapper has closed them, and their numbers were reused."""
    numbers = os.environ.pop(variable, "").split()
    targets = (Path("/proc/self/fd", number).resolve() for number in numbers)
    are_ours = all(target.name.startswith("memfd:resurge-") for target in targets)
    return list(map(int, numbers)) if are_ours else []


def parse_signal(option: str) -> signal.Signals | None:
    """Return the signal in Slurm's --signal value, such as "B:USR2@120", if we can act on it."""
    name = re.sub(r"^[RB]*:|@.*", "", option.upper()).removeprefix("SIG")
    known = (number for number in signal.Signals if name in (number.name[3:], str(number.value)))
    return next((number for number in known if number not in _UNUSABLE_SIGNALS), None)


_given = (os.environ.get(name, "") for name in (SIGNAL_VARIABLE, "SBATCH_SIGNAL", "SLURM_SIGNAL"))
WARNING_SIGNAL = next(filter(None, map(parse_signal, _given)), signal.SIGUSR1)
_CHECKPOINTER_SIGNALS = (*{signal.SIGUSR1, signal.SIGTERM, WARNING_SIGNAL},)
# Slurm does not tell a job its --signal, and USR2 is submitit's. A script's own use of it stands.
PREEMPTION_SIGNALS = (*{*_CHECKPOINTER_SIGNALS, signal.SIGUSR2},)


def install_signal_handlers(*, before_checkpointer: bool = False) -> dict[signal.Signals, Any]:
    """Make preemption signals set the status block's flag, and return their previous handlers."""
    own_status_block()
    node_buffers()
    _protect_dataloader_workers()
    if before_checkpointer:
        return {number: signal.signal(number, _default_handler) for number in PREEMPTION_SIGNALS}
    return {number: signal.signal(number, _record_signal) for number in _CHECKPOINTER_SIGNALS}


def is_checkpointer_handler(handler: object) -> bool:
    """Return whether a signal handler is the one that a Checkpointer installs."""
    return handler is _record_signal


def _is_ours(number: int) -> bool:
    return signal.getsignal(number) in (_record_signal, _default_handler)


def _record_signal(number: int, _frame: FrameType | None) -> None:
    own_status_block().signal = number


def _default_handler(number: int, frame: FrameType | None) -> None:
    """Record the signal, unless a script's own handler has called this, as Lightning's does."""
    if signal.getsignal(number) is _default_handler:
        _record_signal(number, frame)


@functools.cache
def _protect_dataloader_workers() -> None:
    """Patch `multiprocessing` to start DataLoader workers with preemption signals blocked.

    Slurm signals every process, and torch's handler would end a loader before the save. torch
    installs it inside the worker, with no hook before or after that we could reach.
    """
    start = BaseProcess.start

    @functools.wraps(start)
    def start_shielded(process: Any) -> None:
        if getattr(getattr(process, "_target", None), "__name__", "") != "_worker_loop":
            start(process)
            return
        numbers = [n for n in PREEMPTION_SIGNALS if n in _CHECKPOINTER_SIGNALS or _is_ours(n)]
        process._target = functools.partial(_run_dataloader_worker, numbers, process._target)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    setattr(BaseProcess, "start", start_shielded)  # noqa: B010
    os.register_at_fork(after_in_child=_reset_sigterm_in_child)


def _run_dataloader_worker(
    numbers: list[signal.Signals], worker_loop: Callable[..., None], *arguments: Any, **options: Any
) -> None:
    def answer_signals() -> None:
        parent = parent_process()
        while (received := signal.sigwaitinfo(numbers)).si_pid != (parent and parent.pid):
            _record_signal(received.si_signo, None)
        os._exit(0)  # the loader itself ends its workers with TERM

    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    threading.Thread(target=answer_signals, name="resurge-signals", daemon=True).start()
    worker_loop(*arguments, **options)


def _reset_sigterm_in_child() -> None:
    """Let TERM end a forked child, since `multiprocessing` ends its children that way."""
    if _is_ours(signal.SIGTERM):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
