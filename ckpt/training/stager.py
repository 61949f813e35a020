"""Copying the state into a buffer, mostly behind the next forward and backward pass.

Parameters and optimizer state do not change until an optimizer steps, so a thread copies them, and
the optimizer's pre-hook waits for that thread. Everything else is copied at once.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from ckpt.store.buffer import Proof
from ckpt.training import gpus
from ckpt.training.areas import StagingBuffer
from ckpt.training.finite import Losses, NotFinite, non_finite
from ckpt.training.layout import SavePlan
from ckpt.training.replicas import digest_replicas, fingerprints
from ckpt.training.samples import sample
from ckpt.training.shards import Leaf
from ckpt.training.torch_internals import foreach_copy, version_of

# Less than this is copied sooner than it is handed over.
WORTH_DEFERRING_BYTES = 4 << 20


class TensorMutatedError(Exception):
    """The tensor of this name changed while it was being copied."""


class CopyPlan:
    """Which of a layout's pieces are copied when. Worked out once, since `step()` is in a hurry."""

    def __init__(self, layout: SavePlan, *, at_once: bool) -> None:
        self.layout, items = layout, layout.items
        waiting = {n for n, item in enumerate(items) if item.waits_for_optimizer}
        if at_once or layout.size < WORTH_DEFERRING_BYTES:
            waiting = set()
        self.waiting = waiting
        self.flat = [number for number in waiting if items[number].is_flat]
        self.whole = [number for number in waiting if not items[number].is_flat]
        self.shared = set(layout.shared)
        # To learn that one is unchanged takes a third of the time of copying and summing it.
        self.frozen = {
            n for n, item in enumerate(items) if item.is_frozen and item.device.type == "cpu"
        }
        self.gpus = {item.device for item in items if item.device.type == "cuda"}
        self.is_on_gpus = bool(self.gpus) and not any(
            item.waits_for_optimizer and item.shape and item.device.type == "cpu" for item in items
        )
        self.reads_offloaded_at_once = any(
            item.waits_for_optimizer and item.shape and item.device.type == "cpu" and not waiting
            for item in items
        )
        self.cuts = [(piece.box.number, piece.cut) for piece in layout.pieces]
        self.now: list[int] = []
        self.later: dict[str, list[int]] = defaultdict(list)  # by file
        self.sampled: dict[Any, list[int]] = defaultdict(list)  # by device and type
        for index, piece in enumerate(layout.pieces):
            item = items[piece.box.number]
            (self.later[piece.file] if piece.box.number in waiting else self.now).append(index)
            is_worth_it = piece.box.size and (item.is_parameter or item.shape)  # no count of steps
            if piece.box.number in waiting and is_worth_it:
                self.sampled[item.device, item.dtype].append(index)
        self.sampled_sizes = [
            [layout.pieces[index].box.sizes for index in pieces] for pieces in self.sampled.values()
        ]


class StagingJob:
    """One snapshot on its way into an area. `step()` makes it, and a thread finishes it."""

    def __init__(
        self,
        course: CopyPlan,
        area: StagingBuffer,
        tensors: list[Leaf],
        parts: list[torch.Tensor],
        losses: Losses,
        side_streams: gpus.SideStreams,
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
            parts[number][cut] if cut else parts[number] for number, cut in course.cuts
        ]
        self._held, area.marks = area.marks, {}
        if course.reads_offloaded_at_once:  # it may still be on its way from the GPU
            self._await_gpus()
        self._timestamps = [gpus.timestamps(course.gpus)]
        self._marks = fingerprints(parts, self._marked - course.waiting)
        self._copy(course.now)
        # A DTensor has a version of its own, and a flat shard only that of its part.
        self._watched = [
            *map(tensors.__getitem__, course.whole),
            *map(parts.__getitem__, course.flat),
        ]
        self._versions = list(map(version_of, self._watched))
        self._samples = self._sample(self._sources)
        self._timestamps.append(gpus.timestamps(course.gpus))
        self._losses = losses
        self._verdict_on_losses: tuple[bool, int | None] = False, None
        losses.gather()
        self._on_side_streams = side_streams.after_this_step(course.gpus | losses.gpus)
        self._awaited_at: float | None = None
        self._step_ended_at = 0.0  # on the GPUs, which may be far behind
        self.is_on_gpus = course.is_on_gpus
        self.seconds_lost = 0.0  # to training on GPUs, after step() has returned

    @property
    def seconds_worked(self) -> float:
        return time.monotonic() - self._step_ended_at

    def await_copy(self) -> None:
        if self._course.waiting:
            self._awaited_at = self._awaited_at or time.monotonic()
            self._copied.wait()

    def await_file(self, name: str) -> None:
        with self._progress:
            self._progress.wait_for(lambda: name in self._filled)

    def finish(self) -> Proof:
        course = self._course
        try:
            with self._on_side_streams():
                self._step_ended_at = time.monotonic()
                # Held, or `weight.data = ...` in the script would free what is being read.
                storages = list(map(torch.Tensor.untyped_storage, self._sources))
                self._marks |= fingerprints(self._parts, course.frozen & course.waiting)
                for name in self.layout.spans:
                    self._copy(course.later.get(name, []))
                    self._await_gpus()
                    self._announce([name])
                self._marks |= fingerprints(self._parts, self._marked - self._marks.keys())
                storages += map(torch.Tensor.untyped_storage, self._sources)
                samples = self._sample(self._sources)
                self._await_gpus()
                storages.clear()
                versions = list(map(version_of, self._watched))
                self._let_go()
                self._count_time_lost()
                self._check_unchanged(versions, samples)
                self._verdict_on_losses = self._losses.judge()
                shared = self.layout.shared if self._compare else {}
                proof = digest_replicas(self.layout.items, shared, self._marks)
        finally:
            self._let_go()
        self.area.marks = {number: str(self._marks[number]) for number in course.frozen}
        return proof

    def require_finite(self, step: int) -> None:
        items, unchanged = self.layout.items, self._unchanged()
        culprits = non_finite(
            (items[box.number].key, tensor)
            for (box, *_), tensor in zip(self.layout.pieces, self.area.tensors, strict=True)
            if items[box.number].must_be_finite and box.number not in unchanged
        )
        has_applied_bad_loss, since = self._verdict_on_losses
        if culprits or has_applied_bad_loss:
            raise NotFinite([*culprits, "the loss"][0], step, since)

    def _unchanged(self) -> set[int]:
        """The items that the area holds already."""
        return {number for number, mark in self._held.items() if mark == self._marks.get(number)}

    def _copy(self, indices: list[int]) -> None:
        pieces, unchanged = self.layout.pieces, self._unchanged()
        indices = [index for index in indices if pieces[index].box.number not in unchanged]
        for file in {pieces[index].file for index in indices}:
            self.area.checksums.pop(file, None)
        if targets := [self.area.tensors[index] for index in indices]:
            with torch.inference_mode():  # in one call, which does not fight for the GIL
                foreach_copy(targets, [self._sources[i] for i in indices], non_blocking=True)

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

    def _count_time_lost(self) -> None:
        """A wait for the GPU to finish its own work loses nothing."""
        now = time.monotonic()
        waited = now - max(self._awaited_at or now, self._step_ended_at)
        copies = (
            start.elapsed_time(end) / 1000 for start, end in zip(*self._timestamps, strict=True)
        )
        self.seconds_lost = waited + max(copies, default=0)

    def _sample(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        groups = zip(self._course.sampled.values(), self._course.sampled_sizes, strict=True)
        return [sample([tensors[index] for index in pieces], sizes) for pieces, sizes in groups]

    def _check_unchanged(self, versions: list[int], samples: list[torch.Tensor]) -> None:
        """The sources show a change that has lasted, and the copies one that has been undone."""
        items, course = self.layout.items, self._course
        watched = [*course.whole, *course.flat]
        for number, before, after in zip(watched, self._versions, versions, strict=True):
            if before != after:
                raise TensorMutatedError(items[number].key)
        staged = self._sample(self.area.tensors)
        for pieces, *taken in zip(
            course.sampled.values(), self._samples, samples, staged, strict=True
        ):
            first, *later = (rows.cpu() for rows in taken)
            differs = (torch.stack(later) != first).any(2).any(0)
            if changed := differs.nonzero().flatten().tolist():
                raise TensorMutatedError(
                    items[self.layout.pieces[pieces[changed[0]]].box.number].key
                )
