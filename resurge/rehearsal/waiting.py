"""Waiting for a condition, never for a number of seconds."""

import time
from collections.abc import Callable
from typing import TypeVar

from slurm_hooks.core.errors import ResurgeError

T = TypeVar("T")


def wait_until(look: Callable[[], T | None], what: str, timeout: float = 120) -> T:
    """Return the first true thing that `look` finds."""
    deadline = time.monotonic() + timeout
    while not (found := look()):
        if time.monotonic() > deadline:
            raise ResurgeError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(0.1)
    return found
