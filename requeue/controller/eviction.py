"""Gives a job that has no launcher its --signal and its lead time, before it is requeued.

No release of Slurm reports a job's --signal, so it is read from what sbatch was given. This runs
in the controller's child, as the job's owner.
"""

import re
import signal
import time
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from ckpt.ipc import SIGNAL_VARIABLE, parse_signal
from ckpt.runs.record import RunRecord
from requeue.controller.policy import eviction_in, requeue_time
from requeue.resubmit.dependants import hold_dependants
from requeue.resubmit.sbatch import directive, split_command_line
from requeue.resubmit.submission import Submission
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.payloads import RetryInfo
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job

_OPTION = re.compile(r"(?i)(?:([RB]*):)?\w+(?:@([0-9]{1,5}))?")
_DEFAULT_LEAD_SECONDS = 60  # Slurm's


class WarningSignal(NamedTuple):
    """Holds the parts of sbatch's --signal."""

    number: signal.Signals
    lead_seconds: int = _DEFAULT_LEAD_SECONDS
    is_for_batch_shell: bool = False  # and not for the steps


def parse_warning_signal(option: str) -> WarningSignal | None:
    """Parse a value such as "B:USR1@120". Return None unless a job could save on that signal."""
    if not ((match := _OPTION.fullmatch(option)) and (number := parse_signal(option))):
        return None
    lead = int(match[2] or _DEFAULT_LEAD_SECONDS)
    return WarningSignal(number, lead, "B" in (match[1] or "").upper())


def signal_option(submit_line: str, script: str) -> str:
    """Return the --signal of sbatch's command line, or else of the script's directives."""
    # The line has lost its quotes, so what follows --wrap may be part of the wrapped command.
    words = list(takewhile(lambda word: not word.startswith("--wrap"), submit_line.split()[1:]))
    return split_command_line(words).value("signal") or directive(script, "signal") or ""


def give_time_to_save(slurm: Slurm, record: RunRecord, job: Job, notice: Event) -> bool:
    """Send the job its signal unless it has had it, and return whether its time to save is over."""
    history, attempt = record.history(), job.attempt
    if due := requeue_time(history, attempt):
        return time.time() >= due
    if not ((fresh := slurm.job(job.id)) and fresh.running and fresh.attempt == attempt):
        return False  # its end gets a decision of its own
    warning = _find_warning_signal(slurm, record, job)
    # Before the signal, so that the exit that follows is never taken for a success or a bug.
    if not eviction_in(history, attempt):
        record.append(Kind.NOTED, attempt, notice.reason, notice.cause)
        hold_dependants(slurm, record, attempt)
    reason, lead = "it shows no --signal to save on, so it is requeued at once", 0
    if warning:
        number, lead, is_for_batch_shell = warning
        slurm.send_signal(job, number, *(["--batch"] if is_for_batch_shell else []))
        reason = f"sent it {number.name}; it is requeued when it exits, or after {lead} s"
    record.append(Kind.NOTED, attempt, reason, notice.cause, [RetryInfo(delay=lead)])
    return not lead


def _find_warning_signal(slurm: Slurm, record: RunRecord, job: Job) -> WarningSignal | None:
    if submission := Submission.load(record):
        added = split_command_line(submission.options).value("signal")
        return parse_warning_signal(added or submission.environment.get(SIGNAL_VARIABLE, ""))
    script, line = slurm.batch_script(job), ""
    with suppress(SlurmError):  # accounting may be down
        line = slurm.submit_line(job)
    return parse_warning_signal(signal_option(line, script))
