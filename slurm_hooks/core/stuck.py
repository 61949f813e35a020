"""Touching a folder that may be on a mount that hangs."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_SECONDS = 3
_threads: list[threading.Thread] = []


def with_io_timeout(work: Callable[[], T]) -> T | None:
    """None if it fails with an OSError, takes too long, or an earlier call has yet to return."""
    results: list[T] = []

    def run() -> None:
        with suppress(OSError):
            results.append(work())

    if not any(thread.is_alive() for thread in _threads):
        _threads[:] = [threading.Thread(target=run, daemon=True)]
        _threads[0].start()
        _threads[0].join(_SECONDS)
    return next(iter(results), None)
