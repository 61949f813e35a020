"""The order in which the controller reconciles and polls jobs."""

from support import make_job

from requeue.controller.work_queue import ProgressPoller
from slurm_hooks.core.events import Event, Kind

STARTED = Event(kind=Kind.STARTED, reason="")


def test_jobs_without_a_record_are_polled_less_often():
    jobs = [make_job(id=number, state="RUNNING") for number in (7, 8)] + [make_job(id=9)]
    poller, polls = ProgressPoller(10, now=0), []
    for now in range(1, 241):
        for item in poller.due_items(jobs, now):
            polls.append(item.job.id)
            poller.record(item, [STARTED] if item.job.id == 7 else [])
    assert [polls.count(job) for job in (7, 8, 9)] == [24, 4, 0]
