"""The ledger: an append-only SQLite log of the cluster's events. It is the admin's."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import msgspec

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, decode_event
from slurm_hooks.core.formats import require_known

VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS events (
    time REAL NOT NULL, owner INTEGER, run TEXT, job INTEGER, successor INTEGER, node TEXT,
    kind TEXT NOT NULL, event TEXT NOT NULL UNIQUE
);
CREATE INDEX IF NOT EXISTS events_by_run ON events (run);
CREATE INDEX IF NOT EXISTS events_by_job ON events (job);
CREATE INDEX IF NOT EXISTS events_by_successor ON events (successor);
CREATE INDEX IF NOT EXISTS events_by_node ON events (node);
PRAGMA user_version = {VERSION};
"""


class Ledger:
    def __init__(self, path: Path, *, write: bool = False) -> None:
        try:
            if write:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(mode=0o600)
            uri = f"{path.absolute().as_uri()}?mode={'rw' if write else 'ro'}"
            self._database = sqlite3.connect(uri, uri=True)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            require_known(version, VERSION, path)
            if write:
                self._database.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise ResurgeError(
                f"cannot open the ledger {path}: {error}; check controller.ledger"
            ) from None

    @classmethod
    def if_readable(cls, path: Path) -> "Ledger | None":
        return cls(path) if os.access(path, os.R_OK) and path.stat().st_size else None

    def add(self, events: Iterable[Event], owner: int | None = None) -> list[Event]:
        """Return those that are new. An event that is seen again is stored once."""
        with self._database:
            return [event for event in events if self._insert(event, owner)]

    def about_node(self, node: str) -> list[Event]:
        return self._select("node = :name", node)

    def about_run(self, name: str) -> list[Event]:
        """The events of a run, given its id or that of any of its jobs."""
        # With the owner, because users write their own events and could name another's run.
        latest = """SELECT run, owner FROM events
                    WHERE run = :name OR successor = :name OR (job = :name AND run NOT NULL)
                    ORDER BY rowid DESC LIMIT 1"""
        return self._select(f"(run, owner) = ({latest}) OR (job = :name AND run IS NULL)", name)

    def runs_since(self, time: float) -> list[list[Event]]:
        runs = defaultdict(list)
        query = """SELECT run, owner, event FROM events
                   WHERE run IN (SELECT run FROM events WHERE time > ?) ORDER BY time"""
        for run, owner, text in self._database.execute(query, (time,)):
            runs[run, owner].append(decode_event(text.encode()))
        return list(runs.values())

    def drained_nodes(self) -> set[str]:
        """The nodes whose latest event is a drain."""
        query = "SELECT node, kind, max(rowid) FROM events WHERE node IS NOT NULL GROUP BY node"
        return {node for node, kind, _ in self._database.execute(query) if kind == "drained"}

    def _insert(self, event: Event, owner: int | None) -> bool:
        job, text = event.attempt and event.attempt.job, msgspec.json.encode(event).decode()
        successor = event.figures.get("successor")
        row = (event.time, owner, event.run, job, successor, event.node, event.kind.value, text)
        query = "INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        return self._database.execute(query, row).rowcount > 0

    def _select(self, condition: str, name: str) -> list[Event]:
        query = f"SELECT event FROM events WHERE {condition} ORDER BY time, rowid"
        rows = self._database.execute(query, {"name": name})
        return [decode_event(text.encode()) for (text,) in rows]
