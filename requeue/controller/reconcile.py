"""Reconciles jobs as their owner: reads each run's record, decides, acts, and returns the events.

`privsep` starts this module with `python -m`, and trusts nothing that it prints.
"""

import json
import resource
import signal
import sys
import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from ckpt.runs.record import History, RunRecord
from requeue.controller import policy
from requeue.controller.eviction import give_time_to_save
from requeue.controller.policy import JobAction, JobDecision, WorkItem
from requeue.resubmit.lookup import cancel_jobs
from requeue.resubmit.resume import (
    CannotResume,
    ResumeRequest,
    is_duplicate,
    resume,
    shorten_requeue_wait,
)
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import ControllerConfig, RetryConfig, SlurmConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.model import Job

MAX_EVENTS = 200
_IO_TIMEOUT_SECONDS = 30
_MAX_MEMORY = 2 << 30  # a record is its owner's, and can be of any size


class ReconcileRequest(msgspec.Struct):
    """Carries one batch from the controller to its child, on stdin."""

    slurm: SlurmConfig
    config: ControllerConfig
    items: list[WorkItem]
    limits: RetryConfig = RetryConfig()
    lemons: list[str] = []  # for the next attempts to avoid


class ReconcileResult(msgspec.Struct):
    """Carries the outcome of one work item back to the controller."""

    events: list[Event] = []
    error: str = ""  # why the item must be retried


def reconcile(
    slurm: Slurm,
    config: ControllerConfig,
    limits: RetryConfig,
    item: WorkItem,
    lemons: Sequence[str] = (),
) -> list[Event]:
    """Do what one job needs, and return its latest events. It can safely be repeated."""
    if item.job.from_accounting:
        item = _with_restart_count(item)
    job, record = item.job, RunRecord.of(item.job)
    if item.events_since is not None:
        if not record:
            return []
        _end_overdue_step(slurm, record, job)
        return _events_of(record, job, item.events_since)
    if item.eviction and policy.reason_to_stay(job, config):
        return []
    if record is None and item.needs_record:
        record = _look_again(job)
    if record is None and not policy.opts_in(job, config):
        reason = f"this host sees no run record of it in {job.work_dir}, and it has not opted in"
        is_lost = job.ended and item.expects_resubmission
        return [_stopped(item, Cause.UNKNOWN, reason)] if is_lost else []
    if record and is_duplicate(record, job):
        if not job.ended:
            slurm.cancel(job)
        return []
    if job.pending and not job.requeued_from:
        return []
    if job.held_by_requeue and (fresh := slurm.job(job.id)) and fresh.attempt == job.attempt:
        job = replace(job, held_after_failure=fresh.held_after_failure)
        item = replace(item, job=job)
    history = record.history() if record else History([])
    decision = policy.decide(item, history, config, limits, time.time(), lemons)
    if item.eviction and not policy.must_evict(item, history, decision):
        return []
    if decision.avoid and slurm.job(job.id):  # only now is its placement worth a call
        placed = replace(item, job=slurm.with_placement(job))
        decision = policy.decide(placed, history, config, limits, time.time(), lemons)
    if record is None:
        if decision.action is JobAction.NOTHING or decision.cause is Cause.CANCELLED:
            return []
        # Create no record for a job that has not asked, unless an array's dependants need it.
        if decision.action is JobAction.STOP and not (job.has_opted_in or job.in_array):
            return [_stopped(item, decision.cause, decision.reason)]
        try:
            record = RunRecord.open(job)
        except (PermissionError, FileNotFoundError) as error:
            return [_stopped(item, decision.cause, f"cannot create its run record: {error}")]
    if not item.eviction or give_time_to_save(slurm, record, job, item.eviction):
        _carry_out(slurm, record, item, decision)
    return _events_of(record, job)


def _look_again(job: Job) -> RunRecord | None:
    try:
        return RunRecord.of_afresh(job)
    except OSError as error:
        raise ResurgeError(
            f"cannot look for its run record in {job.work_dir}: {error.strerror}; "
            "mount that on the controller's host, so that its owner can read it without a login"
        ) from None


def _events_of(record: RunRecord, job: Job, since: float = 0) -> list[Event]:
    events = [e for e in record.history().events if e.attempt and e.attempt.job == job.id]
    newest = {event.dedup_key: event for event in events}
    return [e for e in events if e.time >= since and (not e.dedup_key or e is newest[e.dedup_key])]


def _end_overdue_step(slurm: Slurm, record: RunRecord, job: Job) -> None:
    if not (number := policy.overdue_step(job, record.history(), time.time())):
        return
    step = f"{job.handle}.{number}"
    if step in slurm.run("squeue", "--steps", f"--jobs={job.handle}", "-h", "-o%i").split():
        slurm.run("scancel", step)
        reason = f"cancelled srun step {step}, which had not ended with its launcher"
        record.append(Kind.TROUBLE, job.attempt, reason)


def _carry_out(slurm: Slurm, record: RunRecord, item: WorkItem, decision: JobDecision) -> None:
    job, attempt = item.job, item.attempt
    action, cause, reason, avoid, ran, delay = decision

    def record_once(kind: Kind, reason: str) -> None:
        earlier = record.history().all(kind, attempt=attempt)
        if all(event.reason != one_line(reason) for event in earlier):
            record.append(kind, attempt, reason, cause)

    if action.resubmits:
        request = ResumeRequest(attempt, cause, reason, avoid, job.running, ran=ran, delay=delay)
        try:
            resume(slurm, record, request, wait=False)
        except CannotResume as error:
            record_once(Kind.STOPPED, f"not resubmitted: {error}")
            return
        except SlurmError as error:
            if not isinstance(error, Unreachable):  # such as a limit on submitted jobs
                record_once(Kind.TROUBLE, f"not resubmitted yet, and will be retried: {error}")
            raise
        if job.requeued_from and (fresh := slurm.job(job.id)) and fresh.requeued_from == attempt:
            shorten_requeue_wait(slurm, record, fresh, attempt)
            if fresh.held_by_requeue and not fresh.held_by_resurge:
                record_once(Kind.TROUBLE, _hold_notice(fresh))
        if action is JobAction.RESUBMIT_FROM_ZERO and record.history().last(Kind.TRAINING):
            record_once(Kind.TROUBLE, "ALL PROGRESS IS LOST: no checkpoint was saved; save sooner")
    elif job.state == "CANCELLED" and action is JobAction.STOP:
        record_once(Kind.CANCELLED, reason)
        if record.successor_of(attempt):  # it had resubmitted itself
            cancel_jobs(slurm, record)
    elif action is JobAction.STOP:
        record_once(Kind.STOPPED, f"not resubmitted: {reason}")
    if job.held_after_failure and not action.resubmits:
        record_once(Kind.TROUBLE, _hold_notice(job))


def _hold_notice(job: Job) -> str:
    return f"Slurm holds job {job.handle} ({job.reason}), until `scontrol release` or `scancel`"


def _stopped(item: WorkItem, cause: Cause, reason: str) -> Event:
    """Return the STOPPED event of a job that has no record."""
    end, reason = float(item.job.end_time), one_line(f"not resubmitted: {reason}")
    return Event(time=end, attempt=item.attempt, kind=Kind.STOPPED, cause=cause, reason=reason)


def _with_restart_count(item: WorkItem) -> WorkItem:
    """Take the restart count from the record, since accounting does not keep it."""
    job = item.job
    record = RunRecord.of(replace(job, submit_time=0))
    attempts = record.history().attempts if record else []
    seen = (attempt.restarts for attempt in attempts if attempt.job == job.id)
    return replace(item, job=replace(job, restarts=max([job.restarts, *seen])))


def main() -> None:
    """Read a request from stdin, and print the results as the last line of stdout."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, hard_limit))
    request = msgspec.convert(json.load(sys.stdin), ReconcileRequest)
    slurm, results = Slurm(request.slurm), list[ReconcileResult]()
    for item in request.items:
        # SIGALRM keeps its default action, since nothing milder ends a wait for a dead mount.
        signal.alarm(int(_IO_TIMEOUT_SECONDS + 3 * request.slurm.timeout))
        try:
            events = reconcile(slurm, request.config, request.limits, item, request.lemons)
            results.append(ReconcileResult(events[-MAX_EVENTS:]))
        except (ResurgeError, OSError) as error:
            results.append(ReconcileResult(error=one_line(str(error))))
            if isinstance(error, Unreachable):  # each further job would only wait as long
                results += [results[-1]] * (len(request.items) - len(results))
                break
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(results))


if __name__ == "__main__":
    main()
