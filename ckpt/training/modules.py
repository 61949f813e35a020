"""A module's state, under keys that do not depend on what it is wrapped in."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ckpt.training.composites import is_wrapper
from ckpt.training.fsdp import WRAPPED, Fsdp
from ckpt.training.shards import FlatShard, local_part
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line

UNSET = "unset"  # the traits of a buffer or a parameter that is registered as None


def traits_of(tensor: torch.Tensor | None) -> Any:
    """What a restore does not take from `load_state_dict`. It is stored, so it is plain."""
    if tensor is None:
        return UNSET
    return None if is_lazy(tensor) else tuple(tensor.shape), tensor.dtype, tensor.requires_grad


class ModuleState:
    def __init__(self, root: nn.Module) -> None:
        self.root, self.fsdp = root, Fsdp(root)
        self.plain_name = _plain_names(root)

    def capture(self) -> dict[str, Any]:
        # Detaching takes longer than all the rest, but a module's own method may insist.
        is_usual = type(self.root).state_dict is nn.Module.state_dict
        with self.fsdp.without_gathering():
            tree = self.root.state_dict(keep_vars=True) if is_usual else self.root.state_dict()
        if self.fsdp.is_flat:
            tree = self.fsdp.unflatten(tree)
        return dict(zip(map(self.plain_name, tree), tree.values(), strict=True))

    def tensors(self) -> dict[str, Any]:
        """The parameters and buffers, whether or not `state_dict` has them."""
        return {key: getattr(layer, name) for key, (layer, name) in self._places().items()}

    def load(self, name: str, saved: Mapping[str, Any], changed: Mapping[str, Any]) -> None:
        """`changed` has the traits, at the start and at the save, of those that differ in them."""
        self.fsdp.drop_gathered()
        places = self._places()
        for key, (_, traits) in changed.items():
            _change(*places[key], saved.get(key), traits)
        own = set(map(id, self.tensors().values()))
        with self.fsdp.without_gathering():
            current = self.root.state_dict()  # it has the version marks that loading wants
            count = len(current)
            for key in list(current):
                value: Any = saved.get(self._key(key))
                is_flat = isinstance(value, FlatShard) or self._key(key) not in saved
                # Loading it onto itself could fail, or quantize it again.
                is_loaded = id(value) in own and is_wrapper(local_part(value))
                if is_loaded or is_flat or is_lazy(value):
                    del current[key]
                    continue
                if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
                    _make_room_for_sparse(current[key], value, places.get(self._key(key)))
                current[key] = value
            options = {} if len(current) == count else {"strict": False}
            try:
                self.root.load_state_dict(current, **options)
            except RuntimeError as error:  # a buffer's shape, which some modules adapt to
                raise ResurgeError(f"{name}: {one_line(str(error))}") from None

    def _key(self, key: str) -> str:
        return self.plain_name(key.replace(WRAPPED, ""))

    def _places(self) -> dict[str, tuple[nn.Module, str]]:
        return {
            self._key(f"{path}.{name}".lstrip(".")): (layer, name)
            for path, layer in self.root.named_modules(remove_duplicate=False)
            for name in (
                *layer._parameters.keys(),
                *layer._buffers.keys(),
            )  # TorchScript's lack iter
        }


def _change(layer: nn.Module, name: str, saved: Any, traits: Any) -> None:
    """Do to a parameter or a buffer what the saved run has done to it since its start."""
    tensor = getattr(layer, name)
    if traits == UNSET:
        setattr(layer, name, None)
        return
    if isinstance(saved, torch.Tensor) and not is_lazy(saved):
        if is_lazy(tensor):
            tensor.materialize(saved.shape)
        elif tensor is None or (name in layer._buffers and traits_of(tensor)[:2] != traits[:2]):
            is_parameter = name in layer._parameters
            setattr(layer, name, nn.Parameter(saved, traits[2]) if is_parameter else saved)
        elif traits_of(tensor)[:2] != traits[:2]:
            tensor.data = saved.data  # the optimizers know it by its identity
    if traits and isinstance(tensor, nn.Parameter):
        tensor.requires_grad = traits[2]


def _make_room_for_sparse(tensor: Any, saved: torch.Tensor, place: Any) -> None:
    """In the compressed layouts, `copy_` wants as many elements on both sides."""
    if place and tensor.layout is saved.layout is not torch.sparse_coo:
        getattr(*place).resize_as_sparse_(saved)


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
