"""Where events come from. Users read their own records; admins read the ledger."""

import os
import pwd
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ckpt.runs.history import History
from ckpt.runs.record import RunRecord
from requeue.ledger.ledger import Ledger
from requeue.reports.report import Period, user_name
from requeue.resubmit.lookup import JOB_ID, RUN_ID, jobs_named, not_found, records_named
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job


def find_run(slurm: Slurm, ledger: Ledger | None, name: str) -> tuple[History, RunRecord | None]:
    try:
        jobs = jobs_named(slurm, name)
    except SlurmError:
        is_id = JOB_ID.fullmatch(name) or RUN_ID.fullmatch(name)
        if not (
            is_id and (RunRecord.find(Path.cwd(), name) or (ledger and ledger.about_run(name)))
        ):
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


def own_runs(jobs: Iterable[Job]) -> dict[RunRecord, dict[int, Job]]:
    """Those in this folder, and those of our jobs, each with the jobs that Slurm remembers."""
    runs: dict[RunRecord, dict[int, Job]] = {record: {} for record in RunRecord.all_in(Path.cwd())}
    by_id = {record.id: record for record in runs}
    for job in jobs:
        if job.uid == os.geteuid() and (record := RunRecord.of(job)):
            runs.setdefault(by_id.setdefault(record.id, record), {})[job.id] = job
    return runs


def period_of_run(slurm: Slurm, ledger: Ledger | None, name: str) -> tuple[str, Period]:
    history, record = find_run(slurm, ledger, name)
    owner, events = os.geteuid() if record else None, history.events
    run = next((event.run for event in events if event.run), None)
    period = Period(((event, owner) for event in events), events[0].time - 1, events[-1].time)
    return f"run {run}" if run else f"job {name}", period


def period_of_all(
    slurm: Slurm, ledger: Ledger | None, user: str | None, seconds: float
) -> tuple[str, Period]:
    """For one user, or else for all that the caller may see."""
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
    events = ((event, own) for record in own_runs(jobs) for event in record.history().events)
    subject = f"user {user_name(own)}: the runs in this folder and in the queue"
    return subject, Period(events, now - seconds, now)


def _uid(user: str) -> int:
    try:
        return int(user) if user.isascii() and user.isdigit() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise ResurgeError(f"there is no user {user!r} here; give a login name or a uid") from None
