"""Where a run stands, as a fold over its events and Slurm's view of its latest job. Pure."""

import time
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from ckpt.runs.history import COMEBACKS, History
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, Event, Kind
from slurm_hooks.slurm.model import Job


class RunSummary(msgspec.Struct):
    run: str
    jobs: list[int]
    attempts: int
    state: str  # queued, running, interrupted, finished, failed, cancelled or ended
    step: int | None
    cause: Cause | None
    reason: str


def summarize(history: History, jobs: Mapping[int, Job]) -> RunSummary:
    """`history` has at least one event, and `jobs` holds those of the run that Slurm remembers."""
    latest = history.attempts[-1]
    job = jobs.get(latest.job)
    state, evidence = _state(history, max(latest, job.attempt) if job else latest, job)
    return RunSummary(
        run=next((event.run for event in history.events if event.run), ""),
        jobs=history.jobs,
        attempts=len(history.attempts),
        state=state,
        step=history.saved_step,
        cause=evidence.cause if isinstance(evidence, Event) else None,
        reason=evidence.reason if isinstance(evidence, Event) else evidence,
    )


def _state(history: History, attempt: Attempt, job: Job | None) -> tuple[str, Event | str]:
    verdict = history.verdict(attempt)
    is_scancelled = job is not None and job.state == "CANCELLED"
    has_finished = verdict is not None and verdict.kind is Kind.FINISHED and not is_scancelled
    if not has_finished and (cancelled := history.last(Kind.CANCELLED)):
        return "cancelled", cancelled
    if job and is_scancelled:
        return "cancelled", f"job {job.handle} was cancelled"
    if verdict and verdict.kind is not Kind.INTERRUPTED:
        return verdict.kind.value, verdict
    if stopped := history.last(Kind.STOPPED, attempt=attempt):
        return "failed", stopped
    if verdict:
        return "interrupted", verdict
    if job is None:
        return "ended", f"Slurm has forgotten job {attempt.job}, which left no verdict"
    if job.ended:
        return "ended", f"job {job.handle} is {job.state} with exit code {job.exit_code}"
    if job.state == "PENDING":
        comeback = history.last(*COMEBACKS)
        if comeback and comeback.figures.get("delay") and job.reason == "BeginTime":
            until = time.strftime("%H:%M:%S", time.localtime(job.start_time))
            why = history.last(Kind.INTERRUPTED) or comeback
            return "queued", replace(
                why, reason=f"job {job.handle} is waiting until {until}: {why.reason}"
            )
        return "queued", f"job {job.handle} is pending ({job.reason})"
    latest = history.last(Kind.STARTED, Kind.RESTARTED, Kind.WAITING, attempt=attempt)
    if latest and latest.kind is Kind.WAITING:
        return "running", replace(latest, reason=f"job {job.handle} is {latest.reason}")
    return "running", f"job {job.handle} runs on {job.nodes}"
