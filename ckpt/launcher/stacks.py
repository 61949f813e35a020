"""Where a worker's main thread is: from py-spy if it is there, else from faulthandler."""

import json
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

from ckpt.diagnosis.hangs import NO_ANSWER

# Nobody else uses a real-time signal from the middle of the range.
DUMP_SIGNAL = signal.SIGRTMIN + 11
_SECONDS = 5
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')

Frames = list[tuple[str, int | str, str]]


def stack_of(pid: int, dump_file: int, *, can_answer: bool) -> str:
    """The innermost frame comes first, and none is from below the script."""
    frames = _ask_py_spy(pid) or (_ask_faulthandler(pid, dump_file) if can_answer else [])
    cut = next(
        (i for i, frame in enumerate(frames) if "ckpt/launcher/worker_main" in frame[0]),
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
