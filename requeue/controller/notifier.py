"""Sending notifications through apprise, in a thread of their own."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from requeue.controller.digest import Digest, Message, is_news
from slurm_hooks.core.config import NotifyConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event
from slurm_hooks.core.log import log
from slurm_hooks.core.secrets import read_secret

if TYPE_CHECKING:
    from apprise import Apprise

_MOST_WAITS = 5  # after which a message goes out, though events keep coming
_TRIES = 3


class Route(NamedTuple):
    name: str  # without its URL, which is a secret
    service: "Apprise"

    def send(self, message: Message) -> bool:
        # As a warning, since Opsgenie opens no alert for anything milder.
        return bool(self.service.notify(message.body, message.title, "warning", body_format="text"))


def read_routes(config: NotifyConfig) -> list[Route]:
    """It sends nothing. The error says what keeps notifications from being routed."""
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
    def __init__(self, config: NotifyConfig, leads: Callable[[], bool]) -> None:
        self._config, self._leads = config, leads
        self._digest, self._lock, self._has_news = Digest(), threading.Lock(), threading.Event()
        self.trouble = ""
        threading.Thread(target=self._run, daemon=True).start()

    def hear(self, events: Iterable[Event]) -> None:
        now = time.time()
        with self._lock:
            for event in (event for event in events if is_news(event, now)):
                self._digest.add(event)
                self._has_news.set()

    def _run(self) -> NoReturn:
        self._routes()  # so that a mistake shows before the first incident
        while True:
            message = self._gather()
            # A standby gathers too, and so can speak for a leader that dies meanwhile.
            if self._leads():
                self._send(message)

    def _gather(self) -> Message:
        """Until a whole wait has brought nothing new."""
        self._has_news.wait()
        for _ in range(_MOST_WAITS):
            self._has_news.clear()
            time.sleep(self._config.wait)
            if not self._has_news.is_set():
                break
        with self._lock:
            self._has_news.clear()
            digest, self._digest = self._digest, Digest()
        return digest.message()

    def _send(self, message: Message) -> None:
        routes = self._routes()
        for tries in range(_TRIES if routes else 0):
            time.sleep(self._config.wait if tries else 0)
            if not (routes := [route for route in routes if not route.send(message)]):
                self.trouble = ""
                return
            names = ", ".join(route.name for route in routes)
            self._complain(f"{names} did not take a message; try `resurge notify --test`")

    def _routes(self) -> list[Route]:
        try:
            return read_routes(self._config)
        except ResurgeError as error:
            self._complain(str(error))
        except Exception as error:  # from one of apprise's many plugins; its text can quote a URL
            self._complain(f"apprise raised {type(error).__name__}; check notify.urls_file")
        return []

    def _complain(self, trouble: str) -> None:
        if trouble != self.trouble:
            log.error("notifications are failing: %s", trouble)
        self.trouble = trouble
