"""Finds the jobs and the record of a run from any of its ids, and cancels whole runs."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ckpt.runs.local import LOCAL_RUN_ID
from ckpt.runs.record import RunRecord, predecessor_of
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job

JOB_ID = re.compile(r"[1-9][0-9]{0,8}(_[0-9]{1,9})?")
RUN_ID = re.compile(rf"{JOB_ID.pattern}-[0-9a-f]{{1,16}}")


def jobs_named(slurm: Slurm, name: str) -> list[Job]:
    """Return the jobs that an id means: all tasks of an array, or a forgotten job's successor."""
    if LOCAL_RUN_ID.fullmatch(name):
        raise ResurgeError(
            f"{name} is a run outside Slurm; send its launcher TERM to end it, "
            "and repeat its command to resume it"
        )
    if not (JOB_ID.fullmatch(name) or RUN_ID.fullmatch(name)):
        raise ResurgeError(f"{name!r} is not a job id or a run id; `resurge status` lists both")
    if JOB_ID.fullmatch(name) and (jobs := slurm.jobs(name=name)):
        return jobs
    if RunRecord.find(Path.cwd(), name):
        return []
    successors = [job for job in slurm.jobs(owner=os.geteuid() or None) if _is_successor(job, name)]
    if len({job.uid for job in successors}) == 1:  # anyone can call a script anything
        return [max(successors, key=lambda job: job.id)]
    with suppress(SlurmError):
        return slurm.past_jobs(name=name.partition("-")[0])
    return []


def _is_successor(job: Job, name: str) -> bool:
    run, attempt = predecessor_of(job) or ("", Attempt(0))
    return name in (run, run.partition("-")[0], str(attempt.job))


def records_named(name: str, jobs: list[Job]) -> list[RunRecord]:
    """Return our records of `jobs`, or without any, the one in the current directory."""
    found = [RunRecord.of(job) for job in jobs if job.uid == os.geteuid()]
    if not jobs:
        found = [RunRecord.find(Path.cwd(), name)]
    return [record for record in found if record]


def not_found(name: str, jobs: list[Job]) -> ResurgeError:
    """Return the error that says why `name` leads to no record."""
    if not jobs:
        return ResurgeError(
            f"neither Slurm nor {Path.cwd()} knows {name}; "
            "for an old job, go to its working directory"
        )
    if jobs[0].uid != os.geteuid():
        return ResurgeError(
            f"job {name} is someone else's, and its record is private; ask its owner"
        )
    return ResurgeError(
        f"job {name} ({jobs[0].state}) has no record; "
        "only jobs that use `resurge sbatch` or `resurge run` have one"
    )


def _belongs_to(job: Job, record: RunRecord) -> bool:
    """Return whether a job is part of the run. Slurm may have given an old job's id to another."""
    found = RunRecord.of(job) if job.uid == os.geteuid() else None
    return found is not None and found.id == record.id


def job_of_run(slurm: Slurm, record: RunRecord, job_id: int) -> Job | None:
    """Return Slurm's job of that id, if it is part of the run."""
    job = slurm.job(job_id)
    return job if job and _belongs_to(job, record) else None


def cancel_run(slurm: Slurm, record: RunRecord, first: Attempt | None = None) -> str:
    """Cancel a run for good, and say what was done. `scancel` misses one between two jobs."""
    history = record.history()
    latest = history.attempts[-1] if history.attempts else first or Attempt(0)
    result = history.result(latest)
    finished = result is not None and result.kind is Kind.FINISHED
    if not history.last(Kind.CANCELLED):  # even if finished: its script may have more to do
        record.append(Kind.CANCELLED, latest, "cancelled by `resurge cancel`", Cause.CANCELLED)
    message = f"run {record.id} had finished" if finished else f"cancelled run {record.id}"
    ended = cancel_jobs(slurm, record)
    return f"{message}; ended job {', '.join(ended)}" if ended else message


def cancel_jobs(slurm: Slurm, record: RunRecord) -> list[str]:
    """Cancel the run's jobs that have not ended, and return their ids."""
    jobs = slurm.jobs(owner=os.geteuid())
    live = [job for job in jobs if not job.ended and _belongs_to(job, record)]
    for job in live:
        slurm.cancel(job)
    return [job.handle for job in live]
