"""Defines the Checkpointer, which is all of Resurge that a plain training script sees.

It ties together a `CheckpointRuntime` (when to save and exit), a `Saver` and a `CheckpointLoader`.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from ckpt.ipc import WorkerActivity, own_status_block
from ckpt.runs import identity
from ckpt.storage.directory import check_name
from ckpt.storage.save_interval import Interval, SaveKind
from ckpt.training.checkpoint_runtime import CheckpointRuntime, RuntimeOptions, parse_path
from ckpt.training.data import skips
from ckpt.training.data.resume import DataloaderResume
from ckpt.training.load.loader import CheckpointLoader
from ckpt.training.load.rollback import ScriptRollback
from ckpt.training.runtime import RankState, check_flops, check_total_steps, require_process_group
from ckpt.training.save.saver import Saver
from ckpt.training.spikes.replay import SpikeReplay
from ckpt.training.state.objects import TrainingState
from slurm_hooks.core.errors import ResurgeError

T = TypeVar("T")

_MAX_SKIP_QUESTIONS = 1000
_ALONE_SECONDS = 30  # how long rank 0 waits in save() or restore(name) for a second rank


class Checkpointer:
    """Saves training state in the background and before an interruption, and restores it exactly.

    Create it after `init_process_group`. Every rank calls every method, in the same order.

    Args:
        directory: Where the checkpoints go, as `step_<n>/`. All nodes must see it. `{run}` in
            it stands for the run's id.
        state: Names mapped to modules, optimizers, anything else with `state_dict` and
            `load_state_dict`, or plain dicts. All are restored in place.
        every: Save after this many steps, after a duration such as "10m", or "auto".
        snapshot_every: The same for snapshots in memory, which `resurge run` restarts from.
        keep: How many checkpoints to keep.
        keep_every: Also save each multiple of this step, and never delete it.
        blocking: Copy everything inside `step()`, for loops that change weights outside an
            optimizer's step.
        config: The run's settings. A checkpoint with other settings is refused.
        allow_config_change: Only warn about those, and about new entries in `state`.
        init_from: A checkpoint or a run's directory, whose weights a new run starts from.
        mirror: An fsspec URL that gets a copy of the checkpoints.
        on_spike: What follows a loss spike: "warn", or "skip", which goes back, replays it, and
            leaves out the batch that caused it. Both need `step(loss)`.
        total_steps: The step at which training ends. With it, `resurge status` shows an ETA.
        flops_per_step: The FLOPs of all ranks together. With it, `resurge run` reports the MFU.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: int | str = "auto",
        snapshot_every: int | str = "auto",
        keep: int = 3,
        keep_every: int | None = None,
        blocking: bool = False,
        config: object = None,
        allow_config_change: bool = False,
        init_from: str | os.PathLike[str] | None = None,
        mirror: str | os.PathLike[str] | None = None,
        on_spike: Literal["warn", "skip"] = "warn",
        total_steps: int | None = None,
        flops_per_step: float = 0,
    ) -> None:
        options = RuntimeOptions.parse(directory, every, keep, keep_every)
        snapshot_interval = Interval.parse(snapshot_every, "snapshot_every")
        check_flops(flops_per_step)
        check_total_steps(total_steps)
        if on_spike not in ("warn", "skip"):
            raise ResurgeError(f'on_spike={on_spike!r} must be "warn" or "skip"')
        require_process_group("Checkpointer")
        flat_config = None if config is None else identity.flatten_config(config)
        self._init_from = None if init_from is None else parse_path("init_from", init_from)
        self._objects = objects = TrainingState(state)
        mirror = None if mirror is None else parse_path("mirror", mirror)
        self._runtime = runtime = CheckpointRuntime(
            options, mirror=mirror, flops_per_step=flops_per_step
        )
        own_status_block().is_observed = False
        runtime.pace_snapshots(snapshot_interval)
        runtime.heartbeat.expect_steps(total_steps)
        runtime.heartbeat.watch(module.root for module in objects.modules.values())
        self._data = DataloaderResume(
            objects,
            lambda: self._optimizer_hook.end_epoch(),
            lambda: runtime.spikes.skip_list.offset(runtime.step + 1),
        )
        self._saver = runtime.backend = Saver(runtime, objects, self._data, flat_config, blocking)
        self._optimizer_hook = self._saver.optimizer_hook
        self._replay = SpikeReplay(runtime, self._saver, objects) if on_spike == "skip" else None
        runtime.spikes = self._replay or runtime.spikes
        skips.current = runtime.spikes.skip_list
        self._skip_questions = 0  # since the last step
        self._loader = CheckpointLoader(
            runtime, objects, self._data, self._optimizer_hook, flat_config, allow_config_change
        )
        self._deferred = SaveKind.NOTHING  # until the state can be saved exactly
        self._is_deferred_explicit = False  # whether the script asked for it, with save()
        self._has_planned_optimizer_state = False
        self._rollback = ScriptRollback(runtime, flat_config)
        for key in objects.iterators():
            runtime.reporter.warn(
                f"{key} is an iterator, which a restore replaces; read it from its dict after that"
            )

    @property
    def run_id(self) -> str:
        """Return an id that is the same in every attempt, and differs between an array's tasks."""
        return self._runtime.directory.run_id

    @property
    def is_asked_to_leave(self) -> bool:
        """Return whether the job must save and exit soon. Ranks learn it at different moments."""
        return self._runtime.is_exit_requested

    @property
    def should_skip(self) -> bool:
        """Return whether the next step's batch is one to leave out. Call `step()` all the same."""
        skip_list, step = self._runtime.spikes.skip_list, self._runtime.step + 1
        skip_list.can_idle = True
        if not (skip_list.skips and skip_list.is_idle(step)):
            self._skip_questions = 0
            return False
        self._skip_questions += 1
        if self._skip_questions > _MAX_SKIP_QUESTIONS:
            raise ResurgeError(f"step {step} is left out; call step() to end it all the same")
        return True

    def restore(self, name: str | None = None) -> int:
        """Load the newest valid checkpoint. Return the number of finished steps, or 0.

        With a name, such as "best" or "step_2000", load that checkpoint, at any time. If training
        begins from there, the run goes back once: in later starts, the call resumes as without it.
        """
        self._require_open()
        if name is not None:
            return self._restore_named(name)
        if self._runtime.state is not RankState.NEW:
            raise ResurgeError("call restore() once, before the first step() or save()")
        return self._resume()

    def epochs(self, count: int) -> Iterator[int]:
        """Iterate like `range(count)`, from the epoch that the run was in. Restore if need be."""
        self._restore_if_new()
        return self._data.epochs(count, self._on_epoch_boundary)

    def batches(self, loader: Iterable[T]) -> Iterator[tuple[int, T]]:
        """Iterate like `enumerate(loader)`, from the batch after the last one trained on."""
        self._restore_if_new()
        return self._data.batches(loader)

    def step(self, loss: torch.Tensor | float | None = None) -> None:
        """End an iteration: save if a save is due and, if asked to exit, save and exit with 75.

        Call it last in the iteration. It waits for the GPU only to exit, for a milestone, or for
        a save that comes before the ranks have compared their tensors. `loss` is watched for
        spikes, and stops a save if it is not finite and an optimizer has stepped on it.
        """
        runtime, saver, hook = self._runtime, self._saver, self._optimizer_hook
        if runtime.state is not RankState.TRAINING:
            self._ensure_begun()
        runtime.on_step(runtime.step + 1, loss)
        runtime.check_signal_handlers()
        hook.end_iteration()
        if self._replay:
            self._replay.gradients.end_step(runtime.step)
        if saver.job and saver.job.done():
            saver.wait_for_save()
        # Snapshots at every step may leave no gap, and must not keep a save from falling due.
        is_in_the_way = saver.is_job_durable or not runtime.schedule.pace.every.steps
        action = runtime.next_action(
            is_saving=bool(saver.job) and is_in_the_way,
            can_snapshot=saver.can_snapshot(),
            # The optimizers' state has its full size only after their first step.
            needs_plan=hook.ended_with_update and not self._has_planned_optimizer_state,
        )
        self._data.awaits_step = False
        if self._replay and self._replay.is_restart_point(runtime.step):
            action = max(action, SaveKind.SNAPSHOT)
        if action or self._deferred:
            self._run_or_defer(action)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Mark a long stretch without steps, so that it is not a hang. One rank alone may do so."""
        return self._runtime.heartbeat.phase(str(name))

    def save(self, name: str | None = None) -> None:
        """Copy the state now, and write it in the background. One with a name is not rotated."""
        if name is not None:
            check_name(name)
        self._require_all_ranks(f"save({name!r})")
        if name and self._runtime.state is RankState.INSPECTING:  # the run stays where it was
            self._runtime.acquire_lease()
        else:
            self._ensure_begun()
        if name is None and (self._data.is_at_epoch_end or self._saver.would_drop_gradients()):
            self._deferred, self._is_deferred_explicit = max(self._deferred, SaveKind.SAVE), True
        else:
            self._saver.start(name=name)

    def wait(self) -> None:
        """Return when all saves are durable, or raise. A mirror that fails only warns."""
        runtime = self._runtime
        self._saver.wait_for_save()
        is_due = self._deferred >= SaveKind.SAVE and (
            self._is_deferred_explicit or self._data.is_at_epoch_end
        )
        if runtime.state is not RankState.CLOSED and (runtime.retries.has_failed_save or is_due):
            self._saver.start()
        runtime.require_saved()

    def close(self) -> None:
        """Save the final state, unless it is as restored, and give USR1 and TERM back.

        It does not save while an exception is being handled, as in `finally`: the state may be half
        way through a step, and the other ranks gone. On a full disk it waits for up to 15 minutes.
        """
        self._runtime.end(sys.exc_info()[1], self._finish_saves)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._runtime.end(error, self._finish_saves)

    def _resume(self) -> int:
        runtime, loader = self._runtime, self._loader
        if runtime.state is RankState.NEW:
            self._objects.record_initial_state()
        if (step := loader.load_snapshot()) is not None:
            runtime.on_restored(step, RankState.TRAINING)  # so that close() saves it
        else:
            runtime.acquire_lease()
            if (step := loader.load_newest()) is not None:
                runtime.on_restored(step)
            elif self._init_from is not None:
                loader.load_initial_weights(Path(self._init_from))
        if loader.local_bytes:
            self._saver.reserve(loader.local_bytes)
        self._begin_training()
        self._rollback.on_restored(None)
        return runtime.step

    def _restore_named(self, name: str) -> int:
        runtime = self._runtime
        self._require_all_ranks(f"restore({name!r})")
        if self._rollback.is_done(name):
            has_resumed = runtime.state in (RankState.RESTORED, RankState.TRAINING)
            return runtime.step if has_resumed else self._resume()
        if runtime.state is RankState.TRAINING:
            self._saver.start()  # the state that is about to be replaced
            runtime.require_saved()
        with runtime.heartbeat.during(WorkerActivity.SAVING):
            step = self._loader.load_named(name)
        if runtime.state is RankState.NEW:  # a script that only evaluates makes no steps to watch
            own_status_block().activity = WorkerActivity.UNKNOWN
        self._saver.discard_unsaved()
        self._deferred = SaveKind.NOTHING
        runtime.on_restored(step, RankState.INSPECTING)
        self._rollback.on_restored(name)
        if self._replay and self._rollback.is_repeated():  # a batch is fetched before step()
            self._replay.resume(step, is_from_memory=False)
        return step

    def _restore_if_new(self) -> None:
        if self._runtime.state is RankState.NEW:
            self.restore()

    def _require_open(self) -> None:
        if self._runtime.state is RankState.CLOSED:
            raise ResurgeError("this Checkpointer is closed; make a new one")

    def _require_all_ranks(self, op_name: str) -> None:
        """Raise instead of hanging if only rank 0 makes this call, as is many scripts' habit."""
        self._require_open()
        self._saver.wait_for_save()
        ranks = self._runtime.collectives
        ranks.gather_broadcast(op_name, lambda: None, lambda _: None, alone_seconds=_ALONE_SECONDS)

    def _ensure_begun(self) -> None:
        """Begin training, if the script has not called restore(), or has last given it a name."""
        self._require_open()
        runtime = self._runtime
        if runtime.state is RankState.NEW:
            if self._init_from is not None:
                raise ResurgeError("call restore() first, which loads init_from= for a new run")
            runtime.directory.require_empty()
        if runtime.state in (RankState.NEW, RankState.INSPECTING):
            runtime.acquire_lease()
            self._rollback.on_training()
            self._begin_training()
            if self._rollback.needs_save:
                runtime.schedule.due_in(0, is_durable=True)

    def _begin_training(self) -> None:
        runtime = self._runtime
        if self._replay:
            self._replay.resume(runtime.step, is_from_memory=runtime.state is RankState.TRAINING)
        runtime.begin_training()

    def _on_epoch_boundary(self) -> None:
        if self._runtime.state is RankState.RESTORED:
            self._runtime.transition(RankState.TRAINING)
        self._run_or_defer(SaveKind.NOTHING)

    def _run_or_defer(self, action: SaveKind) -> None:
        """Do what the ranks have agreed on, as soon as a resume from here would be exact."""
        runtime, saver = self._runtime, self._saver
        action = self._deferred = max(self._deferred, action)
        # After an epoch's last batch, a resume would skip the rest of that epoch, or run it twice.
        if not action or self._data.is_at_epoch_end:
            return
        is_milestone = runtime.schedule.is_milestone(runtime.step)
        if not is_milestone and saver.would_drop_gradients():
            return
        is_in_doubt = self._replay and self._replay.may_be_undone(runtime.step)
        if is_in_doubt and not is_milestone and action is not SaveKind.EXIT:
            return
        if action is SaveKind.EXIT:
            runtime.losses.drain()  # so that the checkpoint knows of a spike in the last steps
        self._deferred, self._is_deferred_explicit = SaveKind.NOTHING, False
        if self._optimizer_hook.ended_with_update or action is SaveKind.PREPARE:
            self._has_planned_optimizer_state = True
        if action is SaveKind.SNAPSHOT and not saver.is_worth_a_snapshot():
            return
        if action is SaveKind.PREPARE or (action is SaveKind.SNAPSHOT and not saver.has_plan()):
            saver.prepare()
            return
        must_succeed = action is SaveKind.EXIT or is_milestone
        saver.start(is_durable=action is not SaveKind.SNAPSHOT, must_succeed=must_succeed)
        if action is SaveKind.EXIT:
            runtime.exit_after_save()

    def _finish_saves(self) -> None:
        runtime = self._runtime
        # A script that only looks at a checkpoint may hold just a part of the state.
        if runtime.state in (RankState.RESTORED, RankState.INSPECTING):
            runtime.require_saved()
            return
        self._ensure_begun()
        if self._replay:
            self._replay.review(runtime.step)  # of the last few steps
        runtime.save_final()
        if self._replay:
            self._replay.delete_journal()
