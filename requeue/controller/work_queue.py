"""The incidents that await an errand, and whose turn it is. No I/O.

Which running jobs to look in on, so that the ledger knows how they are doing. No I/O.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

import msgspec

from requeue.controller.policy import WorkItem
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event
from slurm_hooks.core.files import require_known
from slurm_hooks.slurm.client import SETTLE_SECONDS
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


VERSION = 1
# A run that has lain for longer is left to its owner, who may have moved on.
LONGEST_WAIT = 24 * 3600
_FIRST_RETRY, _LONGEST_RETRY = 2, 120
_JOBS_IN_AN_ERRAND = 50
# An errand that is older than this waits for something, and keeps no one from starting theirs.
_YOUNG_SECONDS, _MOST_YOUNG = 3, 16
_MOST_FOR_AN_OWNER, _CROWD = 4, 32


class ControllerCursor(msgspec.Struct):
    """What a controller needs to pick up where another has stopped, and Slurm may forget."""

    time: float
    seen_until: float  # each job that had ended by then is settled, or is open
    open: list[WorkItem]
    version: int = VERSION

    def as_text(self) -> str:
        # The standard library's JSON can carry paths that are not UTF-8; msgspec's cannot.
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def from_text(cls, text: str | None) -> "ControllerCursor | None":
        try:
            fields = json.loads(text or "")
            require_known(fields["version"], VERSION, "the controller's bookmark")
            return msgspec.convert(fields, cls)
        except (ValueError, KeyError, TypeError, msgspec.ValidationError, ResurgeError):
            return None  # also a newer leader's, which is no reason not to stand by


@dataclass(slots=True)
class _Item:
    incident: WorkItem
    due: float
    failures: int = 0
    complaint: str = ""


@dataclass(eq=False)
class Batch:
    incidents: list[WorkItem]  # of one owner
    started: float

    @property
    def owner(self) -> int:
        return self.incidents[0].job.uid


class WorkQueue:
    def __init__(self) -> None:
        self._items: dict[object, _Item] = {}

    @property
    def open(self) -> list[WorkItem]:
        return [item.incident for item in self._items.values() if item.due < math.inf]

    def add(self, incidents: Iterable[WorkItem], now: float) -> None:
        for incident in incidents:
            due = now + SETTLE_SECONDS * bool(incident.job.waiting_after)
            self._items.setdefault(incident.occasion, _Item(incident, due)).incident = incident

    def update(
        self, incidents: list[WorkItem], known: Container[int], now: float
    ) -> list[WorkItem]:
        """`known` are the ids that Slurm still has. Return the incidents that are given up."""
        self.add(incidents, now)
        current, given_up = {incident.occasion for incident in incidents}, []
        for occasion in self._items.keys() - current:
            item = self._items[occasion]
            job = item.incident.job
            is_owed = item.due < math.inf and job.ended and job.id not in known
            if not is_owed or now > job.end_time + LONGEST_WAIT:
                given_up += [item.incident] * is_owed
                del self._items[occasion]
        return given_up

    def settle(self, incident: WorkItem) -> None:
        if item := self._items.get(incident.occasion):
            item.due = math.inf

    def forget(self, incident: WorkItem) -> None:
        self._items.pop(incident.occasion, None)

    def postpone(self, incident: WorkItem, complaint: str, now: float) -> bool:
        """Return whether the complaint is news."""
        if not (item := self._items.get(incident.occasion)):
            return False
        item.due = now + min(_FIRST_RETRY * 2**item.failures, _LONGEST_RETRY)
        item.failures = min(item.failures + 1, 10)
        is_news, item.complaint = complaint != item.complaint, complaint
        return is_news

    def next_errands(self, running: Collection[Batch], now: float) -> list[Batch]:
        """Owners take turns, and one whose files hang uses up only their own share."""
        busy = {incident.job.id for errand in running for incident in errand.incidents}
        load = Counter(errand.owner for errand in running)
        due = [i for i in self._items.values() if i.due <= now and i.incident.job.id not in busy]
        due.sort(key=lambda item: (not item.incident.is_urgent, item.failures, item.due))
        groups = defaultdict(list)
        for item in due:
            job = item.incident.job
            # After a failure a folder goes alone, so that it cannot hold up the owner's others.
            groups[job.uid, job.gid, job.work_dir if item.failures else ""].append(item.incident)
        waiting = []
        for (owner, _, _), incidents in groups.items():
            for start in range(0, len(incidents), _JOBS_IN_AN_ERRAND):
                errand = Batch(incidents[start : start + _JOBS_IN_AN_ERRAND], now)
                waiting.append((load[owner], errand))
                load[owner] += 1
        share = _MOST_FOR_AN_OWNER if len(running) < _CROWD else 1
        allowed = [errand for turn, errand in sorted(waiting, key=lambda w: w[0]) if turn < share]
        young = sum(now - errand.started < _YOUNG_SECONDS for errand in running)
        return allowed[: max(0, _MOST_YOUNG - young)]
