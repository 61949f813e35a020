"""The stream of events. One may be in it twice: the ledger keeps it once."""

from collections.abc import Sequence
from typing import Any

import msgspec

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import LedgerEntry, decode_event
from slurm_hooks.core.log import log
from slurm_hooks.stream.server import RedisClient

_MOST_AT_ONCE = 5000


def publish(server: RedisClient, entries: Sequence[LedgerEntry]) -> bool:
    """Return whether Redis has taken them."""

    def add(client: Any) -> bool:
        pipeline = client.pipeline(transaction=False)
        for event, owner in entries:
            fields = {"event": msgspec.json.encode(event), "owner": "" if owner is None else owner}
            pipeline.xadd(server.key("events"), fields, maxlen=server.config.max_events)
        pipeline.execute()
        return True

    return not entries or bool(server.ask(add))


def read_after(server: RedisClient, place: str) -> tuple[list[LedgerEntry], str]:
    """The next entries and the place after them. The first place is "0"."""
    key, entries = server.key("events"), []
    found = server.ask(lambda client: client.xrange(key, f"({place}", count=_MOST_AT_ONCE)) or []
    for _, fields in found:
        try:
            owner = int(fields[b"owner"]) & 0xFFFFFFFF if fields[b"owner"] else None
            entries.append(LedgerEntry(decode_event(fields[b"event"]), owner))
        except (KeyError, ValueError, ResurgeError) as error:
            log.error("passing over an entry of the stream: %s", error)
    return entries, found[-1][0].decode() if found else place
