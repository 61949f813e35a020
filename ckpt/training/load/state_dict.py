"""From a checkpoint to this rank's tree of state. Tensors are loaded in place where they fit.

The objects that a checkpoint is loaded into: the script's own where they fit, else new ones.
"""

import pickle
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from ckpt.training.dcp_format import NESTED, Entry, Notes, Outline, Recipe
from ckpt.training.load.reader import NativeDcpReader, Reader
from ckpt.training.save.plan import own_key
from ckpt.training.state import tensors
from ckpt.training.state.in_place import extent, find_views
from ckpt.training.state.modules import rekey
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import (
    RESERVED_NAME,
    Distribution,
    FlatShard,
    Form,
    Leaf,
    Parts,
    Route,
    is_wrapper,
    key_of,
    leaves_of,
    local_part,
    whole_leaves_of,
)
from slurm_hooks.core.errors import ResurgeError


class Targets:
    """`make` turns an outline's references into objects, and `fill` then reads their elements."""

    def __init__(
        self,
        outline: Outline,
        live: Mapping[str, Any],
        *,
        dicts: Collection[str] = (),
        parameters: Mapping[str, torch.Tensor] | None = None,
        gpus: Sequence[torch.device] = (),
        is_resized: bool = False,
    ) -> None:
        """`dicts` names the plain dicts in `live`. `parameters` are by the key of their state."""
        self._outline, self._entries, self._notes = outline, outline.entries, outline.notes
        self._parameters, self._gpus, self._is_resized = parameters or {}, gpus, is_resized
        self._prefixes = tuple(f"{name}." for name in live)
        leaves = leaves_of(live, {r.key for r in self._notes.recipes if r.form == Form.LOCAL.value})
        self._live = leaves.by_key()
        self._wholes = {key: found.whole for key, found in leaves.composites_by_key().items()}
        known = [*self._live.values(), *self._wholes.values(), *self._parameters.values()]
        self._meshes = list(
            {id(t.device_mesh): t.device_mesh for t in known if type(t) is DTensor}.values()
        )
        self._in_dicts = {
            k for k, r in zip(self._live, leaves.routes, strict=True) if r[0] in dicts
        }
        self._are_arrays = {key for key, w in self._wholes.items() if isinstance(w, numpy.ndarray)}
        # Then what was on the CPU was there on purpose, as offloaded optimizer state is.
        self._saved_from_gpu = any(entry.device != "cpu" for entry in self._entries)
        # For each group of overlapping tensors, their storage and where in it the group begins
        self._anchors: dict[int, tuple[torch.UntypedStorage, int]] = {}
        self._in_place = self._choose_in_place()
        self._made: dict[int, Any] = {}

    @property
    def loaded(self) -> list[Any]:
        """The objects that have found their place. Nested ones may still be copied to theirs."""
        keys = {
            n: (self._entries[n] if n >= 0 else self._notes.recipes[~n]).key for n in self._made
        }
        return [made for n, made in self._made.items() if not keys[n].startswith(key_of(NESTED))]

    def make(self, reference: int) -> Any:
        if reference not in self._made:
            make = self._make_tensor if reference >= 0 else self._make_composite
            self._made[reference] = make(reference)
        return self._made[reference]

    def fill(self, reader: Reader | NativeDcpReader) -> None:
        wanted = {}
        for number, target in self._made.items():
            if number >= 0:
                entry = self._entries[number]
                key = self._entries[entry.same_as].key
                own = own_key(key, entry.holder)
                wanted[id(target)] = own if own in reader.tensors else key, target
        reader.fill(wanted.values())
        # Only now, since a subclass may derive attributes from its elements.
        for reference, target in self._made.items():
            if reference < 0 and (recipe := self._notes.recipes[~reference]).kind:
                vars(local_part(target)).update(vars(self._rebuild_subclass(recipe)))

    def _choose_in_place(self) -> set[int]:
        """Live tensors that overlap must have done so in the checkpoint, and in the same way."""
        rebound, views = self._notes.rebound or {}, self._notes.views
        parts = {key: local_part(tensor) for key, tensor in self._live.items()}
        # Format 1 says nothing of overlaps.
        in_dicts = self._in_dicts if self._outline.version > 1 else set()
        wanted = {number for number, key in enumerate(parts) if key in in_dicts}
        live_views = find_views(list(parts.values()), wanted)
        live_groups = {key: live_views[n].group for n, key in enumerate(parts) if n in live_views}
        untied = self._untied({key: part for key, part in parts.items() if key not in in_dicts})
        fitting = [
            (entry.key in in_dicts, entry.key in rebound, number)
            for number, entry in enumerate(self._entries)
            if self._fits(entry, number in views) and entry.key not in untied
        ]
        chosen, starts = set(), dict[tuple[str, int], tuple[int, int]]()
        for is_in_dict, _, number in sorted(fitting):
            key, view = self._entries[number].key, views.get(number)
            part, groups = parts[key], [("live", live_groups[key])] if key in live_groups else []
            groups += [("saved", view.group)] if view else []
            start = view.group if view else number, part.data_ptr() - (view.offset if view else 0)
            agrees = all(starts.get(group, start) == start for group in groups)
            if agrees and (not view or view.strides == part.stride()):
                starts |= dict.fromkeys(groups, start)
                if view:
                    self._offer_anchor(view.group, part.untyped_storage(), start[1])
            elif is_in_dict:
                continue
            chosen.add(number)
        return chosen

    def _fits(self, entry: Entry, was_view: bool) -> bool:
        like = self._live.get(entry.key)
        if like is None or (like.shape, like.dtype) != (entry.shape, entry.dtype):
            return False
        if entry.key in self._are_arrays and entry.key not in self._in_dicts:
            return False  # what an object's state_dict() hands out may be a part of its dataset
        part = local_part(like)
        is_expanded = any(n > 1 and not s for n, s in zip(part.shape, part.stride(), strict=True))
        return (self._notes.rebound or {}).get(entry.key, True) and (was_view or not is_expanded)

    def _untied(self, parts: Mapping[str, torch.Tensor]) -> set[str]:
        """Keys that share memory now, but did not then, and so would overwrite each other."""
        sharing, originals = (
            defaultdict(list),
            {entry.key: entry.same_as for entry in self._entries},
        )
        for key, part in parts.items():
            if key in originals and part.numel() and not isinstance(self._live[key], FlatShard):
                sharing[part.device, part.data_ptr()].append(key)
        groups = (keys for keys in sharing.values() if len({originals[key] for key in keys}) > 1)
        return {key for keys in groups for key in keys}

    def _offer_anchor(self, group: int, storage: torch.UntypedStorage, address: int) -> None:
        if group not in self._anchors or storage.nbytes() > self._anchors[group][0].nbytes():
            self._anchors[group] = storage, address - storage.data_ptr()

    def _make_tensor(self, number: int) -> Leaf:
        entry = self._entries[number]
        whole: Any = self._wholes.get(entry.key)
        if self._outline.version == 1 and is_wrapper(whole):
            self._require_saved_apart(entry, whole)
            if entry.key not in self._live and whole.shape == entry.shape:
                return cast(
                    Leaf, whole
                )  # format 1 has its values, as the subclass's own copy_ gave them
        if number in self._in_place:
            return self._live[entry.key]
        if entry.same_as != number and number not in self._notes.views:
            twin: Leaf = self.make(entry.same_as)
            return twin
        tensor = self._view(number) if number in self._notes.views else None
        tensor = self._new(entry) if tensor is None else tensor
        is_plain = entry.key.startswith(self._prefixes) and type(tensor) is torch.Tensor
        return tensor.requires_grad_() if is_plain and entry.requires_grad else tensor

    def _require_saved_apart(self, entry: Entry, whole: torch.Tensor) -> None:
        original = self._entries[entry.same_as].key
        if self._wholes.get(original, whole) is not whole and entry.shard_dims is None:
            raise ResurgeError(
                f"{entry.key} is not in the checkpoint: the Resurge that saved it took this "
                f"{type(whole).__name__} for {original}; use another checkpoint, or a new directory"
            )

    def _view(self, number: int) -> torch.Tensor | None:
        """A tensor that overlaps the others of its group as it did, if their storage has room."""
        entry, views = self._entries[number], self._notes.views
        view, device = views[number], self._device(entry)
        if entry.distribution:
            return None
        if view.group not in self._anchors:
            members = [(self._entries[n], v) for n, v in views.items() if v.group == view.group]
            size = max(v.offset + extent(e.shape, v.strides, e.dtype) for e, v in members)
            storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
            self._anchors[view.group] = storage, 0
        storage, start = self._anchors[view.group]
        first, rest = divmod(start + view.offset, entry.dtype.itemsize)
        end = start + view.offset + extent(entry.shape, view.strides, entry.dtype)
        if rest or first < 0 or end > storage.nbytes():
            return None
        empty = torch.empty(0, dtype=entry.dtype, device=storage.device)
        return empty.set_(storage, first, entry.shape, view.strides)

    def _new(self, entry: Entry) -> torch.Tensor:
        device, like = self._device(entry), self._like(entry)
        if isinstance(like, DTensor):
            if self._outline.version == 1 or (entry.distribution and self._is_resized):
                return _empty_like(like, entry.dtype, device)
            if entry.distribution == tensors.distribution_of(entry.key, like):
                return _empty_like(like, entry.dtype, device)
        elif like is not None and entry.strides is None:
            return _empty_like(like, entry.dtype, device)
        distribution = entry.distribution or _distribution_in_format_1(entry)
        if distribution and (mesh := self._mesh(entry.key, distribution)):
            placements = tensors.placements_in(distribution)
            return dtensor.empty(
                entry.shape, dtype=entry.dtype, device_mesh=mesh, placements=placements
            )
        strides = entry.strides if entry.strides and not entry.distribution else None
        order = sorted(range(len(entry.shape)), key=lambda dim: -strides[dim] if strides else 0)
        return torch.empty_permuted(entry.shape, order, dtype=entry.dtype, device=device)

    def _like(self, entry: Entry) -> torch.Tensor | None:
        """A live tensor to take the sharding from. Optimizer state takes its parameter's."""
        for like in (
            self._live.get(entry.key),
            self._wholes.get(entry.key),
            self._owner(entry.key),
        ):
            if isinstance(like, torch.Tensor) and not nn.parameter.is_lazy(like):
                is_dense = like.layout is torch.strided
                return like if is_dense and entry.shape and like.shape == entry.shape else None
        return None

    def _owner(self, key: str) -> torch.Tensor | None:
        key = key.removeprefix(f"{RESERVED_NAME}.")
        while key and key not in self._parameters:
            key = key.rpartition(".")[0]
        return self._parameters.get(key)

    def _device(self, entry: Entry) -> torch.device:
        live, owner = self._live.get(entry.key), self._owner(entry.key)
        if live is not None:
            return local_part(live).device
        if (
            owner is not None
            and entry.shape
            and (entry.device != "cpu" or not self._saved_from_gpu)
        ):
            return local_part(owner).device
        saved = torch.device(entry.device)
        if saved.type != "cuda":
            return saved
        if self._gpus:
            return self._gpus[(saved.index or 0) % len(self._gpus)]
        return torch.device("cuda" if self._prefixes and torch.cuda.is_available() else "cpu")

    def _mesh(self, key: str, distribution: Distribution) -> Any:
        """None if the script has no use for a DTensor, as one that evaluates in one process."""
        if not (dist.is_initialized() and key.startswith((*self._prefixes, RESERVED_NAME))):
            return None
        if type(self._live.get(key)) in (torch.Tensor, nn.Parameter, FlatShard):
            return None
        mesh = tensors.find_mesh(distribution, self._meshes)
        if mesh is None and self._outline.version > 1 and not self._is_resized:
            raise ResurgeError(
                f"{key} was saved as a DTensor on a mesh that nothing in state is on; "
                "put a DTensor on that mesh there before restore()"
            )
        self._meshes += [mesh] if mesh and mesh not in self._meshes else []
        return mesh

    def _make_composite(self, reference: int) -> Any:
        recipe = self._notes.recipes[~reference]
        form = Form(recipe.form)
        live: Any = self._wholes.get(recipe.key)
        inner = {name: self.make(number) for name, number in recipe.inner.items()}
        is_in_place = live is not None and all(map(self._is_in_place, recipe.inner.values()))
        if form is Form.ARRAY:
            data, dtype = inner["data"], pickle.loads(recipe.context)
            is_same = is_in_place and (live.dtype, live.ctypes.data) == (dtype, data.data_ptr())
            return live if is_same else tensors.rebuild_array(data, dtype)
        is_in_place = is_in_place and (live.shape, live.dtype) == (recipe.shape, recipe.dtype)
        if form is Form.LOCAL:
            return self._make_local(recipe, inner["local"], live if is_in_place else None)
        made = self._rebuild_subclass(recipe)
        if is_in_place and type(local_part(live)) is type(made):
            return live
        sharded = [tensor for tensor in inner.values() if isinstance(tensor, DTensor)]
        return (
            tensors.with_local(sharded[0], made)
            if form is Form.SHARDED_WRAPPER and sharded
            else made
        )

    def _is_in_place(self, reference: int) -> bool:
        """An inner tensor that the live object lacks can be added to it."""
        if reference < 0:
            return self.make(reference) is self._wholes.get(self._notes.recipes[~reference].key)
        return reference in self._in_place or self._entries[reference].key not in self._live

    def _make_local(self, recipe: Recipe, local: torch.Tensor, live: Any) -> Any:
        distribution = pickle.loads(recipe.context)
        is_wanted = recipe.key.startswith((*self._prefixes, RESERVED_NAME)) or not self._prefixes
        if self._is_resized and is_wanted and recipe.main is None:
            raise ResurgeError(
                f"{recipe.key} has a part on each rank that cannot be joined or split anew; "
                "use as many ranks as saved it"
            )
        if isinstance(live, FlatShard) or (
            live is not None and tensors.distribution_of(recipe.key, live) == distribution
        ):
            return live
        if not (distribution and (mesh := self._mesh(recipe.key, distribution))):
            return local
        placements, shape = tensors.placements_in(distribution), torch.Size(recipe.shape)
        made = DTensor.from_local(local, mesh, placements, shape=shape, stride=recipe.strides)
        return tensors.with_local(made, local)

    def _rebuild_subclass(self, recipe: Recipe) -> torch.Tensor:
        form, shape, strides = Form(recipe.form), torch.Size(recipe.shape), recipe.strides
        inner = {name: self.make(number) for name, number in recipe.inner.items()}
        if form is Form.SHARDED_WRAPPER:
            inner = {name: local_part(tensor) for name, tensor in inner.items()}
            shape, strides = next((t.shape, t.stride()) for t in inner.values() if t.dim())
        live = self._wholes.get(recipe.key)
        live = local_part(live) if isinstance(live, torch.Tensor) else None
        kind = tensors.find_class(recipe.key, recipe.kind, live)
        parts = Parts(form, recipe.kind, inner, recipe.main, pickle.loads(recipe.context))
        assert recipe.dtype
        return tensors.rebuild_subclass(parts, kind, shape, strides, recipe.dtype)


def _empty_like(like: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Of plain tensors, also where `like` is or holds a subclass."""
    local = local_part(like)
    if not is_wrapper(local):
        return torch.empty_like(like, dtype=dtype, device=device)
    plain = torch.empty(local.shape, dtype=dtype, device=device)
    if not isinstance(like, DTensor):
        return plain
    return tensors.with_local(like, plain.to(like.dtype)).to(dtype)


def _distribution_in_format_1(entry: Entry) -> Distribution | None:
    if not entry.shard_dims:
        return None
    placements = (("replicate",) if dim is None else ("shard", dim) for dim in entry.shard_dims)
    return (entry.device, (0,) * len(entry.shard_dims), None), tuple(placements)


class Loaded(NamedTuple):
    tree: dict[str, Any]
    notes: Notes = Outline.of([]).notes
    read: Collection[Any] = ()  # the tensors and arrays in the tree that have been read
    extras: dict[str, Any] | None = None  # what the Checkpointer saved beside the script's state


@torch.no_grad()
def load_outlined(reader: Reader, state: TrainingState, rank: int, world_size: int) -> Loaded:
    """What this rank saved, or rank r mod the old world size."""
    outline, is_resized = reader.outline(rank), reader.manifest.world_size != world_size
    if outline.notes.rebound is not None:  # in mid-run, this process has bound keys anew too
        outline.notes.rebound.update(dict.fromkeys(state.origins.newcomers(), False))
    trained = {k: p for found in state.trained_parameters().values() for k, p in found.items()}
    live = state.capture({key: p.grad for key, p in trained.items() if p.grad is not None})
    targets = Targets(
        outline,
        live,
        dicts=state.dicts,
        parameters=state.optimized_parameters(outline.notes.changes) | trained,
        gpus=state.gpus,
        is_resized=is_resized,
    )
    tree, extras = outline.load_tree(targets.make)
    if is_resized:
        _require_resizable(reader, state, live, extras["per_rank"], rank, world_size)
    state.check(live, tree, outline.notes.changes)
    targets.fill(reader)
    return Loaded(tree, outline.notes, targets.loaded, extras)


@torch.no_grad()
def load_native_dcp(reader: NativeDcpReader, state: TrainingState) -> Loaded:
    """It has no outline, so the live state gives the form, as it does for `dcp.load`."""
    live = state.capture({})
    live.pop(RESERVED_NAME, None)
    for name in state.optimizers:
        live[name] = live[name] | {"state": {}}
    leaves = whole_leaves_of(live)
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
    parameters = state.optimized_parameters()
    for name, optimizer in state.optimizers.items():
        keys, groups = list(optimizer.named()), tree[name]["param_groups"]
        positions = [p for group in groups for p in group["params"] if isinstance(p, int)]
        names[name] = {str(p): keys[p] for p in positions if p < len(keys)}
        as_named = {p: names[name].get(str(p), p) for group in groups for p in group["params"]}
        tree[name] = rekey(tree[name], as_named)
        parameters |= {f"{name}.state.{p}": optimizer.named()[k] for p, k in names[name].items()}
    outline = _outline_of_index(reader)
    targets = Targets(outline, live, dicts=state.dicts, parameters=parameters, gpus=state.gpus)
    for key, number in outline.wholes().items():
        top, *rest = route = reader.tensors[key].route
        if top in names and rest[0] == "state":
            route = (top, "state", names[str(top)].get(rest[1], rest[1]), *rest[2:])
        if top in live:
            _place(tree, route, targets.make(number))
    state.check(live, tree, {})
    targets.fill(reader)
    return Loaded(tree, read=targets.loaded)


@torch.no_grad()
def load_weights(
    reader: Reader | NativeDcpReader, state: TrainingState, rank: int, world_size: int
) -> Loaded:
    """The modules' tensors, under whichever prefix the checkpoint has them."""
    live = state.capture_modules()
    if not live:
        raise ResurgeError("init_from= loads modules, and state has none; add the model to it")
    saved, leaves = SavedTensors(reader, rank), {n: whole_leaves_of(t) for n, t in live.items()}
    prefixes = {
        name: _prefix(name, list(found.by_key()), saved.keys, is_only_module=len(live) == 1)
        for name, found in leaves.items()
    }
    renamed = {prefixes[n] + key: t for n in live for key, t in leaves[n].by_key().items()}
    is_resized = isinstance(reader, Reader) and reader.manifest.world_size != world_size
    if is_resized and rank == 0 and isinstance(reader, Reader):
        for name in live:
            _require_alike(reader, state.parameter_keys(live[name], prefixes[name]), world_size)
    tensors = saved.make(renamed, renamed, is_resized=is_resized)
    tree: dict[str, Any] = _copy_of_branches(live)
    for name, found in leaves.items():
        for key, route in zip(found.by_key(), found.routes, strict=True):
            _place(tree[name], route, tensors[prefixes[name] + key])
    state.check(live, tree, None)
    saved.fill()
    return Loaded(tree)


class SavedTensors:
    """A checkpoint's tensors by key, read without unpickling the rest of its state.

    A key that `rank` has saved gives its tensor. Any other gives that of the lowest rank with one.
    """

    def __init__(self, reader: Reader | NativeDcpReader, rank: int) -> None:
        self._reader, self._targets = reader, list[Targets]()
        self._outlines = [*_outlines_with_all_modules(reader, rank), _outline_of_index(reader)]
        self.keys: dict[str, tuple[int, int]] = {}  # the number of an outline, and a reference
        covered: set[str] = set()
        for number, outline in enumerate(self._outlines):
            wholes = outline.wholes().items()
            self.keys |= {key: (number, at) for key, at in wholes if key not in covered}
            covered |= {*self.keys, *(entry.key for entry in outline.entries)}

    def parameter_keys(self) -> set[str]:
        """Format 1 does not say which they are."""
        entries = (entry for outline in self._outlines for entry in outline.entries)
        return {entry.key for entry in entries if entry.is_parameter}

    def make(
        self, keys: Iterable[str], live: Mapping[str, Any], *, is_resized: bool
    ) -> dict[str, Any]:
        self._targets = [
            Targets(outline, live, is_resized=is_resized) for outline in self._outlines
        ]
        return {key: self._targets[self.keys[key][0]].make(self.keys[key][1]) for key in keys}

    def fill(self) -> None:
        for targets in self._targets:
            targets.fill(self._reader)


def _outlines_with_all_modules(reader: Reader | NativeDcpReader, rank: int) -> Iterator[Outline]:
    """One is enough, unless the ranks hold different layers, as in a pipeline."""
    if isinstance(reader, NativeDcpReader):
        return
    modules = reader.manifest.modules
    missing = {key for key, stored in reader.tensors.items() if stored.route[0] in modules}
    for other in (rank, *range(reader.manifest.world_size)):
        yield (outline := reader.outline(other))
        if not (missing := missing - {entry.key for entry in outline.entries}):
            return


def _outline_of_index(reader: Reader | NativeDcpReader) -> Outline:
    return Outline.of(
        [
            Entry(key, stored.dtype, stored.shape, "cpu", holder=0, same_as=number)
            for number, (key, stored) in enumerate(reader.tensors.items())
        ]
    )


def _require_resizable(
    reader: Reader,
    state: TrainingState,
    live: Mapping[str, Any],
    saved_per_rank: list[str],
    rank: int,
    world_size: int,
) -> None:
    bound = {*saved_per_rank, *state.bound_to_world_size()}
    if names := [name for name in state.objects if name in bound]:
        raise ResurgeError(
            f"{reader.folder} was saved with a world size of {reader.manifest.world_size}, this "
            f"job's is {world_size}, and {names[0]!r} belongs to one rank; run it on as many ranks "
            "as before, or leave that out of state"
        )
    if rank == 0:
        keys = [
            key for name in state.modules for key in state.parameter_keys(live[name], f"{name}.")
        ]
        owners = tuple(f"{name}.state." for name in state.optimizers)
        keys += [
            key for key, found in reader.tensors.items() if key.startswith(owners) and found.shape
        ]
        _require_alike(reader, keys, world_size)


def _require_alike(reader: Reader, keys: Iterable[str], world_size: int) -> None:
    if key := next(filter(reader.differs_between_ranks, keys), None):
        raise ResurgeError(
            f"{key} differs between the {reader.manifest.world_size} ranks that saved "
            f"{reader.folder}, so it cannot be given to {world_size}; use as many ranks as before"
        )


def _prefix(name: str, keys: list[str], stored: Collection[str], *, is_only_module: bool) -> str:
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
