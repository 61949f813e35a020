"""Which running jobs to look in on, so that the ledger knows how they are doing. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass

from requeue.controller.incidents import WorkItem
from slurm_hooks.core.events import Attempt, Event
from slurm_hooks.slurm.model import Job

# Most jobs have no record, but one may get it late, when its script comes to the training.
_SWEEPS_BETWEEN_LOOKS_AT_OTHERS = 12
_CLOCK_SKEW_SECONDS = 60


@dataclass(slots=True)
class _Acquaintance:
    sweeps: int = 0
    newest_event: float = 0

    @property
    def is_due(self) -> bool:
        is_its_turn = self.sweeps <= 2 or self.sweeps % _SWEEPS_BETWEEN_LOOKS_AT_OTHERS == 0
        return bool(self.newest_event or is_its_turn)


class ProgressPoller:
    """All at once, so that an owner's jobs share an errand."""

    def __init__(self, interval: float, now: float) -> None:
        self._interval, self._next_sweep = interval, now + interval
        self._known: dict[Attempt, _Acquaintance] = {}
        self._owed: dict[Attempt, WorkItem] = {}

    def owed(self, jobs: Iterable[Job], now: float) -> list[WorkItem]:
        if now >= self._next_sweep:
            self._next_sweep = now + self._interval
            running = {job.attempt: job for job in jobs if job.running and job.batch}
            self._known = {key: self._known.get(key) or _Acquaintance() for key in running}
            for known in self._known.values():
                known.sweeps += 1
            self._owed = {
                key: WorkItem(running[key], news_since=known.newest_event - _CLOCK_SKEW_SECONDS)
                for key, known in self._known.items()
                if known.is_due
            }
        return list(self._owed.values())

    def heard(self, incident: WorkItem, events: Iterable[Event]) -> None:
        """Also after an errand that has failed: the next sweep will do."""
        self._owed.pop(incident.attempt, None)
        if known := self._known.get(incident.attempt):
            known.newest_event = max([known.newest_event, *(event.time for event in events)])
