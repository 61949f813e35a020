"""Implements `resurge sbatch`, which calls sbatch and records all that a resubmission needs."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckpt.ipc import SIGNAL_VARIABLE, parse_signal
from ckpt.runs.job_key import KEY_VARIABLE, new_secret
from ckpt.runs.output import remember_job_output
from ckpt.runs.record import RunRecord
from requeue.resubmit.submission import Submission, capture_submission, without_job_variables
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.parsing import submitted_cluster, submitted_id

_DEFAULTS = {"signal": "USR1@120", "open-mode": "append"}
_FIRST_TIME_ONLY = ("hold", "parsable", "quiet", "wait", "wrap")
_MAX_SCRIPT_BYTES = 512 << 20  # the most that Slurm can be set to accept
# The options that never take the next word as their value. All others do.
_LONG_FLAGS = (
    *("consolidate-segments", "contiguous", "exclusive", "get-user-env", "help", "hold"),
    *("ignore-pbs", "nice", "no-kill", "no-requeue", "oom-kill-step", "overcommit"),
    *("oversubscribe", "parsable", "propagate", "quiet", "reboot", "requeue", "spread-job"),
    *("spread-segments", "stepmgr", "test-only", "usage", "use-min-nodes", "verbose"),
    *("version", "wait"),
)
_SHORT_FLAGS = {
    "h": "help",
    "H": "hold",
    "O": "overcommit",
    "Q": "quiet",
    "s": "oversubscribe",
    "v": "verbose",
    "V": "version",
    "W": "wait",
}


class CommandLine(NamedTuple):
    """Holds sbatch's command line, split into options, the script and the script's arguments."""

    options: list[str]  # one word each, such as "--time=5" or "-N2"
    script: str | None
    arguments: list[str]

    def value(self, name: str) -> str | None:
        """Return the value of the last `--name`: empty for a flag, None if it was not given."""
        given = (option.partition("=") for option in reversed(self.options))
        return next((value for key, _, value in given if key == f"--{name}"), None)

    def without(self, *names: str) -> list[str]:
        """Return the options other than the named long ones."""
        return [option for option in self.options if option.partition("=")[0][2:] not in names]


def split_command_line(words: Sequence[str]) -> CommandLine:
    """Split the arguments as sbatch would."""
    options: list[str] = []
    rest = list(words)
    while rest and re.match(r"-.|:$", rest[0]):
        word = rest.pop(0)
        if word == "--":
            break
        if word == ":":  # between the parts of a heterogeneous job
            options.append(word)
        else:
            options += [_long_option(word, rest)] if word[1] == "-" else _short_options(word, rest)
    return CommandLine(options, rest[0] if rest else None, rest[1:])


def directive(script: str, name: str) -> str | None:
    """Return the last #SBATCH value of `--name`. sbatch reads them up to the first command."""
    value = None
    for line in script.splitlines():
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if match := re.match(rf"#SBATCH[^#]*\s--{name}\b[=\s]*(\S*)", line):
            value = match[1].strip("\"'")
    return value


def _long_option(word: str, rest: list[str]) -> str:
    name = word[2:]
    if "=" in name or name in _LONG_FLAGS or not rest:
        return word
    # A flag that is abbreviated, or a plugin's, shows by what follows it.
    if rest[0].startswith("--") or (name not in ("job-name", "wrap") and _is_script(rest[0])):
        return word
    return f"{word}={rest.pop(0)}"


def _short_options(word: str, rest: list[str]) -> Iterator[str]:
    for index, letter in enumerate(word[1:], 2):
        if letter not in _SHORT_FLAGS:
            attached = word[index:] or letter == "k" or not rest
            yield f"-{letter}{word[index:] if attached else rest.pop(0)}"
            return
        yield f"--{_SHORT_FLAGS[letter]}"


def _is_script(word: str) -> bool:
    try:
        if not Path(word).is_file():  # opening a FIFO would block
            return False
        with Path(word).open("rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False


def sbatch(slurm: Slurm, words: Sequence[str]) -> int:
    """Submit and record a job. Print what sbatch prints, and return its exit code."""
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
    environment[KEY_VARIABLE] = new_secret()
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
                _record(slurm, job_id, submitted_cluster(printed), submission)
            if line.value("quiet") is None:
                print(printed, end="", flush=True)
    return process.returncode


def _read_script(line: CommandLine) -> tuple[str, str]:
    """Return the job's default name, and the text of its script."""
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


def _record(slurm: Slurm, job_id: int, cluster: str | None, submission: Submission) -> None:
    try:
        if cluster:
            if cluster != slurm.settings()["ClusterName"]:  # where that id is another job's
                raise ResurgeError(f"it went to cluster {cluster}; submit it there instead")
            submission.options.append(f"--clusters={cluster}")  # so that its successors stay here
        job = slurm.job(job_id)
        if job is None or job.uid != os.geteuid():
            raise ResurgeError("this cluster does not know it")
        if job.in_array:  # each task is a run of its own, and is requeued
            return
        record = RunRecord.open(job)
        submission.store(record)
        record.append(Kind.SUBMITTED, job.attempt, f"submitted {submission.script_name}")
        with suppress(ResurgeError, OSError):  # the launcher tries again
            remember_job_output(record, slurm, job)
    except (ResurgeError, OSError) as error:
        log.warning(
            "job %s is submitted but not recorded, so it can only be requeued: %s", job_id, error
        )
