"""Restoring the contents of plain dicts in place, into the objects that the script already holds.

A script keeps its own names for the lists, arrays and generators that it has put into a dict, so
these must be filled and not replaced. But if a key has been *rebound* to another object since the
start, the first, such as a row of the dataset, may be in use elsewhere, and must be left alone.
"""

import array
import copy
import copyreg
import random
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch

from ckpt.training.dcp_format import ViewSpec
from ckpt.training.state.tensors import Shape, is_dense, is_wrapper, to_local

_IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, range, type(None)})
_SEQUENCES = (list, tuple, deque)
_CONTAINERS = (OrderedDict, defaultdict, Counter, dict, deque, list, set)
_NEW_OBJECT: Any = vars(copyreg)["__newobj__"]


class _InitialObject(NamedTuple):
    """Identifies an object that a plain dict held at the start."""

    identity: int
    # For a tensor or an array: a weak reference to the owner of its memory, and its address
    memory: Callable[[], object] | None
    address: int
    children: dict[Any, "_InitialObject"]


_ABSENT = _InitialObject(0, None, 0, {})


class InitialObjects:
    """Remembers which objects the plain dicts held at the start, without keeping any alive."""

    def __init__(self, dicts: Mapping[str, Any]) -> None:
        self._dicts = dicts
        seen: set[int] = set()
        self._roots = {name: _describe(dict(item), seen) for name, item in dicts.items()}

    def rebound(self, local_tensors: Sequence[torch.Tensor]) -> dict[str, bool]:
        """Return the rebound FQNs, each with whether a restore may overwrite its first object.

        It may if it is a tensor that nothing holds any more, or one that is elsewhere in the state,
        whose tensors are given. A script with `x = state["x"] = f(x)` needs that.
        """
        found = {}
        addresses = set(map(torch.Tensor.data_ptr, local_tensors if self._dicts else ()))

        def compare(fqn: str, initial: _InitialObject, item: Any) -> None:
            children = _children(item) if initial.children else {}
            for name in initial.children.keys() & children.keys():
                first, child, child_fqn = initial.children[name], children[name], f"{fqn}.{name}"
                if first.memory is None:
                    if id(child) != first.identity:
                        found[child_fqn] = False
                elif first.memory() is None:
                    found[child_fqn] = True
                elif _memory_of(child)[1] != first.address:
                    found[child_fqn] = (
                        isinstance(child, torch.Tensor) and first.address in addresses
                    )
                compare(child_fqn, first, child)

        for name, item in self._dicts.items():
            compare(name, self._roots[name], dict(item))
        return found

    def new_fqns(self) -> Iterator[str]:
        """Yield the FQNs whose object was not there at the start, and may be in use elsewhere.

        A tensor that is no view is taken to be the dict's own.
        """
        pending = [(name, self._roots[name], dict(item)) for name, item in self._dicts.items()]
        seen = set()
        while pending:
            fqn, initial, item = pending.pop()
            for name, child in _children(item).items():
                first = initial.children.get(name, _ABSENT)
                is_owned = isinstance(child, torch.Tensor) and child._base is None
                if id(child) != first.identity and not is_owned:
                    yield f"{fqn}.{name}"
                if id(child) not in seen:
                    seen.add(id(child))
                    pending.append((f"{fqn}.{name}", first, child))


def iterators_in(fqn: str, item: Any) -> Iterator[str]:
    """Yield the FQNs of iterators, whose position is pickled but cannot be set in place."""
    if isinstance(item, Iterator) and not _has_plain_state(item):
        yield fqn
    elif isinstance(item, dict):
        for name, child in item.items():
            yield from iterators_in(f"{fqn}.{name}", child)


def restore_in_place(
    live: Mapping[str, Any],
    saved: Mapping[str, Any],
    may_overwrite: Mapping[str, bool] | None,
    loaded: Collection[Any],
) -> None:
    """Give each dict in `live` the saved contents.

    The tensors and arrays in `loaded` already hold their saved values. Any other live object is
    filled in place where possible, unless `may_overwrite` maps its FQN to False. Checkpoint format
    1 has no such map, so there the saved objects replace the live ones.
    """
    merger = _Merger(may_overwrite or {}, loaded)
    if may_overwrite is not None:
        for name, item in live.items():
            merger.pair_children(name, dict(item), saved[name])
    merger.fill_pairs()
    for name, item in live.items():
        contents = {merger.resolve(k): merger.resolve(value) for k, value in saved[name].items()}
        item.clear()
        item.update(contents)


class _Merger:
    """Pairs saved objects with live ones, and only then fills each, so that aliases stay."""

    def __init__(self, may_overwrite: Mapping[str, bool], loaded: Collection[Any]) -> None:
        self._may_overwrite = may_overwrite
        self._paired: set[int] = set()  # the ids of the live objects that are paired
        # These three go by the id of a saved object.
        self._results = {id(item): item for item in loaded}  # what stands for it from now on
        self._seen = set(self._results)
        self._unfilled: dict[int, Any] = {}  # paired, and not yet copied to its live object
        self._keep_alive: list[Any] = []  # so that no other object gets one of those ids

    def pair_children(self, fqn: str, live: Any, saved: Any) -> None:
        """Pair the objects within a saved one with those in the same place in a live one."""
        live_children = _children(live)
        for name, child in _children(saved).items() if live_children else ():
            if name in live_children:
                self._pair(f"{fqn}.{name}", live_children[name], child)

    def fill_pairs(self) -> None:
        """Copy each saved object that is paired into its live one."""
        for saved in list(self._unfilled.values()):
            self.resolve(saved)

    def resolve(self, saved: Any) -> Any:
        """Return the object that stands for a saved one from now on."""
        if type(saved) in _IMMUTABLE or not self._paired:
            return saved
        if id(saved) in self._results and id(saved) not in self._unfilled:
            return self._results[id(saved)]
        self._keep_alive.append(saved)
        is_paired = self._unfilled.pop(id(saved), None) is not None
        if is_paired or _container_base(saved) or _has_plain_state(saved):
            _fill(self._results.setdefault(id(saved), saved), saved, self.resolve)
        elif type(saved) is tuple:
            self._results[id(saved)] = tuple(map(self.resolve, saved))
        elif isinstance(saved, torch.Tensor | numpy.ndarray | numpy.generic):
            return saved
        else:  # such as a bound method, which may refer to a saved object
            self._results[id(saved)] = copy.deepcopy(saved, self._results)
        return self._results[id(saved)]

    def _pair(self, fqn: str, live: Any, saved: Any) -> None:
        if type(live) is not type(saved) or live is saved or id(saved) in self._seen:
            return
        self._seen.add(id(saved))
        if (
            self._may_overwrite.get(fqn, True)
            and id(live) not in self._paired
            and _can_fill(live, saved)
        ):
            self._results[id(saved)], self._unfilled[id(saved)] = live, saved
            self._paired.add(id(live))
        self.pair_children(fqn, live, saved)


def find_views(tensors: Sequence[torch.Tensor], wanted: Collection[int]) -> dict[int, ViewSpec]:
    """Return by index the tensors that overlap in memory, in groups with one of the `wanted`."""
    if not wanted:
        return {}
    groups: list[list[tuple[int, int]]] = []
    end = 0
    for address, index in sorted((t.data_ptr(), index) for index, t in enumerate(tensors)):
        tensor = tensors[index]
        if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
            continue
        if address >= end:
            groups.append([])
        groups[-1].append((index, address))
        size = tensor.nbytes
        if not tensor.is_contiguous():
            size = span_bytes(tensor.shape, tensor.stride(), tensor.dtype)
        end = max(end, address + size)
    return {
        index: ViewSpec(min(group)[0], address - group[0][1], tensors[index].stride())
        for group in groups
        if len(group) > 1 and any(index in wanted for index, _ in group)
        for index, address in group
    }


def span_bytes(shape: Shape, strides: Shape, dtype: torch.dtype) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (last + 1) * dtype.itemsize


def _describe(item: Any, seen: set[int]) -> _InitialObject:
    memory, address = _memory_of(item)
    children = {} if id(item) in seen else _children(item)
    if children:
        seen.add(id(item))
    described = {name: _describe(child, seen) for name, child in children.items()}
    return _InitialObject(
        id(item), None if memory is None else weakref.ref(memory), address, described
    )


@torch.no_grad()
def _memory_of(item: Any) -> tuple[object, int]:
    """Return the object that owns the elements of a tensor or an array, and their address."""
    if isinstance(item, numpy.ndarray):
        return item.base if isinstance(item.base, numpy.ndarray) else item, item.ctypes.data
    if not is_dense(item):
        return None, 0
    local = to_local(item)
    return (local, id(local)) if is_wrapper(local) else (local.untyped_storage(), local.data_ptr())


def _children(item: Any) -> dict[Any, Any]:
    """Return the items or attributes of an object that may be mutable, by key."""
    pairs: Any = ()
    if isinstance(item, dict):
        pairs = item.items()
    elif isinstance(item, _SEQUENCES):
        pairs = () if _IMMUTABLE.issuperset(map(type, item)) else enumerate(item)
    elif not isinstance(item, type | ModuleType):
        pairs = getattr(item, "__dict__", {}).items()
    return {name: child for name, child in pairs if type(child) not in _IMMUTABLE}


def _has_plain_state(item: Any) -> bool:
    """Return whether pickle makes a blank object of this class, and then sets its state."""
    if type(item) is SimpleNamespace:
        return True
    with suppress(TypeError, ValueError):
        if type(item).__module__ != "builtins" and not isinstance(item, type | torch.Tensor):
            make, arguments, *rest = item.__reduce_ex__(2)  # a name, for a global object
            has_items = any(items is not None for items in rest[1:])
            return make is _NEW_OBJECT and arguments == (type(item),) and not has_items
    return False


def _can_fill(live: Any, saved: Any) -> bool:
    """Return whether a live object can take the contents of a saved one of its class."""
    if isinstance(live, numpy.ndarray):
        is_plain = type(live) is numpy.ndarray and live.flags.writeable
        return is_plain and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    if isinstance(live, torch.Tensor):
        is_plain = (
            is_dense(live) and is_dense(saved) and not is_wrapper(live) and 0 not in live.stride()
        )
        return is_plain and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    if isinstance(live, numpy.random.Generator):
        return type(live.bit_generator) is type(saved.bit_generator)
    if isinstance(live, torch.Generator):
        return bool(live.device.type == saved.device.type)
    if isinstance(live, array.array):
        return type(live) is array.array and live.typecode == saved.typecode
    if isinstance(live, deque) and live.maxlen != saved.maxlen:
        return False
    generators = random.Random, numpy.random.RandomState, numpy.random.BitGenerator
    is_known = type(live) is bytearray or isinstance(live, generators)
    return is_known or bool(_container_base(live)) or _has_plain_state(live)


def _container_base(item: Any) -> Any:
    """Return the standard container class that it is, unless it is pickled in its own way."""
    cls = type(item)
    base: Any = next((base for base in _CONTAINERS if isinstance(item, base)), None)
    names = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    is_standard = cls is base or all(getattr(cls, n, None) is getattr(base, n, None) for n in names)
    return base if base and is_standard else None


def _fill(target: Any, saved: Any, resolve: Callable[[Any], Any]) -> None:
    """Give `target`, which may be `saved` itself, the contents of `saved`."""
    base = _container_base(saved)
    # Through the standard class's methods, since a subclass may be frozen.
    if base and isinstance(saved, dict):
        contents = [(resolve(key), resolve(value)) for key, value in base.items(saved)]
        base.clear(target)
        for key, value in contents:
            base.__setitem__(target, key, value)
    elif base:
        items = list(map(resolve, base.__iter__(saved)))
        base.clear(target)
        (set.update if base is set else base.extend)(target, items)
    elif not _has_plain_state(saved):
        _copy_value(target, saved)
        return
    _copy_attributes(target, saved, resolve)


@torch.no_grad()
def _copy_value(target: Any, saved: Any) -> None:
    if isinstance(saved, torch.Tensor):
        target.copy_(saved)
    elif isinstance(saved, numpy.ndarray):
        target[...] = saved
    elif isinstance(saved, bytearray | array.array):
        target[:] = saved
    elif isinstance(saved, numpy.random.Generator):
        _copy_value(target.bit_generator, saved.bit_generator)
    else:  # the other generators
        target.__setstate__(saved.__reduce__()[2])


def _copy_attributes(target: Any, saved: Any, resolve: Callable[[Any], Any]) -> None:
    is_plain = _has_plain_state(saved) and type(saved) is not SimpleNamespace
    state = saved.__reduce_ex__(2)[2] if is_plain else getattr(saved, "__dict__", None)
    if hasattr(target, "__setstate__"):
        if state is not None:
            target.__setstate__(resolve(dict(state) if type(state) is dict else state))
        return
    fields, slots = state if isinstance(state, tuple) else (state, None)
    attributes = {k: resolve(value) for k, value in {**(fields or {}), **(slots or {})}.items()}
    if getattr(type(saved), "__getstate__", None) is getattr(object, "__getstate__", None):
        getattr(target, "__dict__", {}).clear()  # else what it leaves out is meant to stay
    for name, value in attributes.items():
        object.__setattr__(target, name, value)
