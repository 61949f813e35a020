"""A rank's outline: all of its state but the elements of its tensors.

Left to itself, DCP keeps one rank's value for a key, turns keys into strings and drops what is
empty. So each rank also stores three pickles: an entry for each tensor, its notes, and its whole
tree with a reference in the place of each tensor. The first two need none of the script's classes.
"""

import io
import operator
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ckpt.training.composites import LARGE_ARRAY_BYTES, Form, is_large_array
from ckpt.training.shards import Distribution, Shape
from ckpt.training.tree import RESERVED_NAME, Composite, FlatStateDict, is_dense, key_of
from slurm_hooks.core.errors import ResurgeError

NESTED = RESERVED_NAME, "nested"  # where large tensors go that were found within other values
_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError)


class Entry(NamedTuple):
    """A plain tensor. It is stored as a plain tuple, which format 1 ended after `shard_dims`."""

    key: str
    dtype: torch.dtype
    shape: Shape
    device: str  # a GPU goes by its position among the rank's own
    holder: int  # the lowest rank that has this very tensor
    same_as: int
    shard_dims: tuple[int | None, ...] | None = None  # format 1 had this for `distribution`
    distribution: Distribution | None = None
    strides: Shape | None = None
    requires_grad: bool = False
    is_parameter: bool = False


class Recipe(NamedTuple):
    """How to rebuild a composite. It is stored as a plain tuple."""

    key: str
    form: str
    kind: str
    inner: dict[str, int]
    main: str | None
    context: bytes
    dtype: torch.dtype | None = None
    shape: Shape = ()
    strides: Shape = ()


class View(NamedTuple):
    """Where a tensor lies among those that it overlaps. It is stored as a plain tuple."""

    group: int  # the lowest number among them
    offset: int  # in bytes
    strides: Shape


class Notes(NamedTuple):
    """What a restore needs to know beside the values. Format 1 has none of it."""

    recipes: list[Recipe]
    views: dict[int, View]
    # For each key of a plain dict that the script has bound to another object since its start,
    # whether the first object may be overwritten.
    rebound: dict[str, bool] | None
    # How tensors and optimizers were at the start and how they are now, where that differs.
    changes: dict[str, tuple[Any, Any]]
    # For each parameter whose gradient has been applied, and so is not saved, whether the loop
    # zeroes that gradient instead of dropping it.
    applied: dict[str, bool] | None


class Outline(NamedTuple):
    entries: list[Entry]
    notes: Notes
    version: int
    tree: io.BytesIO

    @classmethod
    def read(cls, file: io.BytesIO, version: int) -> "Outline":
        entries = [Entry(*fields) for fields in pickle.load(file)]
        if version == 1:
            return cls.of(entries)._replace(tree=file)
        recipes, views, *rest = pickle.load(file)
        views = {number: View(*view) for number, view in views.items()}
        return cls(entries, Notes([Recipe(*r) for r in recipes], views, *rest), version, file)

    @classmethod
    def of(cls, entries: list[Entry]) -> "Outline":
        """For tensors of which nothing else is known."""
        return cls(entries, Notes([], {}, None, {}, None), 1, io.BytesIO())

    def wholes(self) -> dict[str, int]:
        """The key and the reference of each tensor as the script saw it."""
        inner = {number for recipe in self.notes.recipes for number in recipe.inner.values()}
        keys = {number: entry.key for number, entry in enumerate(self.entries)}
        keys |= {~number: recipe.key for number, recipe in enumerate(self.notes.recipes)}
        return {key: reference for reference, key in keys.items() if reference not in inner}

    def load_tree(self, make: Callable[[int], Any]) -> Any:
        try:
            return _TreeUnpickler(self.tree, make).load()
        except (ImportError, AttributeError) as error:
            raise ResurgeError(
                f"the checkpoint holds an object whose class cannot be imported ({error}); "
                "define or install it as before"
            ) from None


class _Call:
    """It is unpickled as the result of the call."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class ValuePickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """A tensor's own way of pickling cannot read the newer types back, such as FP8."""
        if type(item) is not torch.Tensor:
            return NotImplemented
        torch.save(item, file := io.BytesIO())
        load = partial(torch.load, weights_only=False), (io.BytesIO(file.getvalue()),)
        # A sparse tensor must be able to grow, and what torch.load has read cannot.
        return load if item.layout is torch.strided else (torch.clone, (_Call(*load),))


def is_too_large_to_pickle(item: Any) -> bool:
    if type(item) is torch.Tensor:
        return is_dense(item) and item.nbytes >= LARGE_ARRAY_BYTES
    return is_large_array(item)


class _TreePickler(ValuePickler):
    def __init__(self, file: io.BytesIO, leaves: FlatStateDict) -> None:
        super().__init__(file, protocol=5)
        objects = [*leaves.tensors, *(composite.whole for composite in leaves.composites)]
        numbers = [*range(len(leaves.tensors)), *range(-1, ~len(leaves.composites), -1)]
        # An object that is there twice gets its first reference, which is a module's if any is.
        self._references = dict(zip(map(id, reversed(objects)), reversed(numbers), strict=True))
        self._leaves = leaves

    def persistent_id(self, item: Any) -> int | None:
        return self._references.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        if not is_too_large_to_pickle(item):
            return super().reducer_override(item)
        route = (*NESTED, str(len(self._leaves.tensors)))
        self._references[id(item)] = self._leaves.add(route, item)
        return operator.getitem, ([item], 0)


class _TreeUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, make: Callable[[int], Any]) -> None:
        super().__init__(file)
        self._make = make

    def persistent_load(self, pid: Any) -> Any:
        return self._make(pid)


def pickle_tree(tree: object, leaves: FlatStateDict) -> bytes:
    """Large tensors and arrays within other values, such as tuples, are added to `leaves`."""
    try:
        _TreePickler(file := io.BytesIO(), leaves).dump(tree)
    except _UNPICKLABLE as error:
        culprits = (key_of(route) for route, value in leaves.values if not _can_pickle(value))
        raise _cannot_save(next(culprits, "the state"), error) from None
    return file.getvalue()


def pickle_notes(notes: Notes) -> bytes:
    views = {number: tuple(view) for number, view in notes.views.items()}
    return pickle.dumps((list(map(tuple, notes.recipes)), views, *notes[2:]), protocol=5)


def recipe_of(key: str, composite: Composite) -> Recipe:
    (form, kind, inner, main, context), whole = composite.parts, composite.whole
    try:
        ValuePickler(file := io.BytesIO(), protocol=5).dump(context)
    except _UNPICKLABLE as error:
        raise _cannot_save(f"{key}, a {type(whole).__name__}", error) from None
    recipe = Recipe(key, form.value, kind, inner, main, file.getvalue())
    if form is Form.ARRAY:
        return recipe
    strides = whole.stride() if isinstance(whole, torch.Tensor) else ()
    return recipe._replace(dtype=whole.dtype, shape=tuple(whole.shape), strides=strides)


def _cannot_save(what: str, error: Exception) -> ResurgeError:
    return ResurgeError(f"cannot save {what}: {error}; leave it out of state")


def _can_pickle(value: object) -> bool:
    try:
        return bool(pickle.dumps(value))
    except _UNPICKLABLE:
        return False
