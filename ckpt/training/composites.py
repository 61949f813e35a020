"""Objects that are saved as the plain tensors inside them, and how to rebuild them from those."""

import pkgutil
from enum import Enum
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ckpt.training.shards import (
    FlatShard,
    Leaf,
    distribution_of,
    is_replicated,
    local_part,
    with_local,
)
from ckpt.training.torch_internals import make_wrapper_subclass
from slurm_hooks.core.errors import ResurgeError

# A smaller array is pickled, like any other value.
LARGE_ARRAY_BYTES = 1 << 20
_DISPATCH = torch.Tensor.__torch_dispatch__


class Form(Enum):
    ARRAY = "array"  # of NumPy
    SUBCLASS = "subclass"  # of Tensor, with elements of its own
    WRAPPER = "wrapper"  # a subclass of Tensor whose elements lie in other tensors, as torchao's
    SHARDED_WRAPPER = "sharded wrapper"  # in a DTensor, and split just as its inner tensors are
    LOCAL = "local"  # a sharded tensor whose parts do not add up to one tensor


class Parts(NamedTuple):
    form: Form
    kind: str  # the class, as `module:name`
    inner: dict[str, Any]
    # The inner tensor that has the whole's shape and type, if there is just one. It is stored under
    # the whole's key, where DCP's own reader looks for it.
    main: str | None
    context: Any


def is_wrapper(item: object) -> bool:
    kind: Any = type(item)
    return isinstance(item, torch.Tensor) and kind.__torch_dispatch__ is not _DISPATCH


def is_large_array(item: object) -> bool:
    return (
        type(item) in (numpy.ndarray, numpy.memmap)
        and isinstance(item, numpy.ndarray)
        and item.nbytes >= LARGE_ARRAY_BYTES
        and not item.dtype.hasobject
    )


def take_apart(key: str, item: Any, *, is_local: bool = False) -> Parts | None:
    """None for a tensor that is saved as it is. `is_local` keeps each rank's part to itself."""
    if isinstance(item, numpy.ndarray):
        return Parts(Form.ARRAY, "", {"data": _as_tensor(item)}, "data", item.dtype)
    if isinstance(item, FlatShard):
        return Parts(Form.LOCAL, "", {"local": item.part}, None, None) if is_local else None
    if isinstance(item, DTensor):
        return _take_dtensor_apart(key, item, is_local)
    if is_wrapper(item):
        return _unwrap(item)
    if type(item) is torch.Tensor or issubclass(type(item), nn.Parameter):
        return None
    data = torch.Tensor.as_subclass(item, torch.Tensor)
    return Parts(Form.SUBCLASS, _name(item), {"data": data}, "data", dict(vars(item)))


def rebuild_array(data: torch.Tensor, dtype: numpy.dtype[Any]) -> Any:
    array = data.cpu().numpy()
    return array if array.dtype == dtype else array.view(dtype)[..., 0]


def rebuild_subclass(
    parts: Parts, kind: Any, shape: torch.Size, strides: Any, dtype: torch.dtype
) -> torch.Tensor:
    inner = parts.inner
    if parts.form is Form.SUBCLASS:
        made, attributes = inner["data"].as_subclass(kind), parts.context
    elif hasattr(kind, "__tensor_unflatten__"):
        others, context = parts.context
        made = kind.__tensor_unflatten__(inner | others, context, shape, strides)
        attributes = inner  # the class may have copied or dropped some
    else:
        device = next((local_part(tensor).device for tensor in inner.values()), "cpu")
        made = make_wrapper_subclass(kind, shape, strides=strides, dtype=dtype, device=device)
        attributes = inner | parts.context[0]
    for name, value in attributes.items():
        if getattr(made, name, None) is not value:
            setattr(made, name, value)
    assert isinstance(made, torch.Tensor)
    return made


def find_class(key: str, name: str, live: object) -> Any:
    """The live tensor's class will do, even if it has moved to another module since the save."""
    if type(live).__qualname__ == name.partition(":")[2]:
        return type(live)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        raise ResurgeError(
            f"{key} was saved as a {name.replace(':', '.')}, which cannot be imported; "
            "install the package that defines it"
        ) from None


def is_transparent(tensor: Leaf) -> bool:
    """Whether it has its values in one plain tensor, as a float8 layer has its master weights."""
    return not is_wrapper(local := local_part(tensor)) or _unwrap(local).main is not None


def _unwrap(wrapper: Any) -> Parts:
    if hasattr(wrapper, "trigger_wait"):  # the result of a collective that is under way
        wrapper.trigger_wait()
    if hasattr(wrapper, "__tensor_flatten__"):
        names, context = wrapper.__tensor_flatten__()
        attributes = {name: getattr(wrapper, name) for name in names}
    else:
        attributes, context = vars(wrapper), None
    inner = {name: item for name, item in attributes.items() if isinstance(item, torch.Tensor)}
    others = {name: item for name, item in attributes.items() if name not in inner}
    sized = [name for name, tensor in inner.items() if tensor.dim() or not wrapper.dim()]
    is_like = [(inner[n].shape, inner[n].dtype) == (wrapper.shape, wrapper.dtype) for n in sized]
    main = sized[0] if is_like == [True] else None
    return Parts(Form.WRAPPER, _name(wrapper), inner, main, (others, context))


def _take_dtensor_apart(key: str, tensor: DTensor, is_local: bool) -> Parts | None:
    local = tensor.to_local()
    if not (is_local or any(placement.is_partial() for placement in tensor.placements)):
        if not is_wrapper(local):
            return None
        parts = _unwrap(local)
        if {inner.shape for inner in parts.inner.values() if inner.dim()} == {local.shape}:
            lifted = {n: with_local(tensor, t) if t.dim() else t for n, t in parts.inner.items()}
            return parts._replace(form=Form.SHARDED_WRAPPER, inner=lifted)
    distribution = distribution_of(key, tensor)
    main = "local" if is_replicated(distribution) else None
    return Parts(Form.LOCAL, "", {"local": local}, main, distribution)


def _as_tensor(array: Any) -> torch.Tensor:
    """It shares the array's memory, unless that is read-only or runs backwards."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = numpy.array(array)
    try:
        return torch.from_numpy(array)
    except (TypeError, ValueError):  # records, dates, text, or another byte order
        return torch.from_numpy(array[..., None].view(numpy.uint8))


def _name(item: object) -> str:
    return f"{type(item).__module__}:{type(item).__qualname__}"
