"""Decides which idle nodes to test, with which partners, and which tests must give way. No I/O.

Slurm does not tell which nodes a waiting job could use. But a job that has gone on waiting beside
idle nodes has no use for them. So a test starts only once its partitions have been quiet for
`idle_for`, and gives way as soon as something changes that could let a job start.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from requeue.fleet.node_tests import NodeTestHistory
from slurm_hooks.core.config import NodeTestConfig
from slurm_hooks.core.findings import Verdict
from slurm_hooks.core.units import format_duration
from slurm_hooks.node.remediation.policy import PAIRED_TRIAL
from slurm_hooks.slurm.model import Job, Node

MAX_PENDING_SECONDS = 180  # behind a waiting job, only backfill starts a test
_DAY = 86400
_BACKFILL_RESOLUTION_SECONDS = 60
# The states beside IDLE that do not keep a test off a node
_HARMLESS_STATES = {"cloud", "dynamic", "dynamic_norm", "dynamic_future", "planned"}
# How the reasons start for which a job waits whatever nodes are free
_NOT_FOR_NODES = (
    *("JobHeld", "Dependency", "BeginTime", "JobArrayTaskLimit", "Licenses", "BadConstraints"),
    *("QOSMax", "AssocMax", "AssocGrp", "MaxJobs", "Partition", "Invalid"),
)
_NOT_YET_SCHEDULED = "None"


class NewTest(NamedTuple):
    """A test to start. Its first node is the one that `reason` is about."""

    nodes: list[str]
    partition: str
    gpus: int  # of each node
    reason: str
    confirms: bool = False


@dataclass
class _Demand:
    """Sums up the waiting jobs that the free nodes of one partition, tests included, may hold."""

    changed_at: float = 0  # when one last came, or gained a node that it may have lacked
    # The same, and that job, among those that cannot simply start on other idle nodes
    claimed_at: float = 0
    claimant: Job | None = None
    planned: dict[int, Job] = field(default_factory=dict)  # those of several nodes, by their start


def nodes_of_test(job: Job) -> list[str]:
    """Return the nodes of a test, which Slurm lists only once it runs."""
    return job.hosts or [name for name in job.comment.split(",") if name]


class IdlePolicy:
    """Remembers since when nodes are idle and jobs wait, and decides from that."""

    def __init__(self, config: NodeTestConfig, history: NodeTestHistory) -> None:
        self._config, self._history = config, history
        self._nodes: dict[str, Node] = {}
        self._under_test: set[str] = set()
        self._idle_since: dict[str, float] = {}  # a test does not interrupt it
        self._waiting_since: dict[tuple[int, str], float] = {}  # by id and reason
        self._demand: dict[str, _Demand] = defaultdict(_Demand)  # by partition

    def see(self, jobs: Collection[Job], nodes: Collection[Node], now: float) -> None:
        """Take the jobs and nodes of one pass."""
        self._nodes = {node.name: node for node in nodes}
        tests = (job for job in jobs if job.is_node_test and not job.ended)
        self._under_test = {name for job in tests for name in nodes_of_test(job)}
        self._idle_since = {
            node.name: self._idle_since.get(node.name, now)
            for node in nodes
            if node.name in self._under_test or node.states - _HARMLESS_STATES == {"idle"}
        }
        waiting = [job for job in jobs if _waits_for_nodes(job)]
        keys = ((job.id, job.reason) for job in waiting)
        self._waiting_since = {key: self._waiting_since.get(key, now) for key in keys}
        self._sum_up_demand(waiting)

    def reason_to_cancel(self, test: Job, submitted: float, now: float) -> str | None:
        """Return why a test must end. It was `submitted` by this pass's clock, or 0 if unknown."""
        if not self._config.when_idle:
            return "node_tests.when_idle is false"
        nodes = [self._nodes[name] for name in nodes_of_test(test) if name in self._nodes]
        for partition in sorted({partition for node in nodes for partition in node.partitions}):
            if job := _held_up_job(self._demand[partition], test, submitted):
                return f"job {job.handle} could use its nodes"
        if test.pending and (out := next((n for n in nodes if n.out_of_service), None)):
            return f"{out.name} is out of service"
        if test.pending and now - test.submit_time > MAX_PENDING_SECONDS:
            return f"it has not started ({test.reason})"
        return None

    def new_tests(
        self,
        partitions: Sequence[str],
        lemons: Sequence[str],
        postponed: Collection[str],
        now: float,
    ) -> Iterator[NewTest]:
        """Yield the tests to start, the most urgent first, each in the first fitting partition."""
        free = self._free_nodes(partitions, postponed, now)
        reasons = self._due(free, lemons, now)
        testable = sum(bool(node.gpus) for node in self._nodes.values())
        allowed, busy = int(self._config.max_share * testable), len(self._under_test)
        for name, reason in reasons.items():
            if name not in free or not (test := self._with_partners(name, reason, free, now)):
                continue
            if busy and busy + len(test.nodes) > allowed:
                return  # rather than let smaller tests overtake it for ever
            busy += len(test.nodes)
            for taken in test.nodes:
                del free[taken]
            yield test

    def nodes_in(self, partition: str) -> list[str]:
        """Return the names of a partition's nodes."""
        return [node.name for node in self._nodes.values() if partition in node.partitions]

    def _sum_up_demand(self, waiting: Sequence[Job]) -> None:
        # By partition: the nodes that are idle, also those under test, and those partly in use
        idle, whole, partly = Counter[str](), Counter[str](), Counter[str]()
        last_freed: dict[str, float] = defaultdict(float)
        for node in (node for node in self._nodes.values() if not node.out_of_service):
            is_under_test = node.name in self._under_test
            for partition in node.partitions:
                whole[partition] += is_under_test or "idle" in node.states
                partly[partition] += not is_under_test and "mixed" in node.states
                if since := self._idle_since.get(node.name):
                    idle[partition] += not is_under_test
                    last_freed[partition] = max(since, last_freed[partition])
        self._demand.clear()
        for job in waiting:
            for partition in job.partition.split(","):
                if job.node_count > whole[partition] + partly[partition]:
                    continue
                demand, since = self._demand[partition], self._waiting_since[job.id, job.reason]
                if job.node_count > 1:
                    demand.planned[job.start_time] = job
                    if job.node_count <= whole[partition]:
                        since = max(since, last_freed[partition])
                demand.changed_at = max(since, demand.changed_at)
                # Slurm will start such a job on other nodes, or else give it a reason.
                has_room = job.reason == _NOT_YET_SCHEDULED and job.node_count <= idle[partition]
                if since > demand.claimed_at and not has_room:
                    demand.claimed_at, demand.claimant = since, job

    def _free_nodes(
        self, partitions: Sequence[str], postponed: Collection[str], now: float
    ) -> dict[str, str]:
        """Return the partition of each node that a test may have, the longest untested first."""
        settled = now - self._config.idle_for
        wanted = {name for name, demand in self._demand.items() if demand.changed_at > settled}
        free = {}
        for name, since in self._idle_since.items():
            node, is_taken = self._nodes[name], name in self._under_test or name in postponed
            partition = next((p for p in partitions if p in node.partitions), None)
            is_spare = since <= settled and not is_taken and wanted.isdisjoint(node.partitions)
            if node.gpus and partition and is_spare:
                free[name] = partition
        return dict(sorted(free.items(), key=lambda item: self._history.tested_at.get(item[0], 0)))

    def _due(self, nodes: Collection[str], lemons: Sequence[str], now: float) -> dict[str, str]:
        """Return why each of these nodes wants a test: lemons, then suspects, then in order."""
        due = {n: "it is a lemon" for n in lemons if n in nodes and self._age(n, now) >= _DAY}
        for name in nodes:
            if suspected := self._history.last(name).suspected:
                due.setdefault(name, f"a bad result in {suspected} needs confirming")
        for name in (name for name in nodes if self._is_overdue(name, now)):
            age = self._age(name, now)
            last = f"was {format_duration(age)} ago" if age < math.inf else "is unknown"
            due.setdefault(name, f"its last test {last}")
        return due

    def _with_partners(
        self, name: str, reason: str, free: Mapping[str, str], now: float
    ) -> NewTest | None:
        last, shape = self._history.last(name), (free[name], self._nodes[name].gpus)
        like = (other for other in free if other != name and self._are_alike(name, other, free))
        sound = (other for other in like if not self._history.last(other).suspected)
        if not last.suspected:
            return NewTest([name, *filter(None, [next(sound, None)])], *shape, reason)
        # Whether the node or its partner slows an all-reduce shows only with a third.
        count = 2 if PAIRED_TRIAL in last.suspected.split(",") else 1
        if first := next((other for other in sound if other != last.partner), None):
            rest = [n for n in free if n not in (name, first) and self._are_alike(name, n, free)]
            rest.sort(key=lambda other: bool(self._history.last(other).suspected))
            if len(partners := [first, *rest][:count]) == count:
                return NewTest([name, *partners], *shape, reason, confirms=True)
        if self._is_overdue(name, now):
            return NewTest([name], *shape, "no new partner is idle to confirm its bad result")
        return None

    def _are_alike(self, name: str, other: str, free: Mapping[str, str]) -> bool:
        models = {self._history.last(node).model for node in (name, other)} - {None}
        has_same_gpus = self._nodes[name].gpus == self._nodes[other].gpus and len(models) < 2
        return has_same_gpus and free[name] == free[other]

    def _is_overdue(self, name: str, now: float) -> bool:
        interval: float = self._config.interval
        if self._history.last(name).verdict == Verdict.COULD_NOT_CHECK:
            interval = min(interval, _DAY)
        return self._age(name, now) >= interval

    def _age(self, name: str, now: float) -> float:
        return now - self._history.tested_at.get(name, -math.inf)


def _held_up_job(demand: _Demand, test: Job, submitted: float) -> Job | None:
    if demand.claimed_at > submitted:
        return demand.claimant
    # Backfill notices what we cannot: that enough of a partly used node has come free.
    starts = range(test.end_time, test.end_time + _BACKFILL_RESOLUTION_SECONDS + 1)
    return next(filter(None, map(demand.planned.get, starts)), None) if test.running else None


def _waits_for_nodes(job: Job) -> bool:
    if not job.pending or job.is_node_test:
        return False
    return not (job.reason.startswith(_NOT_FOR_NODES) or job.held_by_requeue)
