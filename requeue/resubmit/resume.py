"""Resubmits or requeues an attempt exactly once, whoever asks and however often.

A successor is submitted held, and released only once the record names it, which the record does
for one job alone. So a duplicate, from an sbatch that landed late or a paused caller, never runs.
"""

import math
import os
import random
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import msgspec

from ckpt.runs.record import RESUBMISSIONS, History, RunRecord, predecessor_of
from ckpt.runs.retry import Failure, Retry
from requeue.resubmit import dependants
from requeue.resubmit.claim import Busy, claim, is_first, is_lost
from requeue.resubmit.lookup import cancel_jobs, job_of_run
from requeue.resubmit.submission import Submission, reads_arguments
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind, one_line
from slurm_hooks.core.hostlist import expand, format_host_list
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import CheckpointInfo, ExitInfo, Resubmission
from slurm_hooks.core.units import format_duration
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable, await_requeue, start_now
from slurm_hooks.slurm.model import Job, current_attempt

_REQUEUE_TIMEOUT_SECONDS = 60
# Slurm's own wait. A start time that is past when the job has ended would only set that off anew.
_REQUEUE_WAIT_SECONDS = 120
# For how long a job keeps asking a slurmctld that is busy or limits its calls, unless it is killed.
_PERSISTENCE_SECONDS = 300
_RETRY_SECONDS = (1, 5)  # at random, since the jobs of a sweep are preempted together
_SUBMIT_ANEW = "submit it anew, with the same checkpoint directory"


class CannotResume(ResurgeError):
    """Raised when a run cannot be resumed, and asking again will not help."""


class ResumeRequest(NamedTuple):
    """Says which attempt to resume, why, and on what terms."""

    attempt: Attempt
    cause: Cause
    reason: str = ""
    avoid: str = ""  # the host list that the next attempt is to do without
    even_if_running: bool = False  # its batch host is down, or it is evicted and has no launcher
    by_hand: bool = False
    ran: float = 0  # the seconds for which the attempt's last workers ran
    delay: float = 0  # the seconds for which the next attempt is to wait
    even_if_finished: bool = False  # new arguments or a rollback give it more to do


class ResumeMethod(Enum):
    """Says how an attempt gets its successor."""

    NONE_NEEDED = auto()
    IMPOSSIBLE = auto()
    CLEAR_DELAY = auto()  # it is requeued already, so only Slurm's wait is left to shorten
    RELEASE = auto()  # --requeue=expedite has requeued and held it
    REQUEUE = auto()
    RESUBMIT = auto()


_EVENT_KINDS = {
    ResumeMethod.RESUBMIT: Kind.RESUBMITTED,
    ResumeMethod.REQUEUE: Kind.REQUEUED,
    ResumeMethod.RELEASE: Kind.REQUEUED,
}


def choose_resume_method(
    attempt: Attempt,
    job: Job | None,
    history: History,
    has_submission: bool,
    even_if_running: bool = False,
    even_if_finished: bool = False,
) -> tuple[ResumeMethod, str]:
    """Return how to resume an attempt, with a message. `job` is None if Slurm has forgotten it."""
    name, result = f"job {attempt.job}", history.result(attempt)
    impossible, not_needed = ResumeMethod.IMPOSSIBLE, ResumeMethod.NONE_NEEDED
    if history.last(Kind.CANCELLED) or (job and job.state == "CANCELLED"):
        return impossible, f"the run of {name} was cancelled; submit it anew to go on"
    if successor := history.successors.get(attempt.job):
        return not_needed, f"{name} was resubmitted already, as job {successor}"
    if job and job.held_after_failure and job.requeued_from == attempt:
        return ResumeMethod.RELEASE, "requeued, and released from the hold of --requeue=expedite"
    if job and job.restarts > attempt.restarts:
        return ResumeMethod.CLEAR_DELAY, f"{name} is requeued already"
    if job is None and any(a.job == attempt.job and a > attempt for a in history.attempts):
        return not_needed, f"{name} was requeued already"
    even_if_running = even_if_running and job is not None and job.running
    is_cut_short = even_if_running or (job and job.ended_by_slurm)
    if result and result.kind is Kind.FINISHED and not (is_cut_short or even_if_finished):
        return not_needed, f"{name} has finished"
    if job and not job.batch:
        return impossible, f"{name} is interactive; start it again by hand"
    if job and job.heterogeneous:
        return impossible, f"{name} is heterogeneous; submit it again by hand"
    if job and job.state == "COMPLETING" and not job.ended_by_slurm:
        return not_needed, f"Slurm is ending {name}, perhaps by scancel, so it is left alone"
    is_exiting = even_if_running or (result and result.kind is Kind.INTERRUPTED)
    if job and not job.ended and not is_exiting:
        return not_needed, f"{name} is still {job.state.lower()}"
    # Such a job never ends by itself, and cancelling it would cancel the run.
    if has_submission and not even_if_running:
        return ResumeMethod.RESUBMIT, "resubmitted"
    if job is None:
        return impossible, f"Slurm has forgotten {name}; submit it again, with `resurge sbatch`"
    if not (job.requeueable or has_submission):
        return impossible, f"{name} may not be requeued; use --requeue or `resurge sbatch`"
    return ResumeMethod.REQUEUE, "requeued"


def resume(slurm: Slurm, record: RunRecord, request: ResumeRequest, *, wait: bool = True) -> str:
    """Give an attempt its one successor, and say what was done.

    Without `wait`, raise Busy if the claim is held, and leave a requeued job's wait as it is.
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
    requeued = method in (ResumeMethod.CLEAR_DELAY, ResumeMethod.REQUEUE)
    own = current_attempt()
    can_wait = wait and not (own and own.job == attempt.job)  # a job cannot wait for its own end
    if requeued and can_wait and (job := await_requeue(slurm, attempt, _REQUEUE_TIMEOUT_SECONDS)):
        shorten_requeue_wait(slurm, record, job, attempt, by_hand=request.by_hand)
    return message


def shorten_requeue_wait(
    slurm: Slurm, record: RunRecord, job: Job, after: Attempt, *, by_hand: bool = False
) -> None:
    """Replace Slurm's wait after a requeue with what is left of the retry policy's delay."""
    event = record.history().last(*RESUBMISSIONS, attempt=after)
    delay = Retry.of(event).delay if event and not by_hand else 0
    start_now(slurm, job, min(max(event.time + delay - time.time(), 0), delay) if event else 0)


def nodes_to_avoid(
    job: Job, suspect: str, nodes_in_service: int, lemons: Sequence[str] = ()
) -> str:
    """Return the host list for this job alone to exclude, as far as enough nodes are left."""
    hosts, excluded, required = set(job.hosts), expand(job.excluded), expand(job.required)
    # Under a --constraint, a node that it has held may be one that it cannot do without.
    avoidable = [name for name in lemons if not (job.constraint and name in hosts)]
    wanted = dict.fromkeys([suspect, *avoidable] if suspect in hosts else avoidable)
    added = [name for name in wanted if name not in excluded + required]
    room = max(nodes_in_service - len(excluded) - job.node_count, 0)
    # A new job does not inherit what was added to this one's exclusions.
    return format_host_list([*added[:room], *set(lemons).intersection(excluded)])


def resume_latest(slurm: Slurm, record: RunRecord, arguments: Sequence[str] | None = None) -> str:
    """Resume a run for `resurge resume`, whatever its result and its retry budget say.

    `arguments` replace those of its batch script, in every job that is submitted from now on.
    """
    history = record.history()
    if not history.attempts:
        raise CannotResume(f"the record in {record.directory} is empty; submit the job again")
    attempt = history.attempts[-1]
    if job := job_of_run(slurm, record, attempt.job):
        attempt = job.attempt
        between = (job.pending or job.state == "COMPLETING") and job.restarts > 0
        if between and not history.last(Kind.STARTED, attempt=attempt):
            attempt = Attempt(job.id, job.restarts - 1)
    result = history.result(attempt)
    cause = result.cause if result and result.cause else Cause.UNKNOWN
    request = ResumeRequest(attempt, cause, "`resurge resume` was called", by_hand=True)
    if arguments is None:
        last = history.last(Kind.RESTORED, Kind.FINISHED)
        is_rolled_back = bool(last and last.payload(CheckpointInfo).by_hand)
        return resume(slurm, record, request._replace(even_if_finished=is_rolled_back))
    request = request._replace(reason=f"{request.reason} with arguments", even_if_finished=True)
    return _resume_with_arguments(slurm, record, request, list(arguments))


def _resume_with_arguments(
    slurm: Slurm, record: RunRecord, request: ResumeRequest, arguments: list[str]
) -> str:
    """Store the arguments, resume, and say which job is the first to get them."""
    if not (old := Submission.load(record)):
        raise CannotResume(
            f"run {record.id} is an array's task or came from plain sbatch, so it can only be "
            f"requeued, with the arguments that it has; {_SUBMIT_ANEW}"
        )
    if not reads_arguments(old.script):
        raise CannotResume(
            f'the batch script of run {record.id}, as it was submitted, does not pass "$@" on, so '
            f'it would ignore the arguments; add "$@" to its training command, then {_SUBMIT_ANEW}'
        )
    with claim(record.after(request.attempt)):  # so that no sbatch is under way with the old ones
        older = {*record.history().jobs, *(job.id for job in slurm.jobs(owner=os.geteuid()))}
        msgspec.structs.replace(old, arguments=arguments).store(record)
    try:
        message = resume(slurm, record, request)
    except CannotResume:
        old.store(record)
        raise
    now, before = (one_line(shlex.join(words)) or "none" for words in (arguments, old.arguments))
    message += f"\nthe batch script's arguments are now: {now} (before: {before})"
    if (latest := record.history().jobs[-1]) not in older:
        return message
    return (
        f"{message}\njob {latest} keeps those that it was submitted with, until the run is "
        f"resubmitted; `scancel --signal=USR1 {latest}` makes it save and do that, once it trains"
    )


def on_interrupted(
    slurm: Slurm, record: RunRecord, attempt: Attempt, cause: Cause, alone: bool
) -> str:
    """Resubmit the calling job if it is `alone`, with no controller; else hold its dependants."""
    # A requeue sends TERM to all of the job's processes, also to the commands that we run next.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        if alone:
            return _resume_persistently(slurm, record, _own_request(slurm, record, attempt, cause))
        dependants.hold_dependants(slurm, record, attempt)
        return "the controller will resubmit this run"
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _resume_persistently(slurm: Slurm, record: RunRecord, request: ResumeRequest) -> str:
    """Call `resume` until slurmctld answers, since nobody else will try."""
    deadline = time.monotonic() + _PERSISTENCE_SECONDS
    while True:
        try:
            return resume(slurm, record, request)
        except Unreachable as error:
            if time.monotonic() > deadline:
                raise
            log.warning("not resubmitted yet, and trying again: %s", error)
            time.sleep(random.uniform(*_RETRY_SECONDS))


def _own_request(slurm: Slurm, record: RunRecord, attempt: Attempt, cause: Cause) -> ResumeRequest:
    """Return a request with the delay that the launcher chose, avoiding the node it suspects."""
    if not (result := record.history().result(attempt)):
        return ResumeRequest(attempt, cause)
    chosen, suspect, avoid = Retry.of(result), result.payload(ExitInfo).suspect or "", ""
    with suppress(SlurmError):
        if suspect and (job := slurm.job(attempt.job)):
            in_service = {n.name: n for n in slurm.visible_nodes().values() if not n.out_of_service}
            count = sum(job.partition in node.partitions for node in in_service.values())
            if suspect in in_service:
                avoid = nodes_to_avoid(slurm.with_placement(job), suspect, count)
    reason = f"it avoids {avoid}" if avoid else ""
    return ResumeRequest(attempt, cause, reason, avoid, ran=chosen.failure.ran, delay=chosen.delay)


def is_duplicate(record: RunRecord, job: Job) -> bool:
    """Return whether a job was submitted as a successor, but the record names another."""
    run, attempt = predecessor_of(job) or ("", Attempt(0))
    return run == record.id and record.successor_of(attempt) not in (None, job.id)


def _act(
    slurm: Slurm, record: RunRecord, request: ResumeRequest, claimed: Path
) -> tuple[ResumeMethod, str]:
    """Do the work of `resume`, while holding the claim."""
    attempt, history, submission = request.attempt, record.history(), Submission.load(record)
    job = job_of_run(slurm, record, attempt.job)
    method, message = choose_resume_method(
        attempt,
        job,
        history,
        submission is not None,
        request.even_if_running,
        request.even_if_finished,
    )
    refusal = None
    if method is ResumeMethod.RESUBMIT and job and job.requeueable and not job.ended:
        job, refusal = _forbid_requeue(slurm, job)
        method, message = choose_resume_method(attempt, job, history, has_submission=True)
    if method in (ResumeMethod.NONE_NEEDED, ResumeMethod.IMPOSSIBLE):
        return method, message
    if is_lost(claimed):  # we were paused, so what we have read is old
        raise Busy("another process has taken over its resubmission")

    successor, is_held = None, bool(job and job.held_by_resurge)
    if method is ResumeMethod.RESUBMIT and submission:
        if not refusal:
            successor, refusal = _try_successor(slurm, record, request, submission, claimed, job)
        # The record names one job even now, so that a paused caller's sbatch cannot run as well.
        successor = successor or record.name_successor(attempt, attempt.job)
        if successor == attempt.job:
            method, successor = ResumeMethod.REQUEUE, None
            message = f"requeued, since {refusal or 'Slurm refused a new job'}"
        else:
            message += f" as job {successor} with --dependency=afterany:{attempt.job}"
    if method is ResumeMethod.REQUEUE and job and not _requeue(slurm, job):
        message = f"job {job.handle} was ended meanwhile, so it is left alone"
        return ResumeMethod.NONE_NEEDED, message
    if method is ResumeMethod.CLEAR_DELAY and history.last(*RESUBMISSIONS, attempt=attempt):
        return method, message  # so that what its owner has changed since stays
    _prepare_start(slurm, record, request, successor, is_held)
    if method is ResumeMethod.RELEASE and job and not is_held:
        start_now(slurm, job, request.delay)
        slurm.release(job)

    kind = _EVENT_KINDS.get(method)
    # A job is EXPEDITING before Slurm holds it, and so may be recorded as Slurm's own requeue.
    kinds = (Kind.REQUEUED,) if method is ResumeMethod.RELEASE else RESUBMISSIONS
    if record.history().last(*kinds, attempt=attempt):  # by a process that has taken over
        return method, message
    message = (message if kind else "requeued by Slurm") + _outlook(history, request, is_held)
    failure = Failure(request.cause, request.ran)
    payloads = [
        Retry(failure, history.saved_step or 0, request.delay).payload,
        Resubmission(successor, by_hand=1 if request.by_hand and kind else None),
    ]
    record.append(kind or Kind.SLURM_REQUEUED, attempt, message, _cause(request, job), payloads)
    return method, message


def _try_successor(
    slurm: Slurm,
    record: RunRecord,
    request: ResumeRequest,
    submission: Submission,
    claimed: Path,
    job: Job | None,
) -> tuple[int | None, SlurmError | None]:
    """Return the successor's id, submitting it if need be, or Slurm's refusal if a requeue can do.

    An earlier caller may have died at any point.
    """
    attempt, delay = request.attempt, request.delay
    can_requeue = job is not None and (job.requeueable or job.running)
    chosen = record.successor_of(attempt)
    if chosen == attempt.job and not can_requeue:
        record.withdraw_successor(attempt)
    elif chosen:
        return chosen, None
    earlier = [] if is_first(claimed) else slurm.jobs(owner=os.geteuid())
    found = (j.id for j in earlier if predecessor_of(j) == (record.id, attempt) and not j.ended)
    try:
        candidate = min(found, default=0) or submission.submit_after(slurm, record, attempt, delay)
    except SlurmError as error:
        if isinstance(error, Unreachable) or not can_requeue:
            raise
        return None, error
    return record.name_successor(attempt, candidate), None


def _cause(request: ResumeRequest, job: Job | None) -> Cause:
    """Correct a signal to a preemption, which is free. A launcher in a container cannot tell."""
    is_preempted = request.cause is Cause.SIGNAL and job and job.preempted
    return Cause.PREEMPTED if is_preempted else request.cause


def _prepare_start(
    slurm: Slurm, record: RunRecord, request: ResumeRequest, successor: int | None, is_held: bool
) -> None:
    """Repoint dependants, set the delay and exclusions, and release the job. It is idempotent."""
    jobs = slurm.jobs(owner=os.geteuid())
    for duplicate in (job for job in jobs if is_duplicate(record, job) and not job.ended):
        slurm.cancel(duplicate)
    dependants.repoint_dependants(slurm, record, request.attempt, jobs, successor)
    job = next((job for job in jobs if job.id == (successor or request.attempt.job)), None)
    if job and successor:
        record.link(job)
    # A job that has requeued itself is COMPLETING until its own end.
    is_own = job and job.state == "COMPLETING" and job.restarts > request.attempt.restarts
    if job and is_own and request.delay:
        seconds = math.ceil(max(request.delay, _REQUEUE_WAIT_SECONDS))
        slurm.update_job(job, StartTime=f"now+{seconds}")
    # Its owner may not change a job that is EXPEDITING.
    if job and (job.pending or is_own) and job.state != "EXPEDITING":
        if request.avoid:
            with dependants.recording_refusals(record, request.attempt, job):
                _exclude(slurm, slurm.with_placement(job), request.avoid)
        if successor and not is_held and job.reason != "JobHeldAdmin":
            slurm.release(job)


def _exclude(slurm: Slurm, job: Job, avoid: str) -> None:
    """Add to a job's exclusions. Its --nodelist was unknown if Slurm had forgotten the old job."""
    if added := set(expand(avoid)).difference(expand(job.required)):
        slurm.update_job(job, ExcNodeList=format_host_list([*expand(job.excluded), *added]))


def _outlook(history: History, request: ResumeRequest, is_held: bool) -> str:
    """Return the end of the message: when and from where the next attempt will start."""
    text = f", after a wait of {format_duration(request.delay)}" if request.delay else ""
    if history.saved_step is not None:
        text += f", to go on from step {history.saved_step}"
    elif history.last(Kind.TRAINING):
        text += ", to START OVER FROM STEP 0, since no checkpoint was ever committed"
    else:
        text += ", with no checkpoint that Resurge knows of"
    if request.reason:
        text += f": {request.reason}"
    if is_held:
        text += "; it is held until `scontrol release`, since GPUs keep failing under it"
    return text


def _requeue(slurm: Slurm, job: Job) -> bool:
    """Requeue a job, and return False if it ended instead."""
    if not job.requeueable:  # `resurge sbatch` is its owner's consent
        slurm.update_job(job, Requeue="1")
    slurm.requeue(job)
    return not (fresh := slurm.job(job.id)) or fresh.restarts > job.restarts


def _forbid_requeue(slurm: Slurm, job: Job) -> tuple[Job | None, SlurmError | None]:
    """Keep Slurm from requeueing a job that is resubmitted. Return its state, and any refusal."""
    try:
        slurm.update_job(job, Requeue="0")
    except SlurmError as error:
        if not ((fresh := slurm.job(job.id)) and fresh.running):
            return fresh, None  # it has ended, which is as good
        if isinstance(error, Unreachable):
            raise
        return fresh, error
    fresh = slurm.job(job.id)
    if fresh and fresh.restarts > job.restarts:  # Slurm was quicker
        slurm.update_job(job, Requeue="1")
    return fresh, None
