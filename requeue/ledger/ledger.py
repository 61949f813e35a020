"""Stores the whole cluster's events in the ledger, a SQLite file that only the admin can read."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
import psutil
import xxhash

from slurm_hooks.core.config import ControllerConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, LedgerEntry, decode_event
from slurm_hooks.core.files import require_known_version
from slurm_hooks.core.payloads import Resubmission

VERSION = 1
_SCHEMA = f"""
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS events (
    time REAL NOT NULL, owner INTEGER, run TEXT, job INTEGER, successor INTEGER, node TEXT,
    kind TEXT NOT NULL, event TEXT NOT NULL, digest BLOB NOT NULL UNIQUE, unsent INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS events_by_time ON events (time);
CREATE INDEX IF NOT EXISTS events_by_run ON events (run);
CREATE INDEX IF NOT EXISTS events_by_job ON events (job);
CREATE INDEX IF NOT EXISTS events_by_successor ON events (successor) WHERE successor NOT NULL;
CREATE INDEX IF NOT EXISTS events_by_node ON events (node) WHERE node NOT NULL;
CREATE INDEX IF NOT EXISTS events_by_kind ON events (kind, node, time) WHERE run IS NULL;
CREATE INDEX IF NOT EXISTS events_unsent ON events (unsent) WHERE unsent;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, text TEXT NOT NULL);
PRAGMA user_version = {VERSION};
"""
_INSERT = """
INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (digest) DO UPDATE
SET time = excluded.time, event = excluded.event, unsent = excluded.unsent
WHERE excluded.time > time
"""
_SENT_AT_ONCE = 5000
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "weka", "fuse")


def ledger_path(config: ControllerConfig) -> Path:
    """Return the ledger's path: the config's, or else the default for this user."""
    if config.ledger:
        return Path(config.ledger).expanduser()
    own = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return (own if os.geteuid() else Path("/var/lib")) / "resurge/ledger.db"


def _journal_mode(path: Path) -> str:
    """Choose WAL unless other hosts may open the file, since WAL needs memory that all share."""
    real = path.resolve()
    mounts = (m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint))
    kinds = {len(mount.mountpoint): mount.fstype for mount in mounts}  # the last is on top
    return "DELETE" if kinds and kinds[max(kinds)].startswith(_NETWORK_FILE_SYSTEMS) else "WAL"


class Ledger:
    """Wraps one thread's connection to the ledger. Without a path, the ledger is in memory."""

    def __init__(self, path: Path | None, *, write: bool = False) -> None:
        try:
            if path and write:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(mode=0o600)
            uri = path and f"{path.absolute().as_uri()}?mode={'rw' if write else 'ro'}"
            self._database = sqlite3.connect(uri or ":memory:", uri=True)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            require_known_version(version, VERSION, path)
            if path and write:
                self._database.execute(f"PRAGMA journal_mode = {_journal_mode(path)}")
            if write:
                self._database.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise ResurgeError(
                f"cannot open the ledger {path}: {error}; check controller.ledger"
            ) from None

    @classmethod
    def if_readable(cls, path: Path) -> "Ledger | None":
        """Open the ledger for reading. Return None if it is missing, empty or not ours to read."""
        return cls(path) if os.access(path, os.R_OK) and path.stat().st_size else None

    def add(self, entries: Iterable[LedgerEntry], *, unsent: bool = False) -> list[Event]:
        """Store events, each only once, and return those that are new.

        An event replaces an older one with its `dedup_key`, or saves would be most of the ledger.
        """
        with self._database:
            return [entry.event for entry in entries if self._insert(entry, unsent)]

    def send(self, publish: Callable[[list[LedgerEntry]], bool]) -> None:
        """Offer the oldest unsent entries to `publish`. The ledger is the controller's outbox."""
        query = "SELECT rowid, event, owner FROM events WHERE unsent LIMIT ?"
        rows = self._database.execute(query, (_SENT_AT_ONCE,)).fetchall()
        if rows and publish([LedgerEntry(decode_event(text), owner) for _, text, owner in rows]):
            with self._database:
                done = "UPDATE events SET unsent = 0 WHERE rowid = ?"
                self._database.executemany(done, (row[:1] for row in rows))

    def prune(self, seconds: float, max_events: int) -> None:
        """Delete the events that are older than `seconds`, and all but the last `max_events`."""
        with self._database:
            self._database.execute("DELETE FROM events WHERE time < ?", (time.time() - seconds,))
            oldest = "DELETE FROM events WHERE rowid <= (SELECT max(rowid) FROM events) - ?"
            self._database.execute(oldest, (max_events,))

    def metadata(self, name: str) -> str | None:
        """Read a value that is kept beside the events, such as the controller's cursor."""
        row = self._database.execute("SELECT text FROM notes WHERE name = ?", (name,)).fetchone()
        return str(row[0]) if row else None

    def set_metadata(self, name: str, text: str) -> None:
        """Store a value beside the events."""
        with self._database:
            self._database.execute("REPLACE INTO notes VALUES (?, ?)", (name, text))

    def about_node(self, node: str) -> list[Event]:
        """Return a node's events, oldest first."""
        return self._select("node = :name", node)

    def of_kinds(self, kinds: Iterable[Kind], since: float = 0) -> list[Event]:
        """Return the later events of these kinds that no user has written, oldest first."""
        listed = ", ".join(f"'{kind.value}'" for kind in kinds)
        condition = f"kind IN ({listed}) AND run IS NULL AND owner IS NULL AND time > :name"
        return self._select(condition, since)

    def latest(self, kind: Kind, node: str) -> list[Event]:
        """Return a node's latest event of one kind, if it has any."""
        query = """SELECT event FROM events WHERE kind = ? AND node = ? AND run IS NULL
                   ORDER BY time DESC LIMIT 1"""
        return [decode_event(text) for (text,) in self._database.execute(query, (kind.value, node))]

    def about_run(self, name: str) -> list[Event]:
        """Return a run's events, given its id or that of any of its jobs."""
        # Users write their own events and could name another's run. Only job and owner are sure.
        latest = """SELECT run, owner FROM events
                    WHERE run = :name OR successor = :name OR (job = :name AND run NOT NULL)
                    ORDER BY job = CAST(:name AS INTEGER) DESC, rowid DESC LIMIT 1"""
        return self._select(f"(run, owner) = ({latest}) OR (job = :name AND run IS NULL)", name)

    def since(self, time: float, *, only_runs: bool = False) -> Iterator[tuple[Event, int | None]]:
        """Yield later events with their owners, after the earlier events of the same runs."""
        earlier = "+time <= :time AND run IN (SELECT run FROM events WHERE time > :time)"
        has_earlier = self._database.execute("SELECT 1 FROM events WHERE time <= ?", (time,))
        conditions = [earlier, "time > :time"] if has_earlier.fetchone() else ["time > :time"]
        of_runs = "AND +run NOT NULL" if only_runs else ""
        for condition in conditions:
            query = f"SELECT event, owner FROM events WHERE {condition} {of_runs} ORDER BY time"
            for text, owner in self._database.execute(query, {"time": time}):
                yield decode_event(text), owner

    def drained_nodes(self) -> set[str]:
        """Return the nodes that have not been returned to service since their latest drain."""
        query = """SELECT node, kind, max(time) FROM events
                   WHERE node NOT NULL AND kind IN ('drained', 'returned') GROUP BY node"""
        return {node for node, kind, _ in self._database.execute(query) if kind == "drained"}

    def _insert(self, entry: LedgerEntry, unsent: bool) -> bool:
        event, text = entry.event, msgspec.json.encode(entry.event)
        job, successor = event.attempt and event.attempt.job, event.payload(Resubmission).successor
        row = (event.time, entry.owner, event.run, job, successor, event.node, event.kind.value)
        identity = msgspec.json.encode((entry.owner, event.dedup_key)) if event.dedup_key else text
        digest = xxhash.xxh3_128_digest(identity)
        return self._database.execute(_INSERT, (*row, text.decode(), digest, unsent)).rowcount > 0

    def _select(self, condition: str, name: str | float) -> list[Event]:
        query = f"SELECT event FROM events WHERE {condition} ORDER BY time, rowid"
        return [decode_event(text) for (text,) in self._database.execute(query, {"name": name})]
