"""Bringing an attempt back, exactly once, whoever asks and however often."""

import math
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ckpt.runs.history import COMEBACKS, History
from ckpt.runs.record import RunRecord
from ckpt.runs.retry import Failure, Retry
from requeue.resubmit import dependants
from requeue.resubmit.cancel import cancel_jobs
from requeue.resubmit.claim import Busy, claim, is_first, is_lost
from requeue.resubmit.lookup import job_of_run
from requeue.resubmit.submission import Submission
from requeue.resubmit.successor import cancel_strays, ensure_successor
from requeue.resubmit.way import ResumeMethod, choose_resume_method
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.durations import format_duration
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.hostlist import expand
from slurm_hooks.slurm.hurry import await_requeue, start_now
from slurm_hooks.slurm.model import Job, current_attempt

_REQUEUE_PATIENCE_SECONDS = 60
# Slurm's own wait. A start time that is past when the job has ended would only set that off anew.
_REQUEUE_WAIT_SECONDS = 120


class CannotResume(ResurgeError):
    """Asking again will not help."""


class ResumeRequest(NamedTuple):
    attempt: Attempt
    cause: Cause
    because: str = ""
    avoid: str = ""  # a node that the next attempt is to do without
    is_headless: bool = False
    by_hand: bool = False
    ran: float = 0  # the seconds for which the attempt's last workers ran
    delay: float = 0  # the seconds for which the next attempt is to wait


def resume(slurm: Slurm, record: RunRecord, comeback: ResumeRequest, *, wait: bool = True) -> str:
    """Give an attempt its one successor, and say what was done.

    Without `wait`, another's claim is an error, and a requeued job is not hurried.
    """
    attempt = comeback.attempt
    with claim(record.after(attempt), wait=wait) as claimed:
        way, said = _act(slurm, record, comeback, claimed)
    if way is ResumeMethod.IMPOSSIBLE:
        raise CannotResume(said)
    # `cancel` records first and then looks for jobs; we do the reverse, so one sees the other.
    if record.history().last(Kind.CANCELLED):
        cancel_jobs(slurm, record)
        raise CannotResume(f"the run of job {attempt.job} was cancelled meanwhile")
    # The job cannot wait for its own end.
    hurry = (
        wait and way in (ResumeMethod.HURRY, ResumeMethod.REQUEUE) and current_attempt() != attempt
    )
    if hurry and (job := await_requeue(slurm, attempt, _REQUEUE_PATIENCE_SECONDS)):
        hurry_requeued(slurm, record, job, attempt, by_hand=comeback.by_hand)
    return said


def hurry_requeued(
    slurm: Slurm, record: RunRecord, job: Job, after: Attempt, *, by_hand: bool = False
) -> None:
    """Put what is left of the retry policy's delay in the place of Slurm's own wait."""
    event = record.history().last(*COMEBACKS, attempt=after)
    delay = Retry.of(event).delay if event and not by_hand else 0
    start_now(slurm, job, min(max(event.time + delay - time.time(), 0), delay) if event else 0)


def node_to_avoid(job: Job, suspect: str, room: int) -> str:
    """A job's word steers that job alone, and never so that it cannot run.

    `room` is the number of nodes in service in its partition.
    """
    excluded = expand(job.excluded)
    fits = room - len(excluded) > job.node_count
    return suspect if suspect in job.hosts and suspect not in excluded and fits else ""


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
    return resume(
        slurm, record, ResumeRequest(attempt, cause, "`resurge resume` was called", by_hand=True)
    )


def on_interrupted(
    slurm: Slurm, record: RunRecord, attempt: Attempt, cause: Cause, alone: bool
) -> str:
    """What an interrupted job does for itself. `alone` is without a controller."""
    # A requeue sends TERM to all of the job's processes, also to the commands that we run next.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        if alone:
            return resume(
                slurm, record, _as_in_verdict(slurm, record, ResumeRequest(attempt, cause))
            )
        dependants.hold_dependants(slurm, record, attempt)
        return "the controller will bring this run back"
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _as_in_verdict(slurm: Slurm, record: RunRecord, comeback: ResumeRequest) -> ResumeRequest:
    """With the delay that the launcher has chosen, and without the node that it suspects."""
    if not (verdict := record.history().verdict(comeback.attempt)):
        return comeback
    chosen, suspect, avoid = Retry.of(verdict), str(verdict.figures.get("suspect", "")), ""
    with suppress(SlurmError):
        if suspect and (job := slurm.job(comeback.attempt.job)):
            in_service = {n.name: n for n in slurm.nodes().values() if not n.out_of_service}
            room = sum(job.partition in node.partitions for node in in_service.values())
            job = msgspec.structs.replace(job, excluded=slurm.excluded_nodes(job))
            avoid = node_to_avoid(job, suspect, room) if suspect in in_service else ""
    because = f"it avoids {avoid}" if avoid else ""
    return comeback._replace(
        because=because, avoid=avoid, ran=chosen.failure.ran, delay=chosen.delay
    )


def _act(
    slurm: Slurm, record: RunRecord, comeback: ResumeRequest, claimed: Path
) -> tuple[ResumeMethod, str]:
    attempt, history, submission = comeback.attempt, record.history(), Submission.load(record)
    job = job_of_run(slurm, record, attempt.job)
    way, said = choose_resume_method(
        attempt, job, history, submission is not None, comeback.is_headless
    )
    forbidding = (
        job if way is ResumeMethod.RESUBMIT and job and job.requeueable and not job.ended else None
    )
    if forbidding:
        job = _forbid_requeue(slurm, forbidding)
        way, said = choose_resume_method(attempt, job, history, recorded=True)
    if way in (ResumeMethod.NONE_NEEDED, ResumeMethod.IMPOSSIBLE):
        return way, said
    if is_lost(claimed):  # we were paused, so what we have read is old
        raise Busy("someone else has taken over")

    successor, is_held = None, bool(job and job.held_by_resurge)
    if way is ResumeMethod.RESUBMIT and submission:
        try:
            successor = ensure_successor(
                slurm, record, attempt, submission, delay=comeback.delay, is_first=is_first(claimed)
            )
        except SlurmError as error:
            if forbidding and not isinstance(error, Unreachable):  # surely there is no successor
                slurm.update_job(forbidding, Requeue="1")
            raise
        said += f" as job {successor} with --dependency=afterany:{attempt.job}"
    elif way is ResumeMethod.REQUEUE and job and not _requeue(slurm, job):
        return (
            ResumeMethod.NONE_NEEDED,
            f"job {job.handle} was ended meanwhile, so it is left alone",
        )
    elif history.last(*COMEBACKS, attempt=attempt):
        return way, said  # and what its owner has changed since, stays
    _prepare_start(slurm, record, comeback, successor, is_held)

    if record.history().last(*COMEBACKS, attempt=attempt):  # by someone who has taken over
        return way, said
    kind = {ResumeMethod.RESUBMIT: Kind.RESUBMITTED, ResumeMethod.REQUEUE: Kind.REQUEUED}.get(way)
    said = (said if kind else "requeued by Slurm") + _outlook(history, comeback, is_held)
    failure = Failure(comeback.cause, comeback.ran)
    figures = Retry(failure, history.saved_step or 0, comeback.delay).figures
    figures |= {"successor": successor} if successor else {}
    figures |= {"by_hand": 1} if comeback.by_hand and kind else {}
    record.append(kind or Kind.SLURM_REQUEUED, attempt, said, _cause(comeback, job), **figures)
    return way, said


def _cause(comeback: ResumeRequest, job: Job | None) -> Cause:
    """A launcher in a container cannot ask what a signal meant, and a preemption is free."""
    is_preempted = comeback.cause is Cause.SIGNAL and job and job.preempted
    return Cause.PREEMPTED if is_preempted else comeback.cause


def _prepare_start(
    slurm: Slurm, record: RunRecord, comeback: ResumeRequest, successor: int | None, is_held: bool
) -> None:
    """All of this may be done twice."""
    jobs = slurm.jobs(owner=os.geteuid())
    cancel_strays(slurm, record, jobs)
    dependants.follow(slurm, record, comeback.attempt, jobs, successor)
    job = next((job for job in jobs if job.id == (successor or comeback.attempt.job)), None)
    if job and successor:
        record.link(job)
    # A job that has requeued itself is COMPLETING until its own end.
    is_own = job and job.state == "COMPLETING" and job.restarts > comeback.attempt.restarts
    if job and is_own and comeback.delay:
        slurm.update_job(
            job, StartTime=f"now+{math.ceil(max(comeback.delay, _REQUEUE_WAIT_SECONDS))}"
        )
    if job and (job.state == "PENDING" or is_own):
        if comeback.avoid:
            excluded = f"{slurm.excluded_nodes(job)},{comeback.avoid}"
            slurm.update_job(job, ExcNodeList=excluded.lstrip(","))
        if successor and not is_held and job.reason != "JobHeldAdmin":
            slurm.release(job)


def _outlook(history: History, comeback: ResumeRequest, is_held: bool) -> str:
    if history.saved_step is not None:
        start = f", to go on from step {history.saved_step}"
    elif history.last(Kind.TRAINING):
        start = ", to START OVER FROM STEP 0, since no checkpoint was ever committed"
    else:
        start = ", with no checkpoint that Resurge knows of"
    hold = "; it is held, since drains follow it, until `scontrol release`"
    wait = f", after a wait of {format_duration(comeback.delay)}" if comeback.delay else ""
    return wait + start + (comeback.because and f": {comeback.because}") + hold * is_held


def _requeue(slurm: Slurm, job: Job) -> bool:
    if not job.requeueable:  # headless, and its owner has asked for it by `resurge sbatch`
        slurm.update_job(job, Requeue="1")
    slurm.requeue(job)
    return not (fresh := slurm.job(job.id)) or fresh.restarts > job.restarts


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
