"""Where an epoch loop stands, and getting a plain DataLoader back there."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DistributedSampler

from ckpt.training.loaders import LoaderState, Saved, Value
from ckpt.training.rng import get_rng_state, set_rng_state
from ckpt.training.slot import own_status_block
from ckpt.training.state import TrainingState
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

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
        self._loaders: dict[int, LoaderState] = {}  # those that were opened since the last restore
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
        state.write({path: Saved(*at.loaders[turn][path]).last for path in at_save})
        return iterator

    def _restore_loader(self, loader: Any, turn: int, saves_itself: bool) -> LoaderState:
        """At its first use in this process, or since a restore."""
        at = self._at
        if turn in at.generators:
            self._convert_format_1(loader, turn)
        saved = {path: Saved(*fields) for path, fields in at.loaders.get(turn, {}).items()}
        state = LoaderState(loader, saved)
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
        paths = {id(found): path for path, found in LoaderState(loader, {}).generators().items()}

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
