"""Defines `resurge sbatch`, `srun`, `resume` and `cancel`."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress

import click

from ckpt.runs.job_context import config_or_defaults
from ckpt.runs.record import RunRecord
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
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, shell_complete=complete_files)
def sbatch(arguments: tuple[str, ...]) -> None:
    """Submit a job that is resubmitted after an interruption.

    ARGUMENTS are sbatch's own, and it prints what sbatch prints. It adds --signal=USR1@120 and
    --open-mode=append unless they are given.
    """
    sys.exit(submitting.sbatch(Slurm(load_config().slurm), arguments))


@click.command(context_settings=PASS_THROUGH)
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
def srun(arguments: tuple[str, ...]) -> None:
    """Run a step in a container, and resubmit it if interrupted.

    Use it in a batch script, in place of srun, when `resurge run` is in a container that cannot
    reach Slurm. It takes srun's arguments, and exits with srun's exit code.
    """
    from requeue import srun_wrapper  # which loads much of the launcher

    sys.exit(srun_wrapper.srun(config_or_defaults(), arguments))


@click.command()
@click.argument("job")
@json_option
@config_option
def resume(job: str, as_json: bool) -> None:
    """Resubmit a run by hand, unless it is queued or running.

    JOB is the id of the run, or of any of its jobs.
    """
    _act_on_runs("resume", job, as_json, resuming.resume_latest)


@click.command()
@click.argument("job")
@json_option
@config_option
def cancel(job: str, as_json: bool) -> None:
    """Cancel a whole run, so that it is never resubmitted.

    JOB is the id of the run, or of any of its jobs.
    """
    _act_on_runs("cancel", job, as_json, cancel_run, _cancel_unrecorded)


def _cancel_unrecorded(slurm: Slurm, job: Job) -> str:
    if opts_in(job, load_config().controller):  # only a run record prevents resubmission
        with suppress(OSError):
            return cancel_run(slurm, RunRecord.open(job), job.attempt)
    if job.ended:
        return f"job {job.handle} had already ended"
    slurm.cancel(job)
    return f"cancelled job {job.handle}"


def _act_on_runs(
    command: str,
    name: str,
    as_json: bool,
    act: Callable[[Slurm, RunRecord], str],
    act_without_record: Callable[[Slurm, Job], str] | None = None,
) -> None:
    """Apply `act` to each run that `name` means. Root reruns the command as the run's owner."""
    slurm = Slurm(load_config().slurm)
    jobs = jobs_named(slurm, name)
    if jobs and os.geteuid() == 0 and jobs[0].uid != 0:
        exit_code, output = run_as_owner(slurm, jobs[0], ["resurge", command, name])
        actions = [one_line(line) for line in output.decode(errors="replace").splitlines()]
        if exit_code:
            raise ResurgeError(" ".join(actions).removeprefix("resurge: error: "))
    else:
        actions = [act(slurm, record) for record in records_named(name, jobs)]
        for job in jobs:
            if act_without_record and job.uid == os.geteuid() and not RunRecord.of(job):
                actions.append(act_without_record(slurm, job))
        if not actions:
            raise not_found(name, jobs)
    click.echo(json.dumps({"actions": actions}) if as_json else "\n".join(actions))
