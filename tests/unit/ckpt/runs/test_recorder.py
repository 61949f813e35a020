"""Access to a run record whose file system hangs or fails."""

import threading
from types import SimpleNamespace

import pytest

from ckpt.runs.record import RunRecord
from ckpt.runs.recorder import Recorder
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.events import Attempt, Kind


@pytest.fixture
def run(tmp_path):
    return SimpleNamespace(record=RunRecord(tmp_path / "run"), attempt=Attempt(7))


@pytest.fixture
def answers(monkeypatch):
    """Make writes hang until this event is set."""
    event, store = threading.Event(), RunRecord.store
    monkeypatch.setattr(RunRecord, "store", lambda *given: event.wait() and store(*given))
    yield event
    event.set()


def stored(run):
    return [event.kind for event in run.record.history().events]


def test_the_history_is_kept_while_the_record_hangs_or_fails(run, answers, monkeypatch):
    monkeypatch.setattr("ckpt.runs.recorder._TIMEOUT_SECONDS", 0.01)
    recorder = Recorder(run)
    recorder.emit(Kind.STARTED, "while it hangs")
    assert len(recorder.history().events) == 1
    answers.set()
    recorder.emit(Kind.RESTARTED, "while its directory is missing")
    assert len(recorder.history().events) == 2
    assert not recorder.is_up_to_date
    run.record.directory.mkdir()
    wait_until(lambda: stored(run) == [Kind.STARTED, Kind.RESTARTED], "a retry, unasked")
    wait_until(lambda: recorder.history() and recorder.is_up_to_date, "the record to catch up")


def test_a_brief_wait_that_times_out_does_not_rule_out_a_resubmission(run, answers):
    run.record.directory.mkdir()
    recorder = Recorder(run)
    recorder.emit(Kind.STARTED, "while it hangs")
    assert recorder.history(is_brief=True).last(Kind.STARTED)
    assert recorder.is_up_to_date
    answers.set()
    recorder.flush()
    assert stored(run) == [Kind.STARTED]
