"""Starts and cancels the tests of idle nodes for the leading controller, and takes their results.

Slurm's queue is all its state: whichever controller leads finds the tests there.
"""

import math
import shlex
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from requeue.fleet.idle_policy import MAX_PENDING_SECONDS, IdlePolicy, NewTest, nodes_of_test
from requeue.fleet.node_tests import (
    NodeTestHistory,
    NodeTestResult,
    may_test_nodes,
    read_results,
    submit_node_test,
)
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.core.findings import Verdict
from slurm_hooks.core.hostlist import format_host_list
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import NodeTestInfo
from slurm_hooks.node.remediation.node_tests import node_test_command
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.model import Job, Node
from slurm_hooks.slurm.settings import partitions_by_tier

_STARTS_PER_PASS, _START_SECONDS = 4, 2  # so that no pass takes long
_MAX_BUSY_SHARE = 0.2  # of the controller's time, for starting tests
_POSTPONE_SECONDS = 3600  # for nodes on which Slurm would not start a test
_PARTITIONS_SECONDS = 300
_GAVE_WAY = ("CANCELLED", "PREEMPTED", "DEADLINE")


class IdleTester(Collector):
    """Carries out the policy on the main thread. The server's threads read its metrics."""

    def __init__(self, config: Config) -> None:
        self._config, self._slurm = config, Slurm(config.slurm)
        self._history = NodeTestHistory()
        self._policy = IdlePolicy(config.node_tests, self._history)
        self._is_on, self._first_test, self._next_start = False, 0.0, 0.0
        self._submitted: dict[int, float] = {}  # by job id
        self._postponed: dict[str, float] = {}  # until when, by node
        self._partitions, self._partitions_read_at = list[str](), -math.inf
        self._verdicts = Counter[str]()
        self._under_test, self._oldest_test = 0, math.inf

    def take_over(self, history: NodeTestHistory, now: float) -> None:
        """Start anew from the ledger's history, as a controller that has come to lead."""
        self._history, self._policy = history, IdlePolicy(self._config.node_tests, history)
        self._first_test = min(history.tested_at.values(), default=now)
        self._is_on = self._config.node_tests.when_idle and may_test_nodes(self._slurm)
        if self._config.node_tests.when_idle and not self._is_on:
            log.warning("this controller tests no idle nodes, since it does not run as root")

    def stand_by(self) -> None:
        """Leave the gauges to the controller that leads."""
        self._under_test, self._oldest_test = 0, math.inf

    def run_once(
        self, jobs: Collection[Job], nodes: Collection[Node], lemons: Sequence[str], now: float
    ) -> list[Event]:
        """Make one pass, and return its events. It only logs Slurm's errors."""
        tests = [job for job in jobs if job.is_node_test]
        events = [event for job in tests for event in _events_of(job) if self._history.add(event)]
        self._verdicts.update(event.payload(NodeTestInfo).verdict for event in events)
        self._submitted = {job.id: self._submitted.get(job.id, 0) for job in tests}
        self._under_test = sum(len(job.hosts) for job in tests if job.running)
        if self._is_on:
            self._policy.see(jobs, nodes, now)
            testable = (node.name for node in nodes if node.gpus and not node.out_of_service)
            checked = (self._history.checked_at.get(name, self._first_test) for name in testable)
            self._oldest_test = min(checked, default=math.inf)
        try:
            self._cancel([job for job in tests if job.pending or job.running], now)
            if self._is_on and (began := time.monotonic()) >= self._next_start:
                try:
                    events += self._start(lemons, now, began + _START_SECONDS)
                finally:
                    self._next_start = began + (time.monotonic() - began) / _MAX_BUSY_SHARE
        except SlurmError as error:
            log.error("the tests of idle nodes have to wait: %s", error)
        return events

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics for one scrape."""
        tests = CounterMetricFamily("resurge_node_tests", "Finished node tests", labels=["verdict"])
        for verdict in Verdict:
            tests.add_metric([verdict.value], self._verdicts[verdict.value])
        yield tests
        yield GaugeMetricFamily("resurge_nodes_under_test", "In idle tests", self._under_test)
        if (oldest := self._oldest_test) < math.inf:
            meaning = "How long a node in service has at most gone without a test that checked it"
            age = time.time() - oldest
            yield GaugeMetricFamily("resurge_oldest_node_test_age_seconds", meaning, age)

    def _cancel(self, tests: Sequence[Job], now: float) -> None:
        handles = []
        for job in tests:
            if not (nodes := nodes_of_test(job)):  # it only carries the results of a burn-in
                if read_results(job) or now - job.submit_time > MAX_PENDING_SECONDS:
                    handles.append(job.handle)
            elif reason := self._policy.reason_to_cancel(job, self._submitted[job.id], now):
                log.info("cancelling the test of %s: %s", format_host_list(nodes), reason)
                handles.append(job.handle)
                if job.pending and now - job.submit_time > MAX_PENDING_SECONDS:
                    self._postponed |= dict.fromkeys(nodes, now + _POSTPONE_SECONDS)
        if handles:
            self._slurm.run("scancel", *handles)

    def _start(self, lemons: Sequence[str], now: float, deadline: float) -> list[Event]:
        if now - self._partitions_read_at > _PARTITIONS_SECONDS:
            chosen = self._config.node_tests.partition
            self._partitions = [p for p in partitions_by_tier(self._slurm) if chosen in ("", p)]
            self._partitions_read_at = now
        self._postponed = {name: until for name, until in self._postponed.items() if now < until}
        tests = self._policy.new_tests(self._partitions, lemons, self._postponed, now)
        for test in islice(tests, _STARTS_PER_PASS):
            hosts = format_host_list(test.nodes)
            try:
                job_id = self._submit(test)
            except Unreachable:
                raise
            except SlurmError as error:
                alike = self._policy.nodes_in(test.partition)
                self._postponed |= dict.fromkeys(alike, now + _POSTPONE_SECONDS)
                remedy = "check node_tests.partition, qos, account and time_limit"
                reason = f"no node of {test.partition} is tested for an hour: {error}; {remedy}"
                return [Event(kind=Kind.TROUBLE, reason=one_line(reason))]
            self._submitted[job_id] = now
            log.info("job %d tests %s, for %s: %s", job_id, hosts, test.nodes[0], test.reason)
            if time.monotonic() > deadline:
                break
        return []

    def _submit(self, test: NewTest) -> int:
        plan = self._history.plan("idle", test.nodes)
        if test.confirms:
            trials = {name: self._history.last(name).suspected for name in test.nodes}
            plan = replace(plan, suspected={n: t.split(",") for n, t in trials.items() if t})
        minutes, names = math.ceil(self._config.node_tests.time_limit / 60), ",".join(test.nodes)
        # With the deadline, Slurm itself removes a test that a dead controller has left waiting.
        deadline = minutes * 60 + 2 * MAX_PENDING_SECONDS
        return submit_node_test(
            self._config,
            test.partition,
            *("--priority=1", f"--time={minutes}", f"--deadline=now+{deadline}"),
            *(f"--nodes={len(test.nodes)}", f"--nodelist={names}", f"--comment={names}"),
            *("--exclusive", "--mem=0", f"--gres=gpu:{test.gpus}", "--no-kill"),
            f"--wrap=exec {shlex.join(node_test_command('idle', plan))}",
        )


def _events_of(job: Job) -> list[Event]:
    """Return a job's results, each with the same time whenever and by whomever it is read."""
    if not nodes_of_test(job):
        return [result.as_event(job.submit_time) for result in read_results(job)]
    if not job.ended:
        return []
    results = read_results(job)
    if not results and job.state not in _GAVE_WAY:
        reason = f"job {job.handle} ended as {job.state} with no result; try `resurge burn-in`"
        info = NodeTestInfo(Verdict.COULD_NOT_CHECK.value, "idle")
        results = [NodeTestResult(name, reason, info) for name in nodes_of_test(job)]
    return [result.as_event(job.end_time) for result in results]
