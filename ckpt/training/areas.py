"""The memory that snapshots are staged in: two buffers that take turns, if they fit."""

import mmap
import os
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy
import torch

from ckpt.store import memory
from ckpt.store.buffer import PAGE, SnapshotBuffer
from ckpt.store.manifest import Files
from ckpt.training import gpus, slot
from ckpt.training.layout import SavePlan
from slurm_hooks.core.log import log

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
            self._pinned_at = raw.ctypes.data if gpus.pin(raw.ctypes.data, size, gpu) else None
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
            gpus.unpin(self._pinned_at, self._gpu)
        self.memory, self.tensors, self._layout = b"", [], None
        self._pinned_at = self._gpu = None


class StagingPool:
    def __init__(self, spill_folder: Path) -> None:
        self._spill_folder, self._has_spilled = spill_folder, False
        self._remedy: str | None = None  # for a shortage of memory
        self._lent = slot.borrow_buffers()
        self._areas = self._new_areas()
        self._largest = 0
        self._thread = ThreadPoolExecutor(1, "resurge-memory")
        self.growing: set[Future[None]] = set()
        self._cgroup = memory.Cgroup()
        self._least_room = 0 if slot.own_status_block().is_short_of_memory else sys.maxsize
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
        slot.return_buffers(self._lent)

    def _watch_memory(self) -> None:
        """Free the buffers before the kernel would kill the job for them. The next save refits."""
        pause = 0.0
        while not self._is_closed.wait(pause):
            with self._lock:
                held, room = self._measure()
                idle = [area for area in self._areas if area is not self._in_use]
                if held > _GRAIN and memory.is_under_pressure(held, room):
                    self._free(idle)
                    self._largest, self._least_room = 0, min(self._least_room, room)
                elif self._least_room < sys.maxsize:  # how high the peak goes on to rise
                    self._least_room = min(self._least_room, room)
            seconds = (room - held) * memory.ranks_on_node() / _BYTES_A_SECOND if held else 1
            pause = min(max(seconds, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _measure(self) -> tuple[int, int]:
        """The bytes in this rank's buffers, and those that it would have without them."""
        held = 0 if self._has_spilled else sum(b.size_in_memory() for b in self.buffers)
        return held, memory.room_for_snapshots(held, self._cgroup)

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
        fitting = memory.buffers_that_fit(size, min(self._measure()[1], self._least_room))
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
