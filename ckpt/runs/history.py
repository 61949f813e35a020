"""Questions about a run, answered from its events."""

from collections.abc import Iterable
from itertools import accumulate

from slurm_hooks.core.events import Attempt, Event, Kind

VERDICTS = (Kind.INTERRUPTED, Kind.FAILED, Kind.FINISHED)
COMEBACKS = (Kind.RESUBMITTED, Kind.REQUEUED, Kind.SLURM_REQUEUED)


class History:
    def __init__(self, events: Iterable[Event]) -> None:
        """Order them by sequence. One without follows those that are older by the clock."""
        by_time = sorted(events, key=lambda event: event.time)
        highest = accumulate((event.sequence or 0 for event in by_time), max)
        pairs = zip(by_time, highest, strict=True)
        self.events = [event for event, _ in sorted(pairs, key=lambda p: p[0].sequence or p[1])]

    def all(self, *kinds: Kind, attempt: Attempt | None = None) -> list[Event]:
        return [e for e in self.events if e.kind in kinds and attempt in (None, e.attempt)]

    def last(self, *kinds: Kind, attempt: Attempt | None = None) -> Event | None:
        return next(reversed(self.all(*kinds, attempt=attempt)), None)

    def verdict(self, attempt: Attempt) -> Event | None:
        """The launcher's word on an attempt, or None if it died without one.

        A batch script may start several launchers. Then the least final word counts.
        """
        verdicts = self.all(*VERDICTS, attempt=attempt)
        worst = min(verdicts, key=lambda event: VERDICTS.index(event.kind), default=None)
        all_spoke = len(verdicts) >= len(self.all(Kind.STARTED, attempt=attempt))
        return worst if worst and (all_spoke or worst.kind is Kind.INTERRUPTED) else None

    @property
    def saved_step(self) -> int | None:
        """The step from which the next attempt should go on."""
        event = self.last(Kind.SAVED, Kind.RESTORED)
        return int(event.figures.get("step", 0)) if event else None

    @property
    def successors(self) -> dict[int, int]:
        """For each job that was resubmitted, the job that took its place."""
        return {
            event.attempt.job: int(event.figures["successor"])
            for event in self.all(Kind.RESUBMITTED)
            if event.attempt and "successor" in event.figures
        }

    @property
    def jobs(self) -> list[int]:
        return list(dict.fromkeys(attempt.job for attempt in self.attempts))

    @property
    def attempts(self) -> list[Attempt]:
        """Every attempt, from the first to one that may still be waiting."""
        successors = self.successors
        seen = [event.attempt for event in self.events if event.attempt]
        seen += [Attempt(job) for job in successors.values()]
        seen += [
            Attempt(event.attempt.job, event.attempt.restarts + 1)
            for event in self.all(Kind.REQUEUED, Kind.SLURM_REQUEUED)
            if event.attempt
        ]
        order = {job: place for place, job in enumerate(successors.values(), 1)}
        return sorted(set(seen), key=lambda attempt: (order.get(attempt.job, 0), attempt.restarts))
