"""What one launcher does for all: it keeps the run's record, and deals with Slurm."""

import time
from collections.abc import Callable
from contextlib import suppress

from ckpt.launcher.verdict import Request, Verdict, explain_signal
from ckpt.runs import identity
from ckpt.runs.budget import budget_objection
from ckpt.runs.current import CurrentRun
from ckpt.runs.record import RunRecord
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm

# Brings an attempt back, and says what it did.
BringBack = Callable[[Slurm, RunRecord, Attempt, Cause], str]


class Clerk:
    def __init__(self, config: Config, bring_back: BringBack) -> None:
        self._run = CurrentRun(config, create=True)
        self._bring_back = None if config.controller.enabled else bring_back
        self.run_id = self._run.record.id if self._run.record else "none"

    @property
    def variables(self) -> dict[str, str]:
        """For the workers. If the user's own run id will not do, the Checkpointer says so."""
        with suppress(ResurgeError):
            if self._run.record:
                return {identity.VARIABLE: identity.run_id(self._run.record).text}
        return {}

    def objection_to_starting(self) -> str | None:
        """Slurm can revive a job that was cancelled, or that has a successor already."""
        history, attempt = self._run.history(), self._run.attempt
        if attempt is None:
            return None
        if successor := history.successors.get(attempt.job):
            return f"this run has moved on to job {successor}"
        if self._run.batch and history.last(Kind.INTERRUPTED, attempt=attempt):
            return "an earlier step of this job was interrupted, and has yet to finish"
        cancelled = history.last(Kind.CANCELLED)
        # A job that resubmits itself can still be cancelled before it ends.
        for former, successor in history.successors.items():
            job = self._run.ask_slurm(former) if successor == attempt.job else None
            if job and job.state == "CANCELLED" and not cancelled:
                self._run.note(Kind.CANCELLED, f"job {former} was cancelled", Cause.CANCELLED)
                return f"job {former}, which this one continues, was cancelled"
        return "this run was cancelled; submit it anew to go on" if cancelled else None

    def announce_start(self, ranks: int, nodes: list[str]) -> None:
        reason = f"started {ranks} rank{'s' * (ranks > 1)} on {', '.join(nodes)}"
        self._run.note(Kind.STARTED, reason, ranks=ranks)

    def announce_rescue(self, step: int, directory: str) -> None:
        reason = f"saved step {step} from the workers' memory"
        log.info("%s", reason)
        self._run.note(Kind.SAVED, reason, step=step, directory=one_line(directory))

    def explain(self, request: Request | None) -> Request | None:
        attempt = self._run.attempt
        if not (request and request.cause is Cause.SIGNAL and attempt):
            return request
        job = self._run.ask_slurm(attempt.job)
        return explain_signal(request, attempt, job, time.time()) if job else request

    def conclude(self, verdict: Verdict) -> Verdict:
        """Apply the budget, record the verdict and, with no controller, bring the job back."""
        cause = verdict.cause or Cause.UNKNOWN
        if verdict.kind is Kind.INTERRUPTED and (
            objection := budget_objection(self._run.history(), cause)
        ):
            verdict = Verdict(Kind.FAILED, cause, f"{objection}: {verdict.reason}", 1)
        self._run.note(verdict.kind, verdict.reason, verdict.cause)
        if verdict.kind is not Kind.FINISHED:
            log.warning("%s: %s", verdict.kind.value, one_line(verdict.reason))
        record, attempt = self._run.record, self._run.attempt
        if verdict.kind is Kind.INTERRUPTED and self._bring_back and record and attempt:
            try:
                log.info("%s", self._bring_back(self._run.slurm, record, attempt, cause))
            except (ResurgeError, OSError) as error:
                log.error("not brought back: %s; try `resurge resume %s`", error, attempt.job)
        return verdict
