"""How long this rank has waited for the others. The rest of its time is its own work.

On a GPU the waits are timed by events on its stream, which are read once they have passed.
"""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from ckpt.training.torch_internals import current_backward_pass, queue_callback
from ckpt.training.updates import first_and_last_trained

_NO_PASS = -1


class CommWaitTimer:
    """Entered for each wait. Only the outermost counts."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._depth = 0
        self._began: Any = None
        self._on_gpu: deque[tuple[Any, Any]] = deque()
        self._watched_pass = _NO_PASS
        self._gpu: torch.device | None = (
            None  # until the modules are known, the host's clock counts
        )

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._began = _mark(self._gpu)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        marks = self._began, _mark(self._gpu)
        if all(isinstance(mark, float) for mark in marks):
            self._seconds += marks[1] - marks[0]
        elif not any(isinstance(mark, float) for mark in marks):
            self._on_gpu.append(marks)

    def total(self) -> float:
        while self._on_gpu and self._on_gpu[0][1].query():
            began, ended = self._on_gpu.popleft()
            if began.device == ended.device:
                self._seconds += began.elapsed_time(ended) / 1000
        return self._seconds

    def watch_backward(self, modules: Iterable[torch.nn.Module]) -> list[RemovableHandle]:
        """DDP waits for its sums in a callback at the end of the pass. Ours go around it."""
        hook = torch.compiler.disable(self._on_gradient)
        ends = [p for module in modules for p in first_and_last_trained(module.parameters())]
        # Only offloaded weights leave the choice to the current device.
        self._gpu = next((p.device for p in ends if p.is_cuda), torch.device("cuda"))
        return [parameter.register_post_accumulate_grad_hook(hook) for parameter in ends]

    def _on_gradient(self, _parameter: torch.Tensor) -> None:
        def before_the_others() -> None:
            self.__enter__()
            queue_callback(self.__exit__)

        # In a pipeline, FSDP calls this hook by hand, outside any pass.
        if (current := current_backward_pass()) not in (_NO_PASS, self._watched_pass):
            self._watched_pass = current
            queue_callback(before_the_others)


@functools.cache
def own_waits() -> CommWaitTimer:
    """With the collectives that Python waits for, and DDP's broadcast of buffers, timed."""
    waits = CommWaitTimer()

    def timed(wait: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wait)
        def wait_timed(*arguments: Any, **options: Any) -> Any:
            if threading.current_thread() is not threading.main_thread():
                return wait(*arguments, **options)
            with waits:
                return wait(*arguments, **options)

        return wait_timed

    for owner, name in ((dist.Work, "wait"), (dist, "_broadcast_coalesced")):
        setattr(owner, name, timed(getattr(owner, name)))
    return waits


def _mark(gpu: torch.device | None) -> Any:
    if gpu is None or not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(gpu))
    return event
