"""The run's record, the claim on a successor, and the ledger."""

import os
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PLAIN_USER, make_job, needs_root

from ckpt.runs.record import History, RunRecord
from requeue.controller.privsep import sanitize
from requeue.ledger.ledger import Ledger
from requeue.resubmit.claim import claim
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind, LedgerEntry


@pytest.fixture
def record(tmp_path):
    return RunRecord.open(make_job(work_dir=str(tmp_path), submit_time=1))


def test_a_record_is_private_and_ignored_by_git(record):
    record.append(Kind.STARTED, Attempt(7), "started")
    (events,) = record.folder.iterdir()
    assert stat.S_IMODE(events.stat().st_mode) == 0o600
    assert stat.S_IMODE(record.folder.stat().st_mode) == 0o700
    assert (record.folder.parent / ".gitignore").read_text() == "*\n"


def test_a_torn_line_costs_only_itself(record):
    record.append(Kind.STARTED, Attempt(7), "before")
    with next(record.folder.iterdir()).open("ab") as file:
        file.write(b'{"version":1,"ti')
    record.append(Kind.FINISHED, Attempt(7), "after\n\x1b[31m\udcff")
    assert [event.reason for event in record.history().events] == ["before", "after [31m"]


def test_a_newer_format_is_refused_not_skipped(record):
    (record.folder / "events.other.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(ResurgeError, match="upgrade Resurge"):
        record.history()


@needs_root
def test_someone_elses_record_is_never_read(record, tmp_path):
    os.chown(record.folder, PLAIN_USER.pw_uid, PLAIN_USER.pw_gid)
    assert RunRecord.find(tmp_path, "7") is None
    assert RunRecord.all_in(tmp_path) == []


def test_a_claim_has_one_holder_at_a_time(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def increment(_):
        with claim(tmp_path):
            counter.write_text(str(int(counter.read_text()) + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(increment, range(40)))
    assert counter.read_text() == "40"


def test_a_claim_from_another_host_expires(tmp_path):
    (tmp_path / "claim-0").write_text("elsewhere 1\n")
    os.utime(tmp_path / "claim-0", (1, 1))
    with claim(tmp_path):
        assert (tmp_path / "claim-1").exists()


def test_the_ledger_stores_an_event_once_and_keeps_owners_apart(tmp_path):
    ledger = Ledger(tmp_path / "ledger.db", write=True)
    real = Event(run="7-1", attempt=Attempt(7), kind=Kind.STARTED, reason="'); DROP TABLE events")
    forged = Event(
        run="7-1",
        attempt=Attempt(8),
        kind=Kind.CANCELLED,
        reason="not mine",
        figures={"successor": 7},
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


def test_the_ledger_keeps_an_attempts_last_save_and_a_pace_for_each_six_hours():
    ledger, run = Ledger(None, write=True), {"run": "7-1", "attempt": Attempt(7), "reason": ""}
    events = [
        Event(time=hour * 3600.0, kind=kind, **run)
        for hour in range(1, 12)
        for kind in (Kind.PACE, Kind.SAVED)
    ]
    ledger.add(LedgerEntry(event, 1000) for event in events)
    assert ledger.add(LedgerEntry(event, 1000) for event in events) == []
    assert set(map(repr, ledger.about_run("7"))) == set(map(repr, [events[8], *events[-2:]]))


def test_the_first_successor_that_is_named_stands(record):
    record.after(Attempt(7)).mkdir()
    with ThreadPoolExecutor(8) as pool:
        named = set(pool.map(lambda job: record.name_successor(Attempt(7), job), range(8, 40)))
    assert named == {record.successor_of(Attempt(7))}


def test_a_newer_ledger_is_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "ledger.db").execute("PRAGMA user_version = 2")
    with pytest.raises(ResurgeError, match="upgrade Resurge"):
        Ledger(tmp_path / "ledger.db", write=True)


def test_what_an_owner_reports_is_bounded_and_cannot_speak_for_a_node():
    figures = {"step": "x", "successor": 2**70, "more": 1}
    event = sanitize(
        Event(node="n1", kind=Kind.DRAINED, reason="\x1b" + "x" * 9999, figures=figures)
    )
    assert (event.node, event.figures, event.reason) == (None, {}, "x" * 497 + "...")


def test_events_are_ordered_by_sequence_whatever_the_hosts_clocks_say(tmp_path, monkeypatch):
    record = RunRecord(tmp_path)
    for step, (host, now) in enumerate([("a", 5000), ("b", 100), ("a", 50), ("b", 9000), ("c", 1)]):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        record.store(Event(time=now, kind=Kind.SAVED, reason="", figures={"step": step}))
    assert [event.figures["step"] for event in record.history().events] == [0, 1, 2, 3, 4]
    unnumbered = [Event(time=now, kind=Kind.TROUBLE, reason="") for now in (0, 9001)]
    events = History([*unnumbered, *record.history().events]).events
    assert [events[0], events[-1]] == unnumbered
