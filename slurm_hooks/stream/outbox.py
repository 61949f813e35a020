"""Sending a node's journal on to Redis. The journal is on disk, so an outage loses nothing."""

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
    def __init__(self, server: RedisClient, journal: Sequence[Path]) -> None:
        """`journal` is its files, oldest first."""
        self._server, self._journal = server, journal
        self._last_sent = journal[-1].with_name("last-sent.json")
        self._sizes: list[int] = []

    def run(self) -> NoReturn:
        while True:
            with suppress(OSError):
                self.flush()
            time.sleep(_POLL_SECONDS)

    def flush(self) -> None:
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
        if publish(self._server, entries):
            self._server.close()  # a cluster has more nodes than Redis allows clients
            self._sizes = sizes
            if unsent:
                self._last_sent.write_bytes(unsent[-1])
