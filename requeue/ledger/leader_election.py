"""What controllers share through Redis: a lease, the leader's bookmark, and their events.

The lease only saves work. It is `resume` that keeps two controllers from doubling a job, so one
that cannot reach Redis simply leads.
"""

import os
import socket
from typing import Any

from requeue.ledger.ledger import Ledger
from slurm_hooks.core.config import RedisConfig
from slurm_hooks.core.events import Event, one_line
from slurm_hooks.stream.redis_client import RedisClient, publish, read_after


class LeaderElection:
    def __init__(self, config: RedisConfig) -> None:
        self.server = RedisClient(config)
        self._name = f"{socket.gethostname()}:{os.getpid()}".encode()
        self._lease, self._cursor = self.server.key("leader"), self.server.key("bookmark")

    def other_leader(self) -> str | None:
        holder = self.server.ask(lambda client: client.get(self._lease))
        is_other = holder not in (None, self._name)
        return one_line(holder.decode(errors="replace")) if holder and is_other else None

    def lead(self) -> bool:
        """Take or renew the lease. False only if another holds it."""
        milliseconds = int(self.server.config.lease * 1000)

        def take(client: Any) -> bool:
            client.set(self._lease, self._name, nx=True, px=milliseconds)
            is_ours = client.get(self._lease) == self._name
            return bool(is_ours and client.pexpire(self._lease, milliseconds))

        return self.server.ask(take) is not False

    def cursor(self) -> str | None:
        text = self.server.ask(lambda client: client.get(self._cursor))
        return text.decode(errors="replace") if text else None

    def share_cursor(self, text: str) -> None:
        self.server.ask(lambda client: client.set(self._cursor, text))

    def exchange_events(self, ledger: Ledger) -> list[Event]:
        """Return those that are new to `ledger`."""
        ledger.send(lambda entries: publish(self.server, entries))
        position = ledger.note("stream") or "0"
        entries, next_position = read_after(self.server, position)
        events = ledger.add(entries)
        if next_position != position:
            ledger.set_note("stream", next_position)
        return events
