"""Finds runs, for `resurge status`, `logs`, `why` and `report`.

Users read their own run records, and admins read the ledger.
"""

import math
import os
import pwd
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec

from ckpt.runs.job_context import has_slurm_commands
from ckpt.runs.local import LOCAL_RUN_ID
from ckpt.runs.progress import RunProgress
from ckpt.runs.record import History, RunRecord
from requeue.fleet.outages import is_in_outage
from requeue.ledger.ledger import Ledger
from requeue.reports.loss_curve import make_curve
from requeue.reports.report import Period, user_name
from requeue.reports.summary import RunSummary, milestones, summarize, with_progress
from requeue.resubmit.lookup import jobs_named, not_found, records_named
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm, SlurmError, is_paused
from slurm_hooks.slurm.model import Job, Node

SLURM_POLL_SECONDS = 30  # how often a command that keeps watching asks Slurm, if nothing happens
_LEDGER_SECONDS = 24 * 3600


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
    in_outage: list[str]  # down, or drained by someone else


def find_run(
    slurm: Slurm, ledger: Ledger | None, name: str, *, or_notice: bool = False
) -> tuple[History, RunRecord | None]:
    """Return the history of the run that an id names, and its record if that is ours.

    With `or_notice`, a job's notice stands in for the events of an attempt that has no launcher.
    """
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
    notice = jobs[0].notice if jobs and or_notice else None
    if notice and all(
        e.kind is Kind.SUBMITTED for e in history.events if e.attempt == notice.attempt
    ):
        history = History([*history.events, notice])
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
        news = {record.id: milestones(run[0]) for record, run in own.items() if run[0].jobs}
        if news != self._asked_after or time.monotonic() > self._asked_at + SLURM_POLL_SECONDS:
            if news or has_slurm_commands(self._slurm):
                has_local_runs = any(LOCAL_RUN_ID.fullmatch(record.id) for record in own)
                self._ask(must_answer=not (self.has_slurm or has_local_runs))
                own = self._read_own()
            self._asked_at, self._asked_after = time.monotonic(), news
        runs = [(*run, RunProgress.load(record)) for record, run in own.items()]
        ids = {record.id for record in own}
        others = (events for (run, _), events in self._others.items() if run not in ids)
        runs += [(History(events), self._jobs, RunProgress()) for events in others]
        runs = [run for run in runs if run[0].events and (self.has_slurm or not run[0].jobs)]
        runs.sort(key=lambda run: run[0].events[0].time)
        drained = [node for node in self._nodes if node.drained_by_resurge]
        return Status(
            runs=[summarize(*run) for run in runs],
            drained=[DrainedNode(node.name, node.drained_at, node.fault) for node in drained],
            on_probation=[node.name for node in self._nodes if node.is_on_probation(time.time())],
            paused=self._is_paused,
            in_outage=[node.name for node in self._nodes if is_in_outage(node)],
        )

    def _read_own(self) -> dict[RunRecord, tuple[History, dict[int, Job]]]:
        runs = _own_runs(self._jobs.values())
        return {record: (record.history(), jobs) for record, jobs in runs.items()}

    def _ask(self, *, must_answer: bool) -> None:
        slurm, ledger = self._slurm, self._ledger
        try:
            self._jobs = {j.id: j for j in slurm.jobs(owner=None if ledger else os.geteuid())}
            self._nodes, self._is_paused = list(slurm.visible_nodes().values()), is_paused(slurm)
        except SlurmError as error:
            if must_answer:
                raise
            log.warning("runs on Slurm may be missing or out of date: %s", error)
            return
        self.has_slurm, self._others = True, defaultdict(list)
        for event, owner in ledger.since(time.time() - _LEDGER_SECONDS) if ledger else []:
            if event.run:
                self._others[event.run, owner].append(event)
