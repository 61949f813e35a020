"""The controller's ledger and peers. Their trouble must never keep a job from coming back."""

import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from requeue.controller.notifications import Notifier, subject_of
from requeue.controller.work_queue import ControllerCursor
from requeue.ledger.leader_election import LeaderElection
from requeue.ledger.ledger import Ledger, ledger_path
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, LedgerEntry
from slurm_hooks.core.log import log

_SECONDS_BETWEEN_PRUNES = 600
_SECONDS_BETWEEN_BOOKMARKS = 10  # unless the open incidents change
_ROUTINE = (Kind.SAVED, Kind.PACE)  # every running job has them every few minutes


class EventSink:
    def __init__(self, config: Config, is_leader: Callable[[], bool]) -> None:
        self._rules, self.is_leader = config.controller, is_leader
        self.notifier = Notifier(config.notify, is_leader) if config.notify.urls_file else None
        self.counts = Counter[tuple[Kind, Cause | None]]()
        self.ledger, self._is_on_disk = Ledger(None, write=True), False
        self.election = LeaderElection(config.redis) if config.redis.url else None
        self.trouble = ""
        self._next_prune = 0.0
        self._cursor = ControllerCursor(0, 0, [])
        self._open()
        if self.election and self.election.server.is_open_to_all():
            log.error("any user can write to Redis; give it a password, in redis.password_file")

    def record(self, entries: list[LedgerEntry]) -> None:
        events = [entry.event for entry in entries]
        with self._guarded():
            events = self.ledger.add(entries, unsent=self.election is not None)
        self._publish(events)

    def sync(self) -> None:
        with self._guarded():
            if self.election:
                self._publish(self.election.exchange_events(self.ledger))
            if time.monotonic() >= self._next_prune:
                self._next_prune = time.monotonic() + _SECONDS_BETWEEN_PRUNES
                self._open()
                self.ledger.prune(self._rules.retention, self._rules.max_events)

    def drained_nodes(self) -> set[str]:
        with self._guarded():
            return self.ledger.drained_nodes()
        return set()

    def cursor(self) -> ControllerCursor | None:
        """The newer of our own and the last leader's."""
        texts = [self.election.cursor() if self.election else None]
        with self._guarded():
            texts.append(self.ledger.note("bookmark"))
        found = filter(None, map(ControllerCursor.from_text, texts))
        return max(found, key=lambda cursor: cursor.time, default=None)

    def save_cursor(self, cursor: ControllerCursor, *, share: bool) -> None:
        is_recent = cursor.time < self._cursor.time + _SECONDS_BETWEEN_BOOKMARKS
        if is_recent and cursor.open == self._cursor.open:
            return
        self._cursor, text = cursor, cursor.as_text()
        if self.election and share:
            self.election.share_cursor(text)
        with self._guarded():
            self.ledger.set_note("bookmark", text)
            self.trouble = "" if self._is_on_disk else self.trouble

    def _publish(self, events: list[Event]) -> None:
        self.counts.update((event.kind, event.cause) for event in events)
        for event in (event for event in events if event.kind not in _ROUTINE):
            level = logging.WARNING if event.kind in (Kind.TROUBLE, Kind.STOPPED) else logging.INFO
            log.log(level, "%s: %s", subject_of(event), event.reason)
        if self.notifier:
            self.notifier.add(events)

    def _open(self) -> None:
        if not self._is_on_disk:
            with self._guarded():
                self.ledger, self._is_on_disk = Ledger(ledger_path(self._rules), write=True), True

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OverflowError, ResurgeError) as error:
            if str(error) != self.trouble:
                log.error("events are being lost, though jobs still come back: %s", error)
            self.trouble = str(error)
