"""Where this process stands in its srun task: whether signals reach it, and whether it is alone."""

import os
import re
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

# Slurm numbers the batch script, the external step and salloc's shell from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_SHELLS = ("bash", "csh", "dash", "ksh", "sh", "tcsh", "zsh")
_STEP_DAEMON = re.compile(r"slurmstepd: \[(\w+\.\d+)\]")
_STEP_CGROUP = re.compile(r"(?m)/(?:job_)?(\w+)/step_(\d+)(?:/user)?(?:/task_(\d+))?$")
_SEVERAL = "several"
_SETTLE_SECONDS, _WATCH_SECONDS, _POLL_SECONDS = 5, 600, 0.5


def is_in_step() -> bool:
    """Return whether Slurm's variables say that srun has started this process or an ancestor."""
    return 0 <= int(os.environ.get("SLURM_STEP_ID", -1)) < _FIRST_SPECIAL_STEP


def is_typed_in_shell() -> bool:
    """Return whether this is a command in the shell of `srun --pty`, which no other task runs.

    SLURM_PTY_PORT alone does not tell, since the jobs and steps started from there inherit it.
    """
    is_own_job = str(os.getpgrp()) != os.environ.get("SLURM_TASK_PID")  # by the shell's job control
    return "SLURM_PTY_PORT" in os.environ and is_own_job and _has_terminal()


def _has_terminal() -> bool:
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    return False


class Wrapper(NamedTuple):
    """A process between Slurm and this one."""

    name: str
    catches_signal: bool


def wrappers(number: signal.Signals) -> list[Wrapper]:
    """Return this process's ancestors from the task down, unless a PID namespace hides them."""
    if not is_in_step() or is_typed_in_shell():
        return []
    found = []
    with suppress(OSError, psutil.Error):
        for parent in psutil.Process().parents():
            status = Path(f"/proc/{parent.pid}/status").read_text(errors="replace")
            caught = int(status.partition("\nSigCgt:")[2].split()[0], 16)
            found.append(Wrapper(parent.name(), bool(caught >> (number - 1) & 1)))
            if str(parent.pid) == os.environ.get("SLURM_TASK_PID"):
                return found[::-1]
    return []


def lost_signal_warning(between: Sequence[Wrapper], number: signal.Signals) -> str | None:
    """Say why Slurm's warning signal will not lead to a save. Under cgroups only a task gets it."""
    for name, catches_signal in between:
        if not catches_signal:
            problem = f"{name} will die of it, and nothing will be saved"
        elif name in _SHELLS:  # which also catches every signal when it has a trap on EXIT
            problem = f"nothing will be saved unless {name} passes it on"
        else:
            continue
        is_torchrun = name in ("torchrun", "pt_elastic")
        remedy = "use `resurge run` in its place" if is_torchrun else "start this with `exec`"
        return (
            f"Slurm sends {number.name} before a preemption or the time limit, but this process "
            f"runs under {name}, so {problem}; {remedy}"
        )
    return None


class HiddenTask(NamedTuple):
    """An srun task whose variables were removed, as by `apptainer --cleanenv` or `env -i`."""

    step: str  # as in "7.0"
    name: str  # differs between the step's tasks


def find_hidden_task() -> HiddenTask | None:
    """Return the srun task that this process is in, if its environment does not show one."""
    if "SLURM_STEP_ID" in os.environ or _has_terminal():
        return None
    host, child = socket.gethostname(), os.getpid()
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if match := _STEP_DAEMON.match(" ".join(parent.cmdline())):
                return HiddenTask(match[1], f"{host} {child}")
            child = parent.pid
    with suppress(OSError):  # a PID namespace hides the ancestors
        matches = _STEP_CGROUP.findall(Path("/proc/self/cgroup").read_text(errors="replace"))
        for job, step, task in sorted(matches, key=lambda match: not match[2]):
            return HiddenTask(f"{job}.{step}", f"{host} {task}")
    return None


@contextmanager
def as_only_task(task: HiddenTask) -> Iterator[None]:
    """Refuse to train if the step has other tasks, each of which would train alone as well.

    Only Slurm's variables give their number. So each task writes its name to one file, and looks
    for another's. A thread goes on looking, since containers start at different times.
    """
    marker = Path(f".resurge-step-{task.step}").absolute()
    remedy = (
        "pass the SLURM_* variables on, as by leaving out Apptainer's --cleanenv, "
        "or give --standalone if each task is to train alone"
    )
    refusal = f"step {task.step} has several tasks, but Slurm's variables are missing; {remedy}"

    def has_company(seconds: float) -> bool:
        for _ in range(int(seconds / _POLL_SECONDS)):
            time.sleep(_POLL_SECONDS)
            if marker.read_text(errors="replace") not in (task.name, ""):
                marker.write_text(_SEVERAL)  # and it stays, for tasks that have yet to start
                return True
        return False

    def watch() -> None:
        with suppress(OSError):
            if has_company(_WATCH_SECONDS):
                log.error("error: %s", refusal)
                os._exit(1)  # the workers die with the launcher

    log.warning("Slurm's variables are missing, so this task cannot find any others; %s", remedy)
    try:
        if marker.exists() and marker.read_text(errors="replace") == _SEVERAL:
            raise ResurgeError(refusal)
        marker.write_text(task.name)
        if has_company(_SETTLE_SECONDS):
            raise ResurgeError(refusal)
    except OSError as error:
        raise ResurgeError(f"cannot tell whether this task is alone: {error}; {remedy}") from None
    threading.Thread(target=watch, name="resurge-step-watch", daemon=True).start()
    yield
    with suppress(OSError):
        if marker.read_text(errors="replace") == task.name:
            marker.unlink()
