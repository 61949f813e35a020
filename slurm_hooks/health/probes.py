"""Takes readings in child processes that can be abandoned, and runs scripts and tools in them.

A faulty GPU or a dead mount can block a process where even SIGKILL does not reach it.
"""

import fcntl
import math
import os
import select
import shlex
import shutil
import signal
import subprocess
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Action, Finding, Verdict, verdict_of
from slurm_hooks.core.processes import memory_file
from slurm_hooks.health.file_systems import Mount
from slurm_hooks.health.gpus import GpuReading
from slurm_hooks.health.infiniband import Ports

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MAX_OUTPUT = 4 << 20
_NAGIOS = {0: Action.IGNORE, 1: Action.WARN, 2: Action.DRAIN}
_TICK_SECONDS = 0.1
_TERM_GRACE_SECONDS = 1  # on TERM, dcgmi stops its tests in the host engine


class Measurement(msgspec.Struct, frozen=True, tag=True):
    """Numbers from preflight that mean something only beside those of other nodes."""

    subject: str
    values: dict[str, float]
    model: str = ""


Reading = Finding | GpuReading | Ports | Mount | Measurement
# Called several times a second while probes run. Returning False abandons them.
OnIdle = Callable[[], bool]


class Probe(NamedTuple):
    """A function that takes readings, to be run in a child process with a timeout."""

    subject: str
    check: str
    read: Callable[[], Sequence[Reading]]
    timeout: float
    # What it means if the probe keeps timing out
    action: Action = Action.WARN
    min_duration: float = 0
    cause: Cause = Cause.GPU_FAULT

    def timed_out(self) -> Finding:
        """Return the finding for a probe that gave no answer in time."""
        what = self.subject, self.check, f"no answer in {self.timeout:g} s", ""
        return Finding(Verdict.COULD_NOT_CHECK, *what, self.action, self.min_duration, self.cause)

    def failure(self, problem: str) -> Finding:
        """Return the finding for a probe that crashed, which only warns."""
        what = self.subject, self.check, f"the probe failed: {problem}"
        return Finding(Verdict.COULD_NOT_CHECK, *what, action=Action.WARN, cause=self.cause)


def collect(
    probes: Sequence[Probe], lock_dir: Path | None, on_idle: OnIdle = lambda: True
) -> list[Reading]:
    """Run the probes in parallel, and return their readings.

    Probes of one name queue up behind a lock in `lock_dir`, so at most one of them is ever stuck.
    """
    children = [_ProbeProcess(probe, lock_dir) for probe in probes]
    try:
        while (waiting := [child for child in children if child.is_awaited]) and on_idle():
            for child in select.select(waiting, [], [], _TICK_SECONDS)[0]:
                child.read_pipe()
    finally:
        for child in children:
            child.end()
    return [reading for child in children for reading in child.readings()]


class ProgramResult(NamedTuple):
    """A program's exit code, and its stdout and stderr together."""

    exit_code: int
    output: str


def is_installed(command: str) -> bool:
    """Return whether the command's program is on the PATH that `run_program` uses."""
    return shutil.which(shlex.split(command)[0], path=_SYSTEM_PATH) is not None


def run_program(command: str, node: str) -> ProgramResult:
    """Run a command from within a probe, with the same environment under a hook as the agent."""
    kept = {name: os.environ[name] for name in ("SLURM_CONF",) if name in os.environ}
    # A file, since a child that it leaves behind would keep a pipe open.
    with os.fdopen(memory_file("output"), "rb") as output:
        try:
            exit_code = subprocess.call(
                shlex.split(command),
                env=kept | {"PATH": _SYSTEM_PATH, "SLURMD_NODENAME": node},
                stdout=output,
                stderr=output,
                cwd="/",
                close_fds=False,  # it holds the probe's lock for as long as it is stuck
            )
        except OSError as error:
            return ProgramResult(127, f"cannot run {shlex.split(command)[0]}: {error.strerror}")
        text = os.pread(output.fileno(), _MAX_OUTPUT, 0).decode(errors="replace")
        return ProgramResult(exit_code, text)


def script_name(command: str) -> str:
    """Return a script's name in findings: its command without the directory."""
    program, *arguments = shlex.split(command)
    return shlex.join([Path(program).name, *arguments])


def judge_script(command: str, result: ProgramResult) -> Finding:
    """Judge by Nagios's convention: the exit code, and the first line up to a bar."""
    first_line = result.output.strip().partition("\n")[0].partition("|")[0]
    action = _NAGIOS.get(result.exit_code)
    return Finding(
        verdict_of(action) if action else Verdict.COULD_NOT_CHECK,
        "script",
        script_name(command),
        one_line(first_line)[:200] or f"exit code {result.exit_code}",
        action=action or Action.WARN,
        cause=Cause.NODE_FAILURE,
    )


class _ProbeProcess:
    """The parent's handle on one forked probe, which answers with one line of JSON."""

    def __init__(self, probe: Probe, lock_dir: Path | None) -> None:
        self._probe, self._deadline = probe, time.monotonic() + probe.timeout
        self._answer, self._has_exited = b"", False
        self._pipe, writer = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            name = zlib.crc32(f"{probe.subject} {probe.check}".encode(errors="replace"))
            _child_main(probe, writer, lock_dir and lock_dir / f"probe-{name:08x}.lock")
        with suppress(OSError):
            os.setpgid(self._pid, self._pid)
        os.close(writer)

    def fileno(self) -> int:
        return self._pipe

    @property
    def is_awaited(self) -> bool:
        if self._has_answered or self._has_exited:
            return False
        # An answer may have come in time while we were busy.
        return time.monotonic() < self._deadline or bool(select.select([self], [], [], 0)[0])

    @property
    def _has_answered(self) -> bool:
        return self._answer.endswith(b"\n")

    def read_pipe(self) -> None:
        part = os.read(self._pipe, 1 << 16)
        self._answer, self._has_exited = self._answer + part, not part

    def end(self) -> None:
        with suppress(OSError):
            if not self._has_answered:
                os.killpg(self._pid, signal.SIGTERM)
                select.select([self], [], [], _TERM_GRACE_SECONDS)
            os.killpg(self._pid, signal.SIGKILL)
        os.close(self._pipe)

    def readings(self) -> list[Reading]:
        if self._has_answered:
            return msgspec.json.decode(self._answer, type=list[Reading])
        return [self._probe.failure("it crashed") if self._has_exited else self._probe.timed_out()]


def _child_main(probe: Probe, writer: int, lock: Path | None) -> NoReturn:
    try:
        os.setpgid(0, 0)
        for number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(math.ceil(probe.timeout) + 60)  # in case nobody is left to end it
        # Slurm waits for whoever holds a hook's output open, and others for our parent's locks.
        null = os.open(os.devnull, os.O_RDWR)
        for source, target in ((null, 0), (null, 1), (null, 2), (writer, 3)):
            os.dup2(source, target)
        os.set_inheritable(3, True)
        _close_descriptors_above(3)
        try:
            may_run = not lock or _acquire_lock(lock, probe)
            answer = msgspec.json.encode(probe.read() if may_run else [probe.timed_out()])
        except Exception as error:
            answer = msgspec.json.encode([probe.failure(one_line(repr(error)))])
        with os.fdopen(3, "wb") as pipe:
            pipe.write(answer + b"\n")
    finally:
        os._exit(0)


def _close_descriptors_above(last: int) -> None:
    """Close only those that are open: `os.closerange` may try each of a billion."""
    for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        if descriptor > last:
            with suppress(OSError):  # the listing's own
                os.close(descriptor)


def _acquire_lock(path: Path, probe: Probe) -> bool:
    """Wait for the lock. Return False if an earlier probe has been stuck for the whole timeout."""
    try:
        lock = os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)
    except OSError:
        return True  # run by a user, who cannot write in node.run_dir
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if time.time() - os.fstat(lock).st_mtime > probe.timeout and os.fstat(lock).st_size:
            return False
        fcntl.flock(lock, fcntl.LOCK_EX)
    os.pwrite(lock, b".", 0)
    os.set_inheritable(lock, True)
    return True
