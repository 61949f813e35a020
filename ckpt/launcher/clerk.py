"""What one launcher does for all: it keeps the run's record, and deals with Slurm."""

import functools
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from ckpt.launcher import deadline
from ckpt.launcher.messages import Status
from ckpt.launcher.verdict import Verdict
from ckpt.runs import identity
from ckpt.runs.budget import budget_objection
from ckpt.runs.container import record_outside
from ckpt.runs.current import CurrentRun
from ckpt.runs.history import History
from ckpt.runs.record import RunRecord
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Figures, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm, SlurmError

# Sees to it that an attempt comes back, alone or through the controller, and says what it did.
BringBack = Callable[[Slurm, RunRecord, Attempt, Cause, bool], str]

_SECONDS_BETWEEN_QUERIES = 300
_SLURMS_KILL_WAIT = 30


class Clerk:
    def __init__(self, config: Config, bring_back: BringBack) -> None:
        self.run = run = CurrentRun(config, create=True)
        self._is_batch = bool(run.job and run.job.batch)
        # In a container nobody else may see the record, nor count the comebacks that it holds.
        is_seen = not run.is_cut_off or record_outside()
        self.can_come_back = bool(run.record and self._is_batch and is_seen)
        self._config, self._bring_back = config, bring_back
        self._events: list[Event] = []  # what there is to go by without a record
        self._job, self._asked_at = run.job, time.monotonic()

    def variables(self, rendezvous_id: str) -> dict[str, str]:
        """For the workers. If the user's own run id will not do, the Checkpointer says so."""
        record, launch = self.run.record, os.urandom(4).hex()
        variables = {
            "TORCHELASTIC_RUN_ID": rendezvous_id or (record.id if record else launch),
            identity.LAUNCH_VARIABLE: launch,
        }
        with suppress(ResurgeError):
            if record:
                variables[identity.VARIABLE] = identity.run_id(record).text
                variables["TORCH_FR_DUMP_TEMP_FILE"] = str(record.folder / "flight_recorder_rank_")
        return variables

    def history(self) -> History:
        return self.run.history() if self.run.record else History(self._events)

    def note(
        self, kind: Kind, reason: str, cause: Cause | None = None, **figures: int | float | str
    ) -> None:
        self.run.note(kind, reason, cause, **figures)
        if not self.run.record:
            self._events.append(Event(kind=kind, reason=reason, cause=cause, figures=figures))

    def note_start(self, reason: str, figures: Figures) -> None:
        if job := self.run.job:
            since = {"since": job.start_time} if job.start_time else {}
            figures = figures | {"name": one_line(job.name)} | since
        self.note(Kind.STARTED, reason, None, **figures)
        if self.run.is_cut_off:
            self._say_what_the_container_lacks()

    def note_progress(self, saved_step: int) -> None:
        """Where there is a record, the workers have told it themselves."""
        if saved_step >= 0 and not self.run.record:
            self.note(Kind.SAVED, "saved", step=saved_step)

    def objection_to_starting(self) -> str | None:
        """Slurm can revive a job that was cancelled, or that has a successor already."""
        history, attempt = self.run.history(), self.run.attempt
        if attempt is None:
            return None
        if successor := history.successors.get(attempt.job):
            return f"this run has moved on to job {successor}"
        if self._is_batch and history.last(Kind.INTERRUPTED, attempt=attempt):
            return "an earlier step of this job was interrupted, and has yet to finish"
        cancelled = history.last(Kind.CANCELLED)
        # A job that resubmits itself can still be cancelled before it ends.
        for former, successor in history.successors.items():
            job = self.run.ask_slurm(former) if successor == attempt.job else None
            if job and job.state == "CANCELLED" and not cancelled:
                self.run.note(Kind.CANCELLED, f"job {former} was cancelled", Cause.CANCELLED)
                return f"job {former}, which this one continues, was cancelled"
        return "this run was cancelled; submit it anew to go on" if cancelled else None

    def note_loss(self, status: Status) -> None:
        self.note(Kind.TROUBLE, f"lost contact with {status.node}", launcher=status.id)

    def has_given_up_on(self, launcher: int) -> bool:
        """Whether the chair, out of that launcher's reach, is alive and has noted its loss."""
        return any(e.figures.get("launcher") == launcher for e in self.history().all(Kind.TROUBLE))

    def seconds_until_time_limit(self, longest_step: float) -> float | None:
        """None until it is time to save. An admin can move the limit, so Slurm is asked again."""
        is_due = time.time() > deadline.time_to_save(self._job, longest_step)
        if time.monotonic() - self._asked_at > (1 if is_due else _SECONDS_BETWEEN_QUERIES):
            self._ask()
            if self._job and time.time() > deadline.time_to_save(self._job, longest_step):
                return self._job.end_time - time.time()
        return None

    def seconds_to_leave(self, given: float | None) -> float:
        self._ask()
        kill_wait = self._kill_wait if self._job else 0
        return deadline.seconds_to_leave(self._job, kill_wait, time.time(), given)

    def explain(self, asked: Verdict | None) -> Verdict | None:
        if not (asked and asked.cause is Cause.SIGNAL and self.run.attempt):
            return asked
        self._ask()
        job, attempt = self._job, self.run.attempt
        return deadline.explain_signal(asked, attempt, job, time.time()) if job else asked

    def conclude(self, verdict: Verdict, *, show_traceback: bool = False) -> int:
        """Apply the budget, record the verdict and, with no controller, bring the job back."""
        cause = verdict.cause or Cause.UNKNOWN
        if verdict.kind is Kind.INTERRUPTED and (
            objection := budget_objection(self.history(), cause)
        ):
            reason = f"{objection}: {verdict.reason}"
            verdict = verdict._replace(kind=Kind.FAILED, reason=reason, exit_code=1)
        culprit = verdict.culprit if cause in (Cause.GPU_FAULT, Cause.NODE_FAILURE) else None
        figures = (verdict.figures or {}) | ({"suspect": culprit.node} if culprit else {})
        if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):  # so the step ends with us
            figures |= {"slurm_step": os.environ.get("SLURM_STEP_ID", "")}
        self.note(verdict.kind, verdict.reason, verdict.cause, **figures)
        if show_traceback and verdict.kind is Kind.FAILED:
            sys.stderr.write(verdict.traceback)
        if verdict.kind is not Kind.FINISHED:
            announce(verdict.kind.value, verdict)
        if verdict.kind is Kind.INTERRUPTED:
            self.bring_back(cause)
        return verdict.exit_code

    def bring_back(self, cause: Cause) -> None:
        run, is_alone = self.run, not self._config.controller.enabled
        if not (run.record and run.attempt):
            return
        try:
            log.info("%s", self._bring_back(run.slurm, run.record, run.attempt, cause, is_alone))
        except (ResurgeError, OSError) as error:
            by_hand = f"`resurge resume {run.attempt.job}`"
            if is_alone and not run.is_cut_off:
                log.error("not brought back: %s; try %s", error, by_hand)
            elif is_alone and not record_outside():
                log.warning("unless a controller brings this run back, type %s", by_hand)

    def cancel_step(self) -> None:
        """Our own. srun waits for ever for a node that is back before Slurm misses it."""
        if job := self.run.job:
            with suppress(SlurmError):
                step = f"{job.handle}.{os.environ['SLURM_STEP_ID']}"
                self.run.slurm.run("scancel", step)  # with --signal, srun would not hear of it

    def _say_what_the_container_lacks(self) -> None:
        node, is_watched = self._config.node, self._config.controller.enabled
        if not (record_outside() or (is_watched and self.history().last(Kind.SUBMITTED))):
            log.warning(
                "Slurm is out of reach, as in a container, so THIS JOB MAY NOT COME BACK; "
                "in the batch script, put `resurge srun` in the place of `srun`"
            )
        if not self.run.record:
            outside = record_outside()
            log.warning(
                "the run's record is out of reach, so Resurge will not see this job's progress; "
                "mount %s in the container",
                outside.parents[1] if outside else "the job's working directory",
            )
        if not (notices := node.path(node.run_dir)).exists():
            log.info("to save when a node is drained, mount %s if the nodes have it", notices)

    def _ask(self) -> None:
        if self.run.attempt:
            self._job = self.run.ask_slurm(self.run.attempt.job) or self._job
        self._asked_at = time.monotonic()

    @functools.cached_property
    def _kill_wait(self) -> float:
        with suppress(SlurmError):
            if (seconds := self.run.slurm.settings().number("KillWait")) is not None:
                return seconds
        return _SLURMS_KILL_WAIT


def announce(what: str, verdict: Verdict) -> None:
    """`resurge explain` reads the cause back."""
    cause = verdict.cause or Cause.UNKNOWN
    log.warning("%s: %s [%s]", what, one_line(verdict.reason), cause.value)
