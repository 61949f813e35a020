"""Elects a leader among controllers through Redis, where they also share a cursor and events."""

import os
import socket
from typing import Any

from requeue.ledger.ledger import Ledger
from slurm_hooks.core.config import RedisConfig
from slurm_hooks.core.events import Event, one_line
from slurm_hooks.stream.redis_client import RedisClient, publish, read_after


class LeaderElection:
    """Holds this controller's connection to Redis.

    The lease only saves work: `resume` is what keeps two controllers from duplicating a job. So a
    controller that cannot reach Redis simply leads.
    """

    def __init__(self, config: RedisConfig) -> None:
        self.redis = RedisClient(config)
        self._name = f"{socket.gethostname()}:{os.getpid()}".encode()
        self._lease, self._cursor = self.redis.key("leader"), self.redis.key("bookmark")

    def other_leader(self) -> str | None:
        """Return the host and pid of the controller that holds the lease, unless it is this one."""
        holder = self.redis.call(lambda client: client.get(self._lease))
        is_other = holder not in (None, self._name)
        return one_line(holder.decode(errors="replace")) if holder and is_other else None

    def acquire_lease(self, min_seconds: float) -> bool:
        """Take or renew the lease. Return False only if another controller holds it."""
        milliseconds = int(max(self.redis.config.lease, min_seconds) * 1000)

        def take(client: Any) -> bool:
            client.set(self._lease, self._name, nx=True, px=milliseconds)
            is_ours = client.get(self._lease) == self._name
            return bool(is_ours and client.pexpire(self._lease, milliseconds))

        return self.redis.call(take) is not False

    def shared_cursor(self) -> str | None:
        """Return the cursor that the last leader shared."""
        text = self.redis.call(lambda client: client.get(self._cursor))
        return text.decode(errors="replace") if text else None

    def share_cursor(self, text: str) -> None:
        """Store the cursor for whichever controller leads next."""
        self.redis.call(lambda client: client.set(self._cursor, text))

    def exchange_events(self, ledger: Ledger) -> list[Event]:
        """Publish the ledger's unsent events, add the stream's to it, and return the new ones."""
        ledger.send(lambda entries: publish(self.redis, entries))
        position = ledger.metadata("stream") or "0"
        entries, next_position = read_after(self.redis, position)
        events = ledger.add(entries)
        if next_position != position:
            ledger.set_metadata("stream", next_position)
        return events
