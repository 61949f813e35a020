"""Tensors of which a rank holds only a part: DTensors, and the parameters of FSDP1."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard

from ckpt.training.torch_internals import StridedShard, chunks_of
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
