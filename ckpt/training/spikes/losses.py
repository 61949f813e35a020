"""Brings each step's loss to the host, without ever waiting for the GPU in the main thread."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ckpt.training.state.tensors import to_local

_COPY_SECONDS = 0.05  # so that quick steps share one copy from the GPU


class _Copy(NamedTuple):
    """Some steps' losses, on their way from the GPU."""

    steps: list[int]
    values: torch.Tensor
    done: Any  # a CUDA event

    def read(self) -> list[tuple[int, float]]:
        return list(zip(self.steps, self.values.numpy().tolist(), strict=True))


class NonFiniteStreak(NamedTuple):
    """The first and the last of some consecutive steps whose loss was not finite."""

    first: int
    last: int


class LossReader:
    """Calls `on_loss(step, value)` for each loss, in order and in the main thread.

    A loss on a GPU arrives some steps late.
    """

    def __init__(self, on_loss: Callable[[int, float], None]) -> None:
        self._on_loss = on_loss
        self.gpus: set[torch.device] = set()
        self._pending: dict[int, torch.Tensor] = {}
        self._copies: deque[_Copy] = deque()
        self._next_copy_at = 0.0
        self._streak: NonFiniteStreak | None = None  # the latest, since the last save

    def record(self, step: int, loss: Any) -> None:
        """Take a step's loss, which may be None, a number or a tensor whose elements are summed."""
        if type(loss) is torch.Tensor and loss.is_cpu and not loss.ndim:
            loss = loss.item()
        if type(loss) is not float and loss is not None:
            # The sum is a copy. A CUDA graph's own output is gone after its next replay.
            tensor = to_local(torch.as_tensor(loss).detach())
            total = (tensor.abs() if tensor.is_complex() else tensor).sum(dtype=torch.float64)
            if total.is_cuda:
                self._pending[step], loss = total, None
            else:
                loss = total.item()
        if self._pending and time.monotonic() >= self._next_copy_at:
            self._start_copy()
        while self._copies and self._copies[0].done.query():
            self._deliver_copy()
        if loss is not None:
            self._deliver(step, loss)

    def drain(self) -> None:
        """Wait for the GPU, and deliver every loss that has been recorded."""
        self._start_copy()
        while self._copies:
            self._copies[0].done.synchronize()
            self._deliver_copy()

    def find_non_finite_later(self) -> Callable[[], NonFiniteStreak | None]:
        """Return a function that waits for the losses so far, and gives their latest bad streak."""
        self._start_copy()
        copies, known, self._streak = list(self._copies), self._streak, None

        def find() -> NonFiniteStreak | None:
            streak = known
            for copy in copies:
                copy.done.synchronize()
                for step in (step for step, value in copy.read() if not math.isfinite(value)):
                    streak = _extend(streak, step)
            return streak

        return find

    def forget(self) -> None:
        """Drop the losses of a state that a restore has replaced."""
        self._pending, self._copies, self._streak = {}, deque(), None

    def _start_copy(self) -> None:
        if not self._pending:
            return
        gpu = next(iter(self._pending.values())).device
        losses = torch.stack([loss.to(gpu) for loss in self._pending.values()])
        values = losses.to("cpu", non_blocking=True)  # into pinned memory
        done = torch.cuda.current_stream(gpu).record_event()
        self._copies.append(_Copy(list(self._pending), values, done))
        self._pending, self._next_copy_at = {}, time.monotonic() + _COPY_SECONDS
        self.gpus.add(gpu)

    def _deliver_copy(self) -> None:
        for step, value in self._copies.popleft().read():
            self._deliver(step, value)

    def _deliver(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            self._streak = _extend(self._streak, step)
        self._on_loss(step, value)


def _extend(streak: NonFiniteStreak | None, step: int) -> NonFiniteStreak:
    return NonFiniteStreak(streak.first if streak and streak.last == step - 1 else step, step)
