"""The CUDA calls of a save: a side stream for each GPU, and pinned memory to copy into."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import torch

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
