"""Bringing an attempt back, exactly once, whoever asks and however often."""

import os
from enum import Enum, auto

from ckpt.runs.history import COMEBACKS, History
from ckpt.runs.record import RunRecord
from requeue.resubmit.arguments import has_directive
from requeue.resubmit.cancel import cancel_jobs
from requeue.resubmit.claim import claim
from requeue.resubmit.lookup import job_of_run
from requeue.resubmit.submission import Submission
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.hurry import await_requeue, start_now
from slurm_hooks.slurm.model import Job, current_attempt

_REQUEUE_PATIENCE_SECONDS = 60


class Way(Enum):
    NONE_NEEDED = auto()
    IMPOSSIBLE = auto()
    HURRY = auto()  # it is requeued already, so only its wait is left to lift
    REQUEUE = auto()
    RESUBMIT = auto()


class CannotResume(ResurgeError):
    """Asking again will not help."""


def choose_way(
    attempt: Attempt, job: Job | None, history: History, recorded: bool
) -> tuple[Way, str]:
    """`job` is None if Slurm has forgotten it; `recorded` if it came from `resurge sbatch`."""
    name, verdict = f"job {attempt.job}", history.verdict(attempt)
    if history.last(Kind.CANCELLED) or (job and job.state == "CANCELLED"):
        return Way.IMPOSSIBLE, f"the run of {name} was cancelled; submit it anew to go on"
    if successor := history.successors.get(attempt.job):
        return Way.NONE_NEEDED, f"{name} has come back already, as job {successor}"
    if job and job.restarts > attempt.restarts:
        return Way.HURRY, f"{name} is requeued already"
    if verdict and verdict.kind is Kind.FINISHED and not (job and job.cut_short):
        return Way.NONE_NEEDED, f"{name} has finished"
    if job and not job.batch:
        return Way.IMPOSSIBLE, f"{name} is interactive; start it again by hand"
    if job and job.state == "COMPLETING" and not job.cut_short:
        return Way.NONE_NEEDED, f"Slurm is ending {name}, perhaps by scancel, so it is left alone"
    if job and not job.ended and not (verdict and verdict.kind is Kind.INTERRUPTED):
        return Way.NONE_NEEDED, f"{name} is still {job.state.lower()}"
    if recorded:
        return Way.RESUBMIT, "resubmitted"
    if job is None:
        return Way.IMPOSSIBLE, f"Slurm has forgotten {name}; submit it again, with `resurge sbatch`"
    if not job.requeueable:
        return Way.IMPOSSIBLE, f"{name} may not be requeued; use --requeue or `resurge sbatch`"
    return Way.REQUEUE, "requeued"


def resume(
    slurm: Slurm, record: RunRecord, attempt: Attempt, cause: Cause, because: str = ""
) -> str:
    """Give `attempt` its one successor, and say what was done."""
    with claim(record.after(attempt)):
        way, said = _act(slurm, record, attempt, cause, because)
    if way is Way.IMPOSSIBLE:
        raise CannotResume(said)
    # `cancel` records first and then looks for jobs; we do the reverse, so one sees the other.
    if record.history().last(Kind.CANCELLED):
        cancel_jobs(slurm, record)
        raise CannotResume(f"the run of job {attempt.job} was cancelled meanwhile")
    # The job cannot wait for its own end.
    hurry = way in (Way.HURRY, Way.REQUEUE) and current_attempt() != attempt
    if hurry and (job := await_requeue(slurm, attempt, _REQUEUE_PATIENCE_SECONDS)):
        start_now(slurm, job)
    return said


def resume_latest(slurm: Slurm, record: RunRecord) -> str:
    """What a person means by resuming a run. It overrides the verdict and the retry budget."""
    history = record.history()
    if not history.attempts:
        raise CannotResume(f"the record in {record.folder} is empty; submit the job again")
    attempt = history.attempts[-1]
    if job := job_of_run(slurm, record, attempt.job):
        attempt = job.attempt
        between = job.state in ("COMPLETING", "PENDING") and job.restarts > 0
        if between and not history.last(Kind.STARTED, attempt=attempt):
            attempt = Attempt(job.id, job.restarts - 1)
    verdict = history.verdict(attempt)
    cause = verdict.cause if verdict and verdict.cause else Cause.UNKNOWN
    return resume(slurm, record, attempt, cause, "`resurge resume` was called")


def _act(
    slurm: Slurm, record: RunRecord, attempt: Attempt, cause: Cause, because: str
) -> tuple[Way, str]:
    history, submission = record.history(), Submission.load(record)
    job = job_of_run(slurm, record, attempt.job)
    way, said = choose_way(attempt, job, history, submission is not None)
    forbidding = job if way is Way.RESUBMIT and job and job.requeueable and not job.ended else None
    if forbidding:
        job = _forbid_requeue(slurm, forbidding)
        way, said = choose_way(attempt, job, history, recorded=True)

    step, is_held = history.saved_step or 0, bool(job and job.held_by_resurge)
    outlook = f", to go on from step {step}" + (because and f": {because}")
    outlook += "; it is held, since drains follow it, until `scontrol release`" * is_held
    if way is Way.RESUBMIT and submission:
        try:
            successor = _find_successor(slurm, record, attempt)
            successor = successor or submission.submit_after(slurm, record, attempt, hold=is_held)
        except SlurmError as error:
            if forbidding and not isinstance(error, Unreachable):  # surely there is no successor
                slurm.update_job(forbidding, Requeue="1")
            raise
        said += f" as job {successor} with --dependency=afterany:{attempt.job}{outlook}"
        record.append(Kind.RESUBMITTED, attempt, said, cause, step=step, successor=successor)
        if submitted := slurm.job(successor):
            record.link(submitted)
            # The script's own hold was for the first job.
            if has_directive(submission.script, "hold") and not is_held:
                slurm.release(submitted)
    elif way is Way.REQUEUE and job:
        slurm.requeue(job)
        if (fresh := slurm.job(job.id)) and fresh.restarts == job.restarts:
            return Way.NONE_NEEDED, f"job {job.handle} was ended meanwhile, so it is left alone"
        said += outlook
        record.append(Kind.REQUEUED, attempt, said, cause, step=step)
    elif way is Way.HURRY and not history.last(*COMEBACKS, attempt=attempt):
        said = f"requeued by Slurm{outlook}"
        record.append(Kind.SLURM_REQUEUED, attempt, said, cause, step=step)
    return way, said


def _forbid_requeue(slurm: Slurm, job: Job) -> Job | None:
    """Slurm's own requeue of a job that is resubmitted too would double it. Return it afresh."""
    try:
        slurm.update_job(job, Requeue="0")
    except SlurmError:
        if (fresh := slurm.job(job.id)) and fresh.state == "RUNNING":
            raise
        return fresh  # it has ended, which is as good
    fresh = slurm.job(job.id)
    if fresh and fresh.restarts > job.restarts:  # Slurm was quicker
        slurm.update_job(job, Requeue="1")
    return fresh


def _find_successor(slurm: Slurm, record: RunRecord, attempt: Attempt) -> int | None:
    """One submitted by an earlier call, which died before it could record it."""
    tag = f"/{record.id}/{record.after(attempt).name}/"
    return next((job.id for job in slurm.jobs(owner=os.geteuid()) if tag in job.command), None)
