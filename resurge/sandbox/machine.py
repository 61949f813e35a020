"""Simulates a host with a supervisor process, under which the host's daemons and jobs all run.

The supervisor is a subreaper, so powering it off kills all that it started, and nothing else.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from slurm_hooks.core.processes import adopt_orphans, kill_descendants, reap_children

Daemons = Mapping[str, Sequence[str]]  # the command line of each, by name

_KILL_SECONDS = 20
_SIGNALS = {signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD}


@dataclass(frozen=True)
class Machine:
    """Controls one supervisor, which is found by the pid file in `folder`."""

    folder: Path

    def power_on(self, daemons: Daemons, environment: Mapping[str, str]) -> None:
        """Start the supervisor and its daemons. Each logs to `<its name>.log` in `folder`."""
        power_on_all({str(self.folder.absolute()): daemons}, environment)

    def power_off(self) -> None:
        """Kill everything on the machine, and wait until it is gone."""
        if process := self._supervisor():
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            while self._supervisor():
                time.sleep(0.02)

    def restart(self) -> None:
        """Kill everything on it, the caller included, and start its daemons again."""
        if process := self._supervisor():
            process.send_signal(signal.SIGHUP)

    @property
    def is_on(self) -> bool:
        """Return whether the supervisor is running."""
        return self._supervisor() is not None

    def processes(self) -> list[psutil.Process]:
        """Return every process on the machine but the supervisor."""
        process = self._supervisor()
        return process.children(recursive=True) if process else []

    def _supervisor(self) -> psutil.Process | None:
        with suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            pid, started = (self.folder / "pid").read_text().split()
            if _start_time(int(pid)) == started:  # else the pid has passed to another process
                return psutil.Process(int(pid))
        return None


def power_on_all(machines: Mapping[str, Daemons], environment: Mapping[str, str]) -> None:
    """Power on the machine in each directory, with one start of Python for all of them."""
    argv = [sys.executable, "-m", __name__, json.dumps(machines)]
    subprocess.run(argv, cwd="/", env=environment, stdin=subprocess.DEVNULL, check=True)


def _start_time(pid: int) -> str | None:
    """Return the start in ticks since boot, which no clock change moves, or None for a zombie."""
    state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return None if state == "Z" else fields[18]


def _fork_supervisor(directory: str, daemons: Daemons) -> None:
    """Fork a supervisor. On TERM it kills all descendants and exits; on HUP it restarts them."""
    os.chdir(directory)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    if pid := os.fork():
        Path("pid").write_text(f"{pid} {_start_time(pid)}")
        return
    os.setsid()
    with Path("machine.log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    adopt_orphans()
    number: int = signal.SIGHUP
    while number == signal.SIGHUP:
        _spawn(daemons)
        while (number := signal.sigwait(_SIGNALS)) == signal.SIGCHLD:
            reap_children()
        kill_descendants(_KILL_SECONDS)
    os._exit(0)


def _spawn(daemons: Daemons) -> None:
    for name, argv in daemons.items():
        with Path(f"{name}.log").open("ab") as log:
            actions = [(os.POSIX_SPAWN_DUP2, log.fileno(), stream) for stream in (1, 2)]
            os.posix_spawn(argv[0], list(argv), os.environ, file_actions=actions, setsigmask=())


if __name__ == "__main__":
    for machine in json.loads(sys.argv[1]).items():
        _fork_supervisor(*machine)
