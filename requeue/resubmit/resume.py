"""Bringing an attempt back, exactly once, whoever asks and however often.

The new job that takes an attempt's place.

It is submitted held, and released only once the record names it, which the record does for one
job alone. So a second one, from an sbatch that landed late or a caller that was paused, never runs.

How an attempt can be brought back, if it can. Pure.
"""

import math
import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import msgspec

from ckpt.runs.record import COMEBACKS, History, RunRecord, predecessor_of
from ckpt.runs.retry import Failure, Retry
from requeue.resubmit import dependants
from requeue.resubmit.claim import Busy, claim, is_first, is_lost
from requeue.resubmit.lookup import cancel_jobs, job_of_run
from requeue.resubmit.submission import Submission
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.core.hostlist import expand
from slurm_hooks.core.payloads import ExitInfo, Resubmission
from slurm_hooks.core.units import format_duration
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable, await_requeue, start_now
from slurm_hooks.slurm.model import Job, current_attempt


class ResumeMethod(Enum):
    NONE_NEEDED = auto()
    IMPOSSIBLE = auto()
    CLEAR_DELAY = auto()  # it is requeued already, so only its wait is left to lift
    REQUEUE = auto()
    RESUBMIT = auto()


def choose_resume_method(
    attempt: Attempt,
    job: Job | None,
    history: History,
    recorded: bool,
    lost_batch_host: bool = False,
) -> tuple[ResumeMethod, str]:
    """`job` is None if Slurm has forgotten it; `recorded` if it came from `resurge sbatch`.

    A headless job is RUNNING, but has lost the node that ran its script.
    """
    name, result = f"job {attempt.job}", history.verdict(attempt)
    if history.last(Kind.CANCELLED) or (job and job.state == "CANCELLED"):
        return ResumeMethod.IMPOSSIBLE, f"the run of {name} was cancelled; submit it anew to go on"
    if successor := history.successors.get(attempt.job):
        return ResumeMethod.NONE_NEEDED, f"{name} has come back already, as job {successor}"
    if job and job.restarts > attempt.restarts:
        return ResumeMethod.CLEAR_DELAY, f"{name} is requeued already"
    if job is None and any(a.job == attempt.job and a > attempt for a in history.attempts):
        return ResumeMethod.NONE_NEEDED, f"{name} has come back already"
    lost_batch_host = lost_batch_host and job is not None and job.running
    if result and result.kind is Kind.FINISHED and not (lost_batch_host or (job and job.cut_short)):
        return ResumeMethod.NONE_NEEDED, f"{name} has finished"
    if job and not job.batch:
        return ResumeMethod.IMPOSSIBLE, f"{name} is interactive; start it again by hand"
    if job and job.heterogeneous:
        return ResumeMethod.IMPOSSIBLE, f"{name} is heterogeneous; submit it again by hand"
    if job and job.state == "COMPLETING" and not job.cut_short:
        return (
            ResumeMethod.NONE_NEEDED,
            f"Slurm is ending {name}, perhaps by scancel, so it is left alone",
        )
    is_leaving = lost_batch_host or (result and result.kind is Kind.INTERRUPTED)
    if job and not job.ended and not is_leaving:
        return ResumeMethod.NONE_NEEDED, f"{name} is still {job.state.lower()}"
    if recorded:
        # A headless job never ends by itself, and cancelling it would cancel the run.
        return (
            (ResumeMethod.REQUEUE, "requeued")
            if lost_batch_host
            else (ResumeMethod.RESUBMIT, "resubmitted")
        )
    if job is None:
        return (
            ResumeMethod.IMPOSSIBLE,
            f"Slurm has forgotten {name}; submit it again, with `resurge sbatch`",
        )
    if not job.requeueable:
        return (
            ResumeMethod.IMPOSSIBLE,
            f"{name} may not be requeued; use --requeue or `resurge sbatch`",
        )
    return ResumeMethod.REQUEUE, "requeued"


def ensure_successor(
    slurm: Slurm,
    record: RunRecord,
    attempt: Attempt,
    submission: Submission,
    *,
    delay: float,
    is_first: bool,
) -> int:
    """Return its id. An earlier caller may have died at any point."""
    if chosen := record.successor_of(attempt):
        return chosen
    earlier = [] if is_first else slurm.jobs(owner=os.geteuid())
    found = (job.id for job in earlier if predecessor_of(job) == (record.id, attempt))
    candidate = min(found, default=0) or submission.submit_after(slurm, record, attempt, delay)
    return record.name_successor(attempt, candidate)


def is_duplicate(record: RunRecord, job: Job) -> bool:
    run, attempt = predecessor_of(job) or ("", Attempt(0))
    return run == record.id and record.successor_of(attempt) not in (None, job.id)


def cancel_duplicates(slurm: Slurm, record: RunRecord, jobs: Iterable[Job]) -> None:
    for job in jobs:
        if not job.ended and is_duplicate(record, job):
            slurm.cancel(job)


_REQUEUE_PATIENCE_SECONDS = 60
# Slurm's own wait. A start time that is past when the job has ended would only set that off anew.
_REQUEUE_WAIT_SECONDS = 120


class CannotResume(ResurgeError):
    """Asking again will not help."""


class ResumeRequest(NamedTuple):
    attempt: Attempt
    cause: Cause
    reason: str = ""
    avoid: str = ""  # a node that the next attempt is to do without
    lost_batch_host: bool = False
    by_hand: bool = False
    ran: float = 0  # the seconds for which the attempt's last workers ran
    delay: float = 0  # the seconds for which the next attempt is to wait


def resume(slurm: Slurm, record: RunRecord, request: ResumeRequest, *, wait: bool = True) -> str:
    """Give an attempt its one successor, and say what was done.

    Without `wait`, another's claim is an error, and a requeued job is not hurried.
    """
    attempt = request.attempt
    with claim(record.after(attempt), wait=wait) as claimed:
        method, message = _act(slurm, record, request, claimed)
    if method is ResumeMethod.IMPOSSIBLE:
        raise CannotResume(message)
    # `cancel` records first and then looks for jobs; we do the reverse, so one sees the other.
    if record.history().last(Kind.CANCELLED):
        cancel_jobs(slurm, record)
        raise CannotResume(f"the run of job {attempt.job} was cancelled meanwhile")
    # The job cannot wait for its own end.
    hurry = (
        wait
        and method in (ResumeMethod.CLEAR_DELAY, ResumeMethod.REQUEUE)
        and current_attempt() != attempt
    )
    if hurry and (job := await_requeue(slurm, attempt, _REQUEUE_PATIENCE_SECONDS)):
        shorten_requeue_wait(slurm, record, job, attempt, by_hand=request.by_hand)
    return message


def shorten_requeue_wait(
    slurm: Slurm, record: RunRecord, job: Job, after: Attempt, *, by_hand: bool = False
) -> None:
    """Put what is left of the retry policy's delay in the place of Slurm's own wait."""
    event = record.history().last(*COMEBACKS, attempt=after)
    delay = Retry.of(event).delay if event and not by_hand else 0
    start_now(slurm, job, min(max(event.time + delay - time.time(), 0), delay) if event else 0)


def node_to_avoid(job: Job, suspect: str, nodes_in_service: int) -> str:
    """A job's word steers that job alone, and never so that it cannot run.

    `room` is the number of nodes in service in its partition.
    """
    excluded = expand(job.excluded)
    fits = nodes_in_service - len(excluded) > job.node_count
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
    result = history.verdict(attempt)
    cause = result.cause if result and result.cause else Cause.UNKNOWN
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
                slurm, record, _as_in_result(slurm, record, ResumeRequest(attempt, cause))
            )
        dependants.hold_dependants(slurm, record, attempt)
        return "the controller will bring this run back"
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _as_in_result(slurm: Slurm, record: RunRecord, request: ResumeRequest) -> ResumeRequest:
    """With the delay that the launcher has chosen, and without the node that it suspects."""
    if not (result := record.history().verdict(request.attempt)):
        return request
    chosen, suspect, avoid = Retry.of(result), result.payload(ExitInfo).suspect or "", ""
    with suppress(SlurmError):
        if suspect and (job := slurm.job(request.attempt.job)):
            in_service = {n.name: n for n in slurm.nodes().values() if not n.out_of_service}
            nodes_in_service = sum(job.partition in node.partitions for node in in_service.values())
            job = msgspec.structs.replace(job, excluded=slurm.excluded_nodes(job))
            avoid = node_to_avoid(job, suspect, nodes_in_service) if suspect in in_service else ""
    reason = f"it avoids {avoid}" if avoid else ""
    return request._replace(reason=reason, avoid=avoid, ran=chosen.failure.ran, delay=chosen.delay)


def _act(
    slurm: Slurm, record: RunRecord, request: ResumeRequest, claimed: Path
) -> tuple[ResumeMethod, str]:
    attempt, history, submission = request.attempt, record.history(), Submission.load(record)
    job = job_of_run(slurm, record, attempt.job)
    method, message = choose_resume_method(
        attempt, job, history, submission is not None, request.lost_batch_host
    )
    forbidding = (
        job
        if method is ResumeMethod.RESUBMIT and job and job.requeueable and not job.ended
        else None
    )
    if forbidding:
        job = _forbid_requeue(slurm, forbidding)
        method, message = choose_resume_method(attempt, job, history, recorded=True)
    if method in (ResumeMethod.NONE_NEEDED, ResumeMethod.IMPOSSIBLE):
        return method, message
    if is_lost(claimed):  # we were paused, so what we have read is old
        raise Busy("someone else has taken over")

    successor, is_held = None, bool(job and job.held_by_resurge)
    if method is ResumeMethod.RESUBMIT and submission:
        try:
            successor = ensure_successor(
                slurm, record, attempt, submission, delay=request.delay, is_first=is_first(claimed)
            )
        except SlurmError as error:
            if forbidding and not isinstance(error, Unreachable):  # surely there is no successor
                slurm.update_job(forbidding, Requeue="1")
            raise
        message += f" as job {successor} with --dependency=afterany:{attempt.job}"
    elif method is ResumeMethod.REQUEUE and job and not _requeue(slurm, job):
        return (
            ResumeMethod.NONE_NEEDED,
            f"job {job.handle} was ended meanwhile, so it is left alone",
        )
    elif history.last(*COMEBACKS, attempt=attempt):
        return method, message  # and what its owner has changed since, stays
    _prepare_start(slurm, record, request, successor, is_held)

    if record.history().last(*COMEBACKS, attempt=attempt):  # by someone who has taken over
        return method, message
    kind = {ResumeMethod.RESUBMIT: Kind.RESUBMITTED, ResumeMethod.REQUEUE: Kind.REQUEUED}.get(
        method
    )
    message = (message if kind else "requeued by Slurm") + _outlook(history, request, is_held)
    failure = Failure(request.cause, request.ran)
    payloads = [
        Retry(failure, history.saved_step or 0, request.delay).payload,
        Resubmission(successor, by_hand=1 if request.by_hand and kind else None),
    ]
    record.append(kind or Kind.SLURM_REQUEUED, attempt, message, _cause(request, job), payloads)
    return method, message


def _cause(request: ResumeRequest, job: Job | None) -> Cause:
    """A launcher in a container cannot ask what a signal meant, and a preemption is free."""
    is_preempted = request.cause is Cause.SIGNAL and job and job.preempted
    return Cause.PREEMPTED if is_preempted else request.cause


def _prepare_start(
    slurm: Slurm, record: RunRecord, request: ResumeRequest, successor: int | None, is_held: bool
) -> None:
    """All of this may be done twice."""
    jobs = slurm.jobs(owner=os.geteuid())
    cancel_duplicates(slurm, record, jobs)
    dependants.repoint_dependants(slurm, record, request.attempt, jobs, successor)
    job = next((job for job in jobs if job.id == (successor or request.attempt.job)), None)
    if job and successor:
        record.link(job)
    # A job that has requeued itself is COMPLETING until its own end.
    is_own = job and job.state == "COMPLETING" and job.restarts > request.attempt.restarts
    if job and is_own and request.delay:
        slurm.update_job(
            job, StartTime=f"now+{math.ceil(max(request.delay, _REQUEUE_WAIT_SECONDS))}"
        )
    if job and (job.state == "PENDING" or is_own):
        if request.avoid:
            excluded = f"{slurm.excluded_nodes(job)},{request.avoid}"
            slurm.update_job(job, ExcNodeList=excluded.lstrip(","))
        if successor and not is_held and job.reason != "JobHeldAdmin":
            slurm.release(job)


def _outlook(history: History, request: ResumeRequest, is_held: bool) -> str:
    if history.saved_step is not None:
        start = f", to go on from step {history.saved_step}"
    elif history.last(Kind.TRAINING):
        start = ", to START OVER FROM STEP 0, since no checkpoint was ever committed"
    else:
        start = ", with no checkpoint that Resurge knows of"
    hold = "; it is held, since drains follow it, until `scontrol release`"
    wait = f", after a wait of {format_duration(request.delay)}" if request.delay else ""
    return wait + start + (request.reason and f": {request.reason}") + hold * is_held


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
