"""What a signal means, and how long the workers get after it."""

import math
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import make_job

from ckpt.ipc import WorkerActivity
from ckpt.launcher import preemption
from ckpt.launcher.attribution import (
    signal_request,
    signalled,
)
from ckpt.launcher.preemption import (
    GracefulShutdown,
    JobMonitor,
    explain_signal,
    seconds_to_exit,
    time_to_save,
)
from ckpt.launcher.protocol import WorkerState
from ckpt.runs.job_context import CurrentRun
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Attempt
from slurm_hooks.slurm.client import Slurm

USR1 = signalled(signal_request(10))


@pytest.mark.parametrize(
    ("job", "cause", "seconds"),
    [
        ({"state": "RUNNING", "preempt_time": 1000, "end_time": 1600}, Cause.PREEMPTED, 504),
        ({"state": "RUNNING", "end_time": 1120}, Cause.TIME_LIMIT, 120),
        ({"state": "RUNNING", "end_time": 90_000}, Cause.SIGNAL, 300),
        ({"state": "SIGNALING", "preempt_time": 1000, "end_time": 1600}, Cause.PREEMPTED, 504),
        ({"state": "COMPLETING", "reason": "TimeLimit"}, Cause.TIME_LIMIT, 24),
        ({"state": "COMPLETING", "end_time": 1000}, Cause.SIGNAL, 24),
    ],
)
def test_the_jobs_state_says_what_a_signal_meant_and_how_long_there_is(job, cause, seconds):
    assert explain_signal(USR1, Attempt(7), make_job(**job), now=1000).cause is cause
    assert seconds_to_exit(make_job(**job), 30, 1000, None) == pytest.approx(seconds)
    assert seconds_to_exit(make_job(**job), 30, 1000, 100) == pytest.approx(min(seconds, 100))


def test_the_last_save_leaves_time_for_two_steps_but_takes_no_more_than_a_quarter():
    assert time_to_save(make_job(start_time=0, end_time=10_000), longest_step=90) == 9700
    assert time_to_save(make_job(start_time=0, end_time=60), longest_step=1) == 45
    assert time_to_save(None, longest_step=1) == math.inf


def test_the_grace_time_runs_from_the_signal_while_slurmctld_is_slow(monkeypatch):
    answers, now = threading.Event(), [100]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    job = make_job(state="RUNNING", work_dir=str(Path.cwd()))
    monkeypatch.setattr(Slurm, "job", lambda *_: job)
    monitor = JobMonitor(CurrentRun(Config(), create=True))
    monkeypatch.setattr(Slurm, "job", lambda *_: answers.wait() and job)
    monkeypatch.setattr(preemption, "_received", [(signal.SIGTERM, time.monotonic() - 10)])
    agent = SimpleNamespace(signalled=preemption.received_signal())
    members = SimpleNamespace(clock=lambda: now[0], alive={1: agent}, publish=lambda command: None)
    shutdown = GracefulShutdown(members, monitor, timeout=None)
    workers = [WorkerState(0, activity=WorkerActivity.SAVING)]

    def is_over_at(seconds_after_the_signal):
        now[0] = 90 + seconds_after_the_signal
        return shutdown.request_exit(signalled(agent.signalled), workers)

    try:
        assert [is_over_at(10), is_over_at(15), is_over_at(25)] == [False, False, True]
    finally:
        answers.set()
    wait_until(lambda: monitor.has_answer, "Slurm's answer")
    assert not is_over_at(25)  # the job is still running, so no KILL is on its way


def monitor_of(monkeypatch, at_start, later):
    """Return a monitor whose job has changed since Slurm was last asked, two seconds ago."""
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    usual = {"state": "RUNNING", "work_dir": str(Path.cwd())}
    monkeypatch.setattr(Slurm, "job", lambda *_: make_job(**usual | at_start))
    monitor = JobMonitor(CurrentRun(Config(), create=True))
    monitor._queried_at -= 2
    monkeypatch.setattr(Slurm, "job", lambda *_: make_job(**usual | later))
    monkeypatch.setattr(preemption, "_QUERY_TIMEOUT_SECONDS", 120)
    return monitor


@pytest.mark.parametrize(("extension", "cause"), [(0, Cause.TIME_LIMIT), (3600, None)])
def test_the_time_limit_is_checked_again_before_the_workers_exit(monkeypatch, extension, cause):
    end = int(time.time()) + 60
    monitor = monitor_of(monkeypatch, {"end_time": end}, {"end_time": end + extension})
    request = monitor.time_limit_request(longest_step=1)
    assert (request and request.cause) is cause


def test_a_signal_is_explained_by_the_jobs_current_state(monkeypatch):
    monitor = monitor_of(monkeypatch, {}, {"preempt_time": 1000})
    assert monitor.explain(USR1).reason == "preempted (received SIGUSR1)"
