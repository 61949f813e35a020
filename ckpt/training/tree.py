"""A tree of state, taken apart into plain tensors and other values as DCP does it."""

from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckpt.training.composites import Parts, is_large_array, take_apart
from ckpt.training.shards import FlatShard, Leaf, local_part
from slurm_hooks.core.errors import ResurgeError

Route = tuple[str | int, ...]
# Holds what is Resurge's own, such as gradients. No entry of `state` may have this name.
RESERVED_NAME = "_resurge"

# Any other kind of tensor is pickled, like a value.
_KIND = attrgetter("layout", "is_quantized", "is_nested", "is_meta")
_DENSE = torch.strided, False, False, False
_PLAIN = frozenset({torch.Tensor, nn.Parameter})


class Composite(NamedTuple):
    route: Route
    whole: Any
    parts: Parts  # with a reference in the place of each inner tensor


class FlatStateDict:
    """A reference n stands for `tensors[n]`, and ~n for `composites[n]`."""

    def __init__(self, local_keys: Collection[str] = (), *, splits: bool = True) -> None:
        """Sharded tensors under `local_keys` are saved rank by rank."""
        self.routes: list[Route] = []
        self.tensors: list[Leaf] = []
        self.composites: list[Composite] = []
        self.values: list[tuple[Route, Any]] = []
        self._local_keys, self._splits = local_keys, splits

    def by_key(self) -> dict[str, Leaf]:
        return dict(zip(_unique_keys(self.routes), self.tensors, strict=True))

    def local_parts(self) -> list[torch.Tensor]:
        tensors: list[Any] = self.tensors
        return list(tensors if _PLAIN.issuperset(map(type, tensors)) else map(local_part, tensors))

    def composites_by_key(self) -> dict[str, Composite]:
        keys = _unique_keys(composite.route for composite in self.composites)
        return dict(zip(keys, self.composites, strict=True))

    def walk(self, route: Route, branch: Mapping[Any, Any] | list[Any]) -> None:
        children: Iterable[tuple[str | int, Any]]
        if isinstance(branch, list):
            children = enumerate(branch)
        else:
            children = zip(map(str, branch), branch.values(), strict=True)
        for key, child in children:
            if (kind := type(child)) in _PLAIN and _KIND(child) == _DENSE:  # add(), but quicker
                self.routes.append((*route, key))
                self.tensors.append(child)
            elif kind is dict or _is_branch(child):
                self.walk((*route, key), child)
            elif is_dense(child) or (self._splits and is_large_array(child)):
                self.add((*route, key), child)
            else:
                self.values.append(((*route, key), child))

    def add(self, route: Route, item: Any) -> int:
        """Add a dense tensor or an array, and return its reference."""
        key = key_of(route)
        parts = take_apart(key, item, is_local=key in self._local_keys) if self._splits else None
        if parts is None:
            self.routes.append(route)
            self.tensors.append(item)
            return len(self.tensors) - 1
        references = {}
        for name, inner in parts.inner.items():
            if not is_dense(inner):
                raise ResurgeError(
                    f"cannot save {key}, whose {name} is not a dense tensor; leave it out of state"
                )
            references[name] = self.add(route if name == parts.main else (*route, name), inner)
        self.composites.append(Composite(route, item, parts._replace(inner=references)))
        return ~(len(self.composites) - 1)


def key_of(route: Route) -> str:
    return ".".join(map(str, route))


def leaves_of(tree: Mapping[str, Any], local_keys: Collection[str] = ()) -> FlatStateDict:
    (leaves := FlatStateDict(local_keys)).walk((), tree)
    return leaves


def whole_leaves_of(tree: Mapping[str, Any]) -> FlatStateDict:
    """With each tensor as the script sees it, whatever it is made of."""
    (leaves := FlatStateDict(splits=False)).walk((), tree)
    return leaves


def is_dense(item: object) -> bool:
    if not isinstance(item, torch.Tensor):
        return isinstance(item, FlatShard)
    return not is_lazy(item) and _KIND(item) == _DENSE


def _unique_keys(routes: Iterable[Route]) -> list[str]:
    """DCP's keys. DCP would refuse two that read alike, such as 1 and "1"."""
    keys: dict[str, None] = {}
    for key in map(key_of, routes):
        while key in keys:
            key += "~"
        keys[key] = None
    return list(keys)


def _is_branch(item: Any) -> bool:
    """DCP looks into a list only for tensors and mappings, and never into a tuple."""
    if not isinstance(item, list):
        return isinstance(item, Mapping)
    kinds = set(map(type, item))
    if any(issubclass(kind, torch.Tensor | Mapping) for kind in kinds):
        return True
    return any(issubclass(kind, list) for kind in kinds) and any(map(_is_branch, item))
