"""An optimizer's state, under the names of its parameters instead of their positions.

A module's state, under keys that do not depend on what it is wrapped in.

What FSDP keeps out of sight: FSDP1's own shards, and gradients that are not yet reduced.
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

from ckpt.training.state.tensors import FlatShard, Sharding, is_wrapper, local_part
from ckpt.training.torch_internals import moved
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line

WRAPPED = "_fsdp_wrapped_module."
_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class Fsdp:
    """The FSDP units within a module, of which there are usually none."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._wrappers = _of_class(root, "FullyShardedDataParallel")
        with _private_names():
            # Now, since the last save may come after the process groups are destroyed.
            self._flat = [(w._handle, _sharding(w)) for w in self._wrappers if w._handle]
            states = [unit._get_fsdp_state() for unit in _of_class(root, "FSDPModule")]
            self._groups = [
                group
                for state in states
                for group in vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
                if group
            ]
            self.shards()
            self.holds_gradients()

    @property
    def is_flat(self) -> bool:
        """Whether FSDP1 has flattened any parameters."""
        return bool(self._flat)

    def split_parameters(self) -> list[nn.Parameter]:
        """Those whose optimizer state is a piece of a flat tensor, which cannot be split anew."""
        flats = [handle.flat_param for handle, _ in self._flat if handle.uses_sharded_strategy]
        return [parameter for flat in flats for parameter in [flat, *(flat._params or ())]]

    @contextmanager
    def without_gathering(self) -> Iterator[None]:
        """FSDP1's hooks around `state_dict` would gather the whole model on every rank."""
        with ExitStack() as stack:
            for own in (wrapper.__dict__ for wrapper in self._wrappers):
                stack.callback(own.update, {name: own[name] for name in _HOOKS})
                own.update({name: {} for name in _HOOKS})
            yield

    def unflatten(self, tree: dict[str, Any]) -> dict[str, Any]:
        """Turn what `state_dict` gave without gathering into FSDP1's usual keys and types."""
        tree = {k.replace(WRAPPED, ""): v for k, v in tree.items() if not k.endswith("_flat_param")}
        for path, unit in self._root.named_modules():
            # Mixed precision casts buffers for good, and FSDP1's own state_dict casts them back.
            for name, dtype in vars(unit).get("_buffer_name_to_orig_dtype", {}).items():
                if (key := f"{path}.{name}".lstrip(".").replace(WRAPPED, "")) in tree:
                    tree[key] = tree[key].to(dtype)
        return tree | self.shards()

    def shards(self) -> dict[str, FlatShard]:
        owned: dict[int, dict[str, FlatShard]] = {}  # by the id of the layer
        for handle, sharding in self._flat:
            flat = handle.flat_param
            local = getattr(flat, "_local_shard", flat.data)  # the first forward pass sets it
            places = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
            for info, shape, place in places:
                part = local[place.offset_in_shard or 0 :][: place.numel_in_shard or 0]
                start = place.intra_param_start_idx or 0
                shard = FlatShard(part, start, shape, part.dtype, flat.requires_grad, sharding)
                owned.setdefault(id(info.module), {})[info.param_name] = shard
            for tied in flat._shared_param_infos:
                shard = owned[id(tied.prim_module)][tied.prim_param_name]
                owned.setdefault(id(tied.module), {})[tied.param_name] = shard
        return {
            f"{path}.{name}".lstrip(".").replace(WRAPPED, ""): shard
            for path, layer in (self._root.named_modules(remove_duplicate=False) if owned else ())
            for name, shard in owned.get(id(layer), {}).items()
        }

    def drop_gathered(self) -> None:
        """After a forward pass alone, FSDP1 would go on with the weights that it had gathered."""
        for handle, _ in self._flat:
            has_run = hasattr(handle.flat_param, "_local_shard")
            if has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)

    def holds_gradients(self) -> bool:
        """Whether gradients are being accumulated without being reduced, as under `no_sync`."""
        for handle, _ in self._flat:
            flat = handle.flat_param
            if flat.grad is not None and flat.grad.shape != flat._sharded_size:
                return True
        parameters = [parameter for group in self._groups for parameter in group.fsdp_params]
        held = [group._partial_reduce_output for group in self._groups]
        held += [getattr(parameter, "unsharded_accumulated_grad", None) for parameter in parameters]
        held += [p._unsharded_param.grad for p in parameters if hasattr(p, "_unsharded_param")]
        return any(gradient is not None for gradient in held)


def _of_class(root: nn.Module, name: str) -> list[Any]:
    """By name, so that nothing breaks on the day that torch drops FSDP1."""
    return [m for m in root.modules() if any(kind.__name__ == name for kind in type(m).__mro__)]


def _sharding(wrapper: Any) -> Sharding:
    ranks = tuple(sorted(dist.get_process_group_ranks(wrapper.process_group)))
    if not wrapper._handle.uses_sharded_strategy:
        return Sharding(ranks[0], ranks)
    if across_nodes := vars(wrapper).get("_inter_node_pg"):  # hybrid sharding
        replicas = tuple(sorted(dist.get_process_group_ranks(across_nodes)))
        return Sharding(replicas[0] - (dist.get_rank() - ranks[0]), replicas)
    return Sharding(ranks[0], (dist.get_rank(),))


@contextmanager
def _private_names() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise moved(f"{error.name} in FSDP") from None


UNSET = "unset"  # the traits of a buffer or a parameter that is registered as None


def traits_of(tensor: torch.Tensor | None) -> Any:
    """What a restore does not take from `load_state_dict`. It is stored, so it is plain."""
    if tensor is None:
        return UNSET
    return None if is_lazy(tensor) else tuple(tensor.shape), tensor.dtype, tensor.requires_grad


class ModuleState:
    def __init__(self, root: nn.Module) -> None:
        self.root, self.fsdp = root, Fsdp(root)
        self.plain_name = _plain_names(root)

    def capture(self) -> dict[str, Any]:
        # Detaching takes longer than all the rest, but a module's own method may insist.
        is_usual = type(self.root).state_dict is nn.Module.state_dict
        with self.fsdp.without_gathering():
            tree = self.root.state_dict(keep_vars=True) if is_usual else self.root.state_dict()
        if self.fsdp.is_flat:
            tree = self.fsdp.unflatten(tree)
        return dict(zip(map(self.plain_name, tree), tree.values(), strict=True))

    def tensors(self) -> dict[str, Any]:
        """The parameters and buffers, whether or not `state_dict` has them."""
        return {key: getattr(layer, name) for key, (layer, name) in self._places().items()}

    def load(self, name: str, saved: Mapping[str, Any], changed: Mapping[str, Any]) -> None:
        """`changed` has the traits, at the start and at the save, of those that differ in them."""
        self.fsdp.drop_gathered()
        places = self._places()
        for key, (_, traits) in changed.items():
            _change(*places[key], saved.get(key), traits)
        own = set(map(id, self.tensors().values()))
        with self.fsdp.without_gathering():
            current = self.root.state_dict()  # it has the version marks that loading wants
            count = len(current)
            for key in list(current):
                value: Any = saved.get(self._key(key))
                is_flat = isinstance(value, FlatShard) or self._key(key) not in saved
                # Loading it onto itself could fail, or quantize it again.
                is_loaded = id(value) in own and is_wrapper(local_part(value))
                if is_loaded or is_flat or is_lazy(value):
                    del current[key]
                    continue
                if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
                    _make_room_for_sparse(current[key], value, places.get(self._key(key)))
                current[key] = value
            options = {} if len(current) == count else {"strict": False}
            try:
                self.root.load_state_dict(current, **options)
            except RuntimeError as error:  # a buffer's shape, which some modules adapt to
                raise ResurgeError(f"{name}: {one_line(str(error))}") from None

    def _key(self, key: str) -> str:
        return self.plain_name(key.replace(WRAPPED, ""))

    def _places(self) -> dict[str, tuple[nn.Module, str]]:
        return {
            self._key(f"{path}.{name}".lstrip(".")): (layer, name)
            for path, layer in self.root.named_modules(remove_duplicate=False)
            for name in (
                *layer._parameters.keys(),
                *layer._buffers.keys(),
            )  # TorchScript's lack iter
        }


def _change(layer: nn.Module, name: str, saved: Any, traits: Any) -> None:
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


def _make_room_for_sparse(tensor: Any, saved: torch.Tensor, place: Any) -> None:
    """In the compressed layouts, `copy_` wants as many elements on both sides."""
    if place and tensor.layout is saved.layout is not torch.sparse_coo:
        getattr(*place).resize_as_sparse_(saved)


def _plain_names(root: nn.Module) -> Callable[[str], str]:
    """Return a function that drops from a key what DDP and torch.compile have added to it."""
    wrappers = {
        f"{path}.module".lstrip(".")
        for path, module in root.named_modules()
        if isinstance(module, DistributedDataParallel | nn.DataParallel)
    }

    @functools.cache
    def plain(key: str) -> str:
        parts = key.split(".")
        return ".".join(
            part
            for end, part in enumerate(parts, 1)
            if part not in ("_orig_mod", "_checkpoint_wrapped_module")
            and not (part == "module" and ".".join(parts[:end]) in wrappers)
        )

    return plain


# A parameter as its module's name in `state` and its own name there. The first is empty for one
# that is in no module, which goes by its position.
Name = tuple[str, str]


class OptimizerState:
    """The methods' `added` has the parameters of groups that only the checkpoint has so far."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, modules: Mapping[str, ModuleState]
    ) -> None:
        self.optimizer, self._modules = optimizer, modules
        self._ids: list[int] | None = None
        self._names: list[Name] = []
        self._named: dict[str, torch.Tensor] = {}
        self._loose: dict[str, torch.Tensor] = {}

    def named(self, added: Sequence[Sequence[Name]] = ()) -> dict[str, torch.Tensor]:
        """Its parameters in order, by their keys in a checkpoint."""
        owned = [p for group in self.optimizer.param_groups for p in group["params"]]
        if (ids := list(map(id, owned))) != self._ids:
            known = {id(parameter): name for name, parameter in reversed(self._all().items())}
            self._ids = ids
            self._names = [known.get(number, ("", str(at))) for at, number in enumerate(ids)]
            self._named = dict(zip(_keys(self._names), owned, strict=True))
            pairs = zip(self._names, self._named.items(), strict=True)
            self._loose = dict(item for (module, _), item in pairs if not module)
        if not added:
            return self._named
        parameters = self._all()
        names = [name for group in added for name in group if name in parameters]
        owned += [parameters[name] for name in names]
        return dict(zip(_keys([*self._names, *names]), owned, strict=True))

    def loose(self) -> dict[str, torch.Tensor]:
        """Its parameters that are in none of the modules, such as a learned temperature."""
        self.named()
        return self._loose

    def groups_after(self, count: int) -> list[list[Name]]:
        self.named()
        names = iter(self._names)
        return [[next(names) for _ in g["params"]] for g in self.optimizer.param_groups][count:]

    def capture(self, added: Sequence[Sequence[Name]] = ()) -> Any:
        tree = self.optimizer.state_dict()
        if not _is_usual(tree):
            return tree
        keys = list(self.named(added))
        tree = rekey(tree, dict(enumerate(keys)))
        new = iter(keys[len(self._names) :])
        tree["param_groups"] += [{"params": [next(new, "") for _ in group]} for group in added]
        return tree

    def load(self, saved: Any, added: Sequence[Sequence[Name]]) -> None:
        optimizer = self.optimizer
        for group in added:
            optimizer.add_param_group({"params": list(map(self._all().__getitem__, group))})
        if not _is_usual(saved):
            optimizer.load_state_dict(saved)
            return
        named, groups = self.named(), saved["param_groups"]
        for group, live_group in zip(groups, self.capture()["param_groups"], strict=True):
            group["params"] = live_group["params"]  # torch matches them by position
        optimizer.load_state_dict(rekey(saved, {key: index for index, key in enumerate(named)}))
        # torch gives all state its parameter's type and device, which spoils offloaded state and
        # FP32 moments beside BF16 weights. It also garbles strings, and copies a learning rate
        # that a CUDA graph knows by its address.
        for key, parameter in named.items():
            _put_back(optimizer.state.get(parameter, {}), saved["state"].get(key, {}), "step")
        for live_group, group in zip(optimizer.param_groups, groups, strict=True):
            _put_back(live_group, group, "params")

    def _all(self) -> dict[Name, torch.Tensor]:
        return {
            (owner, module.plain_name(key)): parameter
            for owner, module in self._modules.items()
            for key, parameter in module.root.named_parameters()
        }


def groups_in(tree: Any) -> list[list[str]] | None:
    """None for an optimizer whose state has a form of its own."""
    return [sorted(group["params"]) for group in tree["param_groups"]] if _is_usual(tree) else None


def rekey(state: dict[str, Any], keys: Mapping[Any, Any]) -> dict[str, Any]:
    """State that belongs to no parameter, such as a count of steps, keeps its key."""
    return state | {
        "state": {keys.get(key, key): value for key, value in state["state"].items()},
        "param_groups": [
            group | {"params": [keys[key] for key in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def _is_usual(tree: Any) -> bool:
    return isinstance(tree, Mapping) and {"state", "param_groups"} <= tree.keys()


def _keys(names: list[Name]) -> list[str]:
    """Two modules under one optimizer may each have a "weight"."""
    is_ambiguous = len({key for _, key in names}) < len(names)
    return [f"{owner}.{key}" if is_ambiguous else key for owner, key in names]


def _put_back(loaded: dict[str, Any], saved: Mapping[str, Any], exception: str) -> None:
    for field, value in saved.items():
        are_tensors = torch.is_tensor(value) and torch.is_tensor(loaded.get(field))
        if field != exception and (are_tensors or type(loaded.get(field)) is type(value)):
            loaded[field] = value
