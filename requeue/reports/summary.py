"""Says where one run stands, from its events, its progress file and its latest job."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from ckpt.runs.progress import RunProgress
from ckpt.runs.record import NO_JOB, RESUBMISSIONS, RESULTS, History
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, Event, Kind
from slurm_hooks.core.payloads import (
    CheckpointInfo,
    JobInfo,
    Progress,
    RetryInfo,
    StepTime,
    to_attributes,
)
from slurm_hooks.slurm.model import Job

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
