"""Runs one rank's lifecycle, under the Checkpointer, the framework callbacks and the Monitor alike.

It reports steps, agrees with the other ranks on when to save, and exits on request.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from numbers import Integral
from typing import NoReturn

import torch.distributed as dist

from ckpt.ipc import (
    WARNING_SIGNAL,
    WorkerActivity,
    install_signal_handlers,
    is_checkpointer_handler,
    own_status_block,
)
from ckpt.runs import slurm_task
from ckpt.runs.job_context import config_or_defaults
from ckpt.storage.save_interval import Interval, SaveKind, SaveSchedule
from ckpt.training.collectives import CollectiveError, StoreCollectives
from ckpt.training.consensus import SaveStepConsensus, vote_seconds
from ckpt.training.heartbeat import Heartbeat, WorkerReporter
from ckpt.training.spikes.losses import LossReader
from ckpt.training.spikes.watch import SpikeWatch
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED

_ABORT_SECONDS = 10  # how long a failing rank waits for the others
_SETUP_STEPS = 3  # in which libraries start, and may replace signal handlers


class RankState(Enum):
    """Says where a Checkpointer, a callback or a Monitor is in its lifecycle."""

    NEW = auto()  # nothing is restored or trained yet
    RESTORED = auto()  # nothing is trained since restore(), so close() saves nothing
    TRAINING = auto()  # the state may have changed, so close() saves it
    INSPECTING = auto()  # restore(name) has loaded a checkpoint that close() must not save
    CLOSED = auto()


_TRANSITIONS = {
    RankState.NEW: {RankState.RESTORED, RankState.TRAINING, RankState.INSPECTING, RankState.CLOSED},
    RankState.RESTORED: {RankState.TRAINING, RankState.INSPECTING, RankState.CLOSED},
    RankState.TRAINING: {RankState.INSPECTING, RankState.CLOSED},
    RankState.INSPECTING: {RankState.RESTORED, RankState.TRAINING, RankState.CLOSED},
    RankState.CLOSED: set(),
}


class RankRuntime:
    """Holds one rank's part in a run. Collective: every rank must construct it.

    Until it is closed, USR1 and TERM ask it to save and exit. It belongs to the main thread.
    """

    def __init__(self, every: Interval, keep_every: int = 0, flops_per_step: float = 0) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ResurgeError("train in the main thread, where signals arrive")
        self._config = config = config_or_defaults()
        self.collectives = ranks = StoreCollectives()
        self._status = own_status_block()
        self._status.activity, self._status.step = WorkerActivity.TRAINING, 0
        self.heartbeat = Heartbeat(flops_per_step, ranks.size)
        self.heartbeat.await_launcher()
        self.reporter = WorkerReporter(config, ranks.rank)
        self.spikes, self.losses = SpikeWatch(ranks, self.reporter), LossReader(self._on_loss)
        seconds_between_failures = config.checkpoint.gpu_hours_between_failures * 3600 / ranks.size
        self.schedule = SaveSchedule(every, keep_every, seconds_between_failures)
        self._consensus = SaveStepConsensus(
            ranks.tiers("consensus"),
            ranks.connect("consensus", for_main_thread=True),
            ranks.connect_to_node("consensus"),
        )
        self._consensus_seconds = vote_seconds(ranks.top_tier_size)
        self._old_handlers = install_signal_handlers()
        self._replaced_handlers: set[signal.Signals] = set()
        self._check_handlers_at = 0.0
        self._began_at: int | None = None
        self._training_state = RankState.TRAINING  # the one that `begin_training` enters
        self.state, self.step = RankState.NEW, 0

    @property
    def is_exit_requested(self) -> bool:
        """Whether a signal or the launcher has asked this rank to save and exit."""
        return bool(self._status.signal or self._status.exit_requested)

    def transition(self, state: RankState) -> None:
        """Enter `state`, or stay in it."""
        assert state is self.state or state in _TRANSITIONS[self.state], (self.state, state)
        self.state = state
        if state in (RankState.RESTORED, RankState.TRAINING):
            self._training_state = state

    def begin_training(self) -> None:
        """Start the schedule from `step`."""
        self.transition(self._training_state)
        self._began_at = self.step
        self._status.step, self._status.activity = self.step, WorkerActivity.TRAINING
        self.schedule.start(self.step)
        if self.collectives.rank == 0 and not self._status.pid:  # else the launcher has warned
            between = slurm_task.wrappers(WARNING_SIGNAL)
            if warning := slurm_task.lost_signal_warning(between, WARNING_SIGNAL):
                self.reporter.warn(warning)
        if is_checkpointer_handler(self._old_handlers[signal.SIGUSR1]):
            self.reporter.warn(
                "another Checkpointer or Monitor is open, and only one will save before an "
                "interruption; give all the state to one"
            )

    def on_step(self, step: int, loss: object = None) -> None:
        """Record that training has finished `step`."""
        is_first, self.step = self.step == self._began_at, step
        self.heartbeat.step(step)
        self.losses.record(step, loss)
        if is_first:
            self.transition(RankState.TRAINING)
            self.reporter.first_step(step)

    def check_signal_handlers(self) -> None:
        """Warn, once, if the script or a library has replaced our handler for a signal."""
        status = self._status
        if status.steps > _SETUP_STEPS and status.seconds < self._check_handlers_at:
            return
        self._check_handlers_at = status.seconds + 1
        for number in self._old_handlers.keys() - self._replaced_handlers:
            if not is_checkpointer_handler(handler := signal.getsignal(number)):
                self._replaced_handlers.add(number)
                name = getattr(handler, "__qualname__", None) or getattr(handler, "name", handler)
                self.reporter.warn(
                    f"Resurge's handler for {number.name} has been replaced by {name}, so that "
                    "signal may not lead to a save; set other handlers before making the "
                    "Checkpointer or Monitor, or have them call the one that they replace"
                )

    def next_action(
        self, *, is_saving: bool = False, can_snapshot: bool = False, needs_plan: bool = False
    ) -> SaveKind:
        """Return what all ranks do after this step. Every rank must call it after every step."""
        wanted, lead = SaveKind.NOTHING, 0
        if self.is_exit_requested:
            wanted = SaveKind.EXIT
        elif self.spikes.found:
            wanted = SaveKind.REVIEW
        elif self.collectives.rank == 0 and not is_saving:
            wanted, lead = self._due_by_clock(can_snapshot=can_snapshot)
            if needs_plan and not wanted:
                wanted, lead = SaveKind.PREPARE, 0
        agreed = self._consensus.after_step(wanted, lead)
        if agreed is SaveKind.REVIEW or self.spikes.is_review_due(self.step):
            with self.heartbeat.during(WorkerActivity.SAVING):
                self.spikes.review(self.step)
            agreed = SaveKind.NOTHING if agreed is SaveKind.REVIEW else agreed
        return max(agreed, self.schedule.due_by_step(self.step))

    def finish(self) -> None:
        """Collective: close after training has ended."""
        self._stop_threads()
        self.collectives.exit_barrier()
        self.close()

    def exit(self, *, has_saved: bool = True) -> NoReturn:
        """Collective: close, and exit with 75."""
        if has_saved:
            self._status.activity = WorkerActivity.EXITING
        # Slurm may send TERM again, which must not turn the exit code into 143.
        self._old_handlers = dict.fromkeys(self._old_handlers, signal.SIG_IGN)
        self._stop_threads()
        self.collectives.exit_barrier()
        self.close(leave_to_launcher=not has_saved)
        raise SystemExit(EXIT_INTERRUPTED)

    def abort(self, error: BaseException) -> None:
        """Close after an exception, without a new save. The other ranks may be gone."""
        self.collectives.deadline = time.monotonic() + _ABORT_SECONDS
        self._stop_threads()
        try:
            self._before_abort(error)
            # Our own errors reach all ranks through the store, which may end with rank 0.
            if isinstance(error, ResurgeError) and not isinstance(error, CollectiveError):
                with suppress(CollectiveError, RuntimeError):
                    self.collectives.exit_barrier()
        finally:
            self.close(leave_to_launcher=True)

    def end(self, error: BaseException | None, finish_saves: Callable[[], None]) -> None:
        """Close as a `with` block ends: abort after an error, or else `finish_saves` and finish."""
        if self.state is RankState.CLOSED:
            return
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.abort(error)
            return
        try:
            finish_saves()
            self.finish()
        except BaseException as failure:
            self.end(failure, finish_saves)
            raise

    def close(self, *, leave_to_launcher: bool = False) -> None:
        """Release everything, or leave what is unsaved for the launcher to flush."""
        self.transition(RankState.CLOSED)
        self.heartbeat.close()
        self.spikes.close()
        self._stop_threads()
        self._release(leave_to_launcher=leave_to_launcher)
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_loss(self, step: int, loss: float) -> None:
        self.heartbeat.loss(step, loss)
        self.spikes.on_loss(step, loss)

    def _due_by_clock(self, *, can_snapshot: bool) -> tuple[SaveKind, int]:
        return self.schedule.due_by_clock(self.step, self._consensus_seconds, can_snapshot)

    def _stop_threads(self) -> None:
        """End the threads that wait in the store, before rank 0 exits and may take it along."""
        self._consensus.close()

    def _before_abort(self, error: BaseException) -> None:
        """Let a subclass finish its work in flight."""

    def _release(self, *, leave_to_launcher: bool) -> None:
        """Let a subclass free its resources, while signals are still handled."""


def check_flops(flops_per_step: object) -> None:
    """Validate the argument `flops_per_step=`."""
    if not (isinstance(flops_per_step, int | float) and 0 <= flops_per_step < math.inf):
        raise ResurgeError(f"flops_per_step={flops_per_step!r} must be a number from 0 up")


def check_total_steps(total: object) -> None:
    """Validate the argument `total_steps=`."""
    if total is not None and not (isinstance(total, Integral) and 0 <= int(total) < 1 << 63):
        raise ResurgeError(f"total_steps={total!r} must be a whole number of steps, or None")


def require_process_group(owner: str) -> None:
    """Raise if there are other ranks, but no process group through which to reach them."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ResurgeError(f"call init_process_group() before making the {owner}")
