"""From a checkpoint to this rank's tree of state. Tensors are loaded in place where they fit."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from ckpt.training.dcp_format import Stored
from ckpt.training.layout import Entry, own_key
from ckpt.training.reader import Reader, StockReader
from ckpt.training.state import RESERVED_NAME, TrainingState, rekey
from ckpt.training.tree import Route, key_of, leaves_of, local_part, unpickle_outline
from slurm_hooks.core.errors import ResurgeError


@torch.no_grad()
def load_outlined(reader: Reader, state: TrainingState, rank: int) -> tuple[dict[str, Any], Any]:
    """The tree that `rank` saved, and what the Checkpointer saved beside it."""
    live, outline = state.capture(), reader.outline(rank)
    entries = [Entry(*fields) for fields in pickle.load(outline)]
    templates = _Templates(state, live, entries)
    made: dict[int, torch.Tensor] = {}

    def tensor(number: int) -> torch.Tensor:
        entry = entries[number]
        if number not in made:
            is_twin = entry.same_as != number and not templates.has_live(entry)
            made[number] = tensor(entry.same_as) if is_twin else templates.make(entry)
        return made[number]

    def stored_key(entry: Entry) -> str:
        key = entries[entry.same_as].key
        return own if (own := own_key(key, entry.holder)) in reader.tensors else key

    tree, extras = unpickle_outline(outline, tensor)
    state.check(live, tree)
    wanted = {id(target): (stored_key(entries[n]), target) for n, target in made.items()}
    reader.fill(wanted.values())
    return tree, extras


@torch.no_grad()
def load_stock(reader: StockReader, state: TrainingState) -> dict[str, Any]:
    """It has no outline, so the live state gives the form, as it does for `dcp.load`."""
    live = state.capture()
    for name in state.optimizers:
        live[name] = live[name] | {"state": {}}
    leaves = leaves_of(live)
    routes = [*leaves.routes, *(route for route, _ in leaves.values)]
    stored_keys = {*reader.tensors, *reader.value_routes}
    if missing := [key for key in map(key_of, routes) if key not in stored_keys]:
        raise ResurgeError(
            f"{missing[0]} is not in the checkpoint; use the names that dcp.save was given, "
            "or take the weights alone with init_from="
        )
    tree: dict[str, Any] = _copy_of_branches(live)
    for key, value in reader.values().items():
        if reader.value_routes[key][0] in live:
            _place(tree, reader.value_routes[key], value)
    # `optimizer.state_dict()` goes by position, and DCP's `get_state_dict` by name.
    names: dict[str, dict[Any, str]] = {}
    for name in state.optimizers:
        keys = state.parameter_names(name)
        groups = tree[name]["param_groups"]
        positions = [p for group in groups for p in group["params"] if isinstance(p, int)]
        names[name] = {str(p): keys[p] for p in positions if p < len(keys)}
        as_named = {p: names[name].get(str(p), p) for group in groups for p in group["params"]}
        tree[name] = rekey(tree[name], as_named)
    templates, targets = _Templates(state, live, []), {}
    for key, stored in reader.tensors.items():
        top, *rest = route = stored.route
        if top in names and rest[0] == "state":
            route = (top, "state", names[str(top)].get(rest[1], rest[1]), *rest[2:])
        if top in live:
            targets[key] = templates.make(_entry(key_of(route), stored))
            _place(tree, route, targets[key])
    state.check(live, tree)
    reader.fill(targets.items())
    return tree


@torch.no_grad()
def load_weights(reader: Reader | StockReader, state: TrainingState) -> dict[str, Any]:
    """The modules' tensors, under whichever prefix the checkpoint has them."""
    live = state.capture_modules()
    if not live:
        raise ResurgeError("init_from= loads modules, and state has none; add the model to it")
    tree: dict[str, Any] = _copy_of_branches(live)
    templates, targets = _Templates(state, live, []), []
    for name, weights in live.items():
        leaves = leaves_of(weights)
        prefix = _prefix(name, list(leaves.by_key()), reader.tensors, is_only_module=len(live) == 1)
        for key, route in zip(leaves.by_key(), leaves.routes, strict=True):
            target = templates.make(_entry(f"{name}.{key}", reader.tensors[prefix + key]))
            targets.append((prefix + key, target))
            _place(tree[name], route, target)
    state.check(live, tree)
    reader.fill(targets)
    return tree


class _Templates:
    """Makes the tensors to load into."""

    def __init__(self, state: TrainingState, live: dict[str, Any], saved: list[Entry]) -> None:
        self._live = leaves_of(live).by_key()
        self._parameters = state.optimized_parameters()
        self._meshes = [t.device_mesh for t in self._live.values() if isinstance(t, DTensor)]
        # Then what was on the CPU was there on purpose, as offloaded optimizer state is.
        self._saved_from_gpu = any(entry.device != "cpu" for entry in saved)
        sharing = defaultdict(list)
        for key, tensor in self._live.items():
            if (part := local_part(tensor)).numel():
                sharing[part.device, part.data_ptr()].append(key)
        originals = {entry.key: entry.same_as for entry in saved}
        # Two keys that share memory now, but did not then, would overwrite each other.
        for keys in sharing.values():
            if len({originals.get(key, key) for key in keys}) > 1:
                self._live |= {key: torch.empty_like(self._live[key]) for key in keys}

    def has_live(self, entry: Entry) -> bool:
        like = self._live.get(entry.key)
        return like is not None and (like.shape, like.dtype) == (entry.shape, entry.dtype)

    def make(self, entry: Entry) -> torch.Tensor:
        if self.has_live(entry):
            like = self._live[entry.key]
            part = local_part(like)
            is_expanded = any(
                n > 1 and not s for n, s in zip(part.shape, part.stride(), strict=True)
            )
            return torch.empty_like(like) if is_expanded else like
        device = entry.device if torch.cuda.is_available() else "cpu"
        owner, _, _ = entry.key.removeprefix(f"{RESERVED_NAME}.").rpartition(".")
        parameter = self._parameters.get(owner)
        if parameter is not None and entry.shape:
            if entry.device != "cpu" or not self._saved_from_gpu:
                device = str(local_part(parameter).device)
            if parameter.shape == entry.shape:  # sharded as its parameter is
                return torch.empty_like(parameter, dtype=entry.dtype, device=device)
        dims = entry.shard_dims or ()
        if mesh := next((mesh for mesh in self._meshes if mesh.ndim == len(dims)), None):
            places = [dtensor.Replicate() if dim is None else dtensor.Shard(dim) for dim in dims]
            return dtensor.empty(
                entry.shape, dtype=entry.dtype, device_mesh=mesh, placements=places
            )
        return torch.empty(entry.shape, dtype=entry.dtype, device=device)


def _entry(key: str, stored: Stored) -> Entry:
    return Entry(key, stored.dtype, stored.shape, "cpu", holder=0, same_as=0, shard_dims=None)


def _prefix(name: str, keys: list[str], stored: Mapping[str, Any], *, is_only_module: bool) -> str:
    """Such as "model.", "app.model.module." or none at all."""
    longest = max(keys, key=len, default="")
    found = {key.removesuffix(longest) for key in stored if f".{key}".endswith(f".{longest}")}
    whole = [prefix for prefix in sorted(found) if all(prefix + key in stored for key in keys)]
    named = [prefix for prefix in whole if name in prefix.split(".")[:2]]
    if choices := sorted(named, key=len)[:1] or (whole if is_only_module else []):
        if len(choices) == 1:
            return choices[0]
        raise ResurgeError(
            f"init_from= has {name!r} under each of {choices}; give it one of those names in state"
        )
    prefix = min(found, key=len) if found and is_only_module else f"{name}."
    if missing := [key for key in keys if prefix + key not in stored]:
        raise ResurgeError(
            f"init_from= has no {name}.{missing[0]}; build the model as it was saved"
        )
    return prefix


def _copy_of_branches(item: Any) -> Any:
    if isinstance(item, dict):
        copy = item.copy()
        for key, value in item.items():
            copy[key] = _copy_of_branches(value)
        return copy
    return list(map(_copy_of_branches, item)) if isinstance(item, list) else item


def _place(branch: Any, route: Route, value: object) -> None:
    key: Any = route[0]
    if isinstance(branch, list):
        branch.extend([None] * (key + 1 - len(branch)))
    elif key not in branch:  # DCP has made a string of it
        key = next((own for own in branch if str(own) == key), key)
        branch.setdefault(key, None)
    if len(route) == 1:
        branch[key] = value
        return
    if branch[key] is None:
        branch[key] = [] if isinstance(route[1], int) else {}
    _place(branch[key], route[1:], value)
