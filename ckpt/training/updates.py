"""Watching the optimizers: whether an iteration has applied its gradients, or holds them over."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckpt.training.dcp_format import versions
from ckpt.training.state import TrainingState


class Updates:
    def __init__(self, state: TrainingState, before_update: Callable[[], None]) -> None:
        self._state, self._before_update = state, before_update
        self._has_updated = self._is_loss_applied = self._ended_with_update = False
        self._applied = self._mark()
        self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(self._on_update))

    def end_iteration(self) -> bool:
        """Return whether its loss has surely reached the weights."""
        is_applied = self._is_loss_applied or not self._state.optimizers
        self._ended_with_update = self._has_updated
        self._has_updated = self._is_loss_applied = False
        return is_applied

    def are_accumulating(self) -> bool:
        if self._has_updated or self._ended_with_update or (first := self._first()) is None:
            return False
        applied, version = self._applied or (None, None)
        return not (applied and applied() is first and versions([first]) == version)

    def close(self) -> None:
        self._hook.remove()

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._has_updated, self._applied = True, self._mark()
        # GradScaler may skip a fused optimizer's step from within.
        self._is_loss_applied = not (self._state.has_scaler or hasattr(optimizer, "found_inf"))
        self._before_update()

    def _mark(self) -> tuple[Callable[[], object], list[int]] | None:
        first = self._first()
        return None if first is None else (weakref.ref(first), versions([first]))

    def _first(self) -> torch.Tensor | None:
        """One gradient stands for all. The next backward pass changes or replaces it."""
        groups = (
            g for optimizer in self._state.optimizers.values() for g in optimizer.param_groups
        )
        return next((p.grad for g in groups for p in g["params"] if p.grad is not None), None)
