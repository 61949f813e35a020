"""Restoring the contents of plain dicts into the objects that the script already holds.

A script keeps its own names for the lists, arrays and generators that it has put into a dict, so
these must be filled and not replaced. But an object that the script has since taken out of the
dict, such as a row of its dataset, may be in use elsewhere, and must be left alone.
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

from ckpt.training.dcp_format import View
from ckpt.training.state.tensors import Shape, is_dense, is_wrapper, local_part

_IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, range, type(None)})
_SEQUENCES = (list, tuple, deque)
_CONTAINERS = (OrderedDict, defaultdict, Counter, dict, deque, list, set)
_NEW_OBJECT: Any = vars(copyreg)["__newobj__"]


class _Origin(NamedTuple):
    identity: int
    # For a tensor or an array: its memory, as long as anything holds that, and its address
    memory: Callable[[], object] | None
    address: int
    children: dict[Any, "_Origin"]


_NOTHING = _Origin(0, None, 0, {})


class Origins:
    """Which objects the plain dicts held at the start. It keeps none of them alive."""

    def __init__(self, dicts: Mapping[str, Any]) -> None:
        self._dicts, seen = dicts, set[int]()
        self._origins = {name: _origin(dict(item), seen) for name, item in dicts.items()}

    def rebound(self, parts: Sequence[torch.Tensor]) -> dict[str, bool]:
        """The keys that hold another object now, and whether the first may be overwritten.

        It may if it is a tensor that nothing holds any more, or one that is elsewhere in the state,
        whose tensors are `parts`. A script with `x = state["x"] = f(x)` needs that.
        """
        found, addresses = {}, set(map(torch.Tensor.data_ptr, parts if self._dicts else ()))

        def compare(key: str, origin: _Origin, item: Any) -> None:
            children = _children(item) if origin.children else {}
            for name in origin.children.keys() & children.keys():
                first, child, place = origin.children[name], children[name], f"{key}.{name}"
                if first.memory is None:
                    if id(child) != first.identity:
                        found[place] = False
                elif first.memory() is None:
                    found[place] = True
                elif _memory(child)[1] != first.address:
                    found[place] = isinstance(child, torch.Tensor) and first.address in addresses
                compare(place, first, child)

        for name, item in self._dicts.items():
            compare(name, self._origins[name], dict(item))
        return found

    def newcomers(self) -> Iterator[str]:
        """The keys whose present object was not there at the start, and may be in use elsewhere.

        A tensor that is no view is taken to be the dict's own.
        """
        pending = [(name, self._origins[name], dict(item)) for name, item in self._dicts.items()]
        seen = set()
        while pending:
            key, origin, item = pending.pop()
            for name, child in _children(item).items():
                first = origin.children.get(name, _NOTHING)
                is_own = isinstance(child, torch.Tensor) and child._base is None
                if id(child) != first.identity and not is_own:
                    yield f"{key}.{name}"
                if id(child) not in seen:
                    seen.add(id(child))
                    pending.append((f"{key}.{name}", first, child))


def iterators_in(key: str, item: Any) -> Iterator[str]:
    """Their position is pickled, but cannot be set."""
    if isinstance(item, Iterator) and not _has_plain_state(item):
        yield key
    elif isinstance(item, dict):
        for name, child in item.items():
            yield from iterators_in(f"{key}.{name}", child)


def restore_in_place(
    live: Mapping[str, Any],
    saved: Mapping[str, Any],
    rebound: Mapping[str, bool] | None,
    loaded: Collection[Any],
) -> None:
    """Give each dict in `live` the saved contents. The `loaded` tensors and arrays are final.

    Without `rebound` nothing else is known to be safe to fill, so it is replaced.
    """
    merger = _Merger(rebound or {}, loaded)
    for name, item in live.items() if rebound is not None else ():
        merger.pair_children(name, dict(item), saved[name])
    merger.fill_pairs()
    for name, item in live.items():
        contents = {merger.resolve(k): merger.resolve(value) for k, value in saved[name].items()}
        item.clear()
        item.update(contents)


class _Merger:
    """First pairs saved objects with live ones, and then fills each, so that aliases stay."""

    def __init__(self, rebound: Mapping[str, bool], loaded: Collection[Any]) -> None:
        self._rebound = rebound
        self._taken: set[int] = set()  # the ids of live objects
        # By the id of a saved object: what stands for it, and whether it has been seen, or awaits
        # being copied to a live one
        self._results = {id(item): item for item in loaded}
        self._seen = set(self._results)
        self._unfilled: dict[int, Any] = {}
        self._kept: list[Any] = []  # so that no other object gets one of those ids

    def pair_children(self, key: str, old: Any, new: Any) -> None:
        theirs = _children(old)
        for name, child in _children(new).items() if theirs else ():
            if name in theirs:
                self._pair(f"{key}.{name}", theirs[name], child)

    def fill_pairs(self) -> None:
        for new in list(self._unfilled.values()):
            self.resolve(new)

    def resolve(self, new: Any) -> Any:
        """Return the object that stands for a saved one from now on."""
        if type(new) in _IMMUTABLE or not self._taken:
            return new
        if id(new) in self._results and id(new) not in self._unfilled:
            return self._results[id(new)]
        self._kept.append(new)
        if (
            self._unfilled.pop(id(new), None) is not None
            or _container(new)
            or _has_plain_state(new)
        ):
            _fill(self._results.setdefault(id(new), new), new, self.resolve)
        elif type(new) is tuple:
            self._results[id(new)] = tuple(map(self.resolve, new))
        elif isinstance(new, torch.Tensor | numpy.ndarray | numpy.generic):
            return new
        else:  # such as a bound method, which may refer to a saved object
            self._results[id(new)] = copy.deepcopy(new, self._results)
        return self._results[id(new)]

    def _pair(self, key: str, old: Any, new: Any) -> None:
        if type(old) is not type(new) or old is new or id(new) in self._seen:
            return
        self._seen.add(id(new))
        if self._rebound.get(key, True) and id(old) not in self._taken and _can_fill(old, new):
            self._results[id(new)], self._unfilled[id(new)] = old, new
            self._taken.add(id(old))
        self.pair_children(key, old, new)


def find_views(parts: Sequence[torch.Tensor], wanted: Collection[int]) -> dict[int, View]:
    """The tensors that overlap in memory, in those groups that have one of the `wanted`."""
    if not wanted:
        return {}
    groups: list[list[tuple[int, int]]] = []
    end = 0
    for address, number in sorted((part.data_ptr(), number) for number, part in enumerate(parts)):
        part = parts[number]
        if not part.numel() or part.is_conj() or part.is_neg():
            continue
        if address >= end:
            groups.append([])
        groups[-1].append((number, address))
        size = (
            part.nbytes if part.is_contiguous() else extent(part.shape, part.stride(), part.dtype)
        )
        end = max(end, address + size)
    return {
        number: View(min(group)[0], address - group[0][1], parts[number].stride())
        for group in groups
        if len(group) > 1 and any(number in wanted for number, _ in group)
        for number, address in group
    }


def extent(shape: Shape, strides: Shape, dtype: torch.dtype) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (last + 1) * dtype.itemsize


def _origin(item: Any, seen: set[int]) -> _Origin:
    memory, address = _memory(item)
    children = {} if id(item) in seen else _children(item)
    seen.update(map(id, [item] if children else []))
    origins = {name: _origin(child, seen) for name, child in children.items()}
    return _Origin(id(item), None if memory is None else weakref.ref(memory), address, origins)


@torch.no_grad()
def _memory(item: Any) -> tuple[object, int]:
    """The object that owns the elements of a tensor or an array, and their address."""
    if isinstance(item, numpy.ndarray):
        return item.base if isinstance(item.base, numpy.ndarray) else item, item.ctypes.data
    if not is_dense(item):
        return None, 0
    part = local_part(item)
    return (part, id(part)) if is_wrapper(part) else (part.untyped_storage(), part.data_ptr())


def _children(item: Any) -> dict[Any, Any]:
    """Those that may be mutable."""
    pairs: Any = ()
    if isinstance(item, dict):
        pairs = item.items()
    elif isinstance(item, _SEQUENCES):
        pairs = () if _IMMUTABLE.issuperset(map(type, item)) else enumerate(item)
    elif not isinstance(item, type | ModuleType):
        pairs = getattr(item, "__dict__", {}).items()
    return {name: child for name, child in pairs if type(child) not in _IMMUTABLE}


def _has_plain_state(item: Any) -> bool:
    """Whether pickle makes a blank object of this kind, and then sets its state."""
    if type(item) is SimpleNamespace:
        return True
    with suppress(TypeError, ValueError):
        if type(item).__module__ != "builtins" and not isinstance(item, type | torch.Tensor):
            make, arguments, *rest = item.__reduce_ex__(2)  # a name, for a global object
            has_items = any(items is not None for items in rest[1:])
            return make is _NEW_OBJECT and arguments == (type(item),) and not has_items
    return False


def _can_fill(old: Any, new: Any) -> bool:
    if isinstance(old, numpy.ndarray):
        is_plain = type(old) is numpy.ndarray and old.flags.writeable
        return is_plain and (old.shape, old.dtype) == (new.shape, new.dtype)
    if isinstance(old, torch.Tensor):
        is_plain = is_dense(old) and is_dense(new) and not is_wrapper(old) and 0 not in old.stride()
        return is_plain and (old.shape, old.dtype) == (new.shape, new.dtype)
    if isinstance(old, numpy.random.Generator):
        return type(old.bit_generator) is type(new.bit_generator)
    if isinstance(old, torch.Generator):
        return bool(old.device.type == new.device.type)
    if isinstance(old, array.array):
        return type(old) is array.array and old.typecode == new.typecode
    if isinstance(old, deque) and old.maxlen != new.maxlen:
        return False
    generators = random.Random, numpy.random.RandomState, numpy.random.BitGenerator
    is_known = type(old) is bytearray or isinstance(old, generators)
    return is_known or bool(_container(old)) or _has_plain_state(old)


def _container(item: Any) -> Any:
    """The standard container that it is, unless its class has its own way of being pickled."""
    kind = type(item)
    base: Any = next((base for base in _CONTAINERS if isinstance(item, base)), None)
    names = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    is_usual = kind is base or all(getattr(kind, n, None) is getattr(base, n, None) for n in names)
    return base if base and is_usual else None


def _fill(target: Any, new: Any, resolve: Callable[[Any], Any]) -> None:
    """Give `target`, which may be `new` itself, the contents of `new`."""
    base = _container(new)
    # Through the standard class's methods, since a subclass may be frozen.
    if base and isinstance(new, dict):
        contents = [(resolve(key), resolve(value)) for key, value in base.items(new)]
        base.clear(target)
        for key, value in contents:
            base.__setitem__(target, key, value)
    elif base:
        items = list(map(resolve, base.__iter__(new)))
        base.clear(target)
        (set.update if base is set else base.extend)(target, items)
    elif not _has_plain_state(new):
        _copy_value(target, new)
        return
    _copy_attributes(target, new, resolve)


@torch.no_grad()
def _copy_value(target: Any, new: Any) -> None:
    if isinstance(new, torch.Tensor):
        target.copy_(new)
    elif isinstance(new, numpy.ndarray):
        target[...] = new
    elif isinstance(new, bytearray | array.array):
        target[:] = new
    elif isinstance(new, numpy.random.Generator):
        _copy_value(target.bit_generator, new.bit_generator)
    else:  # the other generators
        target.__setstate__(new.__reduce__()[2])


def _copy_attributes(target: Any, new: Any, resolve: Callable[[Any], Any]) -> None:
    is_plain = _has_plain_state(new) and type(new) is not SimpleNamespace
    state = new.__reduce_ex__(2)[2] if is_plain else getattr(new, "__dict__", None)
    if hasattr(target, "__setstate__"):
        if state is not None:
            target.__setstate__(resolve(dict(state) if type(state) is dict else state))
        return
    own, slots = state if isinstance(state, tuple) else (state, None)
    attributes = {name: resolve(value) for name, value in {**(own or {}), **(slots or {})}.items()}
    if getattr(type(new), "__getstate__", None) is getattr(object, "__getstate__", None):
        getattr(target, "__dict__", {}).clear()  # else what it leaves out is meant to stay
    for name, value in attributes.items():
        object.__setattr__(target, name, value)
