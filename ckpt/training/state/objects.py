"""The script's objects as a tree of plain state, and back.

Modules and optimizers get the names that DCP's own `get_state_dict` would give them. That
function itself is no use here: it steps a fresh optimizer, which changes the training.

Other libraries' objects, where `state_dict` is missing, incomplete, or no use.

This rank's random number generators.
"""

import gc
import random
import sys
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from ckpt.training.dcp_format import Notes
from ckpt.training.state.in_place import Origins, iterators_in, restore_in_place
from ckpt.training.state.modules import UNSET, ModuleState, OptimizerState, groups_in, traits_of
from ckpt.training.state.tensors import (
    RESERVED_NAME,
    FlatShard,
    Leaf,
    is_transparent,
    key_of,
    leaves_of,
    local_part,
    non_finite,
    whole_leaves_of,
)
from slurm_hooks.core.errors import ResurgeError

_CURRENT = torch.device("cuda")


def get_rng_state(gpus: Sequence[torch.device] = ()) -> dict[str, Any]:
    """With those of `gpus`, or else of the current device."""
    version, words, gauss = random.getstate()
    state: dict[str, Any] = {
        "python": (version, array("Q", words), gauss),  # arrays are the quickest to pickle
        "numpy": numpy.random.get_state(),
        "torch": _as_bytes(torch.get_rng_state()),
    }
    if torch.cuda.is_initialized():
        devices = gpus or [_CURRENT]
        state["cuda"], *state["more"] = (_as_bytes(torch.cuda.get_rng_state(d)) for d in devices)
    return state


def set_rng_state(state: dict[str, Any], gpus: Sequence[torch.device] = ()) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(_as_tensor(state["torch"]))
    if "cuda" in state and torch.cuda.is_available():
        saved = [state["cuda"], *state.get("more", [])]
        for device, text in zip(gpus or [_CURRENT], saved, strict=False):
            torch.cuda.set_rng_state(_as_tensor(text), device)


def _as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def adapted(item: Any) -> Any:
    if isinstance(item, torch.Generator):
        return _Generator(item)
    return _Zero(item) if is_zero(item) else item


def is_zero(item: Any) -> bool:
    """By name, since importing ZeroRedundancyOptimizer takes long."""
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(item).__mro__)


def refuse_deepspeed(name: str, item: Any) -> None:
    """Its optimizers keep the master weights to themselves, and overwrite the restored ones."""
    if "deepspeed" not in sys.modules:
        return
    classes = (
        kind for owner in (item, getattr(item, "optimizer", None)) for kind in type(owner).__mro__
    )
    is_partitioned = isinstance(item, nn.Module) and any(
        hasattr(parameter, "ds_id") for parameter in item.parameters()
    )
    if is_partitioned or any(kind.__name__ == "DeepSpeedOptimizer" for kind in classes):
        raise ResurgeError(
            f"state[{name!r}] is run by DeepSpeed with ZeRO or mixed precision, whose master "
            "weights the Checkpointer cannot restore; save with engine.save_checkpoint() and "
            "engine.load_checkpoint() under `resurge run`, or use FSDP"
        )


class Accelerators:
    """Accelerate's count of micro-batches and its GradScaler, which no prepared object saves."""

    def __init__(self, objects: Iterable[object]) -> None:
        kind = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)
        # Nothing that an Accelerator has prepared refers back to it.
        found = [item for item in gc.get_objects() if issubclass(type(item), kind)] if kind else []
        ours = set(map(id, objects))
        self._found = [
            accelerator
            for accelerator in found
            if not ours.isdisjoint(map(id, (*accelerator._models, *accelerator._optimizers)))
        ]

    @property
    def have_scaler(self) -> bool:
        return any(accelerator.scaler is not None for accelerator in self._found)

    def state(self) -> list[tuple[int, bool, Any]]:
        return [(a.step, a.sync_gradients, a.scaler and a.scaler.state_dict()) for a in self._found]

    def load(self, saved: list[tuple[int, bool, Any]]) -> None:
        for accelerator, (step, syncs, scaler) in zip(self._found, saved, strict=False):
            accelerator.step, accelerator.sync_gradients = step, syncs
            if scaler and accelerator.scaler:
                accelerator.scaler.load_state_dict(scaler)


class _Generator:
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"state": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, torch.Tensor]) -> None:
        self._generator.set_state(saved["state"])


class _Zero:
    """Each rank saves its own part. The optimizer's methods would gather all on one rank."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        # With the parameters, which are loaded in place, as some may be in no module.
        settings = [dict(group) for group in self._optimizer.param_groups]
        return {"part": self._optimizer.optim.state_dict(), "settings": settings}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._optimizer.optim.load_state_dict(saved["part"])
        for group, settings in zip(self._optimizer.param_groups, saved["settings"], strict=True):
            group.update(settings, params=group["params"])


_BUILD_AS_BEFORE = "build it as before, or use a new directory"

Address = tuple[torch.device, int]
Changes = Mapping[str, tuple[Any, Any]]


class PerRank:
    """Marks an entry of `state` that belongs to one rank, such as its position in the data.

    It is never shared between ranks, and a restore on another number of ranks is refused.
    """

    def __init__(self, item: Any) -> None:
        self._item = item


class Roles(NamedTuple):
    parameters: dict[Address, bool]  # whether each is trained
    optimized: set[Address]
    changed_by_forward: set[Address]


class TrainingState:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise ResurgeError('state must map names to objects, such as {"model": model}')
        self.objects: dict[str, Any] = {}
        self.per_rank: set[str] = set()
        for name, given in objects.items():
            item = given._item if isinstance(given, PerRank) else given
            _check_entry(name, item)
            self.objects[name] = adapted(item)
            if item is not given or is_zero(item) or isinstance(item, torch.utils.data.DataLoader):
                self.per_rank.add(name)
        self.modules = {name: ModuleState(m) for name, m in self._of_kind(nn.Module).items()}
        self.optimizers = {
            name: OptimizerState(optimizer, self.modules)
            for name, optimizer in self._of_kind(torch.optim.Optimizer).items()
        }
        self.dicts = {name: item for name, item in self.objects.items() if not _is_stateful(item)}
        self.accelerators = Accelerators(self.objects.values())
        self.has_scaler = bool(self._of_kind(torch.amp.GradScaler)) or self.accelerators.have_scaler
        self.born_non_finite = self._born_non_finite()
        self.note_start()

    @torch.no_grad()
    def note_start(self) -> None:
        """Remember the objects as every start of the script builds them, before any restore."""
        self.origins = Origins(self.dicts)
        tensors = self._tensors()
        self._start = {key: traits_of(tensor) for key, tensor in tensors.items()}
        self._groups_at_start = {
            n: len(o.optimizer.param_groups) for n, o in self.optimizers.items()
        }
        self._loose_at_start = {id(p) for o in self.optimizers.values() for p in o.loose().values()}
        self._find_unoptimized(tensors)
        found = [*tensors.values(), *self.optimized_parameters().values()]
        devices = (local_part(tensor).device for tensor in found if tensor is not None)
        # Not the current device, which is cuda:0 on every rank of a script without `set_device`.
        self.gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]

    @torch.no_grad()
    def capture(self, gradients: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The tree shares its tensors with the objects."""
        tree = self.capture_modules()  # first, as this gives FSDP2's modules their shards back
        for name, item in self.objects.items():
            if name in self.optimizers:
                tree[name] = self.optimizers[name].capture()
            elif name not in tree:
                tree[name] = dict(item) if name in self.dicts else item.state_dict()
        own = {key: {"grad": gradient} for key, gradient in gradients.items()}
        loose = {
            f"{name}.state.{key}": parameter
            for name, optimizer in self.optimizers.items()
            for key, parameter in optimizer.loose().items()
        }
        # Such as those in a plain dict, or in an object that wraps the model
        others = (
            tree[n] for n in self.objects if n not in self.modules and n not in self.optimizers
        )
        saved = _places(others) if loose else set()
        for key, parameter in loose.items():
            if not (saved and (places := _places([parameter])) and places <= saved):
                own.setdefault(key, {})["value"] = parameter
        return tree | {RESERVED_NAME: own} if own else tree

    def capture_modules(self) -> dict[str, Any]:
        return {name: module.capture() for name, module in self.modules.items()}

    @torch.no_grad()
    def changes(self) -> dict[str, tuple[Any, Any]]:
        """How each tensor was at the start and how it is now, where that differs.

        An optimizer that has gained groups is listed with their number at the start, and the
        parameters of the new ones.
        """
        tensors = self._tensors()
        self._find_unoptimized(tensors)
        start, now = self._start, {key: traits_of(tensor) for key, tensor in tensors.items()}
        pairs = ((key, (start.get(key), now.get(key))) for key in start | now)
        changes: dict[str, tuple[Any, Any]] = {
            key: pair for key, pair in pairs if pair[0] != pair[1]
        }
        for name, count in self._groups_at_start.items():
            if added := self.optimizers[name].groups_after(count):
                changes[name] = count, added
        return changes

    def added_for_good(self, tree: Mapping[str, Any]) -> Iterator[str]:
        """What the script has added since its start, and a restore cannot add."""
        for name, module in self.modules.items():
            keys = (f"{name}.{key}" for key in module.tensors() if key in tree[name])
            yield from (key for key in keys if key not in self._start)
        for name, optimizer in self.optimizers.items():
            for key, parameter in optimizer.loose().items():
                if id(parameter) not in self._loose_at_start:
                    yield f"parameter {key} of {name!r}"

    def iterators(self) -> list[str]:
        return [key for name, item in self.dicts.items() for key in iterators_in(name, dict(item))]

    def check(
        self, live: Mapping[str, Any], saved: Mapping[str, Any], changes: Changes | None
    ) -> None:
        """Refuse a tree that does not fit, before a byte of it is loaded.

        `changes` is None for weights that a new run starts from, which may be converted.
        """
        grown = self._grown(changes or {})
        for name in filter(self.objects.__contains__, live):
            if name not in saved:
                names = sorted(saved.keys() - {RESERVED_NAME})
                raise ResurgeError(f"the checkpoint has no {name!r}; it has {names}")
            if name in self.modules:
                differing = {f"{name}.{key}" for key in set(live[name]) ^ set(saved[name])}
                if differing := {
                    key for key in differing if not (key in grown and UNSET in (changes or {})[key])
                }:
                    raise ResurgeError(
                        f"{min(differing)} is in only one of the model and the checkpoint; "
                        + _BUILD_AS_BEFORE
                    )
            if name in self.optimizers:
                added = self._groups_to_add(name, changes or {})
                if groups_in(self.optimizers[name].capture(added)) != groups_in(saved[name]):
                    raise ResurgeError(
                        f"{name!r} has other parameters than in the checkpoint; {_BUILD_AS_BEFORE}"
                    )
            if name in self.modules or name in self.dicts:
                trees = {name: live[name]}, {name: saved[name]}
                _check_tensors(*trees, grown, name in self.modules, may_convert=changes is None)

    @torch.no_grad()
    def apply(self, tree: Mapping[str, Any], notes: Notes, loaded: Collection[Any] = ()) -> None:
        """Entries that the tree lacks are left alone. `loaded` has its tensors and arrays."""
        grown = self._grown(notes.changes)
        for name, module in self.modules.items():
            if name in tree:
                keys = (
                    [key for key in module.tensors() if f"{name}.{key}" in grown] if grown else []
                )
                changed = {key: notes.changes[f"{name}.{key}"] for key in keys}
                module.load(name, tree[name], changed)
        for name, item in self.objects.items():
            if name in self.optimizers and name in tree:
                self.optimizers[name].load(tree[name], self._groups_to_add(name, notes.changes))
            elif name in tree and name not in self.modules and name not in self.dicts:
                item.load_state_dict(tree[name])
        dicts = {name: item for name, item in self.dicts.items() if name in tree}
        restore_in_place(dicts, tree, notes.rebound, loaded)
        self._find_unoptimized(self._tensors())
        for key, parameter in self.optimized_parameters().items():
            value = tree.get(RESERVED_NAME, {}).get(key, {}).get("value", parameter)
            if value is not parameter:
                parameter.copy_(value)

    def optimized_parameters(self, changes: Changes | None = None) -> dict[str, torch.Tensor]:
        """Each optimizer's parameters, under the key that their state has in a checkpoint."""
        return {
            f"{name}.state.{key}": parameter
            for name, optimizer in self.optimizers.items()
            for key, parameter in optimizer.named(self._groups_to_add(name, changes or {})).items()
        }

    def trained_parameters(self) -> dict[str, dict[str, torch.Tensor]]:
        """All that can have a gradient, by the optimizer that has them, or else by their entry."""
        return self._unoptimized | {
            name: {f"{name}.state.{key}": parameter for key, parameter in optimizer.named().items()}
            for name, optimizer in self.optimizers.items()
        }

    @torch.no_grad()
    def parameter_keys(self, tree: Mapping[str, Any], prefix: str) -> Iterator[str]:
        """Those in a module's tree that ranks must hold alike, unless they are sharded."""
        roles = self.roles()
        for key, tensor in leaves_of(tree).by_key().items():
            address = (part := local_part(tensor)).device, part.data_ptr()
            if address in roles.parameters and address not in roles.changed_by_forward:
                yield prefix + key

    def bound_to_world_size(self) -> set[str]:
        """The entries that cannot be restored on another number of ranks."""
        split = {id(p) for module in self.modules.values() for p in module.fsdp.split_parameters()}
        return self.per_rank | {
            name
            for name, optimizer in self.optimizers.items()
            if split and not split.isdisjoint(map(id, optimizer.named().values()))
        }

    @torch.no_grad()
    def roles(self) -> Roles:
        layers = [layer for module in self.modules.values() for layer in module.root.modules()]
        shards = [s for module in self.modules.values() for s in module.fsdp.shards().values()]
        optimized: list[Leaf] = [*self.optimized_parameters().values()]
        parameters = [p for layer in layers for p in layer.parameters(recurse=False)] + optimized
        optimized += [shard for shard in shards if shard.requires_grad and self.optimizers]
        embeddings = (
            layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        )
        return Roles(
            parameters={
                a: p.requires_grad for p in [*parameters, *shards] for a in _addresses([p])
            },
            optimized=set(_addresses(optimized)),
            changed_by_forward=set(
                _addresses(e.weight for e in embeddings if e.max_norm is not None)
            ),
        )

    def _of_kind(self, kind: type) -> dict[str, Any]:
        return {name: item for name, item in self.objects.items() if isinstance(item, kind)}

    def _tensors(self) -> dict[str, Any]:
        """Those of the modules and the plain dicts. Asking other objects may have side effects."""
        return whole_leaves_of(self.dicts).by_key() | {
            f"{name}.{key}": tensor
            for name, module in self.modules.items()
            for key, tensor in module.tensors().items()
        }

    def _find_unoptimized(self, tensors: Mapping[str, Any]) -> None:
        """Such as those that the script updates by hand."""
        seen = set(map(id, self.optimized_parameters().values()))
        self._unoptimized: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            if (
                tensor is not None
                and tensor.requires_grad
                and tensor.is_leaf
                and id(tensor) not in seen
            ):
                seen.add(id(tensor))
                name = next(name for name in self.objects if key.startswith(f"{name}."))
                self._unoptimized.setdefault(name, {})[key] = tensor

    def _grown(self, changes: Changes) -> set[str]:
        """The saved run's changes that can be made again, since this one has begun as it did."""
        tensors = self._tensors() if changes else {}
        return {
            key
            for key, (start, _) in changes.items()
            if key in tensors and traits_of(tensors[key]) == start
        }

    def _groups_to_add(self, name: str, changes: Changes) -> list[list[Any]]:
        count, added = changes.get(name, (0, []))
        present = len(self.optimizers[name].optimizer.param_groups) - count
        return added[present:] if present >= 0 else []

    @torch.no_grad()
    def _born_non_finite(self) -> set[str]:
        """Such as an attention mask. A parameter that holds NaN is merely not filled in yet."""
        trees = {name: module.tensors() for name, module in self.modules.items()}
        tensors = leaves_of(trees).by_key()
        return {
            key
            for key in non_finite((key, local_part(tensor)) for key, tensor in tensors.items())
            if not (tensors[key].requires_grad and local_part(tensors[key]).isnan().any())
        }


def _is_stateful(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def _addresses(tensors: Iterable[Leaf]) -> Iterator[Address]:
    for leaf in leaves_of({str(number): t for number, t in enumerate(tensors)}).tensors:
        yield (part := local_part(leaf)).device, part.data_ptr()


def _places(items: Iterable[Any]) -> set[tuple[object, int, int]]:
    """Of their tensors. Unlike an address, this also tells the empty shards of a rank apart."""
    parts = leaves_of({str(number): item for number, item in enumerate(items)}).local_parts()
    return {(part.untyped_storage(), int(part.storage_offset()), part.numel()) for part in parts}


def _check_entry(name: object, item: Any) -> None:
    if not isinstance(name, str) or name.startswith(RESERVED_NAME):
        raise ResurgeError(f"{name!r} cannot be a name in state; choose another string")
    refuse_deepspeed(name, item)
    if _is_stateful(item) or isinstance(item, torch.Generator):
        return
    if not isinstance(item, MutableMapping):
        raise ResurgeError(
            f"state[{name!r}] is of type {type(item).__name__}, which cannot be restored "
            "in place; put it in a dict, or give it state_dict() and load_state_dict()"
        )
    _refuse_nested_objects(f"state[{name!r}]", item)


def _refuse_nested_objects(place: str, item: Any) -> None:
    """In a plain dict they would be pickled whole, and not asked for their `state_dict`."""
    if _is_stateful(item) or isinstance(item, PerRank):
        raise ResurgeError(f"{place} cannot be restored there; give it a name of its own in state")
    if isinstance(item, Mapping | list | tuple):
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            _refuse_nested_objects(f"{place}[{key!r}]", value)


def _check_tensors(
    live: dict[str, Any],
    saved: dict[str, Any],
    grown: Collection[str],
    is_module: bool,
    *,
    may_convert: bool,
) -> None:
    now, then = whole_leaves_of(live), whole_leaves_of(saved)
    saved_tensors, saved_values = then.by_key(), {key_of(route) for route, _ in then.values}
    for key, tensor in now.by_key().items():
        if key in grown or key in saved_values or "._extra_state" in key:
            continue  # extra state is the module's business
        if not (is_module or tensor.shape.numel()):
            continue  # an empty tensor is there to grow
        if (other := saved_tensors.get(key)) is None:
            raise ResurgeError(f"{key} is not in the checkpoint; {_BUILD_AS_BEFORE}")
        is_buffer = is_module and not isinstance(tensor, nn.Parameter | FlatShard)
        is_same_kind = type(local_part(tensor)) is type(local_part(other)) or is_transparent(other)
        if (
            tensor.dtype != other.dtype
            or (tensor.shape != other.shape and not is_buffer)
            or (is_module and not is_same_kind and not may_convert)
        ):
            raise ResurgeError(
                f"{key} is {_describe(tensor)} but was saved as {_describe(other)}; "
                + _BUILD_AS_BEFORE
            )


def _describe(tensor: Leaf) -> str:
    kind = "" if is_transparent(tensor) else f" in a {type(local_part(tensor)).__name__}"
    return f"{tensor.dtype}{list(tensor.shape)}{kind}"
