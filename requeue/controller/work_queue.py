"""Schedules the controller's work: which jobs to reconcile or poll, and when. It does no I/O."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

import msgspec

from requeue.controller.policy import WorkItem
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event
from slurm_hooks.core.files import require_known_version
from slurm_hooks.slurm.client import SETTLE_SECONDS
from slurm_hooks.slurm.model import Job

VERSION = 1
# A job that ended longer ago is left to its owner, who may have moved on.
MAX_AGE_SECONDS = 24 * 3600
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 2, 120
_MAX_BATCH_SIZE = 50
# A batch that is older than this is blocked on something, and does not count against the limit.
_ACTIVE_SECONDS, _MAX_ACTIVE_BATCHES = 3, 16
_MAX_BATCHES_PER_OWNER, _OVERLOAD_BATCHES = 4, 32  # in an overload, each owner gets one
# Most jobs have no record, but one may get it late, when its script comes to the training.
_SWEEPS_WITHOUT_RECORD = 12  # between two polls of such a job
_CLOCK_SKEW_SECONDS = 60


class ControllerCursor(msgspec.Struct):
    """Holds what the next controller needs to go on, and Slurm may forget. It is stored."""

    time: float
    seen_until: float  # each job that had ended by then is done, or is in `open`
    open: list[WorkItem]
    version: int = VERSION
    job_ids: list[int] = []  # of further open jobs, which must be looked up in Slurm

    def without_jobs(self) -> "ControllerCursor":
        """Return it with only the ids of its jobs, for Redis, which is trusted with no identity."""
        ids = {*self.job_ids, *(item.job.id for item in self.open)}
        return msgspec.structs.replace(self, open=[], job_ids=sorted(ids))

    def as_text(self) -> str:
        """Return the stored form, using `json` since msgspec refuses paths that are not UTF-8."""
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def from_text(cls, text: str | None) -> "ControllerCursor | None":
        """Parse the stored form. Return None if it is missing, corrupt or too new."""
        try:
            fields = json.loads(text or "")
            require_known_version(fields["version"], VERSION, "the controller's cursor")
            return msgspec.convert(fields, cls)
        except (ValueError, KeyError, TypeError, msgspec.ValidationError, ResurgeError):
            return None  # a newer leader's cursor must not keep this one from standing by


@dataclass(slots=True)
class _Entry:
    item: WorkItem
    due: float
    is_done: bool = False  # it is kept while Slurm shows the job, so as not to be added again
    failures: int = 0
    last_error: str = ""


@dataclass(eq=False)
class Batch:
    """Holds the work items of one owner, for one child process."""

    items: list[WorkItem]
    started: float

    @property
    def owner(self) -> int:
        """Return the owner's uid."""
        return self.items[0].job.uid


class WorkQueue:
    """Deduplicates work items, retries them with backoff, and batches them fairly by owner."""

    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}

    @property
    def open(self) -> list[WorkItem]:
        """List the items that are not done."""
        return [entry.item for entry in self._entries.values() if not entry.is_done]

    def add(self, items: Iterable[WorkItem], now: float) -> None:
        """Queue new items, and refresh those that are queued already."""
        for item in items:
            due = now + SETTLE_SECONDS if item.job.requeued_from else now
            self._entries.setdefault(item.key, _Entry(item, due)).item = item

    def update(self, items: list[WorkItem], known: Container[int], now: float) -> list[WorkItem]:
        """Add `items`, drop stale entries, and return those that are given up for their age.

        `known` holds the job ids that Slurm still has. Work on a job that it has forgotten is kept.
        """
        self.add(items, now)
        given_up = []
        for key in self._entries.keys() - {item.key for item in items}:
            entry = self._entries[key]
            job = entry.item.job
            if entry.is_done or not job.ended or job.id in known:
                del self._entries[key]
            elif now > job.end_time + MAX_AGE_SECONDS:
                given_up.append(self._entries.pop(key).item)
        return given_up

    def mark_done(self, item: WorkItem) -> None:
        """Finish an item, so that adding it again has no effect."""
        if entry := self._entries.get(item.key):
            entry.is_done = True

    def remove(self, item: WorkItem) -> None:
        """Drop an item, so that it can be added again."""
        self._entries.pop(item.key, None)

    def postpone(self, item: WorkItem, due: float) -> None:
        """Have an item handled again at that time."""
        if entry := self._entries.get(item.key):
            entry.due = due

    def retry_later(self, item: WorkItem, error: str, now: float) -> bool:
        """Back off after a failure. Return whether the error differs from the last."""
        if not (entry := self._entries.get(item.key)):
            return False
        entry.due = now + min(_FIRST_RETRY_SECONDS * 2**entry.failures, _MAX_RETRY_SECONDS)
        entry.failures = min(entry.failures + 1, 10)
        is_new = error != entry.last_error
        entry.last_error = error
        return is_new

    def next_batches(self, running: Collection[Batch], now: float) -> list[Batch]:
        """Return the batches to start. Owners take turns, so a hung mount blocks only its owner."""
        busy = {item.job.id for batch in running for item in batch.items}
        load = Counter(batch.owner for batch in running)
        ready = (e for e in self._entries.values() if not e.is_done and e.due <= now)
        due = [entry for entry in ready if entry.item.job.id not in busy]
        due.sort(key=lambda entry: (not entry.item.is_urgent, entry.failures, entry.due))
        groups = defaultdict(list)
        for entry in due:
            job = entry.item.job
            # After a failure a directory goes alone, so that it cannot hold up the owner's others.
            groups[job.uid, job.gid, job.work_dir if entry.failures else ""].append(entry.item)
        waiting = []
        for (owner, _, _), items in groups.items():
            for start in range(0, len(items), _MAX_BATCH_SIZE):
                batch = Batch(items[start : start + _MAX_BATCH_SIZE], now)
                waiting.append((load[owner], batch))
                load[owner] += 1
        share = _MAX_BATCHES_PER_OWNER if len(running) < _OVERLOAD_BATCHES else 1
        allowed = [batch for turn, batch in sorted(waiting, key=lambda w: w[0]) if turn < share]
        active = sum(now - batch.started < _ACTIVE_SECONDS for batch in running)
        return allowed[: max(0, _MAX_ACTIVE_BATCHES - active)]


@dataclass(slots=True)
class _PollState:
    sweeps: int = 0
    newest_event: float = 0  # its time, or 0 while the job has shown no record


class ProgressPoller:
    """Chooses the running jobs whose new events are to be copied to the ledger.

    It sweeps over all jobs at once, so that an owner's jobs share a batch.
    """

    def __init__(self, interval: float, now: float) -> None:
        self._interval, self._next_sweep = interval, now + interval
        self._states: dict[Attempt, _PollState] = {}
        self._due: dict[Attempt, WorkItem] = {}

    def due_items(self, jobs: Iterable[Job], now: float) -> list[WorkItem]:
        """Return the polls of the latest sweep that have no result yet."""
        if now >= self._next_sweep:
            self._next_sweep, self._due = now + self._interval, {}
            running = {job.attempt: job for job in jobs if job.running and job.batch}
            self._states = {key: self._states.get(key) or _PollState() for key in running}
            for key, state in self._states.items():
                state.sweeps += 1
                is_its_turn = state.sweeps <= 2 or state.sweeps % _SWEEPS_WITHOUT_RECORD == 0
                if state.newest_event or is_its_turn:
                    since = state.newest_event - _CLOCK_SKEW_SECONDS
                    self._due[key] = WorkItem(running[key], events_since=since)
        return list(self._due.values())

    def record(self, item: WorkItem, events: Iterable[Event]) -> None:
        """Take a poll's result. One that has failed is not retried before the next sweep."""
        self._due.pop(item.attempt, None)
        if state := self._states.get(item.attempt):
            state.newest_event = max([state.newest_event, *(event.time for event in events)])
