"""Submits a job and follows its run record. The demo, the drill and the tests share this."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from ckpt.runs.record import RESUBMISSIONS, History, RunRecord
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, one_line

T = TypeVar("T")

_MAX_POLL_SECONDS = 0.4  # a poll often runs one of Slurm's commands


def wait_until(poll: Callable[[], T | None], what: str, timeout: float = 120) -> T:
    """Call `poll` until it returns a true value, and return that. `what` names it in the error."""
    start = time.monotonic()
    while not (found := poll()):
        if (waited := time.monotonic() - start) > timeout:
            raise ResurgeError(f"timed out after {timeout:g} s waiting for {what}")
        time.sleep(min(0.05 + waited / 10, _MAX_POLL_SECONDS))
    return found


class WatchedRun:
    """Follows one run, in a directory of its own. Each poll of a wait also calls `on_poll`."""

    def __init__(
        self, folder: Path, env: Mapping[str, str], on_poll: Callable[[], None] = lambda: None
    ) -> None:
        self.folder, self._env, self._on_poll = folder, env, on_poll
        self.first_job = ""

    def sbatch(self, *arguments: str, plain: bool = False) -> None:
        """Submit the run's first job with `resurge sbatch`, or with Slurm's own if `plain`."""
        ours = [sys.executable, "-m", "resurge", "sbatch"]
        sbatch = ["sbatch", "--open-mode=append"] if plain else ours
        self.first_job = self.command(*sbatch, "--parsable", *arguments).split(";")[0].strip()

    def command(self, *argv: str) -> str:
        """Run a command in the run's directory, and return its output."""
        done = subprocess.run(argv, cwd=self.folder, env=self._env, capture_output=True, text=True)
        if done.returncode:
            raise ResurgeError(one_line(done.stderr) or f"{argv[0]} exited with {done.returncode}")
        return done.stdout

    @property
    def record(self) -> RunRecord | None:
        """Return the run's record, once there is one."""
        return RunRecord.find(self.folder, self.first_job) if self.first_job else None

    @property
    def history(self) -> History:
        """Read the run's events so far."""
        return record.history() if (record := self.record) else History([])

    def await_event(self, kind: Kind, after: float = 0, timeout: float = 120) -> Event:
        """Wait for the first event of a kind that is later than the time `after`."""

        def poll() -> Event | None:
            return next((event for event in self.history.all(kind) if event.time > after), None)

        return self.wait(poll, f"the event {kind.value!r}", timeout)

    def wait(self, poll: Callable[[], T | None], what: str, timeout: float = 120) -> T:
        """Wait as `wait_until` does, but raise as soon as the run has failed for good."""

        def poll_or_raise() -> T | None:
            found = poll()
            self._on_poll()
            if not found and (end := self.history.last(Kind.FAILED, Kind.STOPPED)):
                raise ResurgeError(f"the run has stopped: {end.reason}")
            return found

        return wait_until(poll_or_raise, what, timeout)


class Milestone(msgspec.Struct):
    """Says what happened, and how many seconds after the start."""

    seconds: float
    what: str


class Timeline:
    """Shows each milestone as it is added, and keeps them sorted by time."""

    def __init__(self, show: Callable[[Milestone], None]) -> None:
        self.milestones: list[Milestone] = []
        self._show, self._start = show, time.time()
        self._seen: set[tuple[float, Kind]] = set()

    def add(self, what: str, when: float | None = None) -> None:
        """Add a milestone at the Unix time `when`, which by default is now."""
        milestone = Milestone(round((when or time.time()) - self._start, 1), what)
        self.milestones = sorted([*self.milestones, milestone], key=lambda m: m.seconds)
        self._show(milestone)

    def follow(self, history: History) -> None:
        """Add the events that are new, except for routine ones such as saves."""
        for event in history.events:
            is_new = (event.time, event.kind) not in self._seen
            if is_new and event.attempt and not event.dedup_key:
                self._seen.add((event.time, event.kind))
                # After its colon, a resubmission's reason repeats that of the interruption.
                text = event.reason.split(": ")[0] if event.kind in RESUBMISSIONS else event.reason
                self.add(f"job {event.attempt.job}: {text}", event.time)
