"""How a job asks its node's agent for a check: a byte in a pipe, which says nothing else."""

import os
from contextlib import suppress

from slurm_hooks.core.config import NodeConfig

_NAME = "check-please"


def ask_for_check(node: NodeConfig) -> bool:
    """Return whether an agent is listening."""
    try:
        pipe = os.open(node.path(node.run_dir) / _NAME, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(OSError):  # a full pipe asks as well
        os.write(pipe, b"?")
    os.close(pipe)
    return True


class Requests:
    def __init__(self, node: NodeConfig) -> None:
        path = node.path(node.run_dir) / _NAME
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
