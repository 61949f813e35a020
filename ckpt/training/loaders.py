"""What decides a loader's order beside the global random streams: its generators and counters.

They lie in the loader, its samplers and its dataset. Accelerate's loaders, for one, count the
epochs themselves, and give the sampler a generator of its own.
"""

import pickle
import random
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy
import torch

Value = int | bytes  # a counter, or a generator's state

_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset")
_GENERATORS = torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random


class Saved(NamedTuple):
    """One generator or counter. It is stored as a plain tuple."""

    first: Value | None  # when that process first opened the loader
    last: Value
    # How the last epoch has found it, once that has been seen: as the epoch before left it, as it
    # was at first, or otherwise
    found: Literal["left", "first", "other"] | None


def should_restore(saved: Saved, live: Value, *, is_reproducible: bool) -> bool:
    """At the start of an epoch. Not if the script has just set it, as with `set_epoch`."""
    if saved.found in ("left", "first"):
        return saved.found == "left"
    # In a script without a fixed seed, a generator that is untouched differs all the same.
    may_be_untouched = isinstance(live, bytes) and not is_reproducible and saved.found is None
    return live == saved.first or may_be_untouched


class LoaderState:
    """Of the loader that has one turn in each epoch. The script may make a new one each time."""

    def __init__(self, loader: object, saved: Mapping[str, Saved]) -> None:
        self._loader = loader
        self._first = self._at_boundary = self.read()
        self._found = {path: each.found for path, each in saved.items()}
        # Those that a pass over the loader has changed. Other numbers are the script's to set.
        self._counters = set(saved)
        self._at_opening: dict[str, Value] | None = None

    def generators(self) -> dict[str, Any]:
        found = ((path, vars(owner)[name]) for path, owner, name in _attributes(self._loader))
        return {path: item for path, item in found if type(item) is not int}

    def restore(self, saved: Mapping[str, Saved], done: set[int], *, is_reproducible: bool) -> None:
        """At the start of an epoch. `done` has the ids of generators that are up to date."""
        live, generators = self.read(), self.generators()
        self.write(
            {
                path: each.last
                for path, each in saved.items()
                if path in live
                and id(generators.get(path)) not in done
                and should_restore(each, live[path], is_reproducible=is_reproducible)
            }
        )

    def reopen(self, loader: object) -> None:
        self._loader = loader
        for path, value in self.read().items():
            if value == self._at_boundary.get(path):
                self._found[path] = "left"
            else:
                self._found[path] = "first" if value == self._first.get(path) else "other"

    def note_opening(self) -> None:
        self._at_opening = self.read()

    def note_closing(self) -> None:
        self.values()
        self._at_opening = None

    def note_boundary(self) -> None:
        self._at_boundary = self.read()

    def values(self) -> dict[str, Value]:
        """Of the generators and the counters."""
        now, before = self.read(), self._at_opening
        self._counters |= {path for path in now if before and now[path] != before.get(path)}
        return {p: v for p, v in now.items() if isinstance(v, bytes) or p in self._counters}

    def saved(self) -> dict[str, tuple[Any, ...]]:
        values = self.values().items()
        return {path: (self._first.get(path), last, self._found.get(path)) for path, last in values}

    def write(self, values: Mapping[str, Value]) -> None:
        for path, owner, name in _attributes(self._loader):
            value, item = values.get(path), vars(owner)[name]
            if type(value) is type(item) is int:
                vars(owner)[name] = value
            elif isinstance(value, bytes) and type(item) is not int:
                _set_state(item, value)

    def read(self) -> dict[str, Value]:
        found = ((path, vars(owner)[name]) for path, owner, name in _attributes(self._loader))
        return {path: item if type(item) is int else _get_state(item) for path, item in found}


def _attributes(
    owner: object, path: str = "", outer: tuple[int, ...] = ()
) -> Iterator[tuple[str, object, str]]:
    for name, item in list(getattr(owner, "__dict__", {}).items()):
        if type(item) is int or (
            isinstance(item, _GENERATORS) and not isinstance(item, random.SystemRandom)
        ):
            yield path + name, owner, name
        elif name in _PARTS and id(item) not in outer:
            yield from _attributes(item, f"{path}{name}.", (*outer, id(item)))


def _get_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return pickle.dumps(generator.bit_generator.state, 4)
    return pickle.dumps(generator.__getstate__(), 4)


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        generator.__setstate__(pickle.loads(state))
