"""Runs the controller's main loop. It may die at any moment, since all its work is idempotent."""

import math
import os
import queue
import threading
import time
from collections.abc import Collection
from enum import Enum, auto
from typing import NoReturn

from prometheus_client.registry import Collector

from ckpt.runs.record import History
from requeue.controller.alertmanager import serve_webhook
from requeue.controller.event_sink import EventSink
from requeue.controller.fleet_tracker import FleetTracker
from requeue.controller.metrics import ControllerMetrics
from requeue.controller.policy import ClusterSnapshot, WorkItem, requeue_time
from requeue.controller.privsep import run_batch
from requeue.controller.reconcile import ReconcileResult
from requeue.controller.work_queue import (
    MAX_AGE_SECONDS,
    Batch,
    ControllerCursor,
    ProgressPoller,
    WorkQueue,
)
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Attempt, Event, Kind, LedgerEntry, one_line
from slurm_hooks.core.http import metrics_route, serve
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job, Node

_ACCOUNTING_LAG_SECONDS = 60
_ACCOUNTING_RETRY_SECONDS = 60
_MAX_BUSY_SHARE = 0.2  # of the time, for which the controller may keep slurmctld answering
_MAX_PAUSE_SECONDS = 30
_IDS_PER_QUERY = 1000
_INTERNAL_ERROR = ReconcileResult(error="the controller has a bug; see its log")


class ControllerState(Enum):
    """Says whether this controller acts on jobs."""

    STARTING = auto()  # it has neither led nor seen another lead
    STANDBY = auto()  # another controller holds the lease in Redis
    LEADING = auto()


_TRANSITIONS = {
    ControllerState.STARTING: (ControllerState.STANDBY, ControllerState.LEADING),
    ControllerState.STANDBY: (ControllerState.STANDBY, ControllerState.LEADING),
    ControllerState.LEADING: (ControllerState.STANDBY,),
}


def pause_after(read_seconds: float, poll_interval: float, min_job_age: float = 0) -> float:
    """Return the pause between two passes, which grows with the time that Slurm took to answer."""
    longest = min(_MAX_PAUSE_SECONDS, min_job_age / 4 or math.inf)  # or Slurm would forget jobs
    return max(poll_interval, min(read_seconds * (1 / _MAX_BUSY_SHARE - 1), longest))


class Controller:
    """Polls Slurm, and reconciles each job that needs it in a child that runs as the job's owner.

    The main thread owns all state. A batch's thread only runs its child and queues the results.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._slurm = config, Slurm(config.slurm)
        self._state = ControllerState.STARTING
        self._other_leader = ""  # its host and pid, while this one stands by
        self._sink = EventSink(config, is_leader=lambda: self._state is ControllerState.LEADING)
        self._metrics = ControllerMetrics(self._sink)
        self._owner = os.geteuid() or None  # root serves everyone
        self._queue = WorkQueue()
        self._batches: set[Batch] = set()  # those that are running
        self._results = queue.SimpleQueue[tuple[Batch, list[ReconcileResult]]]()
        self._poller = ProgressPoller(config.controller.follow_interval, time.time())
        self._fleet = FleetTracker(config, self._sink, self._metrics)
        self.collectors: list[Collector] = [self._metrics, self._fleet.tester]
        self._ran_on: dict[int, str] = {}  # the nodes on which each job was last seen running
        self._completing: list[Job] = []
        self._seen_until = 0.0  # every job that had ended by then has been queued
        self._inherited: set[int] = set()  # the ids of another leader's open jobs, until looked up
        self._min_job_age = self._next_catch_up = self._read_seconds = 0.0

    def sees_running(self, job_id: int) -> bool:
        """Return whether this controller leads and has seen the job run. Any thread may ask."""
        return self._state is ControllerState.LEADING and bool(self._ran_on.get(job_id))

    def run(self, *collectors: Collector) -> NoReturn:
        """Loop for ever. `collectors` add to its metrics, and run in the server's threads."""
        if port := self._config.metrics.controller_port:
            routes = metrics_route([*self.collectors, *collectors])
            serve(self._config.metrics.host, port, routes)
        if self._config.alerts.token_file:
            serve_webhook(self._config)
        log.info("the controller is watching")
        last_error = ""
        while True:
            time.sleep(self._pause)
            try:
                self.run_once()
                last_error = ""
            except SlurmError as error:
                self._metrics.slurm_is_failing = True
                if str(error) != last_error:
                    log.error("%s", last_error := str(error))

    def run_once(self) -> None:
        """Make one pass: read Slurm, start the batches that are due, and then see to the nodes."""
        started = time.monotonic()
        self._pass()
        self._metrics.end_pass(time.monotonic() - started, len(self._queue.open))

    @property
    def _pause(self) -> float:
        return pause_after(
            self._read_seconds, self._config.controller.poll_interval, self._min_job_age
        )

    def _read_slurm(self) -> tuple[list[Job], Collection[Node]]:
        started = time.monotonic()
        try:
            return self._slurm.jobs(owner=self._owner), self._slurm.visible_nodes().values()
        finally:
            self._read_seconds = time.monotonic() - started

    def _pass(self) -> None:
        election = self._sink.election
        self._collect_results()
        self._sink.sync()
        if election and (leader := election.other_leader()):
            self._stand_by(leader)
            return
        now = time.time()
        jobs, nodes = self._read_slurm()
        # Only now, so that a leader that cannot reach Slurm loses the lease to one that can.
        if election and not election.acquire_lease(2 * (self._pause + self._read_seconds)):
            return
        if self._state is not ControllerState.LEADING:
            self._take_over(now)
        cluster = ClusterSnapshot(nodes, self._config.controller.late_fault_window)
        self._update_queue([job for job in jobs if not job.is_node_test], cluster, now)
        since = min([self._seen_until, *(job.end_time for job in self._completing)])
        urgent = [item for item in self._queue.open if item.is_urgent]
        cursor = ControllerCursor(now, since, urgent, job_ids=sorted(self._inherited))
        self._sink.save_cursor(cursor, share=True)
        lemons = self._fleet.lemons_to_avoid(nodes)
        for batch in self._queue.next_batches(self._batches, time.time()):
            self._batches.add(batch)
            threading.Thread(target=self._run_batch, args=(batch, lemons), daemon=True).start()
        self._fleet.update(jobs, nodes, cluster, now)

    def _enter(self, state: ControllerState, other_leader: str = "") -> None:
        assert state in _TRANSITIONS[self._state]
        self._state, self._other_leader = state, other_leader

    def _stand_by(self, leader: str) -> None:
        self._read_seconds = 0
        if leader != self._other_leader:
            log.info("standing by, while %s leads", leader)
            self._enter(ControllerState.STANDBY, leader)
            self._queue = WorkQueue()
            self._fleet.tester.stand_by()
        if cursor := self._sink.load_cursor():  # for when Redis is lost along with the leader
            self._sink.save_cursor(cursor, share=False)

    def _take_over(self, now: float) -> None:
        self._min_job_age = self._slurm.settings().number("MinJobAge") or 0
        cursor = self._sink.load_cursor() or ControllerCursor(now, now, [])
        self._queue.add(cursor.open, now)
        self._inherited = {job for job in cursor.job_ids if 0 < job < 2**32}
        self._seen_until = cursor.seen_until
        self._fleet.take_over(now)
        self._enter(ControllerState.LEADING)
        if self._sink.election:
            log.info("this controller leads")

    def _update_queue(self, jobs: list[Job], cluster: ClusterSnapshot, now: float) -> None:
        self._ran_on = {j.id: j.nodes if j.running else self._ran_on.get(j.id, "") for j in jobs}
        known = self._ran_on.keys()
        self._inherited -= known
        if self._inherited and now >= self._next_catch_up:
            self._queue.add(map(cluster.work_item, self._look_up_inherited(now)), now)
        # A job that was long COMPLETING, behind a dead node, can be forgotten as soon as it ends.
        vanished = [job for job in self._completing if job.id not in known]
        self._completing = [job for job in jobs if job.state == "COMPLETING" and job.end_time]
        self._seen_until = min([self._seen_until, *(job.end_time for job in vanished)])
        # Slurm forgets a job MinJobAge after its end, so a longer gap between passes loses some.
        if vanished or 0 < self._min_job_age < now - self._seen_until + 1:
            past = self._catch_up(now)
            self._queue.add((cluster.work_item(job) for job in past if job.id not in known), now)
            for job in [] if past else vanished:
                reason = "Slurm forgot it before its end was seen; it may need `resurge resume`"
                self._report_trouble(WorkItem(job), reason)
        else:
            self._seen_until = now
        items = [*cluster.work_items(jobs, self._ran_on), *self._poller.due_items(jobs, now)]
        for lost in self._queue.update(items, known, now):
            reason = f"gave up on job {lost.job.handle} after a day; it may need `resurge resume`"
            self._report_trouble(lost, reason)

    def _catch_up(self, now: float) -> list[Job]:
        """Ask accounting for jobs that Slurm may have forgotten before we saw them end."""
        if now < self._next_catch_up:
            return []
        since = max(self._seen_until - _ACCOUNTING_LAG_SECONDS, now - MAX_AGE_SECONDS)
        gap = f"Slurm may have forgotten jobs of the last {now - self._seen_until:.0f} s"
        try:
            jobs = self._slurm.past_jobs(since=since, owner=self._owner)
        except SlurmError as error:
            log.error("%s, and accounting will be asked again: %s", gap, error)
            self._next_catch_up = now + _ACCOUNTING_RETRY_SECONDS
            return []
        if not jobs:
            log.warning("%s; without accounting, they need `resurge resume`", gap)
        self._seen_until = now
        return [job for job in jobs if not job.is_node_test]

    def _look_up_inherited(self, now: float) -> list[Job]:
        """Ask accounting for jobs that the last leader left open, and that Slurm has forgotten."""
        ids = sorted(self._inherited)[:_IDS_PER_QUERY]
        try:
            jobs = self._slurm.past_jobs(name=",".join(map(str, ids)), owner=self._owner)
        except SlurmError as error:
            log.error("accounting will be asked again about the last leader's jobs: %s", error)
            self._next_catch_up = now + _ACCOUNTING_RETRY_SECONDS
            return []
        self._inherited -= set(ids)
        for job_id in set(ids) - {job.id for job in jobs}:
            reason = (
                f"Slurm has forgotten job {job_id}, which the last leader left open; "
                "it may need `resurge resume`"
            )
            event = Event(attempt=Attempt(job_id), kind=Kind.TROUBLE, reason=reason)
            self._sink.record([LedgerEntry(event, None)])
        return [job for job in jobs if job.id in ids]

    def _run_batch(self, batch: Batch, lemons: list[str]) -> None:
        results = [_INTERNAL_ERROR] * len(batch.items)
        try:
            results = run_batch(self._config, batch.items, lemons)
        finally:
            self._results.put((batch, results))

    def _collect_results(self) -> None:
        while not self._results.empty():
            batch, results = self._results.get()
            self._batches.remove(batch)
            self._sink.record([LedgerEntry(e, batch.owner) for r in results for e in r.events])
            for item, result in zip(batch.items, results, strict=True):
                self._fleet.see_events(result.events)
                due = requeue_time(History(result.events), item.attempt)
                if item.is_poll:
                    self._poller.record(item, result.events)
                    self._queue.remove(item)
                elif item.eviction and due > batch.started:
                    self._queue.postpone(item, due)
                elif not result.error:
                    self._queue.mark_done(item)
                elif self._queue.retry_later(item, result.error, time.time()):
                    reason = f"cannot handle job {item.job.handle}, and will retry: {result.error}"
                    self._report_trouble(item, reason)

    def _report_trouble(self, item: WorkItem, reason: str) -> None:
        event = Event(attempt=item.attempt, kind=Kind.TROUBLE, reason=one_line(reason))
        self._sink.record([LedgerEntry(event, item.job.uid)])
