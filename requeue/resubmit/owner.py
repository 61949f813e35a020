"""Runs part of Resurge as a job's owner, so that root never opens a user's files."""

import os
import pwd
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Job

MAX_OUTPUT_BYTES = 8 << 20
_TIMEOUT_SECONDS = 600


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
    inherited = {name: os.environ[name] for name in ("SLURM_CONF",) if name in os.environ}
    environment = slurm.environment(inherited) | {
        "PATH": f"{Path(slurm.command('squeue')).parent}:/usr/bin:/bin",
        "HOME": user.pw_dir,
        "USER": user.pw_name,
    }
    ids: dict[str, Any] = {}
    if job.uid != os.geteuid():
        groups = os.getgrouplist(user.pw_name, job.gid)
        ids = {"user": job.uid, "group": job.gid, "extra_groups": groups}
    try:
        child = subprocess.Popen(
            [sys.executable, "-m", *module_and_arguments],
            stdin=subprocess.PIPE,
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
    watchdog = threading.Timer(_TIMEOUT_SECONDS, child.kill)
    watchdog.daemon = True
    watchdog.start()
    with child:
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(request)
        output = child.stdout.read(MAX_OUTPUT_BYTES)
    watchdog.cancel()
    return child.returncode, output
