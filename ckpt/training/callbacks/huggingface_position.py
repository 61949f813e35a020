"""What the Trainer's checkpoint lacks: the random streams that its next batches were drawn from.

The Trainer skips to its place in the epoch, and only then puts the streams back. That is too late
for a sampler that groups by length, for a collator that masks, and for a loader's workers.
"""

from collections.abc import Callable, Iterator
from typing import Any

from ckpt.training.rng import get_rng_state, set_rng_state
from slurm_hooks.core.errors import ResurgeError


class TrainerDataState:
    """A fetch gets the batches of one step. The loader is always one batch ahead of it."""

    def __init__(self, args: Any, on_progress: Callable[[], None]) -> None:
        self._args, self._on_progress = args, on_progress
        self.streams: dict[int, Any] = {}  # before the epoch's first fetch, and its last two
        self._fetches = 0
        self._to_replay = range(0)
        self._saved_epoch = 0
        self._must_skip = False
        self._shortened: Iterator[Any] | None = None  # used instead of the Trainer's iterator

    def resume_at(self, epoch: int, step_in_epoch: int) -> None:
        self._saved_epoch, self._must_skip = epoch, step_in_epoch > 0

    def begin_epoch(self) -> None:
        self._fetches, self._shortened = 0, None

    def skip(self, skip_batches: Callable[[Any, int], Any], loader: Any, batches: int) -> Any:
        """Prepare the skip for `fetch`, and hand the whole loader back to the Trainer.

        The Trainer then sets its epoch as in an undisturbed run. A shortened loader does not
        always pass the epoch on to the sampler or the dataset.
        """
        self._must_skip = False
        per_fetch = self._args.gradient_accumulation_steps
        self._fetches = batches // per_fetch
        # Workers have streams of their own, which only a replay of every batch brings back.
        skipped = 0 if self._args.dataloader_num_workers else max(self._fetches - 2, 0)
        self._to_replay = range(skipped, self._fetches)
        if skipped:
            shortened = skip_batches(loader, skipped * per_fetch)
            if hasattr(shortened, "set_epoch"):
                shortened.set_epoch(self._saved_epoch)
            self._shortened = iter(shortened)
        return loader

    def fetch(self, get_batches: Callable[..., Any], batches: Iterator[Any], *rest: Any) -> Any:
        if self._must_skip:
            raise ResurgeError(
                "this Trainer's loop skips batches in its own way, so the run would not resume "
                "exactly; use the training loop of transformers.Trainer"
            )
        if self._shortened is not None:
            batches = self._shortened
        if self._to_replay:
            self._replay(batches)
        self.streams = {n: s for n, s in self.streams.items() if n in (0, self._fetches - 1)}
        self.streams[self._fetches] = get_rng_state()
        self._fetches += 1
        return get_batches(batches, *rest)

    def _replay(self, batches: Iterator[Any]) -> None:
        to_replay, self._to_replay = self._to_replay, range(0)
        self._rewind(0)  # the sampler and the workers draw their seeds
        for fetch in to_replay:
            for _ in range(self._args.gradient_accumulation_steps):
                next(batches, None)
            self._rewind(fetch + 1)
            self._on_progress()

    def _rewind(self, fetch: int) -> None:
        if fetch in self.streams:
            set_rng_state(self.streams[fetch])
