"""What a Lightning checkpoint lacks: each rank's random streams, place and logged values."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from ckpt.training.epochs import generators_of, set_states
from ckpt.training.rng import get_rng_state, set_rng_state

_FETCHERS_PLACE = ("fetched", "done", "batches")
_LOGGED = ("_callback_metrics", "_first_loop_iter")  # without the second, epoch means start anew


class LightningDataState:
    """A loader draws its seeds when it is opened, or for its first batch, so both are noted."""

    def __init__(self, fit_loop: Any, on_progress: Callable[[], None]) -> None:
        self._loop, self._on_progress = fit_loop, on_progress
        self._at_opening: Any = None
        self._at_first_batch: Any = None

    def note_opening(self) -> None:
        self._at_opening = self._streams()

    def note_next_batch(self) -> None:
        if self._loop.epoch_loop.batch_idx < 0:
            self._at_first_batch = None if self._loop._data_fetcher.fetched else self._streams()

    def dump(self) -> bytes:
        fetcher, loaders = self._loop._data_fetcher, self._loop._combined_loader
        states = loaders._state_dicts()
        results, logged = self._loop.epoch_loop._results, self._loop.trainer._logger_connector
        state = {
            "streams": (self._at_opening, self._at_first_batch, self._streams()),
            # From a loader without a length, Lightning has fetched one batch ahead.
            "fetcher": {k: v for k, v in vars(fetcher).items() if k in _FETCHERS_PLACE},
            "loaders": states if len(states) == len(loaders.flattened) else None,
            "workers": [_has_workers(loader) for loader in self._validation_loaders()],
            # Schedulers and early stopping watch these. A process group cannot be saved.
            "logged": {name: getattr(logged, name) for name in _LOGGED},
            "results": {k: r for k, r in results.items() if r.meta.sync.group is None},
        }
        names = {id(item): name for name, item in self._live_objects().items()}

        class Pickler(pickle.Pickler):
            def persistent_id(self, item: object) -> str | None:
                return names.get(id(item))

        Pickler(file := io.BytesIO()).dump(state)
        return file.getvalue()

    def load(self, dumped: bytes) -> None:
        """Call it where the next batch would be fetched, once the samplers know their epoch."""
        live_objects = self._live_objects()

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> object:
                return live_objects[name]

        state = Unpickler(io.BytesIO(dumped)).load()
        vars(self._loop.trainer._logger_connector).update(state["logged"])
        self._loop.epoch_loop._results.update(state["results"])
        self._return_to_batch(state)

    def _live_objects(self) -> dict[str, object]:
        """A logged value refers to the strategy, and may be a metric among the model's modules."""
        trainer = self._loop.trainer
        modules = trainer.lightning_module.named_modules(prefix="model")
        return {"strategy": trainer.strategy, **dict(modules)}

    def _return_to_batch(self, state: dict[str, Any]) -> None:
        fetcher, loaders = self._loop._data_fetcher, self._loop._combined_loader
        self._at_opening, self._at_first_batch, at_save = state["streams"]
        self._start_validation_workers(state["workers"])
        if state["loaders"]:
            loaders._load_state_dicts(state["loaders"])
        elif self._loop.trainer.current_epoch == 0:
            loaders.reset()  # persistent workers draw a seed only when they start
        self._set_streams(self._at_opening)
        fetcher.iterator = iter(loaders)
        if not state["loaders"]:
            self._set_streams(self._at_first_batch)
            # Replaying the batches also replays the random streams of the loader's workers.
            for _ in range(state["fetcher"]["fetched"]):
                next(fetcher.iterator)
                self._on_progress()
        vars(fetcher).update(state["fetcher"])
        self._set_streams(at_save)

    def _start_validation_workers(self, were_running: list[bool]) -> None:
        if any(were_running):
            trainer = self._loop.trainer
            trainer.validating = True
            self._loop.epoch_loop.val_loop.setup_data()
            trainer.training = True
        for loader, was_running in zip(self._validation_loaders(), were_running, strict=False):
            if was_running:
                iter(loader)

    def _validation_loaders(self) -> list[Any]:
        return getattr(self._loop.epoch_loop.val_loop._combined_loader, "flattened", [])

    def _generators(self) -> list[torch.Generator]:
        loaders = self._loop._combined_loader.flattened
        return [generator for loader in loaders for generator in generators_of(loader)]

    def _streams(self) -> Any:
        return get_rng_state(), [generator.get_state() for generator in self._generators()]

    def _set_streams(self, streams: Any) -> None:
        if streams:
            set_rng_state(streams[0])
            set_states(self._generators(), streams[1])


def _has_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False)) and loader._iterator is not None
