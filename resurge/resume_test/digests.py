"""Reduces tensors, and containers of plain values, to digests that compare across processes."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy
import torch
import xxhash

from ckpt.training.state.tensors import to_local

CONTAINERS = (dict, list, tuple, deque)
SCALARS = (bool, int, float, complex, str, bytes, type(None), numpy.generic)
# A variable may hold the whole dataset.
_MAX_ITEMS, _MAX_ELEMENTS = 5000, 1 << 20
_MAX_DEPTH = 8
_LISTED_TENSORS = 8


class Digest(NamedTuple):
    """Holds the digest of a value, and those of its first tensors that are not scalars."""

    text: str
    tensors: tuple[str, ...]


class Digester:
    """Digests values as they are at one moment, and reads each tensor only once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, bool], tuple[object, str]] = {}  # keeps the ids in use

    def digest(self, value: object, *, is_whole: bool = False) -> Digest:
        """Return a digest of every bit or, unless `is_whole`, of a sample of what is large."""
        checksum, tensors = xxhash.xxh3_64(), list[str]()
        for leaf in islice(_leaves(value, _MAX_DEPTH), None if is_whole else _MAX_ITEMS):
            if isinstance(leaf, torch.Tensor | numpy.ndarray):
                if (key := (id(leaf), is_whole)) not in self._known:
                    self._known[key] = leaf, _digest_elements(leaf, is_whole)
                text = self._known[key][1]
                if len(tensors) < _LISTED_TENSORS and not text.startswith("[]"):
                    tensors.append(text)
            else:
                text = repr(leaf) if isinstance(leaf, SCALARS) else type(leaf).__name__
            checksum.update(f"{text},".encode(errors="replace"))
        return Digest(checksum.hexdigest(), tuple(tensors))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return the tensors that an optimizer updates."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizer_state(optimizer: torch.optim.Optimizer) -> object:
    """Return an optimizer's state and settings. Its `state_dict` may be a collective."""
    settings = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    return settings, [optimizer.state.get(p) or None for p in parameters_of(optimizer)]


def _leaves(value: Any, depth: int) -> Iterator[object]:
    if not (depth and isinstance(value, CONTAINERS)):
        yield value
        return
    yield len(value)
    if isinstance(value, dict):  # a restore may change the order
        value = sorted(value.items(), key=_sort_key) if len(value) < _MAX_ITEMS else value.items()
    for item in value:
        yield from _leaves(item, depth - 1)


def _sort_key(item: tuple[object, object]) -> str:
    return str(item[0]) if isinstance(item[0], SCALARS) else ""


@torch.no_grad()
def _digest_elements(value: Any, is_whole: bool) -> str:
    data: bytes | memoryview
    try:
        if isinstance(value, numpy.ndarray):
            if value.dtype.hasobject or isinstance(value, numpy.memmap):
                return str(list(value.shape))
            data = value.flat[:: value.size // _MAX_ELEMENTS + 1].tobytes()
        else:
            local = to_local(value.detach())
            if not local.untyped_storage().size():  # FSDP has freed it
                return str(list(value.shape))
            flat = local.reshape(-1)[:: 1 if is_whole else local.numel() // _MAX_ELEMENTS + 1]
            copy = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
            data = copy.view(torch.uint8).numpy().data
        return f"{list(value.shape)}{xxhash.xxh3_64_hexdigest(data)}"
    except (RuntimeError, TypeError, ValueError):  # sparse, lazy or on the meta device
        return type(value).__name__
