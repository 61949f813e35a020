"""The stream of events. One may be in it twice: the ledger keeps it once."""

from collections.abc import Sequence
from typing import Any

import msgspec

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Entry, decode_event
from slurm_hooks.core.log import log
from slurm_hooks.stream.server import Server

_MOST_AT_ONCE = 5000


def publish(server: Server, entries: Sequence[Entry]) -> bool:
    """Return whether Redis has taken them."""

    def add(client: Any) -> bool:
        pipeline = client.pipeline(transaction=False)
        for event, owner in entries:
            fields = {"event": msgspec.json.encode(event), "owner": "" if owner is None else owner}
            pipeline.xadd(server.key("events"), fields, maxlen=server.config.max_events)
        pipeline.execute()
        return True

    return not entries or bool(server.ask(add))


def read_after(server: Server, place: str) -> tuple[list[Entry], str]:
    """The next entries and the place after them. The first place is "0"."""
    key, entries = server.key("events"), []
    found = server.ask(lambda client: client.xrange(key, f"({place}", count=_MOST_AT_ONCE)) or []
    for _, fields in found:
        try:
            owner = int(fields[b"owner"]) & 0xFFFFFFFF if fields[b"owner"] else None
            entries.append(Entry(decode_event(fields[b"event"]), owner))
        except (KeyError, ValueError, ResurgeError) as error:
            log.error("passing over an entry of the stream: %s", error)
    return entries, found[-1][0].decode() if found else place
