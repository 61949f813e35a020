"""Which samples a step trains on, whatever the number of ranks."""

import math
from typing import Any, NamedTuple

import numpy
import torch.distributed as dist

from slurm_hooks.core.errors import ResurgeError

MAX_SAMPLES = 2**31  # each rank holds an epoch's order, at four bytes a sample


class MicroBatch(NamedTuple):
    indices: list[int]
    # What to multiply its mean loss by, so that the ranks' average is the mean over the step.
    weight: float


class GlobalBatches:
    """Shuffles the samples anew for each epoch, and deals each step's batch out to the ranks.

    The batch of a step depends on the step alone, so a job that shrinks or grows keeps its
    data order, its batch size and its learning-rate schedule. An epoch's remainder is dropped.

    Args:
        samples: The length of the dataset.
        batch_size: Samples in one step, over all ranks.
        micro_batch_size: The most that one rank can take in one forward pass.
        seed: Of the shuffle.
    """

    def __init__(
        self, samples: int, *, batch_size: int, micro_batch_size: int, seed: int = 0
    ) -> None:
        for name, value, least, most in (
            ("samples", samples, 1, MAX_SAMPLES),
            ("batch_size", batch_size, 1, samples),
            ("micro_batch_size", micro_batch_size, 1, MAX_SAMPLES),
            ("seed", seed, 0, 2**32 - 1),
        ):
            if type(value) is not int or not least <= value <= most:
                raise ResurgeError(f"{name}={value!r} must be a whole number, {least} to {most}")
        self._samples, self._size, self._most, self._seed = (
            samples,
            batch_size,
            micro_batch_size,
            seed,
        )
        self._epoch: int | None = None
        self._order: Any = None

    def at(self, step: int) -> list[MicroBatch]:
        """This rank's part of a step, counted from 0. Every rank gets equally many."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return shard_batch(self._batch(step), self._most, rank, ranks)

    def _batch(self, step: int) -> list[int]:
        epoch, place = divmod(step, self._samples // self._size)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, numpy.arange(self._samples, dtype=numpy.uint32)
            # Unlike Generator, RandomState promises the same stream in every release of NumPy.
            numpy.random.RandomState([self._seed, epoch]).shuffle(self._order)
        batch: list[int] = self._order[place * self._size :][: self._size].tolist()
        return batch


def shard_batch(batch: list[int], most: int, rank: int, ranks: int) -> list[MicroBatch]:
    hands = ranks * math.ceil(len(batch) / (ranks * most))
    shares = (batch[hand::hands] for hand in range(rank, hands, ranks))
    # A rank with nothing left must still join the collectives of a pass.
    return [MicroBatch(share or batch[:1], len(share) * ranks / len(batch)) for share in shares]
