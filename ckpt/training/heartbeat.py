"""What a worker shows its launcher: that it is getting on, at what pace, and what it is doing."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.utils.hooks import RemovableHandle

from ckpt.training.slot import WorkerPhase, own_status_block
from ckpt.training.waits import own_waits

_HOLD_SECONDS = 0.002


class Heartbeat:
    def __init__(self, flops_per_step: float, world_size: int) -> None:
        self._slot = slot = own_status_block()
        slot.activity, slot.flops_per_step, slot.steps = WorkerPhase.TRAINING, flops_per_step, 0
        if flops_per_step and torch.cuda.is_initialized():
            slot.write("device", torch.cuda.get_device_name())
        # Only a launcher compares ranks.
        self._waits = own_waits() if slot.pid and world_size > 1 else None
        self._hooks: list[RemovableHandle] = []
        self._first = 0.0, 0.0
        self._saving = 0.0

    def watch(self, modules: Iterable[torch.nn.Module]) -> None:
        """Tell the waits at the end of their backward passes from this rank's own work."""
        self._hooks += self._waits.watch_backward(modules) if self._waits else []

    def step(self, step: int) -> None:
        slot, now = self._slot, time.perf_counter()
        waited = self._waits.total() if self._waits else 0.0
        if not slot.steps:
            self._first, self._saving = (now, waited), 0.0
        slot.seconds, slot.waited = now - self._first[0], waited - self._first[1]
        slot.step, slot.stepped_at, slot.saving = step, time.time(), self._saving
        slot.steps += 1
        slot.beats += 1

    @contextmanager
    def during(self, activity: WorkerPhase) -> Iterator[None]:
        """That time is not held against this rank."""
        slot, before, began = self._slot, self._slot.activity, time.perf_counter()
        slot.beats += 1
        if WorkerPhase(before).is_open:
            slot.activity = max(before, activity)
        try:
            with self._waits or nullcontext():
                yield
        finally:
            slot.beats += 1
            if activity is WorkerPhase.SAVING and before != WorkerPhase.SAVING:
                self._saving += time.perf_counter() - began
            if WorkerPhase(slot.activity).is_open:
                slot.activity = before

    def await_launcher(self) -> None:
        """Until it has written out the snapshot that this worker is to go on from."""
        with self.during(WorkerPhase.SAVING):
            while self._slot.on_hold:
                time.sleep(_HOLD_SECONDS)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._slot.activity = max(self._slot.activity, WorkerPhase.CLOSED)
