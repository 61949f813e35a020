"""Copying the state into a buffer, mostly behind the next forward and backward pass.

Parameters and optimizer state do not change until an optimizer steps, so a thread copies them, and
the optimizer's pre-hook waits for that thread. Everything else is copied at once.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ckpt.store.buffer import Proof
from ckpt.training import dcp_format
from ckpt.training.areas import Area
from ckpt.training.dcp_format import Shape
from ckpt.training.finite import non_finite
from ckpt.training.layout import Layout
from ckpt.training.replicas import fingerprints, prove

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
        self.waiting = waiting
        self.shared = {n for n, item in enumerate(items) if item.key in layout.groups}
        # To learn that one is unchanged takes a third of the time of copying and summing it.
        self.frozen = {
            n for n, item in enumerate(items) if item.is_frozen and item.device.type == "cpu"
        }
        self.gpus = {item.device for item in items if item.device.type == "cuda"}
        self.reads_offloaded_at_once = any(
            item.waits_for_optimizer and item.shape and item.device.type == "cpu" and not waiting
            for item in items
        )
        self.now: list[int] = []
        self.later: dict[str, list[int]] = defaultdict(list)  # by file
        self.sampled: dict[Any, list[int]] = defaultdict(list)  # by device and type
        for index, piece in enumerate(layout.pieces):
            item = items[piece.box.number]
            (self.later[piece.file] if piece.box.number in waiting else self.now).append(index)
            if piece.box.number in waiting and item.is_parameter and piece.box.size:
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
        """`compare` asks for proof that the ranks' shared tensors are still alike."""
        self.area, self.layout, self._course = area, course.layout, course
        self._progress = threading.Condition()
        self._filled: set[str] = set()
        self._copied = threading.Event()
        self._parts, self._compare = parts, compare
        self._marked = course.frozen | course.shared if compare else course.frozen
        self._sources = [
            parts[piece.box.number][piece.cut] if piece.cut else parts[piece.box.number]
            for piece in self.layout.pieces
        ]
        self._held, area.marks = area.marks, {}
        if course.reads_offloaded_at_once:  # it may still be on its way from the GPU
            self._await_gpus()
        self._marks = fingerprints(parts, self._marked - course.waiting)
        self._copy(course.now)
        self._watched = [tensors[number] for number in course.waiting]
        self._versions = dcp_format.versions(self._watched)
        self._samples = [_sample(self._sources, pieces) for pieces in course.sampled.values()]
        self._step_ends = {
            gpu: torch.cuda.current_stream(gpu).record_event() for gpu in course.gpus
        }

    def await_copy(self) -> None:
        if self._course.waiting:
            self._copied.wait()

    def await_file(self, name: str) -> None:
        with self._progress:
            self._progress.wait_for(lambda: name in self._filled)

    def finish(self) -> Proof:
        course = self._course
        try:
            with self._on_side_streams():
                self._marks |= fingerprints(self._parts, course.frozen & course.waiting)
                for name in self.layout.spans:
                    self._copy(course.later.get(name, []))
                    self._await_gpus()
                    self._announce([name])
                self._marks |= fingerprints(self._parts, self._marked - self._marks.keys())
                self._await_gpus()
                versions = dcp_format.versions(self._watched)
                self._let_go()
                self._check_unchanged(versions)
                proof = prove(self.layout.items, self.layout.groups, self._marks)
        finally:
            self._let_go()
        self.area.marks = {number: str(self._marks[number]) for number in course.frozen}
        return proof if self._compare else {}

    def non_finite(self) -> list[str]:
        items, unchanged = self.layout.items, self._unchanged()
        return non_finite(
            (items[box.number].key, tensor)
            for (box, *_), tensor in zip(self.layout.pieces, self.area.tensors, strict=True)
            if items[box.number].must_be_finite and box.number not in unchanged
        )

    def _unchanged(self) -> set[int]:
        """The items that the area holds already."""
        return {number for number, mark in self._held.items() if mark == self._marks.get(number)}

    def _copy(self, indices: list[int]) -> None:
        pieces, unchanged = self.layout.pieces, self._unchanged()
        indices = [index for index in indices if pieces[index].box.number not in unchanged]
        for file in {pieces[index].file for index in indices}:
            self.area.checksums.pop(file, None)
        targets = [self.area.tensors[index] for index in indices]
        dcp_format.copy_all(targets, [self._sources[index] for index in indices])

    def _await_gpus(self) -> None:
        for gpu in self._course.gpus:
            torch.cuda.current_stream(gpu).synchronize()

    def _let_go(self) -> None:
        self._parts, self._sources, self._watched = [], [], []
        self._copied.set()
        self._announce(self.layout.spans)

    def _announce(self, files: Iterable[str]) -> None:
        with self._progress:
            self._filled.update(files)
            self._progress.notify_all()

    def _check_unchanged(self, versions: list[int]) -> None:
        items = self.layout.items
        for number, before, after in zip(
            self._course.waiting, self._versions, versions, strict=True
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
                torch.cuda.set_device(gpu)  # or this thread would open a context on GPU 0
                step_end.synchronize()  # on the host, which reads offloaded state
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream(gpu)))
            yield


def _sample(tensors: list[torch.Tensor], indices: list[int]) -> torch.Tensor:
    """A few elements from the diagonal of each, which a write to `.data` would change."""
    chosen = (tensors[index] for index in indices)
    return torch.cat([t.as_strided((_SAMPLES,), _diagonal(t.shape, t.stride())) for t in chosen])


@functools.lru_cache(4096)
def _diagonal(sizes: Shape, strides: Shape) -> Shape:
    return (
        sum((size - 1) // (_SAMPLES - 1) * step for size, step in zip(sizes, strides, strict=True)),
    )
