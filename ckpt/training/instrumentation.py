"""Observes the training loop through hooks, and reports its progress.

`OptimizerStepHook` and `CallOrderChecker` learn what a save must hold to be exact. `Heartbeat` and
`CommWaitTimer` inform the launcher's detectors, and `WorkerReporter` writes to the run record.
"""

import functools
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import optimizer as optimizers
from torch.utils.hooks import RemovableHandle

from ckpt.ipc import WorkerActivity, own_status_block
from ckpt.runs.job_context import CurrentRun
from ckpt.training.dcp_format import RestoreHints
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import RESERVED_NAME
from ckpt.training.torch_internals import current_backward_pass, queue_callback, version_of
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import CheckpointInfo

_NO_BACKWARD_PASS = -1
_START_GATE_POLL_SECONDS = 0.002

_UPDATE_AFTER_STEP = (
    "an optimizer has stepped after step(), with no backward pass in between, so a resumed run may "
    "drop that update; call step() last in each iteration"
)
_SCHEDULER_AFTER_STEP = (
    "{name!r} has stepped after step(), before any backward pass, so a resumed run may drop that "
    "step of the schedule; call step() last in each iteration"
)
_SAVE_BEFORE_STEP = (
    "{name} holds an update that step() has not counted yet, so a run that resumes from it makes "
    "that update twice; call step() before save(), and before leaving the loop"
)
_SAVE_BEFORE_BATCH = (
    "{name} counts a batch that no step() has followed yet, so a run that resumes from it skips "
    "the rest of that iteration; call save() right after step()"
)


class WorkerReporter:
    """Logs the workers' events and adds them to the run record. Only rank 0's does anything."""

    def __init__(self, config: Config, rank: int) -> None:
        self.run = CurrentRun(config, create=False) if rank == 0 else None

    def warn(self, warning: str) -> None:
        """Report a problem that does not stop the run."""
        if self.run:
            log.warning("%s", warning)
            self.run.emit(Kind.TROUBLE, warning)

    def first_step(self, step: int) -> None:
        """Report that training has finished its first step since it began or resumed."""
        if self.run:
            self.run.emit(Kind.TRAINING, f"finished step {step}", payloads=[CheckpointInfo(step)])

    def checkpoint(self, kind: Kind, reason: str, step: int, directory: Path) -> None:
        """Report that `step` has been saved or restored."""
        if self.run:
            own_status_block().saved_step = step
            log.info("%s", reason)
            self.run.emit(kind, reason, payloads=[CheckpointInfo(step, one_line(str(directory)))])


class Heartbeat:
    """Publishes this rank's step, step time and phase in the status block for its launcher."""

    def __init__(self, flops_per_step: float, world_size: int) -> None:
        self._status = status = own_status_block()
        status.activity, status.steps = WorkerActivity.TRAINING, 0
        status.flops_per_step = flops_per_step
        if flops_per_step and torch.cuda.is_initialized():
            status.write("device", torch.cuda.get_device_name())
        # Only a launcher compares ranks.
        self._timer = comm_wait_timer() if status.pid and world_size > 1 else None
        self._hooks: list[RemovableHandle] = []
        self._first_step_at = self._waited_before = self._seconds_saving = 0.0

    def watch(self, modules: Iterable[torch.nn.Module]) -> None:
        """Count the waits at the end of these modules' backward passes as waits, not as work."""
        if self._timer:
            self._hooks += self._timer.watch_backward(modules)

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
        """Block until the launcher has flushed the snapshot that this worker will resume from."""
        with self.during(WorkerActivity.SAVING):
            while self._status.must_wait:
                time.sleep(_START_GATE_POLL_SECONDS)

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

    def watch_backward(self, modules: Iterable[torch.nn.Module]) -> list[RemovableHandle]:
        """Time the callback in which DDP waits for its all-reduces, at the end of each pass."""
        hook = torch.compiler.disable(self._on_gradient)
        ends = [p for module in modules for p in _first_and_last_trained(module.parameters())]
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


class CallOrderChecker:
    """Warns of a loop that calls `step()` or `save()` in the middle of an iteration.

    A checkpoint from there holds an update that its step does not count, or counts one that it does
    not hold. A loop can have good reasons to look like that, so each warning is given only once.
    """

    def __init__(self, objects: Mapping[str, Any], reporter: WorkerReporter) -> None:
        unwrapped = {name: getattr(item, "scheduler", item) for name, item in objects.items()}
        self._schedulers = {n: s for n, s in unwrapped.items() if hasattr(s, "last_epoch")}
        self._reporter = reporter
        self._pending: dict[str, str] = {}  # each warning's template, and the name to fill in
        self._given: set[str] = set()
        self.reset()

    def reset(self) -> None:
        """Start afresh, as training begins or resumes."""
        self._positions = self._scheduler_positions()
        self._is_first = True
        self._had_backward = self._has_backward = False  # in the last iteration, and in this one

    def on_backward(self) -> None:
        """Check whether a scheduler has stepped since `step()`."""
        if not self._has_backward and self._schedulers:
            for name, position in self._scheduler_positions().items():
                if position == self._positions[name]:
                    continue
                if self._is_first:  # this loop steps it at the top of each iteration
                    del self._schedulers[name]
                else:
                    self._pending[_SCHEDULER_AFTER_STEP] = name
        self._has_backward = True

    def on_update(self) -> None:
        """Check whether this optimizer step belongs to the iteration that `step()` has ended."""
        if self._had_backward and not self._has_backward:
            self._pending[_UPDATE_AFTER_STEP] = ""

    def on_early_save(self, label: str, *, has_updated: bool) -> None:
        """Warn of a save that comes before its iteration's `step()`."""
        self._pending[_SAVE_BEFORE_STEP if has_updated else _SAVE_BEFORE_BATCH] = label
        self._warn()

    def end_epoch(self) -> None:
        """Drop the pending warnings, as what runs between two epochs runs once in any order."""
        self._pending.clear()
        self._positions, self._had_backward = self._scheduler_positions(), False

    def end_iteration(self) -> None:
        """Give the pending warnings."""
        if self._schedulers:
            self._positions = self._scheduler_positions()
        self._had_backward = self._has_backward
        self._has_backward = self._is_first = False
        if self._pending:
            self._warn()

    def _warn(self) -> None:
        for template, name in self._pending.items():
            if template not in self._given:
                self._reporter.warn(template.format(name=name))
        self._given.update(self._pending)
        self._pending.clear()

    def _scheduler_positions(self) -> dict[str, int]:
        return {name: scheduler.last_epoch for name, scheduler in self._schedulers.items()}


@dataclass
class _GradientPolicy:
    """Says what the loop has been seen to do with the applied gradients of one entry of `state`."""

    clears: bool = False
    zeroes: bool = False  # in place, instead of setting them to None
    carries_over: bool = False


class Gradients(NamedTuple):
    """Says which gradients a save must hold."""

    needed: dict[str, torch.Tensor]
    applied: dict[str, bool]  # those left out, and whether a restore must make zeros for each
    is_provisional: bool  # some are needed only until the loop has been seen to clear them


class OptimizerStepHook:
    """Watches backward passes and optimizer steps, to know which gradients a save must hold.

    A gradient is left out only if an optimizer has applied it, nothing has touched it since, and
    the loop has been seen to clear such gradients before its next backward pass.
    """

    def __init__(
        self, state: TrainingState, reporter: WorkerReporter, before_update: Callable[[], None]
    ) -> None:
        self._state, self._before_update = state, before_update
        self._call_order = CallOrderChecker(state.objects, reporter)
        self._has_updated = self._is_loss_applied = False  # in the iteration that is under way
        self.ended_with_update = False  # whether an optimizer stepped in the last iteration
        # By the id of its parameter: each applied gradient, its version at the time, and whether it
        # is another tensor than the one that was applied before
        self._applied: dict[int, tuple[weakref.ref[torch.Tensor], int, bool]] = {}
        # The optimizers that have stepped in this iteration, and in the last
        self._stepped, self._stepped_last = set[int](), set[int]()
        self._policies: dict[str, _GradientPolicy] = defaultdict(_GradientPolicy)
        # FSDP1 wraps a gradient in a new tensor in each backward pass, so only its storage shows
        # whether the loop has dropped it. By parameter: the policy, and the last applied storage.
        flat = {id(p) for module in state.modules.values() for p in module.fsdp.flat_parameters()}
        self._fsdp1_policies: dict[int, _GradientPolicy] = {}
        self._fsdp1_storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._hooks = [
            optimizers.register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            optimizers.register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
        ]
        for name, parameters in state.trained_parameters().items():
            # Those that exist already are left from a warm-up, or from the capture of a CUDA graph.
            self._mark_applied(parameters.values())
            policy = self._policies[name]
            self._fsdp1_policies |= dict.fromkeys(flat & set(map(id, parameters.values())), policy)
            policy.clears = any(p.grad is not None for p in parameters.values())
            hook = torch.compiler.disable(functools.partial(self._on_gradient, policy))
            watched = _first_and_last_trained(parameters.values())
            self._hooks += [p.register_post_accumulate_grad_hook(hook) for p in watched]

    def end_iteration(self) -> bool:
        """End an iteration, and return whether its loss has surely reached the weights."""
        is_applied = self._is_loss_applied or not self._state.optimizers
        self.ended_with_update = self._has_updated
        if self._stepped or self._stepped_last:
            self._stepped, self._stepped_last = set(), self._stepped
        self._has_updated = self._is_loss_applied = False
        self._call_order.end_iteration()
        return is_applied

    def end_epoch(self) -> None:
        """Accept an update that no `step()` follows, since the data position accounts for it."""
        self._has_updated = False
        self._call_order.end_epoch()

    def check_save(self, label: str, *, is_mid_batch: bool) -> None:
        """Warn if a save now would come in the middle of an iteration."""
        if self._has_updated or is_mid_batch:
            self._call_order.on_early_save(label, has_updated=self._has_updated)

    def have_all_stepped(self) -> bool:
        """Return whether each optimizer has stepped in the iteration that has just ended."""
        keys = (_optimizer_key(each.optimizer) for each in self._state.optimizers.values())
        return self.ended_with_update and self._stepped_last.issuperset(keys)

    def gradients(self, *, assume_cleared: bool = False) -> Gradients:
        """Return the gradients that a save must hold, and those that it can leave out."""
        needed, applied, is_provisional = {}, {}, False
        for name, parameters in self._state.trained_parameters().items():
            policy = self._policies[name]
            for key, parameter in parameters.items():
                if (gradient := parameter.grad) is None:
                    continue
                is_applied = self._changes_since_applied(parameter, gradient) == 0
                if policy.carries_over or not is_applied or gradient.is_sparse:  # zeros are dense
                    needed[key] = gradient
                elif policy.zeroes and not _is_like_its_parameter(gradient, parameter):
                    needed[key] = gradient  # a restore could not make its zeros
                elif policy.clears or assume_cleared or self._applied[id(parameter)][2]:
                    applied[key] = policy.zeroes
                else:
                    needed[key], is_provisional = gradient, True
        return Gradients(needed, applied, is_provisional)

    def policies(self) -> dict[str, tuple[bool, ...]]:
        """Return what the loop has been seen to do with its gradients, for a checkpoint."""
        return {name: astuple(policy) for name, policy in self._policies.items()}

    def restore(
        self, state_dict: Mapping[str, Any], hints: RestoreHints, policies: dict[str, Any]
    ) -> None:
        """Give the parameters their saved gradients, and adopt the saved `policies`."""
        for name, flags in policies.items():
            own = vars(self._policies[name])
            own.update({field: own[field] or flag for field, flag in zip(own, flags, strict=True)})
        saved = state_dict.get(RESERVED_NAME, {})
        for parameters in self._state.trained_parameters().values():
            for key, parameter in parameters.items():
                if is_lazy(parameter) or not (saved or hints.applied is not None):
                    continue  # format 1 has all of the optimizers' gradients, or says nothing
                if key not in (applied := hints.applied or {}):
                    parameter.grad = saved.get(key, {}).get("grad")
                elif applied[key] and parameter.grad is None:
                    # An optimizer skips a parameter without a gradient, but not one with zeros.
                    parameter.grad = torch.zeros_like(parameter)
        self._has_updated = False
        self._call_order.reset()

    def close(self) -> None:
        """Remove the hooks."""
        for hook in self._hooks:
            hook.remove()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._has_updated = True
        self._stepped.add(_optimizer_key(optimizer))
        # GradScaler may skip a fused optimizer's step from within.
        self._is_loss_applied = not (self._state.has_scaler or hasattr(optimizer, "found_inf"))
        self._before_update()

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._call_order.on_update()
        self._mark_applied(p for group in optimizer.param_groups for p in group["params"])

    def _on_gradient(self, policy: _GradientPolicy, parameter: torch.Tensor) -> None:
        self._call_order.on_backward()
        if id(parameter) in self._applied and id(parameter) not in self._fsdp1_policies:
            # Adding this pass's gradient was one change. Zeroing it before was another.
            changes = self._changes_since_applied(parameter, parameter.grad)
            policy.carries_over |= changes == 1
            policy.clears |= changes != 1
            policy.zeroes |= changes is not None
            del self._applied[id(parameter)]

    def _mark_applied(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                old = self._applied.get(id(parameter))
                is_new = old is not None and old[0]() is not gradient
                self._applied[id(parameter)] = weakref.ref(gradient), _version(gradient), is_new
                if id(parameter) in self._fsdp1_policies:
                    self._compare_storage(id(parameter), gradient.untyped_storage())

    def _compare_storage(self, key: int, storage: torch.UntypedStorage) -> None:
        """Learn an FSDP1 policy. Gradients that the loop zeroes in place count as carried over."""
        if old := self._fsdp1_storages.get(key):
            policy = self._fsdp1_policies[key]
            policy.carries_over |= old() is storage
            policy.clears |= old() is not storage
        self._fsdp1_storages[key] = weakref.ref(storage)

    def _changes_since_applied(self, parameter: torch.Tensor, gradient: Any) -> int | None:
        """Count the in-place changes, or return None if it is not the tensor that was applied."""
        entry = self._applied.get(id(parameter))
        applied = entry and entry[0]()
        if entry is None or applied is None or applied is not gradient:
            return None
        return _version(applied) - entry[1]


def _timestamp(gpu: torch.device | None) -> Any:
    """Record and return a CUDA event or, where that is impossible, the host's time."""
    if gpu is None or not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(gpu))
    return event


def _first_and_last_trained(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the two parameters to hook, since hooks on all would slow a backward pass."""
    trained = [p for p in parameters if p.requires_grad and not is_lazy(p)]
    return trained[:1] + trained[1:][-1:]


def _is_like_its_parameter(gradient: torch.Tensor, parameter: torch.Tensor) -> bool:
    # Under sequence parallelism, for one, a replicated parameter has a partial gradient.
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
        return (gradient.placements, gradient.dtype) == (parameter.placements, parameter.dtype)
    return gradient.dtype == parameter.dtype


def _optimizer_key(optimizer: torch.optim.Optimizer) -> int:
    """Identify an optimizer by its first parameter, which a wrapper shares with what it wraps."""
    return id(next((p for group in optimizer.param_groups for p in group["params"]), None))


def _version(gradient: torch.Tensor) -> int:
    version: int = version_of(gradient)
    if type(gradient) is DTensor:  # FSDP2 adds to the local tensor, which has its own version
        with torch.no_grad():
            version += version_of(gradient.to_local())
    return version
