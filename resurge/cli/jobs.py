"""`resurge sbatch`, `resume` and `cancel`.

`resurge srun`.
"""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress

import click

from ckpt.runs.job_context import config_or_defaults
from ckpt.runs.record import RunRecord
from requeue import srun_wrapper
from requeue.controller.policy import opts_in
from requeue.resubmit import resume as resuming
from requeue.resubmit import sbatch as submitting
from requeue.resubmit.lookup import cancel_run, jobs_named, not_found, records_named
from requeue.resubmit.owner import run_as_owner
from resurge.cli.main import PASS_THROUGH, complete_files, config_option, json_option
from slurm_hooks.core.config import load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Job


@click.command(context_settings=PASS_THROUGH)
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
def srun(arguments: tuple[str, ...]) -> None:
    """Run a step in a container, and bring its job back.

    It belongs in a batch script, takes srun's arguments, and exits with srun's code.
    """
    sys.exit(srun_wrapper.srun(config_or_defaults(), arguments))


@click.command(context_settings=PASS_THROUGH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, shell_complete=complete_files)
def sbatch(arguments: tuple[str, ...]) -> None:
    """Submit a job that comes back after an interruption.

    It adds --signal=USR1@120 and --open-mode=append unless they are given. ARGUMENTS are
    sbatch's own, and it prints what sbatch prints.
    """
    sys.exit(submitting.sbatch(Slurm(load_config().slurm), arguments))


@click.command()
@click.argument("job")
@json_option
@config_option
def resume(job: str, as_json: bool) -> None:
    """Bring a run back by hand, unless it is back already.

    JOB is the id of the run, or of any of its jobs.
    """
    _act_on_runs("resume", job, as_json, resuming.resume_latest)


@click.command()
@click.argument("job")
@json_option
@config_option
def cancel(job: str, as_json: bool) -> None:
    """End a whole run, so that it never comes back.

    JOB is the id of the run, or of any of its jobs.
    """
    _act_on_runs("cancel", job, as_json, cancel_run, _cancel_unrecorded)


def _cancel_unrecorded(slurm: Slurm, job: Job) -> str:
    if opts_in(job, load_config().controller):  # only a record keeps it from coming back
        with suppress(OSError):
            return cancel_run(slurm, RunRecord.open(job), job.attempt)
    if job.ended:
        return f"job {job.handle} had ended"
    slurm.cancel(job)
    return f"cancelled job {job.handle}"


def _act_on_runs(
    command: str,
    name: str,
    as_json: bool,
    act: Callable[[Slurm, RunRecord], str],
    act_without_record: Callable[[Slurm, Job], str] | None = None,
) -> None:
    slurm = Slurm(load_config().slurm)
    jobs = jobs_named(slurm, name)
    if jobs and os.geteuid() == 0 != jobs[0].uid:
        exit_code, output = run_as_owner(slurm, jobs[0], ["resurge", command, name])
        done = [one_line(line) for line in output.decode(errors="replace").splitlines()]
        if exit_code:
            raise ResurgeError(" ".join(done).removeprefix("resurge: error: "))
    else:
        done = [act(slurm, record) for record in records_named(name, jobs)]
        for job in jobs:
            if act_without_record and job.uid == os.geteuid() and not RunRecord.of(job):
                done.append(act_without_record(slurm, job))
        if not done:
            raise not_found(name, jobs)
    click.echo(json.dumps({"actions": done}) if as_json else "\n".join(done))
