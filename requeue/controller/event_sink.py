"""Sends the controller's events to the ledger, Redis, the log and the admins' notifications."""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from requeue.controller.notifications import Notifier, subject_of
from requeue.controller.work_queue import ControllerCursor
from requeue.ledger.drills import is_drill
from requeue.ledger.leader_election import LeaderElection
from requeue.ledger.ledger import Ledger, ledger_path
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, LedgerEntry
from slurm_hooks.core.log import log

T = TypeVar("T")

_CURSOR_KEY = "bookmark"
_SECONDS_BETWEEN_PRUNES = 600
_SECONDS_BETWEEN_CURSORS = 10  # unless the open items change
_ROUTINE = (Kind.SAVED, Kind.PACE)  # every running job has them every few minutes


class EventSink:
    """Stores events and the cursor. It logs storage errors, so that they block no resubmission.

    The main thread owns it. Until the ledger's file can be opened, the ledger is kept in memory.
    """

    def __init__(self, config: Config, is_leader: Callable[[], bool]) -> None:
        self._config, self.is_leader = config.controller, is_leader
        self.notifier = Notifier(config.notify, is_leader) if config.notify.urls_file else None
        self.counts = Counter[tuple[Kind, Cause | None]]()
        self.ledger, self._is_on_disk = Ledger(None, write=True), False
        self.election = LeaderElection(config.redis) if config.redis.url else None
        self.last_error = ""  # of the ledger
        self._next_prune = 0.0
        self._cursor = ControllerCursor(0, 0, [])
        self._open()
        if self.election and self.election.redis.allows_anonymous():
            log.error("any user can write to Redis; give it a password, in redis.password_file")

    def record(self, entries: list[LedgerEntry]) -> None:
        """Store events, and log, count and notify of those that are new."""
        events = [entry.event for entry in entries]
        with self._logging_errors():
            events = self.ledger.add(entries, unsent=self.election is not None)
        self._publish(events)

    def sync(self) -> None:
        """Exchange events with Redis, and now and then prune the ledger."""
        with self._logging_errors():
            if self.election:
                self._publish(self.election.exchange_events(self.ledger))
            if time.monotonic() >= self._next_prune:
                self._next_prune = time.monotonic() + _SECONDS_BETWEEN_PRUNES
                self._open()
                self.ledger.prune(self._config.retention, self._config.max_events)

    def with_ledger(self, action: Callable[[Ledger], T]) -> T | None:
        """Return the result of `action`, or None after logging an error of the ledger."""
        with self._logging_errors():
            return action(self.ledger)
        return None

    def load_cursor(self) -> ControllerCursor | None:
        """Return the newer of the ledger's cursor and the one in Redis."""
        own = ControllerCursor.from_text(self.with_ledger(lambda db: db.metadata(_CURSOR_KEY)))
        shared = self.election and ControllerCursor.from_text(self.election.shared_cursor())
        return shared.without_jobs() if shared and not (own and own.time >= shared.time) else own

    def save_cursor(self, cursor: ControllerCursor, *, share: bool) -> None:
        """Store the cursor in the ledger, and with `share` in Redis too."""
        is_recent = cursor.time < self._cursor.time + _SECONDS_BETWEEN_CURSORS
        if is_recent and (cursor.open, cursor.job_ids) == (self._cursor.open, self._cursor.job_ids):
            return
        self._cursor = cursor
        if self.election and share:
            self.election.share_cursor(cursor.without_jobs().as_text())
        with self._logging_errors():
            self.ledger.set_metadata(_CURSOR_KEY, cursor.as_text())
            self.last_error = "" if self._is_on_disk else self.last_error

    def _publish(self, events: list[Event]) -> None:
        # A launcher takes the signal of a cancellation for an interruption.
        cancelled = {(e.run, e.attempt) for e in events if e.kind is Kind.CANCELLED}
        events = [
            event
            for event in events
            if (event.kind, event.cause) != (Kind.INTERRUPTED, Cause.SIGNAL)
            or (event.run, event.attempt) not in cancelled
        ]
        self.counts.update((event.kind, event.cause) for event in events if not is_drill(event))
        for event in (event for event in events if event.kind not in _ROUTINE):
            log.log(event.log_level, "%s: %s", subject_of(event), event.reason)
        if self.notifier:
            self.notifier.add(events)

    def _open(self) -> None:
        if not self._is_on_disk:
            with self._logging_errors():
                self.ledger, self._is_on_disk = Ledger(ledger_path(self._config), write=True), True

    @contextmanager
    def _logging_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OverflowError, ValueError, ResurgeError) as error:
            if str(error) != self.last_error:
                log.error(
                    "the ledger is losing events, though jobs are still resubmitted: %s", error
                )
            self.last_error = str(error)
