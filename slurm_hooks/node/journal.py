"""The node's own log of what was found and done."""

import logging
from contextlib import suppress
from pathlib import Path

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, decode_event, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.stuck import with_io_timeout

_MAX_BYTES = 1 << 20


def note(
    node: NodeConfig, kind: Kind, reason: str, cause: Cause | None = None, *, is_bad: bool = False
) -> None:
    event = Event(node=node.slurm_name, kind=kind, cause=cause, reason=one_line(reason))
    note_event(node, event, logging.ERROR if is_bad else logging.WARNING)


def note_event(node: NodeConfig, event: Event, level: int = logging.WARNING) -> None:
    log.log(level, "%s: %s", node.slurm_name, event.reason)
    older, newer = journal_files(node, node.slurm_name)

    def append() -> None:
        newer.parent.mkdir(parents=True, exist_ok=True)
        with newer.open("ab") as file:
            file.write(msgspec.json.encode(event) + b"\n")
            if file.tell() > _MAX_BYTES:
                newer.replace(older)

    with_io_timeout(append)


def read_journal(node: NodeConfig, name: str) -> list[Event]:
    """Empty where that node's state_dir cannot be seen."""
    events = []
    for path in journal_files(node, name):
        for line in (with_io_timeout(path.read_bytes) or b"").splitlines():
            with suppress(ValueError, ResurgeError):
                events.append(decode_event(line))
    return [event for event in events if event.node == name]


def journal_files(node: NodeConfig, name: str) -> tuple[Path, Path]:
    folder = node.path(node.state_dir, name)
    return folder / "events.older.jsonl", folder / "events.jsonl"
