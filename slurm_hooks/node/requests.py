"""How a job asks its node's agent for a check: a byte in a pipe, which says nothing else."""

import os
from contextlib import suppress
from pathlib import Path

from slurm_hooks.core.config import NodeConfig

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
