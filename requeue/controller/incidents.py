"""From Slurm's jobs and nodes to the jobs that need a decision, each with its evidence. Pure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from ckpt.runs.record import predecessor_of
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, one_line
from slurm_hooks.slurm.model import Job, Node

_LONGEST_DYING_SECONDS = 3 * 3600


class NodeFault(msgspec.Struct, frozen=True):
    node: str
    time: int
    cause: Cause
    reason: str
    is_mild: bool = False  # the node's jobs were left to finish
    attempt: str = ""  # the one that had the faulty GPU, if that is known

    def may_explain(self, attempt: Attempt, ended: float, window: float) -> bool:
        """Whether it can be why that attempt ended. `window` is how late a fault may show."""
        if self.time > ended + window:
            return False
        # A job can wait out a collective's timeout for long after its GPU was lost.
        is_recent = self.time >= ended - (window if self.is_mild else _LONGEST_DYING_SECONDS)
        is_anothers = self.attempt and self.attempt != str(attempt)
        return is_recent and not (is_anothers and self.time < ended - window)


class WorkItem(msgspec.Struct, frozen=True):
    """A job that has ended, waits after a requeue, has lost its batch host, or may be a stray.

    Or one that runs as it should, and whose events are wanted.
    """

    job: Job
    fault: NodeFault | None = None  # the first of its nodes'
    room: int = 0  # the nodes in service in its partition
    news_since: float | None = None  # for one that needs no decision

    @property
    def attempt(self) -> Attempt:
        return self.job.waiting_after or self.job.attempt

    @property
    def occasion(self) -> tuple[Attempt, str, bool]:
        """What, when it changes, calls for a new decision."""
        return self.job.attempt, self.job.state, self.fault is not None

    @property
    def is_urgent(self) -> bool:
        """Whether it may well have to come back."""
        if self.news_since is not None:
            return False
        if self.job.state == "COMPLETED":
            return bool(self.job.highest_step_exit_code or self.fault)
        return self.job.state != "CANCELLED"


class ClusterSnapshot:
    def __init__(self, nodes: Iterable[Node], late_fault_window: float) -> None:
        self._window = late_fault_window
        self._faults: dict[str, NodeFault] = {}
        self._down: set[str] = set()
        self._room: Counter[str] = Counter()
        for node in nodes:
            if "down" in node.states:
                self._down.add(node.name)
            if fault := _fault_of(node):
                self._faults[node.name] = fault
            elif not node.out_of_service:
                self._room.update(node.partitions)

    def incidents(self, jobs: Iterable[Job], ran_on: Mapping[int, str]) -> Iterator[WorkItem]:
        """`ran_on` has the nodes of requeued jobs, which Slurm no longer shows."""
        for job in jobs:
            if job.ended:
                yield self.incident(job)
            elif job.waiting_after:
                yield self.incident(msgspec.structs.replace(job, nodes=ran_on.get(job.id, "")))
            elif job.running and job.batch and job.batch_host in self._down:
                yield WorkItem(job, self._faults[job.batch_host], self._room[job.partition])
            elif job.held_by_user and predecessor_of(job):
                yield WorkItem(job)

    def incident(self, job: Job) -> WorkItem:
        faults = [self._faults[name] for name in job.hosts if name in self._faults]
        ended = job.end_time if job.ended else job.submit_time  # which a requeue sets
        attempt = job.waiting_after or job.attempt
        related = (fault for fault in faults if fault.may_explain(attempt, ended, self._window))
        first = min(related, key=lambda fault: fault.time, default=None)
        return WorkItem(job, first, self._room[job.partition])


def _fault_of(node: Node) -> NodeFault | None:
    if node.drained_by_resurge:
        case, reason = node.case, f"{node.name} was drained: {one_line(node.fault)}"
        if case.evicted:  # the job that the case names had the first fault, not this one
            return NodeFault(node.name, case.evicted, case.cause, reason)
        return NodeFault(
            node.name, node.drained_at, case.cause, reason, bool(case.mild), case.attempt
        )
    if "down" in node.states:
        reason = f"{node.name} is down: {one_line(node.reason)}"
        return NodeFault(node.name, node.reason_time, Cause.NODE_FAILURE, reason)
    return None
