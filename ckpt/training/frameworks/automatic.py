"""Gives an unchanged script's trainers Resurge's callback, under `resurge run --checkpoints`.

The callback saves into a subdirectory of its own. It resumes from a checkpoint that the framework
wrote if that is newer, as it is when the run began without Resurge.
"""

import functools
import inspect
import itertools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ckpt.ipc import WorkerActivity, own_status_block
from ckpt.storage import layouts
from ckpt.storage.directory import exists
from ckpt.storage.layouts import ExternalCheckpoint
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

_stages = itertools.count(1)  # a script may train several models, or one several times


def patch_huggingface(root: Path, module: ModuleType) -> None:
    """Wrap `Trainer.train` in `transformers.trainer`."""

    def train(call: Callable[..., Any], trainer: Any, arguments: dict[str, Any]) -> Any:
        from ckpt.training.frameworks.huggingface import HuggingFaceCallback, require_supported

        has_callback = _has(trainer.callback_handler.callbacks, HuggingFaceCallback)
        if has_callback or arguments.get("trial") is not None:
            return call()
        stage, parents = next(_stages), (root, Path(trainer.args.output_dir).resolve())

        def find_theirs() -> ExternalCheckpoint | None:
            found = _resumable(root, layouts.TRAINER, stage)
            return next((entry for entry in found if entry.path.parent in parents), None)

        callback = HuggingFaceCallback(layouts.callback_directory(root, stage))
        callback._checkpointer.find_theirs = find_theirs
        trainer.args.restore_callback_states_from_checkpoint = True
        if not _is_supported(require_supported, trainer):
            path = (theirs := find_theirs()) and str(theirs.path)
        else:
            path = callback.checkpoint_for(trainer)
        given = arguments.get("resume_from_checkpoint")
        if given is True and not module.get_last_checkpoint(trainer.args.output_dir):
            given = None  # the Trainer would raise at the first start
        arguments["resume_from_checkpoint"] = path or given
        try:
            return call()
        finally:
            trainer.pop_callback(callback)

    _wrap(module.Trainer, "train", train)


def patch_lightning(root: Path, module: ModuleType) -> None:
    """Wrap `Trainer.fit` in the trainer's module, under either of Lightning's names."""

    def fit(call: Callable[..., Any], trainer: Any, arguments: dict[str, Any]) -> Any:
        from ckpt.training.frameworks.lightning import LightningCallback, require_supported

        is_tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        if is_tuning or trainer.fast_dev_run or _has(trainer.callbacks, LightningCallback):
            return call()
        stage = next(_stages)

        def find_theirs() -> ExternalCheckpoint | None:
            # By time, since each start of the script logs to a new `version_<n>`.
            found = _resumable(root, layouts.LIGHTNING, stage)
            return max(found, key=lambda checkpoint: checkpoint.time, default=None)

        callback = LightningCallback(layouts.callback_directory(root, stage))
        callback._checkpointer.find_theirs = find_theirs
        if not _is_supported(require_supported, trainer):
            arguments["ckpt_path"] = (
                theirs.path if (theirs := find_theirs()) else arguments.get("ckpt_path")
            )
            return call()
        trainer.callbacks.insert(0, callback)
        try:
            return call()
        finally:
            trainer.callbacks.remove(callback)

    _wrap(module.Trainer, "fit", fit)


def _wrap(trainer_class: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method with `wrapper(call, trainer, arguments)`, which may change the arguments."""
    method, pid = getattr(trainer_class, name), os.getpid()

    @functools.wraps(method)
    def wrapped(trainer: Any, *arguments: Any, **options: Any) -> Any:
        is_main = os.getpid() == pid and threading.current_thread() is threading.main_thread()
        if not is_main or WorkerActivity(own_status_block().activity).has_checkpointer:
            return method(trainer, *arguments, **options)
        bound = inspect.signature(method).bind(trainer, *arguments, **options)
        return wrapper(lambda: method(*bound.args, **bound.kwargs), trainer, bound.arguments)

    setattr(trainer_class, name, wrapped)


def _has(callbacks: list[Any], kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in callbacks)


def _is_supported(require_supported: Callable[[Any], None], trainer: Any) -> bool:
    """Return whether the callback can work in this trainer, and warn if not."""
    try:
        require_supported(trainer)
    except ResurgeError as error:
        if os.environ.get("RANK") == "0":
            log.warning("THIS RUN WILL NOT SAVE BEFORE A PREEMPTION, since %s", error)
        return False
    return True


def _resumable(root: Path, layout: layouts.Layout, stage: int) -> list[ExternalCheckpoint]:
    """Return the framework's own checkpoints, unless they could be those of another stage."""
    if stage > 1 or exists(layouts.callback_directory(root, 2)):
        return []
    found = layouts.find_checkpoints(root, int(os.environ.get("WORLD_SIZE", 1)))
    complete = (checkpoint for checkpoint in found if not checkpoint.problem)
    return [c for c in complete if c.layout == layout.name and c.has_optimizer and c.step]
