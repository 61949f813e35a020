"""Sending a job that the prolog refuses to another node.

Left alone, Slurm holds such a job until someone releases it, and cancels one that was submitted
with --no-requeue.
"""

import os

from slurm_hooks.core.events import Attempt
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.hurry import await_requeue, start_now
from slurm_hooks.slurm.model import Job

# A slow epilog on any of the job's nodes delays the requeue.
_PATIENCE_SECONDS = 600


def requeue_rejected_job(slurm: Slurm, job: Job, node: str) -> None:
    """The job is pending again only after the prolog has exited, so a child does the rest."""
    lend_requeue = not job.requeueable and _script_has_not_started(slurm, job, node)
    if not job.batch or not (job.requeueable or lend_requeue):
        return
    if lend_requeue:
        slurm.update_job(job, Requeue="1")
    # Slurm would requeue it too, but late enough for the script to start on a healthy node first.
    slurm.requeue(job)
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        os.read(reader, 1)  # Slurm kills the prolog's process group, so let the child leave it
        return
    try:
        os.setsid()
        os.close(writer)
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null, stream)
        _restart(slurm, job.attempt, lend_requeue)
    except SlurmError as error:
        log.error("could not restart job %s, which the prolog refused: %s", job.handle, error)
    finally:
        os._exit(0)


def _script_has_not_started(slurm: Slurm, job: Job, node: str) -> bool:
    """If so, a requeue does not run it twice, which is what --no-requeue forbids."""
    return job.batch_host == node or "DeferBatch" in slurm.settings()["PrologFlags"]


def _restart(slurm: Slurm, refused: Attempt, lent_requeue: bool) -> None:
    job = await_requeue(slurm, refused, _PATIENCE_SECONDS)
    if not job:
        return
    if lent_requeue:
        slurm.update_job(job, Requeue="0")
    start_now(slurm, job)
