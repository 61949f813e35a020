"""Staging: copying the state into host memory, mostly behind the next forward and backward pass.

Parameters and optimizer state do not change until an optimizer steps, so their copy is *deferred*
to the copier thread, and the optimizer's pre-hook waits for that thread. The main thread copies
everything else at once. The memory is two staging buffers that take turns, if they fit, and is
pinned if there is a GPU.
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

from ckpt.ipc import borrow_buffers, own_status_block, return_buffers
from ckpt.storage import memory_limit
from ckpt.storage.directory import Checksums
from ckpt.storage.snapshot import PAGE, ReplicaDigests, Shard, SnapshotBuffer, sealed
from ckpt.training.save.plan import SavePlan
from ckpt.training.save.replicas import digest_replicas, fingerprints
from ckpt.training.spikes.losses import LossReader, NonFiniteStreak
from ckpt.training.state.tensors import (
    AnyTensor,
    NonFiniteError,
    Shape,
    non_finite_fqns,
)
from ckpt.training.torch_internals import foreach_copy, version_of
from slurm_hooks.core.log import log

_MIN_DEFERRED_BYTES = 4 << 20  # less than this is copied sooner than it is handed to a thread
_SAMPLES_PER_CHUNK = 8
_SIZE_STEP = 1 << 20  # so that a tensor that grows a little does not cost a new mapping
_PREFAULT_BYTES = 16 << 20
# Free memory is polled so often that a script which fills it at this rate does not get ahead.
_FILL_BYTES_PER_SECOND = 8 << 30
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.01, 1
_PEER_POLL_SECONDS = 0.005


class TensorMutatedError(Exception):
    """The tensor with this FQN changed while it was being copied."""


class SideStreams:
    """Keeps one CUDA stream for each GPU, as new ones come from a pool of 32 that NCCL shares."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def after_this_step(
        self, gpus: Collection[torch.device]
    ) -> Callable[[], AbstractContextManager[None]]:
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


class StagingBuffer:
    """Maps a snapshot buffer, and holds a tensor in it for each write item of a save plan.

    Only the pool's allocator thread calls `grow` and `unmap`, since they set the CUDA device.
    """

    def __init__(self, buffer: SnapshotBuffer) -> None:
        self.buffer = buffer
        self.memory: mmap.mmap | bytes = b""
        self.tensors: list[torch.Tensor] = []
        # What is known of its contents: fingerprints by tensor, and checksums by file.
        self.fingerprints: dict[int, str] = {}
        self.checksums: Checksums = {}
        self.allocation: Future[None] | None = None  # the last call of `grow`
        self.is_awaited = threading.Event()
        self._plan: SavePlan | None = None
        self._gpu: torch.device | None = None
        self._pinned_at: int | None = None

    def fits(self, size: int, gpu: torch.device | None) -> bool:
        """Return whether it is large enough, and has been prepared for a GPU if there is one."""
        return size <= len(self.memory) and (gpu is None or self._gpu is not None)

    def grow(self, size: int, gpu: torch.device | None) -> None:
        """Map the buffer, and pin or touch its pages, which takes seconds. What it holds stays."""
        if self.fits(size, gpu):
            return
        size = max(size + -size % _SIZE_STEP, len(self.memory))
        self.unmap()
        self.memory, self._gpu = self.buffer.allocate(size), gpu
        raw = numpy.frombuffer(self.memory, dtype=numpy.uint8)
        if gpu is not None:
            self._pinned_at = raw.ctypes.data if pin(raw.ctypes.data, size, gpu) else None
            return
        for start in range(0, size, _PREFAULT_BYTES):
            if not self.is_awaited.is_set():  # the copy will touch the rest
                raw[start : start + _PREFAULT_BYTES : PAGE].max()

    def lay_out(self, plan: SavePlan) -> None:
        """Unseal the buffer, and write the frames and make the tensors if the plan is new to it."""
        self.buffer.unseal()
        if plan is self._plan:
            return
        assert isinstance(self.memory, mmap.mmap)
        raw = torch.frombuffer(self.memory, dtype=torch.uint8)
        self.tensors, self.fingerprints, self.checksums = [], {}, {}
        for chunk, _, _, start, (head, tail) in plan.write_items:
            end, dtype = start + chunk.nbytes, plan.metas[chunk.tensor].dtype
            self.memory[start - len(head) : start] = head
            self.memory[end : end + len(tail)] = tail
            self.tensors.append(raw[start:end].view(dtype).view(chunk.sizes))
        for start, size in plan.padding:  # or equal tensors would not make equal files
            self.memory[start : start + size] = bytes(size)
        self._plan = plan

    def unmap(self) -> None:
        """Unpin the memory and drop the mapping. What the buffer holds stays."""
        if self._pinned_at and self._gpu:
            torch.cuda.set_device(self._gpu)
            torch.cuda.cudart().cudaHostUnregister(self._pinned_at)
        self.memory, self.tensors, self._plan = b"", [], None
        self._pinned_at = self._gpu = None


def pin(address: int, size: int, gpu: torch.device) -> bool:
    """Pin host memory, and return whether that worked. It sets the calling thread's device."""
    torch.cuda.set_device(gpu)
    if error := int(torch.cuda.cudart().cudaHostRegister(address, size, 0)):
        log.warning("cannot pin the staging buffer (CUDA error %d); saves will stall longer", error)
        with suppress(RuntimeError):  # CUDA hands its last error to the next kernel
            torch.ones(1, device=gpu)
    return not error


class StagingPool:
    """Owns this rank's staging buffers: two, or if memory is short, one or a temporary file.

    The training and writer threads call it. It has two threads of its own: the allocator maps and
    pins buffers, and the watcher frees them when the job nears its memory limit.
    """

    def __init__(self, spill_directory: Path) -> None:
        self._spill_directory, self._has_spilled = spill_directory, False
        self._fallback: str | None = None  # what was last done about a shortage of memory
        self._borrowed = borrow_buffers()  # from the launcher
        self._pool = self._new_pool()  # the next save takes the first
        self._fitted_size = 0
        self._allocator = ThreadPoolExecutor(1, "resurge-memory")
        self.pending_allocations: set[Future[None]] = set()
        self._cgroup = memory_limit.Cgroup()
        # The least memory that has been available for buffers, once it has been short
        self._min_available = 0 if own_status_block().is_short_of_memory else sys.maxsize
        self._lock = threading.RLock()  # keeps the watcher from changing the pool
        self._in_use: StagingBuffer | None = None  # by the save in flight
        self._is_closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch_memory, name="resurge-oom", daemon=True)

    @property
    def is_launcher_owned(self) -> bool:
        """Whether the launcher holds the buffers too, so that a snapshot outlives this worker."""
        return self._pool[0].buffer in self._borrowed

    @property
    def buffers(self) -> list[SnapshotBuffer]:
        """The memory behind the staging buffers."""
        return [each.buffer for each in self._pool]

    def reserve(self, size: int, gpu: torch.device | None) -> None:
        """Make the buffers ready for snapshots of this size, in the background."""
        with self._lock:
            if size > self._fitted_size + _SIZE_STEP and not self._has_spilled:
                self._shrink_to_fit(size)
                self._fitted_size = size
                if not self._watcher.ident:
                    self._watcher.start()
            for each in self._pool:
                if not each.fits(size, gpu):
                    each.is_awaited.clear()
                    each.allocation = self._allocator.submit(each.grow, size, gpu)
                    self.pending_allocations.add(each.allocation)
                    each.allocation.add_done_callback(self.pending_allocations.discard)

    def acquire(self, size: int, gpu: torch.device | None) -> StagingBuffer:
        """Wait for a buffer of at least this size. The save keeps it until `release`."""
        with self._lock:
            self.reserve(size, gpu)
            chosen = self._in_use = self._pool[0]
        if allocation := chosen.allocation:
            for each in self._pool if not allocation.done() else ():  # it may be second in line
                each.is_awaited.set()
            chosen.allocation = None
            allocation.result()
        return chosen

    def seal(self, target: StagingBuffer, shard: Shard) -> None:
        """Seal a buffer, and tell the launcher, which has its partner copy the shard."""
        target.buffer.seal(shard)
        if self.is_launcher_owned and not shard.destination.manifest.name:
            status = own_status_block()
            status.sealed_rank, status.sealed_serial = shard.rank, shard.id.serial

    def unseal(self, after: int = -1) -> None:
        """Discard the snapshots of later steps, so that the launcher does not use them."""
        for shard, buffer in sealed(self.buffers):
            if shard.id.step > after:
                buffer.unseal()

    def release(self) -> None:
        """End a save's use of its buffer, which the watcher may then free."""
        self._in_use = None

    def rotate(self, *, discard_older: bool) -> None:
        """Let the next save overwrite the older snapshot, once every rank has sealed the newer."""
        with self._lock:
            for older in self._pool[1:] if discard_older else ():  # the disk has a later step
                older.buffer.unseal()
            self._pool.reverse()

    def reset_fallback(self) -> None:
        """Try a full pool again, after a save that was larger than the next ones will be."""
        with self._lock:
            if self._fallback:
                self._close_pool(leave_to_launcher=False)
                self._pool, self._fitted_size, self._has_spilled = self._new_pool(), 0, False

    def close(self, *, leave_to_launcher: bool) -> None:
        """Stop the threads, and free the buffers unless the launcher is to flush a snapshot."""
        self._is_closed.set()
        if self._watcher.ident:
            self._watcher.join()
        self._close_pool(leave_to_launcher=leave_to_launcher)
        self._allocator.shutdown()
        return_buffers(self._borrowed)

    def _watch_memory(self) -> None:
        """Free idle buffers before the kernel would kill the job for them. The next save refits."""
        interval = 0.0
        while not self._is_closed.wait(interval):
            with self._lock:
                held, available = self._measure()
                if held > _SIZE_STEP and memory_limit.is_under_pressure(held, available):
                    self._free([each for each in self._pool if each is not self._in_use])
                    self._fitted_size, self._min_available = 0, min(self._min_available, available)
                elif self._min_available < sys.maxsize:  # the script's peak may go on rising
                    self._min_available = min(self._min_available, available)
            spare = (available - held) * memory_limit.ranks_on_node()
            seconds = spare / _FILL_BYTES_PER_SECOND if held else _MAX_POLL_SECONDS
            interval = min(max(seconds, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)

    def _measure(self) -> tuple[int, int]:
        """Return the bytes in this rank's buffers, and those available to it without them."""
        held = 0 if self._has_spilled else sum(b.size_in_memory() for b in self.buffers)
        return held, memory_limit.snapshot_budget(held, self._cgroup)

    def _new_pool(self) -> list[StagingBuffer]:
        # Without a launcher nobody could use a snapshot after our death, so one buffer will do.
        buffers = self._borrowed or [SnapshotBuffer()]
        # One that is sealed holds the snapshot that this worker resumes from, and is used last.
        return [StagingBuffer(each) for each in sorted(buffers, key=lambda b: bool(b.shard()))]

    def _close_pool(self, *, leave_to_launcher: bool) -> None:
        self._unmap(self._pool)
        for buffer in self.buffers:
            if buffer not in self._borrowed:
                os.close(buffer.descriptor)
            elif not leave_to_launcher:
                buffer.free()

    def _unmap(self, buffers: list[StagingBuffer]) -> None:
        for each in buffers:
            each.is_awaited.set()
        for each in buffers:  # after any `grow` that is queued
            self._allocator.submit(each.unmap).result()

    def _free(self, buffers: list[StagingBuffer]) -> None:
        self._unmap(buffers)
        for each in buffers:
            each.buffer.free()

    def _shrink_to_fit(self, size: int) -> None:
        """Fall back to one buffer, or to a file, if the pool does not fit in memory."""
        fitting = memory_limit.buffers_that_fit(size, min(self._measure()[1], self._min_available))
        if fitting >= len(self._pool):
            return
        if fitting > 0:
            fallback = "keeping one snapshot in memory instead of two"
            dropped, self._pool = self._pool[1:], self._pool[:1]
        else:
            directory = self._spill_directory
            fallback = f"staging saves in a file under {directory}, with no snapshots in memory"
            with tempfile.TemporaryFile(dir=directory) as file:
                spilled = StagingBuffer(SnapshotBuffer(os.dup(file.fileno())))
            dropped, self._pool, self._has_spilled = self._pool, [spilled], True
        self._free(dropped)
        if fallback != self._fallback:
            log.warning("memory is short for snapshots of %d MiB a rank; %s", size >> 20, fallback)
        self._fallback = fallback


def await_peer_copy(is_awaited: threading.Event) -> None:
    """Keep the next snapshot from replacing the older one before this one has its copy."""
    status = own_status_block()
    while status.has_partner and status.copied_serial != status.sealed_serial:
        if is_awaited.wait(_PEER_POLL_SECONDS):
            return


class CopyPlan:
    """Says which chunks of a save plan are copied when. It is kept, to keep `step()` short."""

    def __init__(self, plan: SavePlan, *, at_once: bool) -> None:
        self.save_plan, metas = plan, plan.metas
        # These are indices of tensors.
        self.deferred = {n for n, meta in enumerate(metas) if meta.waits_for_optimizer}
        if at_once or plan.size < _MIN_DEFERRED_BYTES:
            self.deferred = set()
        self.deferred_flat = [index for index in self.deferred if metas[index].is_flat]
        self.deferred_other = [index for index in self.deferred if not metas[index].is_flat]
        self.replicated = set(plan.replicated)
        # To learn that one is unchanged takes a third of the time of a copy and a checksum.
        self.frozen = {n for n, m in enumerate(metas) if m.is_frozen and m.device.type == "cpu"}

        self.gpus = {meta.device for meta in metas if meta.device.type == "cuda"}
        on_cpu = any(m.waits_for_optimizer and m.shape and m.device.type == "cpu" for m in metas)
        self.is_on_gpus = bool(self.gpus) and not on_cpu
        self.reads_offloaded_at_once = on_cpu and not self.deferred

        self.slices = [(item.chunk.tensor, item.slices) for item in plan.write_items]
        # These are indices of write items.
        self.now: list[int] = []
        self.later: dict[str, list[int]] = defaultdict(list)  # by file
        self.sampled: dict[Any, list[int]] = defaultdict(list)  # by device and dtype
        for index, (chunk, file, *_) in enumerate(plan.write_items):
            meta, is_deferred = metas[chunk.tensor], chunk.tensor in self.deferred
            (self.later[file] if is_deferred else self.now).append(index)
            if is_deferred and chunk.nbytes and (meta.is_parameter or meta.shape):  # no step count
                self.sampled[meta.device, meta.dtype].append(index)
        self.sampled_sizes = [
            [plan.write_items[index].chunk.sizes for index in group]
            for group in self.sampled.values()
        ]


class StagingJob:
    """Copies one snapshot into a staging buffer.

    The main thread makes it, which starts the copy, and the copier thread calls `finish` and
    `require_finite`. `compare` asks for the digests that show whether replicas are still equal.
    """

    def __init__(
        self,
        copy_plan: CopyPlan,
        destination: StagingBuffer,
        tensors: list[AnyTensor],
        shards: list[torch.Tensor],
        losses: LossReader,
        side_streams: SideStreams,
        *,
        compare: bool,
    ) -> None:
        self._plan = plan = copy_plan
        self.destination, self.save_plan = destination, plan.save_plan
        self._progress = threading.Condition()
        self._staged_files: set[str] = set()
        self._copied = threading.Event()
        self._shards, self._compare = shards, compare
        self._to_fingerprint = plan.frozen | plan.replicated if compare else plan.frozen
        self._sources = [shards[n][slices] if slices else shards[n] for n, slices in plan.slices]
        self._old_fingerprints, destination.fingerprints = destination.fingerprints, {}
        if plan.reads_offloaded_at_once:  # it may still be on its way from the GPU
            self._await_gpus()
        self._timing_events = [_record_timing_events(plan.gpus)]
        self._fingerprints = fingerprints(shards, self._to_fingerprint - plan.deferred)
        self._copy(plan.now)
        # A DTensor has a version of its own, and a flat shard only that of its local tensor.
        self._watched = [
            *map(tensors.__getitem__, plan.deferred_other),
            *map(shards.__getitem__, plan.deferred_flat),
        ]
        self._versions = list(map(version_of, self._watched))
        self._samples = self._sample(self._sources)
        self._timing_events.append(_record_timing_events(plan.gpus))
        self._find_bad_losses = losses.find_non_finite_later()
        self._bad_losses: NonFiniteStreak | None = None
        self._on_side_streams = side_streams.after_this_step(plan.gpus | losses.gpus)
        self._awaited_at: float | None = None
        self._step_ended_at = 0.0  # on the GPUs, which may be far behind
        self.is_on_gpus = plan.is_on_gpus
        self.seconds_lost = 0.0  # to training on GPUs, after step() has returned

    @property
    def seconds_worked(self) -> float:
        """The time since the GPUs finished the step that is being saved."""
        return time.monotonic() - self._step_ended_at

    def await_copy(self) -> None:
        """Block the main thread until the deferred tensors may change again."""
        if self._plan.deferred:
            self._awaited_at = self._awaited_at or time.monotonic()
            self._copied.wait()

    def await_file(self, name: str) -> None:
        """Block a writer thread until that file is staged, or the copy has failed."""
        with self._progress:
            self._progress.wait_for(lambda: name in self._staged_files)

    def finish(self) -> ReplicaDigests:
        """Copy the deferred tensors, check that none has changed, and return the digests."""
        plan = self._plan
        try:
            with self._on_side_streams():
                self._step_ended_at = time.monotonic()
                # Held, or `weight.data = ...` in the script would free what is being read.
                storages = list(map(torch.Tensor.untyped_storage, self._sources))
                self._fingerprints |= fingerprints(self._shards, plan.frozen & plan.deferred)
                for name in self.save_plan.extents:
                    self._copy(plan.later.get(name, []))
                    self._await_gpus()
                    self._mark_staged([name])
                remaining = self._to_fingerprint - self._fingerprints.keys()
                self._fingerprints |= fingerprints(self._shards, remaining)
                storages += map(torch.Tensor.untyped_storage, self._sources)
                samples = self._sample(self._sources)
                self._await_gpus()
                storages.clear()
                versions = list(map(version_of, self._watched))
                self._release_sources()
                self._measure_time_lost()
                self._require_unchanged(versions, samples)
                self._bad_losses = self._find_bad_losses()
                replicated = self.save_plan.replicated if self._compare else {}
                digests = digest_replicas(self.save_plan.metas, replicated, self._fingerprints)
        finally:
            self._release_sources()
        self.destination.fingerprints = {n: str(self._fingerprints[n]) for n in plan.frozen}
        return digests

    def require_finite(self, step: int, *, is_loss_applied: bool) -> None:
        """Raise if the staged model or optimizer state, or the applied loss, is not finite."""
        metas, skipped = self.save_plan.metas, self._already_staged()
        staged = zip(self.save_plan.write_items, self.destination.tensors, strict=True)
        culprits = non_finite_fqns(
            (metas[chunk.tensor].fqn, tensor)
            for (chunk, *_), tensor in staged
            if metas[chunk.tensor].must_be_finite and chunk.tensor not in skipped
        )
        since, until = self._bad_losses or (None, None)
        if culprits or (is_loss_applied and until == step):
            raise NonFiniteError(culprits[0] if culprits else "the loss", step, since)

    def _already_staged(self) -> set[int]:
        """Return the frozen tensors that the buffer still holds from an earlier save."""
        return {n for n, old in self._old_fingerprints.items() if old == self._fingerprints.get(n)}

    def _copy(self, indices: list[int]) -> None:
        items, skipped = self.save_plan.write_items, self._already_staged()
        indices = [index for index in indices if items[index].chunk.tensor not in skipped]
        for file in {items[index].file for index in indices}:
            self.destination.checksums.pop(file, None)
        if targets := [self.destination.tensors[index] for index in indices]:
            with torch.inference_mode():  # in one call, which does not fight for the GIL
                foreach_copy(targets, [self._sources[i] for i in indices], non_blocking=True)

    def _await_gpus(self) -> None:
        for gpu in self._plan.gpus:
            torch.cuda.current_stream(gpu).synchronize()

    def _release_sources(self) -> None:
        """Drop all references to the script's tensors, and wake every thread that waits."""
        self._shards, self._sources, self._watched = [], [], []
        self._copied.set()
        self._mark_staged(self.save_plan.extents)

    def _mark_staged(self, files: Iterable[str]) -> None:
        with self._progress:
            self._staged_files.update(files)
            self._progress.notify_all()

    def _measure_time_lost(self) -> None:
        now = time.monotonic()
        # A wait for the GPU to finish its own work loses nothing.
        waited = now - max(self._awaited_at or now, self._step_ended_at)
        copies = (start.elapsed_time(end) for start, end in zip(*self._timing_events, strict=True))
        self.seconds_lost = waited + max(copies, default=0) / 1000

    def _sample(self, chunks: list[torch.Tensor]) -> list[torch.Tensor]:
        groups = zip(self._plan.sampled.values(), self._plan.sampled_sizes, strict=True)
        return [_sample_diagonals([chunks[n] for n in group], sizes) for group, sizes in groups]

    def _require_unchanged(self, versions: list[int], samples: list[torch.Tensor]) -> None:
        """Raise if a deferred tensor's version or samples differ from those taken in `step()`."""
        metas, plan = self.save_plan.metas, self._plan
        watched = [*plan.deferred_other, *plan.deferred_flat]
        for index, before, after in zip(watched, self._versions, versions, strict=True):
            if before != after:
                raise TensorMutatedError(metas[index].fqn)
        # The sources show a change that has lasted, and the copies one that has been undone.
        all_samples = self._samples, samples, self._sample(self.destination.tensors)
        for group, *taken in zip(plan.sampled.values(), *all_samples, strict=True):
            first, *later = (rows.cpu() for rows in taken)
            differs = (torch.stack(later) != first).any(2).any(0)
            if changed := differs.nonzero().flatten().tolist():
                chunk = self.save_plan.write_items[group[changed[0]]].chunk
                raise TensorMutatedError(metas[chunk.tensor].fqn)


def _record_timing_events(gpus: Collection[torch.device]) -> list[torch.cuda.Event]:
    events = [torch.cuda.Event(enable_timing=True) for _ in gpus]
    for gpu, event in zip(gpus, events, strict=True):
        event.record(torch.cuda.current_stream(gpu))
    return events


def _sample_diagonals(tensors: Sequence[torch.Tensor], sizes: Sequence[Shape]) -> torch.Tensor:
    """Return a row of bytes from each tensor's diagonal, to notice writes that leave its version.

    The tensors have one dtype and one device, and none is empty.
    """
    steps = list(map(_diagonal_step, sizes, map(torch.Tensor.stride, tensors)))
    if not tensors[0].is_cpu:
        pairs = zip(tensors, steps, strict=True)
        rows = [tensor.as_strided((_SAMPLES_PER_CHUNK,), (step,)) for tensor, step in pairs]
        return torch.cat(rows).view(torch.uint8).view(len(rows), -1)
    # By address, in one call: a view of each would take a third of the stall in step().
    width = tensors[0].element_size()
    starts = numpy.array(list(map(torch.Tensor.data_ptr, tensors)))
    elements = starts[:, None] + numpy.outer(steps, numpy.arange(_SAMPLES_PER_CHUNK) * width)
    low, high = int(elements.min()), int(elements.max()) + width
    interface = {"version": 3, "data": (low, True), "shape": (high - low,), "typestr": "|u1"}
    memory = numpy.asarray(SimpleNamespace(__array_interface__=interface))
    found = memory[elements[..., None] + (numpy.arange(width) - low)]
    return torch.from_numpy(found.reshape(len(tensors), -1))


@functools.lru_cache(4096)
def _diagonal_step(sizes: Shape, strides: Shape) -> int:
    pairs = zip(sizes, strides, strict=True)
    return sum((size - 1) // (_SAMPLES_PER_CHUNK - 1) * stride for size, stride in pairs)
