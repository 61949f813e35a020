"""Where an epoch loop stands, and getting a plain DataLoader back there."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DistributedSampler

from ckpt.training.rng import get_rng_state, set_rng_state
from slurm_hooks.core.errors import ResurgeError

T = TypeVar("T")


@dataclass
class _Position:
    epoch: int = 0
    # An epoch may go through several loaders. `turn` counts them, and is None before the first.
    turn: int | None = None
    batches: int = 0
    samples_per_batch: int | None = None  # over all ranks, if a DistributedSampler deals them out
    rng_at_start: dict[str, Any] | None = None
    # Each loader's own generators: as the turn in progress found them, or as they are now.
    generators: dict[int, list[torch.Tensor]] = field(default_factory=dict)


class Epochs:
    def __init__(self, state_objects: Iterable[object]) -> None:
        self.in_tail = False  # between an epoch's last batch and its end
        self._self_saving = list(map(id, state_objects))
        self._at = _Position()
        self._next_turn: int | None = None  # None outside epochs()
        self._is_exhausted = False
        self._generators: dict[int, list[torch.Generator]] = {}
        self._rng_at_save: dict[str, Any] | None = None  # set until a resumed turn is under way
        self._was_resized = False

    def state(self) -> dict[str, Any]:
        for turn, generators in self._generators.items():
            if turn != self._at.turn:
                self._at.generators[turn] = [generator.get_state() for generator in generators]
        return vars(self._at)

    def load(self, state: dict[str, Any], *, was_resized: bool) -> None:
        """Call it once the random number generators are restored."""
        self._at, self._generators, self._was_resized = _Position(**state), {}, was_resized
        self._rng_at_save = None if self._at.turn is None else get_rng_state()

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
        turn = self._next_turn or 0
        if self._next_turn is not None:
            self._next_turn += 1
        if self._rng_at_save and turn < (self._at.turn or 0):
            return  # it was finished before the interruption
        iterator = self._open(loader, turn)
        self.in_tail = self._is_exhausted = False
        try:
            for batch in iterator:
                self._at.batches += 1
                yield self._at.batches - 1, batch
            self._is_exhausted = True
            if self._next_turn is None:
                self._end_turn(epochs=0)
        finally:
            self.in_tail = self._next_turn is not None

    def _end_turn(self, *, epochs: int) -> None:
        self._at = _Position(self._at.epoch + epochs, generators=self._at.generators)
        self.in_tail, self._rng_at_save = False, None

    def _open(self, loader: Iterable[T], turn: int) -> Iterator[T]:
        at, generators = self._at, _generators_of(loader)
        if turn not in self._generators and turn in at.generators:  # its first use since a restore
            if getattr(loader, "persistent_workers", False) and at.epoch:
                rng = get_rng_state()
                iter(loader)  # starting the workers draws a seed, which epoch 0 has done already
                set_rng_state(rng)
            for generator, state in zip(generators, at.generators[turn], strict=False):
                generator.set_state(state)
        self._generators[turn] = generators
        rng_at_save, self._rng_at_save = self._rng_at_save, None
        if rng_at_save is None:
            at.turn, at.batches, at.rng_at_start = turn, 0, get_rng_state()
            at.samples_per_batch = _samples_per_batch(loader)
            at.generators[turn] = [generator.get_state() for generator in generators]
            return iter(loader)
        if self._was_resized:
            self._redistribute(_samples_per_batch(loader))
        assert at.rng_at_start
        set_rng_state(at.rng_at_start)
        iterator = iter(loader)
        # Replaying the batches also replays the random streams of the loader's workers.
        for _ in islice(iterator, 0 if id(loader) in self._self_saving else at.batches):
            pass
        set_rng_state(rng_at_save)
        return iterator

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


def _generators_of(loader: object) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, _sampling(loader)[0]))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _samples_per_batch(loader: object) -> int | None:
    sampler, batch_size = _sampling(loader)
    return sampler.num_replicas * batch_size if isinstance(sampler, DistributedSampler) else None
