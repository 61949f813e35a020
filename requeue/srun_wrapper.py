"""Implements `resurge srun`, which resubmits a job whose step cannot reach Slurm (a container)."""

import os
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec

from ckpt.launcher.preemption import is_near_time_limit
from ckpt.launcher.reporter import JobReporter, Resubmitter
from ckpt.runs.job_context import container_env
from ckpt.runs.job_key import KEY_VARIABLE, new_secret
from ckpt.runs.record import RESULTS, History
from requeue.controller.policy import ClusterSnapshot, JobAction, JobDecision, decide
from requeue.resubmit.dependants import ignore_exit_code
from requeue.resubmit.resume import on_interrupted
from slurm_hooks.core.config import Config, ControllerConfig, RetryConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED, Kind
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import ExitInfo, RetryInfo
from slurm_hooks.slurm.client import SlurmError
from slurm_hooks.slurm.model import Job, Node


def srun(config: Config, words: Sequence[str]) -> int:
    """Run srun, resubmit the job if its step was interrupted, and return the exit code."""
    reporter = JobReporter(config, Resubmitter(on_interrupted, ignore_exit_code))
    run, slurm = reporter.run, reporter.run.slurm
    if not run.job:
        raise ResurgeError("`resurge srun` belongs in a batch script; outside one, use srun")
    if refusal := reporter.refusal_reason():
        log.error("not starting: %s", refusal)
        return 1
    if not run.history().events:  # the launcher may never manage to record anything
        run.emit(Kind.SUBMITTED, "submitted with a step under `resurge srun`")
    variables = container_env(run.job, run.record) if run.record else {}
    variables[KEY_VARIABLE] = new_secret()  # containers may share no file to pass it in
    argv = [slurm.command("srun"), *words]
    code = _run_srun(argv, slurm.environment({**os.environ, **variables}))

    job, history = run.query_job(run.job.id) or run.job, run.history()
    if job.attempt != run.attempt:  # Slurm has requeued it
        return code
    last = history.last(Kind.STARTED, *RESULTS, attempt=run.attempt)
    if last and last.kind is Kind.FINISHED and last.payload(ExitInfo).upset_srun:
        code = 0  # srun reports an OOM kill or a lost task, which the run has survived
    nodes = {}
    if code:
        with suppress(SlurmError):
            nodes = slurm.nodes()
    action, cause, reason, _, ran, delay = judge_step(
        code, job, nodes.values(), history, config.controller, reporter.limits, time.time()
    )
    if action.resubmits:
        if not history.last(Kind.INTERRUPTED, attempt=job.attempt):
            run.emit(Kind.INTERRUPTED, reason, cause, [RetryInfo(ran=ran, delay=delay)])
        reporter.resubmit(cause)
    elif action is JobAction.STOP:
        log.warning("not resubmitted: %s", reason)
    return code


def judge_step(
    code: int,
    job: Job,
    nodes: Iterable[Node],
    history: History,
    config: ControllerConfig,
    limits: RetryConfig,
    now: float,
) -> JobDecision:
    """Return what the controller would decide if the job had ended with its step."""
    was_warned = code == EXIT_INTERRUPTED and is_near_time_limit(job, now)
    is_out_of_time = was_warned or job.reason == "TimeLimit"
    state = "COMPLETED" if code == 0 else "TIMEOUT" if is_out_of_time else "FAILED"
    ended = msgspec.structs.replace(
        job, state=state, exit_code=code, highest_step_exit_code=code, end_time=int(now)
    )
    item = ClusterSnapshot(nodes, config.late_fault_window).work_item(ended)
    return decide(item, history, config, limits, now)


def _run_srun(argv: list[str], environment: dict[str, str]) -> int:
    """Return srun's exit code as a shell would. TERM and Ctrl-C reach the step by themselves."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    step = subprocess.Popen(argv, env=environment, close_fds=False)
    signal.signal(signal.SIGUSR1, lambda number, _: step.send_signal(number))
    code = step.wait()
    return code if code >= 0 else 128 - code
