"""Collects a hung worker's stack, from py-spy or else faulthandler, and its flight recorder."""

import json
import os
import re
import shutil
import socket
import subprocess
import sysconfig
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from multiprocessing.connection import wait
from pathlib import Path

import msgspec

from ckpt.diagnosis.hangs import NO_ANSWER, CollectiveCall
from ckpt.launcher.workers import entrypoint

_TIMEOUT_SECONDS = 5
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')

Frames = list[tuple[str, int | str, str]]  # each with its file, line and function


def read_flight_recorders(channels: Sequence[socket.socket]) -> list[list[CollectiveCall] | None]:
    """Ask workers for their collectives. One that holds the GIL cannot answer, and gets None."""
    for channel in channels:
        while _receive(channel, 0) is not None:  # a late answer to an earlier request
            pass
        with suppress(BlockingIOError):
            channel.send(b"?", socket.MSG_DONTWAIT)
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    return [_receive(channel, max(deadline - time.monotonic(), 0)) for channel in channels]


def _receive(channel: socket.socket, timeout: float) -> list[CollectiveCall] | None:
    if not wait([channel], timeout):
        return None
    return msgspec.json.decode(channel.recv(entrypoint.MAX_DUMP_BYTES), type=list[CollectiveCall])


def stack_of(pid: int, dump_file: int, *, can_answer: bool) -> str:
    """Return a worker's main stack, from its innermost frame out to the script."""
    frames = _ask_py_spy(pid) or (_ask_faulthandler(pid, dump_file) if can_answer else [])
    in_script = takewhile(lambda frame: "ckpt/launcher/workers/entrypoint" not in frame[0], frames)
    lines = (f"{name} ({_short_path(file)}:{line})" for file, line, name in in_script)
    return "\n".join(lines) or NO_ANSWER


def _ask_py_spy(pid: int) -> Frames:
    search_path = f"{sysconfig.get_path('scripts')}:{os.environ.get('PATH', '')}"
    if not (program := shutil.which("py-spy", path=search_path)):
        return []
    command = [program, "dump", "--json", "--nonblocking", "--full-filenames", f"--pid={pid}"]
    with suppress(OSError, subprocess.SubprocessError, ValueError, LookupError):
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS)
        threads = json.loads(done.stdout)
        main = next((t for t in threads if t["thread_name"] == "MainThread"), threads[-1])
        return [(frame["filename"], frame["line"], frame["name"]) for frame in main["frames"]]
    return []


def _ask_faulthandler(pid: int, dump_file: int) -> Frames:
    start, text = os.fstat(dump_file).st_size, b""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with suppress(ProcessLookupError):
        os.kill(pid, entrypoint.DUMP_SIGNAL)
        while time.monotonic() < deadline:
            time.sleep(0.05)
            before, text = text, os.pread(dump_file, 1 << 20, start)
            if text and text == before:
                break
    main_thread = text.decode(errors="replace").strip().rpartition("\n\n")[2]  # it is the oldest
    return _FRAME.findall(main_thread)


def _short_path(file: str) -> str:
    return re.sub(r"^.*/(site|dist)-packages/", "", file).removeprefix(f"{Path.cwd()}/")
