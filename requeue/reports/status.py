"""Finds runs and says where each stands, for `resurge status`, `why` and `report`.

Users read their own run records, and admins read the ledger.
"""

import math
import os
import pwd
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ckpt.runs.job_context import has_slurm_commands
from ckpt.runs.local import LOCAL_RUN_ID
from ckpt.runs.progress import RunProgress
from ckpt.runs.record import NO_JOB, RESUBMISSIONS, RESULTS, History, RunRecord
from requeue.ledger.ledger import Ledger
from requeue.reports.loss_curve import make_curve
from requeue.reports.report import Period, user_name
from requeue.resubmit.lookup import jobs_named, not_found, records_named
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import (
    CheckpointInfo,
    JobInfo,
    Progress,
    RetryInfo,
    StepTime,
    to_attributes,
)
from slurm_hooks.slurm.client import Slurm, SlurmError, is_paused
from slurm_hooks.slurm.model import Job, Node

SLURM_POLL_SECONDS = 30  # how often a command that keeps watching asks Slurm, if nothing happens
_LEDGER_SECONDS = 24 * 3600
_NO_PROGRESS = RunProgress()


class LastCheckpoint(msgspec.Struct):
    """Describes a run's newest checkpoint on disk."""

    step: int
    time: float | None  # None if another run saved it


class RunSummary(msgspec.Struct):
    """Says where one run stands."""

    run: str
    jobs: list[int]
    attempts: int
    state: str  # queued, running, interrupted, finished, failed, cancelled or ended
    step: int | None  # from which it would resume
    cause: Cause | None
    reason: str
    name: str
    current_step: int | None
    stepped_at: float | None  # None if the step is only known from an event, and may be old
    total_steps: int | None
    loss: float | str | None  # "nan", "inf" or "-inf" if it is not finite
    step_seconds: float | None
    eta_seconds: float | None
    checkpoint: LastCheckpoint | None
    nodes: int | None
    restarts: int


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


def summarize(
    history: History, jobs: Mapping[int, Job], progress: RunProgress = _NO_PROGRESS
) -> RunSummary:
    """Summarize a history that has at least one event, given the jobs that Slurm remembers."""
    latest = history.attempts[-1]
    job = jobs.get(latest.job)
    # Slurm may hold a job that has failed for good, instead of ending it.
    is_stopped = job and job.held_by_requeue and history.last(Kind.STOPPED, attempt=latest)
    attempt = max(latest, job.attempt) if job and not is_stopped else latest
    state, evidence = _state(history, attempt, job, progress)
    start, pace = history.last(Kind.STARTED), history.last(Kind.PACE)
    step, stepped_at = _current_step(with_progress(history, progress))
    seconds = progress.step_seconds or (pace.payload(StepTime).seconds if pace else None)
    left = progress.total_steps - step if progress.total_steps and step is not None else -1
    started = {event.attempt for event in history.all(Kind.STARTED)}
    return RunSummary(
        run=next((event.run for event in history.events if event.run), ""),
        jobs=history.jobs,
        attempts=len(history.attempts),
        state=state,
        step=history.saved_step,
        cause=evidence.cause if isinstance(evidence, Event) else None,
        reason=evidence.reason if isinstance(evidence, Event) else evidence,
        name=start.payload(JobInfo).name if start else job.name if job else "",
        current_step=step,
        stepped_at=stepped_at if progress.step and progress.attempt == attempt else None,
        total_steps=progress.total_steps,
        loss=_parse_loss(progress.loss),
        step_seconds=seconds or None,
        eta_seconds=left * seconds if state == "running" and seconds and left >= 0 else None,
        checkpoint=_last_checkpoint(history),
        nodes=progress.nodes or (job.node_count if job else None),
        restarts=len(history.all(Kind.RESTARTED)) + max(len(started) - 1, 0),
    )


def with_progress(history: History, progress: RunProgress) -> list[Event]:
    """Return the events, and one more for the steps that the workers have taken since the last."""
    events = history.events
    since = history.last(Kind.STARTED, Kind.RESTARTED, Kind.PACE, *RESULTS)
    if not since or since.kind in RESULTS or since.attempt != progress.attempt:
        return events
    if progress.stepped_at <= since.time:
        return events
    fields = to_attributes(Progress(progress.step, progress.stepped_at, progress.saving))
    latest = replace(since, time=progress.stepped_at, kind=Kind.PACE, cause=None, attributes=fields)
    place = max(n for n, event in enumerate(events, 1) if event.time <= latest.time)
    return [*events[:place], latest, *events[place:]]


def milestones(history: History) -> object:
    """Return a value that changes whenever the record shows that Slurm has news of the run."""
    kinds = Kind.STARTED, Kind.STOPPED, Kind.CANCELLED, *RESULTS, *RESUBMISSIONS
    return len(history.all(*kinds))


def _current_step(events: list[Event]) -> tuple[int | None, float | None]:
    """Return the step that the run has reached or gone back to, and when."""
    step, when = None, None
    for event in events:
        progress, at = event.payload(Progress), event.payload(CheckpointInfo).step
        if progress.reached and progress.stepped:
            step, when = progress.reached, progress.stepped
        elif event.kind in (Kind.RESTORED, Kind.TRAINING) or (
            event.kind is Kind.SAVED and at > (step or 0)
        ):
            step, when = at, event.time
    return step, when


def _last_checkpoint(history: History) -> LastCheckpoint | None:
    saves: list[LastCheckpoint] = []
    for event in history.all(Kind.SAVED, Kind.RESTORED):
        info = event.payload(CheckpointInfo)
        if event.kind is Kind.SAVED:
            saves.append(LastCheckpoint(info.step, event.time))
            continue
        saves = [save for save in saves if save.step <= info.step]  # the others are rolled back
        if info.directory and not (saves and saves[-1].step == info.step):  # not from memory
            saves.append(LastCheckpoint(info.step, None))
    return saves[-1] if saves else None


def _parse_loss(text: str | None) -> float | str | None:
    with suppress(ValueError):
        return loss if math.isfinite(loss := float(text or "")) else str(loss)
    return None


def _state(
    history: History, attempt: Attempt, job: Job | None, progress: RunProgress
) -> tuple[str, Event | str]:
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
    if attempt.job == NO_JOB:
        if not progress.is_live():
            return "ended", "its launcher is gone, and recorded no result"
        return "running", _activity(history, attempt, "it", "runs outside Slurm")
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
    return "running", _activity(history, attempt, f"job {job.handle}", f"runs on {job.nodes}")


def _activity(history: History, attempt: Attempt, subject: str, usual: str) -> Event | str:
    latest = history.last(Kind.STARTED, Kind.RESTARTED, Kind.WAITING, attempt=attempt)
    if latest and latest.kind is Kind.WAITING:
        return replace(latest, reason=f"{subject} is {latest.reason}")
    return f"{subject} {usual}"


def find_run(slurm: Slurm, ledger: Ledger | None, name: str) -> tuple[History, RunRecord | None]:
    """Return the history of the run that an id names, and its record if that is ours."""
    try:
        jobs = [] if LOCAL_RUN_ID.fullmatch(name) else jobs_named(slurm, name)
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
    run = next((event.run for event in history.events if event.run), None)
    subject, since = f"run {run}" if run else f"job {name}", history.events[0].time - 1
    if record:
        return subject, _period([], [record], since, None)
    return subject, Period(((e, None) for e in history.events), since, history.events[-1].time)


def period_of_all(
    slurm: Slurm, ledger: Ledger | None, user: str | None, seconds: float
) -> tuple[str, Period]:
    """Return the subject and the period for a report on one user, or on all that we may see."""
    now, uid, own = time.time(), None if user is None else _uid(user), os.geteuid()
    if not ledger and uid not in (None, own):
        raise ResurgeError(
            f"only the ledger has {user}'s runs; ask as root, on the controller's host"
        )
    jobs = []
    if not ledger:
        with suppress(SlurmError):
            jobs = slurm.jobs(owner=own)
    records = _own_runs(jobs) if uid in (None, own) else {}
    if ledger:
        subject = "the cluster" if uid is None and not own else f"user {user or user_name(own)}"
        entries = (entry for entry in ledger.since(now - seconds) if uid in (None, entry[1]))
        return subject, _period(entries, records, now - seconds, now)
    subject = f"user {user_name(own)}: the runs in this directory and in the queue"
    return subject, _period([], records, now - seconds, now)


def _period(
    entries: Iterable[tuple[Event, int | None]],
    records: Iterable[RunRecord],
    since: float,
    until: float | None,
) -> Period:
    """Join the ledger's entries with our own records, which are more recent and have the loss."""
    own = os.geteuid()
    runs = {record.id: (record.history(), RunProgress.load(record)) for record in records}
    events = [(event, own) for run in runs.values() for event in with_progress(*run)]
    others = (entry for entry in entries if entry[0].run not in runs or entry[1] != own)
    period = Period(chain(others, events), since, until or events[-1][0].time)
    for timeline in period.timelines:
        if timeline.owner == own and timeline.run in runs:
            history, progress = runs[timeline.run]
            period.curves[timeline] = make_curve(progress.losses, history.events)
            if not history.jobs:  # nothing else records how a run outside Slurm has ended
                timeline.state = summarize(history, {}, progress).state
    return period


def _uid(user: str) -> int:
    try:
        return int(user) if user.isascii() and user.isdigit() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise ResurgeError(f"there is no user {user!r} here; give a login name or a uid") from None


class StatusReader:
    """Reads the status, again and again if need be.

    It reads the run records each time, but asks Slurm only now and then, or when they show news.
    """

    def __init__(self, slurm: Slurm, ledger: Ledger | None) -> None:
        self._slurm, self._ledger = slurm, ledger
        self._asked_at, self._asked_after = -math.inf, object()
        self.has_slurm = False  # until Slurm has answered, only the runs outside it are shown
        self._jobs: dict[int, Job] = {}
        self._nodes: list[Node] = []
        self._is_paused = False
        self._others: dict[tuple[str, int | None], list[Event]] = {}

    def read(self) -> Status:
        """Return our runs, the drained nodes, and for an admin everyone's runs of the last day."""
        own = self._read_own()
        news = {
            record.id: milestones(history) for record, (history, _) in own.items() if history.jobs
        }
        if news != self._asked_after or time.monotonic() > self._asked_at + SLURM_POLL_SECONDS:
            self._ask(has_local_runs=any(LOCAL_RUN_ID.fullmatch(record.id) for record in own))
            self._asked_at, self._asked_after, own = time.monotonic(), news, self._read_own()
        runs = [(*run, RunProgress.load(record)) for record, run in own.items()]
        ids = {record.id for record in own}
        others = (events for (run, _), events in self._others.items() if run not in ids)
        runs += [(History(events), self._jobs, _NO_PROGRESS) for events in others]
        runs = [run for run in runs if run[0].events and (self.has_slurm or not run[0].jobs)]
        runs.sort(key=lambda run: run[0].events[0].time)
        drained = [node for node in self._nodes if node.drained_by_resurge]
        return Status(
            runs=[summarize(*run) for run in runs],
            drained=[DrainedNode(node.name, node.drained_at, node.fault) for node in drained],
            on_probation=[node.name for node in self._nodes if node.is_on_probation(time.time())],
            paused=self._is_paused,
        )

    def _read_own(self) -> dict[RunRecord, tuple[History, dict[int, Job]]]:
        runs = _own_runs(self._jobs.values())
        return {record: (record.history(), jobs) for record, jobs in runs.items()}

    def _ask(self, *, has_local_runs: bool) -> None:
        slurm, ledger = self._slurm, self._ledger
        if not has_slurm_commands(slurm):
            return
        try:
            self._jobs = {j.id: j for j in slurm.jobs(owner=None if ledger else os.geteuid())}
            self._nodes, self._is_paused = list(slurm.visible_nodes().values()), is_paused(slurm)
        except SlurmError as error:
            if not (self.has_slurm or has_local_runs):
                raise
            log.warning("runs on Slurm may be missing or out of date: %s", error)
            return
        self.has_slurm, self._others = True, defaultdict(list)
        for event, owner in ledger.since(time.time() - _LEDGER_SECONDS) if ledger else []:
            if event.run:
                self._others[event.run, owner].append(event)
