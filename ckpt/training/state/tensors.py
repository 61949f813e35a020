"""The tensors in a state dict: flattening it, locating shards, and finding NaN and infinity.

As in torch.distributed.checkpoint (DCP), a value's *key path* is the keys that lead to it in the
nested state dict, and its *FQN* is those keys joined by dots. A *chunk* is a rectangular region of
a tensor. Only plain, dense tensors are written. A *composite* (a tensor subclass, a large NumPy
array or an irregular DTensor) is decomposed into such tensors, and rebuilt from them on a load.
"""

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

from ckpt.storage.io import LARGE_BYTES
from ckpt.training.torch_internals import StridedShard, chunks_of, foreach_norm, make_wrapper
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.processes import MADV_HUGEPAGE, madvise

Shape = tuple[int, ...]
RankGroup = tuple[int, ...]
KeyPath = tuple[str | int, ...]
# A DTensor's mesh as (device type, shape, names), and its placements. It is stored, so it is plain.
PlacementSpec = tuple[tuple[str, Shape, tuple[str, ...] | None], tuple[tuple[Any, ...], ...]]

# The top-level key for what Resurge adds, such as gradients. No entry of `state` may have it.
RESERVED_NAME = "_resurge"
LARGE_ARRAY_BYTES = 1 << 20  # a smaller array is pickled, like any other value

_PLACEMENTS: dict[str, Any] = {
    "replicate": Replicate,
    "partial": Partial,
    "shard": Shard,
    "strided": lambda dim, factor: StridedShard(dim, split_factor=factor),
}
_LAYOUT = attrgetter("layout", "is_quantized", "is_nested", "is_meta")
_DENSE = torch.strided, False, False, False  # a tensor with any other _LAYOUT is pickled
_PLAIN_TYPES = frozenset({torch.Tensor, nn.Parameter})
_DEFAULT_DISPATCH = torch.Tensor.__torch_dispatch__
_DTYPES_WITH_NORM = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FLOAT8_SCAN_BYTES = 1 << 22


class Sharding(NamedTuple):
    """Says which ranks hold a sharded tensor."""

    first_rank: int  # the lowest that holds any shard
    replicas: RankGroup  # those that should hold the same shard as this rank


@dataclass(eq=False)
class FlatShard:
    """Holds FSDP1's shard of a parameter: the elements from `start` on of the flattened tensor."""

    local: torch.Tensor
    start: int
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    sharding: Sharding


AnyTensor = torch.Tensor | FlatShard


class CompositeKind(Enum):
    """Says how a composite is decomposed. The values are stored in checkpoints."""

    ARRAY = "array"  # of NumPy
    SUBCLASS = "subclass"  # of Tensor, with storage of its own
    WRAPPER = "wrapper"  # a subclass of Tensor whose elements lie in inner tensors, as torchao's
    SHARDED_WRAPPER = "sharded wrapper"  # in a DTensor, and sharded just as its inner tensors are
    RANK_LOCAL = "local"  # a sharded tensor whose shards do not add up to one tensor


class CompositeParts(NamedTuple):
    """Holds a composite's inner tensors, and all else that it takes to rebuild it."""

    kind: CompositeKind
    class_name: str  # as `module:name`
    inner: dict[str, Any]
    # The inner tensor that has the composite's shape and dtype, if there is just one. It is stored
    # under the composite's FQN, where DCP's own reader looks for it.
    main: str | None
    context: Any


class Composite(NamedTuple):
    """Describes a composite in a flattened state dict."""

    path: KeyPath
    original: Any
    parts: CompositeParts  # with a reference in the place of each inner tensor


class FlatStateDict:
    """Flattens a nested state dict as DCP does, into plain tensors, composites and other values.

    A *reference* n stands for `tensors[n]`, and ~n for `composites[n]`. Each rank saves its own
    shard of the `rank_local` FQNs. Without `decompose`, tensors stay as the script sees them.
    """

    def __init__(
        self, nested: Mapping[str, Any], rank_local: Collection[str] = (), *, decompose: bool = True
    ) -> None:
        self.tensors: list[AnyTensor] = []
        self.paths: list[KeyPath] = []  # of `tensors`
        self.composites: list[Composite] = []
        self.values: list[tuple[KeyPath, Any]] = []
        self._rank_local, self._decompose = rank_local, decompose
        self._walk((), nested)

    def by_fqn(self) -> dict[str, AnyTensor]:
        """Return the tensors by FQN, in order."""
        return dict(zip(_unique_fqns(self.paths), self.tensors, strict=True))

    def composites_by_fqn(self) -> dict[str, Composite]:
        """Return the composites by FQN, in order."""
        fqns = _unique_fqns(composite.path for composite in self.composites)
        return dict(zip(fqns, self.composites, strict=True))

    def local_tensors(self) -> list[torch.Tensor]:
        """Return this rank's shard of each tensor."""
        found: list[Any] = self.tensors
        return list(found if _PLAIN_TYPES.issuperset(map(type, found)) else map(to_local, found))

    def add(self, path: KeyPath, item: Any) -> int:
        """Add a dense tensor or an array, and return its reference."""
        fqn = to_fqn(path)
        parts = _decompose(fqn, item, fqn in self._rank_local) if self._decompose else None
        if parts is None:
            self.paths.append(path)
            self.tensors.append(item)
            return len(self.tensors) - 1
        references = {}
        for name, inner in parts.inner.items():
            if not is_dense(inner):
                raise ResurgeError(
                    f"cannot save {fqn}, whose {name} is not a dense tensor; leave it out of state"
                )
            references[name] = self.add(path if name == parts.main else (*path, name), inner)
        self.composites.append(Composite(path, item, parts._replace(inner=references)))
        return ~(len(self.composites) - 1)

    def _walk(self, path: KeyPath, container: Mapping[Any, Any] | list[Any]) -> None:
        children: Iterable[tuple[str | int, Any]]
        if isinstance(container, list):
            children = enumerate(container)
        else:
            children = zip(map(str, container), container.values(), strict=True)
        for key, child in children:
            if (cls := type(child)) in _PLAIN_TYPES and _LAYOUT(child) == _DENSE:  # a faster add()
                self.paths.append((*path, key))
                self.tensors.append(child)
            elif cls is dict or _is_traversed(child):
                self._walk((*path, key), child)
            elif is_dense(child) or (self._decompose and is_large_array(child)):
                self.add((*path, key), child)
            else:
                self.values.append(((*path, key), child))


def to_fqn(path: KeyPath) -> str:
    """Join a key path with dots."""
    return ".".join(map(str, path))


def _unique_fqns(paths: Iterable[KeyPath]) -> list[str]:
    """Return the FQNs, with "~" added where two read alike, as 1 and "1" do. DCP would refuse."""
    fqns: dict[str, None] = {}
    for fqn in map(to_fqn, paths):
        while fqn in fqns:
            fqn += "~"
        fqns[fqn] = None
    return list(fqns)


def _is_traversed(item: Any) -> bool:
    """Return whether DCP looks inside: a mapping, or a list with tensors or mappings. No tuple."""
    if not isinstance(item, list):
        return isinstance(item, Mapping)
    classes = set(map(type, item))
    if any(issubclass(cls, torch.Tensor | Mapping) for cls in classes):
        return True
    return any(issubclass(cls, list) for cls in classes) and any(map(_is_traversed, item))


def is_dense(item: object) -> bool:
    """Return whether this is a materialized, strided tensor, or a shard of one."""
    if not isinstance(item, torch.Tensor):
        return isinstance(item, FlatShard)
    return not is_lazy(item) and _LAYOUT(item) == _DENSE


def is_large_array(item: object) -> bool:
    """Return whether this is a NumPy array that is saved as a tensor instead of being pickled."""
    return (
        type(item) in (numpy.ndarray, numpy.memmap)
        and isinstance(item, numpy.ndarray)
        and item.nbytes >= LARGE_ARRAY_BYTES
        and not item.dtype.hasobject
    )


def is_wrapper(item: object) -> bool:
    """Return whether this is a wrapper subclass: a tensor with its own `__torch_dispatch__`."""
    cls: Any = type(item)
    return isinstance(item, torch.Tensor) and cls.__torch_dispatch__ is not _DEFAULT_DISPATCH


def has_plain_values(tensor: AnyTensor) -> bool:
    """Return whether one plain tensor holds its values, as with a float8 layer's master weights."""
    return not is_wrapper(local := to_local(tensor)) or _decompose_wrapper(local).main is not None


def to_local(tensor: AnyTensor) -> torch.Tensor:
    """Return this rank's shard. Call it under `no_grad`, or a DTensor makes a new one each time."""
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    return tensor.local if isinstance(tensor, FlatShard) else tensor


def local_offsets(tensor: AnyTensor) -> Shape:
    """Return where this rank's shard begins. A flat shard has one offset, into the flat tensor."""
    if isinstance(tensor, DTensor):
        return tuple(chunks_of(tensor)[0].offsets)
    return (tensor.start,) if isinstance(tensor, FlatShard) else (0,) * tensor.dim()


def local_chunks(tensor: AnyTensor) -> Iterator[tuple[Shape, torch.Tensor]]:
    """Yield this rank's shard as chunks of the global tensor: the offsets and a view of each."""
    if not isinstance(tensor, FlatShard):
        yield local_offsets(tensor), to_local(tensor)
        return
    stop = tensor.start + len(tensor.local)
    chunks = list(flat_range_chunks(tuple(tensor.shape), tensor.start, stop))
    views = tensor.local.split([math.prod(sizes) for _, sizes in chunks]) if chunks else ()
    for (offsets, sizes), view in zip(chunks, views, strict=True):
        yield offsets, view.view(sizes)


def flat_range_chunks(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Yield the offsets and sizes of the chunks that cover `tensor.flatten()[start:stop]`."""
    if not shape and start < stop:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        if full_rows := 0 if column else (stop - start) // row_size:
            yield (row, *(0 for _ in shape[1:])), (full_rows, *shape[1:])
            start += full_rows * row_size
            continue
        end = min(row_size, column + stop - start)
        for offsets, sizes in flat_range_chunks(shape[1:], column, end):
            yield (row, *offsets), (1, *sizes)
        start += end - column


def sharding_of(tensor: AnyTensor) -> Sharding | None:
    """Return which ranks hold a DTensor or a flat shard, and None for any other tensor."""
    if not isinstance(tensor, DTensor):
        return tensor.sharding if isinstance(tensor, FlatShard) else None
    ranks, coordinate = tensor.device_mesh.mesh, tensor.device_mesh.get_coordinate()
    along_replicas = tuple(
        slice(None) if placement.is_replicate() else index
        for placement, index in zip(tensor.placements, coordinate or (), strict=False)
    )
    return Sharding(int(ranks.min()), tuple(sorted(ranks[along_replicas].flatten().tolist())))


def spec_of(fqn: str, tensor: DTensor) -> PlacementSpec:
    """Describe a DTensor's mesh and placements in the form that is stored."""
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
                f"cannot save {fqn}, a DTensor with the unsupported placement {placement!r}; "
                "redistribute it first, or leave it out of state"
            )
    return _describe_mesh(tensor.device_mesh), tuple(placements)


def placements_in(spec: PlacementSpec) -> list[Any]:
    """Turn stored placements back into torch's."""
    return [_PLACEMENTS[name](*arguments) for name, *arguments in spec[1]]


def find_mesh(spec: PlacementSpec, meshes: Iterable[DeviceMesh]) -> DeviceMesh | None:
    """Return the script's mesh that is most like the saved one, or a new one over all ranks."""
    device_type, shape, names = saved = spec[0]
    candidates = [mesh for mesh in meshes if mesh.ndim >= len(shape)]
    candidates.sort(key=lambda mesh: _describe_mesh(mesh) != saved)
    for mesh in candidates:
        if mesh.ndim == len(shape) and mesh.mesh_dim_names == names:
            return mesh
        if names and set(names) < set(mesh.mesh_dim_names or ()):
            return mesh[names]
    if dist.is_initialized() and math.prod(shape) == dist.get_world_size():
        return dist.init_device_mesh(device_type, shape, mesh_dim_names=names)
    return next((mesh for mesh in candidates if mesh.ndim == len(shape)), None)


def _describe_mesh(mesh: DeviceMesh) -> tuple[str, Shape, tuple[str, ...] | None]:
    return mesh.device_type, tuple(mesh.shape), mesh.mesh_dim_names


def dtensor_like(like: DTensor, local: torch.Tensor) -> DTensor:
    """Wrap `local` in a DTensor placed as `like`. `from_local` would move an offloaded tensor."""
    names, context = like.__tensor_flatten__()
    inner = {name: getattr(like, name) for name in names} | {names[0]: local}
    dtensor = DTensor.__tensor_unflatten__(inner, context, like.shape, like.stride())
    return cast(DTensor, dtensor.requires_grad_(False))


def _decompose(fqn: str, item: Any, is_rank_local: bool) -> CompositeParts | None:
    """Return a composite's parts, or None for a tensor that is saved as it is."""
    if isinstance(item, numpy.ndarray):
        inner = {"data": _array_to_tensor(item)}
        return CompositeParts(CompositeKind.ARRAY, "", inner, "data", item.dtype)
    if isinstance(item, FlatShard) and is_rank_local:
        return CompositeParts(CompositeKind.RANK_LOCAL, "", {"local": item.local}, None, None)
    if isinstance(item, DTensor):
        return _decompose_dtensor(fqn, item, is_rank_local)
    if is_wrapper(item):
        return _decompose_wrapper(item)
    if type(item) is torch.Tensor or issubclass(type(item), nn.Parameter | FlatShard):
        return None
    inner = {"data": torch.Tensor.as_subclass(item, torch.Tensor)}
    return CompositeParts(CompositeKind.SUBCLASS, _class_of(item), inner, "data", dict(vars(item)))


def _decompose_wrapper(wrapper: Any) -> CompositeParts:
    if hasattr(wrapper, "trigger_wait"):  # the result of an asynchronous collective
        wrapper.trigger_wait()
    if hasattr(wrapper, "__tensor_flatten__"):
        names, context = wrapper.__tensor_flatten__()
        attributes = {name: getattr(wrapper, name) for name in names}
    else:
        attributes, context = vars(wrapper), None
    inner = {name: item for name, item in attributes.items() if isinstance(item, torch.Tensor)}
    others = {name: item for name, item in attributes.items() if name not in inner}
    sized = [name for name, tensor in inner.items() if tensor.dim() or not wrapper.dim()]
    matches = [(inner[n].shape, inner[n].dtype) == (wrapper.shape, wrapper.dtype) for n in sized]
    main = sized[0] if matches == [True] else None
    return CompositeParts(CompositeKind.WRAPPER, _class_of(wrapper), inner, main, (others, context))


def _decompose_dtensor(fqn: str, tensor: DTensor, is_rank_local: bool) -> CompositeParts | None:
    local = tensor.to_local()
    if not (is_rank_local or any(placement.is_partial() for placement in tensor.placements)):
        if not is_wrapper(local):
            return None
        parts = _decompose_wrapper(local)
        if {inner.shape for inner in parts.inner.values() if inner.dim()} == {local.shape}:
            sharded = {n: dtensor_like(tensor, t) if t.dim() else t for n, t in parts.inner.items()}
            return parts._replace(kind=CompositeKind.SHARDED_WRAPPER, inner=sharded)
    spec = spec_of(fqn, tensor)
    main = "local" if all(name == "replicate" for name, *_ in spec[1]) else None
    return CompositeParts(CompositeKind.RANK_LOCAL, "", {"local": local}, main, spec)


def _class_of(item: object) -> str:
    return f"{type(item).__module__}:{type(item).__qualname__}"


def _array_to_tensor(array: Any) -> torch.Tensor:
    """Share the array's memory with a tensor, or copy it if it is read-only or runs backwards."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = numpy.array(array)
    try:
        return torch.from_numpy(array)
    except (TypeError, ValueError):  # records, dates, text, or another byte order
        return torch.from_numpy(array[..., None].view(numpy.uint8))


def rebuild_array(data: torch.Tensor, dtype: numpy.dtype[Any]) -> Any:
    """Return the NumPy array that was saved as `data`."""
    array = data.cpu().numpy()
    return array if array.dtype == dtype else array.view(dtype)[..., 0]


def rebuild_subclass(
    parts: CompositeParts, cls: Any, shape: torch.Size, strides: Any, dtype: torch.dtype
) -> torch.Tensor:
    """Return an instance of a tensor subclass that shares the inner tensors in `parts`."""
    inner = parts.inner
    if parts.kind is CompositeKind.SUBCLASS:
        rebuilt, attributes = inner["data"].as_subclass(cls), parts.context
    elif hasattr(cls, "__tensor_unflatten__"):
        others, context = parts.context
        rebuilt = cls.__tensor_unflatten__(inner | others, context, shape, strides)
        attributes = inner  # the class may have copied or dropped some
    else:
        device = next((to_local(tensor).device for tensor in inner.values()), "cpu")
        rebuilt = make_wrapper(cls, shape, strides=strides, dtype=dtype, device=device)
        attributes = inner | parts.context[0]
    for name, value in attributes.items():
        if getattr(rebuilt, name, None) is not value:
            setattr(rebuilt, name, value)
    assert isinstance(rebuilt, torch.Tensor)
    return rebuilt


def find_class(fqn: str, class_name: str, live: object) -> Any:
    """Return a saved tensor subclass. The live tensor's will do, even if its module has changed."""
    if type(live).__qualname__ == class_name.partition(":")[2]:
        return type(live)
    try:
        return pkgutil.resolve_name(class_name)
    except (ImportError, AttributeError, ValueError):
        raise ResurgeError(
            f"{fqn} was saved as a {class_name.replace(':', '.')}, which cannot be imported; "
            "install the package that defines it"
        ) from None


class NonFiniteError(ResurgeError):
    """Refuses to save NaN or infinity. `since` is the step at which the loss went non-finite."""

    def __init__(self, what: str, step: int, since: int | None = None) -> None:
        super().__init__(what, step, since, cause=Cause.NUMERICS)
        self.step, self.since = step, since

    def __str__(self) -> str:
        what, step, since = self.args
        origin = "" if since is None else f"the loss first went non-finite at step {since}, and "
        return (
            f"{what} is not finite at step {step}, which is not saved; "
            f"{origin}the run can resume from its last checkpoint"
        )


def advise_huge_pages(tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
    """Ask for huge pages under the large CPU tensors. Return their addresses and sizes."""
    large = (tensor for tensor in tensors if tensor.is_cpu and tensor.nbytes >= LARGE_BYTES)
    regions = [(tensor.data_ptr(), tensor.nbytes) for tensor in large if tensor.is_contiguous()]
    for region in regions:
        madvise(*region, MADV_HUGEPAGE)
    return regions


def non_finite_fqns(named: Iterable[tuple[str, torch.Tensor]]) -> list[str]:
    """Return the FQNs of the tensors that hold NaN or infinity."""
    found, floats = [], []
    with torch.inference_mode():
        for fqn, tensor in named:
            tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            if tensor.dtype in _DTYPES_WITH_NORM:
                floats.append((fqn, tensor))
            elif tensor.is_floating_point() and _has_non_finite_byte(tensor):
                found.append(fqn)
        # A norm takes one pass and no memory. It can overflow, so a suspect gets a closer look.
        for device in {tensor.device for _, tensor in floats}:
            here = [(fqn, tensor) for fqn, tensor in floats if tensor.device == device]
            finite = torch.stack(foreach_norm([tensor for _, tensor in here])).isfinite().tolist()
            suspects = (pair for pair, is_finite in zip(here, finite, strict=True) if not is_finite)
            found += [fqn for fqn, tensor in suspects if not tensor.isfinite().all()]
    return found


def _has_non_finite_byte(tensor: torch.Tensor) -> bool:
    """Check a float8 tensor by its bytes, since torch has hardly any arithmetic for those types."""
    blocks = tensor.view(torch.uint8).reshape(-1).split(_FLOAT8_SCAN_BYTES)
    return any(block.eq(code).any() for block in blocks for code in _non_finite_bytes(tensor.dtype))


@functools.cache
def _non_finite_bytes(dtype: torch.dtype) -> list[int]:
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    try:
        return codes[~codes.view(dtype).float().isfinite()].tolist()
    except RuntimeError:  # pairs of float4, which has neither NaN nor infinity
        return []
