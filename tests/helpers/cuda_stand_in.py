"""A simulated GPU: a stand-in for `torch.cuda` whose copies to the host land as late as they may.

To Resurge's code every tensor that torch has allocated seems to be on the GPU, while torch itself
goes on computing on the CPU. A missing synchronization shows as wrong bytes, and each wait for the
GPU is recorded with its thread. It proves nothing about CUDA itself.
"""

import os
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from ckpt.training.save import staging


class Stream:
    """Queues copies, and makes them only when it is synchronized."""

    def __init__(self, gpu, *, is_default):
        self.gpu, self.is_default, self.copies = gpu, is_default, []

    def synchronize(self, count=None):
        self.gpu.waits.append(threading.current_thread())
        with self.gpu.lock:
            for copy in self.copies[:count]:
                while copy:
                    target, source = copy.pop()
                    with torch.inference_mode():
                        target.copy_(source)

    def record_event(self):
        (event := Event()).record(self)
        return event


class Event:
    def __init__(self, enable_timing=False):
        self.device = None

    def record(self, stream):
        self.stream, self.count, self.device = stream, len(stream.copies), stream.gpu.device

    def synchronize(self):
        self.stream.synchronize(self.count)

    def query(self):
        return True

    def elapsed_time(self, _end):
        return 0.0


class SimulatedGpu:
    """Patches torch to simulate cuda:3. A thread's device is cuda:0 until it sets another."""

    def __init__(self, patch):
        self.device, self.lock = torch.device("cuda", 3), threading.Lock()
        self.waits = []  # the thread of each wait for the GPU
        self.pinned_by = []  # the thread of each cudaHostRegister
        self.streams = []  # the side streams
        self.used = set()  # the devices that would have a context
        self.pinned, self.rng_states = {}, {}
        self._thread, self._default = threading.local(), Stream(self, is_default=True)
        runtime = SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self._unpin)
        replacements = {
            "is_initialized": lambda: True,
            "is_available": lambda: True,
            "is_current_stream_capturing": lambda: False,
            "set_device": lambda device: setattr(self._thread, "index", device.index),
            "current_stream": self._current_stream,
            "stream": self._on_stream,
            "Stream": self._new_stream,
            "Event": Event,
            "cudart": lambda: runtime,
            "get_rng_state": lambda device: self.rng_states.setdefault(
                self._use(device), _random_rng_state()
            ),
            "set_rng_state": lambda state, device: self.rng_states.update(
                {self._use(device): state}
            ),
        }
        for name, replacement in replacements.items():
            patch.setattr(
                torch.cuda, name, _only_for_resurge(replacement, getattr(torch.cuda, name))
            )
        patch.setattr(staging, "foreach_copy", self._copy)
        self._patch_tensors(patch)

    def _patch_tensors(self, patch):
        def patch_attribute(name, on_gpu):
            real = getattr(torch.Tensor, name).__get__
            seen = _only_for_resurge(lambda t: on_gpu if _is_on_gpu(t) else real(t), real)
            patch.setattr(torch.Tensor, name, property(seen), raising=False)

        def patch_read(name, result=lambda value: value):
            real = getattr(torch.Tensor, name)

            def read(tensor):
                if _is_on_gpu(tensor):
                    self._current_stream(self.device).synchronize()
                return result(real(tensor))

            patch.setattr(torch.Tensor, name, _only_for_resurge(read, real), raising=False)

        def patch_allocation(owner, name):
            real = getattr(owner, name)

            def on_the_cpu(value):
                is_gpu = isinstance(value, torch.device) and value.type == "cuda"
                return "cpu" if is_gpu and self._use(value) is not None else value

            def allocate(*arguments, **options):
                return real(
                    *map(on_the_cpu, arguments), **{k: on_the_cpu(v) for k, v in options.items()}
                )

            patch.setattr(owner, name, _only_for_resurge(allocate, real), raising=False)

        for name, on_gpu in (("device", self.device), ("is_cuda", True), ("is_cpu", False)):
            patch_attribute(name, on_gpu)
        patch_read("cpu", _on_the_host)
        patch_read("item")
        patch_read("tolist")
        patch_allocation(torch.Tensor, "to")
        for name in ("empty", "empty_like", "empty_permuted", "ones"):
            patch_allocation(torch, name)

    def _use(self, device=None):
        index = getattr(device, "index", None)
        self.used.add(index := getattr(self._thread, "index", 0) if index is None else index)
        return index

    def _current_stream(self, device=None):
        self._use(device)
        return getattr(self._thread, "stream", self._default)

    def _new_stream(self, device):
        self._use(device)
        self.streams.append(Stream(self, is_default=False))
        return self.streams[-1]

    @contextmanager
    def _on_stream(self, stream):
        self._thread.stream = stream
        try:
            yield
        finally:
            del self._thread.stream

    def _copy(self, targets, sources, *, non_blocking):
        """Later kernels on the default stream come after its copies. A side stream's do not."""
        stream = self._current_stream(self.device)
        sources = [source.clone() for source in sources] if stream.is_default else sources
        stream.copies.append(list(zip(targets, sources, strict=True)))
        is_pinned = all(
            any(0 <= target.data_ptr() - start < size for start, size in self.pinned.items())
            for target in targets
        )
        if not (non_blocking and is_pinned):
            stream.synchronize()

    def _pin(self, address, size, _flags):
        self._use()
        self.pinned[address] = size
        self.pinned_by.append(threading.current_thread())
        return 0

    def _unpin(self, address):
        self._use()
        del self.pinned[address]


def _only_for_resurge(simulated, real):
    """Return a function that is `simulated` when Resurge calls it, and `real` otherwise."""

    def call(*arguments, **options):
        is_resurge = sys._getframe(1).f_globals.get("__name__", "").startswith("ckpt.")
        return (simulated if is_resurge else real)(*arguments, **options)

    return call


def _is_on_gpu(tensor):
    """Return whether torch allocated it. It cannot resize other memory, as a staging buffer."""
    return tensor.untyped_storage().resizable()


def _on_the_host(tensor):
    raw = tensor.detach().reshape(-1).clone().view(torch.uint8).numpy()
    return torch.from_numpy(raw).view(tensor.dtype).view(tensor.shape)


def _random_rng_state():
    return torch.frombuffer(bytearray(os.urandom(16)), dtype=torch.uint8)
