"""Reads and writes a run's record in the background, since its file system may hang."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from ckpt.runs.job_context import CurrentRun
from ckpt.runs.record import History, RunRecord
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import Payload, to_attributes

_TIMEOUT_SECONDS = 30
_BRIEF_TIMEOUT_SECONDS = 0.25
_RETRY_SECONDS = 2


class Recorder:
    """Writes events in order, in a thread that runs while there is work. Any thread may call it.

    It keeps unwritten events in memory, so the history is complete during an outage. Outside Slurm
    all stay there, and the leader's `ProgressWriter` copies them to a record for the reports.
    """

    def __init__(self, run: CurrentRun) -> None:
        self._record, self._attempt = run.record, run.attempt
        self._changed = threading.Condition()  # guards the rest
        self._stored: list[Event] = []
        self._unwritten: deque[Event] = deque()
        self._busy_since: float | None = None  # the thread's start, or its last write
        self._must_sync = self._must_read = self._has_warned = False
        self._retry: threading.Timer | None = None
        self.is_up_to_date = True  # whether the record had every event at the last full wait

    def emit(
        self, kind: Kind, reason: str, cause: Cause | None = None, payloads: Iterable[Payload] = ()
    ) -> None:
        """Add an event without waiting for the disk."""
        text, fields = one_line(reason), to_attributes(*payloads)
        self.add(Event(kind=kind, cause=cause, reason=text, attributes=fields))

    def warn(
        self, warning: str, cause: Cause | None = None, payloads: Iterable[Payload] = ()
    ) -> None:
        """Log a warning, and add it as an event."""
        log.warning("%s", one_line(warning))
        self.emit(Kind.TROUBLE, warning, cause, payloads)

    def add(self, event: Event) -> None:
        """Add an event as one of this attempt's, without waiting for the disk."""
        run = self._record.id if self._record else None
        event = msgspec.structs.replace(event, run=run, attempt=self._attempt)
        with self._changed:
            self._unwritten.append(event)
        self._start_sync()

    def flush(self, *, read: bool = False, is_brief: bool = False) -> None:
        """Wait for the events to be written. The timeout counts from when the disk got stuck."""
        self._start_sync(read=read)
        timeout = _BRIEF_TIMEOUT_SECONDS if is_brief else _TIMEOUT_SECONDS
        with self._changed:
            while self._busy_since and (left := self._busy_since + timeout - time.monotonic()) > 0:
                self._changed.wait(left)
            if not (is_brief and self._busy_since):
                self.is_up_to_date = not (self._unwritten or self._busy_since)

    def history(self, *, is_brief: bool = False) -> History:
        """Flush, and return all of the run's events that are known, written or not."""
        self.flush(read=True, is_brief=is_brief)
        with self._changed:
            last = max((event.sequence or 0 for event in self._stored), default=0)
            numbered = enumerate(self._unwritten, last + 1)
            unwritten = [msgspec.structs.replace(event, sequence=n) for n, event in numbered]
            return History([*self._stored, *unwritten])

    def _start_sync(self, *, read: bool = False) -> None:
        with self._changed:
            self._must_sync = True
            self._must_read |= read
            if self._busy_since or not self._record:
                return
            self._busy_since = time.monotonic()
        try:  # not a daemon, so that the process's exit waits for the events
            threading.Thread(
                None, self._run, "resurge-record", [self._record], daemon=False
            ).start()
        except RuntimeError:  # Python is exiting, or out of threads
            self._run(self._record)

    def _run(self, record: RunRecord) -> None:
        while True:
            with self._changed:
                if not self._must_sync:
                    self._busy_since = None
                    self._changed.notify_all()
                    return
                read, self._must_sync, self._must_read = self._must_read, False, False
            try:
                try:
                    self._write(record)
                finally:  # a full disk can still be read
                    if read:
                        self._stored = record.history().events
            except (OSError, ResurgeError) as error:
                self._retry_later(error)

    def _write(self, record: RunRecord) -> None:
        while self._unwritten:
            event = record.store(self._unwritten[0])
            with self._changed:
                self._stored.append(event)
                self._unwritten.popleft()
                self._busy_since = time.monotonic()

    def _retry_later(self, error: Exception) -> None:
        if not self._has_warned:
            log.warning("cannot update the run record, and will try again: %s", error)
        self._has_warned = True
        if self._retry:
            self._retry.cancel()
        self._retry = threading.Timer(_RETRY_SECONDS, self._start_sync)
        self._retry.daemon = True
        with suppress(RuntimeError):  # the next event tries again
            self._retry.start()
