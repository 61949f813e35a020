"""Running other people's programs from within a probe: a site's scripts, and vendors' tools."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Action, Finding, Verdict, verdict_of
from slurm_hooks.core.processes import memory_file

_USUAL_FOLDERS = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MAX_OUTPUT = 4 << 20
_NAGIOS = {0: Action.IGNORE, 1: Action.WARN, 2: Action.DRAIN}


class ProgramResult(NamedTuple):
    exit_code: int
    output: str


def is_installed(command: str) -> bool:
    return shutil.which(shlex.split(command)[0], path=_USUAL_FOLDERS) is not None


def run_program(command: str, node: str) -> ProgramResult:
    """With the same environment under a hook, which has none, as under the agent."""
    kept = {name: os.environ[name] for name in ("SLURM_CONF",) if name in os.environ}
    # A file, since a child that it leaves behind would keep a pipe open.
    with os.fdopen(memory_file("output"), "rb") as output:
        try:
            exit_code = subprocess.call(
                shlex.split(command),
                env=kept | {"PATH": _USUAL_FOLDERS, "SLURMD_NODENAME": node},
                stdout=output,
                stderr=output,
                cwd="/",
                close_fds=False,  # it holds the probe's lock for as long as it is stuck
            )
        except OSError as error:
            return ProgramResult(127, f"cannot run {shlex.split(command)[0]}: {error.strerror}")
        return ProgramResult(
            exit_code, os.pread(output.fileno(), _MAX_OUTPUT, 0).decode(errors="replace")
        )


def script_name(command: str) -> str:
    program, *arguments = shlex.split(command)
    return shlex.join([Path(program).name, *arguments])


def judge_script(command: str, outcome: ProgramResult) -> Finding:
    """By Nagios's convention: a line of text, and figures after a bar."""
    said = outcome.output.strip().partition("\n")[0].partition("|")[0]
    action = _NAGIOS.get(outcome.exit_code)
    return Finding(
        verdict_of(action) if action else Verdict.COULD_NOT_CHECK,
        "script",
        script_name(command),
        one_line(said)[:200] or f"exit code {outcome.exit_code}",
        action=action or Action.WARN,
        cause=Cause.NODE_FAILURE,
    )
