"""The Checkpointer, which is all of Resurge that a training script sees."""

import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from ckpt.runs.current import CurrentRun, config_or_defaults
from ckpt.store.directory import CheckpointDirectory
from ckpt.store.interval import Interval
from ckpt.store.manifest import Manifest
from ckpt.training import slot
from ckpt.training.agreement import Agreement, Wish
from ckpt.training.dcp_format import read_tree, write_tree
from ckpt.training.ranks import Ranks
from ckpt.training.restore import check_against_record, newest_whole
from ckpt.training.rng import get_rng_state, set_rng_state
from ckpt.training.state import RESERVED_NAME, TrainingState
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import EXIT_INTERRUPTED, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.slurm.model import current_attempt

_RNG = f"{RESERVED_NAME}_rng"


class Checkpointer:
    """Saves training state on a schedule and before an interruption, and restores it exactly.

    Make it after `init_process_group`. Every rank calls every method, in the same order.

    Args:
        directory: Where the checkpoints go, as `step_<n>/`. All nodes must see it.
        state: Names mapped to modules, optimizers, anything else with `state_dict` and
            `load_state_dict`, or plain dicts. All are restored in place.
        every: Save after this many steps, after a duration such as "10m", or "auto".
        keep: How many checkpoints to keep.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: int | str = "auto",
        keep: int = 3,
    ) -> None:
        if type(keep) is not int or keep < 1:
            raise ResurgeError(f"keep={keep!r} must be a whole number from 1 up")
        if threading.current_thread() is not threading.main_thread():
            raise ResurgeError("make the Checkpointer in the main thread, where signals arrive")
        self._interval, self._keep = Interval.parse(every), keep
        self._state = TrainingState(state)
        self._ranks = Ranks()
        if not self._ranks.distributed and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ResurgeError("call init_process_group() before making the Checkpointer")
        self._directory = CheckpointDirectory(self._ranks.first(Path(directory).resolve))
        self._ranks.first(self._make_directory)
        self._run = CurrentRun(config_or_defaults(), create=False) if self._is_first else None
        self._agreement = Agreement(self._ranks.new_store(), self._ranks.rank, self._ranks.size)
        self._slot = slot.own_slot()
        self._slot.phase = slot.Phase.TRAINING
        self._old_handlers = slot.listen_for_signals()
        self._step = 0
        self._first_step: int | None = None  # None until it is known where the run goes on
        self._due_at = self._next_due(None)
        self._closed = False

    def restore(self) -> int:
        """Load the newest whole checkpoint. Return the number of finished steps, or 0."""
        if self._first_step is not None or self._closed:
            raise ResurgeError("call restore() once, before the first step() or save()")
        checkpoint = newest_whole(self._directory, self._ranks)
        found = checkpoint.step if checkpoint else None
        self._ranks.first(lambda: self._check_against_record(found))
        if checkpoint:
            live, parameters = self._state.capture(), self._state.optimized_parameters()
            tree = read_tree(checkpoint.folder, live, parameters, self._ranks)
            rng = tree.pop(_RNG)
            self._state.apply(tree)
            set_rng_state(rng)
            self._step = checkpoint.step
            self._report(Kind.RESTORED, f"restored step {self._step} from {self._directory.path}")
        self._begin()
        return self._step

    def step(self, loss: torch.Tensor | float | None = None) -> None:
        """End an iteration: save if a save is due and, if asked to leave, save and exit with 75.

        `loss` is accepted and not read, so this never waits for the GPU unless it saves.
        """
        self._require_ready()
        self._slot.step = self._step = self._step + 1
        if self._step == self._first_step and self._run:
            self._run.note(Kind.TRAINING, f"finished step {self._step}", step=self._step)
        agreed = self._agreement.after_step(self._step, self._wish())
        if agreed or (self._interval.steps and self._step % self._interval.steps == 0):
            self.save()
        if agreed is Wish.LEAVE:
            self._slot.phase = slot.Phase.LEFT
            # Slurm may send TERM again, which must not turn the exit code into 143.
            self._old_handlers = dict.fromkeys(slot.LEAVE_SIGNALS, signal.SIG_IGN)
            self._close(save=False)
            raise SystemExit(EXIT_INTERRUPTED)

    def save(self) -> None:
        """Save now. The checkpoint is durable when this returns."""
        self._require_ready()
        started = time.monotonic()
        tree = self._state.capture() | {_RNG: get_rng_state()}
        folder = self._ranks.first(lambda: self._directory.begin(self._step))
        manifest = Manifest(
            step=self._step,
            world_size=self._ranks.size,
            attempt=current_attempt(),
            files=write_tree(folder, tree, self._ranks),
        )
        self._ranks.first(lambda: self._commit(folder, manifest, started))
        self._due_at = self._next_due(time.monotonic() - started)

    def wait(self) -> None:
        """Return when all saves are durable. Saves block, so they always are."""

    def close(self) -> None:
        """Save the final state, and give USR1 and TERM back to their former handlers.

        While an exception is being handled, as in `finally`, this does not save: the state may be
        half way through a step, and the other ranks gone.
        """
        self._close(save=sys.exc_info()[1] is None)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(save=error is None)

    @property
    def _is_first(self) -> bool:
        return self._ranks.rank == 0

    def _make_directory(self) -> None:
        """Now, so that a wrong path does not come to light only at the first save."""
        try:
            self._directory.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ResurgeError(
                f"cannot make {self._directory.path}: {error.strerror}; choose another directory"
            ) from None

    def _check_against_record(self, found: int | None) -> None:
        assert self._run
        history, place = self._run.history(), one_line(str(self._directory.path))
        if warning := check_against_record(history, self._run.attempt, place, found):
            log.warning("%s", warning)
            self._run.note(Kind.TROUBLE, warning)

    def _begin(self) -> None:
        self._first_step = self._step + 1
        self._agreement.start(self._step)

    def _require_ready(self) -> None:
        if self._closed:
            raise ResurgeError("this Checkpointer is closed; make a new one")
        if self._first_step is None:
            if self._ranks.first(self._directory.checkpoints):
                raise ResurgeError(
                    f"{self._directory.path} holds checkpoints; "
                    "call restore() first, or use a new directory"
                )
            self._begin()

    def _wish(self) -> Wish:
        if self._slot.signal or self._slot.leave:
            return Wish.LEAVE
        return Wish.SAVE if self._is_first and time.monotonic() >= self._due_at else Wish.NOTHING

    def _next_due(self, save_seconds: float | None) -> float:
        return time.monotonic() + self._interval.seconds_until_due(save_seconds, self._ranks.size)

    def _commit(self, folder: Path, manifest: Manifest, started: float) -> None:
        self._directory.commit(folder, manifest, self._keep)
        self._report(Kind.SAVED, f"saved step {self._step} in {time.monotonic() - started:.2f} s")

    def _report(self, kind: Kind, reason: str) -> None:
        if self._run:
            log.info("%s", reason)
            place = one_line(str(self._directory.path))
            self._run.note(kind, reason, step=self._step, directory=place)

    def _close(self, *, save: bool) -> None:
        if self._closed:
            return
        try:
            if save:
                self.save()
        finally:
            self._closed = True
            self._agreement.close()
            for number, handler in self._old_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
