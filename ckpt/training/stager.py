"""Copying the state into a buffer, mostly behind the next forward and backward pass.

Parameters and optimizer state do not change until an optimizer steps, so a thread copies them, and
the optimizer's pre-hook waits for that thread. Everything else is copied at once.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ckpt.training import dcp_format
from ckpt.training.areas import Area
from ckpt.training.finite import non_finite
from ckpt.training.inventory import Group
from ckpt.training.layout import Layout
from ckpt.training.replicas import Fingerprint, Replicas, fingerprint

# Less than this is copied sooner than it is handed over.
WORTH_DEFERRING_BYTES = 4 << 20
_SAMPLES = 8


class Mixed(Exception):
    """The tensor of this name changed while it was being copied."""


class Course:
    """Which of a layout's pieces are copied when. Worked out once, since `step()` is in a hurry."""

    def __init__(self, layout: Layout, *, at_once: bool) -> None:
        self.layout, items = layout, layout.items
        waiting = {n for n, item in enumerate(items) if item.waits_for_optimizer}
        if at_once or layout.size < WORTH_DEFERRING_BYTES:
            waiting = set()
        shared = {n for n, item in enumerate(items) if item.key in layout.groups}
        numbers = [piece.box.number for piece in layout.pieces]
        self.now = [index for index, number in enumerate(numbers) if number not in waiting]
        self.later = [index for index, number in enumerate(numbers) if number in waiting]
        self.compared_now, self.compared_later = shared - waiting, shared & waiting
        self.watched = sorted(waiting)
        self.gpus = {item.device for item in items if item.device.type == "cuda"}
        self.sampled: dict[Any, list[int]] = defaultdict(list)
        for index in self.later:
            item = items[numbers[index]]
            if item.is_parameter and layout.pieces[index].box.size:
                self.sampled[item.device, item.dtype].append(index)


class Staging:
    """One snapshot on its way into an area. `step()` makes it, and a thread finishes it."""

    def __init__(
        self,
        course: Course,
        area: Area,
        tensors: list[torch.Tensor],
        parts: list[torch.Tensor],
        *,
        compare: bool,
    ) -> None:
        self.area, self.layout, self._course = area, course.layout, course
        self._copied = threading.Event()
        self._parts, self._compare = parts, compare
        self._sources = [
            parts[piece.box.number][piece.cut] if piece.cut else parts[piece.box.number]
            for piece in self.layout.pieces
        ]
        self._copy(course.now)
        self._marks = self._fingerprints(course.compared_now)
        self._watched = [tensors[number] for number in course.watched]
        self._versions = dcp_format.versions(self._watched)
        self._samples = [_sample(self._sources, pieces) for pieces in course.sampled.values()]
        self._step_ends = {
            gpu: torch.cuda.current_stream(gpu).record_event() for gpu in course.gpus
        }

    def await_copy(self) -> None:
        if self._course.watched:
            self._copied.wait()

    def finish(self, replicas: Replicas) -> dict[Group, str]:
        """Copy the rest, and return the proof that the ranks' shared tensors are still alike."""
        with self._on_side_streams():
            try:
                self._copy(self._course.later)
                self._marks |= self._fingerprints(self._course.compared_later)
                for gpu in self._course.gpus:
                    torch.cuda.current_stream(gpu).synchronize()
                versions = dcp_format.versions(self._watched)
            finally:
                self._parts, self._sources, self._watched = [], [], []
                self._copied.set()
            self._check_unchanged(versions)
            return replicas.proof(self.layout.items, self._marks) if self._compare else {}

    def non_finite(self) -> list[str]:
        items = (self.layout.items[piece.box.number] for piece in self.layout.pieces)
        pairs = zip(items, self.area.tensors, strict=True)
        return non_finite((item.key, tensor) for item, tensor in pairs if item.must_be_finite)

    def _copy(self, pieces: list[int]) -> None:
        targets = [self.area.tensors[index] for index in pieces]
        dcp_format.copy_all(targets, [self._sources[index] for index in pieces])

    def _fingerprints(self, numbers: set[int]) -> dict[int, Fingerprint]:
        return {n: fingerprint(self._parts[n]) for n in numbers} if self._compare else {}

    def _check_unchanged(self, versions: list[int]) -> None:
        items = self.layout.items
        for number, before, after in zip(
            self._course.watched, self._versions, versions, strict=True
        ):
            if before != after:
                raise Mixed(items[number].key)
        for pieces, sample in zip(self._course.sampled.values(), self._samples, strict=True):
            then = sample.cpu().view(torch.uint8).view(len(pieces), -1)
            staged = _sample(self.area.tensors, pieces).view(torch.uint8).view(len(pieces), -1)
            if changed := (then != staged).any(1).nonzero().flatten().tolist():
                raise Mixed(items[self.layout.pieces[pieces[changed[0]]].box.number].key)

    @contextmanager
    def _on_side_streams(self) -> Iterator[None]:
        """They start where the step ended, and run beside the next one."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for gpu, step_end in self._step_ends.items():
                stream = torch.cuda.Stream(gpu)
                stream.wait_event(step_end)
                stack.enter_context(torch.cuda.stream(stream))
            yield


def _sample(tensors: list[torch.Tensor], indices: list[int]) -> torch.Tensor:
    """A few elements from the diagonal of each, which a write to `.data` would change."""
    return torch.cat([_diagonal(tensors[index]) for index in indices])


def _diagonal(tensor: torch.Tensor) -> torch.Tensor:
    stride = 0
    for size, step in zip(tensor.shape, tensor.stride(), strict=True):
        stride += (size - 1) // (_SAMPLES - 1) * step
    return tensor.as_strided((_SAMPLES,), (stride,))
