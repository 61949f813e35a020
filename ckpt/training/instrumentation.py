"""What a worker shows its launcher: that it is getting on, at what pace, and what it is doing.

How long this rank has waited for the others. The rest of its time is its own work.

On a GPU the waits are timed by events on its stream, which are read once they have passed.

Watching backward passes and optimizer steps, to know which gradients a save must hold.

A gradient is left out only if an optimizer has applied it, nothing has touched it since, and the
loop has been seen to clear such gradients before its next backward pass.

Noticing a loop that calls `step()` or `save()` in the middle of an iteration.

A checkpoint from there holds an update that its step does not count, or counts one that it does
not hold. A loop can have good reasons to look like that, so these are warnings, each given once.
"""

import functools
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import optimizer as optimizers
from torch.utils.hooks import RemovableHandle

from ckpt.ipc import WorkerPhase, own_status_block
from ckpt.training.dcp_format import Notes
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import RESERVED_NAME
from ckpt.training.torch_internals import current_backward_pass, queue_callback, version_of

_UPDATE_AFTER_STEP = (
    "an optimizer has stepped after step(), with no backward pass in between, so a resumed run may "
    "drop that update; call step() last in each iteration"
)
_SCHEDULER_AFTER_STEP = (
    "{name!r} has stepped after step(), before any backward pass, so a resumed run may drop that "
    "step of the schedule; call step() last in each iteration"
)
_SAVE_BEFORE_STEP = (
    "{label} holds an update that step() has not counted yet, so a run that resumes from it makes "
    "that update twice; call step() before save(), and before leaving the loop"
)
_SAVE_BEFORE_BATCH = (
    "{label} counts a batch that no step() has followed yet, so a run that resumes from it skips "
    "the rest of that iteration; call save() right after step()"
)


class CallOrderChecker:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        unwrapped = {name: getattr(item, "scheduler", item) for name, item in objects.items()}
        self._schedulers = {n: s for n, s in unwrapped.items() if hasattr(s, "last_epoch")}
        self._found: dict[str, str] = {}  # the warnings that are due, by their template
        self._given: set[str] = set()
        self.begin()

    def begin(self) -> None:
        """Training starts or goes on from a restore."""
        self._positions = self._scheduler_positions()
        self._is_first = True
        self._had_backward = self._has_backward = False

    def note_backward(self) -> None:
        if not self._has_backward and self._schedulers:
            for name, position in self._scheduler_positions().items():
                if position == self._positions[name]:
                    continue
                if self._is_first:  # this loop steps it at the top of each iteration
                    del self._schedulers[name]
                else:
                    self._found[_SCHEDULER_AFTER_STEP] = _SCHEDULER_AFTER_STEP.format(name=name)
        self._has_backward = True

    def note_update(self) -> None:
        if self._had_backward and not self._has_backward:
            self._found[_UPDATE_AFTER_STEP] = _UPDATE_AFTER_STEP

    def note_end_of_epoch(self) -> None:
        """What the script does between two epochs is run exactly once, in any order."""
        self._found.clear()
        self._positions, self._had_backward = self._scheduler_positions(), False

    def end_iteration(self) -> list[str]:
        """Return the warnings that are due."""
        if self._schedulers:
            self._positions = self._scheduler_positions()
        self._had_backward = self._has_backward
        self._has_backward = self._is_first = False
        return self._take() if self._found else []

    def note_save_before_step(self, label: str, *, has_updated: bool) -> list[str]:
        template = _SAVE_BEFORE_STEP if has_updated else _SAVE_BEFORE_BATCH
        self._found[template] = template.format(label=label)
        return self._take()

    def _take(self) -> list[str]:
        due = [text for template, text in self._found.items() if template not in self._given]
        self._given.update(self._found)
        self._found.clear()
        return due

    def _scheduler_positions(self) -> dict[str, int]:
        return {name: scheduler.last_epoch for name, scheduler in self._schedulers.items()}


@dataclass
class _GradientPolicy:
    """What the loop has been seen to do with the applied gradients of one entry of `state`."""

    clears: bool = False
    zeroes: bool = False  # in place, instead of dropping them
    carries_over: bool = False


class Gradients(NamedTuple):
    needed: dict[str, torch.Tensor]
    applied: dict[str, bool]  # as in an outline's notes
    # Some are needed only because it is too early to say whether the loop clears them.
    are_in_doubt: bool


class OptimizerStepHook:
    def __init__(self, state: TrainingState, before_update: Callable[[], None]) -> None:
        self._state, self._before_update = state, before_update
        self.order = CallOrderChecker(state.objects)
        self.has_updated = False  # in the iteration that is under way
        self.ended_with_update = self._is_loss_applied = False
        # By the id of its parameter: each applied gradient, its version at the time, and whether it
        # is another tensor than the one that was applied before
        self._applied: dict[int, tuple[weakref.ref[torch.Tensor], int, bool]] = {}
        # The ids of the first parameters of the optimizers that have stepped, which a wrapper
        # shares with what it wraps: in this iteration, and in the last
        self._stepped, self._stepped_last = set[int](), set[int]()
        self._habits: dict[str, _GradientPolicy] = defaultdict(_GradientPolicy)
        self._hooks = [
            optimizers.register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            optimizers.register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
        ]
        for name, parameters in state.trained_parameters().items():
            # Those that exist already are left from a warm-up, or from the capture of a CUDA graph.
            self._mark(parameters.values())
            self._habits[name].clears = any(p.grad is not None for p in parameters.values())
            hook = torch.compiler.disable(partial(self._on_gradient, self._habits[name]))
            watched = first_and_last_trained(parameters.values())
            self._hooks += [p.register_post_accumulate_grad_hook(hook) for p in watched]

    def end_iteration(self) -> bool:
        """Return whether its loss has surely reached the weights."""
        is_applied = self._is_loss_applied or not self._state.optimizers
        self.ended_with_update = self.has_updated
        if self._stepped or self._stepped_last:
            self._stepped, self._stepped_last = set(), self._stepped
        self.has_updated = self._is_loss_applied = False
        return is_applied

    def have_all_stepped(self) -> bool:
        """Whether each optimizer has stepped in the iteration that has just ended."""
        firsts = (_first(each.optimizer) for each in self._state.optimizers.values())
        return self.ended_with_update and self._stepped_last.issuperset(firsts)

    def gradients(self, *, assume_cleared: bool = False) -> Gradients:
        needed, applied, are_in_doubt = {}, {}, False
        for name, parameters in self._state.trained_parameters().items():
            habit = self._habits[name]
            for key, parameter in parameters.items():
                if (gradient := parameter.grad) is None:
                    continue
                is_applied = self._changes_since_applied(parameter, gradient) == 0
                if habit.carries_over or not is_applied or gradient.is_sparse:  # zeros are dense
                    needed[key] = gradient
                elif habit.zeroes and not _is_like_its_parameter(gradient, parameter):
                    needed[key] = gradient  # a restore could not make its zeros
                elif habit.clears or assume_cleared or self._applied[id(parameter)][2]:
                    applied[key] = habit.zeroes
                else:
                    needed[key], are_in_doubt = gradient, True
        return Gradients(needed, applied, are_in_doubt)

    def habits(self) -> dict[str, tuple[bool, ...]]:
        """For the next process of the run."""
        return {name: tuple(vars(habit).values()) for name, habit in self._habits.items()}

    def restore(self, tree: Mapping[str, Any], notes: Notes, habits: Mapping[str, Any]) -> None:
        for name, flags in habits.items():
            own = vars(self._habits[name])
            own.update({field: own[field] or flag for field, flag in zip(own, flags, strict=True)})
        saved = tree.get(RESERVED_NAME, {})
        for parameters in self._state.trained_parameters().values():
            for key, parameter in parameters.items():
                if is_lazy(parameter) or not (saved or notes.applied is not None):
                    continue  # format 1 has all of the optimizers' gradients, or says nothing
                if key not in (applied := notes.applied or {}):
                    parameter.grad = saved.get(key, {}).get("grad")
                elif applied[key] and parameter.grad is None:
                    # An optimizer skips a parameter without a gradient, but not one with zeros.
                    parameter.grad = torch.zeros_like(parameter)
        self.has_updated = False
        self.order.begin()

    def end_epoch(self) -> None:
        """The position in the epochs accounts for an update that no step() follows."""
        self.has_updated = False
        self.order.note_end_of_epoch()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.has_updated = True
        self._stepped.add(_first(optimizer))
        # GradScaler may skip a fused optimizer's step from within.
        self._is_loss_applied = not (self._state.has_scaler or hasattr(optimizer, "found_inf"))
        self._before_update()

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.order.note_update()
        self._mark(p for group in optimizer.param_groups for p in group["params"])

    def _on_gradient(self, habit: _GradientPolicy, parameter: torch.Tensor) -> None:
        self.order.note_backward()
        if id(parameter) in self._applied:
            # Adding this pass's gradient was one change. Zeroing it before was another.
            changes = self._changes_since_applied(parameter, parameter.grad)
            habit.carries_over |= changes == 1
            habit.clears |= changes != 1
            habit.zeroes |= changes is not None
            del self._applied[id(parameter)]

    def _mark(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                old = self._applied.get(id(parameter))
                is_new = old is not None and old[0]() is not gradient
                self._applied[id(parameter)] = weakref.ref(gradient), _version(gradient), is_new

    def _changes_since_applied(self, parameter: torch.Tensor, gradient: Any) -> int | None:
        """None if its gradient is not the tensor that was applied."""
        mark = self._applied.get(id(parameter))
        applied = mark and mark[0]()
        if mark is None or applied is None or applied is not gradient:
            return None
        return _version(applied) - mark[1]


def first_and_last_trained(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Hooks on these two stand for hooks on all, which would slow a backward pass."""
    trained = [p for p in parameters if p.requires_grad and not is_lazy(p)]
    return trained[:1] + trained[1:][-1:]


def _is_like_its_parameter(gradient: torch.Tensor, parameter: torch.Tensor) -> bool:
    """Under sequence parallelism, for one, a replicated parameter has a partial gradient."""
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
        return (gradient.placements, gradient.dtype) == (parameter.placements, parameter.dtype)
    return gradient.dtype == parameter.dtype


def _first(optimizer: torch.optim.Optimizer) -> int:
    return id(next((p for group in optimizer.param_groups for p in group["params"]), None))


def _version(gradient: torch.Tensor) -> int:
    """FSDP2 adds to the local tensor, which the DTensor's own version does not show."""
    version: int = version_of(gradient)
    if type(gradient) is DTensor:
        with torch.no_grad():
            version += version_of(gradient.to_local())
    return version


_NO_PASS = -1


class CommWaitTimer:
    """Entered for each wait. Only the outermost counts."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._depth = 0
        self._began: Any = None
        self._on_gpu: deque[tuple[Any, Any]] = deque()
        self._watched_pass = _NO_PASS
        self._gpu: torch.device | None = (
            None  # until the modules are known, the host's clock counts
        )

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._began = _mark(self._gpu)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        marks = self._began, _mark(self._gpu)
        if all(isinstance(mark, float) for mark in marks):
            self._seconds += marks[1] - marks[0]
        elif not any(isinstance(mark, float) for mark in marks):
            self._on_gpu.append(marks)

    def total(self) -> float:
        while self._on_gpu and self._on_gpu[0][1].query():
            began, ended = self._on_gpu.popleft()
            if began.device == ended.device:
                self._seconds += began.elapsed_time(ended) / 1000
        return self._seconds

    def watch_backward(self, modules: Iterable[torch.nn.Module]) -> list[RemovableHandle]:
        """DDP waits for its sums in a callback at the end of the pass. Ours go around it."""
        hook = torch.compiler.disable(self._on_gradient)
        ends = [p for module in modules for p in first_and_last_trained(module.parameters())]
        # Only offloaded weights leave the choice to the current device.
        self._gpu = next((p.device for p in ends if p.is_cuda), torch.device("cuda"))
        return [parameter.register_post_accumulate_grad_hook(hook) for parameter in ends]

    def _on_gradient(self, _parameter: torch.Tensor) -> None:
        def before_the_others() -> None:
            self.__enter__()
            queue_callback(self.__exit__)

        # In a pipeline, FSDP calls this hook by hand, outside any pass.
        if (current := current_backward_pass()) not in (_NO_PASS, self._watched_pass):
            self._watched_pass = current
            queue_callback(before_the_others)


@functools.cache
def own_waits() -> CommWaitTimer:
    """With the collectives that Python waits for, and DDP's broadcast of buffers, timed."""
    waits = CommWaitTimer()

    def timed(wait: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wait)
        def wait_timed(*arguments: Any, **options: Any) -> Any:
            if threading.current_thread() is not threading.main_thread():
                return wait(*arguments, **options)
            with waits:
                return wait(*arguments, **options)

        return wait_timed

    for owner, name in ((dist.Work, "wait"), (dist, "_broadcast_coalesced")):
        setattr(owner, name, timed(getattr(owner, name)))
    return waits


def _mark(gpu: torch.device | None) -> Any:
    if gpu is None or not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(gpu))
    return event


_HOLD_SECONDS = 0.002


class Heartbeat:
    def __init__(self, flops_per_step: float, world_size: int) -> None:
        self._status = slot = own_status_block()
        slot.activity, slot.flops_per_step, slot.steps = WorkerPhase.TRAINING, flops_per_step, 0
        if flops_per_step and torch.cuda.is_initialized():
            slot.write("device", torch.cuda.get_device_name())
        # Only a launcher compares ranks.
        self._waits = own_waits() if slot.pid and world_size > 1 else None
        self._hooks: list[RemovableHandle] = []
        self._first = 0.0, 0.0
        self._saving = 0.0

    def watch(self, modules: Iterable[torch.nn.Module]) -> None:
        """Tell the waits at the end of their backward passes from this rank's own work."""
        self._hooks += self._waits.watch_backward(modules) if self._waits else []

    def step(self, step: int) -> None:
        slot, now = self._status, time.perf_counter()
        waited = self._waits.total() if self._waits else 0.0
        if not slot.steps:
            self._first, self._saving = (now, waited), 0.0
        slot.seconds, slot.waited = now - self._first[0], waited - self._first[1]
        slot.step, slot.stepped_at, slot.saving = step, time.time(), self._saving
        slot.steps += 1
        slot.beats += 1

    @contextmanager
    def during(self, activity: WorkerPhase) -> Iterator[None]:
        """That time is not held against this rank."""
        slot, before, began = self._status, self._status.activity, time.perf_counter()
        slot.beats += 1
        if WorkerPhase(before).is_open:
            slot.activity = max(before, activity)
        try:
            with self._waits or nullcontext():
                yield
        finally:
            slot.beats += 1
            if activity is WorkerPhase.SAVING and before != WorkerPhase.SAVING:
                self._saving += time.perf_counter() - began
            if WorkerPhase(slot.activity).is_open:
                slot.activity = before

    def await_launcher(self) -> None:
        """Until it has written out the snapshot that this worker is to go on from."""
        with self.during(WorkerPhase.SAVING):
            while self._status.on_hold:
                time.sleep(_HOLD_SECONDS)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._status.activity = max(self._status.activity, WorkerPhase.CLOSED)
