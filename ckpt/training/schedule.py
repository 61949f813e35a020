"""When rank 0 wishes for the next snapshot or save."""

import math
import time

from ckpt.store import interval
from ckpt.store.interval import Interval
from ckpt.training.agreement import SaveKind

# A round takes one poll for the bids and one for the outcome.
_POLLS_AHEAD = 3


class Schedule:
    def __init__(
        self, every: Interval, keep_every: int, seconds_between_failures: float, poll_seconds: float
    ) -> None:
        """`poll_seconds` is 0 where there are no other ranks to wait for."""
        self._every, self._keep_every = every, keep_every
        self._seconds_between_failures, self._poll_seconds = seconds_between_failures, poll_seconds
        self.start(0)

    def start(self, step: int) -> None:
        self._mark = now, _ = time.monotonic(), step
        self._save_at = now + self._every.seconds_until_due(None, self._seconds_between_failures)
        self._snapshot_at = now + interval.SHORTEST_SNAPSHOT_SECONDS

    def is_milestone(self, step: int) -> bool:
        return self._keep_every > 0 and step % self._keep_every == 0

    def is_due_by_step(self, step: int) -> bool:
        steps, milestones = self._every.steps, self._keep_every
        return bool((steps and not step % steps) or (milestones and not step % milestones))

    def wish(self, step: int, *, snapshots: bool) -> tuple[SaveKind, int]:
        """And how many steps ahead to propose it."""
        now = time.monotonic()
        if now < self._save_at and (now < self._snapshot_at or not snapshots):
            return SaveKind.NOTHING, 0
        steps_per_second = (step - self._mark[1]) / (now - self._mark[0])
        lead = math.ceil(_POLLS_AHEAD * self._poll_seconds * steps_per_second)
        if now >= self._save_at:
            return SaveKind.SAVE, lead
        # A snapshot right behind a save would have to wait for its write.
        is_near_save = self._every.steps and -step % self._every.steps < lead
        return SaveKind.NOTHING if is_near_save else SaveKind.SNAPSHOT, lead

    def took(self, step: int, save_cost: float | None, snapshot_cost: float) -> None:
        """`save_cost` is None unless it was one of the run's own durable saves."""
        self._mark = now, _ = time.monotonic(), step
        self._snapshot_at = now + interval.seconds_until_snapshot(snapshot_cost)
        if save_cost is not None:
            self._save_at = now + self._every.seconds_until_due(
                save_cost, self._seconds_between_failures
            )

    def save_soon(self) -> None:
        self._save_at = time.monotonic()

    def failed(self, seconds_until_retry: float, *, is_durable: bool) -> None:
        retry_at = time.monotonic() + seconds_until_retry
        if is_durable:
            self._save_at = retry_at
        else:
            self._snapshot_at = retry_at
