"""Decides when the next save to disk is due, and when the next snapshot in memory."""

import math
import time
from enum import IntEnum
from typing import NamedTuple

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.units import parse_duration

LONGEST_SECONDS = 30 * 60
FIRST_SAVE_SECONDS = 60  # "auto" needs one save to learn what a save costs
SHORTEST_SNAPSHOT_SECONDS = 1
MAX_FAILED_SAVES = 5
# Fractions of the training time. Together they leave a margin under 2%.
_SNAPSHOT_OVERHEAD = 0.01
_SAVE_OVERHEAD = 0.005
# The ranks need one poll of the store for their proposals, and one for the decision.
_POLLS_AHEAD = 3


class SaveKind(IntEnum):
    """Says what the ranks do after a step. A higher value takes precedence."""

    NOTHING = 0
    PREPARE = 1  # plan the saves, and allocate their buffers
    SNAPSHOT = 2  # copy the state to memory only
    SAVE = 3
    EXIT = 4  # save, and exit with 75


class Interval(NamedTuple):
    """Holds `every=` as a number of steps or of seconds. With neither, it is "auto"."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, every: int | str) -> "Interval":
        """Validate the argument `every=`."""
        if every == "auto":
            return cls()
        if type(every) is int and every > 0:
            return cls(steps=every)
        try:
            return cls(seconds=parse_duration(str(every)))
        except ValueError:
            raise ResurgeError(
                f'every={every!r} is not a number of steps, a duration such as "10m", or "auto"'
            ) from None

    def seconds_until_due(self, cost: float | None, seconds_between_failures: float) -> float:
        """Return the time until the next save, given the training time that the last one cost."""
        if self.steps:
            return math.inf
        if self.seconds:
            return self.seconds
        if cost is None:
            return FIRST_SAVE_SECONDS
        optimum = best_interval(cost, seconds_between_failures)
        return min(max(optimum, cost / _SAVE_OVERHEAD), LONGEST_SECONDS)


class SaveSchedule:
    """Tracks what is due. Every rank checks the step counts, but only rank 0 the clock."""

    def __init__(self, every: Interval, keep_every: int, seconds_between_failures: float) -> None:
        self._every, self._keep_every = every, keep_every
        self._mtbf = seconds_between_failures
        self.start(0)

    def start(self, step: int) -> None:
        """Start the timers, with training at `step`."""
        self._since, self._since_step = time.monotonic(), step
        self._save_at = self._since + self._every.seconds_until_due(None, self._mtbf)
        self._snapshot_at = self._since + SHORTEST_SNAPSHOT_SECONDS

    def is_milestone(self, step: int) -> bool:
        """Return whether `keep_every` asks to keep this step for good."""
        return self._keep_every > 0 and step % self._keep_every == 0

    def is_due_by_step(self, step: int) -> bool:
        """Return whether `every` or `keep_every` asks for a save of this very step."""
        steps, milestones = self._every.steps, self._keep_every
        return bool((steps and not step % steps) or (milestones and not step % milestones))

    def due_by_clock(self, step: int, poll_seconds: float, snapshots: bool) -> tuple[SaveKind, int]:
        """Return what is due, and how many steps ahead to propose it so that no rank must wait."""
        now = time.monotonic()
        if now < self._save_at and (now < self._snapshot_at or not snapshots):
            return SaveKind.NOTHING, 0
        steps_per_second = (step - self._since_step) / (now - self._since)
        lead = math.ceil(_POLLS_AHEAD * poll_seconds * steps_per_second)
        if now >= self._save_at:
            return SaveKind.SAVE, lead
        # A snapshot right behind a save would have to wait for its write.
        is_near_save = self._every.steps and -step % self._every.steps < lead
        return SaveKind.NOTHING if is_near_save else SaveKind.SNAPSHOT, lead

    def on_saved(self, step: int, save_cost: float | None, snapshot_cost: float) -> None:
        """Restart the timers. `save_cost` is None after a snapshot or a named save."""
        self._since, self._since_step = time.monotonic(), step
        self._snapshot_at = self._since + seconds_until_snapshot(snapshot_cost)
        if save_cost is not None:
            self._save_at = self._since + self._every.seconds_until_due(save_cost, self._mtbf)

    def due_in(self, seconds: float, *, is_durable: bool) -> None:
        """Make the next save due in `seconds`, or the next snapshot if not `is_durable`."""
        if is_durable:
            self._save_at = time.monotonic() + seconds
        else:
            self._snapshot_at = time.monotonic() + seconds


def best_interval(cost: float, seconds_between_failures: float) -> float:
    """Return Young and Daly's optimum between time spent saving and work lost to failures."""
    return math.sqrt(2 * cost * seconds_between_failures)


def seconds_until_snapshot(cost: float) -> float:
    """Return the time until the next snapshot, given the training time that the last one cost."""
    return max(cost / _SNAPSHOT_OVERHEAD, SHORTEST_SNAPSHOT_SECONDS)


def seconds_until_retry(failed_saves: int) -> float:
    """Return 10 s, 40 s and so on: a quarter of an hour in all for someone to free disk space."""
    return 10 * 4.0 ** (failed_saves - 1)


# A start on a full disk retries at the shortest of those intervals, for as long as they all take.
DISK_SPACE_CHECKS = round(
    sum(map(seconds_until_retry, range(1, MAX_FAILED_SAVES))) / seconds_until_retry(1)
)
