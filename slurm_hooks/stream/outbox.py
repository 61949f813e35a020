"""Sends a node's journal on to Redis. The journal is on disk, so an outage loses nothing."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import LedgerEntry, decode_event
from slurm_hooks.stream.redis_client import RedisClient, publish

_POLL_SECONDS = 1


class Outbox:
    """Publishes new lines of the journal's files, given oldest first. It has its own thread."""

    def __init__(self, redis: RedisClient, journal: Sequence[Path]) -> None:
        self._redis, self._journal = redis, journal
        self._last_sent = journal[-1].with_name("last-sent.json")
        self._sizes: list[int] = []

    def run(self) -> NoReturn:
        """Flush once a second, for ever."""
        while True:
            with suppress(OSError):
                self.flush()
            time.sleep(_POLL_SECONDS)

    def flush(self) -> None:
        """Publish the lines after the last one that Redis has taken."""
        files = [path for path in self._journal if path.exists()]
        sizes = [path.stat().st_size for path in files]
        if sizes == self._sizes:
            return
        lines = [line for path in files for line in path.read_bytes().split(b"\n")[:-1]]
        last = self._last_sent.read_bytes() if self._last_sent.exists() else None
        unsent = lines[lines.index(last) + 1 :] if last in lines else lines
        entries = []
        for line in unsent:
            with suppress(ValueError, ResurgeError):  # torn by a crash
                entries.append(LedgerEntry(decode_event(line), None))
        if publish(self._redis, entries):
            self._redis.close()  # a cluster has more nodes than Redis allows clients
            self._sizes = sizes
            if unsent:
                self._last_sent.write_bytes(unsent[-1])
