"""Provides the callback for PyTorch Lightning.

No hook of Lightning's comes between a finished batch and what follows it: validation, schedulers
that wait for a plateau, the end of the epoch. So the callback wraps the loop's `advance`, and saves
when that returns. A resumed run skips one `advance`, and goes on from the very same place.
"""

import io
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

import torch

from ckpt.training.data.resume import fast_forward, generators_of
from ckpt.training.frameworks.external import CallbackBase, require_attributes, require_release
from ckpt.training.state.modules import is_a
from ckpt.training.state.objects import get_rng_state, set_rng_state
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED

# Lightning has two names. Either's trainer takes the other's callback, but an import takes long.
if "lightning" not in sys.modules and find_spec("pytorch_lightning"):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

FILE = "lightning.ckpt"
OLDEST_LIGHTNING = "2.5.0"
_FETCHER_POSITION = ("fetched", "done", "batches")
_LOGGED = ("_callback_metrics", "_first_loop_iter")  # without the second, epoch means start anew

# Checked at the start, since most are first used in a save or a resume.
_TRAINER_ATTRIBUTES = (
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_checkpoint_connector.dump_checkpoint",
    "_logger_connector._callback_metrics",
    "_logger_connector._first_loop_iter",
    "_signal_connector.register_signal_handlers",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._load_combined_loader_states",
    "fit_loop.on_iteration_done",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "fit_loop.epoch_loop.val_loop._has_run",
    "fit_loop.epoch_loop.val_loop.setup_data",
)
# These exist only once Lightning has set up the training data.
_FIT_LOOP_ATTRIBUTES = (
    "_combined_loader._load_state_dicts",
    "_combined_loader._state_dicts",
    "_data_fetcher.done",
    "_data_fetcher.fetched",
    "_data_fetcher.iterator",
)


class LightningCallback(CallbackBase, Callback):  # type: ignore[misc]
    """Saves on a schedule and before an interruption, and makes `fit` resume by itself.

        Trainer(..., callbacks=[LightningCallback("runs/gpt")]).fit(model)

    The arguments are the Checkpointer's, and a step is one of `global_step`.
    """

    _framework = "lightning"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            return
        require_supported(trainer)
        path, loop = self._checkpointer.open(), trainer.fit_loop
        self._data = LightningDataState(loop)
        # Lightning's own handlers would requeue the job, or exit without a save.
        self._overrides.wrap(trainer._signal_connector, "register_signal_handlers", lambda _: None)
        self._overrides.wrap(loop, "_load_combined_loader_states", self._load_loader_states)
        self._to_resume = self._checkpointer.rank_file(path).read_bytes() if path else None
        if path:
            warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
            loop.epoch_loop.val_loop._has_run = False  # or a second fit would skip advance
        if file := path / FILE if path else self._checkpointer.adopted:
            self._overrides.wrap(
                trainer._checkpoint_connector,
                "_restore_modules_and_callbacks",
                lambda restore, *_: _restore_from(file, restore),
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._checkpointer.is_open:
            require_attributes(trainer.fit_loop, *_FIT_LOOP_ATTRIBUTES)
            write, can_stage = partial(self._write, trainer), _is_torch_save(trainer.strategy)
            self._checkpointer.begin(trainer.global_step, pl_module, write, can_stage=can_stage)
            # Lightning's estimate counts one optimizer step for each batch.
            total = trainer.estimated_stepping_batches if pl_module.automatic_optimization else 0
            self._checkpointer.expect_steps(total or trainer.max_steps)
            epoch_loop = trainer.fit_loop.epoch_loop
            self._overrides.wrap(epoch_loop, "on_run_start", partial(self._start_epoch, trainer))
            self._overrides.wrap(epoch_loop, "advance", partial(self._advance, trainer))

    def on_train_batch_start(self, *_: Any) -> None:
        self._checkpointer.exit_phase()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        if self._checkpointer.is_open:
            self._checkpointer.add_loss(
                outputs.get("loss") if isinstance(outputs, dict) else outputs
            )

    def on_validation_start(self, *_: Any) -> None:
        self._checkpointer.enter_phase("validation")

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._checkpointer.enter_phase("validation")

    def on_train_epoch_end(self, *_: Any) -> None:
        self._checkpointer.enter_phase("the end of an epoch")

    def on_save_checkpoint(self, *_: Any) -> None:
        # A resume from Lightning's own would not be exact, so ours must never be the older one.
        self._checkpointer.is_save_requested = bool(self._checkpointer.find_theirs)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._overrides.close()
        self._checkpointer.abort(exception)
        if isinstance(exception, SystemExit) and exception.code == EXIT_INTERRUPTED:
            # Or Lightning, if it has started the other ranks, kills this one when they exit.
            getattr(trainer.strategy.launcher, "procs", []).clear()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._overrides.close()
            self._checkpointer.finish()

    def _load_loader_states(self, load_states: Callable[[], None]) -> None:
        if self._to_resume is None:  # else they would be rank 0's, and each rank has its own
            load_states()
        self._data.before_open()

    def _start_epoch(self, trainer: Any, on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        if trainer.current_epoch > 0:  # the first epoch's loader is open already
            self._data.before_open()
        on_run_start(fetcher)

    def _advance(self, trainer: Any, advance: Callable[[Any], None], fetcher: Any) -> None:
        """Run one batch and offer a save or, first thing after a resume, restore the position."""
        loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        if self._to_resume is not None:
            self._checkpointer.enter_phase("dataloader fast-forward")
            self._data.load(self._to_resume)
            self._to_resume = None
            # While it is restarting, Lightning leaves out some validations and scheduler steps.
            for part in (loop, epoch_loop, epoch_loop.val_loop):
                part.on_iteration_done()
            return
        self._data.before_batch()
        advance(fetcher)
        ends_epoch = epoch_loop._num_ready_batches_reached()
        is_last = trainer.global_step == trainer.max_steps or (
            ends_epoch and trainer.current_epoch + 1 == trainer.max_epochs
        )
        self._checkpointer.on_step(trainer.global_step, is_last=is_last)
        if ends_epoch or is_last:
            self._checkpointer.enter_phase("the end of an epoch")

    def _write(self, trainer: Any, path: Path) -> None:
        """Save like `trainer.save_checkpoint`, whose barrier would hang after a failed write."""
        strategy = trainer.strategy
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        if not _is_torch_save(strategy):
            plugin, strategy.checkpoint_io = strategy.checkpoint_io, _blocking_plugin(strategy)
            try:
                strategy.save_checkpoint(checkpoint, path / FILE)
            finally:
                strategy.checkpoint_io = plugin
            if strategy.is_global_zero:
                (path / FILE).stat()  # Lightning swallows a PermissionError
        elif strategy.is_global_zero:
            # Lightning would make a copy in memory and another in /tmp, which a kill leaves there.
            with (path / FILE).open("wb") as file:
                torch.save(checkpoint, file)
        self._checkpointer.rank_file(path).write_bytes(self._data.dump())


class LightningDataState:
    """Keeps what Lightning's checkpoint lacks: each rank's RNGs, position and logged values."""

    def __init__(self, fit_loop: Any) -> None:
        self._loop = fit_loop
        # The RNG states at both moments at which a loader may draw its seeds
        self._at_opening: Any = None
        self._at_first_batch: Any = None

    def before_open(self) -> None:
        """Keep the RNG states from before the loader is opened."""
        self._at_opening = self._get_rngs()

    def before_batch(self) -> None:
        """Keep the RNG states if the next batch is the epoch's first."""
        if self._loop.epoch_loop.batch_idx < 0:
            self._at_first_batch = None if self._loop._data_fetcher.fetched else self._get_rngs()

    def dump(self) -> bytes:
        """Return this rank's state as a pickle."""
        fetcher, loaders = self._loop._data_fetcher, self._loop._combined_loader
        states = loaders._state_dicts()
        results, logged = self._loop.epoch_loop._results, self._loop.trainer._logger_connector
        state = {
            "streams": (self._at_opening, self._at_first_batch, self._get_rngs()),
            # From a loader without a length, Lightning has fetched one batch ahead.
            "fetcher": {k: v for k, v in vars(fetcher).items() if k in _FETCHER_POSITION},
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
        """Restore a `dump`. Call it in place of a fetch, once the samplers know their epoch."""
        live_objects = self._live_objects()

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> object:
                return live_objects[name]

        state = Unpickler(io.BytesIO(dumped)).load()
        vars(self._loop.trainer._logger_connector).update(state["logged"])
        self._loop.epoch_loop._results.update(state["results"])
        self._restore_position(state)

    def _live_objects(self) -> dict[str, object]:
        """Return what a logged value may refer to, and must not copy: the strategy and modules."""
        trainer = self._loop.trainer
        modules = trainer.lightning_module.named_modules(prefix="model")
        return {"strategy": trainer.strategy, **dict(modules)}

    def _restore_position(self, state: dict[str, Any]) -> None:
        fetcher, loaders = self._loop._data_fetcher, self._loop._combined_loader
        self._at_opening, self._at_first_batch, at_save = state["streams"]
        self._start_validation_workers(state["workers"])
        if state["loaders"]:
            loaders._load_state_dicts(state["loaders"])
        elif self._loop.trainer.current_epoch == 0:
            loaders.reset()  # persistent workers draw a seed only when they start
        self._set_rngs(self._at_opening)
        fetcher.iterator = iter(loaders)
        if not state["loaders"]:
            self._set_rngs(self._at_first_batch)
            fast_forward(fetcher.iterator, state["fetcher"]["fetched"])
        vars(fetcher).update(state["fetcher"])
        self._set_rngs(at_save)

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

    def _get_rngs(self) -> Any:
        return get_rng_state(), [generator.get_state() for generator in self._generators()]

    def _set_rngs(self, states: Any) -> None:
        if states:
            set_rng_state(states[0])
            for generator, state in zip(self._generators(), states[1], strict=False):
                generator.set_state(state)


def require_supported(trainer: Any) -> None:
    """Refuse a release of Lightning, or a strategy, with which the callback cannot work."""
    require_release(_package_of(trainer), OLDEST_LIGHTNING)
    require_attributes(trainer, *_TRAINER_ATTRIBUTES)
    if is_a(trainer.strategy.launcher, "_MultiProcessingLauncher"):
        raise ResurgeError(
            "ranks that Lightning spawns or forks cannot save before an interruption; "
            'use strategy="ddp"'
        )


def _blocking_plugin(strategy: Any) -> Any:
    """Return the `CheckpointIO` without its thread, as a file must be complete to be committed."""
    plugin = strategy.checkpoint_io
    return plugin.checkpoint_io if is_a(plugin, "AsyncCheckpointIO") else plugin


def _is_torch_save(strategy: Any) -> bool:
    """Return whether a save is only rank 0's `torch.save`, unlike FSDP's or a custom plugin's."""
    if strategy.save_checkpoint.__qualname__ != "Strategy.save_checkpoint":
        return False
    return type(_blocking_plugin(strategy)).__name__ == "TorchCheckpointIO"


def _has_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False)) and loader._iterator is not None


def _restore_from(file: Path, restore: Callable[..., None]) -> None:
    """Load the entire checkpoint. From 2.6 on, Lightning may otherwise admit only weights."""
    has_choice = "weights_only" in signature(restore).parameters
    restore(str(file), **({"weights_only": False} if has_choice else {}))


def _package_of(trainer: object) -> str:
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    return "pytorch_lightning" if "pytorch_lightning" in packages else "lightning"
