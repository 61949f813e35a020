"""The two channels between a node and its jobs, both in node.run_dir.

An eviction is a file that asks a job to checkpoint and exit, and its launcher watches for it. A
signal would kill the jobs that do not expect one. A job can only request a check, by a byte in a
FIFO.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind, decode_event
from slurm_hooks.core.files import atomic_write

# On this signal a launcher requests a check, which is how Slurm can wake a node's agent. A process
# that does not expect it ignores it.
CHECK_SIGNAL = signal.SIGURG
_CHECK, _CHECK_WITHOUT_SLURM = b"?", b"."


def post_eviction(node: NodeConfig, attempt: Attempt, cause: Cause, reason: str) -> None:
    """Ask a job to checkpoint and exit."""
    name = node.slurm_name
    event = Event(attempt=attempt, node=name, kind=Kind.DRAINED, cause=cause, reason=reason)
    atomic_write(_eviction_path(node, attempt), msgspec.json.encode(event))


def read_eviction(node: NodeConfig, attempt: Attempt) -> Event | None:
    """Return the eviction of this attempt, or None if there is none."""
    try:
        return decode_event(_eviction_path(node, attempt).read_bytes())
    except (OSError, ValueError, ResurgeError):
        return None


def withdraw_evictions(node: NodeConfig) -> None:
    """Remove the evictions of all jobs."""
    for path in node.path(node.run_dir).glob("leave-*"):
        path.unlink(missing_ok=True)


def request_check(node: NodeConfig, *, may_ask_slurm: bool = True) -> bool:
    """Request an early check, and return whether an agent is listening.

    With `may_ask_slurm`, the agent also looks for a change to its node in Slurm.
    """
    return _send(node, _CHECK if may_ask_slurm else _CHECK_WITHOUT_SLURM)


def is_agent_listening(node: NodeConfig) -> bool:
    """Return whether an agent has the FIFO open."""
    return _send(node, b"")


def fifo_path(node: NodeConfig) -> Path:
    """Return the path of the FIFO."""
    return node.path(node.run_dir) / "check-please"


class CheckRequest(NamedTuple):
    """The requests for a check that have gathered in the FIFO."""

    may_ask_slurm: bool


class CheckTrigger:
    """The agent's end of the FIFO, to which every user may write. node.run_dir must exist."""

    def __init__(self, node: NodeConfig) -> None:
        path = fifo_path(node)
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        path.chmod(0o622)
        self._fifo = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def take(self) -> CheckRequest | None:
        """Return what has been requested since the last call, if anything."""
        try:
            return CheckRequest(bool(os.read(self._fifo, 1 << 20).strip(_CHECK_WITHOUT_SLURM)))
        except BlockingIOError:
            return None


def _eviction_path(node: NodeConfig, attempt: Attempt) -> Path:
    return node.path(node.run_dir) / f"leave-{attempt}"


def _send(node: NodeConfig, request: bytes) -> bool:
    try:
        fifo = os.open(fifo_path(node), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(OSError):  # a full FIFO is a request too
        os.write(fifo, request)
    os.close(fifo)
    return True
