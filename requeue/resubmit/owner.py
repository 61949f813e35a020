"""Runs part of Resurge as a job's owner, so that root never opens a user's files."""

import os
import pwd
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.processes import memory_file
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Job

MAX_OUTPUT_BYTES = 8 << 20
_TIMEOUT_SECONDS = 600
_INHERITED = ("SLURM_CONF", "SLURM_CONF_SERVER")


def run_as_owner(
    slurm: Slurm, job: Job, module_and_arguments: Sequence[str], request: bytes = b""
) -> tuple[int, bytes]:
    """Run `python -m ...`, and return its exit code and output, which the owner could forge."""
    try:
        user = pwd.getpwuid(job.uid)
    except KeyError:
        raise ResurgeError(
            f"this host does not know uid {job.uid}, the owner of job {job.id}"
        ) from None
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    environment = slurm.environment(inherited) | {
        "PATH": f"{Path(slurm.command('squeue')).parent}:/usr/bin:/bin",
        "HOME": user.pw_dir,
        "USER": user.pw_name,
    }
    ids: dict[str, Any] = {}
    python = [sys.executable]
    if job.uid != os.geteuid():
        groups = os.getgrouplist(user.pw_name, user.pw_gid)
        gid = job.gid if job.gid in groups else user.pw_gid
        ids = {"user": job.uid, "group": gid, "extra_groups": groups}
        python.append("-I")  # without the packages in the owner's ~/.local
    with os.fdopen(memory_file("resurge-request"), "w+b") as stdin:  # a pipe could block us
        stdin.write(request)
        stdin.seek(0)
        try:
            child = subprocess.Popen(
                [*python, "-m", *module_and_arguments],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                cwd="/",
                umask=0o077,
                start_new_session=True,  # away from root's terminal
                **ids,
            )
        except OSError as error:
            raise ResurgeError(
                f"cannot run {sys.executable} as {user.pw_name}: {error.strerror}; "
                "install Resurge where every user can read it"
            ) from None
    with child:
        try:
            output = _read_until_exit(child)
        finally:  # the child is not reaped yet, so its pid still names its process group
            os.killpg(child.pid, signal.SIGKILL)
    return child.returncode, output


def _read_until_exit(child: "subprocess.Popen[bytes]") -> bytes:
    """Return a child's output, within the limits. Its descendants may hold the pipe for ever."""
    assert child.stdout
    output, deadline = bytearray(), time.monotonic() + _TIMEOUT_SECONDS
    pipe, poller = child.stdout.fileno(), select.poll()
    poller.register(pipe, select.POLLIN)
    while len(output) < MAX_OUTPUT_BYTES and time.monotonic() < deadline:
        has_exited = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if poller.poll(0 if has_exited else 100) and (chunk := os.read(pipe, 1 << 16)):
            output += chunk
        elif has_exited:
            break
        else:
            time.sleep(0.01)  # a closed pipe is always ready
    return bytes(output[:MAX_OUTPUT_BYTES])
