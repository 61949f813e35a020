"""The objects in the script's `state` as one state dict, and back, and the global RNG states.

An entry of `state` is a module, an optimizer, any other object with `state_dict` and
`load_state_dict`, or a *plain dict* of values. All of this runs in the main thread.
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
from torch.utils.data import DataLoader

from ckpt.training.dcp_format import RestoreHints
from ckpt.training.state.in_place import InitialObjects, iterators_in, restore_in_place
from ckpt.training.state.modules import (
    UNSET,
    ModuleState,
    OptimizerState,
    is_a,
    param_groups_in,
    traits_of,
)
from ckpt.training.state.tensors import (
    RESERVED_NAME,
    AnyTensor,
    FlatShard,
    FlatStateDict,
    advise_huge_pages,
    has_plain_values,
    non_finite_fqns,
    to_fqn,
    to_local,
)
from slurm_hooks.core.errors import ResurgeError

Address = tuple[torch.device, int]
Changes = Mapping[str, tuple[Any, Any]]  # see `TrainingState.changes`

_CURRENT_GPU = torch.device("cuda")
_BUILD_AS_BEFORE = "build it as before, or use a new directory"


class PerRank:
    """Marks an entry of `state` that belongs to one rank, such as its position in the data.

    It is never shared between ranks, and a restore on another number of ranks is refused.
    """

    def __init__(self, item: Any) -> None:
        self._item = item


class TensorRoles(NamedTuple):
    """Says what training does with the local tensor at each address."""

    parameters: dict[Address, bool]  # whether each requires gradients
    optimized: set[Address]
    changed_by_forward: set[Address]


class TrainingState:
    """Gets, validates and loads the state dict of all the objects in `state`."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise ResurgeError('state must map names to objects, such as {"model": model}')
        self.objects: dict[str, Any] = {}
        self.per_rank: set[str] = set()
        for name, given in objects.items():
            item = given._item if isinstance(given, PerRank) else given
            _validate_entry(name, item)
            if isinstance(item, torch.Generator):
                item = _GeneratorAdapter(item)
            elif is_a(item, "ZeroRedundancyOptimizer"):
                item = _ZeroAdapter(item)
            self.objects[name] = item
            if isinstance(given, PerRank) or isinstance(item, _ZeroAdapter | DataLoader):
                self.per_rank.add(name)
        self.modules = {name: ModuleState(m) for name, m in self._of_type(nn.Module).items()}
        self.optimizers = {
            name: OptimizerState(optimizer, self.modules)
            for name, optimizer in self._of_type(torch.optim.Optimizer).items()
        }
        self.dicts = {name: item for name, item in self.objects.items() if not _is_stateful(item)}
        self.accelerators = AccelerateState(self.objects.values())
        self.has_scaler = bool(self._of_type(torch.amp.GradScaler)) or self.accelerators.has_scaler
        self.non_finite_at_init = self._find_non_finite()
        self.record_initial_state()

    @torch.no_grad()
    def record_initial_state(self) -> None:
        """Remember the objects as every start of the script builds them, before any restore."""
        self.initial_objects = InitialObjects(self.dicts)
        tensors = self._tensors()
        self._initial_traits = {fqn: traits_of(tensor) for fqn, tensor in tensors.items()}
        self._initial_group_counts = {
            name: len(each.optimizer.param_groups) for name, each in self.optimizers.items()
        }
        self._initial_standalone_ids = set(map(id, self._standalone_parameters().values()))
        self._find_unoptimized(tensors)
        found = [*tensors.values(), *self.optimized_parameters().values()]
        devices = (to_local(tensor).device for tensor in found if tensor is not None)
        # Not the current device, which is cuda:0 on every rank of a script without `set_device`.
        self.gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]

    @torch.no_grad()
    def state_dict(self, gradients: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Return the state dict, with `gradients`. It shares its tensors with the objects."""
        found = self.module_state_dicts()  # first, as this gives FSDP2's modules their shards back
        for name, item in self.objects.items():
            if name in self.optimizers:
                found[name] = self.optimizers[name].state_dict()
            elif name not in found:
                found[name] = dict(item) if name in self.dicts else item.state_dict()
        reserved = {fqn: {"grad": gradient} for fqn, gradient in gradients.items()}
        # A standalone parameter is added unless a plain dict or a wrapper of the model has it.
        standalone = self._standalone_parameters()
        others = (
            found[n] for n in self.objects if n not in self.modules and n not in self.optimizers
        )
        saved = _storage_ranges(others) if standalone else set()
        for fqn, parameter in standalone.items():
            if not (saved and (ranges := _storage_ranges([parameter])) and ranges <= saved):
                reserved.setdefault(fqn, {})["value"] = parameter
        return found | {RESERVED_NAME: reserved} if reserved else found

    def module_state_dicts(self) -> dict[str, Any]:
        """Return the state dict of each module, by its name in `state`."""
        return {name: module.state_dict() for name, module in self.modules.items()}

    @torch.no_grad()
    def changes(self) -> dict[str, tuple[Any, Any]]:
        """Return the initial and current (shape, dtype, requires_grad) by FQN, where they differ.

        An optimizer that has gained groups is listed by name, with its initial number of groups and
        the parameters of the new ones.
        """
        tensors = self._tensors()
        self._find_unoptimized(tensors)
        initial, now = self._initial_traits, {fqn: traits_of(t) for fqn, t in tensors.items()}
        pairs = ((fqn, (initial.get(fqn), now.get(fqn))) for fqn in initial | now)
        changes: dict[str, Any] = {fqn: pair for fqn, pair in pairs if pair[0] != pair[1]}
        for name, count in self._initial_group_counts.items():
            if added := self.optimizers[name].groups_after(count):
                changes[name] = count, added
        return changes

    def unrestorable_additions(self, state_dict: Mapping[str, Any]) -> Iterator[str]:
        """Yield the tensors that the script has added since its start, and a restore cannot add."""
        for name, module in self.modules.items():
            fqns = (f"{name}.{key}" for key in module.tensors() if key in state_dict[name])
            yield from (fqn for fqn in fqns if fqn not in self._initial_traits)
        for name, optimizer in self.optimizers.items():
            for key, parameter in optimizer.standalone_parameters().items():
                if id(parameter) not in self._initial_standalone_ids:
                    yield f"parameter {key} of {name!r}"

    def iterators(self) -> list[str]:
        """Return the FQNs of the iterators in plain dicts, which cannot be restored in place."""
        return [fqn for name, item in self.dicts.items() for fqn in iterators_in(name, dict(item))]

    def validate(
        self, live: Mapping[str, Any], saved: Mapping[str, Any], changes: Changes | None
    ) -> None:
        """Refuse a saved state dict that does not fit the live one, before any tensor is read.

        `changes` is None for weights that a new run starts from, which may be converted.
        """
        may_convert, changes = changes is None, changes or {}
        replayable = self._replayable(changes)
        for name in filter(self.objects.__contains__, live):
            if name not in saved:
                names = sorted(saved.keys() - {RESERVED_NAME})
                raise ResurgeError(f"the checkpoint has no {name!r}; it has {names}")
            if name in self.modules:
                differing = {f"{name}.{key}" for key in set(live[name]) ^ set(saved[name])}
                if differing := differing - {fqn for fqn in replayable if UNSET in changes[fqn]}:
                    raise ResurgeError(
                        f"{min(differing)} is in only one of the model and the checkpoint; "
                        + _BUILD_AS_BEFORE
                    )
            if name in self.optimizers:
                expected = self.optimizers[name].state_dict(self._groups_to_add(name, changes))
                if param_groups_in(expected) != param_groups_in(saved[name]):
                    raise ResurgeError(
                        f"{name!r} has other parameters than in the checkpoint; {_BUILD_AS_BEFORE}"
                    )
            if name in self.modules or name in self.dicts:
                pair = {name: live[name]}, {name: saved[name]}
                _validate_tensors(*pair, replayable, name in self.modules, may_convert)

    @torch.no_grad()
    def load_state_dict(
        self, saved: Mapping[str, Any], hints: RestoreHints, loaded: Collection[Any] = ()
    ) -> None:
        """Load the entries that `saved` has. `loaded` has its tensors and arrays that are final."""
        replayable = self._replayable(hints.changes)
        for name, module in self.modules.items():
            if name in saved:
                fqns = {key: f"{name}.{key}" for key in (module.tensors() if replayable else ())}
                changes = {k: hints.changes[fqn] for k, fqn in fqns.items() if fqn in replayable}
                module.load(name, saved[name], changes)
        for name, item in self.objects.items():
            if name in self.optimizers and name in saved:
                self.optimizers[name].load(saved[name], self._groups_to_add(name, hints.changes))
            elif name in saved and name not in self.modules and name not in self.dicts:
                item.load_state_dict(saved[name])
        dicts = {name: item for name, item in self.dicts.items() if name in saved}
        restore_in_place(dicts, saved, hints.rebound, loaded)
        self._find_unoptimized(self._tensors())
        for fqn, parameter in self.optimized_parameters().items():
            value = saved.get(RESERVED_NAME, {}).get(fqn, {}).get("value", parameter)
            if value is not parameter:
                parameter.copy_(value)

    def optimized_parameters(self, changes: Changes | None = None) -> dict[str, torch.Tensor]:
        """Return all optimizers' parameters, by the FQN that their state has in a checkpoint."""
        return {
            f"{name}.state.{key}": parameter
            for name, each in self.optimizers.items()
            for key, parameter in each.parameters(self._groups_to_add(name, changes or {})).items()
        }

    def trained_parameters(self) -> dict[str, dict[str, torch.Tensor]]:
        """Return the tensors that can have a gradient, by their optimizer or else their entry."""
        return self._unoptimized | {
            name: {f"{name}.state.{key}": p for key, p in optimizer.parameters().items()}
            for name, optimizer in self.optimizers.items()
        }

    @torch.no_grad()
    def parameter_fqns(self, state_dict: Mapping[str, Any], prefix: str) -> Iterator[str]:
        """Yield the FQNs in a module's state dict that must be equal on all ranks, or sharded."""
        roles = self.roles()
        for fqn, tensor in FlatStateDict(state_dict).by_fqn().items():
            address = (local := to_local(tensor)).device, local.data_ptr()
            if address in roles.parameters and address not in roles.changed_by_forward:
                yield prefix + fqn

    def bound_to_world_size(self) -> set[str]:
        """Return the entries that cannot be restored on another number of ranks."""
        flat = {
            id(p) for m in self.modules.values() for p in m.fsdp.flat_parameters(only_sharded=True)
        }
        return self.per_rank | {
            name
            for name, optimizer in self.optimizers.items()
            if flat and not flat.isdisjoint(map(id, optimizer.parameters().values()))
        }

    @torch.no_grad()
    def roles(self) -> TensorRoles:
        """Find which local tensors are parameters, and what changes them."""
        layers = [layer for module in self.modules.values() for layer in module.root.modules()]
        shards = [s for module in self.modules.values() for s in module.fsdp.shards().values()]
        optimized: list[AnyTensor] = [*self.optimized_parameters().values()]
        parameters = [p for layer in layers for p in layer.parameters(recurse=False)] + optimized
        optimized += [shard for shard in shards if shard.requires_grad and self.optimizers]
        tables = (layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
        return TensorRoles(
            parameters={a: p.requires_grad for p in parameters + shards for a in _addresses([p])},
            optimized=_addresses(optimized),
            changed_by_forward=_addresses(t.weight for t in tables if t.max_norm is not None),
        )

    def _of_type(self, cls: type) -> dict[str, Any]:
        return {name: item for name, item in self.objects.items() if isinstance(item, cls)}

    def _tensors(self) -> dict[str, Any]:
        """Return the tensors of modules and plain dicts. Asking others may have side effects."""
        return FlatStateDict(self.dicts, decompose=False).by_fqn() | {
            f"{name}.{key}": tensor
            for name, module in self.modules.items()
            for key, tensor in module.tensors().items()
        }

    def _standalone_parameters(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.state.{key}": parameter
            for name, optimizer in self.optimizers.items()
            for key, parameter in optimizer.standalone_parameters().items()
        }

    def _find_unoptimized(self, tensors: Mapping[str, Any]) -> None:
        """Find trainable tensors that no optimizer in `state` has, as those updated by hand."""
        seen = set(map(id, self.optimized_parameters().values()))
        self._unoptimized: dict[str, dict[str, torch.Tensor]] = {}
        for fqn, tensor in tensors.items():
            is_trainable = tensor is not None and tensor.requires_grad and tensor.is_leaf
            if is_trainable and id(tensor) not in seen:
                seen.add(id(tensor))
                name = next(name for name in self.objects if fqn.startswith(f"{name}."))
                self._unoptimized.setdefault(name, {})[fqn] = tensor

    def _replayable(self, changes: Changes) -> set[str]:
        """Return the FQNs whose saved changes can be made again, as they have the same start."""
        tensors = self._tensors() if changes else {}
        return {
            fqn
            for fqn, (initial, _) in changes.items()
            if fqn in tensors and traits_of(tensors[fqn]) == initial
        }

    def _groups_to_add(self, name: str, changes: Changes) -> list[list[Any]]:
        count, added = changes.get(name, (0, []))
        present = len(self.optimizers[name].optimizer.param_groups) - count
        return added[present:] if present >= 0 else []

    @torch.no_grad()
    def _find_non_finite(self) -> set[str]:
        """Find tensors such as attention masks. A parameter with NaN is merely uninitialized."""
        tensors = FlatStateDict({name: m.tensors() for name, m in self.modules.items()}).by_fqn()
        advise_huge_pages(map(to_local, tensors.values()))  # this may be the first to touch them
        return {
            fqn
            for fqn in non_finite_fqns((fqn, to_local(tensor)) for fqn, tensor in tensors.items())
            if not (tensors[fqn].requires_grad and to_local(tensors[fqn]).isnan().any())
        }


def _is_stateful(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def _local_tensors(items: Iterable[Any]) -> list[torch.Tensor]:
    return FlatStateDict({str(index): item for index, item in enumerate(items)}).local_tensors()


def _addresses(tensors: Iterable[AnyTensor]) -> set[Address]:
    return {(local.device, local.data_ptr()) for local in _local_tensors(tensors)}


def _storage_ranges(items: Iterable[Any]) -> set[tuple[object, int, int]]:
    """Return each local tensor's (storage, offset, numel), which tells empty shards apart too."""
    found = _local_tensors(items)
    return {(t.untyped_storage(), int(t.storage_offset()), t.numel()) for t in found}


def _validate_entry(name: object, item: Any) -> None:
    if not isinstance(name, str) or name.startswith(RESERVED_NAME):
        raise ResurgeError(f"{name!r} cannot be a name in state; choose another string")
    if "deepspeed" in sys.modules and _is_run_by_deepspeed(item):
        raise ResurgeError(
            f"state[{name!r}] is run by DeepSpeed with ZeRO or mixed precision, whose master "
            "weights the Checkpointer cannot restore; save with engine.save_checkpoint() and "
            "engine.load_checkpoint() and a resurge.Monitor, or use FSDP"
        )
    if _is_stateful(item) or isinstance(item, torch.Generator):
        return
    if not isinstance(item, MutableMapping):
        raise ResurgeError(
            f"state[{name!r}] is of type {type(item).__name__}, which cannot be restored "
            "in place; put it in a dict, or give it state_dict() and load_state_dict()"
        )
    _refuse_nested_objects(f"state[{name!r}]", item)


def _is_run_by_deepspeed(item: Any) -> bool:
    """Detect DeepSpeed's optimizers, whose private master weights overwrite the restored ones."""
    if isinstance(item, nn.Module) and any(hasattr(p, "ds_id") for p in item.parameters()):
        return True
    return any(is_a(o, "DeepSpeedOptimizer") for o in (item, getattr(item, "optimizer", None)))


def _refuse_nested_objects(where: str, item: Any) -> None:
    """Refuse stateful objects in a plain dict, which would be pickled without `state_dict()`."""
    if _is_stateful(item) or isinstance(item, PerRank):
        raise ResurgeError(f"{where} cannot be restored there; give it a name of its own in state")
    if isinstance(item, Mapping | list | tuple):
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            _refuse_nested_objects(f"{where}[{key!r}]", value)


def _validate_tensors(
    live: dict[str, Any], saved: dict[str, Any], skip: set[str], is_module: bool, may_convert: bool
) -> None:
    """Refuse a live tensor that was not saved, or was saved with another dtype, shape or class."""
    flat = FlatStateDict(saved, decompose=False)
    saved_tensors, saved_values = flat.by_fqn(), {to_fqn(path) for path, _ in flat.values}
    for fqn, tensor in FlatStateDict(live, decompose=False).by_fqn().items():
        if fqn in skip or fqn in saved_values or "._extra_state" in fqn:
            continue  # extra state is the module's business
        if not (is_module or tensor.shape.numel()):
            continue  # an empty tensor is there to grow
        if (other := saved_tensors.get(fqn)) is None:
            raise ResurgeError(f"{fqn} is not in the checkpoint; {_BUILD_AS_BEFORE}")
        is_buffer = is_module and not isinstance(tensor, nn.Parameter | FlatShard)
        class_fits = type(to_local(tensor)) is type(to_local(other)) or has_plain_values(other)
        if (
            tensor.dtype != other.dtype
            or (tensor.shape != other.shape and not is_buffer)
            or (is_module and not class_fits and not may_convert)
        ):
            raise ResurgeError(
                f"{fqn} is {_describe(tensor)} but was saved as {_describe(other)}; "
                + _BUILD_AS_BEFORE
            )


def _describe(tensor: AnyTensor) -> str:
    wrapper = "" if has_plain_values(tensor) else f" in a {type(to_local(tensor)).__name__}"
    return f"{tensor.dtype}{list(tensor.shape)}{wrapper}"


class _GeneratorAdapter:
    """Gives a `torch.Generator` a state dict."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"state": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, torch.Tensor]) -> None:
        self._generator.set_state(saved["state"])


class _ZeroAdapter:
    """Saves this rank's shard of a ZeroRedundancyOptimizer, whose own methods would gather all."""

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


class AccelerateState:
    """Saves Accelerate's micro-batch count and its GradScaler, which no prepared object saves."""

    def __init__(self, objects: Iterable[object]) -> None:
        cls = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)
        # Nothing that an Accelerator has prepared refers back to it.
        found = [item for item in gc.get_objects() if issubclass(type(item), cls)] if cls else []
        ids = set(map(id, objects))
        self._found = [a for a in found if not ids.isdisjoint(map(id, a._models + a._optimizers))]

    @property
    def has_scaler(self) -> bool:
        """Whether any of the Accelerators scales its gradients."""
        return any(accelerator.scaler is not None for accelerator in self._found)

    def state(self) -> list[tuple[int, bool, Any]]:
        """Return the state of each Accelerator that has prepared one of the objects."""
        return [(a.step, a.sync_gradients, a.scaler and a.scaler.state_dict()) for a in self._found]

    def load(self, saved: list[tuple[int, bool, Any]]) -> None:
        """Restore what `state` has returned."""
        for accelerator, (step, syncs, scaler) in zip(self._found, saved, strict=False):
            accelerator.step, accelerator.sync_gradients = step, syncs
            if scaler and accelerator.scaler:
                accelerator.scaler.load_state_dict(scaler)


def get_rng_state(gpus: Sequence[torch.device] = ()) -> dict[str, Any]:
    """Return the RNG states of Python, NumPy, the CPU, and `gpus` or else the current GPU."""
    version, words, gauss = random.getstate()
    state: dict[str, Any] = {
        "python": (version, array("Q", words), gauss),  # arrays are the quickest to pickle
        "numpy": numpy.random.get_state(),
        "torch": torch.get_rng_state().numpy().tobytes(),
    }
    if torch.cuda.is_initialized():
        on_gpus = map(torch.cuda.get_rng_state, gpus or [_CURRENT_GPU])
        state["cuda"], *state["more"] = (tensor.numpy().tobytes() for tensor in on_gpus)
    return state


def set_rng_state(state: dict[str, Any], gpus: Sequence[torch.device] = ()) -> None:
    """Restore what `get_rng_state` has returned."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
    if "cuda" in state and torch.cuda.is_available():
        saved = [state["cuda"], *state.get("more", [])]
        for device, data in zip(gpus or [_CURRENT_GPU], saved, strict=False):
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(data), dtype=torch.uint8), device)
