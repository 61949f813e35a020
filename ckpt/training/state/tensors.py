"""A tree of state, taken apart into plain tensors and other values as DCP does it.

Finding NaN and infinity, in the state and in the losses that led to it.

Objects that are saved as the plain tensors inside them, and how to rebuild them from those.

Tensors of which a rank holds only a part: DTensors, and the parameters of FSDP1.
"""

import cmath
import functools
import math
import pkgutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.nn.parameter import is_lazy

from ckpt.training.torch_internals import (
    StridedShard,
    chunks_of,
    foreach_norm,
    make_wrapper_subclass,
)
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError

Shape = tuple[int, ...]
Group = tuple[int, ...]
# A DTensor's mesh as (device type, shape, names), and its placements, in plain tuples
Distribution = tuple[tuple[str, Shape, tuple[str, ...] | None], tuple[tuple[Any, ...], ...]]

_PLACEMENTS: dict[str, Any] = {
    "replicate": Replicate,
    "partial": Partial,
    "shard": Shard,
    "strided": lambda dim, factor: StridedShard(dim, split_factor=factor),
}


class Sharding(NamedTuple):
    first_rank: int  # of all that hold a part
    replicas: Group  # the ranks that should hold the same part as this one


@dataclass(eq=False)
class FlatShard:
    """The elements from `start` on of a tensor that was flattened before it was split."""

    part: torch.Tensor
    start: int
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    sharding: Sharding


Leaf = torch.Tensor | FlatShard


def local_part(tensor: Leaf) -> torch.Tensor:
    """Call it without gradients, or a DTensor makes a new one each time."""
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    return tensor.part if isinstance(tensor, FlatShard) else tensor


def offsets_of(tensor: Leaf) -> Shape:
    """Where the local part begins. A flat shard has one offset, into the flattened tensor."""
    if isinstance(tensor, DTensor):
        return tuple(chunks_of(tensor)[0].offsets)
    return (tensor.start,) if isinstance(tensor, FlatShard) else (0,) * tensor.dim()


def regions_of(tensor: Leaf) -> Iterator[tuple[Shape, torch.Tensor]]:
    """The local part as boxes within the whole tensor, each with its offsets."""
    if not isinstance(tensor, FlatShard):
        yield offsets_of(tensor), local_part(tensor)
        return
    boxes = list(boxes_of_range(tuple(tensor.shape), tensor.start, tensor.start + len(tensor.part)))
    views = tensor.part.split([math.prod(sizes) for _, sizes in boxes]) if boxes else ()
    for (offsets, sizes), view in zip(boxes, views, strict=True):
        yield offsets, view.view(sizes)


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and sizes of the boxes that hold a range of a flattened tensor, in order."""
    if not shape and start < stop:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        if rows := 0 if column else (stop - start) // row_size:
            yield (row, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * row_size
            continue
        end = min(row_size, column + stop - start)
        for offsets, sizes in boxes_of_range(shape[1:], column, end):
            yield (row, *offsets), (1, *sizes)
        start += end - column


def sharding_of(tensor: Leaf) -> Sharding | None:
    if not isinstance(tensor, DTensor):
        return tensor.sharding if isinstance(tensor, FlatShard) else None
    ranks, coordinate = tensor.device_mesh.mesh, tensor.device_mesh.get_coordinate()
    along_replicas = tuple(
        slice(None) if placement.is_replicate() else index
        for placement, index in zip(tensor.placements, coordinate or (), strict=False)
    )
    return Sharding(int(ranks.min()), tuple(sorted(ranks[along_replicas].flatten().tolist())))


def distribution_of(key: str, tensor: DTensor) -> Distribution:
    placements: list[tuple[Any, ...]] = []
    placement: Any
    for placement in tensor.placements:
        if type(placement) is Replicate:
            placements.append(("replicate",))
        elif type(placement) is Partial:
            placements.append(("partial", placement.reduce_op))
        elif type(placement) is Shard:
            placements.append(("shard", placement.dim))
        elif type(placement) is StridedShard:
            placements.append(("strided", placement.dim, placement.split_factor))
        else:
            raise ResurgeError(
                f"cannot save {key}, a DTensor that is placed as {placement!r}; "
                "redistribute it first, or leave it out of state"
            )
    return _describe(tensor.device_mesh), tuple(placements)


def is_replicated(distribution: Distribution) -> bool:
    return all(kind == "replicate" for kind, *_ in distribution[1])


def placements_in(distribution: Distribution) -> list[Any]:
    return [_PLACEMENTS[kind](*arguments) for kind, *arguments in distribution[1]]


def find_mesh(distribution: Distribution, meshes: Iterable[DeviceMesh]) -> DeviceMesh | None:
    """The script's mesh that is most like the saved one. One over all ranks can be made anew."""
    device_type, shape, names = described = distribution[0]
    alike = [mesh for mesh in meshes if mesh.ndim >= len(shape)]
    alike.sort(key=lambda mesh: _describe(mesh) != described)
    for mesh in alike:
        if mesh.ndim == len(shape) and mesh.mesh_dim_names == names:
            return mesh
        if names and set(names) < set(mesh.mesh_dim_names or ()):
            return mesh[names]
    if dist.is_initialized() and math.prod(shape) == dist.get_world_size():
        return dist.init_device_mesh(device_type, shape, mesh_dim_names=names)
    return next((mesh for mesh in alike if mesh.ndim == len(shape)), None)


def with_local(like: DTensor, local: torch.Tensor) -> DTensor:
    """A DTensor that is placed as `like` is. `from_local` would move an offloaded tensor."""
    names, context = like.__tensor_flatten__()
    inner = {name: getattr(like, name) for name in names} | {names[0]: local}
    made = DTensor.__tensor_unflatten__(inner, context, like.shape, like.stride())
    return cast(DTensor, made.requires_grad_(False))


def _describe(mesh: DeviceMesh) -> tuple[str, Shape, tuple[str, ...] | None]:
    return mesh.device_type, tuple(mesh.shape), mesh.mesh_dim_names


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


_HAVE_NORMS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BYTES_AT_ONCE = 1 << 22
_LOSSES_AT_ONCE = 256


class NotFinite(ResurgeError):
    def __init__(self, what: str, step: int, since: int | None = None) -> None:
        """`since` is the step at which the loss went non-finite, if it did."""
        super().__init__(what, step, since, cause=Cause.NUMERICS)
        self.since = since

    def __str__(self) -> str:
        what, step, since = self.args
        origin = "" if since is None else f"the loss first went non-finite at step {since}, and "
        return (
            f"{what} is not finite at step {step}, which is not saved; "
            f"{origin}the run can go on from its last checkpoint"
        )


class Losses:
    """The steps since the last save whose loss was not finite. Noting one never waits for a GPU."""

    def __init__(self) -> None:
        self.gpus: set[torch.device] = set()
        self._steps: list[int] = []
        # On a GPU: the latest losses by step, and for earlier ones whether each was finite
        self._latest: dict[int, torch.Tensor] = {}
        self._earlier: list[tuple[list[int], torch.Tensor]] = []
        self._applied_step: int | None = None

    def note(self, step: int, loss: Any, *, is_applied: bool) -> None:
        self._applied_step = step if is_applied else None
        if loss is None:
            return
        if type(loss) is torch.Tensor and loss.is_cpu and not loss.ndim:
            loss = loss.item()
        elif type(loss) is not float:
            # The sum is a copy. A CUDA graph's own output is gone after its next replay.
            tensor = local_part(torch.as_tensor(loss).detach())
            loss = (tensor.abs() if tensor.is_complex() else tensor).sum(dtype=torch.float64)
            if not loss.is_cpu:
                self._latest[step] = loss
                if len(self._latest) >= _LOSSES_AT_ONCE:
                    self.gather()
                return
        if not cmath.isfinite(loss):
            self._steps.append(step)

    def gather(self) -> None:
        """Call it in the training thread, whose stream this belongs on, before `judge`."""
        if self._latest:
            device = next(iter(self._latest.values())).device
            losses = torch.stack([loss.to(device) for loss in self._latest.values()])
            self._earlier.append((list(self._latest), losses.isfinite()))
            self._latest, self.gpus = {}, self.gpus | {device}

    def judge(self) -> tuple[bool, int | None]:
        """Whether the last loss was applied though not finite, and where the last bad run began."""
        bad = set(self._steps)
        for steps, flags in self._earlier:
            bad |= {step for step, ok in zip(steps, flags.tolist(), strict=True) if not ok}
        return self._applied_step in bad, max((s for s in bad if s - 1 not in bad), default=None)


def non_finite(named: Iterable[tuple[str, torch.Tensor]]) -> list[str]:
    """A norm takes one pass and no memory. It can overflow, so a suspect gets a closer look."""
    found, floats = [], []
    with torch.inference_mode():
        for key, tensor in named:
            tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            if tensor.dtype in _HAVE_NORMS:
                floats.append((key, tensor))
            elif tensor.is_floating_point() and _has_non_finite_byte(tensor):
                found.append(key)
        for device in {tensor.device for _, tensor in floats}:
            here = [(key, tensor) for key, tensor in floats if tensor.device == device]
            finite = torch.stack(foreach_norm([tensor for _, tensor in here])).isfinite().tolist()
            suspects = (pair for pair, is_finite in zip(here, finite, strict=True) if not is_finite)
            found += [key for key, tensor in suspects if not tensor.isfinite().all()]
    return found


def _has_non_finite_byte(tensor: torch.Tensor) -> bool:
    """torch has hardly any arithmetic for the float8 types."""
    chunks = tensor.view(torch.uint8).reshape(-1).split(_BYTES_AT_ONCE)
    return any(chunk.eq(code).any() for chunk in chunks for code in _non_finite_bytes(tensor.dtype))


@functools.cache
def _non_finite_bytes(dtype: torch.dtype) -> list[int]:
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    try:
        return codes[~codes.view(dtype).float().isfinite()].tolist()
    except RuntimeError:  # pairs of float4, which has neither NaN nor infinity
        return []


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
