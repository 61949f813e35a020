"""The memory that a worker shares with its launcher: a few bytes, and the snapshots' buffers."""

import ctypes
import functools
import mmap
import os
import signal
from enum import IntEnum
from types import FrameType
from typing import Any

from ckpt.store.buffer import Buffer

LEAVE_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
DESCRIPTOR_VARIABLE = "RESURGE_SLOT"
BUFFERS_VARIABLE = "RESURGE_BUFFERS"  # those of the whole node, beginning with this worker's own
BUFFERS_PER_WORKER = 2
ERROR_BYTES = 4000

_borrowed: list[Buffer] = []


class Phase(IntEnum):
    STARTING = 0  # the script has made no Checkpointer, so far or at all
    TRAINING = 1
    LEFT = 2  # it saved, as it was asked to, and is exiting


class Slot(ctypes.Structure):
    _fields_ = (
        ("step", ctypes.c_int64),
        ("phase", ctypes.c_uint8),
        ("signal", ctypes.c_uint8),  # the last of LEAVE_SIGNALS that this process received
        ("leave", ctypes.c_bool),  # written by the launcher; all else by the worker
        ("is_final", ctypes.c_bool),  # the error is one that another attempt would not mend
        ("failed_at", ctypes.c_double),
        ("error", ctypes.c_char * (ERROR_BYTES + 1)),
    )


def map_slot(descriptor: int) -> Slot:
    return Slot.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(Slot)))


@functools.cache
def own_slot() -> Slot:
    """This process's slot. Without a launcher, nobody is at the other end."""
    return map_slot(int(os.environ.pop(DESCRIPTOR_VARIABLE, -1)))


@functools.cache
def node_buffers() -> list[Buffer]:
    return [Buffer(int(number)) for number in os.environ.pop(BUFFERS_VARIABLE, "").split()]


def borrow_buffers() -> list[Buffer]:
    """This worker's buffers, unless it has no launcher, or another Checkpointer has them."""
    lent = [] if _borrowed else node_buffers()[:BUFFERS_PER_WORKER]
    _borrowed.extend(lent)
    return lent


def return_buffers(lent: list[Buffer]) -> None:
    if lent:
        _borrowed.clear()


def listen_for_signals() -> dict[signal.Signals, Any]:
    """Turn USR1 and TERM into a flag, and return the handlers that they had before."""
    own_slot()
    node_buffers()
    return {number: signal.signal(number, _set_flag) for number in LEAVE_SIGNALS}


def is_ours(handler: object) -> bool:
    return handler is _set_flag


def _set_flag(number: int, _frame: FrameType | None) -> None:
    own_slot().signal = number


def _let_children_be_terminated() -> None:
    """multiprocessing ends its children with TERM, which is no request to the job."""
    if is_ours(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_let_children_be_terminated)
