"""The Checkpointer, which is all of Resurge that a training script sees."""

import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ckpt import ipc
from ckpt.ipc import WorkerPhase
from ckpt.runs import identity
from ckpt.storage import directory as checkpoint_directory
from ckpt.storage.commit import CrashLoopGuard
from ckpt.training.checkpoint_directory import as_text
from ckpt.training.collectives import SaveKind
from ckpt.training.data.resume import DataloaderResume
from ckpt.training.load.loader import CheckpointLoader
from ckpt.training.runtime import RankRuntime, RuntimeOptions
from ckpt.training.save.saver import Saver, SaveRequest
from ckpt.training.state.objects import TrainingState
from ckpt.training.state.tensors import Losses, NotFinite
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED

T = TypeVar("T")

# How long rank 0 waits in save() for a second rank.
_ALONE_SECONDS = 30


class Checkpointer:
    """Saves training state in the background and before an interruption, and restores it exactly.

    Make it after `init_process_group`. Every rank calls every method, in the same order.

    Args:
        directory: Where the checkpoints go, as `step_<n>/`. All nodes must see it. `{run}` in
            it stands for the run's id.
        state: Names mapped to modules, optimizers, anything else with `state_dict` and
            `load_state_dict`, or plain dicts. All are restored in place.
        every: Save after this many steps, after a duration such as "10m", or "auto".
        keep: How many checkpoints to keep.
        keep_every: Also save each multiple of this step, and keep it for good.
        blocking: Copy everything inside `step()`, for loops that change weights outside an
            optimizer's step.
        config: The run's settings. A checkpoint with other settings is refused.
        allow_config_change: Only warn about those.
        init_from: A checkpoint or a run's directory, whose weights a new run starts from.
        mirror: An fsspec URL that gets a copy of the checkpoints.
        flops_per_step: Of all ranks together. With it, `resurge run` reports the MFU.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: int | str = "auto",
        keep: int = 3,
        keep_every: int | None = None,
        blocking: bool = False,
        config: object = None,
        allow_config_change: bool = False,
        init_from: str | os.PathLike[str] | None = None,
        mirror: str | os.PathLike[str] | None = None,
        flops_per_step: float = 0,
    ) -> None:
        settings = RuntimeOptions.parse(directory, every, keep, keep_every)
        if not (isinstance(flops_per_step, int | float) and 0 <= flops_per_step < math.inf):
            raise ResurgeError(f"flops_per_step={flops_per_step!r} must be a number from 0 up")
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ResurgeError("call init_process_group() before making the Checkpointer")
        self._config = None if config is None else identity.flatten_config(config)
        self._allow_config_change = allow_config_change
        self._init_from = None if init_from is None else as_text("init_from", init_from)
        self._state = TrainingState(state)
        mirror = None if mirror is None else as_text("mirror", mirror)
        self._runtime = session = RankRuntime(
            settings, mirror=mirror, flops_per_step=flops_per_step
        )
        self._ranks, self._home, self._tally = session.ranks, session.directory, session.retries
        self._heartbeat = session.heartbeat
        self._heartbeat.watch(module.root for module in self._state.modules.values())
        self._saver = Saver(
            self._state, self._ranks, self._home, self._heartbeat, blocking=blocking
        )
        self._updates = updates = self._saver.updates
        self._dataloaders = DataloaderResume(self._state, updates.end_epoch)
        self._loader = CheckpointLoader(
            self._state, self._dataloaders, updates, self._ranks, self._home
        )
        self._losses = Losses()
        self._put_off = SaveKind.NOTHING  # until the state can be saved exactly
        self._is_as_restored = self._is_inspecting = False
        self._has_planned_for_updates = self._is_save_asked_for = False
        for key in self._state.iterators():
            self._home.warn(
                f"{key} is an iterator, which a restore replaces; read it from its dict after that"
            )

    @property
    def run_id(self) -> str:
        """The same in every attempt of a run, and different for each task of an array."""
        return self._home.run_id

    @property
    def is_asked_to_leave(self) -> bool:
        """For cutting a long phase short. Ranks learn of it at different moments."""
        return self._runtime.is_asked_to_leave

    def restore(self, name: str | None = None) -> int:
        """Load the newest whole checkpoint. Return the number of finished steps, or 0.

        With a name, such as "best" or "step_2000", load that checkpoint, at any time.
        """
        self._require_open()
        if name is not None:
            return self._restore_named(name)
        if self._runtime.first_step is not None or self._is_inspecting:
            raise ResurgeError("call restore() once, before the first step() or save()")
        self._runtime.acquire_lease(self._leave)
        self._state.note_start()
        step = self._loader.newest(self._config, self._allow_config_change, self._buffers())
        self._runtime.step = step or 0
        self._tally.has_checkpoint = self._is_as_restored = step is not None
        if step is None and self._init_from is not None:
            self._loader.weights(self._init_from)
        if self._loader.share_bytes:
            self._saver.reserve(self._loader.share_bytes)
        self._begin()
        return self._runtime.step

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, from the epoch that the run was in. Restores, if need be."""
        self._restore_if_new()
        return self._dataloaders.epochs(count, lambda: self._act(SaveKind.NOTHING))

    def batches(self, loader: Iterable[T]) -> Iterator[tuple[int, T]]:
        """Like `enumerate(loader)`, from the batch after the last one that was trained on."""
        self._restore_if_new()
        return self._dataloaders.batches(loader)

    def step(self, loss: torch.Tensor | float | None = None) -> None:
        """End an iteration: save if a save is due and, if asked to leave, save and exit with 75.

        Call it last in the iteration. It waits for the GPU only to leave, for a milestone, or for
        a save that comes before the ranks have compared their tensors. `loss` stops a save if it
        is not finite and an optimizer has stepped on it.
        """
        self._require_ready()
        session, saver, updates = self._runtime, self._saver, self._updates
        session.reach(session.step + 1)
        session.check_handlers()
        self._losses.note(session.step, loss, is_applied=updates.end_iteration())
        for warning in updates.order.end_iteration():
            self._home.warn(warning)
        if saver.job and saver.job.done():
            self._settle()
        wish = session.agree(
            is_saving=bool(saver.job),
            snapshots=saver.committer.snapshots_are_useful and not saver.areas.growing,
            # The optimizers' state has its full size only after their first step.
            prepares=updates.ended_with_update and not self._has_planned_for_updates,
        )
        self._is_as_restored = self._dataloaders.awaits_step = False
        if wish or self._put_off:
            self._act(wish)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Mark a long stretch without steps, so that it is no hang. One rank alone may do so."""
        ipc.own_status_block().write("phase", str(name))
        with self._heartbeat.during(WorkerPhase.PHASE):
            yield

    def save(self, name: str | None = None) -> None:
        """Copy the state now, and write it in the background. One with a name is not rotated."""
        if name is not None:
            checkpoint_directory.check_name(name)
        self._require_company(f"save({name!r})")
        if name and self._is_inspecting:  # the run itself stays where it was
            self._runtime.acquire_lease(self._leave)
        else:
            self._require_ready()
        if name is None and (self._dataloaders.in_tail or self._holds_gradients()):
            self._put_off, self._is_save_asked_for = max(self._put_off, SaveKind.SAVE), True
        else:
            self._start(name=name)

    def wait(self) -> None:
        """Return when all saves are durable, or raise. A mirror that fails only warns."""
        self._settle()
        is_put_off = self._put_off >= SaveKind.SAVE and (
            self._is_save_asked_for or self._dataloaders.in_tail
        )
        if not self._runtime.is_closed and (self._tally.has_failed_save or is_put_off):
            self._start()
        self._require_saved()

    def close(self) -> None:
        """Save the final state, unless it is as restored, and give USR1 and TERM back.

        On a full disk it waits for room, for up to a quarter of an hour.

        While an exception is being handled, as in `finally`, this does not save: the state may be
        half way through a step, and the other ranks gone.
        """
        self._close(sys.exc_info()[1])

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)

    def _buffers(self) -> list[Any]:
        return [*ipc.node_buffers(), *self._saver.areas.buffers]

    def _restore_named(self, name: str) -> int:
        self._require_company(f"restore({name!r})")
        has_begun = self._runtime.first_step is not None
        if has_begun and not (self._is_inspecting or self._is_as_restored):
            self._start()  # the state that is about to be replaced
            self._require_saved()
        with self._heartbeat.during(WorkerPhase.SAVING):
            self._runtime.step = self._loader.named(name, self._buffers())
        if not has_begun:  # a script that only evaluates makes no steps to wait for
            ipc.own_status_block().activity = WorkerPhase.UNKNOWN
        self._saver.unseal()
        self._losses, self._put_off = Losses(), SaveKind.NOTHING
        self._tally.has_checkpoint = self._is_inspecting = True
        return self._runtime.step

    def _restore_if_new(self) -> None:
        if self._runtime.first_step is None and not self._is_inspecting:
            self.restore()

    def _begin(self) -> None:
        self._is_inspecting = False
        self._runtime.begin()

    def _require_open(self) -> None:
        if self._runtime.is_closed:
            raise ResurgeError("this Checkpointer is closed; make a new one")

    def _require_company(self, topic: str) -> None:
        """Scripts are in the habit of saving on rank 0 alone."""
        self._require_open()
        self._settle()
        self._ranks.decide(topic, lambda: None, lambda _: None, alone_seconds=_ALONE_SECONDS)

    def _require_ready(self) -> None:
        self._require_open()
        if self._runtime.first_step is not None and not self._is_inspecting:
            return
        if not self._is_inspecting:
            if self._init_from is not None:
                raise ResurgeError("call restore() first, which loads init_from= for a new run")
            self._ranks.first("the start of training", self._home.require_empty)
        self._runtime.acquire_lease(self._leave)
        self._begin()

    def _act(self, wish: SaveKind) -> None:
        """A checkpoint from an epoch's tail would have to skip that tail, or run it twice."""
        self._put_off, self._is_as_restored = max(self._put_off, wish), False
        if not self._put_off or self._dataloaders.in_tail:
            return
        is_milestone = self._runtime.schedule.is_milestone(self._runtime.step)
        if not is_milestone and self._holds_gradients():
            return
        wish, self._put_off, self._is_save_asked_for = self._put_off, SaveKind.NOTHING, False
        self._has_planned_for_updates |= self._updates.ended_with_update or wish is SaveKind.PREPARE
        if wish is SaveKind.PREPARE or (wish is SaveKind.SNAPSHOT and not self._is_planned()):
            self._settle()
            self._saver.prepare(self._loader.extras())
            return
        must_succeed = wish is SaveKind.EXIT or is_milestone
        self._start(is_durable=wish is not SaveKind.SNAPSHOT, must_succeed=must_succeed)
        if wish is SaveKind.EXIT:
            self._leave()

    def _is_planned(self) -> bool:
        self._settle()  # or ranks could differ in how far the plan has got
        return self._saver.has_plan

    def _holds_gradients(self) -> bool:
        """FSDP has no way to take back gradients that it has not reduced."""
        modules = self._state.modules.values()
        # What is left after a full update is never applied, and must not hold up saves for good.
        return not self._updates.have_all_stepped() and any(
            m.fsdp.holds_gradients() for m in modules
        )

    def _start(
        self, *, name: str | None = None, is_durable: bool = True, must_succeed: bool = True
    ) -> None:
        self._settle()
        modules = list(self._state.modules)
        manifest = self._runtime.manifest(name=name, config=self._config, modules=modules)
        order, has_updated = self._updates.order, self._updates.has_updated
        if (has_updated or self._dataloaders.awaits_step) and not self._dataloaders.in_tail:
            for warning in order.note_save_before_step(manifest.label, has_updated=has_updated):
                self._home.warn(warning)
        if must_succeed and self._holds_gradients():
            self._home.warn(
                f"{manifest.label} lacks the gradients that FSDP has not reduced yet, so a run "
                "that resumes from it drops those micro-batches; save after an optimizer's step"
            )
        losses, self._losses = self._losses, Losses()
        self._saver.start(
            SaveRequest(manifest, self._loader.extras(), losses, is_durable, must_succeed)
        )

    def _settle(self) -> None:
        try:
            outcome = self._saver.settle()
        except NotFinite as error:
            self._saver.unseal()  # the snapshot before was close to going wrong too
            self._runtime.count_failure(error)
            raise
        if outcome:
            self._tally.note(outcome, self._runtime.step)

    def _save_and_settle(self) -> None:
        self._start()
        self._settle()

    def _require_saved(self) -> None:
        self._settle()
        with self._heartbeat.during(WorkerPhase.PHASE if self._home.mirror else WorkerPhase.SAVING):
            self._home.await_mirror()
        self._tally.require_saved(self._runtime.step)

    def _leave(self) -> None:
        self._settle()
        self._runtime.leave()
        self._release(leave_to_launcher=self._tally.has_failed_save)
        raise SystemExit(EXIT_INTERRUPTED)

    def _close(self, error: BaseException | None) -> None:
        if self._runtime.is_closed:
            return
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            try:
                self._runtime.fail(error, self._settle)
            finally:
                self._release(leave_to_launcher=True)
            return
        try:
            # A script that only looks at a checkpoint may hold just a part of the state.
            has_trained = not (self._is_inspecting or self._is_as_restored)
            if has_trained:
                self._require_ready()
                self._runtime.insist_on(self._save_and_settle, self._leave)
            self._require_saved()
            if has_trained:
                CrashLoopGuard(self._home.path).forget_before(math.inf)
            self._home.disown()
            self._ranks.exit_barrier()
        except BaseException as failure:
            self._close(failure)
            raise
        self._release(leave_to_launcher=False)

    def _release(self, *, leave_to_launcher: bool) -> None:
        leave_to_launcher &= self._saver.areas.outlive_us
        stop = partial(self._saver.close, leave_to_launcher=leave_to_launcher)
        self._runtime.close(leave_to_launcher=leave_to_launcher, stop_saving=stop)
