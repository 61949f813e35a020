"""Ending a whole run. `scancel` alone misses one that is between two jobs."""

import os

from ckpt.runs.record import RunRecord
from requeue.resubmit.lookup import belongs_to
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.slurm.client import Slurm


def cancel_run(slurm: Slurm, record: RunRecord, first: Attempt | None = None) -> str:
    history = record.history()
    latest = history.attempts[-1] if history.attempts else first or Attempt(0)
    verdict = history.verdict(latest)
    finished = verdict is not None and verdict.kind is Kind.FINISHED
    if not history.last(Kind.CANCELLED):  # even if finished: its script may have more to do
        record.append(Kind.CANCELLED, latest, "cancelled by `resurge cancel`", Cause.CANCELLED)
    said = f"run {record.id} had finished" if finished else f"cancelled run {record.id}"
    ended = cancel_jobs(slurm, record)
    return f"{said}; ended job {', '.join(ended)}" if ended else said


def cancel_jobs(slurm: Slurm, record: RunRecord) -> list[str]:
    jobs = slurm.jobs(owner=os.geteuid())
    live = [job for job in jobs if not job.ended and belongs_to(job, record)]
    for job in live:
        slurm.cancel(job)
    return [job.handle for job in live]
