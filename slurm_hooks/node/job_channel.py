"""How a job asks its node's agent for a check: a byte in a pipe, which says nothing else.

How a node asks a job to save and leave: a file that the job's launcher watches for.

A signal would kill the jobs that do not expect one. Nothing flows back from the job.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from slurm_hooks.core.config import NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind, decode_event
from slurm_hooks.core.files import atomic_write
from slurm_hooks.core.findings import Finding


def post_eviction(node: NodeConfig, attempt: Attempt, fault: Finding) -> None:
    notice = Event(
        attempt=attempt,
        node=node.slurm_name,
        kind=Kind.DRAINED,
        cause=fault.cause,
        reason=f"{node.slurm_name} was drained: {fault.reason}",
    )
    atomic_write(_path(node, attempt), msgspec.json.encode(notice))


def read_eviction(node: NodeConfig, attempt: Attempt) -> Event | None:
    try:
        return decode_event(_path(node, attempt).read_bytes())
    except (OSError, ValueError, ResurgeError):
        return None


def withdraw_evictions(node: NodeConfig) -> None:
    for path in node.path(node.run_dir).glob("leave-*"):
        path.unlink(missing_ok=True)


def _path(node: NodeConfig, attempt: Attempt) -> Path:
    return node.path(node.run_dir) / f"leave-{attempt}"


_NAME = "check-please"


def ask_for_check(node: NodeConfig) -> bool:
    """Return whether an agent is listening."""
    return _send(node, b"?")


def agent_listens(node: NodeConfig) -> bool:
    return _send(node, b"")


def pipe_path(node: NodeConfig) -> Path:
    return node.path(node.run_dir) / _NAME


def _send(node: NodeConfig, request: bytes) -> bool:
    try:
        pipe = os.open(pipe_path(node), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(OSError):  # a full pipe asks as well
        os.write(pipe, request)
    os.close(pipe)
    return True


class CheckTrigger:
    def __init__(self, node: NodeConfig) -> None:
        path = pipe_path(node)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        path.chmod(0o622)
        self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def take(self) -> bool:
        """Whether any has come since the last call."""
        try:
            return bool(os.read(self._pipe, 1 << 20))
        except BlockingIOError:
            return False
