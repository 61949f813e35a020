"""An optimizer's state, under the names of its parameters instead of their positions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ckpt.training.modules import ModuleState

# A parameter as its module's name in `state` and its own name there. The first is empty for one
# that is in no module, which goes by its position.
Name = tuple[str, str]


class OptimizerState:
    """The methods' `added` has the parameters of groups that only the checkpoint has so far."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, modules: Mapping[str, ModuleState]
    ) -> None:
        self.optimizer, self._modules = optimizer, modules
        self._ids: list[int] | None = None
        self._names: list[Name] = []
        self._named: dict[str, torch.Tensor] = {}
        self._loose: dict[str, torch.Tensor] = {}

    def named(self, added: Sequence[Sequence[Name]] = ()) -> dict[str, torch.Tensor]:
        """Its parameters in order, by their keys in a checkpoint."""
        owned = [p for group in self.optimizer.param_groups for p in group["params"]]
        if (ids := list(map(id, owned))) != self._ids:
            known = {id(parameter): name for name, parameter in reversed(self._all().items())}
            self._ids = ids
            self._names = [known.get(number, ("", str(at))) for at, number in enumerate(ids)]
            self._named = dict(zip(_keys(self._names), owned, strict=True))
            pairs = zip(self._names, self._named.items(), strict=True)
            self._loose = dict(item for (module, _), item in pairs if not module)
        if not added:
            return self._named
        parameters = self._all()
        names = [name for group in added for name in group if name in parameters]
        owned += [parameters[name] for name in names]
        return dict(zip(_keys([*self._names, *names]), owned, strict=True))

    def loose(self) -> dict[str, torch.Tensor]:
        """Its parameters that are in none of the modules, such as a learned temperature."""
        self.named()
        return self._loose

    def groups_after(self, count: int) -> list[list[Name]]:
        self.named()
        names = iter(self._names)
        return [[next(names) for _ in g["params"]] for g in self.optimizer.param_groups][count:]

    def capture(self, added: Sequence[Sequence[Name]] = ()) -> Any:
        tree = self.optimizer.state_dict()
        if not _is_usual(tree):
            return tree
        keys = list(self.named(added))
        tree = rekey(tree, dict(enumerate(keys)))
        new = iter(keys[len(self._names) :])
        tree["param_groups"] += [{"params": [next(new, "") for _ in group]} for group in added]
        return tree

    def load(self, saved: Any, added: Sequence[Sequence[Name]]) -> None:
        optimizer = self.optimizer
        for group in added:
            optimizer.add_param_group({"params": list(map(self._all().__getitem__, group))})
        if not _is_usual(saved):
            optimizer.load_state_dict(saved)
            return
        named, groups = self.named(), saved["param_groups"]
        for group, live_group in zip(groups, self.capture()["param_groups"], strict=True):
            group["params"] = live_group["params"]  # torch matches them by position
        optimizer.load_state_dict(rekey(saved, {key: index for index, key in enumerate(named)}))
        # torch gives all state its parameter's type and device, which spoils offloaded state and
        # FP32 moments beside BF16 weights. It also garbles strings, and copies a learning rate
        # that a CUDA graph knows by its address.
        for key, parameter in named.items():
            _put_back(optimizer.state.get(parameter, {}), saved["state"].get(key, {}), "step")
        for live_group, group in zip(optimizer.param_groups, groups, strict=True):
            _put_back(live_group, group, "params")

    def _all(self) -> dict[Name, torch.Tensor]:
        return {
            (owner, module.plain_name(key)): parameter
            for owner, module in self._modules.items()
            for key, parameter in module.root.named_parameters()
        }


def groups_in(tree: Any) -> list[list[str]] | None:
    """None for an optimizer whose state has a form of its own."""
    return [sorted(group["params"]) for group in tree["param_groups"]] if _is_usual(tree) else None


def rekey(state: dict[str, Any], keys: Mapping[Any, Any]) -> dict[str, Any]:
    """State that belongs to no parameter, such as a count of steps, keeps its key."""
    return state | {
        "state": {keys.get(key, key): value for key, value in state["state"].items()},
        "param_groups": [
            group | {"params": [keys[key] for key in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def _is_usual(tree: Any) -> bool:
    return isinstance(tree, Mapping) and {"state", "param_groups"} <= tree.keys()


def _keys(names: list[Name]) -> list[str]:
    """Two modules under one optimizer may each have a "weight"."""
    is_ambiguous = len({key for _, key in names}) < len(names)
    return [f"{owner}.{key}" if is_ambiguous else key for owner, key in names]


def _put_back(loaded: dict[str, Any], saved: Mapping[str, Any], exception: str) -> None:
    for field, value in saved.items():
        are_tensors = torch.is_tensor(value) and torch.is_tensor(loaded.get(field))
        if field != exception and (are_tensors or type(loaded.get(field)) is type(value)):
            loaded[field] = value
