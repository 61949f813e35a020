"""Keeps jobs that depend on a run's success (`afterok`) waiting for its next job."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ckpt.runs.record import RunRecord
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.core.hostlist import expand
from slurm_hooks.core.payloads import DependantJob
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.model import Job


def clauses_on(dependency: str, job_id: int, handle: str = "") -> list[str]:
    """Return the clauses of a dependency, as Slurm shows it, that wait for this job's success."""
    names = {str(job_id), handle, f"{handle.partition('_')[0]}_*"}
    wanted = {f"{kind}:{name}" for kind in ("afterok", "aftercorr") for name in names}
    return [clause for clause in _clauses(dependency) if clause in wanted]


def repointed(dependency: str, ours: list[str], renewed: list[str]) -> str:
    """Return `dependency` with `renewed` in place of `ours`, which may be gone already."""
    others = [clause for clause in _clauses(dependency) if clause not in ours]
    return ("?" if "?" in dependency else ",").join(dict.fromkeys(others + renewed))


def hold_dependants(slurm: Slurm, record: RunRecord, attempt: Attempt) -> None:
    """Hold the dependants until they are repointed, or a trailing `echo` would start them."""
    jobs = slurm.jobs(owner=os.geteuid())
    own = next((job for job in jobs if job.id == attempt.job), None)
    if own and own.restarts > attempt.restarts:
        return  # they wait for the requeued job, which may restart before a controller sees it
    handle = own.handle if own else ""
    for job in jobs:
        if job.pending and (ours := clauses_on(job.dependency, attempt.job, handle)):
            reason = f"job {job.handle} depends on this run, and is held until its resubmission"
            held = DependantJob(job.id, ",".join(ours), int(job.reason.startswith("JobHeld")))
            record.append(Kind.HELD, attempt, reason, payloads=[held])
            if not held.was_held:
                with recording_refusals(record, attempt, job):
                    slurm.hold(job)


def ignore_exit_code(slurm: Slurm, record: RunRecord, attempt: Attempt, ignores: bool) -> None:
    """Let the dependants start whatever the job's exit code is, or take that back.

    srun reports an OOM kill or a lost task as a failure, although the run went on to finish.
    """
    events = record.history().all(Kind.NOTED, attempt=attempt)
    changed = {job.dependant: job.clauses for job in (e.payload(DependantJob) for e in events)}
    if not (ignores or changed):
        return
    jobs, any_end = slurm.jobs(owner=os.geteuid()), f"afterany:{attempt.job}"
    for job in (job for job in jobs if job.pending):
        # An array's dependants wait for its other tasks too, and are left alone.
        ours = clauses_on(job.dependency, attempt.job)
        with recording_refusals(record, attempt, job):
            if ignores and ours:
                reason = f"the run has finished, so job {job.handle} starts whatever srun returns"
                original = DependantJob(job.id, ",".join(ours))
                record.append(Kind.NOTED, attempt, reason, payloads=[original])
                slurm.update_job(job, Dependency=repointed(job.dependency, ours, [any_end]))
            elif not ignores and job.id in changed:
                before = changed[job.id].split(",")
                slurm.update_job(job, Dependency=repointed(job.dependency, [any_end], before))


def repoint_dependants(
    slurm: Slurm, record: RunRecord, attempt: Attempt, jobs: list[Job], successor: int | None
) -> None:
    """Make the dependants among `jobs` wait for `successor`, or for the requeued job if None."""
    handle = next((job.handle for job in jobs if job.id == attempt.job), "")
    holds = reversed(record.history().all(Kind.HELD, attempt=attempt))
    held = {job.dependant: job for job in (event.payload(DependantJob) for event in holds)}
    for job in (job for job in jobs if job.pending):
        ours = clauses_on(job.dependency, attempt.job, handle)
        if hold := held.get(job.id):
            ours = hold.clauses.split(",")
        if not ours:
            continue
        # After a requeue, naming a dependency again revives it.
        renewed = [f"afterok:{successor}"] if successor else ours
        if f"afterok:{(array := handle.partition('_')[0])}_*" in ours and "?" not in job.dependency:
            renewed = _task_by_task(record, array, jobs) or renewed
        with recording_refusals(record, attempt, job):
            slurm.update_job(job, Dependency=repointed(job.dependency, ours, renewed))
            if hold and not hold.was_held:
                slurm.release(job)


def _task_by_task(record: RunRecord, array: str, jobs: list[Job]) -> list[str]:
    """Return a clause for each unfinished task, since an array remembers a failure for good.

    The list is empty if one of its tasks has been stopped, which Slurm may have forgotten.
    """
    for directory in record.directory.parent.glob(f"{array}_*"):
        history = RunRecord(directory).history()
        if history.attempts and history.last(Kind.STOPPED, attempt=history.attempts[-1]):
            return []
    unfinished = (j for j in jobs if j.handle.startswith(f"{array}_") and j.state != "COMPLETED")
    return [f"afterok:{task}" for job in unfinished for task in expand(job.handle)]


def _clauses(dependency: str) -> list[str]:
    return re.findall(r"[^,?]+", re.sub(r"\(\w+\)", "", dependency))


@contextmanager
def recording_refusals(record: RunRecord, attempt: Attempt, job: Job) -> Iterator[None]:
    """Record Slurm's refusal to change a job, so that the run is resubmitted anyway."""
    try:
        yield
    except Unreachable:
        raise
    except SlurmError as error:
        record.append(Kind.TROUBLE, attempt, f"cannot update job {job.handle}: {error}")
