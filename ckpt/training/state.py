"""The user's objects as a tree of plain state, and back.

Modules and optimizers get the names that DCP's own `get_state_dict` would give them. That
function itself is no use here: it steps a fresh optimizer, which changes the training.
"""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from slurm_hooks.core.errors import ResurgeError

RESERVED_NAME = "_resurge"


class TrainingState:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise ResurgeError('state must map names to objects, such as {"model": model}')
        for name, item in objects.items():
            if not isinstance(name, str) or name.startswith(RESERVED_NAME):
                raise ResurgeError(f"{name!r} cannot be a name in state; choose another string")
            if not (_is_stateful(item) or isinstance(item, MutableMapping)):
                raise ResurgeError(
                    f"state[{name!r}] is of type {type(item).__name__}, which cannot be restored "
                    "in place; put it in a dict, or give it state_dict() and load_state_dict()"
                )
            if not _is_stateful(item):
                _refuse_nested_objects(f"state[{name!r}]", item)
        self._objects: dict[str, Any] = {
            name: _GeneratorState(item) if isinstance(item, torch.Generator) else item
            for name, item in objects.items()
        }

    def capture(self) -> dict[str, Any]:
        """The tree shares its tensors with the objects."""
        return {name: self._capture(item) for name, item in self._objects.items()}

    def apply(self, tree: Mapping[str, Any]) -> None:
        for name, item in self._objects.items():
            if name not in tree:
                raise ResurgeError(f"the checkpoint has no {name!r}; it has {sorted(tree)}")
            if isinstance(item, torch.nn.Module):
                _load_module(name, item, tree[name])
            elif isinstance(item, torch.optim.Optimizer):
                self._load_optimizer(name, item, tree[name])
            elif _is_stateful(item):
                item.load_state_dict(tree[name])
            else:
                item.clear()
                item.update(tree[name])

    def optimized_parameters(self) -> dict[str, torch.Tensor]:
        """Each optimizer's parameters, under the key that their state has in a checkpoint."""
        return {
            f"{name}.state.{parameter_name}": parameter
            for name, item in self._objects.items()
            if isinstance(item, torch.optim.Optimizer)
            for parameter_name, parameter in self._named_parameters(item).items()
        }

    def _capture(self, item: Any) -> Any:
        if isinstance(item, torch.nn.Module):
            plain = _plain_names(item)
            return {plain(key): value for key, value in item.state_dict().items()}
        if isinstance(item, torch.optim.Optimizer):
            return _rekey(item.state_dict(), dict(enumerate(self._named_parameters(item))))
        return item.state_dict() if _is_stateful(item) else dict(item)

    def _load_optimizer(self, name: str, optimizer: torch.optim.Optimizer, saved: Any) -> None:
        current = self._capture(optimizer)
        groups = [sorted(group["params"]) for group in current["param_groups"]]
        if groups != [sorted(group["params"]) for group in saved["param_groups"]]:
            raise ResurgeError(
                f"{name!r} has other parameters than in the checkpoint; "
                "build it as before, or use a new directory"
            )
        for group, current_group in zip(
            saved["param_groups"], current["param_groups"], strict=True
        ):
            group["params"] = current_group["params"]  # torch matches them by position
        positions = {key: index for index, key in enumerate(self._named_parameters(optimizer))}
        optimizer.load_state_dict(_rekey(saved, positions))

    def _named_parameters(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        """In the optimizer's order. One that is in none of the modules goes by its position."""
        owned = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        names: dict[int, tuple[str, str]] = {}
        for owner, module in self._objects.items():
            if isinstance(module, torch.nn.Module):
                plain = _plain_names(module)
                for key, parameter in module.named_parameters():
                    names.setdefault(id(parameter), (owner, plain(key)))
        pairs = [
            names.get(id(parameter), ("", str(index))) for index, parameter in enumerate(owned)
        ]
        # Two modules under one optimizer may each have a "weight".
        ambiguous = len({key for _, key in pairs}) < len(pairs)
        keys = [f"{owner}.{key}" if ambiguous else key for owner, key in pairs]
        return dict(zip(keys, owned, strict=True))


class _GeneratorState:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"state": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, torch.Tensor]) -> None:
        self._generator.set_state(saved["state"])


def _is_stateful(item: Any) -> bool:
    has_methods = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
    return has_methods or isinstance(item, torch.Generator)


def _refuse_nested_objects(place: str, item: Any) -> None:
    """A plain dict gets copies back, so the script would go on with its untrained original."""
    if _is_stateful(item):
        raise ResurgeError(f"{place} cannot be restored there; give it a name of its own in state")
    if isinstance(item, Mapping | list | tuple):
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            _refuse_nested_objects(f"{place}[{key!r}]", value)


def _rekey(state: dict[str, Any], keys: Mapping[Any, Any]) -> dict[str, Any]:
    return state | {
        "state": {keys[key]: value for key, value in state["state"].items()},
        "param_groups": [
            group | {"params": [keys[key] for key in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def _plain_names(root: torch.nn.Module) -> Callable[[str], str]:
    """Return a function that drops from a key what DDP and torch.compile have added to it."""
    wrappers = {
        f"{path}.module".lstrip(".")
        for path, module in root.named_modules()
        if isinstance(module, DistributedDataParallel | torch.nn.DataParallel)
    }

    def plain(key: str) -> str:
        parts = key.split(".")
        return ".".join(
            part
            for end, part in enumerate(parts, 1)
            if part not in ("_orig_mod", "_checkpoint_wrapped_module")
            and not (part == "module" and ".".join(parts[:end]) in wrappers)
        )

    return plain


def _load_module(name: str, module: torch.nn.Module, saved: Mapping[str, Any]) -> None:
    plain = _plain_names(module)
    current = module.state_dict()  # it carries the version marks that load_state_dict looks for
    if differing := set(map(plain, current)) ^ set(saved):
        raise ResurgeError(
            f"{name}.{min(differing)} is in only one of the model and the checkpoint; "
            "build the model as before, or use a new directory"
        )
    for key, value in current.items():
        current[key] = saved[plain(key)]
        now, then = _describe(value), _describe(current[key])
        if now != then and now:
            raise ResurgeError(
                f"{name}.{plain(key)} is {now} but was saved as {then}; "
                "build the model as before, or use a new directory"
            )
    module.load_state_dict(current)


def _describe(value: Any) -> str:
    """Empty for what has no fixed shape: extra state, and the parameters of lazy modules."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return ""
    return f"{value.dtype}{list(value.shape)}"
