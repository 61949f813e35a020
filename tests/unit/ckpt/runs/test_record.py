"""A run's record: its privacy, its order, and how it survives damage."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PLAIN_USER, make_job, needs_root

from ckpt.runs.record import History, RunRecord
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind


@pytest.fixture
def record(tmp_path):
    return RunRecord.open(make_job(work_dir=str(tmp_path), submit_time=1))


def test_a_record_is_private_and_ignored_by_git(record):
    record.append(Kind.STARTED, Attempt(7), "started")
    (events,) = record.directory.iterdir()
    assert stat.S_IMODE(events.stat().st_mode) == 0o600
    assert stat.S_IMODE(record.directory.stat().st_mode) == 0o700
    assert (record.directory.parent / ".gitignore").read_text() == "*\n"


def test_a_torn_line_costs_only_itself(record):
    record.append(Kind.STARTED, Attempt(7), "before")
    with next(record.directory.iterdir()).open("ab") as file:
        file.write(b'{"version":1,"ti')
    record.append(Kind.FINISHED, Attempt(7), "after\n\x1b[31m\udcff")
    assert [event.reason for event in record.history().events] == ["before", "after [31m"]


def test_a_newer_format_is_refused_not_skipped(record):
    (record.directory / "events.other.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(ResurgeError, match="upgrade Resurge"):
        record.history()


@needs_root
def test_someone_elses_record_is_never_read(record, tmp_path):
    os.chown(record.directory, PLAIN_USER.pw_uid, PLAIN_USER.pw_gid)
    assert RunRecord.find(tmp_path, "7") is None
    assert RunRecord.all_in(tmp_path) == []


def test_the_first_successor_that_is_named_wins(record):
    record.after(Attempt(7)).mkdir()
    with ThreadPoolExecutor(8) as pool:
        named = set(pool.map(lambda job: record.name_successor(Attempt(7), job), range(8, 40)))
    assert named == {record.successor_of(Attempt(7))}


def test_events_are_ordered_by_sequence_whatever_the_hosts_clocks_say(tmp_path, monkeypatch):
    record = RunRecord(tmp_path)
    for step, (host, now) in enumerate([("a", 5000), ("b", 100), ("a", 50), ("b", 9000), ("c", 1)]):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        record.store(Event(time=now, kind=Kind.SAVED, reason="", attributes={"step": step}))
    assert [event.attributes["step"] for event in record.history().events] == [0, 1, 2, 3, 4]
    unnumbered = [Event(time=now, kind=Kind.TROUBLE, reason="") for now in (0, 9001)]
    events = History([*unnumbered, *record.history().events]).events
    assert [events[0], events[-1]] == unnumbered
