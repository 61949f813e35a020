"""Whether a job that has ended should come back. Pure."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ckpt.runs.budget import budget_objection
from ckpt.runs.history import History
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED, Kind
from slurm_hooks.slurm.model import Job, Node

_CERTAIN_CAUSES = (Cause.GPU_FAULT, Cause.PREEMPTED, Cause.TIME_LIMIT, Cause.CANCELLED)


class Action(Enum):
    NOTHING = auto()
    RESUME = auto()
    STOP = auto()


class Decision(NamedTuple):
    action: Action
    cause: Cause
    reason: str


def decide(job: Job, history: History, drained: Sequence[Node]) -> Decision:
    """`job` has ended or waits after a requeue; `drained` are its nodes that Resurge drained."""
    attempt = job.waiting_after or job.attempt
    decided = history.last(Kind.STOPPED, Kind.RESUBMITTED, attempt=attempt)
    if decided or history.last(Kind.CANCELLED):
        return Decision(Action.NOTHING, Cause.UNKNOWN, "it is decided already")
    if job.state == "CANCELLED":
        return Decision(Action.STOP, Cause.CANCELLED, f"job {job.handle} was cancelled")

    verdict = history.verdict(attempt)
    if job.waiting_after:
        if verdict and verdict.cause:
            return Decision(Action.RESUME, verdict.cause, verdict.reason)
        return Decision(Action.RESUME, Cause.UNKNOWN, "")
    if verdict and verdict.kind is Kind.FINISHED:
        if not job.cut_short:
            return Decision(Action.NOTHING, Cause.UNKNOWN, "it has finished")
        verdict = None  # the batch script had more to do

    # Batch scripts and srun garble exit codes, so the launcher's word outranks them.
    if verdict:
        retry = verdict.kind is Kind.INTERRUPTED
        cause, reason = verdict.cause or Cause.UNKNOWN, verdict.reason
    elif job.state == "COMPLETED" and not _hides_an_interruption(job, history):
        return Decision(Action.NOTHING, Cause.UNKNOWN, "it has completed")
    else:
        cause, reason = _judge_by_slurm(job)
        retry = cause.worth_retrying
    # A failing GPU can look like any error, and only the node knows better.
    if drained and cause not in _CERTAIN_CAUSES:
        retry, cause = True, drained[0].case.cause
        reason = f"{drained[0].name} was drained: {drained[0].fault}"

    if retry and (objection := budget_objection(history, cause)):
        retry, reason = False, f"{objection}: {reason}"
    return Decision(Action.RESUME if retry else Action.STOP, cause, reason)


def _hides_an_interruption(job: Job, history: History) -> bool:
    """A trailing `echo` makes any job COMPLETED."""
    launcher_died = history.last(Kind.STARTED, attempt=job.attempt) is not None
    return launcher_died or _step_exit_code(job) == EXIT_INTERRUPTED


def _step_exit_code(job: Job) -> int:
    """Slurm carries the steps' highest code across a requeue, so only a first attempt's counts."""
    return 0 if job.restarts else job.highest_step_exit_code


def _judge_by_slurm(job: Job) -> tuple[Cause, str]:
    if job.preempted:
        return Cause.PREEMPTED, "it was preempted"
    if job.state == "TIMEOUT":
        return Cause.TIME_LIMIT, "it reached its time limit"
    if job.state in ("NODE_FAIL", "BOOT_FAIL"):
        return Cause.NODE_FAILURE, "one of its nodes failed"
    if job.state == "OUT_OF_MEMORY":
        return Cause.HOST_OOM, "it ran out of memory"
    code = job.exit_code or _step_exit_code(job)
    if EXIT_INTERRUPTED in (job.exit_code, _step_exit_code(job)):
        return Cause.UNKNOWN, f"it exited with {EXIT_INTERRUPTED}"
    if 128 < code <= 128 + 64:
        return Cause.SIGNAL, f"it was killed by signal {code - 128}"
    if job.state == "COMPLETED":
        return Cause.UNKNOWN, "its launcher died without a verdict"
    return Cause.USER_ERROR, f"it ended as {job.state} with exit code {code}"
