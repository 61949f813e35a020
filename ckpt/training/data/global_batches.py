"""Chooses the samples that a step trains on, whatever the world size."""

import math
from typing import Any, NamedTuple

import numpy
import torch.distributed as dist

from ckpt.training.data import skips
from slurm_hooks.core.errors import ResurgeError

MAX_SAMPLES = 2**31  # each rank holds an epoch's order, at four bytes a sample


class MicroBatch(NamedTuple):
    """Holds the samples of one forward pass on this rank."""

    indices: list[int]
    # What to multiply its mean loss by, so that the ranks' average is the mean over the step.
    weight: float


class GlobalBatches:
    """Shuffles the samples anew for each epoch, and shards each step's batch over the ranks.

    The batch of a step depends on the step alone, so a job that shrinks or grows keeps its
    data order, its batch size and its learning-rate schedule. An epoch's remainder is dropped.
    When a Checkpointer leaves a batch out for a loss spike, the later ones move up.

    Args:
        samples: The length of the dataset.
        batch_size: Samples in one step, over all ranks.
        micro_batch_size: The most that one rank can take in one forward pass.
        seed: The seed of the shuffle.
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
        self._samples, self._seed = samples, seed
        self._batch_size, self._micro_batch_size = batch_size, micro_batch_size
        self._epoch: int | None = None
        self._order: Any = None

    def at(self, step: int) -> list[MicroBatch]:
        """Return this rank's micro-batches for a step, counted from 0. All ranks get as many."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        batch = self._batch(step + skips.current.offset(step + 1))
        return shard_batch(batch, self._micro_batch_size, rank, ranks)

    def _batch(self, step: int) -> list[int]:
        epoch, index = divmod(step, self._samples // self._batch_size)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, numpy.arange(self._samples, dtype=numpy.uint32)
            # Unlike Generator, RandomState promises the same stream in every release of NumPy.
            numpy.random.RandomState([self._seed, epoch]).shuffle(self._order)
        batch: list[int] = self._order[index * self._batch_size :][: self._batch_size].tolist()
        return batch


def shard_batch(batch: list[int], max_size: int, rank: int, ranks: int) -> list[MicroBatch]:
    """Split a batch into micro-batches of at most `max_size`, and return this rank's."""
    count = ranks * math.ceil(len(batch) / (ranks * max_size))
    shards = (batch[index::count] for index in range(rank, count, ranks))
    # A rank with nothing left must still join the collectives of a pass.
    return [MicroBatch(shard or batch[:1], len(shard) * ranks / len(batch)) for shard in shards]
