"""Reports a worker's progress.

`Heartbeat` and `CommWaitTimer` inform the launcher's detectors, and `WorkerReporter` adds to the
run record.
"""

import functools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from ckpt import transfer
from ckpt.ipc import LOSS_BUCKETS, LossBucket, WorkerActivity, await_release, own_status_block
from ckpt.runs.job_context import EVENTS_PREFIX, CurrentRun, job_variable
from ckpt.runs.job_key import given_secret
from ckpt.training.torch_internals import current_backward_pass, queue_callback
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import CheckpointInfo, Payload, to_attributes

_NO_BACKWARD_PASS = -1
_LOSS_BUCKET_SECONDS = 0.1  # so that the ring outlasts several of the launcher's reports


class WorkerReporter:
    """Logs the workers' events and adds them to the run record. Only rank 0's does anything."""

    def __init__(self, config: Config, rank: int) -> None:
        self.run = CurrentRun(config, create=False) if rank == 0 else None
        self._leader = os.environ.get(job_variable(EVENTS_PREFIX), "")

    def warn(self, warning: str, cause: Cause | None = None, *payloads: Payload) -> None:
        """Report a problem that does not stop the run."""
        if self.run:
            log.warning("%s", warning)
            self._emit(Kind.TROUBLE, warning, *payloads, cause=cause)

    def first_step(self, step: int) -> None:
        """Report that training has finished its first step since it began or resumed."""
        self._emit(Kind.TRAINING, f"finished step {step}", CheckpointInfo(step))

    def checkpoint(self, kind: Kind, reason: str, step: int, directory: Path | None = None) -> None:
        """Report that `step` has been saved or restored."""
        if self.run:
            own_status_block().saved_step = step
            log.info("%s", reason)
            where = one_line(str(directory)) if directory else None
            self._emit(kind, reason, CheckpointInfo(step, where))

    def rolled_back(self, step: int, directory: Path) -> None:
        """Report that the script has taken the run back to `step`."""
        info = CheckpointInfo(step, one_line(str(directory)), by_hand=1)
        self._emit(Kind.RESTORED, f"the script took the run back to step {step}", info)

    def restored_from_memory(self, step: int) -> None:
        """Report that `step`, which may not be on disk, has been restored from a snapshot."""
        if self.run:
            log.info("%s", reason := f"restored step {step} from memory")
            self._emit(Kind.RESTORED, reason, CheckpointInfo(step))

    def _emit(
        self, kind: Kind, reason: str, *payloads: Payload, cause: Cause | None = None
    ) -> None:
        """Have the leader record an event. Without one, or once it is lost, write it directly."""
        if not self.run:
            return
        if self._leader:
            text, fields = one_line(reason), to_attributes(*payloads)
            event = Event(kind=kind, cause=cause, reason=text, attributes=fields)
            endpoint = msgspec.json.decode(self._leader, type=transfer.HostAndPort)
            with suppress(OSError), transfer.Connection.to(endpoint, given_secret()) as leader:
                leader.call(transfer.Record(event))
                return
            self._leader = ""
        self.run.emit(kind, reason, cause, payloads)


class Heartbeat:
    """Publishes this rank's step, step time, loss and phase in the status block."""

    def __init__(self, flops_per_step: float, world_size: int) -> None:
        self._status = status = own_status_block()
        status.steps, status.total_steps, status.flops_per_step = 0, 0, flops_per_step
        if flops_per_step and torch.cuda.is_initialized():
            status.write("device", torch.cuda.get_device_name())
        # Only a launcher compares ranks.
        self._timer = comm_wait_timer() if status.pid and world_size > 1 else None
        self._hooks: list[RemovableHandle] = []
        self._first_step_at = self._waited_before = self._seconds_saving = 0.0
        self._bucket, self._bucket_ends = LossBucket(), 0.0

    def watch(self, modules: Iterable[torch.nn.Module]) -> None:
        """Count the waits at the end of these modules' backward passes as waits, not as work."""
        if self._timer:
            self._hooks += self._timer.watch_backward(module.parameters() for module in modules)

    def step(self, step: int) -> None:
        """Publish a finished step."""
        status, now = self._status, time.perf_counter()
        waited = self._timer.total() if self._timer else 0.0
        if not status.steps:
            self._first_step_at, self._waited_before, self._seconds_saving = now, waited, 0.0
        status.seconds, status.waited = now - self._first_step_at, waited - self._waited_before
        status.step, status.stepped_at, status.saving = step, time.time(), self._seconds_saving
        status.steps += 1
        status.heartbeat_count += 1

    def expect_steps(self, total: int | None) -> None:
        """Publish the step at which training will end, if it is known."""
        self._status.total_steps = total or 0

    def loss(self, step: int, loss: float) -> None:
        """Publish a step's loss. Quick steps share a bucket, which keeps their peak."""
        status, bucket, now = self._status, self._bucket, time.monotonic()
        status.loss = loss
        if is_new := now >= self._bucket_ends or step <= bucket.last:
            bucket = self._bucket = status.loss_buckets[status.loss_bucket_count % LOSS_BUCKETS]
            bucket.first, bucket.finite, bucket.mean, bucket.peak = step, 0, 0, -math.inf
            self._bucket_ends = now + _LOSS_BUCKET_SECONDS
        if math.isfinite(loss):
            bucket.finite = count = bucket.finite + 1
            bucket.mean += loss / count - bucket.mean / count
        if not -math.inf < loss <= bucket.peak:
            bucket.peak = loss if math.isfinite(loss) else math.inf
        bucket.last = step
        if is_new:  # only now may the launcher read it
            status.loss_bucket_count += 1

    @contextmanager
    def during(self, phase: WorkerActivity) -> Iterator[None]:
        """Publish a phase that has a longer hang timeout, and does not make a rank a straggler."""
        status, before, began = self._status, self._status.activity, time.perf_counter()
        status.heartbeat_count += 1
        if WorkerActivity(before).has_checkpointer:
            status.activity = max(before, phase)
        try:
            with self._timer or nullcontext():
                yield
        finally:
            status.heartbeat_count += 1
            if phase is WorkerActivity.SAVING and before != WorkerActivity.SAVING:
                self._seconds_saving += time.perf_counter() - began
            if WorkerActivity(status.activity).has_checkpointer:
                status.activity = before

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Publish a named stretch without steps, such as an evaluation."""
        self._status.write("phase", name)
        with self.during(WorkerActivity.PHASE):
            yield

    def await_launcher(self) -> None:
        """Block until the launcher has recorded this start, and lets the worker restore."""
        with self.during(WorkerActivity.SAVING):
            await_release()

    def close(self) -> None:
        """Remove the hooks, and tell the launcher to expect no more steps."""
        for hook in self._hooks:
            hook.remove()
        self._status.activity = max(self._status.activity, WorkerActivity.CLOSED)


def report_progress() -> None:
    """Show the launcher that this rank is not hung, although it has finished no step."""
    own_status_block().heartbeat_count += 1


class CommWaitTimer:
    """Sums the time that this rank waits for the others, as a context manager around each wait.

    Nested waits count once. On a GPU they are timed by events, which are read once they are done.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._depth = 0
        self._began: Any = None
        self._event_pairs: deque[tuple[Any, Any]] = deque()
        self._watched_pass = _NO_BACKWARD_PASS
        self.is_watching = False  # a model's backward passes
        self._gpu: torch.device | None = None  # the host's clock counts until this is known

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._began = _timestamp(self._gpu)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        began, ended = self._began, _timestamp(self._gpu)
        if isinstance(began, float) and isinstance(ended, float):
            self._seconds += ended - began
        elif not (isinstance(began, float) or isinstance(ended, float)):
            self._event_pairs.append((began, ended))

    def total(self) -> float:
        """Return the seconds waited so far, without blocking on the GPU."""
        while self._event_pairs and self._event_pairs[0][1].query():
            began, ended = self._event_pairs.popleft()
            if began.device == ended.device:
                self._seconds += began.elapsed_time(ended) / 1000
        return self._seconds

    def watch_backward(self, models: Iterable[Iterable[torch.Tensor]]) -> list[RemovableHandle]:
        """Time the callback in which DDP waits for its all-reduces, at the end of each pass."""
        hook = torch.compiler.disable(self._on_gradient)
        ends = [p for parameters in models for p in first_and_last_trained(parameters)]
        self.is_watching = True
        # If all weights are offloaded to the CPU, use the current GPU.
        self._gpu = next((p.device for p in ends if p.is_cuda), torch.device("cuda"))
        return [parameter.register_post_accumulate_grad_hook(hook) for parameter in ends]

    def _on_gradient(self, _parameter: torch.Tensor) -> None:
        def before_the_others() -> None:
            self.__enter__()
            queue_callback(self.__exit__)

        # In a pipeline, FSDP calls this hook by hand, outside any pass.
        if (current := current_backward_pass()) not in (_NO_BACKWARD_PASS, self._watched_pass):
            self._watched_pass = current
            queue_callback(before_the_others)


@functools.cache
def comm_wait_timer() -> CommWaitTimer:
    """Return this process's timer, patching `Work.wait` and DDP's buffer broadcast to use it."""
    timer = CommWaitTimer()

    def timed(wait: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wait)
        def wait_timed(*arguments: Any, **options: Any) -> Any:
            if threading.current_thread() is not threading.main_thread():
                return wait(*arguments, **options)
            with timer:
                return wait(*arguments, **options)

        return wait_timed

    for owner, name in ((dist.Work, "wait"), (dist, "_broadcast_coalesced")):
        setattr(owner, name, timed(getattr(owner, name)))
    return timer


def _timestamp(gpu: torch.device | None) -> Any:
    """Record and return a CUDA event or, where that is impossible, the host's time."""
    if gpu is None or not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(gpu))
    return event


def first_and_last_trained(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the two parameters to hook, since hooks on all would slow a backward pass."""
    trained = [p for p in parameters if p.requires_grad and not is_lazy(p)]
    return trained[:1] + trained[1:][-1:]
