"""Where a worker's main thread is: from py-spy if it is there, else from faulthandler.

Getting torch's flight recorder out of a worker whose main thread is stuck.
"""

import _thread
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ckpt.diagnosis.hangs import NO_ANSWER, CollectiveCall, summarize_dumps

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


def request(channels: Sequence[socket.socket]) -> list[list[CollectiveCall] | None]:
    """In the launcher. None stands for a worker that does not answer, as one that holds the GIL."""
    for channel in channels:
        while _answer(channel, 0) is not None:  # late, to an earlier request
            pass
        with suppress(BlockingIOError):
            channel.send(b"?", socket.MSG_DONTWAIT)
    deadline = time.monotonic() + _DUMP_TIMEOUT_SECONDS
    return [_answer(channel, max(deadline - time.monotonic(), 0)) for channel in channels]


def _answer(channel: socket.socket, seconds: float) -> list[CollectiveCall] | None:
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    if not poll.poll(seconds * 1000):
        return None
    return msgspec.json.decode(channel.recv(_MAX_ANSWER), type=list[CollectiveCall])


def _serve(descriptor: int) -> None:
    with suppress(OSError):  # the script has closed it
        while os.read(descriptor, 1):
            c10d, calls = sys.modules.get("torch._C._distributed_c10d"), []
            with suppress(Exception):  # the dumps' format is torch's to change
                calls = summarize_dumps(
                    getattr(c10d, name)() for name in _DUMPS if hasattr(c10d, name)
                )
            answer = msgspec.json.encode(calls)
            os.write(descriptor, answer if len(answer) <= _MAX_ANSWER else b"[]")


# Nobody else uses a real-time signal from the middle of the range.
DUMP_SIGNAL = signal.SIGRTMIN + 11
_SECONDS = 5
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')

Frames = list[tuple[str, int | str, str]]


def stack_of(pid: int, dump_file: int, *, can_answer: bool) -> str:
    """The innermost frame comes first, and none is from below the script."""
    frames = _ask_py_spy(pid) or (_ask_faulthandler(pid, dump_file) if can_answer else [])
    cut = next(
        (i for i, frame in enumerate(frames) if "ckpt/launcher/workers/entrypoint" in frame[0]),
        len(frames),
    )
    lines = (f"{name} ({_short(file)}:{line})" for file, line, name in frames[:cut])
    return "\n".join(lines) or NO_ANSWER


def _ask_py_spy(pid: int) -> Frames:
    folders = f"{sysconfig.get_path('scripts')}:{os.environ.get('PATH', '')}"
    if not (program := shutil.which("py-spy", path=folders)):
        return []
    command = [program, "dump", "--json", "--nonblocking", "--full-filenames", f"--pid={pid}"]
    with suppress(OSError, subprocess.SubprocessError, ValueError, LookupError):
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=_SECONDS).stdout)
        main = next((t for t in threads if t["thread_name"] == "MainThread"), threads[-1])
        return [(frame["filename"], frame["line"], frame["name"]) for frame in main["frames"]]
    return []


def _ask_faulthandler(pid: int, dump_file: int) -> Frames:
    start, text, deadline = os.fstat(dump_file).st_size, b"", time.monotonic() + _SECONDS
    with suppress(ProcessLookupError):
        os.kill(pid, DUMP_SIGNAL)
        while time.monotonic() < deadline:
            time.sleep(0.05)
            before, text = text, os.pread(dump_file, 1 << 20, start)
            if text and text == before:
                break
    main_thread = text.decode(errors="replace").strip().rpartition("\n\n")[2]  # it is the oldest
    return _FRAME.findall(main_thread)


def _short(file: str) -> str:
    return re.sub(r"^.*/(site|dist)-packages/", "", file).removeprefix(f"{Path.cwd()}/")
