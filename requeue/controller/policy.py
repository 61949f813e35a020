"""Finds the jobs that need a decision, and decides whether to resubmit each. It does no I/O."""

import signal
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from ckpt.runs import retry
from ckpt.runs.record import RESULTS, History, predecessor_of
from requeue.resubmit.resume import nodes_to_avoid
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import ControllerConfig, RetryConfig
from slurm_hooks.core.events import EXIT_INTERRUPTED, Attempt, Event, Kind, one_line
from slurm_hooks.core.payloads import ExitInfo, RetryInfo
from slurm_hooks.node.drill import DRILL
from slurm_hooks.slurm.model import Job, Node

# A job can wait out a collective's timeout for this long after its GPU was lost.
_MAX_SECONDS_FROM_FAULT_TO_END = 3 * 3600
_CERTAIN_CAUSES = (
    Cause.GPU_FAULT,
    Cause.PREEMPTED,
    Cause.TIME_LIMIT,
    Cause.CANCELLED,
    Cause.EVACUATED,
)
_STEP_EXIT_TIMEOUT_SECONDS = 120


class NodeFault(msgspec.Struct, frozen=True):
    """Describes a node that Resurge has drained, or that is down."""

    node: str
    time: int
    cause: Cause
    reason: str
    is_mild: bool = False  # the node's jobs were left to finish
    attempt: str = ""  # the one that had the faulty GPU, if that is known

    def may_explain(self, attempt: Attempt, ended: float, window: float) -> bool:
        """Return whether it may have ended the attempt. It can be seen up to `window` s later."""
        if self.time > ended + window:
            return False
        max_age = window if self.is_mild else _MAX_SECONDS_FROM_FAULT_TO_END
        hit_other_job = self.attempt and self.attempt != str(attempt)
        return self.time >= ended - max_age and not (hit_other_job and self.time < ended - window)


class WorkItem(msgspec.Struct, frozen=True):
    """A job to decide on or to poll, with what Slurm shows of its nodes. The cursor stores it."""

    job: Job
    fault: NodeFault | None = None  # the earliest on its nodes that may explain its end
    nodes_in_service: int = msgspec.field(default=0, name="room")  # in its partition
    # Set only in a poll, which copies a running job's new events to the ledger
    events_since: float | None = msgspec.field(default=None, name="news_since")
    # Set, and stored, only for a running job with a notice
    has_node_out: bool | msgspec.UnsetType = msgspec.UNSET

    @property
    def attempt(self) -> Attempt:
        """Return the attempt to decide on, which after a requeue is the one that ended."""
        return self.job.requeued_from or self.job.attempt

    @property
    def key(self) -> tuple[object, ...]:
        """Identify the item in the work queue. When this changes, a new decision is due."""
        job = self.job
        return job.attempt, job.state, self.fault is not None, self.is_poll, self.has_node_out

    @property
    def is_poll(self) -> bool:
        """Return whether the job only has events to fetch, and needs no decision."""
        return self.events_since is not None

    @property
    def eviction(self) -> Event | None:
        """Return the notice of a job that runs on, though it should leave one of its nodes."""
        runs_on = self.job.running and not (self.fault or self.is_poll)
        return self.job.current_notice if runs_on else None

    @property
    def is_urgent(self) -> bool:
        """Return whether the job is likely to need resubmitting."""
        if self.is_poll:
            return False
        if self.job.state == "COMPLETED":
            return bool(self.job.highest_step_exit_code or self.fault or self.job.current_notice)
        return self.job.state != "CANCELLED"

    @property
    def expects_resubmission(self) -> bool:
        """Return whether Slurm alone shows that the job is Resurge's, and was interrupted."""
        job = self.job
        has_asked = EXIT_INTERRUPTED in (job.exit_code, _step_exit_code(job))
        return self.is_urgent and job.batch and (has_asked or predecessor_of(job) is not None)

    @property
    def needs_record(self) -> bool:
        """Return whether to miss the job's record could lose a run.

        Many a job of other users ends in a directory that only its nodes have.
        """
        is_cut_short = self.fault is not None or self.job.state in ("NODE_FAIL", "PREEMPTED")
        has_reason = is_cut_short or self.job.has_opted_in
        return self.expects_resubmission or (self.is_urgent and self.job.batch and has_reason)


class ClusterSnapshot:
    """Holds the state of the nodes at one pass, and relates their faults to jobs."""

    def __init__(self, nodes: Iterable[Node], late_fault_window: float) -> None:
        self._window = late_fault_window
        self._faults: dict[str, NodeFault] = {}
        self._down: set[str] = set()
        self._out: set[str] = set()
        self._in_service: Counter[str] = Counter()
        for node in nodes:
            if "down" in node.states:
                self._down.add(node.name)
            if node.out_of_service:
                self._out.add(node.name)
            if fault := _fault_of(node):
                self._faults[node.name] = fault
            elif not node.out_of_service:
                self._in_service.update(node.partitions)

    def work_items(self, jobs: Iterable[Job], ran_on: Mapping[int, str]) -> Iterator[WorkItem]:
        """Yield the jobs to decide on. `ran_on` has the nodes that requeued jobs last had."""
        for job in jobs:
            if job.ended:
                yield self.work_item(job)
            elif job.requeued_from:
                yield self.work_item(msgspec.structs.replace(job, nodes=ran_on.get(job.id, "")))
            elif job.running and job.batch and job.batch_host in self._down:
                yield WorkItem(job, self._faults[job.batch_host], self._in_service[job.partition])
            elif job.running and job.current_notice:
                is_out = not self._out.isdisjoint(job.hosts)
                yield WorkItem(job, None, self._in_service[job.partition], has_node_out=is_out)
            elif job.held_by_user and predecessor_of(job):
                yield WorkItem(job)

    def work_item(self, job: Job) -> WorkItem:
        """Return the item for a job that has ended or been requeued."""
        ended = job.end_time if job.ended else job.submit_time  # which a requeue sets
        fault = self.fault_behind(job.hosts, job.requeued_from or job.attempt, ended)
        return WorkItem(job, fault, self._in_service[job.partition])

    def fault_behind(self, hosts: list[str], attempt: Attempt, time: float) -> NodeFault | None:
        """Return the earliest fault of those nodes that may explain a failure at that time."""
        faults = [self._faults[name] for name in hosts if name in self._faults]
        related = (fault for fault in faults if fault.may_explain(attempt, time, self._window))
        return min(related, key=lambda fault: fault.time, default=None)

    @property
    def faulty_nodes(self) -> set[str]:
        """The nodes that Resurge has drained for a fault."""
        return self._faults.keys() - self._down


def _fault_of(node: Node) -> NodeFault | None:
    if node.drained_by_resurge and node.fault != DRILL.reason:
        record, reason = node.drain_record, f"{node.name} was drained: {one_line(node.fault)}"
        if record.evicted_at:  # by a later fault than the one under the record's attempt
            return NodeFault(node.name, record.evicted_at, record.cause, reason)
        is_mild = bool(record.jobs_may_finish)
        return NodeFault(node.name, node.drained_at, record.cause, reason, is_mild, record.attempt)
    if "down" in node.states:
        reason = f"{node.name} is down: {one_line(node.reason)}"
        return NodeFault(node.name, node.reason_time, Cause.NODE_FAILURE, reason)
    return None


class JobAction(Enum):
    """Says what the controller does about a job."""

    NOTHING = auto()
    RESUBMIT = auto()  # or requeue, as `resume` sees fit
    RESUBMIT_FROM_ZERO = auto()  # the same, with no known checkpoint
    STOP = auto()

    @property
    def resubmits(self) -> bool:
        """Return whether the job gets another attempt."""
        return self not in (JobAction.NOTHING, JobAction.STOP)


class JobDecision(NamedTuple):
    """Holds an action, and the cause and reason to record with it."""

    action: JobAction
    cause: Cause
    reason: str
    avoid: str = ""  # a host list: the node that the job suspects, and lemons
    ran: float = 0  # the seconds for which the attempt's last workers ran
    delay: float = 0  # before the next attempt


def opts_in(job: Job, config: ControllerConfig) -> bool:
    """Return whether the controller should serve a job that has no run record."""
    return job.batch and (job.has_opted_in or _is_in(job, config.opt_in_partitions))


def reason_to_stay(job: Job, config: ControllerConfig) -> str | None:
    """Return why a job that has no launcher is not requeued when it should leave a node."""
    if not job.batch or job.heterogeneous:
        return "it is heterogeneous" if job.batch else "it is interactive"
    if not opts_in(job, config):
        return "it has no launcher, and no --comment=resurge"
    if not job.requeueable:
        return "it may not be requeued"
    if config.partitions and not _is_in(job, config.partitions):
        return "it is not in controller.partitions"
    return None


def has_launcher(history: History, attempt: Attempt) -> bool:
    """Return whether a launcher has started in the attempt, and so acts on an eviction itself."""
    return history.last(Kind.STARTED, Kind.RESTARTED, Kind.PACE, attempt=attempt) is not None


def eviction_in(history: History, attempt: Attempt) -> Event | None:
    """Return the last event of the controller's eviction of an attempt, if it has begun one."""
    notes = reversed(history.all(Kind.NOTED, attempt=attempt))
    return next((note for note in notes if note.cause), None)


def requeue_time(history: History, attempt: Attempt) -> float:
    """Return when the lead time of an evicted attempt ends, or 0 if it has not had its signal."""
    event = eviction_in(history, attempt)
    lead = event.payload(RetryInfo).delay if event else None
    return event.time + lead if event and lead is not None else 0


def must_evict(item: WorkItem, history: History, decision: JobDecision) -> bool:
    """Return whether to end a running job that has a notice, given the decision about its end."""
    # One that would not come back is left to run, and one that has had its signal goes regardless.
    is_due = bool(item.has_node_out) or eviction_in(history, item.attempt) is not None
    return is_due and decision.action.resubmits and not has_launcher(history, item.attempt)


def decide(
    item: WorkItem,
    history: History,
    config: ControllerConfig,
    limits: RetryConfig,
    now: float,
    lemons: Sequence[str] = (),
) -> JobDecision:
    """Decide whether to resubmit a job, by its end, its nodes, the config and the retry policy."""
    is_held = item.job.held_after_failure
    if is_held:  # it waits for a decision, as a job that has ended does
        item = msgspec.structs.replace(item, job=_before_requeue(item.job))
    job, attempt, fault = item.job, item.attempt, item.fault
    if job.state == "CANCELLED" and not history.last(Kind.CANCELLED):
        return JobDecision(JobAction.STOP, Cause.CANCELLED, f"job {job.handle} was cancelled")
    if history.last(Kind.CANCELLED) or history.last(Kind.RESUBMITTED, attempt=attempt):
        return _nothing("it is decided already")
    is_served = not config.partitions or _is_in(job, config.partitions)
    result = history.result(attempt)
    if job.requeued_from and not is_served:
        return _nothing("Slurm has requeued it, in a partition that is not served")
    if not job.requeued_from:
        # A fault that is reported after the job has died calls for a new decision.
        is_stopped = fault is None and history.last(Kind.STOPPED, attempt=attempt)
        requeues = (Kind.REQUEUED,) if is_held else (Kind.REQUEUED, Kind.SLURM_REQUEUED)
        if is_stopped or history.last(*requeues, attempt=attempt):
            return _nothing("it is decided already")

    if not (end := _classify_end(item, history, result)):
        return _nothing("it has finished")
    may_retry, cause, reason = end
    # A failing GPU can look like any error, and only the node knows better.
    if fault and cause not in _CERTAIN_CAUSES:
        may_retry, cause, reason = True, fault.cause, fault.reason
    if not may_retry:
        return JobDecision(JobAction.STOP, cause, reason)
    if not is_served:
        return JobDecision(JobAction.STOP, cause, f"it is not in controller.partitions: {reason}")
    if not job.requeued_from and (refusal := _site_refusal(job, history, cause, config, now)):
        return JobDecision(JobAction.STOP, cause, f"{refusal}: {reason}")
    ran, (retry_action, why_not, delay) = _ask_retry_policy(
        job, history, result, cause, limits, now
    )
    if retry_action is retry.RetryAction.STOP and not job.requeued_from:
        return JobDecision(JobAction.STOP, cause, f"{why_not}: {reason}")

    suspect = (result.payload(ExitInfo).suspect or "") if result else ""
    is_out_already = fault and fault.node == suspect  # and may be healthy when it returns
    avoid = nodes_to_avoid(job, "" if is_out_already else suspect, item.nodes_in_service, lemons)
    if avoid:
        reason += f"; it avoids {avoid}"
    action = JobAction.RESUBMIT_FROM_ZERO if history.saved_step is None else JobAction.RESUBMIT
    return JobDecision(action, cause, reason, avoid, ran, delay)


def overdue_step(job: Job, history: History, now: float) -> str | None:
    """Return the srun step that outlives its launcher. srun can wait for ever for a node."""
    last = history.last(Kind.STARTED, *RESULTS, attempt=job.attempt)
    if last and now > last.time + _STEP_EXIT_TIMEOUT_SECONDS:
        return last.payload(ExitInfo).slurm_step or None
    return None


def _before_requeue(job: Job) -> Job:
    """Return a job that Slurm holds after a failure as it was then. A requeue sets submit_time."""
    ended = {"state": "FAILED", "restarts": job.restarts - 1, "end_time": job.submit_time}
    return msgspec.structs.replace(job, start_time=0, **ended)


def _nothing(reason: str) -> JobDecision:
    return JobDecision(JobAction.NOTHING, Cause.UNKNOWN, reason)


def _is_in(job: Job, partitions: tuple[str, ...]) -> bool:
    return not set(partitions).isdisjoint(job.partition.split(","))


def _classify_end(
    item: WorkItem, history: History, result: Event | None
) -> tuple[bool, Cause, str] | None:
    """Return whether a retry could help, the cause and the reason; or None after a success."""
    job = item.job
    # After its signal a job may exit with any code, even with 0.
    if eviction := item.eviction or (None if result else eviction_in(history, item.attempt)):
        return True, eviction.cause or Cause.UNKNOWN, (job.notice or eviction).reason
    if job.running:
        return True, Cause.NODE_FAILURE, "its batch host is lost"
    # Batch scripts and srun garble exit codes, so the launcher's result outranks them.
    if result and result.cause:
        may_retry = result.kind is Kind.INTERRUPTED or job.requeued_from is not None
        return may_retry, result.cause, result.reason
    if job.requeued_from:
        return True, Cause.UNKNOWN, ""
    if result and not job.ended_by_slurm:  # else the batch script had more to do
        return None
    if job.state == "COMPLETED" and not _hides_an_interruption(item, history):
        return None
    cause, reason = _cause_from_slurm(job)
    return cause.worth_retrying, cause, reason


def _site_refusal(
    job: Job, history: History, cause: Cause, config: ControllerConfig, now: float
) -> str | None:
    """Return why the controller's config forbids another attempt, if it does."""
    has_asked = job.has_opted_in or history.last(Kind.SUBMITTED, Kind.STARTED, Kind.SAVED)
    if cause is Cause.TIME_LIMIT and not has_asked:
        return "it might only start over; if it resumes from a checkpoint, give --comment=resurge"
    earlier = history.all(Kind.RESUBMITTED, Kind.REQUEUED)
    resubmissions = sum(event.cause is not Cause.EVACUATED for event in earlier)
    is_limited = cause is not Cause.EVACUATED
    if is_limited and config.max_comebacks is not None and resubmissions >= config.max_comebacks:
        return f"it was resubmitted {resubmissions} times (controller.max_comebacks)"
    starts = [e.time for e in history.events if e.kind is not Kind.SUBMITTED] + [job.start_time]
    age = now - min(filter(None, starts), default=now)
    if config.max_run_time and age > config.max_run_time:
        return f"the run began {age / 3600:.1f} h ago (controller.max_run_time)"
    return None


def _ask_retry_policy(
    job: Job, history: History, result: Event | None, cause: Cause, limits: RetryConfig, now: float
) -> tuple[float, retry.RetryDecision]:
    """Return for how long the attempt ran, and the decision."""
    if result and result.payload(RetryInfo).delay is not None:
        chosen = retry.Retry.of(result)
        ran = chosen.failure.ran
        if result.kind is Kind.INTERRUPTED and result.cause is cause:
            # The launcher has asked the policy already, with its owner's --retry.
            return ran, retry.RetryDecision(retry.RetryAction.RESUBMIT, delay=chosen.delay)
    else:
        ended = job.end_time if job.ended else now  # one that has lost its batch host runs on
        ran = max(ended - job.start_time, 0) if job.start_time and not job.requeued_from else 0
    past = retry.RetryHistory.of(history, limits)
    options = retry.RetryOptions(can_resubmit=True)
    return ran, retry.decide_retry(past, retry.Failure(cause, ran), options, limits)


def _hides_an_interruption(item: WorkItem, history: History) -> bool:
    """Return whether a COMPLETED job was interrupted. A trailing `echo` makes any job complete."""
    code = _step_exit_code(item.job)
    launcher_died = history.last(Kind.STARTED, attempt=item.attempt) is not None
    return launcher_died or code == EXIT_INTERRUPTED or bool(code and item.fault)


def _step_exit_code(job: Job) -> int:
    """Slurm carries the steps' highest code across a requeue, so only a first attempt's counts."""
    return 0 if job.restarts else job.highest_step_exit_code


def _cause_from_slurm(job: Job) -> tuple[Cause, str]:
    if job.preempted:
        return Cause.PREEMPTED, "it was preempted"
    if job.state == "TIMEOUT":
        return Cause.TIME_LIMIT, "it reached its time limit"
    if job.state == "DEADLINE":
        return Cause.CANCELLED, "it reached its --deadline"
    if job.state in ("NODE_FAIL", "BOOT_FAIL"):
        return Cause.NODE_FAILURE, "one of its nodes failed"
    if job.state == "OUT_OF_MEMORY":
        return Cause.HOST_OOM, "it ran out of memory"
    code = job.exit_code or _step_exit_code(job)
    # Signals come first, since the peers of a killed launcher exit with 75.
    if 128 < code <= 128 + 64 and code != 128 + signal.SIGINT:
        return Cause.SIGNAL, f"it was killed by signal {code - 128}"
    if EXIT_INTERRUPTED in (job.exit_code, _step_exit_code(job)):
        return Cause.UNKNOWN, f"it exited with {EXIT_INTERRUPTED}"
    if code == 128 + signal.SIGINT:
        return Cause.CANCELLED, "it was stopped by SIGINT"
    if job.state == "COMPLETED":
        return Cause.UNKNOWN, "its launcher exited without recording a result"
    return Cause.USER_ERROR, f"it ended as {job.state} with exit code {code}"
