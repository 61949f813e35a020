"""Watches optimizer steps and backward passes, to learn what a save must hold to be exact."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import optimizer as optimizers

from ckpt.training.dcp_format import RestoreHints
from ckpt.training.heartbeat import WorkerReporter, first_and_last_trained
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import RESERVED_NAME
from ckpt.training.torch_internals import version_of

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
        self.ended_with_applied_loss = False  # whether its loss has surely reached the weights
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
            watched = first_and_last_trained(parameters.values())
            self._hooks += [p.register_post_accumulate_grad_hook(hook) for p in watched]

    def end_iteration(self) -> None:
        """End an iteration."""
        self.ended_with_applied_loss = self._is_loss_applied or not self._state.optimizers
        self.ended_with_update = self._has_updated
        if self._stepped or self._stepped_last:
            self._stepped, self._stepped_last = set(), self._stepped
        self._has_updated = self._is_loss_applied = False
        self._call_order.end_iteration()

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
