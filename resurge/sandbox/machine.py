"""One of the sandbox's machines: a process under which that machine's daemons and jobs all live.

It adopts every orphan, so powering it off ends exactly what it started, and all of that.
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

_KILL_SECONDS = 20
_SIGNALS = {signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD}


@dataclass(frozen=True)
class Machine:
    folder: Path

    def power_on(
        self, daemons: Mapping[str, Sequence[str]], environment: Mapping[str, str]
    ) -> None:
        """Each daemon logs to `<its name>.log` in the machine's folder."""
        subprocess.run(
            [sys.executable, "-m", __name__, json.dumps(daemons)],
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            check=True,
        )

    def power_off(self) -> None:
        if process := self._process():
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            while self._process():
                time.sleep(0.02)

    def restart(self) -> None:
        """Kill everything on it, the caller included, and start its daemons again."""
        if process := self._process():
            process.send_signal(signal.SIGHUP)

    @property
    def is_on(self) -> bool:
        return self._process() is not None

    def processes(self) -> list[psutil.Process]:
        process = self._process()
        return process.children(recursive=True) if process else []

    def _process(self) -> psutil.Process | None:
        try:
            pid, started = (self.folder / "pid").read_text().split()
            if _start_of(int(pid)) == started:  # else the pid has passed to another process
                return psutil.Process(int(pid))
        except (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            pass
        return None


def _start_of(pid: int) -> str | None:
    """In clock ticks since boot, which no change of the clock moves. None for a zombie."""
    state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return None if state == "Z" else fields[18]


def main(daemons: Mapping[str, Sequence[str]]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    if pid := os.fork():
        Path("pid").write_text(f"{pid} {_start_of(pid)}")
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


def _spawn(daemons: Mapping[str, Sequence[str]]) -> None:
    for name, argv in daemons.items():
        to_log = (
            os.POSIX_SPAWN_OPEN,
            1,
            f"{name}.log",
            os.O_WRONLY | os.O_CREAT | os.O_APPEND,
            0o644,
        )
        actions = [to_log, (os.POSIX_SPAWN_DUP2, 1, 2)]
        os.posix_spawn(argv[0], list(argv), os.environ, file_actions=actions, setsigmask=())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
