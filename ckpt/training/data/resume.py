"""Where an epoch loop stands, and getting a plain DataLoader back there.

What decides a loader's order beside the global random streams: its generators and counters.

They lie in the loader, its samplers and its dataset. Accelerate's loaders, for one, count the
epochs themselves, and give the sampler a generator of its own.
"""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy
import torch
from torch.utils.data import DistributedSampler

from ckpt.ipc import own_status_block
from ckpt.training.state.objects import TrainingState, get_rng_state, set_rng_state
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

Value = int | bytes  # a counter, or a generator's state

_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset")
_GENERATORS = torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random


class SavedValue(NamedTuple):
    """One generator or counter. It is stored as a plain tuple."""

    first: Value | None  # when that process first opened the loader
    last: Value
    # How the last epoch has found it, once that has been seen: as the epoch before left it, as it
    # was at first, or otherwise
    found: Literal["left", "first", "other"] | None


def should_restore(saved: SavedValue, live: Value, *, is_reproducible: bool) -> bool:
    """At the start of an epoch. Not if the script has just set it, as with `set_epoch`."""
    if saved.found in ("left", "first"):
        return saved.found == "left"
    # In a script without a fixed seed, a generator that is untouched differs all the same.
    may_be_untouched = isinstance(live, bytes) and not is_reproducible and saved.found is None
    return live == saved.first or may_be_untouched


class DataloaderState:
    """Of the loader that has one turn in each epoch. The script may make a new one each time."""

    def __init__(self, loader: object, saved: Mapping[str, SavedValue]) -> None:
        self._loader = loader
        self._first = self._at_boundary = self.read()
        self._found = {path: each.found for path, each in saved.items()}
        # Those that a pass over the loader has changed. Other numbers are the script's to set.
        self._counters = set(saved)
        self._at_opening: dict[str, Value] | None = None

    def generators(self) -> dict[str, Any]:
        found = ((path, vars(owner)[name]) for path, owner, name in _attributes(self._loader))
        return {path: item for path, item in found if type(item) is not int}

    def restore(
        self, saved: Mapping[str, SavedValue], done: set[int], *, is_reproducible: bool
    ) -> None:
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


T = TypeVar("T")


@dataclass
class _Position:
    epoch: int = 0
    # An epoch may go through several loaders. `turn` counts them, and is None before the first.
    turn: int | None = None
    is_in_epochs: bool = False
    batches: int = 0
    samples_per_batch: int | None = None  # over all ranks, if a DistributedSampler deals them out
    rng_at_start: dict[str, Any] | None = None
    seed: int | None = None  # of torch, at the start of the process that saved
    loader_at_start: dict[str, Value] = field(default_factory=dict)
    loaders: dict[int, dict[str, Any]] = field(default_factory=dict)  # by turn
    # Format 1 had these instead, with the states of what `generators_of` finds.
    generators_at_start: list[torch.Tensor] = field(default_factory=list)
    generators: dict[int, list[torch.Tensor]] = field(default_factory=dict)

    def following(self, epochs: int) -> "_Position":
        return _Position(self.epoch + epochs, loaders=self.loaders, generators=self.generators)


class DataloaderResume:
    def __init__(self, state: TrainingState, between_turns: Callable[[], None]) -> None:
        self.in_tail = False
        self._state, self._between_turns = state, between_turns
        self._self_saving = list(map(id, state.objects.values()))
        self._at = _Position()
        self._next_turn: int | None = None  # None outside epochs()
        self._is_exhausted = False
        self.awaits_step = False  # a batch has been handed out since the last step()
        self._loaders: dict[
            int, DataloaderState
        ] = {}  # those that were opened since the last restore
        self._rng_at_save: dict[str, Any] | None = None  # set until a resumed turn is under way
        self._was_resized = False
        self._seed, self._is_reproducible = torch.initial_seed(), True

    @property
    def in_tail(self) -> bool:
        """Between an epoch's last batch and its end, where the launcher expects no steps."""
        return self._in_tail

    @in_tail.setter
    def in_tail(self, value: bool) -> None:
        self._in_tail = own_status_block().in_tail = value
        own_status_block().beats += 1

    def state(self) -> dict[str, Any]:
        """A save that the script insists on in an epoch's tail counts that epoch as done."""
        at = self._at.following(epochs=1) if self.in_tail else self._at
        loaders = at.loaders | {turn: loader.saved() for turn, loader in self._loaders.items()}
        return vars(at) | {"loaders": loaders, "seed": self._seed}

    def load(self, state: dict[str, Any], *, was_resized: bool) -> None:
        """Call it once the random number generators are restored."""
        self._at, self._loaders, self._was_resized = _Position(**state), {}, was_resized
        self._rng_at_save = None if self._at.turn is None else get_rng_state(self._state.gpus)
        self._is_reproducible = self._at.seed == self._seed

    def epochs(self, count: int, at_boundary: Callable[[], None]) -> Iterator[int]:
        try:
            while self._at.epoch < count:
                self._next_turn, self._is_exhausted = 0, False
                yield self._at.epoch
                self._end_turn(epochs=1)
                at_boundary()
        except GeneratorExit:
            if self._is_exhausted:  # left by `break` in the tail, as for early stopping
                self._end_turn(epochs=1)
            raise
        finally:
            self._next_turn, self.in_tail = None, False

    def batches(self, loader: Iterable[T]) -> Iterator[tuple[int, T]]:
        if self._rng_at_save and self._at.is_in_epochs and self._next_turn is None:
            yield from enumerate(loader)  # not the loop that was interrupted
            return
        turn = self._next_turn or 0
        if self._next_turn is not None:
            self._next_turn += 1
        if self._rng_at_save and turn < (self._at.turn or 0):
            return  # it was finished before the interruption
        iterator = self._open(loader, turn)
        state = self._loaders[turn]
        self.in_tail = self._is_exhausted = False
        try:
            for batch in iterator:
                self._at.batches += 1
                self.awaits_step = True
                yield self._at.batches - 1, batch
            self._is_exhausted = True
            if self._next_turn is None:
                self._end_turn(epochs=0)
        finally:
            state.note_closing()
            self.in_tail, self.awaits_step = self._next_turn is not None, False

    def _end_turn(self, *, epochs: int) -> None:
        self._at = self._at.following(epochs)
        self.in_tail, self._rng_at_save = False, None
        for loader in self._loaders.values():
            loader.note_boundary()
        self._between_turns()

    def _open(self, loader: Iterable[T], turn: int) -> Iterator[T]:
        inner = getattr(loader, "iterable", loader)  # as within tqdm
        at, gpus, saves_itself = self._at, self._state.gpus, id(inner) in self._self_saving
        self._between_turns()
        if turn in self._loaders:
            self._loaders[turn].reopen(inner)
        else:
            self._loaders[turn] = self._restore_loader(inner, turn, saves_itself)
        state = self._loaders[turn]
        rng_at_save, self._rng_at_save = self._rng_at_save, None
        if rng_at_save is None:
            at.turn, at.batches, at.rng_at_start = turn, 0, get_rng_state(gpus)
            at.is_in_epochs = self._next_turn is not None
            at.samples_per_batch, at.loader_at_start = _samples_per_batch(inner), state.values()
            state.note_opening()
            return iter(loader)
        if self._was_resized:
            self._redistribute(_samples_per_batch(inner))
        assert at.rng_at_start
        set_rng_state(at.rng_at_start, gpus)
        state.write(at.loader_at_start)
        state.note_opening()
        if saves_itself:  # opens it now, whereas a wrapper would wait for the first batch
            cast(Any, inner).state_dict()
        iterator = iter(loader)
        # Replaying the batches also replays the random streams of the loader's workers.
        for _ in islice(iterator, 0 if saves_itself else at.batches):
            own_status_block().beats += 1  # or a long replay would be taken for a hang
        set_rng_state(rng_at_save, gpus)
        at_save = (path for path in state.generators() if path in at.loaders[turn])
        state.write({path: SavedValue(*at.loaders[turn][path]).last for path in at_save})
        return iterator

    def _restore_loader(self, loader: Any, turn: int, saves_itself: bool) -> DataloaderState:
        """At its first use in this process, or since a restore."""
        at = self._at
        if turn in at.generators:
            self._convert_format_1(loader, turn)
        saved = {path: SavedValue(*fields) for path, fields in at.loaders.get(turn, {}).items()}
        state = DataloaderState(loader, saved)
        if turn not in at.loaders:
            return state
        rng, before = get_rng_state(self._state.gpus), state.read()
        # Both of these draw a seed that the first attempt has drawn.
        if saves_itself and self._rng_at_save is None:
            loader.state_dict()
        elif getattr(loader, "persistent_workers", False) and at.epoch:
            log.warning(
                "the random streams of persistent workers start anew after a resume; if the "
                "dataset draws from them, identical bits need persistent_workers=False"
            )
            iter(loader)
        set_rng_state(rng, self._state.gpus)
        state.write(before)
        if self._rng_at_save:  # this is the interrupted turn, which goes back to its own start
            return state
        done = {
            id(found) for other in self._loaders.values() for found in other.generators().values()
        }
        state.restore(saved, done, is_reproducible=self._is_reproducible)
        return state

    def _convert_format_1(self, loader: Any, turn: int) -> None:
        at, generators = self._at, generators_of(loader)
        paths = {
            id(found): path for path, found in DataloaderState(loader, {}).generators().items()
        }

        def by_path(states: list[torch.Tensor]) -> dict[str, Value]:
            pairs = zip(generators, states, strict=False)
            return {paths[id(g)]: state.numpy().tobytes() for g, state in pairs if id(g) in paths}

        at.loaders[turn] = {
            p: (None, v, "left") for p, v in by_path(at.generators.pop(turn)).items()
        }
        if turn == at.turn:
            at.loader_at_start, at.generators_at_start = by_path(at.generators_at_start), []

    def _redistribute(self, samples_per_batch: int | None) -> None:
        at = self._at
        samples = at.batches * (at.samples_per_batch or 0)
        if not (samples and samples_per_batch) or samples % samples_per_batch:
            raise ResurgeError(
                f"the checkpoint is {at.batches} batches into epoch {at.epoch}, which cannot be "
                "dealt out to another number of ranks; that takes a DistributedSampler, and a "
                "batch size that divides the samples seen; finish the epoch on as many as before"
            )
        at.batches, at.samples_per_batch = samples // samples_per_batch, samples_per_batch


def _sampling(loader: Any) -> tuple[Any, Any]:
    """The sampler of indices, and the batch size."""
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batcher is None else batcher, "sampler", None)
    return sampler, getattr(batcher, "batch_size", 1)


def generators_of(loader: object) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, _sampling(loader)[0]))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def set_states(generators: list[torch.Generator], states: list[torch.Tensor]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state)


def _samples_per_batch(loader: object) -> int | None:
    sampler, batch_size = _sampling(loader)
    return sampler.num_replicas * batch_size if isinstance(sampler, DistributedSampler) else None
