"""Submitting a job, and watching what befalls it. The demo, the drill and the soak share this.

Waiting for a condition, never for a number of seconds.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from ckpt.runs.record import COMEBACKS, History, RunRecord
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, one_line

T = TypeVar("T")

_LONGEST_PAUSE = 0.4  # a look often runs one of Slurm's commands


def wait_until(look: Callable[[], T | None], what: str, timeout: float = 120) -> T:
    """Return the first true thing that `look` finds."""
    start = time.monotonic()
    while not (found := look()):
        if (waited := time.monotonic() - start) > timeout:
            raise ResurgeError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(min(0.05 + waited / 10, _LONGEST_PAUSE))
    return found


class WatchedRun:
    """One run, in a folder of its own. `on_look` is called all the while that it is waited for."""

    def __init__(
        self,
        folder: Path,
        environment: Mapping[str, str],
        on_look: Callable[[], None] = lambda: None,
    ) -> None:
        self.folder, self._environment, self._on_look = folder, environment, on_look
        self.first_job = ""

    def sbatch(self, *arguments: str, plain: bool = False) -> None:
        """`plain` uses Slurm's own sbatch."""
        ours = [sys.executable, "-m", "resurge", "sbatch"]
        sbatch = ["sbatch", "--open-mode=append"] if plain else ours
        self.first_job = self.command(*sbatch, "--parsable", *arguments).split(";")[0].strip()

    def command(self, *argv: str) -> str:
        done = subprocess.run(
            argv, cwd=self.folder, env=self._environment, capture_output=True, text=True
        )
        if done.returncode:
            raise ResurgeError(one_line(done.stderr) or f"{argv[0]} exited with {done.returncode}")
        return done.stdout

    @property
    def record(self) -> RunRecord | None:
        return RunRecord.find(self.folder, self.first_job) if self.first_job else None

    @property
    def history(self) -> History:
        return record.history() if (record := self.record) else History([])

    def await_event(self, kind: Kind, after: float = 0, timeout: float = 120) -> Event:
        def look() -> Event | None:
            return next((event for event in self.history.all(kind) if event.time > after), None)

        return self.wait(look, f"the event {kind.value!r}", timeout)

    def wait(self, look: Callable[[], T | None], what: str, timeout: float = 120) -> T:
        def look_or_give_up() -> T | None:
            found = look()
            self._on_look()
            if not found and (end := self.history.last(Kind.FAILED, Kind.STOPPED)):
                raise ResurgeError(f"the run has stopped: {end.reason}")
            return found

        return wait_until(look_or_give_up, what, timeout)


class Moment(msgspec.Struct):
    seconds: float
    what: str


class Timeline:
    """Shows each moment as it comes, and keeps them in order."""

    def __init__(self, show: Callable[[Moment], None]) -> None:
        self.moments: list[Moment] = []
        self._show, self._start = show, time.time()
        self._told: set[tuple[float, Kind]] = set()

    def tell(self, what: str, when: float | None = None) -> None:
        moment = Moment(round((when or time.time()) - self._start, 1), what)
        self.moments = sorted([*self.moments, moment], key=lambda moment: moment.seconds)
        self._show(moment)

    def follow(self, history: History) -> None:
        for event in history.events:
            is_new = (event.time, event.kind) not in self._told
            if is_new and event.attempt and not event.routine:
                self._told.add((event.time, event.kind))
                # A comeback's reason goes on to repeat that of the interruption just told.
                told = event.reason.split(": ")[0] if event.kind in COMEBACKS else event.reason
                self.tell(f"job {event.attempt.job}: {told}", event.time)
