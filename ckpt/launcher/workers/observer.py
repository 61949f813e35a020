"""Observes an unchanged script, to tell a long evaluation, compile or save from a hang.

`MainThreadSampler` runs inside the worker, and `ProcessActivity` in its launcher, which needs no
GIL. ckpt/training/step_observer.py counts the optimizer's steps.
"""

import atexit
import gc
import os
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import psutil

from ckpt.ipc import WorkerActivity, own_status_block
from slurm_hooks.core.log import log

_SAMPLES_PER_TIMEOUT = 20
_MIN_SAMPLE_SECONDS, _MAX_SAMPLE_SECONDS = 0.05, 1
# Calls that can stay on one line for long. Those that only run compiled code are not among them.
_LONG_CALLS = {
    WorkerActivity.PHASE: re.compile(
        r"/(torch/(_dynamo/convert_frame|_inductor/compile_fx|utils/cpp_extension)\.py"
        r"|triton/(compiler/|runtime/autotuner\.py))"
    ),
    WorkerActivity.SAVING: re.compile(
        r"/(torch/(serialization\.py|distributed/checkpoint/)|safetensors/)"
    ),
}
_OUR_OWN_WAITS = "/ckpt/training/"

# A hint needs imports that took this long, and names the packages with this share of them.
_MIN_IMPORT_SECONDS, _MIN_IMPORT_SHARE = 1, 0.05
_MAX_STARTUP_SECONDS = 600
_NOT_PRELOADABLE = ("__main__", "resurge.", "ckpt.")

# Less than these is what loggers and trackers do in the background of a hung job.
_MIN_BYTES_PER_SECOND = 1 << 20
_MIN_CORES_OF_CHILDREN = 0.2
_MIN_CORES_OF_LOOP = 0.05


def sample_seconds(hang_timeout: float) -> float:
    """Return the time between two looks at a worker that finishes no steps."""
    seconds = hang_timeout / _SAMPLES_PER_TIMEOUT or _MAX_SAMPLE_SECONDS
    return min(max(seconds, _MIN_SAMPLE_SECONDS), _MAX_SAMPLE_SECONDS)


class MainThreadSampler:
    """Sends a heartbeat when the main thread has moved on, or a collective has been called.

    The main thread constructs it, and another one runs it.
    """

    def __init__(self) -> None:
        self._status, self._main = own_status_block(), threading.get_ident()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._cpu_clock, self._cpu_seconds = time.pthread_getcpuclockid(self._main), 0.0
        self._busy_calls = 0
        atexit.register(self._stop)

    def run(self) -> None:
        """Sample until the process exits. It does nothing while steps come in quick succession."""
        status, heartbeats, position = self._status, 0, None
        if status.restarts == 1 and status.is_warm and os.environ["RANK"] == "0":
            self._time_imports()
        while status.is_observed:
            time.sleep(sample_seconds(status.hang_timeout))
            if status.heartbeat_count == heartbeats:
                with self._lock:
                    previous, position = position, self._position()
                if position != previous:
                    status.heartbeat_count += 1
            else:
                status.long_call = WorkerActivity.UNKNOWN
            heartbeats = status.heartbeat_count

    def _stop(self) -> None:
        """Keep the sampler out of torch's C++, where Python's shutdown would abort the process."""
        if os.getpid() == self._pid:
            self._lock.acquire(timeout=1)

    def _position(self) -> object:
        """Publish whether a long call is under way, and return where the script is."""
        frames = _current_frames()
        files = {frame.f_code.co_filename for top in frames.values() for frame in _walk(top)}
        found = (kind for kind, pattern in _LONG_CALLS.items() if any(map(pattern.search, files)))
        self._status.long_call = next(found, WorkerActivity.UNKNOWN)
        stack = [(frame.f_code, frame.f_lasti) for frame in _walk(frames.get(self._main))]
        if stack and _OUR_OWN_WAITS in stack[0][0].co_filename:  # they poll
            return None
        if stack:
            self._count_busy_call(frames[self._main])
        return stack, self._busy_calls, _collectives_called()

    def _count_busy_call(self, frame: FrameType) -> None:
        """Notice a loop that is always caught on its slowest line, since each call is a new frame.

        A loop that only polls, as a loader does for a stuck worker, uses too little CPU to count.
        """
        before, self._cpu_seconds = self._cpu_seconds, time.clock_gettime(self._cpu_clock)
        least = _MIN_CORES_OF_LOOP * sample_seconds(self._status.hang_timeout)
        if frame.f_trace is None:  # a reference to the frame would keep its tensors alive
            frame.f_trace = _seen
            self._busy_calls += self._cpu_seconds - before > least

    def _time_imports(self) -> None:
        """Log the --preload that would have spared most of this restart, if there is one."""
        seconds, began = defaultdict[str, float](float), time.monotonic()
        sampled_at = began
        while not self._status.steps and sampled_at < began + _MAX_STARTUP_SECONDS:
            time.sleep(_MIN_SAMPLE_SECONDS)
            package, now = _package_being_imported(self._main), time.monotonic()
            seconds[package] += now - sampled_at
            sampled_at = now
        seconds.pop("", None)
        imports, total = sum(seconds.values()), sampled_at - began
        if imports > max(total / 2, _MIN_IMPORT_SECONDS):
            slow = [name for name, share in seconds.items() if share > imports * _MIN_IMPORT_SHARE]
            log.info(
                "imports took %.1f s of this restart's %.1f s; `--preload %s` does them only once",
                imports,
                total,
                ",".join(slow),
            )


def _seen(*_: object) -> None:
    """Mark a frame as its trace function, which nothing calls unless a debugger is tracing."""


def _current_frames() -> dict[int, FrameType]:
    # A collection inside this call can deadlock Python 3.11.
    was_enabled = gc.isenabled()
    gc.disable()
    frames = sys._current_frames()
    if was_enabled:
        gc.enable()
    return frames


def _walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _collectives_called() -> int:
    count = 0
    with suppress(Exception):  # torch is not imported yet, or a group has just been destroyed
        for group in list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map):
            count += group._get_sequence_number_for_group()
    return count


def _package_being_imported(thread: int) -> str:
    """Return the outermost installed package that a thread is importing, or an empty text."""
    for frame in reversed([*_walk(_current_frames().get(thread))]):
        code, name = frame.f_code, str(frame.f_globals.get("__name__"))
        is_installed = re.search("/(site|dist)-packages/", code.co_filename)
        if code.co_name == "<module>" and is_installed and not name.startswith(_NOT_PRELOADABLE):
            return name.partition(".")[0]
    return ""


class _Counters(NamedTuple):
    time: float
    main_thread_bytes: int  # read and written, which includes its output
    all_bytes: int
    seconds_of_children: float  # on a CPU, or waiting for one


class ProcessActivity:
    """Tells from /proc whether one worker prints, does I/O, or waits for busy children."""

    def __init__(self, hang_timeout: float) -> None:
        self._interval = hang_timeout / _SAMPLES_PER_TIMEOUT
        self._last = _Counters(0, 0, 0, 0)

    def poll(self, pid: int, idle_seconds: float, now: float) -> bool:
        """Return whether it has been active. That is looked up only once it has seemed idle."""
        if not 0 < self._interval < min(idle_seconds, now - self._last.time):
            return False
        try:
            old, self._last = self._last, _read_counters(pid, now)
        except (OSError, psutil.Error):  # it has exited, or the kernel keeps no such counters
            return False
        new, seconds = self._last, now - old.time
        return (
            new.main_thread_bytes != old.main_thread_bytes
            or new.all_bytes - old.all_bytes > seconds * _MIN_BYTES_PER_SECOND
            or new.seconds_of_children - old.seconds_of_children > seconds * _MIN_CORES_OF_CHILDREN
        )


def _read_counters(pid: int, now: float) -> _Counters:
    def transferred(path: str) -> int:
        return sum(map(int, re.findall(r"[rw]char: (\d+)", Path(path).read_text())))

    worker = psutil.Process(pid)
    seconds = sum(worker.cpu_times()[2:4])  # of those that have exited
    for child in worker.children(recursive=True):
        with suppress(psutil.Error, OSError):
            seconds += sum(child.cpu_times()[:4])
            # On a crowded node, a busy child spends most of its time waiting for a CPU.
            seconds += int(Path(f"/proc/{child.pid}/schedstat").read_text().split()[1]) / 1e9
    main_thread = transferred(f"/proc/{pid}/task/{pid}/io")
    return _Counters(now, main_thread, transferred(f"/proc/{pid}/io"), seconds)
