"""From a checkpoint to this rank's tree of state. Tensors are loaded in place where they fit."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ckpt.training.optimizers import rekey
from ckpt.training.outline import Entry, Notes, Outline
from ckpt.training.reader import NativeDcpReader, Reader
from ckpt.training.state import TrainingState
from ckpt.training.targets import Targets
from ckpt.training.tree import RESERVED_NAME, Route, key_of, whole_leaves_of
from slurm_hooks.core.errors import ResurgeError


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
