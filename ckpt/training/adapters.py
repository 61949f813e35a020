"""Other libraries' objects, where `state_dict` is missing, incomplete, or no use."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from slurm_hooks.core.errors import ResurgeError


def adapted(item: Any) -> Any:
    if isinstance(item, torch.Generator):
        return _Generator(item)
    return _Zero(item) if is_zero(item) else item


def is_zero(item: Any) -> bool:
    """By name, since importing ZeroRedundancyOptimizer takes long."""
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(item).__mro__)


def refuse_deepspeed(name: str, item: Any) -> None:
    """Its optimizers keep the master weights to themselves, and overwrite the restored ones."""
    if "deepspeed" not in sys.modules:
        return
    classes = (
        kind for owner in (item, getattr(item, "optimizer", None)) for kind in type(owner).__mro__
    )
    is_partitioned = isinstance(item, nn.Module) and any(
        hasattr(parameter, "ds_id") for parameter in item.parameters()
    )
    if is_partitioned or any(kind.__name__ == "DeepSpeedOptimizer" for kind in classes):
        raise ResurgeError(
            f"state[{name!r}] is run by DeepSpeed with ZeRO or mixed precision, whose master "
            "weights the Checkpointer cannot restore; save with engine.save_checkpoint() and "
            "engine.load_checkpoint() under `resurge run`, or use FSDP"
        )


class Accelerators:
    """Accelerate's count of micro-batches and its GradScaler, which no prepared object saves."""

    def __init__(self, objects: Iterable[object]) -> None:
        kind = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)
        # Nothing that an Accelerator has prepared refers back to it.
        found = [item for item in gc.get_objects() if issubclass(type(item), kind)] if kind else []
        ours = set(map(id, objects))
        self._found = [
            accelerator
            for accelerator in found
            if not ours.isdisjoint(map(id, (*accelerator._models, *accelerator._optimizers)))
        ]

    @property
    def have_scaler(self) -> bool:
        return any(accelerator.scaler is not None for accelerator in self._found)

    def state(self) -> list[tuple[int, bool, Any]]:
        return [(a.step, a.sync_gradients, a.scaler and a.scaler.state_dict()) for a in self._found]

    def load(self, saved: list[tuple[int, bool, Any]]) -> None:
        for accelerator, (step, syncs, scaler) in zip(self._found, saved, strict=False):
            accelerator.step, accelerator.sync_gradients = step, syncs
            if scaler and accelerator.scaler:
                accelerator.scaler.load_state_dict(scaler)


class _Generator:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"state": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, torch.Tensor]) -> None:
        self._generator.set_state(saved["state"])


class _Zero:
    """Each rank saves its own part. The optimizer's methods would gather all on one rank."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        # With the parameters, which are loaded in place, as some may be in no module.
        settings = [dict(group) for group in self._optimizer.param_groups]
        return {"part": self._optimizer.optim.state_dict(), "settings": settings}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._optimizer.optim.load_state_dict(saved["part"])
        for group, settings in zip(self._optimizer.param_groups, saved["settings"], strict=True):
            group.update(settings, params=group["params"])
