"""Loading this rank's state dict from a checkpoint, in place wherever the live tensors fit.

*Live* objects are those that the script holds now. A load first chooses a *target* for each saved
tensor, then validates the state dict, and only then reads any elements. It runs in the training
thread of every rank.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from ckpt.training import dcp_format
from ckpt.training.dcp_format import CompositeEntry, RestoreHints, Skeleton, TensorEntry
from ckpt.training.load.reader import AnyReader, CheckpointReader, NativeDcpReader
from ckpt.training.state import tensors
from ckpt.training.state.in_place import find_views, span_bytes
from ckpt.training.state.modules import rename_params
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import (
    RESERVED_NAME,
    AnyTensor,
    CompositeKind,
    FlatShard,
    FlatStateDict,
    to_fqn,
    to_local,
)
from slurm_hooks.core.errors import ResurgeError


class LoadedState(NamedTuple):
    """Holds what has been read, for `TrainingState.load_state_dict`."""

    state_dict: dict[str, Any]
    hints: RestoreHints = Skeleton.of_entries([]).hints
    read: Collection[Any] = ()  # the tensors and arrays in it that are in their final place
    extras: dict[str, Any] | None = None  # what the Checkpointer saved beside the script's state


@torch.no_grad()
def load_state(
    reader: CheckpointReader,
    state: TrainingState,
    rank: int,
    world_size: int,
    *,
    may_add: bool = False,
) -> LoadedState:
    """Load what this rank saved or, after a resize, what rank r mod the old world size did.

    With `may_add`, entries that were not saved stay as they are, unless one may have been renamed.
    """
    skeleton = reader.skeleton(rank)
    is_resharding = reader.manifest.world_size != world_size
    if skeleton.hints.rebound is not None:  # in mid-run, this process has rebound keys too
        skeleton.hints.rebound.update(dict.fromkeys(state.initial_objects.new_fqns(), False))
    trained = {k: p for found in state.trained_parameters().values() for k, p in found.items()}
    live = state.state_dict({fqn: p.grad for fqn, p in trained.items() if p.grad is not None})
    parameters = state.optimized_parameters(skeleton.hints.changes) | trained
    targets = LoadTargets(
        skeleton, live, state.dicts, parameters, state.gpus, is_resharding=is_resharding
    )
    saved, extras = skeleton.unpickle(targets.resolve)
    if is_resharding:
        _require_reshardable(reader, state, live, extras["per_rank"], rank, world_size)
    if may_add and saved.keys() <= {*live, RESERVED_NAME}:
        live = {name: entry for name, entry in live.items() if name in saved}
    state.validate(live, saved, skeleton.hints.changes)
    targets.read(reader)
    return LoadedState(saved, skeleton.hints, targets.final_objects(), extras)


@torch.no_grad()
def load_native_dcp(reader: NativeDcpReader, state: TrainingState) -> LoadedState:
    """Load what `dcp.save` wrote. As in `dcp.load`, the live state dict gives the structure."""
    live = state.state_dict({})
    live.pop(RESERVED_NAME, None)
    for name in state.optimizers:
        live[name] = live[name] | {"state": {}}
    flat = FlatStateDict(live, decompose=False)
    paths = [*flat.paths, *(path for path, _ in flat.values)]
    stored_fqns = {*reader.tensors, *reader.value_paths}
    if missing := [fqn for fqn in map(to_fqn, paths) if fqn not in stored_fqns]:
        raise ResurgeError(
            f"{missing[0]} is not in the checkpoint; use the names that dcp.save was given, "
            "or take the weights alone with init_from="
        )
    saved: dict[str, Any] = _copy_containers(live)
    for fqn, value in reader.values().items():
        if reader.value_paths[fqn][0] in live:
            _set_at(saved, reader.value_paths[fqn], value)
    # `optimizer.state_dict()` goes by position, and DCP's `get_state_dict` by FQN.
    fqn_at: dict[str, dict[Any, str]] = {}  # by optimizer and position
    parameters = state.optimized_parameters()
    for name, optimizer in state.optimizers.items():
        named = optimizer.parameters()
        keys = [key for group in saved[name]["param_groups"] for key in group["params"]]
        fqns = list(named)
        fqn_at[name] = {str(k): fqns[k] for k in keys if isinstance(k, int) and k < len(fqns)}
        saved[name] = rename_params(saved[name], {k: fqn_at[name].get(str(k), k) for k in keys})
        parameters |= {f"{name}.state.{at}": named[fqn] for at, fqn in fqn_at[name].items()}
    skeleton = _skeleton_of_index(reader)
    targets = LoadTargets(skeleton, live, state.dicts, parameters, state.gpus)
    for fqn, reference in skeleton.outer_references().items():
        top, *rest = path = reader.tensors[fqn].path
        if top in fqn_at and rest[0] == "state":
            path = (top, "state", fqn_at[str(top)].get(rest[1], rest[1]), *rest[2:])
        if top in live:
            _set_at(saved, path, targets.resolve(reference))
    state.validate(live, saved, {})
    targets.read(reader)
    return LoadedState(saved, read=targets.final_objects())


@torch.no_grad()
def load_weights(
    reader: AnyReader, state: TrainingState, rank: int, world_size: int
) -> LoadedState:
    """Load only the modules' tensors, for `init_from=`, under whichever prefix they were saved."""
    live = state.module_state_dicts()
    if not live:
        raise ResurgeError("init_from= loads modules, and state has none; add the model to it")
    stored = SavedTensors(reader, rank)
    flats = {name: FlatStateDict(each, decompose=False) for name, each in live.items()}
    prefixes = {
        name: _find_prefix(name, list(flat.by_fqn()), stored.fqns, is_only=len(live) == 1)
        for name, flat in flats.items()
    }
    renamed = {prefixes[n] + fqn: t for n in live for fqn, t in flats[n].by_fqn().items()}
    is_resharding = False
    if isinstance(reader, CheckpointReader) and reader.manifest.world_size != world_size:
        is_resharding = True
        for name in live if rank == 0 else ():
            _require_equal(reader, state.parameter_fqns(live[name], prefixes[name]), world_size)
    targets = stored.resolve(renamed, renamed, is_resharding=is_resharding)
    saved: dict[str, Any] = _copy_containers(live)
    for name, flat in flats.items():
        for fqn, path in zip(flat.by_fqn(), flat.paths, strict=True):
            _set_at(saved[name], path, targets[prefixes[name] + fqn])
    state.validate(live, saved, None)
    stored.read()
    return LoadedState(saved)


class SavedTensors:
    """Reads a checkpoint's tensors by FQN, without unpickling the rest of its state.

    An FQN that `rank` has saved gives its tensor. Any other gives that of the lowest rank with one.
    """

    def __init__(self, reader: AnyReader, rank: int) -> None:
        self._reader = reader
        self._targets: list[LoadTargets] = []
        self._skeletons = [*_skeletons_with_all_modules(reader, rank), _skeleton_of_index(reader)]
        self.fqns: dict[str, tuple[int, int]] = {}  # the index of a skeleton, and a reference
        covered: set[str] = set()
        for index, skeleton in enumerate(self._skeletons):
            references = skeleton.outer_references().items()
            self.fqns |= {fqn: (index, ref) for fqn, ref in references if fqn not in covered}
            covered |= {*self.fqns, *(entry.fqn for entry in skeleton.entries)}

    def parameter_fqns(self) -> set[str]:
        """Return which tensors are parameters. Format 1 does not say, and gives none."""
        return {e.fqn for skeleton in self._skeletons for e in skeleton.entries if e.is_parameter}

    def resolve(
        self, fqns: Iterable[str], live: Mapping[str, Any], *, is_resharding: bool
    ) -> dict[str, Any]:
        """Return a target for each FQN, which `read` then fills."""
        self._targets = [LoadTargets(s, live, is_resharding=is_resharding) for s in self._skeletons]
        return {fqn: self._targets[self.fqns[fqn][0]].resolve(self.fqns[fqn][1]) for fqn in fqns}

    def read(self) -> None:
        """Fill the targets."""
        for targets in self._targets:
            targets.read(self._reader)


class LoadTargets:
    """Chooses what each saved tensor is read into: the live tensor if it fits, or else a new one.

    `dicts` names the plain dicts in `live`. `parameters` go by the FQN of their optimizer state.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        live: Mapping[str, Any],
        dicts: Collection[str] = (),
        parameters: Mapping[str, torch.Tensor] | None = None,
        gpus: Sequence[torch.device] = (),
        *,
        is_resharding: bool = False,
    ) -> None:
        self._skeleton, self._entries, self._hints = skeleton, skeleton.entries, skeleton.hints
        self._parameters, self._gpus, self._is_resharding = parameters or {}, gpus, is_resharding
        self._prefixes = tuple(f"{name}." for name in live)
        self._composites = skeleton.hints.composite_entries
        rank_local = {e.fqn for e in self._composites if e.kind == CompositeKind.RANK_LOCAL.value}
        flat = FlatStateDict(live, rank_local)
        self._live = flat.by_fqn()
        self._live_composites = {fqn: c.original for fqn, c in flat.composites_by_fqn().items()}
        known = [*self._live.values(), *self._live_composites.values(), *self._parameters.values()]
        meshes = (tensor.device_mesh for tensor in known if type(tensor) is DTensor)
        self._meshes = list({id(mesh): mesh for mesh in meshes}.values())
        self._in_dicts = {f for f, p in zip(self._live, flat.paths, strict=True) if p[0] in dicts}
        # If so, what was on the CPU was there on purpose, as offloaded optimizer state is.
        self._saved_from_gpu = any(entry.device != "cpu" for entry in self._entries)
        # For each group of overlapping tensors, their storage and where in it the group begins
        self._storages: dict[int, tuple[torch.UntypedStorage, int]] = {}
        self._in_place = self._choose_in_place()
        self._targets: dict[int, Any] = {}  # by reference

    def resolve(self, reference: int) -> Any:
        """Return the target for one of the skeleton's references. `read` fills it later."""
        if reference not in self._targets:
            choose = self._tensor_target if reference >= 0 else self._composite_target
            self._targets[reference] = choose(reference)
        return self._targets[reference]

    def read(self, reader: AnyReader) -> None:
        """Read the elements of all the targets that have been resolved."""
        wanted = {}
        for reference, target in self._targets.items():
            if reference >= 0:
                entry = self._entries[reference]
                wanted[id(target)] = (
                    self._entries[entry.alias_of]._replace(owner=entry.owner),
                    target,
                )
        reader.read_into(wanted.values())
        # Only now, since a subclass may derive attributes from its elements.
        for reference, target in self._targets.items():
            if reference < 0 and (composite := self._composites[~reference]).class_name:
                vars(to_local(target)).update(vars(self._rebuild_subclass(composite)))

    def final_objects(self) -> list[Any]:
        """Return the targets but those nested in other values, which may yet be copied in place."""
        nested, fqn_of = to_fqn(dcp_format.NESTED_PATH), self._skeleton.fqn
        return [each for ref, each in self._targets.items() if not fqn_of(ref).startswith(nested)]

    def _choose_in_place(self) -> set[int]:
        """Return the entries to load in place. Live tensors must overlap as the saved ones did."""
        rebound, views = self._hints.rebound or {}, self._hints.views
        shards = {fqn: to_local(tensor) for fqn, tensor in self._live.items()}
        in_dicts = self._in_dicts if self._skeleton.version > 1 else set()  # format 1 has no views
        wanted = {index for index, fqn in enumerate(shards) if fqn in in_dicts}
        live_views = find_views(list(shards.values()), wanted)
        live_groups = {fqn: live_views[n].group for n, fqn in enumerate(shards) if n in live_views}
        tied = self._newly_tied({fqn: t for fqn, t in shards.items() if fqn not in in_dicts})
        fitting = [
            (entry.fqn in in_dicts, entry.fqn in rebound, index)
            for index, entry in enumerate(self._entries)
            if self._fits(entry, index in views) and entry.fqn not in tied
        ]
        chosen = set()
        starts: dict[tuple[str, int], tuple[int, int]] = {}  # a saved group and its live address
        for is_in_dict, _, index in sorted(fitting):
            fqn, view = self._entries[index].fqn, views.get(index)
            local, groups = shards[fqn], [("live", live_groups[fqn])] if fqn in live_groups else []
            groups += [("saved", view.group)] if view else []
            start = view.group if view else index, local.data_ptr() - (view.offset if view else 0)
            agrees = all(starts.get(group, start) == start for group in groups)
            if agrees and (not view or view.strides == local.stride()):
                starts |= dict.fromkeys(groups, start)
                if view:
                    self._offer_storage(view.group, local.untyped_storage(), start[1])
            elif is_in_dict:
                continue
            chosen.add(index)
        return chosen

    def _fits(self, entry: TensorEntry, was_view: bool) -> bool:
        """Return whether the live tensor of that FQN can take the saved one, overlaps aside."""
        live = self._live.get(entry.fqn)
        if live is None or (live.shape, live.dtype) != (entry.shape, entry.dtype):
            return False
        is_array = isinstance(self._live_composites.get(entry.fqn), numpy.ndarray)
        if is_array and entry.fqn not in self._in_dicts:
            return False  # what an object's state_dict() hands out may be a part of its dataset
        local = to_local(live)
        is_expanded = any(n > 1 and not s for n, s in zip(local.shape, local.stride(), strict=True))
        return (self._hints.rebound or {}).get(entry.fqn, True) and (was_view or not is_expanded)

    def _newly_tied(self, shards: Mapping[str, torch.Tensor]) -> set[str]:
        """Return the FQNs that share memory now but did not then, and would clobber each other."""
        alias_of = {entry.fqn: entry.alias_of for entry in self._entries}
        sharing = defaultdict(list)
        for fqn, local in shards.items():
            if fqn in alias_of and local.numel() and not isinstance(self._live[fqn], FlatShard):
                sharing[local.device, local.data_ptr()].append(fqn)
        groups = (fqns for fqns in sharing.values() if len({alias_of[fqn] for fqn in fqns}) > 1)
        return {fqn for fqns in groups for fqn in fqns}

    def _offer_storage(self, group: int, storage: torch.UntypedStorage, address: int) -> None:
        """Keep the largest live storage of a group of views, to make the missing ones in."""
        if group not in self._storages or storage.nbytes() > self._storages[group][0].nbytes():
            self._storages[group] = storage, address - storage.data_ptr()

    def _tensor_target(self, index: int) -> AnyTensor:
        entry = self._entries[index]
        live: Any = self._live_composites.get(entry.fqn)
        if self._skeleton.version == 1 and tensors.is_wrapper(live):
            # Format 1 has a wrapper's values as its `copy_` gave them, and mistook some for tied.
            original = self._entries[entry.alias_of].fqn
            if self._live_composites.get(original, live) is not live and entry.shard_dims is None:
                raise ResurgeError(
                    f"{entry.fqn} is not in the checkpoint: the Resurge that saved it took this "
                    f"{type(live).__name__} for {original}; "
                    "use another checkpoint, or a new directory"
                )
            if entry.fqn not in self._live and live.shape == entry.shape:
                return cast(AnyTensor, live)
        if index in self._in_place:
            return self._live[entry.fqn]
        if entry.alias_of != index and index not in self._hints.views:
            return cast(AnyTensor, self.resolve(entry.alias_of))
        tensor = self._new_view(index) if index in self._hints.views else None
        tensor = self._new_tensor(entry) if tensor is None else tensor
        is_plain = entry.fqn.startswith(self._prefixes) and type(tensor) is torch.Tensor
        return tensor.requires_grad_() if is_plain and entry.requires_grad else tensor

    def _new_view(self, index: int) -> torch.Tensor | None:
        """Return a tensor that overlaps its group as it did, if their storage is large enough."""
        entry, views = self._entries[index], self._hints.views
        view, device = views[index], self._device(entry)
        if entry.spec:
            return None
        if view.group not in self._storages:
            members = [(self._entries[n], v) for n, v in views.items() if v.group == view.group]
            size = max(v.offset + span_bytes(e.shape, v.strides, e.dtype) for e, v in members)
            storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
            self._storages[view.group] = storage, 0
        storage, start = self._storages[view.group]
        first, misalignment = divmod(start + view.offset, entry.dtype.itemsize)
        end = start + view.offset + span_bytes(entry.shape, view.strides, entry.dtype)
        if misalignment or first < 0 or end > storage.nbytes():
            return None
        empty = torch.empty(0, dtype=entry.dtype, device=storage.device)
        return empty.set_(storage, first, entry.shape, view.strides)

    def _new_tensor(self, entry: TensorEntry) -> torch.Tensor:
        """Allocate a tensor that is laid out like its live template, or else as it was saved."""
        device, like = self._device(entry), self._template(entry)
        if isinstance(like, DTensor):
            takes_live_spec = self._skeleton.version == 1 or (entry.spec and self._is_resharding)
            if takes_live_spec or entry.spec == tensors.spec_of(entry.fqn, like):
                return _empty_like(like, entry.dtype, device)
        elif like is not None and entry.strides is None:
            return _empty_like(like, entry.dtype, device)
        spec = entry.spec or _spec_in_format_1(entry)
        if spec and (mesh := self._mesh(entry.fqn, spec)):
            placements = tensors.placements_in(spec)
            return dtensor.empty(
                entry.shape, dtype=entry.dtype, device_mesh=mesh, placements=placements
            )
        strides = entry.strides if entry.strides and not entry.spec else None
        order = sorted(range(len(entry.shape)), key=lambda dim: -strides[dim] if strides else 0)
        return torch.empty_permuted(entry.shape, order, dtype=entry.dtype, device=device)

    def _template(self, entry: TensorEntry) -> torch.Tensor | None:
        """Return a live tensor to take the sharding from. Optimizer state takes its parameter's."""
        fqn = entry.fqn
        for like in (self._live.get(fqn), self._live_composites.get(fqn), self._parameter_of(fqn)):
            if isinstance(like, torch.Tensor) and not nn.parameter.is_lazy(like):
                is_dense = like.layout is torch.strided
                return like if is_dense and entry.shape and like.shape == entry.shape else None
        return None

    def _parameter_of(self, fqn: str) -> torch.Tensor | None:
        """Return the parameter that a piece of optimizer state or a gradient belongs to."""
        fqn = fqn.removeprefix(f"{RESERVED_NAME}.")
        while fqn and fqn not in self._parameters:
            fqn = fqn.rpartition(".")[0]
        return self._parameters.get(fqn)

    def _device(self, entry: TensorEntry) -> torch.device:
        """Return the device of the live tensor, or of its parameter, or the saved one."""
        live, parameter = self._live.get(entry.fqn), self._parameter_of(entry.fqn)
        if live is not None:
            return to_local(live).device
        was_offloaded = entry.device == "cpu" and self._saved_from_gpu
        if parameter is not None and entry.shape and not was_offloaded:
            return to_local(parameter).device
        saved = torch.device(entry.device)
        if saved.type != "cuda":
            return saved
        if self._gpus:
            return self._gpus[(saved.index or 0) % len(self._gpus)]
        return torch.device("cuda" if self._prefixes and torch.cuda.is_available() else "cpu")

    def _mesh(self, fqn: str, spec: tensors.PlacementSpec) -> Any:
        """Return a saved DTensor's mesh, or None if the script wants none, as in one process."""
        if not (dist.is_initialized() and fqn.startswith((*self._prefixes, RESERVED_NAME))):
            return None
        if type(self._live.get(fqn)) in (torch.Tensor, nn.Parameter, FlatShard):
            return None
        mesh = tensors.find_mesh(spec, self._meshes)
        if mesh is None and self._skeleton.version > 1 and not self._is_resharding:
            raise ResurgeError(
                f"{fqn} was saved as a DTensor on a device mesh that nothing in state uses; "
                "add a DTensor on that mesh to state before restore()"
            )
        if mesh and mesh not in self._meshes:
            self._meshes.append(mesh)
        return mesh

    def _composite_target(self, reference: int) -> Any:
        entry = self._composites[~reference]
        kind = CompositeKind(entry.kind)
        live: Any = self._live_composites.get(entry.fqn)
        inner = {name: self.resolve(ref) for name, ref in entry.inner.items()}
        is_in_place = live is not None and all(map(self._is_in_place, entry.inner.values()))
        if kind is CompositeKind.ARRAY:
            data, dtype = inner["data"], self._skeleton.context(entry)
            is_same = is_in_place and (live.dtype, live.ctypes.data) == (dtype, data.data_ptr())
            return live if is_same else tensors.rebuild_array(data, dtype)
        is_in_place = is_in_place and (live.shape, live.dtype) == (entry.shape, entry.dtype)
        if kind is CompositeKind.RANK_LOCAL:
            return self._rank_local_target(entry, inner["local"], live if is_in_place else None)
        rebuilt = self._rebuild_subclass(entry)
        if is_in_place and type(to_local(live)) is type(rebuilt):
            return live
        sharded = [tensor for tensor in inner.values() if isinstance(tensor, DTensor)]
        if kind is CompositeKind.SHARDED_WRAPPER and sharded:
            return tensors.dtensor_like(sharded[0], rebuilt)
        return rebuilt

    def _is_in_place(self, reference: int) -> bool:
        """Return whether an inner tensor is the live one, or one that the live object lacks."""
        fqn = self._skeleton.fqn(reference)
        if reference < 0:
            return self.resolve(reference) is self._live_composites.get(fqn)
        return reference in self._in_place or fqn not in self._live

    def _rank_local_target(self, entry: CompositeEntry, local: torch.Tensor, live: Any) -> Any:
        fqn, spec = entry.fqn, self._skeleton.context(entry)
        is_wanted = fqn.startswith((*self._prefixes, RESERVED_NAME)) or not self._prefixes
        if self._is_resharding and is_wanted and entry.main is None:
            raise ResurgeError(
                f"{fqn} has a part on each rank that cannot be gathered or resharded; "
                "use as many ranks as saved it"
            )
        if isinstance(live, FlatShard) or (live is not None and tensors.spec_of(fqn, live) == spec):
            return live
        if not (spec and (mesh := self._mesh(fqn, spec))):
            return local
        placements, shape = tensors.placements_in(spec), torch.Size(entry.shape)
        like = DTensor.from_local(local, mesh, placements, shape=shape, stride=entry.strides)
        return tensors.dtensor_like(like, local)

    def _rebuild_subclass(self, entry: CompositeEntry) -> torch.Tensor:
        kind, shape, strides = CompositeKind(entry.kind), torch.Size(entry.shape), entry.strides
        inner = {name: self.resolve(ref) for name, ref in entry.inner.items()}
        if kind is CompositeKind.SHARDED_WRAPPER:
            inner = {name: to_local(tensor) for name, tensor in inner.items()}
            shape, strides = next((t.shape, t.stride()) for t in inner.values() if t.dim())
        live = self._live_composites.get(entry.fqn)
        live = to_local(live) if isinstance(live, torch.Tensor) else None
        cls = self._skeleton.tensor_class(entry, live)
        parts = tensors.CompositeParts(kind, "", inner, entry.main, self._skeleton.context(entry))
        assert entry.dtype
        return tensors.rebuild_subclass(parts, cls, shape, strides, entry.dtype)


def _empty_like(like: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Do as `torch.empty_like`, but with plain tensors where `like` is or holds a subclass."""
    local = to_local(like)
    if not tensors.is_wrapper(local):
        return torch.empty_like(like, dtype=dtype, device=device)
    plain = torch.empty(local.shape, dtype=dtype, device=device)
    if not isinstance(like, DTensor):
        return plain
    return tensors.dtensor_like(like, plain.to(like.dtype)).to(dtype)


def _spec_in_format_1(entry: TensorEntry) -> tensors.PlacementSpec | None:
    if not entry.shard_dims:
        return None
    placements = (("replicate",) if dim is None else ("shard", dim) for dim in entry.shard_dims)
    return (entry.device, (0,) * len(entry.shard_dims), None), tuple(placements)


def _skeletons_with_all_modules(reader: AnyReader, rank: int) -> Iterator[Skeleton]:
    """Yield this rank's skeleton, and more if ranks hold different layers, as in a pipeline."""
    if isinstance(reader, NativeDcpReader):
        return
    modules = reader.manifest.modules
    missing = {fqn for fqn, stored in reader.tensors.items() if stored.path[0] in modules}
    for other in (rank, *range(reader.manifest.world_size)):
        yield (skeleton := reader.skeleton(other))
        if not (missing := missing - {entry.fqn for entry in skeleton.entries}):
            return


def _skeleton_of_index(reader: AnyReader) -> Skeleton:
    entries = [
        TensorEntry(fqn, stored.dtype, stored.shape, "cpu", owner=0, alias_of=index)
        for index, (fqn, stored) in enumerate(reader.tensors.items())
    ]
    return Skeleton.of_entries(entries)


def _require_reshardable(
    reader: CheckpointReader,
    state: TrainingState,
    live: Mapping[str, Any],
    saved_per_rank: list[str],
    rank: int,
    world_size: int,
) -> None:
    """Refuse another world size if an entry is per rank, or (on rank 0) if the replicas differ."""
    bound = {*saved_per_rank, *state.bound_to_world_size()}
    if names := [name for name in state.objects if name in bound]:
        raise ResurgeError(
            f"{reader.path} was saved with a world size of {reader.manifest.world_size}, this "
            f"job's is {world_size}, and {names[0]!r} belongs to one rank; run it on as many ranks "
            "as before, or leave that out of state"
        )
    if rank == 0:
        fqns = [fqn for n in state.modules for fqn in state.parameter_fqns(live[n], f"{n}.")]
        prefixes = tuple(f"{name}.state." for name in state.optimizers)
        fqns += [fqn for fqn, t in reader.tensors.items() if fqn.startswith(prefixes) and t.shape]
        _require_equal(reader, fqns, world_size)


def _require_equal(reader: CheckpointReader, fqns: Iterable[str], world_size: int) -> None:
    if fqn := next(filter(reader.differs_between_ranks, fqns), None):
        raise ResurgeError(
            f"{fqn} differs between the {reader.manifest.world_size} ranks that saved {reader.path}"
            f", so it cannot be loaded with a world size of {world_size}; use as many as before"
        )


def _find_prefix(name: str, fqns: list[str], stored: Collection[str], *, is_only: bool) -> str:
    """Return what precedes a module's FQNs in a checkpoint, as "model.", "app.model." or ""."""
    longest = max(fqns, key=len, default="")
    found = {fqn.removesuffix(longest) for fqn in stored if f".{fqn}".endswith(f".{longest}")}
    complete = [prefix for prefix in sorted(found) if all(prefix + fqn in stored for fqn in fqns)]
    named = [prefix for prefix in complete if name in prefix.split(".")[:2]]
    if choices := sorted(named, key=len)[:1] or (complete if is_only else []):
        if len(choices) == 1:
            return choices[0]
        raise ResurgeError(
            f"init_from= has {name!r} under each of {choices}; give it one of those names in state"
        )
    prefix = min(found, key=len) if found and is_only else f"{name}."
    if missing := [fqn for fqn in fqns if prefix + fqn not in stored]:
        raise ResurgeError(
            f"init_from= has no {name}.{missing[0]}; build the model as it was saved"
        )
    return prefix


def _copy_containers(item: Any) -> Any:
    """Copy nested dicts and lists, but not what they hold."""
    if isinstance(item, dict):
        copy = item.copy()
        for key, value in item.items():
            copy[key] = _copy_containers(value)
        return copy
    return list(map(_copy_containers, item)) if isinstance(item, list) else item


def _set_at(container: Any, path: tensors.KeyPath, value: object) -> None:
    """Set the value at a key path, and make the dicts and lists on the way."""
    key: Any = path[0]
    if isinstance(container, list):
        container.extend([None] * (key + 1 - len(container)))
    elif key not in container:  # DCP has made a string of it
        key = next((live for live in container if str(live) == key), key)
        container.setdefault(key, None)
    if len(path) == 1:
        container[key] = value
        return
    if container[key] is None:
        container[key] = [] if isinstance(path[1], int) else {}
    _set_at(container[key], path[1:], value)
