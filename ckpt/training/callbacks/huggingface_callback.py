"""The callback for the Hugging Face Trainer.

It saves at the beginning of a step or an epoch. The step before has then had its evaluation, and
those are the two places at which the Trainer puts the random streams back when it resumes.
"""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from ckpt.training.callbacks.huggingface_position import Position
from ckpt.training.callbacks.keeper import Keeper
from ckpt.training.callbacks.overrides import Overrides
from ckpt.training.session import Settings
from slurm_hooks.core.errors import ResurgeError

_CONFLICTS = {
    "enable_jit_checkpoint": "answer TERM in the callback's place",
    "ignore_data_skip": "train on the same batches again after each interruption",
    "auto_find_batch_size": "go back behind the callback's checkpoints when memory runs out",
}


class HuggingFaceCallback(TrainerCallback):  # type: ignore[misc]
    """Saves on a schedule and before an interruption, and finds the checkpoint to resume from.

        callback = HuggingFaceCallback("runs/gpt")
        trainer = Trainer(..., callbacks=[callback])
        trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))

    The arguments are the Checkpointer's. The Trainer's own saves go on beside these, as before.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | str = "auto",
        keep: int = 3,
        keep_every: int | None = None,
    ) -> None:
        settings = Settings.parse(directory, every, keep, keep_every)
        self._keeper = Keeper(settings, "transformers", _move_up)
        self._trainer: Any = None
        self._overrides = Overrides()

    @property
    def run_id(self) -> str:
        """The same in every attempt of a run, and different for each task of an array."""
        return self._keeper.run_id

    def checkpoint_for(self, trainer: Any) -> str | None:
        """The newest whole checkpoint, or None for a new run. Call it on every rank."""
        _refuse_conflicts(trainer)
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        self._trainer, overrides = trainer, self._overrides
        self._position = Position(trainer.args, self._keeper.beat)
        overrides.close()
        overrides.wrap(trainer, "_inner_training_loop", self._train)
        overrides.wrap(trainer, "get_resumed_dataloader", self._position.skip)
        overrides.wrap(trainer, "get_batch_samples", self._position.fetch)
        if not (folder := self._keeper.open()):
            return None
        self._position.streams = pickle.loads(self._keeper.own_file(folder).read_bytes())
        return str(folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._keeper.is_open:
            raise ResurgeError(
                "this run would start over after an interruption; call "
                "trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))"
            )
        self._keeper.begin(state.global_step, self._trainer.model, self._write)
        if state.global_step >= state.max_steps:  # the Trainer would take one step more
            self._overrides.wrap(self._trainer, "_run_epoch", lambda *_, **__: None)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keeper.reach(state.global_step)
        self._keeper.pause("the start of an epoch")
        self._position.begin_epoch()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keeper.reach(state.global_step)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keeper.beat()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_evaluate or control.should_save:
            self._keeper.pause("evaluation" if control.should_evaluate else "the Trainer's save")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keeper.pause("evaluation")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            self._keeper.reach(state.global_step, is_last=True)
        self._keeper.pause("the end of an epoch")

    def _train(self, train: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The Trainer has no hook for an exception."""
        with self._overrides, self._keeper.closing_on_error():
            result = train(*arguments, **options)
        self._keeper.finish()
        return result

    def _write(self, folder: Path) -> None:
        """None of the settings for the Trainer's own saves applies to this one."""
        trainer, args = self._trainer, self._trainer.args
        with Overrides() as overrides:
            overrides.set(
                args,
                output_dir=str(folder),
                save_strategy=type(args.save_strategy).NO,  # or it might become "the best"
                save_only_model=False,
                save_total_limit=None,
                save_on_each_node=False,
                push_to_hub=False,
            )
            trainer._save_checkpoint(trainer.model_wrapped, None)
        self._keeper.own_file(folder).write_bytes(pickle.dumps(self._position.streams))


def _refuse_conflicts(trainer: Any) -> None:
    for setting, harm in _CONFLICTS.items():
        if getattr(trainer.args, setting, False):
            raise ResurgeError(f"{setting}=True would {harm}; drop it from TrainingArguments")
    stateful = [c for c in trainer.callback_handler.callbacks if isinstance(c, ExportableState)]
    if stateful and not trainer.args.restore_callback_states_from_checkpoint:
        raise ResurgeError(
            f"{type(stateful[0]).__name__} would start afresh after an interruption; "
            "give TrainingArguments restore_callback_states_from_checkpoint=True"
        )


def _move_up(folder: Path) -> None:
    """The Trainer insists on a subfolder `checkpoint-<step>`."""
    (inner,) = folder.glob("checkpoint-*")
    for path in list(inner.iterdir()):
        path.rename(folder / path.name)
    inner.rmdir()
