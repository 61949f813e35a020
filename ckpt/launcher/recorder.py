"""The leader's access to the run's record, on a file system that may hang or fail."""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

import msgspec

from ckpt.runs.current import CurrentRun
from ckpt.runs.history import History
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Figures, Kind, one_line
from slurm_hooks.core.log import log

_RECORD_TIMEOUT_SECONDS = 30


class Recorder:
    """Reads and writes in a thread of its own, and keeps in memory what it cannot write.

    So the history stays whole through an outage, and outside Slurm, where there is no record.
    """

    def __init__(self, run: CurrentRun) -> None:
        self._record, self._attempt = run.record, run.attempt
        self._lock = threading.Lock()  # for the two lists
        self._stored: list[Event] = []
        self._unwritten: deque[Event] = deque()
        self._thread = ThreadPoolExecutor(1, "resurge-record")
        self._overdue: set[Future[None]] = set()
        self._has_warned = False

    @property
    def is_up_to_date(self) -> bool:
        """Whether the record had every event at the last `flush` or `history`."""
        return not (self._unwritten or self._overdue)

    def note(self, kind: Kind, reason: str, cause: Cause | None, figures: Figures) -> None:
        """Add an event without waiting for the disk."""
        run, attempt = self._record.id if self._record else None, self._attempt
        event = Event(
            run=run,
            attempt=attempt,
            kind=kind,
            cause=cause,
            reason=one_line(reason),
            figures=figures,
        )
        with self._lock:
            self._unwritten.append(event)
        self._thread.submit(self._sync, read=False)

    def flush(self, *, read: bool = False) -> None:
        """Wait for the events to be written, unless an earlier wait has yet to end."""
        is_stuck = not all(future.done() for future in self._overdue)
        if not is_stuck:
            future = self._thread.submit(self._sync, read=read)
            self._overdue = wait([future], _RECORD_TIMEOUT_SECONDS).not_done

    def history(self) -> History:
        self.flush(read=True)
        with self._lock:
            last = max((event.sequence or 0 for event in self._stored), default=0)
            numbered = enumerate(self._unwritten, last + 1)
            unwritten = [msgspec.structs.replace(event, sequence=n) for n, event in numbered]
            return History([*self._stored, *unwritten])

    def _sync(self, *, read: bool) -> None:
        if not self._record:
            return
        try:
            try:
                while self._unwritten:
                    event = self._record.store(self._unwritten[0])
                    with self._lock:
                        self._stored.append(event)
                        self._unwritten.popleft()
            finally:  # a full disk can still be read
                if read:
                    self._stored = self._record.history().events
        except (OSError, ResurgeError) as error:
            if not self._has_warned:
                log.warning("cannot keep the run's record for now: %s", error)
            self._has_warned = True
