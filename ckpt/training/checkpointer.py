"""The Checkpointer, which is all of Resurge that a training script sees."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ckpt.diagnosis.errors import is_scripts_own
from ckpt.runs import identity
from ckpt.runs.current import config_or_defaults
from ckpt.store import directory as checkpoint_directory
from ckpt.store.failures import Failures
from ckpt.store.interval import Interval
from ckpt.store.manifest import Manifest
from ckpt.training import leaving, slot
from ckpt.training.agreement import Agreement, Wish
from ckpt.training.committer import Order
from ckpt.training.epochs import Epochs
from ckpt.training.finite import NotFinite
from ckpt.training.heartbeat import Heartbeat
from ckpt.training.home import Home, as_text
from ckpt.training.ranks import Absent, Ranks
from ckpt.training.restorer import Restorer
from ckpt.training.saver import Saver
from ckpt.training.schedule import Schedule
from ckpt.training.slot import Activity
from ckpt.training.state import TrainingState
from ckpt.training.tally import Tally
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED
from slurm_hooks.slurm.model import current_attempt

T = TypeVar("T")

# How long rank 0 waits in save() for a second rank, and a failing rank for a save in flight.
_ALONE_SECONDS = 30
_PARTING_SECONDS = 10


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
        for name, count in {
            "keep": keep,
            "keep_every": 1 if keep_every is None else keep_every,
        }.items():
            if type(count) is not int or count < 1:
                raise ResurgeError(f"{name}={count!r} must be a whole number from 1 up")
        if not (isinstance(flops_per_step, int | float) and 0 <= flops_per_step < math.inf):
            raise ResurgeError(f"flops_per_step={flops_per_step!r} must be a number from 0 up")
        if threading.current_thread() is not threading.main_thread():
            raise ResurgeError("make the Checkpointer in the main thread, where signals arrive")
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ResurgeError("call init_process_group() before making the Checkpointer")
        pace, site = Interval.parse(every), config_or_defaults()
        self._config = None if config is None else identity.flatten_config(config)
        self._allow_config_change = allow_config_change
        self._init_from = None if init_from is None else as_text("init_from", init_from)
        self._state = TrainingState(state)
        self._ranks = ranks = Ranks()
        self._heartbeat = Heartbeat(self._state.modules.values(), flops_per_step, ranks.size)
        self._heartbeat.await_launcher()
        mirror = None if mirror is None else as_text("mirror", mirror)
        self._home = Home(as_text("directory", directory), mirror, keep, ranks, site)
        self._schedule = Schedule(
            pace,
            keep_every or 0,
            site.checkpoint.gpu_hours_between_failures * 3600 / ranks.size,
            ranks.poll_seconds if ranks.size > 1 else 0,
        )
        self._tally = Tally(self._home, self._schedule)
        self._epochs = Epochs(self._state.objects.values())
        self._restorer = Restorer(self._state, self._epochs, ranks, self._home)
        self._saver = Saver(self._state, ranks, self._home, self._heartbeat, blocking=blocking)
        self._agreement = Agreement(
            ranks.connect("bids"), ranks.rank, ranks.size, ranks.poll_seconds
        )
        self._slot = slot.own_slot()
        self._old_handlers = leaving.listen()
        self._step = 0
        self._first_step: int | None = None  # None until it is known where the run goes on
        self._loss: Any = None
        self._put_off = Wish.NOTHING  # until the end of the epoch
        self._is_as_restored = self._is_inspecting = self._closed = False

    @property
    def run_id(self) -> str:
        """The same in every attempt of a run, and different for each task of an array."""
        return self._home.run_id

    @property
    def is_asked_to_leave(self) -> bool:
        """For cutting a long phase short. Ranks learn of it at different moments."""
        return bool(self._slot.signal or self._slot.leave)

    def restore(self, name: str | None = None) -> int:
        """Load the newest whole checkpoint. Return the number of finished steps, or 0.

        With a name, such as "best" or "step_2000", load that checkpoint, at any time.
        """
        self._require_open()
        if name is not None:
            return self._restore_named(name)
        if self._first_step is not None or self._is_inspecting:
            raise ResurgeError("call restore() once, before the first step() or save()")
        self._home.claim()
        step = self._restorer.newest(self._config, self._allow_config_change, self._buffers())
        self._slot.step = self._step = step or 0
        self._tally.has_checkpoint = self._is_as_restored = step is not None
        if step is None and self._init_from is not None:
            self._restorer.weights(self._init_from)
        self._begin()
        return self._step

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, from the epoch that the run was in. Restores, if need be."""
        self._restore_if_new()
        return self._epochs.epochs(count, lambda: self._act(Wish.NOTHING))

    def batches(self, loader: Iterable[T]) -> Iterator[tuple[int, T]]:
        """Like `enumerate(loader)`, from the batch after the last one that was trained on."""
        self._restore_if_new()
        return self._epochs.batches(loader)

    def step(self, loss: torch.Tensor | float | None = None) -> None:
        """End an iteration: save if a save is due and, if asked to leave, save and exit with 75.

        This never waits for the GPU. `loss` is only looked at by a save, which it stops if it is
        not finite and an optimizer has stepped on it.
        """
        self._require_ready()
        self._step = step = self._step + 1
        self._heartbeat.step(step)
        saver, schedule = self._saver, self._schedule
        loss = loss.detach() if isinstance(loss, torch.Tensor) else loss
        self._loss = loss if saver.updates.end_iteration() else None
        if step == self._first_step:
            self._home.note_training(step)
        if saver.job and saver.job.done():
            self._settle()
        wish, lead = Wish.NOTHING, 0
        if self.is_asked_to_leave:
            wish = Wish.LEAVE
        elif self._ranks.rank == 0 and not saver.job:
            wish, lead = schedule.wish(step, snapshots=saver.committer.snapshots_are_useful)
        agreed = self._agreement.after_step(wish, lead)
        is_due = schedule.is_save_step(step) or schedule.is_milestone(step)
        self._act(max(agreed, Wish.SAVE) if is_due else agreed)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Mark a long stretch without steps, so that it is no hang. One rank alone may do so."""
        self._slot.write("phase", str(name))
        with self._heartbeat.during(Activity.PHASE):
            yield

    def save(self, name: str | None = None) -> None:
        """Copy the state now, and write it in the background. One with a name is not rotated."""
        if name is not None:
            checkpoint_directory.check_name(name)
        self._require_company(f"save({name!r})")
        if name and self._is_inspecting:  # the run itself stays where it was
            self._home.claim()
        else:
            self._require_ready()
        if name is None and self._epochs.in_tail:
            self._put_off = max(self._put_off, Wish.SAVE)
        else:
            self._start(name=name)

    def wait(self) -> None:
        """Return when all saves are durable, or raise. A mirror that fails only warns."""
        self._settle()
        if not self._closed and (self._tally.owes_a_save or self._put_off >= Wish.SAVE):
            self._start()
        self._require_saved()

    def close(self) -> None:
        """Save the final state, unless it is as restored, and give USR1 and TERM back.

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
        return [*slot.node_buffers(), *self._saver.areas.buffers]

    def _restore_named(self, name: str) -> int:
        self._require_company(f"restore({name!r})")
        if self._first_step is not None and not (self._is_inspecting or self._is_as_restored):
            self._start()  # the state that is about to be replaced
            self._require_saved()
        with self._heartbeat.during(Activity.SAVING):
            self._step = self._restorer.named(name, self._buffers())
        if self._first_step is None:  # a script that only evaluates makes no steps to wait for
            self._slot.activity = Activity.UNKNOWN
        self._saver.unseal()
        self._loss, self._put_off = None, Wish.NOTHING
        self._tally.has_checkpoint = self._is_inspecting = True
        return self._step

    def _restore_if_new(self) -> None:
        if self._first_step is None and not self._is_inspecting:
            self.restore()

    def _begin(self) -> None:
        self._first_step, self._is_inspecting = self._step + 1, False
        self._slot.activity = Activity.TRAINING
        self._schedule.start(self._step)
        self._home.catch_up_mirror()
        if leaving.is_a_checkpointers(self._old_handlers[signal.SIGUSR1]):
            self._home.warn(
                "another Checkpointer is open, and only one will save before an interruption; "
                "give all the state to one"
            )

    def _require_open(self) -> None:
        if self._closed:
            raise ResurgeError("this Checkpointer is closed; make a new one")

    def _require_company(self, topic: str) -> None:
        """Scripts are in the habit of saving on rank 0 alone."""
        self._require_open()
        self._settle()
        self._ranks.decide(topic, lambda: None, lambda _: None, alone_seconds=_ALONE_SECONDS)

    def _require_ready(self) -> None:
        self._require_open()
        if self._first_step is not None and not self._is_inspecting:
            return
        if not self._is_inspecting:
            if self._init_from is not None:
                raise ResurgeError("call restore() first, which loads init_from= for a new run")
            self._ranks.first("the start of training", self._home.require_empty)
        self._home.claim()
        self._begin()

    def _act(self, wish: Wish) -> None:
        """A checkpoint from an epoch's tail would have to skip that tail, or run it twice."""
        self._put_off, self._is_as_restored = max(self._put_off, wish), False
        if not self._put_off or self._epochs.in_tail:
            return
        wish, self._put_off = self._put_off, Wish.NOTHING
        must_succeed = wish is Wish.LEAVE or self._schedule.is_milestone(self._step)
        self._start(is_durable=wish is not Wish.SNAPSHOT, must_succeed=must_succeed)
        if wish is Wish.LEAVE:
            self._leave()

    def _start(
        self, *, name: str | None = None, is_durable: bool = True, must_succeed: bool = True
    ) -> None:
        self._settle()
        manifest = Manifest(
            step=self._step,
            name=name,
            is_milestone=self._schedule.is_milestone(self._step),
            time=time.time(),
            world_size=self._ranks.size,
            run=self.run_id,
            array_task=identity.array_task(),
            attempt=current_attempt(),
            config=self._config,
            modules=list(self._state.modules),
        )
        extras = self._restorer.extras()
        self._saver.start(Order(manifest, extras, self._loss, is_durable, must_succeed))

    def _settle(self) -> None:
        try:
            outcome = self._saver.settle()
        except NotFinite as error:
            self._saver.unseal()  # the snapshot before was close to going wrong too
            self._count_failure(error)
            raise
        if outcome:
            self._tally.note(outcome, self._step)

    def _require_saved(self) -> None:
        self._settle()
        with self._heartbeat.during(Activity.PHASE if self._home.mirror else Activity.SAVING):
            self._home.await_mirror()
        self._tally.require_saved(self._step)

    def _count_failure(self, error: BaseException) -> None:
        is_ours = isinstance(error, ResurgeError)
        if (
            self._tally.has_checkpoint
            and self._home.writer.token
            and (isinstance(error, NotFinite) if is_ours else is_scripts_own(error))
        ):
            Failures(self._home.path).note(self._step, self._home.writer.token)

    def _leave(self) -> None:
        self._settle()
        is_saved = not self._tally.owes_a_save
        if is_saved:
            self._slot.activity = Activity.LEFT
        # Slurm may send TERM again, which must not turn the exit code into 143.
        self._old_handlers = dict.fromkeys(leaving.LEAVE_SIGNALS, signal.SIG_IGN)
        self._ranks.part()
        self._home.await_mirror()
        self._release(leave_to_launcher=not is_saved)
        raise SystemExit(EXIT_INTERRUPTED)

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._ranks.deadline = time.monotonic() + _PARTING_SECONDS
            try:
                with suppress(Exception):  # the script's own error is the one to show
                    self._settle()
                self._count_failure(error)
                self._part(error)
            finally:
                self._release(leave_to_launcher=True)
            return
        try:
            # A script that only looks at a checkpoint may hold just a part of the state.
            has_trained = not (self._is_inspecting or self._is_as_restored)
            if has_trained:
                self._require_ready()
                self._start()
            self._require_saved()
            if has_trained:
                Failures(self._home.path).forget_before(math.inf)
            self._ranks.part()
        except BaseException as failure:
            self._close(failure)
            raise
        self._release(leave_to_launcher=False)

    def _part(self, error: BaseException) -> None:
        """Our own errors reach all ranks through the store, which may end with rank 0."""
        if isinstance(error, ResurgeError) and not isinstance(error, Absent):
            with suppress(Absent, RuntimeError):
                self._ranks.part()

    def _release(self, *, leave_to_launcher: bool) -> None:
        self._closed = True
        leave_to_launcher &= self._saver.areas.outlive_us
        self._heartbeat.close()
        self._agreement.close()
        self._saver.close(leave_to_launcher=leave_to_launcher)
        self._home.close(leave_to_launcher=leave_to_launcher)
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
