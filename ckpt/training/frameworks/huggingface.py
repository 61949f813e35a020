"""Provides the callback for the Hugging Face Trainer.

It saves at the beginning of a step or an epoch. The step before has then had its evaluation, and
those are the two places at which the Trainer restores the RNGs when it resumes.
"""

import json
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback, trainer_callback

from ckpt.training.data.resume import fast_forward
from ckpt.training.frameworks.external import (
    CallbackBase,
    Overrides,
    require_attributes,
    require_release,
)
from ckpt.training.heartbeat import report_progress
from ckpt.training.state.modules import is_a
from ckpt.training.state.objects import get_rng_state, set_rng_state
from slurm_hooks.core.errors import ResurgeError

OLDEST_TRANSFORMERS = "4.57.1"
OLDEST_ACCELERATE = "1.11.0"

_TRAINER_ATTRIBUTES = (
    "_inner_training_loop",
    "_issue_warnings_after_load",
    "_save_checkpoint",
    "accelerator.distributed_type",
    "accelerator.unwrap_model",
    "get_batch_samples",
    "model_wrapped",
    "set_initial_training_values",
    "training_step",
)
_AFTER_TORCHS_DEVICES = 975  # a priority, which must differ from every other package's
_CONFLICTS = {  # the settings that are refused, and what each would do
    "enable_jit_checkpoint": "handle SIGTERM instead of the callback",
    "ignore_data_skip": "train on the same batches again after each interruption",
    "auto_find_batch_size": "restart from an older step after running out of memory",
}


class HuggingFaceCallback(CallbackBase, TrainerCallback):  # type: ignore[misc]
    """Saves on a schedule and before an interruption, and finds the checkpoint to resume from.

        callback = HuggingFaceCallback("runs/gpt")
        trainer = Trainer(..., callbacks=[callback])
        trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))

    The arguments are the Checkpointer's. The Trainer's own saves go on beside these, as before.
    """

    _framework = "transformers"

    def checkpoint_for(self, trainer: Any) -> str | None:
        """Return the newest valid checkpoint, or None for a new run. Call it on every rank."""
        require_supported(trainer)
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        self._trainer, overrides = trainer, self._overrides
        self._data = TrainerDataState(trainer.args)
        overrides.close()
        overrides.wrap(trainer, "_inner_training_loop", self._train)
        overrides.wrap(trainer, "set_initial_training_values", self._plan_epochs)
        overrides.wrap(trainer, "get_batch_samples", self._data.fetch)
        overrides.wrap(trainer, "training_step", self._train_on_batch)
        self._saved_step, self._has_begun = 0, False
        _allow_loading_to_numbered_cpus()
        if path := self._checkpointer.open():
            self._data.rng_states = pickle.loads(self._checkpointer.rank_file(path).read_bytes())
        elif not (path := self._checkpointer.adopted):
            return None
        self._saved_step = json.loads((path / "trainer_state.json").read_bytes())["global_step"]
        overrides.wrap(trainer, "_issue_warnings_after_load", partial(self._check_load, path))
        return str(path)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._checkpointer.is_open:
            raise ResurgeError(
                "this run would start over after an interruption; call "
                "trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))"
            )
        model, can_stage = self._trainer.model, _can_stage(self._trainer)
        self._checkpointer.begin(state.global_step, model, self._write, can_stage=can_stage)
        self._checkpointer.expect_steps(state.max_steps)
        self._has_begun = True
        state.num_train_epochs = self._epochs  # `_plan_epochs` gives a finished run none

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._checkpointer.on_step(state.global_step)
        self._checkpointer.enter_phase("the start of an epoch")
        self._data.begin_epoch()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._checkpointer.on_step(state.global_step)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        report_progress()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_evaluate or control.should_save:
            name = "evaluation" if control.should_evaluate else "the Trainer's save"
            self._checkpointer.enter_phase(name)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._checkpointer.enter_phase("evaluation")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            self._checkpointer.on_step(state.global_step, is_last=True)
        self._checkpointer.enter_phase("the end of an epoch")

    def _train(self, train: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Wrap the training loop, since the Trainer has no hook for an exception."""
        with self._overrides, self._checkpointer.aborting_on_error():
            # Only now, since a change to the Trainer's module would outlast a trainer never used.
            self._overrides.wrap(*_batch_skipper(self._trainer), self._data.skip)
            result = train(*arguments, **options)
        self._checkpointer.finish()
        return result

    def _train_on_batch(self, train: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Wrap `training_step`, since callbacks see the loss only when it is logged."""
        self._checkpointer.add_loss(loss := train(*arguments, **options))
        return loss

    def _check_load(self, path: Path, warn: Callable[[Any], None], result: Any) -> None:
        """Raise for weights that the Trainer could not load. It would only warn, and train on."""
        with self._checkpointer.aborting_on_error():
            # Once training has begun, what it loads is the best of its own checkpoints.
            if not self._has_begun and result.missing_keys and result.unexpected_keys:
                raise ResurgeError(
                    f"{path} holds {result.unexpected_keys[0]}, which the model lacks, so the "
                    "Trainer would leave weights unloaded; load it with from_pretrained, and "
                    "train on in a new directory"
                )
        warn(result)

    def _plan_epochs(self, plan: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Give a finished run no epochs. The Trainer would take one step more."""
        self._epochs, steps_per_epoch, *others, max_steps = plan(*arguments, **options)
        self._data.resume_at(*divmod(self._saved_step, steps_per_epoch))
        epochs = 0 if self._saved_step >= max_steps else self._epochs
        return epochs, steps_per_epoch, *others, max_steps

    def _write(self, checkpoint: Path) -> None:
        """Have the Trainer save into `checkpoint`, without the settings for its own saves."""
        trainer, args = self._trainer, self._trainer.args
        with Overrides() as overrides:
            overrides.set(
                args,
                output_dir=str(checkpoint),
                save_strategy=type(args.save_strategy).NO,  # or it might become "the best"
                save_only_model=False,
                save_total_limit=None,
                save_on_each_node=False,
                push_to_hub=False,
            )
            model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
            if isinstance(model, PreTrainedModel):
                # By default some models are saved under their weights' former names, which the
                # Trainer cannot load. The mapping does that in 4.57, and the option from 5.0 on.
                save = partial(model.save_pretrained, save_original_format=False)
                overrides.set(model, save_pretrained=save, _checkpoint_conversion_mapping={})
            trainer._save_checkpoint(trainer.model_wrapped, None)
        self._checkpointer.rank_file(checkpoint).write_bytes(pickle.dumps(self._data.rng_states))

    def _finalize(self, path: Path) -> None:
        """Move the files up from the `checkpoint-<step>` that the Trainer insists on."""
        (inner,) = path.glob("checkpoint-*")
        for file in list(inner.iterdir()):
            file.rename(path / file.name)
        inner.rmdir()


class TrainerDataState:
    """Keeps what the Trainer's checkpoint lacks: the RNG states that its next batches came from.

    The Trainer skips to its place in the epoch, and only then restores the RNGs. That is too late
    for a sampler that groups by length, for a collator that masks, and for a loader's workers.
    A fetch gets the batches of one step, and the loader is always one batch ahead of it.
    """

    def __init__(self, args: Any) -> None:
        self._args = args
        self.rng_states: dict[int, Any] = {}  # before the epoch's first fetch, and its last two
        self._fetches = 0
        self._to_replay = range(0)
        self._saved_epoch = 0
        self._must_skip = False
        self._shortened: Iterator[Any] | None = None  # used instead of the Trainer's iterator

    def resume_at(self, epoch: int, step_in_epoch: int) -> None:
        """Set the position that the Trainer is going to skip to."""
        self._saved_epoch, self._must_skip = epoch, step_in_epoch > 0

    def begin_epoch(self) -> None:
        """Start counting the fetches anew."""
        self._fetches, self._shortened = 0, None

    def skip(self, skip_batches: Callable[[Any, int], Any], loader: Any, batches: int) -> Any:
        """Prepare the skip for `fetch`, and hand the entire loader back to the Trainer.

        The Trainer then sets its epoch as in an undisturbed run. A shortened loader does not
        always pass the epoch on to the sampler or the dataset.
        """
        self._must_skip = False
        per_fetch = self._args.gradient_accumulation_steps
        self._fetches = batches // per_fetch
        if not self.rng_states:  # the checkpoint is the Trainer's own, so it must do what it can
            return skip_batches(loader, batches)
        # Workers have RNGs of their own, which only a replay of every batch brings back.
        skipped = 0 if self._args.dataloader_num_workers else max(self._fetches - 2, 0)
        self._to_replay = range(skipped, self._fetches)
        if skipped:
            shortened = skip_batches(loader, skipped * per_fetch)
            if hasattr(shortened, "set_epoch"):
                shortened.set_epoch(self._saved_epoch)
            self._shortened = iter(shortened)
        return loader

    def fetch(self, get_batches: Callable[..., Any], batches: Iterator[Any], *rest: Any) -> Any:
        """Wrap `get_batch_samples`, to fast-forward after a resume and to keep the RNG states."""
        if self._must_skip:
            raise ResurgeError(
                "this Trainer's loop skips batches in its own way, so the run would not resume "
                "exactly; use the training loop of transformers.Trainer"
            )
        if self._shortened is not None:
            batches = self._shortened
        if self._to_replay:
            self._replay(batches)
        self.rng_states = {n: s for n, s in self.rng_states.items() if n in (0, self._fetches - 1)}
        self.rng_states[self._fetches] = get_rng_state()
        self._fetches += 1
        return get_batches(batches, *rest)

    def _replay(self, batches: Iterator[Any]) -> None:
        to_replay, self._to_replay = self._to_replay, range(0)
        self._restore_rng(0)  # the sampler and the workers draw their seeds
        for fetch in to_replay:
            fast_forward(batches, self._args.gradient_accumulation_steps)
            self._restore_rng(fetch + 1)

    def _restore_rng(self, fetch: int) -> None:
        if fetch in self.rng_states:
            set_rng_state(self.rng_states[fetch])


def _can_stage(trainer: Any) -> bool:
    """Return whether the model is whole on each rank. Sharded saves need one shared directory."""
    kind = trainer.accelerator.distributed_type.name
    is_sharded = any(is_a(parameter, "DTensor") for parameter in trainer.model.parameters())
    return (kind == "NO" or kind.startswith("MULTI_")) and not is_sharded


def _batch_skipper(trainer: Any) -> tuple[object, str]:
    """Return the owner and name of the function with which the Trainer resumes within an epoch."""
    if hasattr(trainer, "get_resumed_dataloader"):  # from transformers 5.25 on
        return trainer, "get_resumed_dataloader"
    return sys.modules["transformers.trainer"], "skip_first_batches"


@cache
def _allow_loading_to_numbered_cpus() -> None:
    """Teach `torch.load` the device "cpu:0", to which transformers before 5.18 loads on CPUs."""

    def restore(storage: Any, location: str) -> Any:
        return storage if location.startswith("cpu:") else None

    torch.serialization.register_package(_AFTER_TORCHS_DEVICES, lambda _: None, restore)


def require_supported(trainer: Any) -> None:
    """Refuse a release of the Trainer, or a setting, with which the callback cannot work."""
    require_release("transformers", OLDEST_TRANSFORMERS)
    require_release("accelerate", OLDEST_ACCELERATE)
    require_attributes(trainer, *_TRAINER_ATTRIBUTES)
    require_attributes(*_batch_skipper(trainer))
    for setting, harm in _CONFLICTS.items():
        if getattr(trainer.args, setting, False):
            raise ResurgeError(f"{setting}=True would {harm}; drop it from TrainingArguments")
    kind = trainer_callback.ExportableState
    stateful = [c for c in trainer.callback_handler.callbacks if isinstance(c, kind)]
    if stateful and not trainer.args.restore_callback_states_from_checkpoint:
        raise ResurgeError(
            f"{type(stateful[0]).__name__} would start afresh after an interruption; "
            "give TrainingArguments restore_callback_states_from_checkpoint=True"
        )
