"""The callback for the Hugging Face Trainer.

It saves at the beginning of a step or an epoch. The step before has then had its evaluation, and
those are the two places at which the Trainer puts the random streams back when it resumes.
"""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ckpt.training.keeper import Keeper, overridden
from ckpt.training.session import Settings
from slurm_hooks.core.errors import ResurgeError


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
        self._until_the_end = ExitStack()

    @property
    def run_id(self) -> str:
        """The same in every attempt of a run, and different for each task of an array."""
        return self._keeper.run_id

    def checkpoint_for(self, trainer: Any) -> str | None:
        """The newest whole checkpoint, or None for a new run. Call it on every rank."""
        if trainer.args.enable_jit_checkpoint:
            raise ResurgeError(
                "enable_jit_checkpoint=True would answer TERM in the callback's place; drop it"
            )
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        self._trainer, folder = trainer, self._keeper.open()
        return str(folder) if folder else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._keeper.is_open:
            raise ResurgeError(
                "this run would start over after an interruption; call "
                "trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))"
            )
        self._keeper.begin(state.global_step, self._trainer.model, self._write)
        self._keeper.pause("the start of training")
        if state.global_step >= state.max_steps:  # the Trainer would take one step more
            self._until_the_end.enter_context(overridden(self._trainer, _run_epoch=_do_nothing))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keeper.reach(state.global_step)
        self._keeper.pause("the start of an epoch")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keeper.reach(state.global_step)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keeper.go_on()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_evaluate or control.should_save:
            self._keeper.pause("evaluation" if control.should_evaluate else "the Trainer's save")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keeper.pause("evaluation")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            self._keeper.reach(state.global_step, is_last=True)
        self._keeper.pause("the end of an epoch")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._until_the_end.close()
        self._keeper.finish()

    def _write(self, folder: Path) -> None:
        """None of the settings for the Trainer's own saves applies to this one."""
        trainer, args = self._trainer, self._trainer.args
        with overridden(
            args,
            output_dir=str(folder),
            save_strategy=type(args.save_strategy).NO,  # or it might become "the best"
            save_only_model=False,
            save_total_limit=None,
            save_on_each_node=False,
            push_to_hub=False,
        ):
            trainer._save_checkpoint(trainer.model_wrapped, None)


def _move_up(folder: Path) -> None:
    """The Trainer insists on a subfolder `checkpoint-<step>`."""
    (inner,) = folder.glob("checkpoint-*")
    for path in list(inner.iterdir()):
        path.rename(folder / path.name)
    inner.rmdir()


def _do_nothing(**_: Any) -> None:
    pass
