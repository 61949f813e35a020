"""The memory that snapshots are staged in: two buffers that take turns, if they fit."""

import mmap
import os
import tempfile
from pathlib import Path

import torch

from ckpt.store import memory
from ckpt.store.buffer import Buffer
from ckpt.store.manifest import Files
from ckpt.training import slot
from ckpt.training.layout import Layout
from slurm_hooks.core.log import log

_GRAIN = 1 << 20  # so that a tensor that grows a little does not cost a new mapping


class Area:
    """A buffer, and a tensor in it for each piece of a layout."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.memory: mmap.mmap | bytes = b""
        self.tensors: list[torch.Tensor] = []
        # What is known of its contents: fingerprints by item, and checksums by file.
        self.marks: dict[int, str] = {}
        self.checksums: Files = {}
        self._layout: Layout | None = None
        self._pinned_at: int | None = None

    def arrange(self, layout: Layout) -> None:
        self.buffer.unseal()
        if layout is self._layout:
            return
        size = layout.size + -layout.size % _GRAIN
        if size > len(self.memory):
            self.release()
            self.memory = self.buffer.allocate(size)
        assert isinstance(self.memory, mmap.mmap)
        raw = torch.frombuffer(self.memory, dtype=torch.uint8)
        if self._pinned_at is None and any(item.device.type == "cuda" for item in layout.items):
            self._pinned_at = _pin(raw)
        self.tensors, self.marks, self.checksums = [], {}, {}
        for box, _, _, start, frame in layout.pieces:
            self.memory[start - len(frame) : start] = frame
            dtype = layout.items[box.number].dtype
            self.tensors.append(raw[start : start + box.size].view(dtype).view(box.sizes))
        for start, size in layout.gaps:  # or equal tensors would not make equal files
            self.memory[start : start + size] = bytes(size)
        self._layout = layout

    def release(self) -> None:
        """Let go of the mapping. What the buffer holds stays."""
        if self._pinned_at:
            torch.cuda.cudart().cudaHostUnregister(self._pinned_at)
        self.memory, self.tensors, self._layout, self._pinned_at = b"", [], None, None


class Areas:
    def __init__(self, spill_folder: Path) -> None:
        self._spill_folder: Path | None = spill_folder
        self._lent = slot.borrow_buffers()
        # Without a launcher nobody could use a snapshot after our death, so one buffer will do.
        self._areas = [Area(buffer) for buffer in self._lent or [Buffer()]]
        self._largest = 0

    @property
    def outlive_us(self) -> bool:
        return self._areas[0].buffer in self._lent

    @property
    def buffers(self) -> list[Buffer]:
        return [area.buffer for area in self._areas]

    def next(self, layout: Layout) -> Area:
        if layout.size > self._largest + _GRAIN and self._spill_folder:
            self._fit(layout.size, self._spill_folder)
            self._largest = layout.size
        self._areas[0].arrange(layout)
        return self._areas[0]

    def rotate(self) -> None:
        """Once every rank has sealed a snapshot, the one before may be overwritten."""
        self._areas.reverse()

    def close(self, *, leave_to_launcher: bool) -> None:
        for area in self._areas:
            area.release()
            if area.buffer not in self._lent:
                os.close(area.buffer.descriptor)
            elif not leave_to_launcher:
                area.buffer.free()
        slot.return_buffers(self._lent)

    def _fit(self, size: int, spill_folder: Path) -> None:
        held = sum(len(area.memory) for area in self._areas)
        fitting = memory.buffers_that_fit(size, held, memory.spare_bytes(), memory.ranks_on_node())
        if fitting >= len(self._areas):
            return
        if fitting > 0:
            remedy = "keeping one snapshot in memory instead of two"
            dropped, self._areas = self._areas[1:], self._areas[:1]
        else:
            remedy = f"staging saves in a file under {spill_folder}, with no snapshots in memory"
            with tempfile.TemporaryFile(dir=spill_folder) as file:
                dropped, self._areas = self._areas, [Area(Buffer(os.dup(file.fileno())))]
            self._spill_folder = None
        for area in dropped:
            area.release()
            area.buffer.free()
        log.warning("memory is short for snapshots of %d MiB a rank; %s", size >> 20, remedy)


def _pin(raw: torch.Tensor) -> int:
    """Return the address, or 0 if copies will have to do with memory that is not pinned."""
    error = int(torch.cuda.cudart().cudaHostRegister(raw.data_ptr(), raw.nbytes, 0))
    if error:
        log.warning("cannot pin the snapshot's memory (CUDA error %d); saves will stall", error)
        try:
            torch.ones(1, device="cuda")
        except RuntimeError:  # CUDA hands its last error to the next kernel, which was this one
            return 0
    return 0 if error else raw.data_ptr()
