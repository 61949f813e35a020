"""The user's objects as a tree of plain state, and back.

Modules and optimizers get the names that DCP's own `get_state_dict` would give them. That
function itself is no use here: it steps a fresh optimizer, which changes the training.
"""

import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckpt.training.adapters import adapted, is_zero
from ckpt.training.finite import non_finite
from ckpt.training.tree import key_of, leaves_of, local_part
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line

RESERVED_NAME = "_resurge"
_BUILD_AS_BEFORE = "build it as before, or use a new directory"

Address = tuple[torch.device, int]


class PerRank:
    """Marks an entry of `state` that belongs to one rank, such as its position in the data.

    It is never shared between ranks, and a restore on another number of ranks is refused.
    """

    def __init__(self, item: Any) -> None:
        self._item = item


class Roles(NamedTuple):
    optimizers: set[str]
    parameters: dict[Address, bool]  # whether each is trained
    optimized: set[Address]
    changed_by_forward: set[Address]


class TrainingState:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise ResurgeError('state must map names to objects, such as {"model": model}')
        self.objects: dict[str, Any] = {}
        self.per_rank: set[str] = set()
        for name, given in objects.items():
            item = given._item if isinstance(given, PerRank) else given
            _check_entry(name, item)
            self.objects[name] = adapted(item)
            if item is not given or is_zero(item) or isinstance(item, torch.utils.data.DataLoader):
                self.per_rank.add(name)
        self.modules = self._of_kind(nn.Module)
        self.optimizers = self._of_kind(torch.optim.Optimizer)
        self.has_scaler = bool(self._of_kind(torch.amp.GradScaler))
        self._plain = {name: _plain_names(module) for name, module in self.modules.items()}
        self._names: dict[str, tuple[list[int], list[str]]] = {}
        self.born_non_finite = self._born_non_finite()

    @torch.no_grad()
    def capture(self, *, with_gradients: bool = False) -> dict[str, Any]:
        """The tree shares its tensors with the objects."""
        tree = self.capture_modules()  # first, as this gives FSDP2's modules their shards back
        tree |= {name: self._capture(name) for name in self.objects if name not in tree}
        if with_gradients:
            parameters = self.optimized_parameters().items()
            tree[RESERVED_NAME] = {key: {"grad": parameter.grad} for key, parameter in parameters}
        return tree

    def capture_modules(self) -> dict[str, Any]:
        return {name: self._capture(name) for name in self.modules}

    def check(self, live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        """Refuse a tree that does not fit, before a byte of it is loaded."""
        for name in live:
            if name not in saved:
                raise ResurgeError(f"the checkpoint has no {name!r}; it has {sorted(saved)}")
            if name in self.modules and (differing := set(live[name]) ^ set(saved[name])):
                raise ResurgeError(
                    f"{name}.{min(differing)} is in only one of the model and the checkpoint; "
                    + _BUILD_AS_BEFORE
                )
            if name in self.optimizers and _groups(live[name]) != _groups(saved[name]):
                raise ResurgeError(
                    f"{name!r} has other parameters than in the checkpoint; {_BUILD_AS_BEFORE}"
                )
            if name in self.modules or not _is_stateful(self.objects[name]):
                _check_tensors({name: live[name]}, {name: saved[name]}, name in self.modules)

    def apply(self, tree: Mapping[str, Any]) -> None:
        """Entries that the tree lacks are left alone."""
        for name in filter(tree.__contains__, self.objects):
            item, saved = self.objects[name], tree[name]
            if name in self.modules:
                current = item.state_dict()  # it has the version marks that load_state_dict wants
                current.update({key: saved[self._plain[name](key)] for key in current})
                try:
                    item.load_state_dict(current)
                except RuntimeError as error:  # a buffer's shape, which some modules adapt to
                    raise ResurgeError(f"{name}: {one_line(str(error))}") from None
            elif name in self.optimizers and _groups(saved) is not None:
                self._load_optimizer(name, saved)
            elif _is_stateful(item):
                item.load_state_dict(saved)
            else:
                item.clear()
                item.update(saved)
        if gradients := tree.get(RESERVED_NAME):
            for key, parameter in self.optimized_parameters().items():
                parameter.grad = gradients.get(key, {}).get("grad")

    def optimized_parameters(self) -> dict[str, torch.Tensor]:
        """Each optimizer's parameters, under the key that their state has in a checkpoint."""
        return {
            f"{name}.state.{key}": parameter
            for name, optimizer in self.optimizers.items()
            for key, parameter in zip(self.parameter_names(name), _owned(optimizer), strict=True)
        }

    def parameter_names(self, optimizer: str) -> list[str]:
        """In the optimizer's order. One that is in none of the modules goes by its position."""
        owned = list(map(id, _owned(self.optimizers[optimizer])))
        if optimizer not in self._names or self._names[optimizer][0] != owned:
            names: dict[int, tuple[str, str]] = {}
            for owner, module in self.modules.items():
                for key, parameter in module.named_parameters():
                    names.setdefault(id(parameter), (owner, self._plain[owner](key)))
            pairs = [names.get(number, ("", str(index))) for index, number in enumerate(owned)]
            # Two modules under one optimizer may each have a "weight".
            ambiguous = len({key for _, key in pairs}) < len(pairs)
            keys = [f"{owner}.{key}" if ambiguous else key for owner, key in pairs]
            self._names[optimizer] = owned, keys
        return self._names[optimizer][1]

    def roles(self) -> Roles:
        layers = [layer for module in self.modules.values() for layer in module.modules()]
        optimized = [p for optimizer in self.optimizers.values() for p in _owned(optimizer)]
        parameters = [p for layer in layers for p in layer.parameters(recurse=False)] + optimized
        return Roles(
            optimizers=set(self.optimizers),
            parameters={_address(parameter): parameter.requires_grad for parameter in parameters},
            optimized=set(map(_address, optimized)),
            changed_by_forward={
                _address(layer.weight)
                for layer in layers
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
            },
        )

    def _of_kind(self, kind: type) -> dict[str, Any]:
        return {name: item for name, item in self.objects.items() if isinstance(item, kind)}

    @torch.no_grad()
    def _born_non_finite(self) -> set[str]:
        """Such as an attention mask. A parameter that holds NaN is merely not filled in yet."""
        found = set()
        for name, module in self.modules.items():
            named = [*module.named_parameters(), *module.named_buffers()]
            tensors = leaves_of({name: {self._plain[name](k): t for k, t in named}}).by_key()
            for key in non_finite((key, local_part(tensor)) for key, tensor in tensors.items()):
                if not (tensors[key].requires_grad and local_part(tensors[key]).isnan().any()):
                    found.add(key)
        return found

    def _capture(self, name: str) -> Any:
        item = self.objects[name]
        if name in self.modules:
            # Detaching takes longer than all the rest, but a module's own method may insist.
            is_usual = type(item).state_dict is nn.Module.state_dict
            tree = item.state_dict(keep_vars=True) if is_usual else item.state_dict()
            return dict(zip(map(self._plain[name], tree), tree.values(), strict=True))
        tree = item.state_dict() if _is_stateful(item) else dict(item)
        if name in self.optimizers and _groups(tree) is not None:
            return rekey(tree, dict(enumerate(self.parameter_names(name))))
        return tree

    def _load_optimizer(self, name: str, saved: Any) -> None:
        optimizer, keys = self.optimizers[name], self.parameter_names(name)
        live_groups = self._capture(name)["param_groups"]
        for group, live_group in zip(saved["param_groups"], live_groups, strict=True):
            group["params"] = live_group["params"]  # torch matches them by position
        optimizer.load_state_dict(rekey(saved, {key: index for index, key in enumerate(keys)}))
        # torch gives all state its parameter's type and device, which spoils offloaded state, and
        # FP32 moments beside BF16 weights.
        for key, parameter in zip(keys, _owned(optimizer), strict=True):
            for field, value in saved["state"].get(key, {}).items():
                loaded = optimizer.state.get(parameter, {}).get(field)
                if field != "step" and torch.is_tensor(value) and torch.is_tensor(loaded):
                    optimizer.state[parameter][field] = value


def _is_stateful(item: Any) -> bool:
    has_methods = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
    return has_methods or isinstance(item, torch.Generator)


def _owned(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _groups(tree: Any) -> list[list[str]] | None:
    """None for an optimizer whose state has a form of its own."""
    if not (isinstance(tree, Mapping) and {"state", "param_groups"} <= tree.keys()):
        return None
    return [sorted(group["params"]) for group in tree["param_groups"]]


def _address(tensor: torch.Tensor) -> Address:
    part = local_part(tensor)
    return part.device, -1 if nn.parameter.is_lazy(part) else part.data_ptr()


def _check_entry(name: object, item: Any) -> None:
    if not isinstance(name, str) or name.startswith(RESERVED_NAME):
        raise ResurgeError(f"{name!r} cannot be a name in state; choose another string")
    if _is_stateful(item):
        return
    if not isinstance(item, MutableMapping):
        raise ResurgeError(
            f"state[{name!r}] is of type {type(item).__name__}, which cannot be restored "
            "in place; put it in a dict, or give it state_dict() and load_state_dict()"
        )
    _refuse_nested_objects(f"state[{name!r}]", item)


def _refuse_nested_objects(place: str, item: Any) -> None:
    """A plain dict gets copies back, so the script would go on with its untrained original."""
    if _is_stateful(item) or isinstance(item, PerRank):
        raise ResurgeError(f"{place} cannot be restored there; give it a name of its own in state")
    if isinstance(item, Mapping | list | tuple):
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            _refuse_nested_objects(f"{place}[{key!r}]", value)


def rekey(state: dict[str, Any], keys: Mapping[Any, Any]) -> dict[str, Any]:
    return state | {
        "state": {keys[key]: value for key, value in state["state"].items()},
        "param_groups": [
            group | {"params": [keys[key] for key in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def _plain_names(root: nn.Module) -> Callable[[str], str]:
    """Return a function that drops from a key what DDP and torch.compile have added to it."""
    wrappers = {
        f"{path}.module".lstrip(".")
        for path, module in root.named_modules()
        if isinstance(module, DistributedDataParallel | nn.DataParallel)
    }

    @functools.cache
    def plain(key: str) -> str:
        parts = key.split(".")
        return ".".join(
            part
            for end, part in enumerate(parts, 1)
            if part not in ("_orig_mod", "_checkpoint_wrapped_module")
            and not (part == "module" and ".".join(parts[:end]) in wrappers)
        )

    return plain


def _check_tensors(live: dict[str, Any], saved: dict[str, Any], is_module: bool) -> None:
    now, then = leaves_of(live), leaves_of(saved)
    saved_tensors, saved_values = then.by_key(), {key_of(route) for route, _ in then.values}
    for key, tensor in now.by_key().items():
        if not (is_module or tensor.numel()) or key in saved_values or "._extra_state" in key:
            continue  # an empty tensor is there to grow, and extra state is the module's business
        if key not in saved_tensors:
            raise ResurgeError(f"{key} is not in the checkpoint; {_BUILD_AS_BEFORE}")
        is_buffer = is_module and not isinstance(tensor, nn.Parameter)
        if tensor.dtype != saved_tensors[key].dtype or (
            tensor.shape != saved_tensors[key].shape and not is_buffer
        ):
            raise ResurgeError(
                f"{key} is {_describe(tensor)} but was saved as {_describe(saved_tensors[key])}; "
                + _BUILD_AS_BEFORE
            )


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
