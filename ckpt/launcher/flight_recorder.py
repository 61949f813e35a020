"""Getting torch's flight recorder out of a worker whose main thread is stuck."""

import _thread
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from ckpt.diagnosis.flight_recorder import Call, summarize

_DUMP_TIMEOUT_SECONDS = 5
_MAX_ANSWER = 1 << 17
# A torch that lacks them has no recorder for that backend; gloo's came with 2.8.
_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")


def open_channel() -> tuple[socket.socket, socket.socket]:
    """The launcher's end, and the end for one worker and those that follow it."""
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def answer_requests(descriptor: int) -> None:
    """In the worker. The thread is unknown to `threading`, and takes none of the signals."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _thread.start_new_thread(_serve, (descriptor,))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def request(channels: Sequence[socket.socket]) -> list[list[Call] | None]:
    """In the launcher. None stands for a worker that does not answer, as one that holds the GIL."""
    for channel in channels:
        while _answer(channel, 0) is not None:  # late, to an earlier request
            pass
        with suppress(BlockingIOError):
            channel.send(b"?", socket.MSG_DONTWAIT)
    deadline = time.monotonic() + _DUMP_TIMEOUT_SECONDS
    return [_answer(channel, max(deadline - time.monotonic(), 0)) for channel in channels]


def _answer(channel: socket.socket, seconds: float) -> list[Call] | None:
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    if not poll.poll(seconds * 1000):
        return None
    return msgspec.json.decode(channel.recv(_MAX_ANSWER), type=list[Call])


def _serve(descriptor: int) -> None:
    with suppress(OSError):  # the script has closed it
        while os.read(descriptor, 1):
            c10d, calls = sys.modules.get("torch._C._distributed_c10d"), []
            with suppress(Exception):  # the dumps' format is torch's to change
                calls = summarize(getattr(c10d, name)() for name in _DUMPS if hasattr(c10d, name))
            answer = msgspec.json.encode(calls)
            os.write(descriptor, answer if len(answer) <= _MAX_ANSWER else b"[]")
