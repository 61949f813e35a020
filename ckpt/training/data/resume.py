"""Tracks the position in an epoch loop, and fast-forwards a plain DataLoader back to it."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy
import torch
from torch.utils.data import DistributedSampler

from ckpt.ipc import own_status_block
from ckpt.training.heartbeat import report_progress
from ckpt.training.state.objects import TrainingState, get_rng_state, set_rng_state
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

T = TypeVar("T")
Value = int | bytes  # a counter, or a generator's state

_NESTED = ("base_dataloader", "batch_sampler", "sampler", "dataset")
_GENERATORS = torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random


def fast_forward(batches: Iterator[Any], count: int) -> None:
    """Fetch and drop up to `count` batches, which also replays the RNGs of the loader's workers."""
    with suppress(StopIteration):
        for _ in range(count):  # not islice, whose call of iter() would restart some iterators
            next(batches)
            report_progress()


@dataclass
class _Position:
    """Says where the loop stands. Checkpoints store it as a dict, under these names."""

    epoch: int = 0
    turn: int | None = None  # the index of the open loader, as an epoch may go through several
    is_in_epochs: bool = False  # whether that loader was opened within `epochs()`
    batches: int = 0
    samples_per_batch: int | None = None  # over all ranks, if a DistributedSampler shards them
    rng_at_start: dict[str, Any] | None = None  # when that loader was opened
    seed: int | None = None  # of torch, at the start of the process that saved
    loader_at_start: dict[str, Value] = field(default_factory=dict)
    loaders: dict[int, dict[str, Any]] = field(default_factory=dict)  # `SavedValue`s, by index
    left_out: int = 0  # batches, since the run began
    # Format 1 had these instead, with the states of what `generators_of` finds.
    generators_at_start: list[torch.Tensor] = field(default_factory=list)
    generators: dict[int, list[torch.Tensor]] = field(default_factory=dict)

    def advanced(self, epochs: int) -> "_Position":
        """Return the position `epochs` later, with no loader open."""
        epoch, left_out = self.epoch + epochs, self.left_out
        return _Position(epoch, loaders=self.loaders, left_out=left_out, generators=self.generators)


class DataloaderResume:
    """Implements the Checkpointer's `epochs()` and `batches()`, on each rank for itself."""

    def __init__(
        self,
        state: TrainingState,
        between_loaders: Callable[[], None],
        batches_to_leave_out: Callable[[], int],  # since the run began, before the next step
    ) -> None:
        self._state, self._between_loaders = state, between_loaders
        self._batches_to_leave_out = batches_to_leave_out
        self._stateful_ids = list(map(id, state.objects.values()))
        self._at = _Position()
        self._next_index: int | None = None  # of the epoch's next loader; None outside epochs()
        self._is_exhausted = False
        self.awaits_step = False  # a batch has been handed out since the last step()
        self._loaders: dict[int, DataloaderState] = {}  # those opened since the last restore
        self._rng_at_save: dict[str, Any] | None = None  # set until the fast-forward
        self._was_resized = False
        self._seed, self._is_reproducible = torch.initial_seed(), True
        self._set_at_epoch_end(False)

    def state_dict(self) -> dict[str, Any]:
        """Return the position. A save after an epoch's last batch counts that epoch as done."""
        at = self._at.advanced(epochs=1) if self.is_at_epoch_end else self._at
        loaders = at.loaders | {index: loader.saved() for index, loader in self._loaders.items()}
        return vars(at) | {"loaders": loaders, "seed": self._seed}

    def load_state_dict(self, state: dict[str, Any], *, was_resized: bool) -> None:
        """Adopt a saved position. Call it once the global RNGs are restored."""
        self._at, self._loaders, self._was_resized = _Position(**state), {}, was_resized
        self._rng_at_save = None if self._at.turn is None else get_rng_state(self._state.gpus)
        self._is_reproducible = self._at.seed == self._seed

    def epochs(self, count: int, at_boundary: Callable[[], None]) -> Iterator[int]:
        """Yield the remaining epochs, and call `at_boundary` after each."""
        try:
            while self._at.epoch < count:
                self._next_index, self._is_exhausted = 0, False
                yield self._at.epoch
                self._advance(epochs=1)
                at_boundary()
        except GeneratorExit:
            if self._is_exhausted:  # left by `break` after the last batch, as for early stopping
                self._advance(epochs=1)
            raise
        finally:
            self._next_index = None
            self._set_at_epoch_end(False)

    def batches(self, loader: Iterable[T]) -> Iterator[tuple[int, T]]:
        """Yield the loader's remaining batches, each with its index."""
        if self._rng_at_save and self._at.is_in_epochs and self._next_index is None:
            yield from enumerate(loader)  # not the loop that was interrupted
            return
        index = self._next_index or 0
        if self._next_index is not None:
            self._next_index += 1
        if self._rng_at_save and index < (self._at.turn or 0):
            return  # it was finished before the interruption
        iterator = self._open(loader, index)
        state = self._loaders[index]
        self._is_exhausted = False
        self._set_at_epoch_end(False)
        try:
            for batch in iterator:
                self._at.batches += 1
                if self._at.left_out < self._batches_to_leave_out():
                    self._at.left_out += 1
                    continue
                self.awaits_step = True
                yield self._at.batches - 1, batch
            self._is_exhausted = True
            if self._next_index is None:
                self._advance(epochs=0)
        finally:
            state.on_close()
            self.awaits_step = False
            self._set_at_epoch_end(self._next_index is not None)

    def _set_at_epoch_end(self, value: bool) -> None:
        """Mark the time from an epoch's last batch to its end, when no steps are to be expected."""
        self.is_at_epoch_end = own_status_block().in_epoch_end = value
        report_progress()

    def _advance(self, *, epochs: int) -> None:
        self._at, self._rng_at_save = self._at.advanced(epochs), None
        self._set_at_epoch_end(False)
        for loader in self._loaders.values():
            loader.on_epoch_boundary()
        self._between_loaders()

    def _open(self, loader: Iterable[T], index: int) -> Iterator[T]:
        """Start a pass over the loader or, after a restore, fast-forward the interrupted one."""
        inner = getattr(loader, "iterable", loader)  # as within tqdm
        at, gpus, is_stateful = self._at, self._state.gpus, id(inner) in self._stateful_ids
        self._between_loaders()
        if index in self._loaders:
            self._loaders[index].reopen(inner)
        else:
            self._loaders[index] = self._restore_loader(inner, index, is_stateful)
        state = self._loaders[index]
        rng_at_save, self._rng_at_save = self._rng_at_save, None
        if rng_at_save is None:
            at.turn, at.batches, at.rng_at_start = index, 0, get_rng_state(gpus)
            at.is_in_epochs = self._next_index is not None
            at.samples_per_batch, at.loader_at_start = _samples_per_batch(inner), state.values()
            state.on_open()
            return iter(loader)
        if self._was_resized:
            self._reshard(_samples_per_batch(inner))
        assert at.rng_at_start
        set_rng_state(at.rng_at_start, gpus)
        state.write(at.loader_at_start)
        state.on_open()
        if is_stateful:  # opens it now, whereas a wrapper would wait for the first batch
            cast(Any, inner).state_dict()
        iterator = iter(loader)
        fast_forward(iterator, 0 if is_stateful else at.batches)
        set_rng_state(rng_at_save, gpus)
        saved = at.loaders[index]
        state.write({p: SavedValue(*saved[p]).last for p in state.generators() if p in saved})
        return iterator

    def _restore_loader(self, loader: Any, index: int, is_stateful: bool) -> "DataloaderState":
        """Restore a loader at its first use in this process, or since a restore."""
        at = self._at
        if index in at.generators:
            self._convert_format_1(loader, index)
        saved = {path: SavedValue(*fields) for path, fields in at.loaders.get(index, {}).items()}
        state = DataloaderState(loader, saved)
        if index not in at.loaders:
            return state
        rng, before = get_rng_state(self._state.gpus), state.read()
        # Both of these draw a seed that the first attempt has drawn.
        if is_stateful and self._rng_at_save is None:
            loader.state_dict()
        elif getattr(loader, "persistent_workers", False) and at.epoch:
            log.warning(
                "the RNGs of persistent DataLoader workers start anew after a resume; if the "
                "dataset draws from them, a bit-exact resume needs persistent_workers=False"
            )
            iter(loader)
        set_rng_state(rng, self._state.gpus)
        state.write(before)
        if not self._rng_at_save:  # the interrupted pass goes back to its own start instead
            done = {id(g) for other in self._loaders.values() for g in other.generators().values()}
            state.restore(saved, done, self._is_reproducible)
        return state

    def _convert_format_1(self, loader: Any, index: int) -> None:
        at, generators = self._at, generators_of(loader)
        paths = {id(g): path for path, g in DataloaderState(loader, {}).generators().items()}

        def by_path(states: list[torch.Tensor]) -> dict[str, Value]:
            pairs = zip(generators, states, strict=False)
            return {paths[id(g)]: state.numpy().tobytes() for g, state in pairs if id(g) in paths}

        values = by_path(at.generators.pop(index))
        at.loaders[index] = {path: (None, value, "left") for path, value in values.items()}
        if index == at.turn:
            at.loader_at_start, at.generators_at_start = by_path(at.generators_at_start), []

    def _reshard(self, samples_per_batch: int | None) -> None:
        at = self._at
        samples = at.batches * (at.samples_per_batch or 0)
        if not (samples and samples_per_batch) or samples % samples_per_batch:
            raise ResurgeError(
                f"the checkpoint is {at.batches} batches into epoch {at.epoch}, which cannot be "
                "resumed with another world size; that needs a DistributedSampler, and a global "
                "batch size that divides the samples seen; finish the epoch at the old world size"
            )
        at.batches, at.samples_per_batch = samples // samples_per_batch, samples_per_batch


class SavedValue(NamedTuple):
    """Holds one generator or counter of a loader. Checkpoints store it as a plain tuple."""

    initial: Value | None  # when the saving process first opened the loader
    last: Value
    # What it was at the last epoch's start: "left" as the epoch before had left it, "first" if
    # reset to `initial`, "other" if the script set another value, or None before a second epoch
    at_epoch_start: Literal["left", "first", "other"] | None

    def should_restore(self, live: Value, is_reproducible: bool) -> bool:
        """Return False if the script has just set the value itself, as with `set_epoch`."""
        if self.at_epoch_start in ("left", "first"):
            return self.at_epoch_start == "left"
        # In a script without a fixed seed, a generator that is untouched differs all the same.
        is_unseeded = isinstance(live, bytes) and not is_reproducible
        return live == self.initial or (is_unseeded and self.at_epoch_start is None)


class DataloaderState:
    """Tracks the generators and counters that decide a loader's order, beside the global RNGs.

    They lie in the loader, its samplers and its dataset: Accelerate's loaders, for one, count the
    epochs and give the sampler a generator. The script may build a new loader for each epoch.
    """

    def __init__(self, loader: object, saved: Mapping[str, SavedValue]) -> None:
        self._loader = loader
        self._initial = self._at_boundary = self.read()
        self._starts = {path: value.at_epoch_start for path, value in saved.items()}
        # Those that a pass over the loader has changed. Other numbers are the script's to set.
        self._counters = set(saved)
        self._at_open: dict[str, Value] | None = None

    def generators(self) -> dict[str, Any]:
        """Return the generator objects, by attribute path."""
        found = ((path, vars(owner)[name]) for path, owner, name in _attributes(self._loader))
        return {path: item for path, item in found if type(item) is not int}

    def read(self) -> dict[str, Value]:
        """Return the state of every generator and integer, by attribute path."""
        found = ((path, vars(owner)[name]) for path, owner, name in _attributes(self._loader))
        return {path: item if type(item) is int else _get_state(item) for path, item in found}

    def write(self, values: Mapping[str, Value]) -> None:
        """Set the generators and integers that `values` has."""
        for path, owner, name in _attributes(self._loader):
            value, item = values.get(path), vars(owner)[name]
            if type(value) is type(item) is int:
                vars(owner)[name] = value
            elif isinstance(value, bytes) and type(item) is not int:
                _set_state(item, value)

    def values(self) -> dict[str, Value]:
        """Return the state of the generators, and of the integers that have proved to count."""
        now, before = self.read(), self._at_open
        self._counters |= {path for path in now if before and now[path] != before.get(path)}
        return {p: v for p, v in now.items() if isinstance(v, bytes) or p in self._counters}

    def saved(self) -> dict[str, tuple[Any, ...]]:
        """Return the fields of a `SavedValue` for each of those."""
        values = self.values().items()
        return {p: (self._initial.get(p), last, self._starts.get(p)) for p, last in values}

    def restore(self, saved: dict[str, SavedValue], done: set[int], is_reproducible: bool) -> None:
        """Restore values at an epoch's start, but for generators whose ids are in `done`."""
        live, generators = self.read(), self.generators()
        stale = (path for path in saved if path in live and id(generators.get(path)) not in done)
        wanted = (path for path in stale if saved[path].should_restore(live[path], is_reproducible))
        self.write({path: saved[path].last for path in wanted})

    def reopen(self, loader: object) -> None:
        """Adopt a later epoch's loader, and learn which values the script has set for it."""
        self._loader = loader
        for path, value in self.read().items():
            if value == self._at_boundary.get(path):
                self._starts[path] = "left"
            else:
                self._starts[path] = "first" if value == self._initial.get(path) else "other"

    def on_open(self) -> None:
        """Remember the values at the start of a pass."""
        self._at_open = self.read()

    def on_close(self) -> None:
        """Learn which integers the pass has changed."""
        self.values()
        self._at_open = None

    def on_epoch_boundary(self) -> None:
        """Remember the values that an epoch has left."""
        self._at_boundary = self.read()


def generators_of(loader: object) -> list[torch.Generator]:
    """Return the torch generators of a loader and of its sampler."""
    found = (getattr(owner, "generator", None) for owner in (loader, _sampling(loader)[0]))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _attributes(
    owner: object, path: str = "", outer: tuple[int, ...] = ()
) -> Iterator[tuple[str, object, str]]:
    """Yield the path, owner and name of each generator and integer within `owner`."""
    for name, item in list(getattr(owner, "__dict__", {}).items()):
        is_generator = isinstance(item, _GENERATORS) and not isinstance(item, random.SystemRandom)
        if is_generator or type(item) is int:
            yield path + name, owner, name
        elif name in _NESTED and id(item) not in outer:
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


def _sampling(loader: Any) -> tuple[Any, Any]:
    """Return the sampler of indices, and the batch size."""
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batcher is None else batcher, "sampler", None)
    return sampler, getattr(batcher, "batch_size", 1)


def _samples_per_batch(loader: object) -> int | None:
    sampler, batch_size = _sampling(loader)
    return sampler.num_replicas * batch_size if isinstance(sampler, DistributedSampler) else None
