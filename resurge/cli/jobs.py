"""Defines `resurge sbatch`, `srun`, `resume` and `cancel`."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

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


class _ResumeCommand(click.Command):
    """Takes arguments only after `JOB --`, so that a second job id is not mistaken for one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = list(args)
        rest = super().parse_args(ctx, args)
        given = ctx.params.get("arguments") or ()
        if words[-len(given) - 1 :][:1] != ["--"]:
            if given and not ctx.resilient_parsing:
                raise click.UsageError("name one JOB, and put -- before the new arguments", ctx)
            ctx.params["arguments"] = None
        return rest


@click.command(cls=_ResumeCommand)
@click.argument("job")
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENTS]", type=click.UNPROCESSED)
@json_option
@config_option
def resume(job: str, arguments: tuple[str, ...] | None, as_json: bool) -> None:
    """Resubmit a run by hand, unless it is queued or running.

    JOB is the id of the run, or of any of its jobs. ARGUMENTS replace all of the batch script's
    own, which it must pass on with "$@", in each job that is submitted from now on. With them, a
    finished run goes on too.
    """
    act = partial(resuming.resume_latest, arguments=arguments)
    tail = () if arguments is None else ("--", *arguments)
    _act_on_runs(["resume", job, *tail], as_json, act)


@click.command()
@click.argument("job")
@json_option
@config_option
def cancel(job: str, as_json: bool) -> None:
    """Cancel a whole run, so that it is never resubmitted.

    JOB is the id of the run, or of any of its jobs.
    """
    _act_on_runs(["cancel", job], as_json, cancel_run, _cancel_unrecorded)


def _cancel_unrecorded(slurm: Slurm, job: Job) -> str:
    if opts_in(job, load_config().controller):  # only a run record prevents resubmission
        with suppress(OSError):
            return cancel_run(slurm, RunRecord.open(job), job.attempt)
    if job.ended:
        return f"job {job.handle} had already ended"
    slurm.cancel(job)
    return f"cancelled job {job.handle}"


def _act_on_runs(
    command: list[str],  # with the id of a run or a job as its second word
    as_json: bool,
    act: Callable[[Slurm, RunRecord], str],
    act_without_record: Callable[[Slurm, Job], str] | None = None,
) -> None:
    """Apply `act` to each run that the id means. Root reruns the command as the run's owner."""
    slurm, name = Slurm(load_config().slurm), command[1]
    jobs = jobs_named(slurm, name)
    if jobs and os.geteuid() == 0 and jobs[0].uid != 0:
        exit_code, output = run_as_owner(slurm, jobs[0], ["resurge", *command])
        actions = [one_line(line) for line in output.decode(errors="replace").splitlines()]
        if exit_code:
            raise ResurgeError(" ".join(actions).removeprefix("resurge: error: "))
    else:
        actions = [line for r in records_named(name, jobs) for line in act(slurm, r).splitlines()]
        for job in jobs:
            if act_without_record and job.uid == os.geteuid() and not RunRecord.of(job):
                actions.append(act_without_record(slurm, job))
        if not actions:
            raise not_found(name, jobs)
    click.echo(json.dumps({"actions": actions}) if as_json else "\n".join(actions))
