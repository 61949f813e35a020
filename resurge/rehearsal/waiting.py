"""Waiting for a condition, never for a number of seconds."""

import time
from collections.abc import Callable
from typing import TypeVar

from slurm_hooks.core.errors import ResurgeError

T = TypeVar("T")

_LONGEST_PAUSE = 0.4  # a look often runs one of Slurm's commands


def wait_until(look: Callable[[], T | None], what: str, timeout: float = 120) -> T:
    """Return the first true thing that `look` finds."""
    start = time.monotonic()
    while not (found := look()):
        if (waited := time.monotonic() - start) > timeout:
            raise ResurgeError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(min(0.05 + waited / 10, _LONGEST_PAUSE))
    return found
