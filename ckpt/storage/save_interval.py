"""Decides when the next save to disk is due, and when the next snapshot in memory."""

import math
import time
from collections import deque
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
_COLD_SNAPSHOTS = 2  # the first one in each buffer is slow, as it maps or pins the pages
_RECENT_SNAPSHOTS = 3


class SaveKind(IntEnum):
    """Says what the ranks do after a step. A higher value takes precedence."""

    NOTHING = 0
    PREPARE = 1  # plan the saves, and allocate their buffers
    SNAPSHOT = 2  # copy the state to memory only
    SAVE = 3
    REVIEW = 4  # a loss spike; whoever wanted less asks again at the next step
    EXIT = 5  # save, and exit with 75


class Interval(NamedTuple):
    """Holds `every=` or `snapshot_every=`, in steps or seconds. With neither, it is "auto"."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, every: int | str, name: str = "every") -> "Interval":
        """Validate the argument of that name."""
        if every == "auto":
            return cls()
        if type(every) is int and every > 0:
            return cls(steps=every)
        try:
            return cls(seconds=parse_duration(str(every)))
        except ValueError:
            raise ResurgeError(
                f'{name}={every!r} is not a number of steps, a duration such as "10m", or "auto"'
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


class SnapshotPace:
    """Spaces snapshots by `snapshot_every=` or else by their steady cost to training.

    That is the least of the recent costs, since planning and other one-off work only ever add.
    """

    def __init__(self, every: Interval, known_cost: float, seconds_between_failures: float) -> None:
        self.every, self._mtbf = every, seconds_between_failures
        self._costs = deque([known_cost] if known_cost else [], _RECENT_SNAPSHOTS)
        self._taken, self._began = 0, time.monotonic()

    @property
    def steady_cost(self) -> float:
        """The seconds of training that a snapshot costs, or 0 while that is not known."""
        return min(self._costs, default=0)

    def record(self, cost: float) -> None:
        """Take note of what a snapshot has cost."""
        self._taken += 1
        if self._taken > _COLD_SNAPSHOTS:
            self._costs.append(cost)

    def seconds_until_next(self) -> float:
        """Return the time from one snapshot to the next."""
        if self.every.steps or self.every.seconds:
            return self.every.seconds or math.inf
        if not self._taken:
            return SHORTEST_SNAPSHOT_SECONDS
        # Once these workers have outlasted the earlier ones, the failures have become rarer.
        mtbf = self._mtbf and max(self._mtbf, time.monotonic() - self._began)
        return seconds_until_snapshot(self.steady_cost, mtbf)


class SaveSchedule:
    """Tracks what is due. Every rank checks the step counts, but only rank 0 the clock."""

    def __init__(self, every: Interval, keep_every: int, seconds_between_failures: float) -> None:
        self._every, self._keep_every = every, keep_every
        self.pace = SnapshotPace(Interval(), 0, 0)
        self._mtbf = seconds_between_failures
        self.start(0)

    def start(self, step: int) -> None:
        """Start the timers, with training at `step`."""
        self._since, self._since_step = time.monotonic(), step
        self._save_at = self._since + self._every.seconds_until_due(None, self._mtbf)
        self._snapshot_at = self._since + self.pace.seconds_until_next()

    def is_milestone(self, step: int) -> bool:
        """Return whether `keep_every` asks to keep this step for good."""
        return self._keep_every > 0 and step % self._keep_every == 0

    def due_by_step(self, step: int) -> SaveKind:
        """Return what `every`, `keep_every` or `snapshot_every` asks for at this very step."""
        steps, milestones, snapshots = self._every.steps, self._keep_every, self.pace.every.steps
        if (steps and not step % steps) or (milestones and not step % milestones):
            return SaveKind.SAVE
        return SaveKind.SNAPSHOT if snapshots and not step % snapshots else SaveKind.NOTHING

    def due_by_clock(self, step: int, vote_seconds: float, snapshots: bool) -> tuple[SaveKind, int]:
        """Return what is due, and how many steps ahead to propose it so that no rank must wait."""
        now = time.monotonic()
        if now < self._save_at and (now < self._snapshot_at or not snapshots):
            return SaveKind.NOTHING, 0
        steps_per_second = (step - self._since_step) / (now - self._since)
        lead = math.ceil(vote_seconds * steps_per_second)
        if now >= self._save_at:
            return SaveKind.SAVE, lead
        # A snapshot right behind a save would have to wait for its write.
        is_near_save = self._every.steps and -step % self._every.steps < lead
        return SaveKind.NOTHING if is_near_save else SaveKind.SNAPSHOT, lead

    def on_saved(self, step: int, save_cost: float | None, snapshot_cost: float) -> None:
        """Restart the timers. `save_cost` is None after a snapshot or a named save."""
        self._since, self._since_step = time.monotonic(), step
        self.pace.record(snapshot_cost)
        self._snapshot_at = self._since + self.pace.seconds_until_next()
        if save_cost is not None:
            self._save_at = self._since + self._every.seconds_until_due(save_cost, self._mtbf)

    def save_soon(self) -> None:
        """Make a save due, in the place of the first snapshot."""
        self._save_at = min(self._save_at, self._since + SHORTEST_SNAPSHOT_SECONDS)

    def due_in(self, seconds: float, *, is_durable: bool) -> None:
        """Make the next save due in `seconds`, or the next snapshot if not `is_durable`."""
        if is_durable:
            self._save_at = time.monotonic() + seconds
        else:
            self._snapshot_at = time.monotonic() + seconds


def best_interval(cost: float, seconds_between_failures: float) -> float:
    """Return Young and Daly's optimum between time spent saving and work lost to failures."""
    return math.sqrt(2 * cost * seconds_between_failures)


def seconds_until_snapshot(cost: float, seconds_between_failures: float = 0) -> float:
    """Return the time between snapshots of this cost. A job that keeps failing gets more."""
    optimum = best_interval(cost, seconds_between_failures) or math.inf
    return max(min(cost / _SNAPSHOT_OVERHEAD, optimum), SHORTEST_SNAPSHOT_SECONDS)


def seconds_until_retry(failed_saves: int) -> float:
    """Return 10 s, 40 s and so on: a quarter of an hour in all for someone to free disk space."""
    return 10 * 4.0 ** (failed_saves - 1)


# A start on a full disk retries at the shortest of those intervals, for as long as they all take.
DISK_SPACE_CHECKS = round(
    sum(map(seconds_until_retry, range(1, MAX_FAILED_SAVES))) / seconds_until_retry(1)
)
