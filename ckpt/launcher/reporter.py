"""What one launcher does for all: it keeps the run's record, and deals with Slurm.

The leader's access to the run's record, on a file system that may hang or fail.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ckpt.launcher import preemption
from ckpt.launcher.attribution import RunResult
from ckpt.launcher.protocol import AgentStatus
from ckpt.runs import identity, retry
from ckpt.runs.job_context import CurrentRun, host_record_path, retry_limits
from ckpt.runs.record import COMEBACKS, History, RunRecord
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import (
    CheckpointInfo,
    ExitInfo,
    Figures,
    JobInfo,
    LostLauncher,
    Payload,
    Resources,
    RetryInfo,
    to_figures,
)
from slurm_hooks.slurm.client import Slurm, SlurmError

_RECORD_TIMEOUT_SECONDS = 30


class Recorder:
    """Reads and writes in a thread of its own, and keeps in memory what it cannot write.

    So the history stays whole through an outage, and outside Slurm, where there is no record.
    """

    def __init__(self, run: CurrentRun) -> None:
        self._record, self._attempt = run.record, run.attempt
        self._lock = threading.Lock()  # for the two lists
        self._stored: list[Event] = []
        self._unwritten: deque[Event] = deque()
        self._thread = ThreadPoolExecutor(1, "resurge-record")
        self._overdue: set[Future[None]] = set()
        self._has_warned = False

    @property
    def is_up_to_date(self) -> bool:
        """Whether the record had every event at the last `flush` or `history`."""
        return not (self._unwritten or self._overdue)

    def note(self, kind: Kind, reason: str, cause: Cause | None, figures: Figures) -> None:
        """Add an event without waiting for the disk."""
        run, attempt = self._record.id if self._record else None, self._attempt
        event = Event(
            run=run,
            attempt=attempt,
            kind=kind,
            cause=cause,
            reason=one_line(reason),
            figures=figures,
        )
        with self._lock:
            self._unwritten.append(event)
        self._thread.submit(self._sync, read=False)

    def flush(self, *, read: bool = False) -> None:
        """Wait for the events to be written, unless an earlier wait has yet to end."""
        is_stuck = not all(future.done() for future in self._overdue)
        if not is_stuck:
            future = self._thread.submit(self._sync, read=read)
            self._overdue = wait([future], _RECORD_TIMEOUT_SECONDS).not_done

    def history(self) -> History:
        self.flush(read=True)
        with self._lock:
            last = max((event.sequence or 0 for event in self._stored), default=0)
            numbered = enumerate(self._unwritten, last + 1)
            unwritten = [msgspec.structs.replace(event, sequence=n) for n, event in numbered]
            return History([*self._stored, *unwritten])

    def _sync(self, *, read: bool) -> None:
        if not self._record:
            return
        try:
            try:
                while self._unwritten:
                    event = self._record.store(self._unwritten[0])
                    with self._lock:
                        self._stored.append(event)
                        self._unwritten.popleft()
            finally:  # a full disk can still be read
                if read:
                    self._stored = self._record.history().events
        except (OSError, ResurgeError) as error:
            if not self._has_warned:
                log.warning("cannot keep the run's record for now: %s", error)
            self._has_warned = True


_SECONDS_BETWEEN_QUERIES = 300
_SLURMS_KILL_WAIT = 30
# For how long a slow slurmctld may hold up the watch over running workers
_PATIENCE_SECONDS = 1


class Resubmitter(NamedTuple):
    """What the launcher needs of `requeue`, which it may not import."""

    # Sees to it that an attempt comes back, alone or through the controller, and says what it did.
    bring_back: Callable[[Slurm, RunRecord, Attempt, Cause, bool], str]
    # Says whether the job's `afterok` dependants are to start whatever its exit code.
    ignore_exit_code: Callable[[Slurm, RunRecord, Attempt, bool], None]


class JobReporter:
    def __init__(self, config: Config, resubmitter: Resubmitter) -> None:
        self.run = run = CurrentRun(config, create=True)
        self.limits = retry_limits(config)
        self._config, self._resubmitter, self._recorder = config, resubmitter, Recorder(run)
        self._is_batch = bool(run.job and run.job.batch)
        self._is_recorded = bool(run.record and os.access(run.record.submission_file, os.F_OK))
        # In a container nobody else may see the record, nor count the comebacks that it holds.
        self._is_seen = bool(run.record and (not run.is_cut_off or host_record_path()))
        # What Slurm last said, which a thread keeps up to date
        self._job, self._kill_wait, self._asked_at = run.job, _SLURMS_KILL_WAIT, time.monotonic()
        self._asker = ThreadPoolExecutor(1, "resurge-slurm")
        self._question: Future[None] | None = None

    @property
    def can_come_back(self) -> bool:
        """Not while the record is out of reach, since a successor is made through it."""
        job, rules = self.run.job, self._config.controller
        if job and rules.enabled and rules.partitions and job.partition not in rules.partitions:
            return False
        may = job and job.batch and not job.heterogeneous and (job.requeueable or self._is_recorded)
        return bool(may and self._is_seen and self._recorder.is_up_to_date)

    def variables(self, rendezvous_id: str) -> dict[str, bytes]:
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
        return {name: os.fsencode(value) for name, value in variables.items()}

    def history(self) -> History:
        return self._recorder.history()

    def past(self) -> retry.RetryHistory:
        return retry.RetryHistory.of(self.history(), self.limits)

    def note(
        self, kind: Kind, reason: str, cause: Cause | None = None, payloads: Iterable[Payload] = ()
    ) -> None:
        """It returns before the event is written, unless `flush` follows."""
        self._recorder.note(kind, reason, cause, to_figures(*payloads))

    def flush(self) -> None:
        self._recorder.flush()

    def note_start(self, where: str, resources: Resources) -> None:
        """`where` names the ranks and their nodes."""
        payloads: list[Payload] = [resources]
        if job := self.run.job:
            payloads.append(JobInfo(one_line(job.name), job.start_time or None))
        self.note(Kind.STARTED, f"started {where}", payloads=payloads)
        self._mark_attempt(where, self.history())
        if self.run.is_cut_off:
            self._say_what_the_container_lacks()
        elif job:
            self._ignore_exit_code(False)  # as an earlier stage of the script may have
            self._asker.submit(self._read_slurms_settings)

    def note_progress(self, saved_step: int, *, has_trained: bool) -> None:
        """Where there is a record, the workers have told it themselves."""
        if has_trained and not self.run.record:
            self.note(Kind.TRAINING, "finished a step")
        if saved_step >= 0 and not self.run.record:
            self.note(Kind.SAVED, "saved", payloads=[CheckpointInfo(saved_step)])

    def objection_to_starting(self) -> str | None:
        """Slurm can revive a job that was cancelled, or that has a successor already."""
        history, attempt = self.history(), self.run.attempt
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

    def note_loss(self, status: AgentStatus) -> None:
        self.note(
            Kind.TROUBLE, f"lost contact with {status.node}", payloads=[LostLauncher(status.id)]
        )

    def has_given_up_on(self, launcher: int) -> bool:
        """Whether the chair, out of that launcher's reach, is alive and has noted its loss."""
        return any(
            e.payload(LostLauncher).launcher == launcher for e in self.history().all(Kind.TROUBLE)
        )

    def seconds_until_time_limit(self, longest_step: float) -> float | None:
        """None until it is time to save. An admin can move the limit, so Slurm is asked again."""
        is_due = time.time() > preemption.time_to_save(self._job, longest_step)
        if self._ask(1 if is_due else _SECONDS_BETWEEN_QUERIES, _PATIENCE_SECONDS):
            job = self._job
            if job and time.time() > preemption.time_to_save(job, longest_step):
                return job.end_time - time.time()
        return None

    def ask_about_signal(self) -> None:
        """Have the job's state looked up. `has_answer` tells when it is."""
        if self.run.attempt:
            self._question = self._asker.submit(self._look_up_job)

    @property
    def has_answer(self) -> bool:
        return not self._question or self._question.done()

    def seconds_to_leave(self, given: float | None, age: float, *, may_be_killed: bool) -> float:
        """From a signal that came `age` seconds ago."""
        job = self._job
        if job and may_be_killed and not self.has_answer:
            job = msgspec.structs.replace(job, state="COMPLETING")
        return preemption.seconds_to_exit(job, self._kill_wait, time.time() - age, given)

    def explain(self, asked: RunResult | None) -> RunResult | None:
        if not (asked and asked.cause is Cause.SIGNAL and self.run.attempt):
            return asked
        self._ask(0, None)
        job, attempt = self._job, self.run.attempt
        return preemption.explain_signal(asked, attempt, job, time.time()) if job else asked

    def conclude(
        self, verdict: RunResult, *, show_traceback: bool = False, may_upset_srun: bool = False
    ) -> int:
        """Record the attempt's verdict and, with no controller, bring the job back.

        `may_upset_srun` says that srun will report a failure which the run has got over.
        """
        cause = verdict.cause or Cause.UNKNOWN
        payloads: list[Payload] = [*verdict.payloads]
        if verdict.kind is Kind.INTERRUPTED:
            past, means = self.past(), retry.RetryOptions(can_resubmit=self.can_come_back)
            decision = retry.decide_retry(past, verdict.failure, means, self.limits)
            verdict = verdict.with_decision(decision)
            payloads.append(RetryInfo(ran=round(verdict.ran, 3), delay=round(decision.delay, 3)))
        if verdict.kind is Kind.FINISHED and may_upset_srun:
            payloads.append(ExitInfo(upset_srun=1))
        if verdict.culprit and retry.class_of(cause) is retry.FailureClass.NODE:
            payloads.append(ExitInfo(suspect=verdict.culprit.node))
        if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):  # so the step ends with us
            payloads.append(ExitInfo(slurm_step=os.environ.get("SLURM_STEP_ID", "")))
        self.note(verdict.kind, verdict.reason, verdict.cause, payloads)
        self.flush()
        if show_traceback and verdict.kind is Kind.FAILED:
            sys.stderr.write(verdict.traceback)
        if verdict.kind is not Kind.FINISHED:
            announce(verdict.kind.value, verdict)
            self._ignore_exit_code(False)  # as a step that ran beside this one may have
        elif may_upset_srun:
            ends = self.history().all(Kind.FAILED, Kind.INTERRUPTED, attempt=self.run.attempt)
            self._ignore_exit_code(not ends)
        if verdict.kind is Kind.INTERRUPTED:
            self.bring_back(cause)
        return verdict.exit_code

    def bring_back(self, cause: Cause) -> None:
        run, is_alone = self.run, not self._config.controller.enabled
        if not (run.record and run.attempt):
            return
        try:
            bring_back = self._resubmitter.bring_back
            log.info("%s", bring_back(run.slurm, run.record, run.attempt, cause, is_alone))
        except (ResurgeError, OSError) as error:
            by_hand = f"`resurge resume {run.attempt.job}`"
            if is_alone and not run.is_cut_off:
                log.error("not brought back: %s; try %s", error, by_hand)
            elif is_alone and not host_record_path():
                log.warning("unless a controller brings this run back, type %s", by_hand)

    def cancel_step(self) -> None:
        """Our own. srun waits for ever for a node that is back before Slurm misses it."""
        if job := self.run.job:
            with suppress(SlurmError):
                step = f"{job.handle}.{os.environ['SLURM_STEP_ID']}"
                self.run.slurm.run("scancel", step)  # with --signal, srun would not hear of it

    def _say_what_the_container_lacks(self) -> None:
        node, is_watched = self._config.node, self._config.controller.enabled
        if not (host_record_path() or (is_watched and self.history().last(Kind.SUBMITTED))):
            log.warning(
                "Slurm is out of reach, as in a container, so THIS JOB MAY NOT COME BACK; "
                "in the batch script, put `resurge srun` in the place of `srun`"
            )
        if not self.run.record:
            outside = host_record_path()
            log.warning(
                "the run's record is out of reach, so Resurge will not see this job's progress; "
                "mount %s in the container",
                outside.parents[1] if outside else "the job's working directory",
            )
        if not (notices := node.path(node.run_dir)).exists():
            log.info("to save when a node is drained, mount %s if the nodes have it", notices)

    def _mark_attempt(self, where: str, history: History) -> None:
        """One log may hold many attempts."""
        if not ((attempt := self.run.attempt) and self._is_batch):
            return
        earlier = [other for other in history.attempts if other != attempt]
        end = (
            history.last(Kind.INTERRUPTED, Kind.FAILED, *COMEBACKS, attempt=earlier[-1])
            if earlier
            else None
        )
        after = f", after {end.cause.value}" if end and end.cause else ""
        log.info("attempt %d (job %s): %s%s", len(earlier) + 1, attempt.job, one_line(where), after)

    def _read_slurms_settings(self) -> None:
        """Now, since in a wave of preemptions there is no time to ask for KillWait."""
        with suppress(SlurmError):
            settings, job = self.run.slurm.settings(), self.run.job
            if (seconds := settings.number("KillWait")) is not None:
                self._kill_wait = seconds
            mode = os.environ.get("SLURM_OPEN_MODE")
            appends = mode == "a" if mode else settings.number("JobFileAppend")
            if job and job.batch and job.requeueable and not (appends or self._is_recorded):
                log.warning("a requeue will empty this log; give sbatch --open-mode=append")

    def _ignore_exit_code(self, ignores: bool) -> None:
        if (run := self.run).record and run.attempt and self._is_batch and not run.is_cut_off:
            try:
                self._resubmitter.ignore_exit_code(run.slurm, run.record, run.attempt, ignores)
            except (ResurgeError, OSError) as error:
                log.warning("cannot update the jobs that depend on this one: %s", error)

    def _ask(self, max_age: float, patience: float | None) -> bool:
        """Look the job up, unless that was done within `max_age` seconds. Return whether it was."""
        if not self.run.attempt or time.monotonic() - self._asked_at < max_age:
            return False
        if self.has_answer:
            self._question = self._asker.submit(self._look_up_job)
        elif patience is not None:
            return True  # slurmctld is slow, so the last answer must do
        assert self._question
        wait([self._question], patience)
        return True

    def _look_up_job(self) -> None:
        if self.run.attempt:
            self._job = self.run.ask_slurm(self.run.attempt.job) or self._job
        self._asked_at = time.monotonic()


def announce(what: str, verdict: RunResult) -> None:
    """`resurge explain` reads the cause back."""
    cause = verdict.cause or Cause.UNKNOWN
    log.warning("%s: %s [%s]", what, one_line(verdict.reason), cause.value)
