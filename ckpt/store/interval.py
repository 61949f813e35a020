"""When a save is due."""

import math
from dataclasses import dataclass

from slurm_hooks.core.durations import parse_duration
from slurm_hooks.core.errors import ResurgeError

GPU_HOURS_BETWEEN_FAILURES = 150_000
LONGEST_SECONDS = 30 * 60
# "auto" needs one save to learn what a save costs.
FIRST_SAVE_SECONDS = 60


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

    def seconds_until_due(self, save_seconds: float | None, gpus: int) -> float:
        if self.steps:
            return math.inf
        if self.seconds:
            return self.seconds
        if save_seconds is None:
            return FIRST_SAVE_SECONDS
        # Young and Daly's optimum between time spent saving and work lost to failures.
        seconds_between_failures = GPU_HOURS_BETWEEN_FAILURES * 3600 / gpus
        return min(math.sqrt(2 * save_seconds * seconds_between_failures), LONGEST_SECONDS)
