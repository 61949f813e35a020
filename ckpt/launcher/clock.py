"""Time, as a launcher needs it."""

import time
from collections.abc import Iterator

_LONGEST_TICK = 2


class SuspendAwareClock:
    """Stands still while its reader does, so a job that Slurm suspends runs into no timeout."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, _LONGEST_TICK)
        self._read_at = now
        return self._seconds


class StalenessTimer:
    """For how long something has not changed."""

    def __init__(self) -> None:
        self._value, self._since = object(), 0.0

    def seconds(self, value: object, now: float) -> float:
        if value != self._value:
            self._value, self._since = value, now
        return now - self._since


def backoff(first: float, longest: float) -> Iterator[float]:
    while True:
        yield first
        first = min(first * 1.3, longest)
