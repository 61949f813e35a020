"""When a save is due, and when a snapshot in memory."""

import math
from dataclasses import dataclass

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.units import parse_duration

LONGEST_SECONDS = 30 * 60
# "auto" needs one save to learn what a save costs.
FIRST_SAVE_SECONDS = 60
SHORTEST_SNAPSHOT_SECONDS = 1
# Shares of the training time. Together they leave a margin under 2%.
_SNAPSHOT_SHARE = 0.01
_SAVE_SHARE = 0.005
MAX_FAILED_SAVES = 5


@dataclass(frozen=True)
class Interval:
    """A number of steps, or of seconds. With neither, the time is chosen for the job."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, every: int | str) -> "Interval":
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
        """`cost` is the training time that the last save took away."""
        if self.steps:
            return math.inf
        if self.seconds:
            return self.seconds
        if cost is None:
            return FIRST_SAVE_SECONDS
        optimum = best_interval(cost, seconds_between_failures)
        return min(max(optimum, cost / _SAVE_SHARE), LONGEST_SECONDS)


def best_interval(cost: float, seconds_between_failures: float) -> float:
    """Young and Daly's optimum between time spent saving and work lost to failures."""
    return math.sqrt(2 * cost * seconds_between_failures)


def seconds_until_snapshot(cost: float) -> float:
    return max(cost / _SNAPSHOT_SHARE, SHORTEST_SNAPSHOT_SECONDS)


def seconds_until_retry(failed_saves: int) -> float:
    """10 s, 40 s, and so on: a quarter of an hour in all for someone to make room."""
    return 10 * 4.0 ** (failed_saves - 1)


# A start on a full disk looks at the shortest of those intervals, for as long as they all take.
DISK_SPACE_CHECKS = round(
    sum(map(seconds_until_retry, range(1, MAX_FAILED_SAVES))) / seconds_until_retry(1)
)
