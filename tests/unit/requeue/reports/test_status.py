"""What `resurge status` says of a run, and which output `resurge logs` reads."""

import os
from pathlib import Path

import pytest
from support import make_history, make_job

from ckpt.runs.output import OutputFiles
from ckpt.runs.progress import RunProgress
from ckpt.runs.record import RunRecord
from requeue.reports import format
from requeue.reports.logs import RunLogs, is_over
from requeue.reports.summary import summarize
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.core.payloads import Resubmission

RUNNING = {7: make_job(state="RUNNING")}


def at_step(kind, step, **more):
    return kind, {"attributes": {"step": step, **more}}


TRAINING = Kind.STARTED, at_step(Kind.TRAINING, 1), at_step(Kind.SAVED, 50)
PROGRESS = RunProgress(
    attempt=Attempt(7), step=60, stepped_at=2.5, step_seconds=2, total_steps=100, loss="nan"
)


def test_a_running_run_has_an_eta_and_a_note_once_it_stalls():
    run = summarize(make_history(*TRAINING), RUNNING, PROGRESS)
    (row,) = format.status_table([run], now=32).rows
    assert row[2:] == ["60/100", "nan", "2.00 s", "80.0 s", "50, 30.0 s ago", "1", "0"]
    assert format.status_note(run, now=32) is None
    assert format.status_note(run, now=602.5) == "no step for 10 min"


def test_the_step_goes_back_with_a_restore_and_the_checkpoint_stays_on_disk():
    history = make_history(*TRAINING, Kind.RESTARTED, at_step(Kind.RESTORED, 55))
    run = summarize(history, RUNNING, PROGRESS)
    assert (run.current_step, run.checkpoint.step, run.restarts) == (55, 50, 1)


@pytest.mark.parametrize(
    ("last", "job", "expected"),
    [
        (Kind.FINISHED, {"state": "RUNNING"}, False),
        (Kind.FINISHED, {"state": "COMPLETED"}, True),
        (Kind.FAILED, {"state": "FAILED"}, True),
        (Kind.INTERRUPTED, {"state": "FAILED"}, False),
        (Kind.INTERRUPTED, {"state": "CANCELLED"}, True),
        (Kind.INTERRUPTED, None, True),
        (Kind.SAVED, {"state": "NODE_FAIL"}, False),
    ],
)
def test_following_ends_only_when_no_job_can_follow(last, job, expected):
    assert is_over(make_history(Kind.STARTED, last), job and make_job(**job)) is expected


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("%u/%x-%j.out", "ada/a*b-12.out"),
        ("%A_%3a.%N", "10_002.n1"),
        ("100%%[1].%J", "100%[1].12"),
        (r"\%j", "%j"),
    ],
)
def test_sbatchs_patterns_are_filled_in(pattern, name, tmp_path):
    Path("ada").mkdir()
    for file in (name, "ada/axb-12.out", "100%1.12"):
        Path(file).touch()
    output = OutputFiles(patterns=[os.fsencode(tmp_path / pattern)], job_name=b"a*b")
    assert output.find(12, "10_2", "ada") == [tmp_path / name]


def test_the_last_lines_reach_into_earlier_jobs(tmp_path):
    record = RunRecord.open(make_job(work_dir=str(tmp_path)))
    texts = {7: b"a\n" + b"\xff" * 70_000 + b"\n", 8: b"", 9: b"c\nd"}
    OutputFiles(patterns=[os.fsencode(tmp_path / "%j")]).store(record)
    for job, text in texts.items():
        Path(str(job)).write_bytes(text)
        record.append(Kind.RESUBMITTED, Attempt(job), "", None, [Resubmission(min(job + 1, 9))])
    lines = b"".join(texts.values()).splitlines(keepends=True)
    for count in range(6):
        chunks = RunLogs(None, record).read(follow=False, lines=count)
        assert b"".join(chunk for _, chunk in chunks) == b"".join(lines[max(4 - count, 0) :])
