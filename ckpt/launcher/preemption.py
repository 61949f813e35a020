"""The signals that the launcher has received. Imports no torch, so it can listen from the start.

What a signal meant, and how long a job has left. The signal itself says neither. Pure.
"""

import math
import signal
import time
from typing import Any

from ckpt.ipc import PREEMPTION_SIGNALS
from ckpt.launcher.attribution import STOP_SIGNALS, RunResult, signal_request
from ckpt.launcher.protocol import StopRequest
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt
from slurm_hooks.slurm.model import Job

_DEFAULT_SECONDS = 300
# The rest is for the launcher, to write out the last snapshot and give its verdict.
_WORKERS_SHARE = 0.8
# A warning signal this close to the time limit is taken for Slurm's --signal.
_NEAR_TIME_LIMIT_SECONDS = 15 * 60
_LEAST_WARNING_SECONDS = 120


def is_near_time_limit(job: Job, now: float) -> bool:
    return bool(job.running and job.end_time and job.end_time - now < _NEAR_TIME_LIMIT_SECONDS)


def explain_signal(asked: RunResult, attempt: Attempt, job: Job, now: float) -> RunResult:
    if job.preempted:
        cause, reason = Cause.PREEMPTED, "preempted"
    elif job.reason == "TimeLimit":
        cause, reason = Cause.TIME_LIMIT, "the time limit was reached"
    elif job.restarts > attempt.restarts:
        cause, reason = Cause.SIGNAL, "Slurm requeued the job"
    elif is_near_time_limit(job, now):
        cause, reason = Cause.TIME_LIMIT, f"{max(job.end_time - now, 0):.0f} s from the time limit"
    else:
        return asked
    return asked._replace(cause=cause, reason=f"{reason} ({asked.reason})")


def seconds_to_exit(job: Job | None, kill_wait: float, now: float, given: float | None) -> float:
    """From a signal at `now`. A preemption moves the job's end to the end of the grace time."""
    until_killed, is_announced = math.inf, False
    if job and not job.running:
        until_killed, is_announced = kill_wait, True
    elif job and job.end_time:
        until_killed = max(job.end_time - now, 0) + kill_wait
        is_announced = job.preempted or is_near_time_limit(job, now)
    if given is None:
        given = math.inf if is_announced else _DEFAULT_SECONDS
    return min(given, until_killed * _WORKERS_SHARE)


def time_to_save(job: Job | None, longest_step: float) -> float:
    """When to leave unasked, so as to be ahead of the time limit."""
    if not (job and job.end_time):
        return math.inf
    warning = _LEAST_WARNING_SECONDS + 2 * longest_step
    return job.end_time - min(warning, (job.end_time - job.start_time) / 4)


_received: list[tuple[int, float]] = []
original_handlers: dict[int, Any] = {}


def install_handlers() -> None:
    for number in (*PREEMPTION_SIGNALS, *STOP_SIGNALS):
        if (
            number in PREEMPTION_SIGNALS or signal.getsignal(number) != signal.SIG_IGN
        ):  # as by nohup
            original_handlers[number] = signal.signal(number, _on_signal)


def received_signal() -> StopRequest | None:
    """A signal that stops the run outranks any that only asks it to leave."""
    numbers = [number for number, _ in _received]
    numbers = [number for number in numbers if number in STOP_SIGNALS] or numbers
    return signal_request(numbers[-1]) if numbers else None


def seconds_since(wanted: int) -> float:
    """Since that signal last arrived, or 0 if it has not."""
    return min((time.monotonic() - at for number, at in _received if number == wanted), default=0)


def _on_signal(number: int, _frame: object) -> None:
    _received.append((number, time.monotonic()))
