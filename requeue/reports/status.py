"""Finds runs and says where each stands, for `resurge status`, `why` and `report`.

Users read their own run records, and admins read the ledger.
"""

import os
import pwd
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ckpt.runs.record import RESUBMISSIONS, History, RunRecord
from requeue.ledger.ledger import Ledger
from requeue.reports.report import Period, user_name
from requeue.resubmit.lookup import jobs_named, not_found, records_named
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind
from slurm_hooks.core.payloads import RetryInfo
from slurm_hooks.slurm.client import Slurm, SlurmError, is_paused
from slurm_hooks.slurm.model import Job

_LEDGER_SECONDS = 24 * 3600


class RunSummary(msgspec.Struct):
    """Says where one run stands."""

    run: str
    jobs: list[int]
    attempts: int
    state: str  # queued, running, interrupted, finished, failed, cancelled or ended
    step: int | None
    cause: Cause | None
    reason: str


class DrainedNode(msgspec.Struct):
    """Describes a node that Resurge has drained."""

    node: str
    since: int
    reason: str


class Status(msgspec.Struct):
    """Holds the output of `resurge status`."""

    runs: list[RunSummary]
    drained: list[DrainedNode]
    on_probation: list[str]
    paused: bool


def summarize(history: History, jobs: Mapping[int, Job]) -> RunSummary:
    """Summarize a history that has at least one event, given the jobs that Slurm remembers."""
    latest = history.attempts[-1]
    job = jobs.get(latest.job)
    # Slurm may hold a job that has failed for good, instead of ending it.
    is_stopped = job and job.held_by_requeue and history.last(Kind.STOPPED, attempt=latest)
    attempt = max(latest, job.attempt) if job and not is_stopped else latest
    state, evidence = _state(history, attempt, job)
    return RunSummary(
        run=next((event.run for event in history.events if event.run), ""),
        jobs=history.jobs,
        attempts=len(history.attempts),
        state=state,
        step=history.saved_step,
        cause=evidence.cause if isinstance(evidence, Event) else None,
        reason=evidence.reason if isinstance(evidence, Event) else evidence,
    )


def _state(history: History, attempt: Attempt, job: Job | None) -> tuple[str, Event | str]:
    """Return an attempt's state, and the event or the text that explains it."""
    result = history.result(attempt)
    is_scancelled = job is not None and job.state == "CANCELLED"
    has_finished = result is not None and result.kind is Kind.FINISHED and not is_scancelled
    if not has_finished and (cancelled := history.last(Kind.CANCELLED)):
        return "cancelled", cancelled
    if job and is_scancelled:
        return "cancelled", f"job {job.handle} was cancelled"
    if result and result.kind is not Kind.INTERRUPTED:
        return result.kind.value, result
    if stopped := history.last(Kind.STOPPED, attempt=attempt):
        return "failed", stopped
    if result:
        return "interrupted", result
    if job is None:
        return "ended", f"Slurm has forgotten job {attempt.job}, which recorded no result"
    if job.ended:
        return "ended", f"job {job.handle} is {job.state} with exit code {job.exit_code}"
    if job.pending:
        resubmission = history.last(*RESUBMISSIONS)
        if resubmission and resubmission.payload(RetryInfo).delay and job.reason == "BeginTime":
            until = time.strftime("%H:%M:%S", time.localtime(job.start_time))
            why = history.last(Kind.INTERRUPTED) or resubmission
            reason = f"job {job.handle} is waiting until {until}: {why.reason}"
            return "queued", replace(why, reason=reason)
        return "queued", f"job {job.handle} is pending ({job.reason})"
    latest = history.last(Kind.STARTED, Kind.RESTARTED, Kind.WAITING, attempt=attempt)
    if latest and latest.kind is Kind.WAITING:
        return "running", replace(latest, reason=f"job {job.handle} is {latest.reason}")
    return "running", f"job {job.handle} runs on {job.nodes}"


def find_run(slurm: Slurm, ledger: Ledger | None, name: str) -> tuple[History, RunRecord | None]:
    """Return the history of the run that an id names, and its record if that is ours."""
    try:
        jobs = jobs_named(slurm, name)
    except SlurmError:
        # Without Slurm, a run can still be found in this directory or in the ledger.
        if not (RunRecord.find(Path.cwd(), name) or (ledger and ledger.about_run(name))):
            raise
        jobs = []
    if len(jobs) > 1:
        raise ResurgeError(f"job {name} is an array; name one of its tasks, such as {name}_0")
    record = next(iter(records_named(name, jobs)), None)
    in_ledger = ledger.about_run(str(jobs[0].id) if jobs else name) if ledger and not record else []
    history = record.history() if record else History(in_ledger)
    if not history.events:
        raise not_found(name, jobs)
    return history, record


def _own_runs(jobs: Iterable[Job]) -> dict[RunRecord, dict[int, Job]]:
    """Return our runs in this directory and in Slurm, each with the jobs that Slurm remembers."""
    runs: dict[RunRecord, dict[int, Job]] = {record: {} for record in RunRecord.all_in(Path.cwd())}
    by_id = {record.id: record for record in runs}
    for job in jobs:
        if job.uid == os.geteuid() and (record := RunRecord.of(job)):
            runs.setdefault(by_id.setdefault(record.id, record), {})[job.id] = job
    return runs


def period_of_run(slurm: Slurm, ledger: Ledger | None, name: str) -> tuple[str, Period]:
    """Return the subject and the period for a report on one run."""
    history, record = find_run(slurm, ledger, name)
    owner, events = os.geteuid() if record else None, history.events
    run = next((event.run for event in events if event.run), None)
    period = Period(((event, owner) for event in events), events[0].time - 1, events[-1].time)
    return f"run {run}" if run else f"job {name}", period


def period_of_all(
    slurm: Slurm, ledger: Ledger | None, user: str | None, seconds: float
) -> tuple[str, Period]:
    """Return the subject and the period for a report on one user, or on all that we may see."""
    now, uid, own = time.time(), None if user is None else _uid(user), os.geteuid()
    if ledger:
        subject = "the cluster" if uid is None and not own else f"user {user or user_name(own)}"
        entries = (entry for entry in ledger.since(now - seconds) if uid in (None, entry[1]))
        return subject, Period(entries, now - seconds, now)
    if uid not in (None, own):
        raise ResurgeError(
            f"only the ledger has {user}'s runs; ask as root, on the controller's host"
        )
    jobs = []
    with suppress(SlurmError):
        jobs = slurm.jobs(owner=own)
    events = ((event, own) for record in _own_runs(jobs) for event in record.history().events)
    subject = f"user {user_name(own)}: the runs in this directory and in the queue"
    return subject, Period(events, now - seconds, now)


def _uid(user: str) -> int:
    try:
        return int(user) if user.isascii() and user.isdigit() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise ResurgeError(f"there is no user {user!r} here; give a login name or a uid") from None


def status(slurm: Slurm, ledger: Ledger | None) -> Status:
    """Return our runs, the drained nodes, and for an admin everyone's runs of the last day."""
    jobs = {job.id: job for job in slurm.jobs()}
    own = _own_runs(jobs.values())
    runs = [(record.history(), its_jobs) for record, its_jobs in own.items()]
    records = {record.id for record in own}
    others = defaultdict(list)
    for event, owner in ledger.since(time.time() - _LEDGER_SECONDS) if ledger else []:
        if event.run and event.run not in records:
            others[event.run, owner].append(event)
    runs += [(History(events), jobs) for events in others.values()]
    runs = sorted((run for run in runs if run[0].events), key=lambda run: run[0].events[0].time)
    nodes = slurm.visible_nodes().values()
    drained = [node for node in nodes if node.drained_by_resurge]
    return Status(
        runs=[summarize(*run) for run in runs],
        drained=[DrainedNode(node.name, node.drained_at, node.fault) for node in drained],
        on_probation=[node.name for node in nodes if node.is_on_probation(time.time())],
        paused=is_paused(slurm),
    )
