"""Chooses the events that admins are notified of, and sends digests of them through apprise."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import NotifyConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.core.files import read_secret
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import OutageInfo

if TYPE_CHECKING:
    from apprise import Apprise

MAX_LINES = 20
_MAX_WAITS = 5  # after which a message goes out, though events keep coming
_TRIES = 3
_MAX_AGE_SECONDS = 3600  # a new ledger is handed all that Redis still holds
_HEADLINES = {
    Kind.DRAINED: "drained",
    Kind.OBSERVED: "only observed",
    Kind.HELD: "held",
    Kind.INTERRUPTED: "interrupted",
    Kind.RESUBMITTED: "resubmitted",
    Kind.REQUEUED: "requeued",
    Kind.SLURM_REQUEUED: "requeued",
    Kind.STOPPED: "not resubmitted",
    Kind.TROUBLE: "in trouble",
}
# These leave out a script's own errors, and routine ends such as preemption.
_FAILURES = (
    *(Cause.GPU_FAULT, Cause.NODE_FAILURE, Cause.NETWORK, Cause.STORAGE, Cause.STRAGGLER),
    *(Cause.COLLECTIVE_TIMEOUT, Cause.HANG, Cause.PEER_DIED, Cause.RENDEZVOUS),
)
# Chat services take these for mentions and links, and a reason can hold a user's text.
_HARMLESS_LOOKALIKES = str.maketrans("<>@[]", "\u2039\u203a\uff20()")


class Notification(NamedTuple):
    """Holds the text of one notification."""

    title: str
    body: str


def should_notify(event: Event, now: float) -> bool:
    """Return whether an event is recent, and of interest to an admin."""
    if event.kind not in _HEADLINES or event.time < now - _MAX_AGE_SECONDS:
        return False
    if event.kind is Kind.TROUBLE:  # the controller's own, or a fault that stays in service
        return event.cause is not None if event.node else event.run is None
    return bool(event.node) or event.cause in _FAILURES


def subject_of(event: Event) -> str:
    """Return the nodes or the job that an event is about."""
    if event.attempt and not event.node:
        return f"job {event.attempt}"
    return event.node or one_line(event.payload(OutageInfo).nodes) or "controller"


class Digest:
    """Gathers events into one message, whose size is bounded however many they are."""

    def __init__(self) -> None:
        self._first: list[Event] = []
        self._counts = Counter[str]()

    def add(self, event: Event) -> None:
        """Count an event, and keep it if it is among the first."""
        self._counts[_HEADLINES[event.kind]] += 1
        if len(self._first) < MAX_LINES:
            self._first.append(event)

    def message(self) -> Notification:
        """Return a message with counts in its title and the first events in its body."""
        events = sorted(self._first, key=lambda event: event.time)
        lines = [f"{subject_of(event)}: {event.reason}" for event in events]
        if left_out := self._counts.total() - len(events):
            lines.append(f"and {left_out} more; see `resurge status`")
        subjects = {_HEADLINES[event.kind]: subject_of(event) for event in events}
        title = ", ".join(
            f"{subjects[what] if count == 1 and what in subjects else count} {what}"
            for what, count in self._counts.items()
        )
        return Notification(_as_text(f"Resurge: {title}"), "\n".join(map(_as_text, lines)))


def _as_text(line: str) -> str:
    return one_line(line).translate(_HARMLESS_LOOKALIKES)


class Route(NamedTuple):
    """Wraps one apprise URL."""

    name: str  # without its URL, which is a secret
    service: "Apprise"

    def send(self, message: Notification) -> bool:
        """Send a message, and return whether the service took it."""
        # As a warning, since Opsgenie opens no alert for anything milder.
        return bool(self.service.notify(message.body, message.title, "warning", body_format="text"))


def read_routes(config: NotifyConfig) -> list[Route]:
    """Load the routes of notify.urls_file without sending anything, or raise ResurgeError."""
    path = config.urls_file
    if not path:
        raise ResurgeError("nobody is notified; set notify.urls_file to a file of apprise URLs")
    lines = map(str.strip, read_secret(path, "notify.urls_file").splitlines())
    try:
        from apprise import Apprise
    except ImportError:
        raise ResurgeError("notifications need apprise; install Resurge's extra `notify`") from None
    logging.getLogger("apprise").setLevel(logging.CRITICAL)  # it can quote a URL
    routes = []
    for number, url in enumerate(lines, 1):
        if url and not url.startswith("#"):
            if not (service := Apprise()).add(url):
                raise ResurgeError(f"{path}, line {number}: not a URL that apprise can use")
            routes.append(Route(f"{url.partition(':')[0]} (line {number})", service))
    if not routes:
        raise ResurgeError(f"{path} is empty; write one apprise URL on each line")
    return routes


class Notifier:
    """Sends digests from a thread of its own, while this controller is the leader."""

    def __init__(self, config: NotifyConfig, is_leader: Callable[[], bool]) -> None:
        self._config, self._is_leader = config, is_leader
        self._digest, self._lock, self._has_events = Digest(), threading.Lock(), threading.Event()
        self.last_error = ""
        threading.Thread(target=self._run, daemon=True).start()

    def add(self, events: Iterable[Event]) -> None:
        """Queue the events that merit a notification, without waiting for the network."""
        now = time.time()
        with self._lock:
            for event in (event for event in events if should_notify(event, now)):
                self._digest.add(event)
                self._has_events.set()

    def _run(self) -> NoReturn:
        self._routes()  # so that a mistake shows before the first notification is due
        while True:
            message = self._gather()
            # A standby gathers too, and so can send for a leader that dies meanwhile.
            if self._is_leader():
                self._send(message)

    def _gather(self) -> Notification:
        """Collect events until none has come for notify.wait, and return their digest."""
        self._has_events.wait()
        for _ in range(_MAX_WAITS):
            self._has_events.clear()
            time.sleep(self._config.wait)
            if not self._has_events.is_set():
                break
        with self._lock:
            self._has_events.clear()
            digest, self._digest = self._digest, Digest()
        return digest.message()

    def _send(self, message: Notification) -> None:
        routes = self._routes()
        for tries in range(_TRIES if routes else 0):
            time.sleep(self._config.wait if tries else 0)
            if not (routes := [route for route in routes if not route.send(message)]):
                self.last_error = ""
                return
            names = ", ".join(route.name for route in routes)
            self._log_error(f"{names} did not take a message; try `resurge notify --test`")

    def _routes(self) -> list[Route]:
        try:
            return read_routes(self._config)
        except ResurgeError as error:
            self._log_error(str(error))
        except Exception as error:  # from one of apprise's many plugins; its text can quote a URL
            self._log_error(f"apprise raised {type(error).__name__}; check notify.urls_file")
        return []

    def _log_error(self, error: str) -> None:
        if error != self.last_error:
            log.error("notifications are failing: %s", error)
        self.last_error = error
