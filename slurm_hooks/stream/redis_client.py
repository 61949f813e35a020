"""The connection to Redis, and the stream of events in it.

Nothing depends on Redis, so an error is logged once and waited out. An event may be in the stream
twice, and the ledger keeps it once.
"""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from slurm_hooks.core.config import RedisConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import LedgerEntry, decode_event, one_line
from slurm_hooks.core.log import log

T = TypeVar("T")

_TIMEOUT_SECONDS = 1
_MAX_READ_COUNT = 5000
_RETRY_SECONDS = 3


class RedisClient:
    """Connects on demand, and after an error fails fast for a few seconds."""

    def __init__(self, config: RedisConfig) -> None:
        self.config = config
        self.last_error = ""
        self._client: redis.Redis | None = None
        self._next_try = 0.0

    def key(self, name: str) -> str:
        """Return a key with the uid in it, so a user's controller never replaces the site's."""
        return f"{self.config.prefix}:{os.geteuid()}:{name}"

    def call(self, operation: Callable[[Any], T]) -> T | None:
        """Return the result of `operation` on a redis.Redis, or None while Redis is unusable."""
        if time.monotonic() < self._next_try:
            return None
        try:
            self._client = self._client or self._connect()
            result = operation(self._client)
        except (redis.RedisError, OSError, ValueError, TypeError) as error:  # the last two: the URL
            self.close()
            self._next_try = time.monotonic() + _RETRY_SECONDS
            if (problem := one_line(str(error)).rstrip(".")) != self.last_error:
                log.error("going on without Redis: %s; check the config's redis section", problem)
            self.last_error = problem
            return None
        if self.last_error:
            log.info("Redis is back")
        self.last_error = ""
        return result

    def close(self) -> None:
        """Disconnect until the next call."""
        if self._client:
            self._client.close()
        self._client = None

    def allows_anonymous(self) -> bool:
        """Return whether any user could write to it, knowing only what the config says."""
        try:
            with self._connect(anonymously=True) as client:
                client.delete(self.key("nothing"))
        except (redis.RedisError, OSError, ValueError, TypeError):
            return False
        return not self.config.url.startswith("unix:") and "ssl_keyfile" not in self.config.url

    def _connect(self, *, anonymously: bool = False) -> redis.Redis:
        file = "" if anonymously else self.config.password_file
        return redis.Redis.from_url(
            self.config.url,
            password=Path(file).read_text().strip() if file else None,
            protocol=2,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )


def publish(server: RedisClient, entries: Sequence[LedgerEntry]) -> bool:
    """Append entries to the stream, and return whether Redis has taken them."""

    def add(client: Any) -> bool:
        pipeline = client.pipeline(transaction=False)
        for event, owner in entries:
            fields = {"event": msgspec.json.encode(event), "owner": "" if owner is None else owner}
            pipeline.xadd(server.key("events"), fields, maxlen=server.config.max_events)
        pipeline.execute()
        return True

    return not entries or bool(server.call(add))


def read_after(server: RedisClient, position: str) -> tuple[list[LedgerEntry], str]:
    """Return the next entries and the position after them. The first position is "0"."""
    key, entries = server.key("events"), []
    # Not XRANGE, which can leave out its start only from Redis 6.2 on.
    streams = server.call(lambda client: client.xread({key: position}, count=_MAX_READ_COUNT))
    found = streams[0][1] if streams else []
    for _, fields in found:
        try:
            owner = int(fields[b"owner"]) & 0xFFFFFFFF if fields[b"owner"] else None
            entries.append(LedgerEntry(decode_event(fields[b"event"]), owner))
        except (KeyError, ValueError, ResurgeError) as error:
            log.error("skipping an unreadable entry of the Redis stream: %s", error)
    return entries, found[-1][0].decode() if found else position
