"""What there is to know about each tensor in the state. It seldom changes between snapshots."""

from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Shard

from ckpt.training.dcp_format import Shape, shard_offsets
from ckpt.training.state import TrainingState
from ckpt.training.tree import Leaves, Route

# Small tensors outside the model often agree across ranks by chance, and are cheap to keep apart.
_WORTH_SHARING_BYTES = 64 << 10
_TRAITS = attrgetter("shape", "dtype", "requires_grad")

Group = tuple[int, ...]


class Item(NamedTuple):
    key: str
    route: Route
    dtype: torch.dtype
    shape: Shape
    device: torch.device
    # This rank's part. It is the whole, except in a DTensor.
    offsets: Shape
    sizes: Shape
    same_as: int  # the first item with the same memory, as with tied weights; else its own number
    is_parameter: bool
    is_frozen: bool
    waits_for_optimizer: bool  # nothing but an optimizer's step should change it
    must_be_finite: bool
    may_be_shared: bool
    sharding: "Sharding | None"


class Sharding(NamedTuple):
    dims: tuple[int | None, ...]  # for each dimension of the mesh, the one that it splits
    first_rank: int
    replicas: Group  # the ranks that hold the same part as we do


def signature(leaves: Leaves, parts: list[torch.Tensor]) -> list[Any]:
    """While this stays the same, so does the inventory. `parts` are the local tensors."""
    addresses = list(map(torch.Tensor.data_ptr, parts))
    sharers = []
    if len(last_at := dict(zip(addresses, count()))) < len(parts):
        pairs = ((number, last_at[address]) for number, address in enumerate(addresses))
        sharers = [(a, b, parts[a].stride(), parts[b].stride()) for a, b in pairs if a != b]
    devices = list(map(attrgetter("device"), parts))
    return [leaves.routes, list(map(_TRAITS, leaves.tensors)), devices, sharers]


def take_inventory(leaves: Leaves, parts: list[torch.Tensor], state: TrainingState) -> list[Item]:
    roles = state.roles()
    first_with: dict[Any, int] = {}
    items = []
    for number, (key, tensor) in enumerate(leaves.by_key().items()):
        part, route, sharding = parts[number], leaves.routes[number], _sharding(tensor)
        address = part.device, part.data_ptr()
        # Ranks must see the same aliases in a DTensor, also one whose local part is empty.
        view = address, part.dtype, part.shape, part.stride(), part.is_conj(), part.is_neg()
        memory = id(tensor) if sharding or not part.numel() else view
        is_parameter = address in roles.parameters
        is_frozen = is_parameter and not roles.parameters[address]
        is_optimizer_state = route[0] in roles.optimizers and route[1] == "state"
        is_model = is_parameter or is_optimizer_state
        changes_in_forward = address in roles.changed_by_forward
        items.append(
            Item(
                key=key,
                route=route,
                dtype=tensor.dtype,
                shape=tuple(tensor.shape),
                device=part.device,
                offsets=shard_offsets(tensor),
                sizes=tuple(part.shape),
                same_as=first_with.setdefault(memory, number),
                is_parameter=is_parameter,
                is_frozen=is_frozen,
                waits_for_optimizer=(is_optimizer_state or address in roles.optimized)
                and not changes_in_forward,
                must_be_finite=(is_model or route[0] in state.modules)
                and key not in state.born_non_finite,
                may_be_shared=(is_model or part.nbytes >= _WORTH_SHARING_BYTES)
                and not (sharding or changes_in_forward or route[0] in state.per_rank),
                sharding=sharding,
            )
        )
    return items


def _sharding(tensor: torch.Tensor) -> Sharding | None:
    if not isinstance(tensor, DTensor):
        return None
    mesh, placements = tensor.device_mesh, tensor.placements
    along_replicas = tuple(
        slice(None) if placement.is_replicate() else index
        for placement, index in zip(placements, mesh.get_coordinate() or (), strict=False)
    )
    return Sharding(
        dims=tuple(place.dim if isinstance(place, Shard) else None for place in placements),
        first_rank=int(mesh.mesh.min()),
        replicas=tuple(sorted(mesh.mesh[along_replicas].flatten().tolist())),
    )
