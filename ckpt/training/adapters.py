"""`state_dict` and `load_state_dict` for objects that lack them, or whose own will not do."""

from typing import Any

import torch


def adapted(item: Any) -> Any:
    if isinstance(item, torch.Generator):
        return _Generator(item)
    return _Zero(item) if is_zero(item) else item


def is_zero(item: Any) -> bool:
    """By name, since importing ZeroRedundancyOptimizer takes long."""
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(item).__mro__)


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
        settings = [group | {"params": None} for group in self._optimizer.param_groups]
        return {"part": self._optimizer.optim.state_dict(), "settings": settings}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._optimizer.optim.load_state_dict(saved["part"])
        for group, settings in zip(self._optimizer.param_groups, saved["settings"], strict=True):
            group.update(settings, params=group["params"])
