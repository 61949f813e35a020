"""Reports an attempt's start and end to the run record, and has an interrupted job resubmitted."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckpt.diagnosis import hangs
from ckpt.launcher.attribution import RunResult
from ckpt.launcher.preemption import JobMonitor
from ckpt.launcher.protocol import AgentStatus
from ckpt.runs import identity, retry
from ckpt.runs.job_context import (
    RECORD_PREFIX,
    CurrentRun,
    host_record_path,
    job_variable,
    retry_limits,
)
from ckpt.runs.record import COMPILE_STORE_VARIABLE, RESUBMISSIONS, History, RunRecord
from ckpt.runs.recorder import Recorder
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import (
    CheckpointInfo,
    ExitInfo,
    JobInfo,
    LostLauncher,
    Payload,
    Resources,
    RetryInfo,
)
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import SlurmSettings

_SHOWN_STACKS, _SHOWN_FRAMES = 8, 12


class JobRecorder(Recorder):
    """Adds the events by which a leader and an agent that have lost contact learn of each other."""

    def emit_loss(self, agent: AgentStatus) -> None:
        """Record that the leader has given up on an agent, which may yet read that."""
        self.emit(Kind.TROUBLE, f"lost contact with {agent.node}", None, [LostLauncher(agent.id)])

    def has_loss_of(self, agent_id: int) -> bool:
        """Return whether the leader has recorded that agent's loss, and so is alive."""
        warnings = self.history().all(Kind.TROUBLE)
        return any(event.payload(LostLauncher).launcher == agent_id for event in warnings)


class Resubmitter(NamedTuple):
    """The functions that the launcher needs from `requeue`, which it may not import."""

    # Resubmits an attempt, or leaves that to the controller, and says what it did.
    on_interrupted: Callable[[Slurm, RunRecord, Attempt, Cause, bool], str]
    # Sets whether the job's `afterok` dependants are to start whatever its exit code.
    ignore_exit_code: Callable[[Slurm, RunRecord, Attempt, bool], None]


class JobReporter:
    """Reports one attempt for the whole job. The leader has one, and so has `resurge srun`."""

    def __init__(self, config: Config, resubmitter: Resubmitter) -> None:
        self.run = run = CurrentRun(config, create=True)
        self.recorder, self.monitor = JobRecorder(run), JobMonitor(run)
        self.limits = retry_limits(config)
        self._config, self._resubmitter = config, resubmitter
        self._launch_id = os.urandom(4).hex()
        self._is_batch = bool(run.job and run.job.batch)
        self._has_submission = bool(run.record and os.access(run.record.submission_file, os.F_OK))
        # A record inside a container may be hidden from those who count the resubmissions.
        self._is_record_shared = bool(run.record and (not run.lacks_slurm or host_record_path()))

    @property
    def can_resubmit(self) -> bool:
        """Whether the job can be resubmitted, which needs its record to be within reach."""
        job, rules = self.run.job, self._config.controller
        if not (job and job.batch) or job.heterogeneous:
            return False
        if rules.enabled and rules.partitions and job.partition not in rules.partitions:
            return False
        has_record = self._is_record_shared and self.recorder.is_up_to_date
        return has_record and (job.requeueable or self._has_submission)

    def retry_history(self, *, is_brief: bool = False) -> retry.RetryHistory:
        """Flush the record, and return what the retry policy needs of it."""
        return retry.RetryHistory.of(self.recorder.history(is_brief=is_brief), self.limits)

    def worker_variables(self, rendezvous_id: str) -> dict[str, bytes]:
        """Return the environment variables that tell the workers which run they belong to."""
        record, launch_id = self.run.record, self._launch_id
        variables = {
            "TORCHELASTIC_RUN_ID": rendezvous_id or (record.id if record else launch_id),
            identity.LAUNCH_VARIABLE: launch_id,
        }
        with suppress(ResurgeError):  # the user's own run id is invalid, as the Checkpointer says
            if record:
                variables[job_variable(RECORD_PREFIX)] = str(record.directory)
                variables[identity.RUN_ID_VARIABLE] = identity.run_id(record).text
                variables["TORCH_FR_DUMP_TEMP_FILE"] = f"{record.directory}/flight_recorder_rank_"
                variables[COMPILE_STORE_VARIABLE] = f"{record.directory}/compile-cache"
        return {name: os.fsencode(value) for name, value in variables.items()}

    def expand(self, template: str) -> Path:
        """Return an absolute path, with `{run}` filled in as the workers would."""
        if "{run}" not in template:
            return Path(template).resolve()
        run = identity.run_id(self.run.record)
        return identity.expand_path(
            template, run if run.stable else identity.RunId(self._launch_id)
        )

    def refusal_reason(self) -> str | None:
        """Return why not to start: Slurm can rerun a job that was cancelled or has a successor."""
        history, attempt = self.recorder.history(), self.run.attempt
        if attempt is None:
            return None
        if successor := history.successors.get(attempt.job):
            return f"this run continues in job {successor}"
        if self._is_batch and history.last(Kind.INTERRUPTED, attempt=attempt):
            return "an earlier srun step of this job was interrupted, and must finish first"
        cancelled = history.last(Kind.CANCELLED)
        # A job that resubmits itself can still be cancelled before it ends.
        for former, successor in history.successors.items():
            job = self.run.query_job(former) if successor == attempt.job else None
            if job and job.state == "CANCELLED" and not cancelled:
                self.run.emit(Kind.CANCELLED, f"job {former} was cancelled", Cause.CANCELLED)
                return f"job {former}, which this one continues, was cancelled"
        return "this run was cancelled; submit it again to continue" if cancelled else None

    def report_start(self, where: str, resources: Resources, script: str) -> None:
        """Record that the attempt has started. `where` names the ranks and their nodes."""
        payloads: list[Payload] = [resources]
        if job := self.run.job:
            payloads.append(JobInfo(one_line(job.name), job.start_time or None))
        else:
            name = os.environ.get(identity.RUN_ID_VARIABLE) or Path(script).name
            payloads.append(JobInfo(one_line(name)))
        self.recorder.emit(Kind.STARTED, f"started {where}", payloads=payloads)
        self._log_attempt(where, self.recorder.history())
        if self.run.lacks_slurm:
            self._warn_about_container()
        elif job:
            self._ignore_exit_code(False)  # an earlier srun step may have set it
            self.monitor.read_settings(self._warn_if_requeue_empties_log)

    def report_missed_events(self, saved_step: int, *, has_stepped: bool) -> None:
        """Make up for the events of workers that have lost their leader, and have no record."""
        if self.run.record:
            return
        history = self.recorder.history()
        if has_stepped and not history.last(Kind.TRAINING):
            self.recorder.emit(Kind.TRAINING, "finished a step")
        if saved_step > (-1 if history.saved_step is None else history.saved_step):
            reason = f"saved step {saved_step}"
            self.recorder.emit(Kind.SAVED, reason, payloads=[CheckpointInfo(saved_step)])

    def report_end(
        self, result: RunResult, *, show_traceback: bool = False, srun_may_fail: bool = False
    ) -> int:
        """Record the attempt's result, have the job resubmitted if due, and return the exit code.

        `srun_may_fail` says that srun will report a failure that the run has recovered from.
        """
        cause = result.cause or Cause.UNKNOWN
        payloads: list[Payload] = [*result.payloads]
        if result.kind is Kind.INTERRUPTED:
            history = self.retry_history()
            options = retry.RetryOptions(can_resubmit=self.can_resubmit)
            decision = retry.decide_retry(history, result.failure, options, self.limits)
            result = result.with_decision(decision)
            payloads.append(RetryInfo(ran=round(result.ran, 3), delay=round(decision.delay, 3)))
        if result.kind is Kind.FINISHED and srun_may_fail:
            payloads.append(ExitInfo(upset_srun=1))
        if result.culprit and retry.class_of(cause) is retry.FailureClass.NODE:
            payloads.append(ExitInfo(suspect=result.culprit.node))
        if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):  # so the srun step ends with us
            payloads.append(ExitInfo(slurm_step=os.environ.get("SLURM_STEP_ID", "")))
        self.recorder.emit(result.kind, result.reason, result.cause, payloads)
        self.recorder.flush()
        if show_traceback and result.kind is Kind.FAILED:
            sys.stderr.write(result.traceback)
        if result.kind is not Kind.FINISHED:
            log_result(result.kind.value, result)
            self._ignore_exit_code(False)  # an srun step beside this one may have set it
        elif srun_may_fail:
            events = self.recorder.history()
            ends = events.all(Kind.FAILED, Kind.INTERRUPTED, attempt=self.run.attempt)
            self._ignore_exit_code(not ends)
        if result.kind is Kind.INTERRUPTED:
            self.resubmit(cause)
        return result.exit_code

    def resubmit(self, cause: Cause) -> None:
        """Resubmit the job, or leave that to the controller if there is one."""
        run, is_alone = self.run, not self._config.controller.enabled
        if not (run.record and run.attempt):
            return
        try:
            on_interrupted = self._resubmitter.on_interrupted
            log.info("%s", on_interrupted(run.slurm, run.record, run.attempt, cause, is_alone))
        except (ResurgeError, OSError) as error:
            command = f"`resurge resume {run.attempt.job}`"
            if is_alone and not run.lacks_slurm:
                log.error("not resubmitted: %s; try %s", error, command)
            elif is_alone and not host_record_path():
                log.warning("unless a controller resubmits this job, run %s", command)

    def cancel_srun_step(self) -> None:
        """Cancel this step, since srun hangs if a node reboots within SlurmdTimeout."""
        if job := self.run.job:
            with suppress(SlurmError):
                step = f"{job.handle}.{os.environ['SLURM_STEP_ID']}"
                self.run.slurm.run("scancel", step)  # with --signal, srun would not hear of it

    def _log_attempt(self, where: str, history: History) -> None:
        """Mark where this attempt begins, since one log may hold many."""
        if not ((attempt := self.run.attempt) and self._is_batch):
            return
        earlier = [other for other in history.attempts if other != attempt]
        kinds = (Kind.INTERRUPTED, Kind.FAILED, *RESUBMISSIONS)
        end = history.last(*kinds, attempt=earlier[-1]) if earlier else None
        after = f", after {end.cause.value}" if end and end.cause else ""
        log.info("attempt %d (job %s): %s%s", len(earlier) + 1, attempt.job, one_line(where), after)

    def _warn_about_container(self) -> None:
        node, has_controller = self._config.node, self._config.controller.enabled
        outside = host_record_path()
        if not (outside or (has_controller and self.recorder.history().last(Kind.SUBMITTED))):
            log.warning(
                "Slurm is out of reach, as in a container, so THIS JOB MAY NOT BE RESUBMITTED; "
                "in the batch script, put `resurge srun` in the place of `srun`"
            )
        if not self.run.record:
            log.warning(
                "the run record is out of reach, so Resurge will not see this job's progress; "
                "mount %s in the container",
                outside.parents[1] if outside else "the job's working directory",
            )
        if not (run_dir := node.path(node.run_dir)).exists():
            log.info("to save when a node is drained, mount %s if the nodes have it", run_dir)

    def _warn_if_requeue_empties_log(self, settings: SlurmSettings) -> None:
        job, mode = self.run.job, os.environ.get("SLURM_OPEN_MODE")
        appends = mode == "a" if mode else settings.number("JobFileAppend")
        if job and job.batch and job.requeueable and not (appends or self._has_submission):
            log.warning("a requeue will empty this log; give sbatch --open-mode=append")

    def _ignore_exit_code(self, ignore: bool) -> None:
        if (run := self.run).record and run.attempt and self._is_batch and not run.lacks_slurm:
            try:
                self._resubmitter.ignore_exit_code(run.slurm, run.record, run.attempt, ignore)
            except (ResurgeError, OSError) as error:
                log.warning("cannot update the jobs that depend on this one: %s", error)


def log_stacks(groups: Sequence[hangs.StackGroup]) -> None:
    """Log the top of the most suspect stacks, each with its ranks."""
    for stack, ranks in groups[:_SHOWN_STACKS]:
        frames = "".join(f"\n    {one_line(f)}" for f in stack.splitlines()[:_SHOWN_FRAMES])
        log.warning("%s:%s", one_line(hangs.format_ranks(ranks)), frames)


def log_result(action: str, result: RunResult) -> None:
    """Log what the launcher does about a result, in the form that `resurge explain` parses."""
    cause = result.cause or Cause.UNKNOWN
    log.warning("%s: %s [%s]", action, one_line(result.reason), cause.value)
