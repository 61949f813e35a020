"""The new job that takes an attempt's place.

It is submitted held, and released only once the record names it, which the record does for one
job alone. So a second one, from an sbatch that landed late or a caller that was paused, never runs.
"""

import os
from collections.abc import Iterable

from ckpt.runs.record import RunRecord, predecessor_of
from requeue.resubmit.submission import Submission
from slurm_hooks.core.events import Attempt
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Job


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


def is_stray(record: RunRecord, job: Job) -> bool:
    run, attempt = predecessor_of(job) or ("", Attempt(0))
    return run == record.id and record.successor_of(attempt) not in (None, job.id)


def cancel_strays(slurm: Slurm, record: RunRecord, jobs: Iterable[Job]) -> None:
    for job in jobs:
        if not job.ended and is_stray(record, job):
            slurm.cancel(job)
