"""The memory that a worker shares with its launcher: a few bytes, and the snapshots' buffers."""

import ctypes
import functools
import mmap
import os
from enum import IntEnum
from pathlib import Path

from ckpt.store.buffer import SnapshotBuffer

DESCRIPTOR_VARIABLE = "RESURGE_SLOT"
BUFFERS_VARIABLE = "RESURGE_BUFFERS"  # those of the whole node, beginning with this worker's own
BUFFERS_PER_WORKER = 2

_borrowed: list[SnapshotBuffer] = []


class WorkerPhase(IntEnum):
    UNKNOWN = 0  # the script has made no Checkpointer, so far or at all
    TRAINING = 1
    SAVING = 2  # or restoring
    PHASE = 3
    CLOSED = 4
    LEFT = 5  # it saved, as it was asked to, and is exiting

    @property
    def is_open(self) -> bool:
        """Whether there is a Checkpointer to answer a request."""
        return WorkerPhase.UNKNOWN < self < WorkerPhase.CLOSED


class WorkerStatusBlock(ctypes.Structure):
    _fields_ = (
        # From the launcher
        ("restarts", ctypes.c_int64),
        ("leave", ctypes.c_bool),
        ("on_hold", ctypes.c_bool),  # the last workers' snapshot is still being written out
        ("must_resume", ctypes.c_bool),  # they left a checkpoint
        ("is_short_of_memory", ctypes.c_bool),  # an OOM kill, while there were snapshots
        # From the worker's parent
        ("pid", ctypes.c_int64),
        ("exit_code", ctypes.c_int64),
        ("exited_at", ctypes.c_double),
        # From the worker, for those that follow it
        ("needs_cold_start", ctypes.c_bool),
        # From the worker: its progress
        ("activity", ctypes.c_uint8),
        ("in_tail", ctypes.c_bool),  # of an epoch
        ("signal", ctypes.c_uint8),  # the last request to leave that it received
        ("beats", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("saved_step", ctypes.c_int64),  # on rank 0; -1 for none
        ("steps", ctypes.c_int64),  # those of this process
        ("seconds", ctypes.c_double),  # since the end of the first
        ("waited", ctypes.c_double),  # the part of them that was not its own work
        ("saving", ctypes.c_double),  # the part of them for which saves stalled it
        ("stepped_at", ctypes.c_double),  # the end of the last
        ("save_cost", ctypes.c_double),  # of the last durable save
        ("flops_per_step", ctypes.c_double),
        ("device", ctypes.c_char * 100),
        ("phase", ctypes.c_char * 100),
        # and its exception
        ("failed_at", ctypes.c_double),
        ("is_final", ctypes.c_bool),  # one of Resurge's own errors, which no new start would mend
        ("clue", ctypes.c_char * 200),  # its cause, as JSON
        ("origin", ctypes.c_char * 400),  # its type and line; empty for Resurge's own errors
        ("error", ctypes.c_char * 4000),
        ("traceback", ctypes.c_char * 8000),
    )

    def write(self, field: str, text: str) -> None:
        """As much as fits."""
        setattr(
            self, field, text.encode(errors="replace")[: getattr(WorkerStatusBlock, field).size]
        )

    def read(self, field: str) -> str:
        return str(getattr(self, field), errors="replace")


def map_status_block(descriptor: int) -> WorkerStatusBlock:
    return WorkerStatusBlock.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(WorkerStatusBlock)))


@functools.cache
def own_status_block() -> WorkerStatusBlock:
    """This process's slot. Without a launcher, nobody is at the other end."""
    return map_status_block(next(iter(_inherited(DESCRIPTOR_VARIABLE)), -1))


@functools.cache
def node_buffers() -> list[SnapshotBuffer]:
    return [SnapshotBuffer(descriptor) for descriptor in _inherited(BUFFERS_VARIABLE)]


def borrow_buffers() -> list[SnapshotBuffer]:
    """This worker's buffers, unless it has no launcher, or another Checkpointer has them."""
    lent = [] if _borrowed else node_buffers()[:BUFFERS_PER_WORKER]
    _borrowed.extend(lent)
    return lent


def return_buffers(lent: list[SnapshotBuffer]) -> None:
    if lent:
        _borrowed.clear()


def _inherited(variable: str) -> list[int]:
    """A wrapper that --no-python started may have closed them, and their numbers been reused."""
    numbers = os.environ.pop(variable, "").split()
    targets = (Path("/proc/self/fd", number).resolve() for number in numbers)
    are_ours = all(target.name.startswith("memfd:resurge-") for target in targets)
    return list(map(int, numbers)) if are_ours else []
