"""The ledger's deduplication, retention and versions."""

import sqlite3
import stat
import time
from types import SimpleNamespace

import pytest

from requeue.ledger.ledger import Ledger
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind, LedgerEntry


def test_the_ledger_stores_an_event_once_and_keeps_owners_apart(tmp_path):
    ledger = Ledger(tmp_path / "ledger.db", write=True)
    real = Event(run="7-1", attempt=Attempt(7), kind=Kind.STARTED, reason="'); DROP TABLE events")
    forged = Event(
        run="7-1",
        attempt=Attempt(8),
        kind=Kind.CANCELLED,
        reason="not mine",
        attributes={"successor": 7},
    )
    assert ledger.add([LedgerEntry(real, 1000)]) == [real]
    assert ledger.add([LedgerEntry(real, 1000)]) == []
    ledger.add([LedgerEntry(forged, 1001)])
    assert Ledger.if_readable(tmp_path / "ledger.db").about_run("7") == [real]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("ledger.db*")} == {0o600}


def test_retention_bounds_the_ledger_by_age_and_by_number(tmp_path):
    ledger = Ledger(tmp_path / "ledger.db", write=True)
    now = time.time()
    events = [Event(time=now - age, node="n1", kind=Kind.NOTED, reason="") for age in (99, 3, 2, 1)]
    ledger.add(LedgerEntry(event, None) for event in events)
    ledger.prune(seconds=50, max_events=9)
    assert ledger.about_node("n1") == events[1:]
    ledger.prune(seconds=50, max_events=2)
    assert ledger.about_node("n1") == events[2:]


def test_the_ledger_keeps_an_attempts_last_save_and_a_step_time_for_each_six_hours():
    ledger, run = Ledger(None, write=True), {"run": "7-1", "attempt": Attempt(7), "reason": ""}
    events = [
        Event(time=hour * 3600.0, kind=kind, **run)
        for hour in range(1, 12)
        for kind in (Kind.PACE, Kind.SAVED)
    ]
    ledger.add(LedgerEntry(event, 1000) for event in events)
    assert ledger.add(LedgerEntry(event, 1000) for event in events) == []
    assert set(map(repr, ledger.about_run("7"))) == set(map(repr, [events[8], *events[-2:]]))


def test_a_newer_ledger_is_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "ledger.db").execute("PRAGMA user_version = 2")
    with pytest.raises(ResurgeError, match="upgrade Resurge"):
        Ledger(tmp_path / "ledger.db", write=True)


@pytest.mark.parametrize(("simulated", "mode"), [("nfs4", "delete"), ("xfs", "wal")])
def test_a_ledger_that_other_hosts_can_open_uses_no_shared_memory(
    tmp_path, monkeypatch, simulated, mode
):
    Ledger(tmp_path / "ledger.db", write=True)._database.close()
    table = [("/", "ext4"), (str(tmp_path), "autofs"), (str(tmp_path), simulated)]
    mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in table]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    Ledger(tmp_path / "ledger.db", write=True)
    assert sqlite3.connect(tmp_path / "ledger.db").execute("PRAGMA journal_mode").fetchone() == (
        mode,
    )
