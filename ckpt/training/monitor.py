"""Defines the Monitor, for a training loop that writes and loads its own checkpoints."""

import math
import operator
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch

from ckpt.ipc import WorkerActivity, own_status_block
from ckpt.runs import identity
from ckpt.storage.save_interval import Interval, SaveKind, seconds_until_retry
from ckpt.training.checkpoint_runtime import parse_path
from ckpt.training.runtime import (
    RankRuntime,
    RankState,
    check_flops,
    check_total_steps,
    require_process_group,
)
from ckpt.training.state.tensors import NonFiniteError
from ckpt.training.step_observer import warn_of_hydras_directory
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind

# With a GradScaler, a loss can overflow for a step or two and leave the weights as they were.
_MAX_POSTPONED_SAVES = 3


class Monitor:
    """Tells a loop when to save, watches it for hangs, and has it save before an interruption.

    It owns no files. Create it after `init_process_group`. Every rank calls `step`, `saved` and
    `close`, in the same order.

    Args:
        every: Ask for a save after this many steps, after a duration such as "10m", or "auto".
        total_steps: The step at which training ends. With it, `resurge status` shows an ETA.
        flops_per_step: The FLOPs of all ranks together. With it, `resurge run` reports the MFU.
    """

    def __init__(
        self,
        *,
        every: int | str = "auto",
        total_steps: int | None = None,
        flops_per_step: float = 0,
    ) -> None:
        interval = Interval.parse(every)
        check_flops(flops_per_step)
        check_total_steps(total_steps)
        require_process_group("Monitor")
        self._runtime = runtime = RankRuntime(interval, flops_per_step=flops_per_step)
        runtime.heartbeat.expect_steps(total_steps)
        self._saving = ExitStack()  # open from a request for a save until `saved`
        self._thread = ThreadPoolExecutor(1, "resurge-monitor")
        self._in_flight: Future[bool] | None = None  # whether a background save has succeeded
        self._due = SaveKind.NOTHING
        self._postponed = 0
        self._stepped_at = time.monotonic()
        self._warnings: set[str] = set()
        try:
            self._run_id = runtime.collectives.run_on_rank0("Monitor()", self._begin_on_rank0)
        except BaseException:
            runtime.close()
            raise

    @property
    def run_id(self) -> str:
        """Return an id that is the same in every attempt, and differs between an array's tasks."""
        return self._run_id

    @property
    def is_asked_to_leave(self) -> bool:
        """Return whether the job must save and exit soon. Ranks learn it at different moments."""
        return self._runtime.is_exit_requested

    def step(self, step: int, loss: torch.Tensor | float | None = None) -> bool:
        """Report that `step` steps are done. Return True, on all ranks at once, if a save is due.

        It waits for the GPU only then, to read `loss`. One that is not finite puts the save off,
        and a spike gets a warning.
        """
        runtime = self._runtime
        if runtime.state is not RankState.TRAINING:
            self._begin(_parse_step(step))
        if self._due and not self._postponed:
            self._saving.close()
            self._warn_once("step() returned True, but saved() was not called; save, then call it")
        runtime.on_step(step if type(step) is int else _parse_step(step), loss)
        runtime.check_signal_handlers()
        if self._in_flight and self._in_flight.done():
            self._await_save()
        self._due = max(self._due, runtime.next_action(is_saving=bool(self._in_flight)))
        self._stepped_at = time.monotonic()
        return bool(self._due) and self._request_save(loss)

    def saved(self, step: int, path: str | os.PathLike[str], wait: Any = None) -> None:
        """Report this rank's save of `step`, asked for or not. Exit with 75 if the job must leave.

        For a save in the background, `wait` is its future, or a function that blocks until it is
        complete. Another thread waits for it, so it must not run a collective.
        """
        runtime, due = self._runtime, self._due
        self._require_open()
        arguments = _parse_step(step), Path(parse_path("path", path)).absolute(), _blocker(wait)
        self._due = SaveKind.NOTHING
        with self._saving, runtime.heartbeat.during(WorkerActivity.SAVING):
            self._await_save()
            self._in_flight = self._thread.submit(self._confirm, *arguments)
            has_saved = self._await_save() if wait is None or due is SaveKind.EXIT else True
        if has_saved:
            own_status_block().save_cost = cost = time.monotonic() - self._stepped_at
            runtime.schedule.on_saved(runtime.step, cost, snapshot_cost=0)
        if due is SaveKind.EXIT:
            runtime.exit(has_saved=has_saved)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Mark a long stretch without steps, so that it is not a hang. One rank alone may do so."""
        return self._runtime.heartbeat.phase(str(name))

    def close(self) -> None:
        """Wait for a save in the background, and give USR1 and TERM back."""
        self._close(sys.exc_info()[1])

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def _begin_on_rank0(self) -> str:
        if not own_status_block().restarts:
            warn_of_hydras_directory()
        run = self._runtime.reporter.run
        return identity.run_id(run.record if run else None).text

    def _begin(self, first_step: int) -> None:
        """Learn from the first step where the script has resumed."""
        self._require_open()
        runtime, status = self._runtime, own_status_block()
        runtime.step = resumed = first_step - 1
        must_resume, status.must_resume = status.must_resume, False
        if run := runtime.reporter.run:
            history = run.history()
            # After a save in this very attempt, a loop that counts from 0 may be a second stage.
            is_new_attempt = not history.last(Kind.SAVED, Kind.RESTORED, attempt=run.attempt)
            if resumed > 0:
                runtime.reporter.checkpoint(Kind.RESTORED, f"resumed from step {resumed}", resumed)
            elif must_resume or (is_new_attempt and history.saved_step):
                runtime.reporter.warn(
                    "STARTING OVER FROM STEP 0, although this run has saved before; have the "
                    "script load its newest checkpoint, or it will overwrite them"
                )
        runtime.begin_training()

    def _request_save(self, loss: torch.Tensor | float | None) -> bool:
        """Collective: return whether to save now, which needs a finite loss on every rank."""
        runtime = self._runtime
        self._saving.enter_context(runtime.heartbeat.during(WorkerActivity.SAVING))
        self._await_save()
        if runtime.collectives.gather_broadcast("step()", lambda: _is_finite(loss), all):
            self._postponed = 0
            return True
        self._saving.close()
        self._postponed += 1
        if self._postponed > _MAX_POSTPONED_SAVES:
            raise NonFiniteError("the loss", runtime.step)
        return False

    def _confirm(self, step: int, path: Path, block: Callable[[], object]) -> bool:
        """Collective, in the Monitor's thread: record a save once every rank has finished it."""
        reporter = self._runtime.reporter

        def failure() -> str:
            try:
                block()
            except BaseException as error:  # DCP's CheckpointException is no Exception
                return str(error) or repr(error)
            return ""

        def record(failures: list[str]) -> bool:
            if problem := next(filter(None, failures), ""):
                reporter.warn(f"could not save step {step}: {problem}")
                return False
            reporter.checkpoint(Kind.SAVED, f"saved step {step} in {path}", step, path.parent)
            if warning := identity.dated_directory_warning(str(path.parent)):
                self._warn_once(warning)
            return True

        ranks = self._runtime.collectives
        return ranks.gather_broadcast(f"saved({step})", failure, record, uses_storage=True)

    def _await_save(self) -> bool:
        """Wait for the save in flight, if any. If it has failed, make another one due."""
        in_flight, self._in_flight = self._in_flight, None
        if not (has_saved := not in_flight or in_flight.result()):
            self._runtime.schedule.due_in(seconds_until_retry(1), is_durable=True)
        return has_saved

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            self._runtime.reporter.warn(warning)

    def _require_open(self) -> None:
        if self._runtime.state is RankState.CLOSED:
            raise ResurgeError("this Monitor is closed; make a new one")

    def _close(self, error: BaseException | None) -> None:
        self._saving.close()
        self._thread.shutdown(wait=False)
        self._runtime.end(error, self._finish_saves)

    def _finish_saves(self) -> None:
        with self._runtime.heartbeat.during(WorkerActivity.SAVING):
            self._await_save()


def _parse_step(step: Any) -> int:
    try:
        return operator.index(step)
    except TypeError:
        raise ResurgeError(f"step={step!r} must be the number of steps done so far") from None


def _is_finite(loss: torch.Tensor | float | None) -> bool:
    if isinstance(loss, torch.Tensor):
        return bool(loss.detach().isfinite().all())
    return loss is None or math.isfinite(loss)


def _blocker(wait: Any) -> Callable[[], object]:
    """Return the function that blocks until a background save is complete."""
    wait = getattr(wait, "upload_completion", wait)  # as from `dcp.async_save` with a stager
    candidates = (getattr(wait, "result", None), getattr(wait, "wait", None), wait)
    if block := next(filter(callable, candidates), None):
        return block
    if wait is not None:
        raise ResurgeError(f"wait={wait!r} must be a future, or a function without arguments")
    return lambda: None
