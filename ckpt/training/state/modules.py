"""State dicts of modules and optimizers, with the FQNs that DCP's `get_state_dict` gives them.

A module's FQNs do not depend on what wraps it (DDP, FSDP, torch.compile), and an optimizer's state
goes by its parameters' FQNs instead of their positions. `get_state_dict` itself is no use here: it
steps a fresh optimizer, which changes the training. All of this runs in the main thread.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ckpt.training.state.tensors import FlatShard, Sharding, is_wrapper, to_local
from ckpt.training.torch_internals import missing_api
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line

# A parameter as its module's name in `state` and its FQN in that module. One that is in no module
# has "" and its position in the optimizer.
ParamName = tuple[str, str]
# The parameters of the groups that an optimizer had in the checkpoint, and does not have yet
AddedGroups = Sequence[Sequence[ParamName]]

UNSET = "unset"  # the traits of a buffer or a parameter that is registered as None
_FSDP_PREFIX = "_fsdp_wrapped_module."
_UNCOMPRESSED = torch.strided, torch.sparse_coo
_STATE_DICT_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class ModuleState:
    """Gets and loads the state dict of one module in `state`."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.fsdp = FsdpUnits(root)
        self.strip_wrappers = _wrapper_stripper(root)

    @property
    def is_under_ddp(self) -> bool:
        """Whether DDP keeps all of its parameters equal on all ranks."""
        inner = getattr(self.root, "_orig_mod", self.root)  # within torch.compile
        if not isinstance(inner, DistributedDataParallel) or inner.parameters_to_ignore:
            return False
        return bool(inner.process_group.size() == torch.distributed.get_world_size())

    def state_dict(self) -> dict[str, Any]:
        """Return the module's state dict, without gathering any shards."""
        # Detaching takes longer than all the rest, but an override may not accept `keep_vars`.
        is_standard = type(self.root).state_dict is nn.Module.state_dict
        with self.fsdp.without_gathering():
            found = self.root.state_dict(keep_vars=True) if is_standard else self.root.state_dict()
        if self.fsdp.flat_handles:
            found = self.fsdp.unflatten(found)
        return dict(zip(map(self.strip_wrappers, found), found.values(), strict=True))

    def tensors(self) -> dict[str, Any]:
        """Return the parameters and buffers by FQN, whether or not the state dict has them."""
        return {fqn: getattr(layer, name) for fqn, (layer, name) in self._attributes().items()}

    def load(self, name: str, saved: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        """Load a state dict, after giving each tensor in `changes` its traits at the save."""
        self.fsdp.reshard()
        attributes = self._attributes()
        for fqn, (_, traits) in changes.items():
            _set_traits(*attributes[fqn], saved.get(fqn), traits)
        live_ids = set(map(id, self.tensors().values()))
        with self.fsdp.without_gathering():
            current = self.root.state_dict()  # it has the `_metadata` that loading wants
            count = len(current)
            for key in list(current):
                value: Any = saved.get(fqn := self._fqn(key))
                is_flat = isinstance(value, FlatShard) or fqn not in saved
                # Loading it onto itself could fail, or quantize it again.
                is_loaded = id(value) in live_ids and is_wrapper(to_local(value))
                if is_loaded or is_flat or is_lazy(value):
                    del current[key]
                    continue
                # In the compressed sparse layouts, `copy_` wants as many elements on both sides.
                is_compressed = torch.is_tensor(value) and value.layout not in _UNCOMPRESSED
                if is_compressed and fqn in attributes and current[key].layout is value.layout:
                    getattr(*attributes[fqn]).resize_as_sparse_(value)
                current[key] = value
            options = {} if len(current) == count else {"strict": False}
            try:
                self.root.load_state_dict(current, **options)
            except RuntimeError as error:  # a buffer's shape, which only some modules adapt to
                raise ResurgeError(f"{name}: {one_line(str(error))}") from None

    def _fqn(self, key: str) -> str:
        return self.strip_wrappers(key.replace(_FSDP_PREFIX, ""))

    def _attributes(self) -> dict[str, tuple[nn.Module, str]]:
        """Return the submodule and the attribute name of each parameter and buffer, by FQN."""
        return {
            self._fqn(f"{path}.{name}".lstrip(".")): (layer, name)
            for path, layer in self.root.named_modules(remove_duplicate=False)
            for name in (*layer._parameters.keys(), *layer._buffers.keys())  # TorchScript: no iter
        }


def traits_of(tensor: torch.Tensor | None) -> Any:
    """Return the shape, dtype and `requires_grad`, which `load_state_dict` does not restore."""
    if tensor is None:
        return UNSET
    # Traits are stored, so they are plain values.
    return None if is_lazy(tensor) else tuple(tensor.shape), tensor.dtype, tensor.requires_grad


def _set_traits(layer: nn.Module, name: str, saved: Any, traits: Any) -> None:
    """Do to a parameter or a buffer what the saved run has done to it since its start."""
    tensor = getattr(layer, name)
    if traits == UNSET:
        setattr(layer, name, None)
        return
    if isinstance(saved, torch.Tensor) and not is_lazy(saved):
        if is_lazy(tensor):
            tensor.materialize(saved.shape)
        elif tensor is None or (name in layer._buffers and traits_of(tensor)[:2] != traits[:2]):
            is_parameter = name in layer._parameters
            setattr(layer, name, nn.Parameter(saved, traits[2]) if is_parameter else saved)
        elif traits_of(tensor)[:2] != traits[:2]:
            tensor.data = saved.data  # the optimizers know it by its identity
    if traits and isinstance(tensor, nn.Parameter):
        tensor.requires_grad = traits[2]


def _wrapper_stripper(root: nn.Module) -> Callable[[str], str]:
    """Return a function that drops from a key what DDP and torch.compile have added to it."""
    wrappers = {
        f"{path}.module".lstrip(".")
        for path, module in root.named_modules()
        if isinstance(module, DistributedDataParallel | nn.DataParallel)
    }

    @functools.cache
    def strip(key: str) -> str:
        parts = key.split(".")
        return ".".join(
            part
            for end, part in enumerate(parts, 1)
            if part not in ("_orig_mod", "_checkpoint_wrapped_module")
            and not (part == "module" and ".".join(parts[:end]) in wrappers)
        )

    return strip


class FsdpUnits:
    """Reads what FSDP keeps private in a module: FSDP1's shards, and unreduced gradients."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._wrappers: list[Any] = [
            module for module in root.modules() if is_a(module, "FullyShardedDataParallel")
        ]
        fsdp2_units: list[Any] = [module for module in root.modules() if is_a(module, "FSDPModule")]
        try:
            # Now, since the last save may come after the process groups are destroyed.
            self.flat_handles = [(w._handle, _sharding(w)) for w in self._wrappers if w._handle]
            self._param_groups = [
                group
                for state in [unit._get_fsdp_state() for unit in fsdp2_units]
                for group in vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
                if group
            ]
            # So that a torch which has renamed an attribute is refused now, not at the first save
            self.shards()
            self.has_unreduced_gradients()
        except AttributeError as error:
            raise missing_api(f"{error.name} in FSDP") from None

    def flat_parameters(self, *, only_sharded: bool = False) -> list[nn.Parameter]:
        """Return FSDP1's flat parameters, and the original ones that are views of them."""
        handles = [h for h, _ in self.flat_handles if h.uses_sharded_strategy or not only_sharded]
        flats = [handle.flat_param for handle in handles]
        return [parameter for flat in flats for parameter in [flat, *(flat._params or ())]]

    @contextmanager
    def without_gathering(self) -> Iterator[None]:
        """Suspend FSDP1's state dict hooks, which would gather the whole model on every rank."""
        with ExitStack() as stack:
            for fields in (wrapper.__dict__ for wrapper in self._wrappers):
                stack.callback(fields.update, {name: fields[name] for name in _STATE_DICT_HOOKS})
                fields.update({name: {} for name in _STATE_DICT_HOOKS})
            yield

    def unflatten(self, raw: dict[str, Any]) -> dict[str, Any]:
        """Give a state dict that was taken without gathering FSDP1's usual FQNs and dtypes."""
        found = {
            k.replace(_FSDP_PREFIX, ""): v for k, v in raw.items() if not k.endswith("_flat_param")
        }
        for path, unit in self._root.named_modules():
            # Mixed precision casts buffers permanently, and FSDP1's own state_dict casts them back.
            for name, dtype in vars(unit).get("_buffer_name_to_orig_dtype", {}).items():
                if (fqn := f"{path}.{name}".lstrip(".").replace(_FSDP_PREFIX, "")) in found:
                    found[fqn] = found[fqn].to(dtype)
        return found | self.shards()

    def shards(self) -> dict[str, FlatShard]:
        """Return this rank's shard of each parameter that FSDP1 has flattened, by FQN."""
        owned: dict[int, dict[str, FlatShard]] = {}  # by the id of the layer
        for handle, sharding in self.flat_handles:
            flat = handle.flat_param
            flat_local = getattr(flat, "_local_shard", flat.data)  # the first forward pass sets it
            infos = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
            for info, shape, span in infos:
                local = flat_local[span.offset_in_shard or 0 :][: span.numel_in_shard or 0]
                start = span.intra_param_start_idx or 0
                shard = FlatShard(local, start, shape, local.dtype, flat.requires_grad, sharding)
                owned.setdefault(id(info.module), {})[info.param_name] = shard
            for tied in flat._shared_param_infos:
                shard = owned[id(tied.prim_module)][tied.prim_param_name]
                owned.setdefault(id(tied.module), {})[tied.param_name] = shard
        return {
            f"{path}.{name}".lstrip(".").replace(_FSDP_PREFIX, ""): shard
            for path, layer in (self._root.named_modules(remove_duplicate=False) if owned else ())
            for name, shard in owned.get(id(layer), {}).items()
        }

    def reshard(self) -> None:
        """Drop the weights that FSDP1 gathered for a forward pass alone, or it would reuse them."""
        for handle, _ in self.flat_handles:
            has_run = hasattr(handle.flat_param, "_local_shard")
            if has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)

    def has_unreduced_gradients(self) -> bool:
        """Return whether gradients are accumulating without being reduced, as under `no_sync`."""
        for handle, _ in self.flat_handles:
            flat = handle.flat_param
            if flat.grad is not None and flat.grad.shape != flat._sharded_size:
                return True
        parameters = [parameter for group in self._param_groups for parameter in group.fsdp_params]
        held = [group._partial_reduce_output for group in self._param_groups]
        held += [getattr(parameter, "unsharded_accumulated_grad", None) for parameter in parameters]
        held += [p._unsharded_param.grad for p in parameters if hasattr(p, "_unsharded_param")]
        return any(gradient is not None for gradient in held)


def is_a(item: object, class_name: str) -> bool:
    """Test a class by its name, for one that is slow to import, may go, or is in two packages."""
    return any(cls.__name__ == class_name for cls in type(item).__mro__)


def _sharding(wrapper: Any) -> Sharding:
    """Return which ranks hold the flat parameter of an FSDP1 unit."""
    ranks = tuple(sorted(dist.get_process_group_ranks(wrapper.process_group)))
    if not wrapper._handle.uses_sharded_strategy:
        return Sharding(ranks[0], ranks)
    if across_nodes := vars(wrapper).get("_inter_node_pg"):  # hybrid sharding
        replicas = tuple(sorted(dist.get_process_group_ranks(across_nodes)))
        return Sharding(replicas[0] - (dist.get_rank() - ranks[0]), replicas)
    return Sharding(ranks[0], (dist.get_rank(),))


class OptimizerState:
    """Gets and loads the state dict of one optimizer in `state`."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, modules: Mapping[str, ModuleState]
    ) -> None:
        self.optimizer, self._modules = optimizer, modules
        self._ids: list[int] | None = None  # of the parameters for which the rest is cached
        self._names: list[ParamName] = []
        self._by_fqn: dict[str, torch.Tensor] = {}
        self._standalone: dict[str, torch.Tensor] = {}

    def parameters(self, added: AddedGroups = ()) -> dict[str, torch.Tensor]:
        """Return the optimizer's parameters in order, by their FQNs in a checkpoint."""
        owned = [p for group in self.optimizer.param_groups for p in group["params"]]
        if (ids := list(map(id, owned))) != self._ids:
            known = {id(p): name for name, p in reversed(self._module_parameters().items())}
            self._ids = ids
            self._names = [known.get(id_, ("", str(index))) for index, id_ in enumerate(ids)]
            self._by_fqn = dict(zip(_param_fqns(self._names), owned, strict=True))
            pairs = zip(self._names, self._by_fqn.items(), strict=True)
            self._standalone = dict(item for (module, _), item in pairs if not module)
        if not added:
            return self._by_fqn
        parameters = self._module_parameters()
        names = [name for group in added for name in group if name in parameters]
        owned += [parameters[name] for name in names]
        return dict(zip(_param_fqns([*self._names, *names]), owned, strict=True))

    def standalone_parameters(self) -> dict[str, torch.Tensor]:
        """Return its parameters that are in none of the modules, such as a learned temperature."""
        self.parameters()
        return self._standalone

    def groups_after(self, count: int) -> list[list[ParamName]]:
        """Return the parameters of each group but the first `count`."""
        self.parameters()
        names = iter(self._names)
        return [[next(names) for _ in g["params"]] for g in self.optimizer.param_groups][count:]

    def state_dict(self, added: AddedGroups = ()) -> Any:
        """Return the optimizer's state dict, with FQNs in the place of positions."""
        found = self.optimizer.state_dict()
        if not _is_standard(found):
            return found
        fqns = list(self.parameters(added))
        found = rename_params(found, dict(enumerate(fqns)))
        new = iter(fqns[len(self._names) :])
        found["param_groups"] += [{"params": [next(new, "") for _ in group]} for group in added]
        return found

    def load(self, saved: Any, added: AddedGroups) -> None:
        """Add the groups that the saved run had added, and load a state dict."""
        optimizer = self.optimizer
        for group in added:
            known = self._module_parameters()
            optimizer.add_param_group({"params": [known[name] for name in group]})
        if not _is_standard(saved):
            optimizer.load_state_dict(saved)
            return
        named, groups = self.parameters(), saved["param_groups"]
        for group, live_group in zip(groups, self.state_dict()["param_groups"], strict=True):
            group["params"] = live_group["params"]  # torch matches them by position
        optimizer.load_state_dict(rename_params(saved, {fqn: n for n, fqn in enumerate(named)}))
        # torch gives all state its parameter's dtype and device, which spoils offloaded state and
        # FP32 moments beside BF16 weights. It also garbles strings, and copies a learning rate
        # that a CUDA graph knows by its address.
        for fqn, parameter in named.items():
            _undo_casts(optimizer.state.get(parameter, {}), saved["state"].get(fqn, {}), "step")
        for live_group, group in zip(optimizer.param_groups, groups, strict=True):
            _undo_casts(live_group, group, "params")

    def _module_parameters(self) -> dict[ParamName, torch.Tensor]:
        return {
            (owner, module.strip_wrappers(key)): parameter
            for owner, module in self._modules.items()
            for key, parameter in module.root.named_parameters()
        }


def param_groups_in(found: Any) -> list[list[str]] | None:
    """Return the FQNs in each group of an optimizer's state dict, or None if it is not standard."""
    return [sorted(g["params"]) for g in found["param_groups"]] if _is_standard(found) else None


def rename_params(state_dict: dict[str, Any], names: Mapping[Any, Any]) -> dict[str, Any]:
    """Rename the parameters in an optimizer's state dict. Other keys, as a step count, stay."""
    return state_dict | {
        "state": {names.get(key, key): value for key, value in state_dict["state"].items()},
        "param_groups": [
            group | {"params": [names[key] for key in group["params"]]}
            for group in state_dict["param_groups"]
        ],
    }


def _is_standard(state_dict: Any) -> bool:
    return isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()


def _param_fqns(names: list[ParamName]) -> list[str]:
    """Prefix the FQNs with their modules' names only if two modules each have, say, a "weight"."""
    is_ambiguous = len({fqn for _, fqn in names}) < len(names)
    return [f"{owner}.{fqn}" if is_ambiguous else fqn for owner, fqn in names]


def _undo_casts(loaded: dict[str, Any], saved: Mapping[str, Any], skipped_field: str) -> None:
    """Put the saved objects in the place of the copies that `load_state_dict` has made."""
    for field, value in saved.items():
        are_tensors = torch.is_tensor(value) and torch.is_tensor(loaded.get(field))
        if field != skipped_field and (are_tensors or type(loaded.get(field)) is type(value)):
            loaded[field] = value
