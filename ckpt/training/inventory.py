"""What there is to know about each tensor in the state. It seldom changes between snapshots."""

from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ckpt.training.shards import (
    Distribution,
    FlatShard,
    Shape,
    Sharding,
    distribution_of,
    offsets_of,
    sharding_of,
)
from ckpt.training.state import TrainingState
from ckpt.training.tree import FlatStateDict, Route

# Small tensors outside the model often agree across ranks by chance, and are cheap to keep apart.
_WORTH_SHARING_BYTES = 64 << 10
_TRAITS = attrgetter("shape", "dtype", "requires_grad")


class TensorMeta(NamedTuple):
    key: str
    route: Route
    dtype: torch.dtype
    shape: Shape
    device: torch.device
    stored_device: str  # with a GPU's position among the rank's own in the place of its index
    # This rank's part. It is the whole, unless the tensor is sharded.
    offsets: Shape
    sizes: Shape
    strides: Shape
    is_flat: bool  # the part is a range of the flattened tensor
    same_as: int  # the first item with the same memory, as with tied weights; else its own number
    requires_grad: bool
    is_parameter: bool
    is_frozen: bool
    changes_in_forward: bool
    waits_for_optimizer: bool  # nothing but an optimizer's step should change it
    must_be_finite: bool
    may_be_shared: bool
    sharding: Sharding | None
    distribution: Distribution | None

    @property
    def has_replicas(self) -> bool:
        """Whether it is sharded, and other ranks should have the same part."""
        return bool(self.sharding and len(self.sharding.replicas) > 1 and 0 not in self.sizes)


def signature(leaves: FlatStateDict, parts: list[torch.Tensor]) -> list[Any]:
    """While this stays the same, so does the inventory. `parts` are the local tensors."""
    addresses = list(map(torch.Tensor.data_ptr, parts))
    sharers = []
    if len(last_at := dict(zip(addresses, count()))) < len(parts):
        pairs = ((number, last_at[address]) for number, address in enumerate(addresses))
        sharers = [(a, b, parts[a].stride(), parts[b].stride()) for a, b in pairs if a != b]
    devices = list(map(attrgetter("device"), parts))
    kinds = list(map(type, leaves.tensors))
    return [leaves.routes, list(map(_TRAITS, leaves.tensors)), kinds, devices, sharers]


def collect_metadata(
    leaves: FlatStateDict, parts: list[torch.Tensor], state: TrainingState
) -> list[TensorMeta]:
    roles = state.roles()
    positions = {gpu: f"cuda:{position}" for position, gpu in enumerate(state.gpus)}
    first_with: dict[Any, int] = {}
    items = []
    for number, (key, tensor) in enumerate(leaves.by_key().items()):
        part, route, sharding = parts[number], leaves.routes[number], sharding_of(tensor)
        address = part.device, part.data_ptr()
        # Ranks must see the same aliases in a sharded tensor, also one whose local part is empty.
        view = address, part.dtype, part.shape, part.stride(), part.is_conj(), part.is_neg()
        memory = id(tensor) if sharding or not part.numel() else view
        is_parameter = address in roles.parameters
        is_optimizer_state = route[0] in state.optimizers and route[1] == "state"
        is_model = is_parameter or is_optimizer_state
        changes_in_forward = address in roles.changed_by_forward
        items.append(
            TensorMeta(
                key=key,
                route=route,
                dtype=tensor.dtype,
                shape=tuple(tensor.shape),
                device=part.device,
                stored_device=positions.get(part.device, part.device.type),
                offsets=offsets_of(tensor),
                sizes=tuple(part.shape),
                strides=part.stride(),
                is_flat=isinstance(tensor, FlatShard),
                same_as=first_with.setdefault(memory, number),
                requires_grad=part.requires_grad and part.is_leaf,
                is_parameter=is_parameter,
                is_frozen=is_parameter and not roles.parameters[address],
                changes_in_forward=changes_in_forward,
                waits_for_optimizer=(is_optimizer_state or address in roles.optimized)
                and not changes_in_forward,
                must_be_finite=(is_model or route[0] in state.modules)
                and key not in state.born_non_finite,
                may_be_shared=(is_model or part.nbytes >= _WORTH_SHARING_BYTES)
                and not (sharding or changes_in_forward or route[0] in state.per_rank),
                sharding=sharding,
                distribution=distribution_of(key, tensor) if isinstance(tensor, DTensor) else None,
            )
        )
    return items
