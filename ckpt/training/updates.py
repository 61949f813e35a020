"""Watching backward passes and optimizer steps, to know which gradients a save must hold.

A gradient is left out only if an optimizer has applied it, nothing has touched it since, and the
loop has been seen to clear such gradients before its next backward pass.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import optimizer as optimizers

from ckpt.training.call_order import CallOrder
from ckpt.training.outline import Notes
from ckpt.training.state import TrainingState
from ckpt.training.torch_internals import version_of
from ckpt.training.tree import RESERVED_NAME


@dataclass
class _Habit:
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
        self.order = CallOrder(state.objects)
        self.has_updated = False  # in the iteration that is under way
        self.ended_with_update = self._is_loss_applied = False
        # By the id of its parameter: each applied gradient, its version at the time, and whether it
        # is another tensor than the one that was applied before
        self._applied: dict[int, tuple[weakref.ref[torch.Tensor], int, bool]] = {}
        # The ids of the first parameters of the optimizers that have stepped, which a wrapper
        # shares with what it wraps: in this iteration, and in the last
        self._stepped, self._stepped_last = set[int](), set[int]()
        self._habits: dict[str, _Habit] = defaultdict(_Habit)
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

    def _on_gradient(self, habit: _Habit, parameter: torch.Tensor) -> None:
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
