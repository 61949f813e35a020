"""Megatron-LM's conventions: the signal on which it saves, and what its exit codes mean."""

import argparse
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ckpt.ipc import parse_signal
from ckpt.launcher.attribution import RunResult, interrupted, node_unusable
from ckpt.launcher.protocol import WorkerState
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Kind

# Those of its rerun state machine
_EXIT_TRY_ANOTHER_GPU, _EXIT_VALIDATION_FAILED = 16, 17


class MegatronFlags(NamedTuple):
    """Holds the flags that make Megatron exit with 0 before training is complete."""

    exit_signal: int | None
    exit_duration_in_mins: float | None
    exit_interval: int | None
    train_iters: int | None

    @classmethod
    def parse(cls, command: Sequence[str]) -> "MegatronFlags | None":
        """Return None unless the command has a flag that only Megatron and its forks have."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--exit-signal-handler", action="store_true", default=None)
        parser.add_argument("--exit-signal")
        parser.add_argument("--exit-duration-in-mins", type=float)
        for flag in ("--exit-interval", "--train-iters", "--train-samples"):
            parser.add_argument(flag, type=int)
        with suppress(argparse.ArgumentError):
            flags = parser.parse_known_args(command)[0]
            if any(value is not None for value in vars(flags).values()):
                number = parse_signal(flags.exit_signal or "") or signal.SIGTERM
                limits = flags.exit_duration_in_mins, flags.exit_interval, flags.train_iters
                return cls(number if flags.exit_signal_handler else None, *limits)
        return None

    def reinterpret(
        self,
        result: RunResult,
        request: RunResult | None,
        workers: Sequence[WorkerState],
        saved_step: int | None,
    ) -> RunResult:
        """Correct a generation's result. `saved_step` is the last one that it has saved."""
        codes = {worker.exit_code for worker in workers}
        if result.kind is Kind.FAILED and result.culprit and _EXIT_TRY_ANOTHER_GPU in codes:
            reason = f"{result.reason}, by which Megatron asks to repeat a step on another GPU"
            return node_unusable(result.culprit, Cause.GPU_FAULT, reason, result)
        if result.kind is Kind.FAILED and _EXIT_VALIDATION_FAILED in codes:
            reason = f"{result.reason}, by which Megatron reports a result that failed validation"
            return result._replace(reason=reason)
        is_complete = self.train_iters and (saved_step or 0) >= self.train_iters
        if result.kind is not Kind.FINISHED or saved_step is None or is_complete:
            return result
        if request and self.exit_signal:
            early = request._replace(reason=f"{request.reason}; saved step {saved_step}")
        elif self._is_timed_exit(saved_step, result.ran):
            reason = f"Megatron's timed exit; saved step {saved_step}"
            early = interrupted(Cause.TIME_LIMIT, reason)
        else:
            return result
        return early._replace(payloads=result.payloads, ran=result.ran)

    def _is_timed_exit(self, saved_step: int, ran: float) -> bool:
        if self.exit_interval and saved_step % self.exit_interval == 0:
            return True
        minutes = self.exit_duration_in_mins
        return bool(minutes and (self.train_iters or ran >= minutes * 60))
