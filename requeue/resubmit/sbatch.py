"""`resurge sbatch`: sbatch itself, and a record from which the job can be submitted again."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckpt.runs.record import RunRecord
from ckpt.training.leaving import SIGNAL_VARIABLE, parse_signal
from requeue.resubmit.arguments import CommandLine, directive, split_command_line
from requeue.resubmit.submission import Submission, capture_submission, without_job_variables
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.parsing import submitted_id

_DEFAULTS = {"signal": "USR1@120", "open-mode": "append"}
_FIRST_TIME_ONLY = ("hold", "parsable", "quiet", "wait", "wrap")
_MAX_SCRIPT_BYTES = 512 << 20  # the most that Slurm can be set to accept


def sbatch(slurm: Slurm, words: Sequence[str]) -> int:
    """Print what sbatch prints, and return its exit code."""
    line = split_command_line(words)
    if any(line.value(name) is not None for name in ("help", "usage", "version")):
        return subprocess.call([slurm.command("sbatch"), *words], env=slurm.environment(os.environ))
    name, script = _read_script(line)
    environment = slurm.environment(without_job_variables(os.environ))
    given = {
        option: line.value(option)
        or environment.get(f"SBATCH_{option.upper().replace('-', '_')}")
        or directive(script, option)
        for option in _DEFAULTS
    }
    added = [f"--{option}={value}" for option, value in _DEFAULTS.items() if given[option] is None]
    environment.pop(SIGNAL_VARIABLE, None)  # of a job that this one is submitted from
    if given["signal"]:
        environment[SIGNAL_VARIABLE] = given["signal"]
        if not parse_signal(given["signal"]):
            log.warning("the job cannot save on --signal=%s; use USR1", one_line(given["signal"]))
    options = added + line.without(*_FIRST_TIME_ONLY)
    submission = capture_submission(options, name, script, line.arguments, environment)

    # --quiet would hide the job's id from us too.
    argv = [slurm.command("sbatch"), *added, *line.without("quiet")]
    argv += [line.script, *line.arguments] if line.script else []
    with subprocess.Popen(
        argv, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError), process.stdin:
            if line.script is None and line.value("wrap") is None:
                process.stdin.write(os.fsencode(script))
        for printed in map(os.fsdecode, process.stdout):  # as it comes, for --wait's sake
            if job_id := submitted_id(printed):
                _record(slurm, job_id, submission)
            if line.value("quiet") is None:
                print(printed, end="", flush=True)
    return process.returncode


def _read_script(line: CommandLine) -> tuple[str, str]:
    """The name that Slurm gives its job by default, and its text."""
    if (command := line.value("wrap")) is not None:
        return "wrap", f"#!/bin/sh\n{command}\n"
    if line.script is None:
        if sys.stdin.isatty():
            raise ResurgeError("name a batch script: resurge sbatch [OPTIONS] SCRIPT [ARGUMENTS]")
        return "sbatch", os.fsdecode(sys.stdin.buffer.read(_MAX_SCRIPT_BYTES))
    path = Path(line.script)
    if not path.exists():
        path = Path(shutil.which(line.script, os.R_OK) or path)
    try:
        if path.stat().st_size > _MAX_SCRIPT_BYTES or path.is_fifo():
            raise ResurgeError(f"{path} must be a file of at most 512 MiB; or send it to stdin")
        return path.name, os.fsdecode(path.read_bytes())
    except OSError as error:
        raise ResurgeError(
            f"cannot read the batch script {line.script!r}: {error.strerror}; check the path"
        ) from None


def _record(slurm: Slurm, job_id: int, submission: Submission) -> None:
    try:
        job = slurm.job(job_id)
        if job is None:
            raise ResurgeError("this cluster does not know it")
        if job.in_array:  # each task is a run of its own, and is requeued
            return
        record = RunRecord.open(job)
        submission.store(record)
        record.append(Kind.SUBMITTED, job.attempt, f"submitted {submission.script_name}")
    except (ResurgeError, OSError) as error:
        log.warning(
            "job %s is submitted but not recorded, so it can only be requeued: %s", job_id, error
        )
