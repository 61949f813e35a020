"""Taking readings in children that can be abandoned.

A sick GPU or a dead mount can block a process where even SIGKILL does not reach it.

Running other people's programs from within a probe: a site's scripts, and vendors' tools.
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
from typing import Any, NamedTuple, NoReturn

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


class ProgramResult(NamedTuple):
    exit_code: int
    output: str


def is_installed(command: str) -> bool:
    return shutil.which(shlex.split(command)[0], path=_SYSTEM_PATH) is not None


def run_program(command: str, node: str) -> ProgramResult:
    """With the same environment under a hook, which has none, as under the agent."""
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
        return ProgramResult(
            exit_code, os.pread(output.fileno(), _MAX_OUTPUT, 0).decode(errors="replace")
        )


def script_name(command: str) -> str:
    program, *arguments = shlex.split(command)
    return shlex.join([Path(program).name, *arguments])


def judge_script(command: str, result: ProgramResult) -> Finding:
    """By Nagios's convention: a line of text, and figures after a bar."""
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


class Measurement(msgspec.Struct, frozen=True, tag=True):
    """Figures that mean something only beside those of other nodes."""

    subject: str
    values: dict[str, float]
    model: str = ""


Reading = Finding | GpuReading | Ports | Mount | Measurement
# Called several times a second while probes are out. False abandons them.
Meanwhile = Callable[[], bool]

_TICK_SECONDS = 0.1
_TERM_GRACE_SECONDS = 1  # on TERM, dcgmi stops its tests in the host engine


class Probe(NamedTuple):
    subject: str
    check: str
    read: Callable[[], Sequence[Reading]]
    timeout: float
    # What a lasting silence means
    action: Action = Action.WARN
    min_duration: float = 0
    cause: Cause = Cause.GPU_FAULT

    def no_answer(self, how: str) -> Finding:
        what = self.subject, self.check, how, ""
        return Finding(Verdict.COULD_NOT_CHECK, *what, self.action, self.min_duration, self.cause)

    def failure(self, how: str) -> Finding:
        return self._replace(action=Action.WARN, min_duration=0).no_answer(
            f"the probe failed: {how}"
        )


def collect(
    probes: Sequence[Probe], lock_dir: Path | None, on_idle: Meanwhile = lambda: True
) -> list[Reading]:
    """All at once. Those of one name queue up behind a lock, so at most one is ever stuck."""
    children = [_ProbeProcess(probe, lock_dir) for probe in probes]
    try:
        while (waiting := [child for child in children if child.is_awaited]) and on_idle():
            for child in select.select(waiting, [], [], _TICK_SECONDS)[0]:
                child.listen()
    finally:
        for child in children:
            child.end()
    return [reading for child in children for reading in child.readings()]


class _ProbeProcess:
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

    def listen(self) -> None:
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
        return [self._probe.failure("it crashed") if self._has_exited else _silence(self._probe)]


def _silence(probe: Probe) -> Finding:
    return probe.no_answer(f"no answer in {probe.timeout:g} s")


def _child_main(probe: Probe, writer: int, lock: Path | None) -> NoReturn:
    try:
        os.setpgid(0, 0)
        for number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(math.ceil(probe.timeout) + 60)  # in case that nobody is left to end it
        # Slurm waits for whoever holds a hook's output open, and others for our parent's locks.
        null = os.open(os.devnull, os.O_RDWR)
        for source, target in ((null, 0), (null, 1), (null, 2), (writer, 3)):
            os.dup2(source, target)
        os.set_inheritable(3, True)
        os.closerange(4, os.sysconf("SC_OPEN_MAX"))
        readings: Any
        try:
            readings = msgspec.json.encode(
                probe.read() if not lock or _acquire_lock(lock, probe) else [_silence(probe)]
            )
        except Exception as error:
            readings = msgspec.json.encode([probe.failure(one_line(repr(error)))])
        with os.fdopen(3, "wb") as pipe:
            pipe.write(readings + b"\n")
    finally:
        os._exit(0)


def _acquire_lock(path: Path, probe: Probe) -> bool:
    """False if an earlier probe has been stuck for the whole of the timeout."""
    try:
        lock = os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)
    except OSError:
        return True  # a user, who only looks
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if time.time() - os.fstat(lock).st_mtime > probe.timeout and os.fstat(lock).st_size:
            return False
        fcntl.flock(lock, fcntl.LOCK_EX)
    os.pwrite(lock, b".", 0)
    os.set_inheritable(lock, True)
    return True
