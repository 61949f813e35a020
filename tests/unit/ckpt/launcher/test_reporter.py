"""The leader's access to the run record."""

import threading
from types import SimpleNamespace

from ckpt.launcher import reporter
from ckpt.runs.record import RunRecord
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.events import Attempt, Kind


def test_the_leader_keeps_its_history_while_the_record_hangs_or_fails(tmp_path, monkeypatch):
    record, answers = RunRecord(tmp_path / "run"), threading.Event()
    store = RunRecord.store
    monkeypatch.setattr(RunRecord, "store", lambda *given: answers.wait() and store(*given))
    monkeypatch.setattr(reporter, "_RECORD_TIMEOUT_SECONDS", 0.01)
    recorder = reporter.Recorder(SimpleNamespace(record=record, attempt=Attempt(7)))
    recorder.emit(Kind.STARTED, "while it hangs")
    assert len(recorder.history().events) == 1
    answers.set()
    recorder.emit(Kind.RESTARTED, "while its directory is missing")
    assert len(recorder.history().events) == 2
    assert not recorder.is_up_to_date
    record.directory.mkdir()
    wait_until(lambda: recorder.history() and recorder.is_up_to_date, "the record to catch up")
    assert [event.kind for event in record.history().events] == [Kind.STARTED, Kind.RESTARTED]
