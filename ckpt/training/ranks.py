"""The job's ranks, or the one process of a script without torch.distributed."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from slurm_hooks.core.errors import ResurgeError

T = TypeVar("T")


class Ranks:
    """Every method is collective: all ranks call it, in the same order."""

    def __init__(self) -> None:
        self.distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if self.distributed else 0
        self.size = dist.get_world_size() if self.distributed else 1

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and share the results. If any rank fails, all raise."""
        if not self.distributed:
            return [work()]
        if not dist.is_initialized():
            raise ResurgeError("close the Checkpointer before calling destroy_process_group()")
        result: T | Exception
        try:
            result = work()
        except Exception as error:
            result = error
        results: list[Any] = [None] * self.size
        dist.all_gather_object(results, result)
        for outcome in (result, *results):  # our own error first: it has the traceback
            if isinstance(outcome, Exception):
                raise outcome
        return results

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and share its result or its failure."""
        return self.each(lambda: [work()] if self.rank == 0 else [])[0][0]

    def new_store(self) -> dist.Store:
        """A corner of the process group's store that nothing else uses."""
        if not self.distributed:
            return dist.HashStore()
        # torchrun keeps one store across restarts, so a counter would meet stale keys.
        prefix = self.first(lambda: f"resurge/{os.urandom(8).hex()}")
        assert dist.group.WORLD is not None
        # A connection of our own, since the script may block the shared one, as in new_group().
        store: Any = dist.group.WORLD.get_group_store()
        return dist.PrefixStore(prefix, store.clone())
