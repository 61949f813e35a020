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
class _PollState:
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
        self._states: dict[Attempt, _PollState] = {}
        self._due: dict[Attempt, WorkItem] = {}

    def due_items(self, jobs: Iterable[Job], now: float) -> list[WorkItem]:
        if now >= self._next_sweep:
            self._next_sweep = now + self._interval
            running = {job.attempt: job for job in jobs if job.running and job.batch}
            self._states = {key: self._states.get(key) or _PollState() for key in running}
            for known in self._states.values():
                known.sweeps += 1
            self._due = {
                key: WorkItem(running[key], news_since=known.newest_event - _CLOCK_SKEW_SECONDS)
                for key, known in self._states.items()
                if known.is_due
            }
        return list(self._due.values())

    def record(self, item: WorkItem, events: Iterable[Event]) -> None:
        """Also after an errand that has failed: the next sweep will do."""
        self._due.pop(item.attempt, None)
        if known := self._states.get(item.attempt):
            known.newest_event = max([known.newest_event, *(event.time for event in events)])


VERSION = 1
# A run that has lain for longer is left to its owner, who may have moved on.
MAX_AGE_SECONDS = 24 * 3600
_FIRST_RETRY, _LONGEST_RETRY = 2, 120
_MAX_BATCH_SIZE = 50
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
class _Entry:
    item: WorkItem
    due: float
    failures: int = 0
    last_error: str = ""


@dataclass(eq=False)
class Batch:
    items: list[WorkItem]  # of one owner
    started: float

    @property
    def owner(self) -> int:
        return self.items[0].job.uid


class WorkQueue:
    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}

    @property
    def open(self) -> list[WorkItem]:
        return [entry.item for entry in self._entries.values() if entry.due < math.inf]

    def add(self, items: Iterable[WorkItem], now: float) -> None:
        for item in items:
            due = now + SETTLE_SECONDS * bool(item.job.waiting_after)
            self._entries.setdefault(item.key, _Entry(item, due)).item = item

    def update(self, items: list[WorkItem], known: Container[int], now: float) -> list[WorkItem]:
        """`known` are the ids that Slurm still has. Return the incidents that are given up."""
        self.add(items, now)
        current, given_up = {item.key for item in items}, []
        for key in self._entries.keys() - current:
            entry = self._entries[key]
            job = entry.item.job
            is_unfinished = entry.due < math.inf and job.ended and job.id not in known
            if not is_unfinished or now > job.end_time + MAX_AGE_SECONDS:
                given_up += [entry.item] * is_unfinished
                del self._entries[key]
        return given_up

    def mark_done(self, item: WorkItem) -> None:
        if entry := self._entries.get(item.key):
            entry.due = math.inf

    def remove(self, item: WorkItem) -> None:
        self._entries.pop(item.key, None)

    def retry_later(self, item: WorkItem, last_error: str, now: float) -> bool:
        """Return whether the complaint is news."""
        if not (entry := self._entries.get(item.key)):
            return False
        entry.due = now + min(_FIRST_RETRY * 2**entry.failures, _LONGEST_RETRY)
        entry.failures = min(entry.failures + 1, 10)
        should_notify, entry.last_error = last_error != entry.last_error, last_error
        return should_notify

    def next_batches(self, running: Collection[Batch], now: float) -> list[Batch]:
        """Owners take turns, and one whose files hang uses up only their own share."""
        busy = {item.job.id for batch in running for item in batch.items}
        load = Counter(batch.owner for batch in running)
        due = [i for i in self._entries.values() if i.due <= now and i.item.job.id not in busy]
        due.sort(key=lambda entry: (not entry.item.is_urgent, entry.failures, entry.due))
        groups = defaultdict(list)
        for entry in due:
            job = entry.item.job
            # After a failure a folder goes alone, so that it cannot hold up the owner's others.
            groups[job.uid, job.gid, job.work_dir if entry.failures else ""].append(entry.item)
        waiting = []
        for (owner, _, _), items in groups.items():
            for start in range(0, len(items), _MAX_BATCH_SIZE):
                batch = Batch(items[start : start + _MAX_BATCH_SIZE], now)
                waiting.append((load[owner], batch))
                load[owner] += 1
        share = _MOST_FOR_AN_OWNER if len(running) < _CROWD else 1
        allowed = [batch for turn, batch in sorted(waiting, key=lambda w: w[0]) if turn < share]
        young = sum(now - batch.started < _YOUNG_SECONDS for batch in running)
        return allowed[: max(0, _MOST_YOUNG - young)]
