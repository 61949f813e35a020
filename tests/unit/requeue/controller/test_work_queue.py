"""The order in which the controller reconciles and polls jobs."""

import json

from support import make_job

from requeue.controller.loop import pause_after
from requeue.controller.policy import WorkItem
from requeue.controller.work_queue import ControllerCursor, ProgressPoller, WorkQueue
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


def test_an_item_that_is_done_is_not_run_again_while_slurm_shows_its_job():
    queue, item = WorkQueue(), WorkItem(make_job())
    queue.update([item], {7}, now=0)
    assert [batch.items for batch in queue.next_batches([], now=0)] == [[item]]
    queue.mark_done(item)
    queue.update([item], {7}, now=1)
    assert (queue.open, queue.next_batches([], now=1000)) == ([], [])


def test_a_failed_item_outlives_its_job_in_slurm_and_is_given_up_after_a_day():
    queue, item = WorkQueue(), WorkItem(make_job(end_time=0))
    queue.add([item], now=0)
    assert [queue.retry_later(item, "no answer", now=0) for _ in range(2)] == [True, False]
    assert queue.update([], set(), now=1) == []
    assert [len(queue.next_batches([], now)) for now in (3, 4)] == [0, 1]
    assert queue.update([], set(), now=86401) == [item]


def test_the_cursor_keeps_the_field_names_of_released_controllers():
    item = WorkItem(make_job(), nodes_in_service=3)
    stored = json.loads(ControllerCursor(1, 1, [item]).as_text())
    assert set(stored["open"][0]) == {"job", "fault", "room", "news_since"}
    (read,) = ControllerCursor.from_text(json.dumps(stored)).open
    assert read == item


def test_the_pause_between_passes_keeps_a_slow_slurmctld_mostly_free():
    assert [pause_after(read, poll_interval=2) for read in (0.05, 3, 40)] == [2, 12, 30]
    assert pause_after(40, poll_interval=2, min_job_age=20) == 5
