"""Spreading reads, writes and checksums over a few threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 4


def in_threads(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Like `map`. An executor would refuse to finish a save once the script has ended."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def drain() -> None:
        while not errors:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                errors.append(error)

    helpers = [threading.Thread(target=drain) for _ in range(min(THREADS, len(waiting)) - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[index] for index in sorted(results)]
