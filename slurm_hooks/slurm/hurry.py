"""Lifting the two minutes that Slurm makes a requeued job wait."""

import math
import time

from slurm_hooks.core.events import Attempt
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Job

# On 22.05 a job that restarts the instant it is pending can fail with "Job credential revoked".
SETTLE_SECONDS = 2
_POLL_SECONDS = 0.25
_LONGEST_REQUEUE_WAIT = 300


def await_requeue(slurm: Slurm, ended: Attempt, patience: float) -> Job | None:
    """Wait until the attempt after `ended` is pending and may be started. None if it is not.

    A start time that is set while the job is still COMPLETING is silently lost.
    """
    deadline = time.monotonic() + patience
    settled = False
    while (job := slurm.job(ended.job)) and job.restarts <= ended.restarts + 1 and not job.ended:
        requeued = job.restarts > ended.restarts
        if requeued and job.state == "PENDING":
            if settled:
                return job
            settled = True
            time.sleep(SETTLE_SECONDS)
        elif time.monotonic() > deadline or (requeued and job.state == "RUNNING"):
            break
        else:
            time.sleep(_POLL_SECONDS)
    return None


def start_now(slurm: Slurm, job: Job, delay: float = 0) -> None:
    """Or after `delay` seconds."""
    if job.start_time < time.time() + _LONGEST_REQUEUE_WAIT:  # a later one is someone's choice
        slurm.update_job(job, StartTime=f"now+{math.ceil(delay)}")
