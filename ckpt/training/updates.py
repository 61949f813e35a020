"""Watching backward passes and optimizer steps, to know which gradients a save must hold.

A gradient is left out only if an optimizer has applied it, nothing has touched it since, and the
loop has been seen to clear such gradients before its next backward pass.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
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


class _Mark(NamedTuple):
    gradient: Callable[[], torch.Tensor | None]
    version: int


class Updates:
    def __init__(self, state: TrainingState, before_update: Callable[[], None]) -> None:
        self._state, self._before_update = state, before_update
        self.order = CallOrder(state.objects)
        self.has_updated = False  # in the iteration that is under way
        self.ended_with_update = self._is_loss_applied = False
        self._applied: dict[int, _Mark] = {}  # by the id of the parameter
        # What the loop has been seen to do with applied gradients
        self._clears = self._zeroes = self._carries_over = False
        parameters = state.trained_parameters().values()
        self._mark(parameters)  # left by a warm-up, or by the capture of a CUDA graph
        self._clears = bool(self._applied)
        groups = [optimizer.named().values() for optimizer in state.optimizers.values()]
        on_gradient = torch.compiler.disable(self._on_gradient)
        self._hooks = [
            optimizers.register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            optimizers.register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
            *(
                parameter.register_post_accumulate_grad_hook(on_gradient)
                for group in groups or [parameters]
                for parameter in first_and_last_trained(group)
            ),
        ]

    @property
    def knows_the_loop(self) -> bool:
        """Whether it has been seen what becomes of a gradient that has been applied."""
        return self._clears or self._carries_over

    @property
    def habits(self) -> tuple[bool, bool, bool]:
        """What has been seen of that, for the next process of the run."""
        return self._clears, self._zeroes, self._carries_over

    def end_iteration(self) -> bool:
        """Return whether its loss has surely reached the weights."""
        is_applied = self._is_loss_applied or not self._state.optimizers
        self.ended_with_update = self.has_updated
        self.has_updated = self._is_loss_applied = False
        return is_applied

    def gradients(
        self, *, assume_cleared: bool = False
    ) -> tuple[dict[str, torch.Tensor], dict[str, bool]]:
        """Those to save, and `Notes.applied` for the others."""
        needed, applied = {}, {}
        may_leave_out = (self._clears or assume_cleared) and not self._carries_over
        for key, parameter in self._state.trained_parameters().items():
            if (gradient := parameter.grad) is None:
                continue
            if may_leave_out and self._changes_since_applied(parameter) == 0:
                applied[key] = self._zeroes
            else:
                needed[key] = gradient
        return needed, applied

    def restore(self, tree: Mapping[str, Any], notes: Notes, habits: Sequence[bool]) -> None:
        if habits:
            self._clears, self._zeroes, self._carries_over = map(max, self.habits, habits)
        saved = tree.get(RESERVED_NAME, {})
        for key, parameter in self._state.trained_parameters().items():
            if is_lazy(parameter):
                continue
            if notes.applied is None:  # format 1 has all of the optimizers' gradients, or none
                parameter.grad = saved.get(key, {}).get("grad") if saved else parameter.grad
            elif key not in notes.applied:
                parameter.grad = saved.get(key, {}).get("grad")
            elif notes.applied[key] and parameter.grad is None:
                # An optimizer passes over a parameter without a gradient, but not one with zeros.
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
        # GradScaler may skip a fused optimizer's step from within.
        self._is_loss_applied = not (self._state.has_scaler or hasattr(optimizer, "found_inf"))
        self._before_update()

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.order.note_update()
        self._mark(p for group in optimizer.param_groups for p in group["params"])

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self.order.note_backward()
        if id(parameter) in self._applied:
            # Adding this pass's gradient was one change. Zeroing it before was another.
            changes = self._changes_since_applied(parameter)
            self._carries_over |= changes == 1
            self._clears |= changes != 1
            self._zeroes |= changes is not None
            del self._applied[id(parameter)]

    def _mark(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                if not self._clears and (old := self._applied.get(id(parameter))):
                    self._clears = old.gradient() is not gradient
                self._applied[id(parameter)] = _Mark(weakref.ref(gradient), _version(gradient))

    def _changes_since_applied(self, parameter: torch.Tensor) -> int | None:
        """None if its gradient is not the tensor that was applied."""
        mark, gradient = self._applied.get(id(parameter)), parameter.grad
        if mark is None or gradient is None or mark.gradient() is not gradient:
            return None
        return _version(gradient) - mark.version


def first_and_last_trained(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Hooks on these two stand for hooks on all, which would slow a backward pass."""
    trained = [p for p in parameters if p.requires_grad and not is_lazy(p)]
    return trained[:1] + trained[1:][-1:]


def _version(gradient: torch.Tensor) -> int:
    """FSDP2 adds to the local tensor, which the DTensor's own version does not show."""
    version: int = version_of(gradient)
    if isinstance(gradient, DTensor):
        with torch.no_grad():
            version += version_of(gradient.to_local())
    return version
