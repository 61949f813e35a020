"""A tree of state, taken apart as DCP does it, and the outline that puts it together again.

Left to itself, DCP keeps one rank's value for a key, turns keys into strings and drops what is
empty. So each rank also stores its outline: its whole tree, pickled, with a number in the place of
each tensor.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from slurm_hooks.core.errors import ResurgeError

Route = tuple[str | int, ...]

# Any other kind of tensor is pickled, like a value.
_KIND = attrgetter("layout", "is_quantized", "is_nested", "is_meta")
_DENSE = torch.strided, False, False, False


class Leaves(NamedTuple):
    routes: list[Route]
    tensors: list[torch.Tensor]
    values: list[tuple[Route, Any]]

    def by_key(self) -> dict[str, torch.Tensor]:
        """Under DCP's keys. DCP would refuse two that read alike, such as 1 and "1"."""
        keyed: dict[str, torch.Tensor] = {}
        for route, tensor in zip(self.routes, self.tensors, strict=True):
            key = key_of(route)
            while key in keyed:
                key += "~"
            keyed[key] = tensor
        return keyed


def key_of(route: Route) -> str:
    return ".".join(map(str, route))


def leaves_of(tree: Mapping[str, Any]) -> Leaves:
    leaves = Leaves([], [], [])
    _walk((), tree, leaves)
    return leaves


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Call it without gradients, or a DTensor makes a new one each time."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class ValuePickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """A tensor's own way of pickling cannot read the newer types back, such as FP8."""
        if type(item) is not torch.Tensor:
            return NotImplemented
        torch.save(item, file := io.BytesIO())
        return partial(torch.load, weights_only=False), (io.BytesIO(file.getvalue()),)


def pickle_outline(outline: object, leaves: Leaves) -> bytes:
    numbers = {id(tensor): number for number, tensor in enumerate(leaves.tensors)}

    class Pickler(ValuePickler):
        def persistent_id(self, item: Any) -> int | None:
            return numbers.get(id(item))

    file = io.BytesIO()
    try:
        Pickler(file, protocol=5).dump(outline)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        culprits = (key_of(route) for route, value in leaves.values if not _can_pickle(value))
        raise ResurgeError(
            f"cannot save {next(culprits, 'the state')}: {error}; leave it out of state"
        ) from None
    return file.getvalue()


def unpickle_outline(file: io.BytesIO, tensor: Callable[[int], torch.Tensor]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> torch.Tensor:
            return tensor(pid)

    return Unpickler(file).load()


def _walk(route: Route, branch: Mapping[Any, Any] | list[Any], leaves: Leaves) -> None:
    children: Iterable[tuple[str | int, Any]]
    if isinstance(branch, list):
        children = enumerate(branch)
    else:
        children = zip(map(str, branch), branch.values(), strict=True)
    for key, child in children:
        if isinstance(child, torch.Tensor) and not is_lazy(child) and _KIND(child) == _DENSE:
            leaves.routes.append((*route, key))
            leaves.tensors.append(child)
        elif type(child) is dict or _is_branch(child):
            _walk((*route, key), child, leaves)
        else:
            leaves.values.append(((*route, key), child))


def _is_branch(item: Any) -> bool:
    """DCP looks into a list only for tensors and mappings, and never into a tuple."""
    if not isinstance(item, list):
        return isinstance(item, Mapping)
    kinds = set(map(type, item))
    if any(issubclass(kind, torch.Tensor | Mapping) for kind in kinds):
        return True
    return any(issubclass(kind, list) for kind in kinds) and any(map(_is_branch, item))


def _can_pickle(value: object) -> bool:
    try:
        return bool(pickle.dumps(value))
    except (pickle.PicklingError, TypeError, AttributeError):
        return False
