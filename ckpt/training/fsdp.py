"""What FSDP keeps out of sight: FSDP1's own shards, and gradients that are not yet reduced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from ckpt.training.shards import FlatShard, Sharding
from ckpt.training.torch_internals import moved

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
