"""Copying the state into a buffer, mostly behind the next forward and backward pass.

Parameters and optimizer state do not change until an optimizer steps, so a thread copies them, and
the optimizer's pre-hook waits for that thread. Everything else is copied at once.

The memory that snapshots are staged in: two buffers that take turns, if they fit.

A few elements from the diagonal of each of many tensors, which show a write to `.data`.

The CUDA calls of a save: a side stream for each GPU, and pinned memory to copy into.
"""

import functools
import mmap
import os
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from ckpt import ipc
from ckpt.storage import memory_limit
from ckpt.storage.directory import Files
from ckpt.storage.io import PAGE, Proof, SnapshotBuffer
from ckpt.training.save.plan import SavePlan, digest_replicas, fingerprints
from ckpt.training.state.tensors import Leaf, Losses, NotFinite, Shape, non_finite
from ckpt.training.torch_internals import foreach_copy, version_of
from slurm_hooks.core.log import log

OnSideStreams = Callable[[], AbstractContextManager[None]]


class SideStreams:
    """They are kept, as torch deals new ones out of a pool of 32 that NCCL also draws on."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def after_this_step(self, gpus: Collection[torch.device]) -> OnSideStreams:
        """Return a context for another thread, which begins once the work queued so far is done."""
        step_ends = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}

        @contextmanager
        def on_side_streams() -> Iterator[None]:
            with ExitStack() as stack:
                stack.enter_context(torch.no_grad())
                for gpu, step_end in step_ends.items():
                    torch.cuda.set_device(gpu)  # or this thread would open a context on GPU 0
                    step_end.synchronize()  # on the host, which reads offloaded state
                    if gpu not in self._streams:
                        self._streams[gpu] = torch.cuda.Stream(gpu)
                    stack.enter_context(torch.cuda.stream(self._streams[gpu]))
                yield

        return on_side_streams


def timestamps(gpus: Collection[torch.device]) -> list[torch.cuda.Event]:
    """An event on the current stream of each."""
    events = [torch.cuda.Event(enable_timing=True) for _ in gpus]
    for gpu, event in zip(gpus, events, strict=True):
        event.record(torch.cuda.current_stream(gpu))
    return events


def pin(address: int, size: int, gpu: torch.device) -> bool:
    """Return whether it worked. Call it in a thread of our own, as it sets the device."""
    torch.cuda.set_device(gpu)
    if error := int(torch.cuda.cudart().cudaHostRegister(address, size, 0)):
        log.warning("cannot pin the snapshot's memory (CUDA error %d); saves will stall", error)
        with suppress(RuntimeError):  # CUDA hands its last error to the next kernel
            torch.ones(1, device=gpu)
    return not error


def unpin(address: int, gpu: torch.device) -> None:
    torch.cuda.set_device(gpu)
    torch.cuda.cudart().cudaHostUnregister(address)


_COUNT = 8


def sample(tensors: Sequence[torch.Tensor], sizes: Sequence[Shape]) -> torch.Tensor:
    """A row of bytes for each. They have one type and one device, and none is empty."""
    steps = list(map(_diagonal_step, sizes, map(torch.Tensor.stride, tensors)))
    if not tensors[0].is_cpu:
        rows = [t.as_strided((_COUNT,), (step,)) for t, step in zip(tensors, steps, strict=True)]
        return torch.cat(rows).view(torch.uint8).view(len(rows), -1)
    # By address, in one call: a view of each would take a third of the stall in step().
    width = tensors[0].element_size()
    starts = numpy.array(list(map(torch.Tensor.data_ptr, tensors)))
    elements = starts[:, None] + numpy.outer(steps, numpy.arange(_COUNT) * width)
    low, high = int(elements.min()), int(elements.max()) + width
    interface = {"version": 3, "data": (low, True), "shape": (high - low,), "typestr": "|u1"}
    memory = numpy.asarray(SimpleNamespace(__array_interface__=interface))
    found = memory[elements[..., None] + (numpy.arange(width) - low)]
    return torch.from_numpy(found.reshape(len(tensors), -1))


@functools.lru_cache(4096)
def _diagonal_step(sizes: Shape, strides: Shape) -> int:
    pairs = zip(sizes, strides, strict=True)
    return sum((size - 1) // (_COUNT - 1) * stride for size, stride in pairs)


_GRAIN = 1 << 20  # so that a tensor that grows a little does not cost a new mapping
_TOUCHED_AT_ONCE = 16 << 20
# Free memory is looked at so often that a script which fills it at this rate does not get ahead.
_BYTES_A_SECOND = 8 << 30
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1


class StagingBuffer:
    """A buffer, and a tensor in it for each piece of a layout."""

    def __init__(self, buffer: SnapshotBuffer) -> None:
        self.buffer = buffer
        self.memory: mmap.mmap | bytes = b""
        self.tensors: list[torch.Tensor] = []
        # What is known of its contents: fingerprints by item, and checksums by file.
        self.marks: dict[int, str] = {}
        self.checksums: Files = {}
        self.growth: Future[None] | None = None  # the last call of `grow`
        self.is_awaited = threading.Event()
        self._layout: SavePlan | None = None
        self._gpu: torch.device | None = None
        self._pinned_at: int | None = None

    def fits(self, size: int, gpu: torch.device | None) -> bool:
        return size <= len(self.memory) and (gpu is None or self._gpu is not None)

    def grow(self, size: int, gpu: torch.device | None) -> None:
        """Map the buffer, and pin or touch its pages, which takes seconds. What it holds stays."""
        if self.fits(size, gpu):
            return
        size = max(size + -size % _GRAIN, len(self.memory))
        self.release()
        self.memory, self._gpu = self.buffer.allocate(size), gpu
        raw = numpy.frombuffer(self.memory, dtype=numpy.uint8)
        if gpu is not None:
            self._pinned_at = raw.ctypes.data if pin(raw.ctypes.data, size, gpu) else None
            return
        for start in range(0, size, _TOUCHED_AT_ONCE):
            if not self.is_awaited.is_set():  # the copy will touch the rest
                raw[start : start + _TOUCHED_AT_ONCE : PAGE].max()

    def arrange(self, layout: SavePlan) -> None:
        self.buffer.unseal()
        if layout is self._layout:
            return
        assert isinstance(self.memory, mmap.mmap)
        raw = torch.frombuffer(self.memory, dtype=torch.uint8)
        self.tensors, self.marks, self.checksums = [], {}, {}
        for box, _, _, start, (head, tail) in layout.pieces:
            self.memory[start - len(head) : start] = head
            self.memory[start + box.size : start + box.size + len(tail)] = tail
            dtype = layout.items[box.number].dtype
            self.tensors.append(raw[start : start + box.size].view(dtype).view(box.sizes))
        for start, size in layout.gaps:  # or equal tensors would not make equal files
            self.memory[start : start + size] = bytes(size)
        self._layout = layout

    def release(self) -> None:
        """Let go of the mapping. What the buffer holds stays."""
        if self._pinned_at and self._gpu:
            unpin(self._pinned_at, self._gpu)
        self.memory, self.tensors, self._layout = b"", [], None
        self._pinned_at = self._gpu = None


class StagingPool:
    def __init__(self, spill_folder: Path) -> None:
        self._spill_folder, self._has_spilled = spill_folder, False
        self._remedy: str | None = None  # for a shortage of memory
        self._lent = ipc.borrow_buffers()
        self._areas = self._new_areas()
        self._largest = 0
        self._thread = ThreadPoolExecutor(1, "resurge-memory")
        self.growing: set[Future[None]] = set()
        self._cgroup = memory_limit.Cgroup()
        self._least_room = 0 if ipc.own_status_block().is_short_of_memory else sys.maxsize
        self._lock = threading.RLock()  # keeps `_watch_memory` from changing the areas
        self._in_use: StagingBuffer | None = None  # by the save in flight
        self._is_closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch_memory, name="resurge-oom", daemon=True)

    @property
    def outlive_us(self) -> bool:
        return self._areas[0].buffer in self._lent

    @property
    def buffers(self) -> list[SnapshotBuffer]:
        return [area.buffer for area in self._areas]

    def reserve(self, size: int, gpu: torch.device | None) -> None:
        """Make the buffers ready for snapshots of this size, in the background."""
        with self._lock:
            if size > self._largest + _GRAIN and not self._has_spilled:
                self._fit(size)
                self._largest = size
                if not self._watcher.ident:
                    self._watcher.start()
            for area in self._areas:
                if not area.fits(size, gpu):
                    area.is_awaited.clear()
                    area.growth = self._thread.submit(area.grow, size, gpu)
                    self.growing.add(area.growth)
                    area.growth.add_done_callback(self.growing.discard)

    def next(self, layout: SavePlan) -> StagingBuffer:
        """The area for a save, which keeps it until `finish`."""
        with self._lock:
            self.reserve(layout.size, layout.gpu)
            area = self._in_use = self._areas[0]
        if growth := area.growth:
            for each in self._areas if not growth.done() else ():  # it may be second in line
                each.is_awaited.set()
            area.growth = None
            growth.result()
        area.arrange(layout)
        return area

    def finish(self) -> None:
        self._in_use = None

    def rotate(self) -> None:
        """Once every rank has sealed a snapshot, the one before may be overwritten."""
        with self._lock:
            self._areas.reverse()

    def reconsider(self) -> None:
        """After a save that was larger than the next ones will be, if memory was short for it."""
        with self._lock:
            if self._remedy:
                self._close_areas(leave_to_launcher=False)
                self._areas, self._largest, self._has_spilled = self._new_areas(), 0, False

    def close(self, *, leave_to_launcher: bool) -> None:
        self._is_closed.set()
        if self._watcher.ident:
            self._watcher.join()
        self._close_areas(leave_to_launcher=leave_to_launcher)
        self._thread.shutdown()
        ipc.return_buffers(self._lent)

    def _watch_memory(self) -> None:
        """Free the buffers before the kernel would kill the job for them. The next save refits."""
        pause = 0.0
        while not self._is_closed.wait(pause):
            with self._lock:
                held, room = self._measure()
                idle = [area for area in self._areas if area is not self._in_use]
                if held > _GRAIN and memory_limit.is_under_pressure(held, room):
                    self._free(idle)
                    self._largest, self._least_room = 0, min(self._least_room, room)
                elif self._least_room < sys.maxsize:  # how high the peak goes on to rise
                    self._least_room = min(self._least_room, room)
            seconds = (room - held) * memory_limit.ranks_on_node() / _BYTES_A_SECOND if held else 1
            pause = min(max(seconds, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _measure(self) -> tuple[int, int]:
        """The bytes in this rank's buffers, and those that it would have without them."""
        held = 0 if self._has_spilled else sum(b.size_in_memory() for b in self.buffers)
        return held, memory_limit.room_for_snapshots(held, self._cgroup)

    def _new_areas(self) -> list[StagingBuffer]:
        """Without a launcher nobody could use a snapshot after our death, so one buffer will do."""
        return [StagingBuffer(buffer) for buffer in self._lent or [SnapshotBuffer()]]

    def _close_areas(self, *, leave_to_launcher: bool) -> None:
        self._release(self._areas)
        for area in self._areas:
            if area.buffer not in self._lent:
                os.close(area.buffer.descriptor)
            elif not leave_to_launcher:
                area.buffer.free()

    def _release(self, areas: list[StagingBuffer]) -> None:
        for area in areas:
            area.is_awaited.set()
        for area in areas:  # in that thread, after their growth
            self._thread.submit(area.release).result()

    def _free(self, areas: list[StagingBuffer]) -> None:
        self._release(areas)
        for area in areas:
            area.buffer.free()

    def _fit(self, size: int) -> None:
        fitting = memory_limit.buffers_that_fit(size, min(self._measure()[1], self._least_room))
        if fitting >= len(self._areas):
            return
        if fitting > 0:
            remedy = "keeping one snapshot in memory instead of two"
            dropped, self._areas = self._areas[1:], self._areas[:1]
        else:
            remedy = (
                f"staging saves in a file under {self._spill_folder}, with no snapshots in memory"
            )
            with tempfile.TemporaryFile(dir=self._spill_folder) as file:
                dropped, self._areas = (
                    self._areas,
                    [StagingBuffer(SnapshotBuffer(os.dup(file.fileno())))],
                )
            self._has_spilled = True
        self._free(dropped)
        if remedy != self._remedy:
            log.warning("memory is short for snapshots of %d MiB a rank; %s", size >> 20, remedy)
        self._remedy = remedy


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
        side_streams: SideStreams,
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
        self._timestamps = [timestamps(course.gpus)]
        self._marks = fingerprints(parts, self._marked - course.waiting)
        self._copy(course.now)
        # A DTensor has a version of its own, and a flat shard only that of its part.
        self._watched = [
            *map(tensors.__getitem__, course.whole),
            *map(parts.__getitem__, course.flat),
        ]
        self._versions = list(map(version_of, self._watched))
        self._samples = self._sample(self._sources)
        self._timestamps.append(timestamps(course.gpus))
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
