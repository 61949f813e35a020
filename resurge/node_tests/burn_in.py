"""`resurge burn-in`: a long node test of nodes that are drained or idle.

Slurm starts no job on a drained node, so the runners start outside any job. The nodes' states are
never touched, and a reservation that lapses by itself keeps users' jobs off them.
"""

import os
import pwd
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

from requeue.fleet.node_tests import (
    TIMED_TRIALS,
    NodeTestHistory,
    NodeTestResult,
    Speeds,
    may_test_nodes,
    node_test_environment,
    publish_results,
    submit_node_test,
)
from requeue.fleet.nodes import select_nodes
from requeue.ledger.ledger import Ledger, ledger_path
from resurge.node_tests.run import Conclusion, conclude, fault_conclusions, node_test
from resurge.preflight.results import PreflightOptions
from resurge.preflight.runner_pool import direct_runners
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Verdict
from slurm_hooks.core.hostlist import expand, format_host_list
from slurm_hooks.core.log import log
from slurm_hooks.node.remediation.node_tests import node_test_command
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Node
from slurm_hooks.slurm.settings import partitions_by_tier

_MAX_NODES = 1024
_MIN_ROUNDS = 2  # a bad result needs a second to confirm it
_RESERVATION = "resurge-burn-in-"
_RESERVED_MINUTES, _RENEW_SECONDS = 3, 30
_RESULTS_PER_JOB = 64  # they are one argument of scontrol, and Linux takes 128 KiB
_PASSES = Verdict.HEALTHY, Verdict.WARNING

# Called after each round, with their number and the results so far
OnRound = Callable[[int, Sequence[NodeTestResult]], None]


class BurnedInNode(msgspec.Struct):
    """What `resurge burn-in --json` prints of one node."""

    node: str
    verdict: Verdict
    reason: str
    resumed: bool
    in_service: bool
    speeds: Speeds

    @property
    def has_passed(self) -> bool:
        """Whether the test could check it, and found no fault."""
        return self.verdict in _PASSES


def run_burn_in(
    config: Config, hostlist: str, duration: float, resume: bool, on_round: OnRound
) -> list[BurnedInNode]:
    """Test the nodes for `duration` seconds after DCGM. With `resume`, return those that pass."""
    slurm = Slurm(config.slurm)
    if len(names := select_nodes(slurm.nodes(), hostlist)) > _MAX_NODES:
        raise ResurgeError(f"a burn-in takes at most {_MAX_NODES:,} nodes; run several")
    if not may_test_nodes(slurm):
        raise ResurgeError("a burn-in takes root; users can test nodes with `resurge preflight`")
    with _reserved(slurm, names):
        _await_empty(slurm, names)
        known = slurm.nodes()
        nodes = [known[name] for name in names]
        results = _test(config, nodes, duration, resume, on_round)
    _record(config, nodes[0], results)
    after = slurm.nodes()
    return [
        BurnedInNode(
            result.node,
            Verdict(result.info.verdict),
            result.reason,
            resumed=resume and node.out_of_service and not after[node.name].out_of_service,
            in_service=not after[node.name].out_of_service,
            speeds={t: speed for t in TIMED_TRIALS if (speed := getattr(result.info, t))},
        )
        for node, result in zip(nodes, results, strict=True)
    ]


def _test(
    config: Config, nodes: Sequence[Node], duration: float, resume: bool, on_round: OnRound
) -> list[NodeTestResult]:
    names, env = [node.name for node in nodes], node_test_environment(Slurm(config.slurm))
    runners = direct_runners(config, nodes, node_test_command("runner", True), env)
    history = NodeTestHistory.load(Ledger.if_readable(ledger_path(config.controller)))
    required = {node.name: node.drain_record.required_trials for node in nodes}
    plan = msgspec.structs.replace(history.plan("burn-in", names), required=required)
    level, timeout = config.dcgm.level_before_return, config.recovery.deep_timeout
    options = PreflightOptions(dcgm_level=level, dcgm_timeout=timeout)
    with node_test(config, runners, plan, options) as rounds:
        started = 0.0
        for count, scorecard in enumerate(rounds, 1):
            started = started or time.monotonic()
            on_round(count, results := [scorecard.result(name) for name in names])
            if count >= _MIN_ROUNDS and time.monotonic() - started >= duration:
                break
        # While the runners still keep the agents from returning the nodes
        conclusions = fault_conclusions(scorecard, names)
        for node, result in zip(nodes, results, strict=True):
            if resume and node.out_of_service and result.info.verdict in _PASSES:
                conclusions[node.name] = Conclusion(resume_from=node.reason)
        conclude(runners, conclusions)
    return results


@contextmanager
def _reserved(slurm: Slurm, names: Sequence[str]) -> Iterator[None]:
    """Keep new jobs off the nodes, even if one is resumed. After a crash, that soon lapses."""
    listed = slurm.run("scontrol", "--oneliner", "show", "reservation")
    for other, hosts in re.findall(
        rf"(?m)^ReservationName=({_RESERVATION}\S+) .*? Nodes=(\S+)", listed
    ):
        if taken := set(names).intersection(expand(hosts)):
            raise ResurgeError(
                f"another burn-in has {format_host_list(taken)}; if it has died, wait "
                f"{_RESERVED_MINUTES} minutes or run `scontrol delete ReservationName={other}`"
            )
    name, is_over = f"ReservationName={_RESERVATION}{os.urandom(4).hex()}", threading.Event()
    end = f"EndTime=now+{_RESERVED_MINUTES}minutes"

    def renew() -> None:
        while not is_over.wait(_RENEW_SECONDS):
            try:
                slurm.run("scontrol", "update", name, end)
            except SlurmError as error:
                log.error("cannot renew the nodes' reservation: %s", error)

    try:
        slurm.run(
            *("scontrol", "create", "reservation", name, "StartTime=now", end),
            *("Flags=MAINT,IGNORE_JOBS", f"Nodes={format_host_list(names)}"),
            f"Users={pwd.getpwuid(os.geteuid()).pw_name}",
        )
        threading.Thread(target=renew, daemon=True).start()
        yield
    finally:
        is_over.set()
        with suppress(SlurmError):
            slurm.run("scontrol", "delete", name)


def _await_empty(slurm: Slurm, names: Sequence[str]) -> None:
    """Cancel the idle tests on the nodes, and refuse nodes that have any other job."""

    def is_empty() -> bool:
        jobs = [job for job in slurm.jobs_on(format_host_list(names)) if job.nodes]
        for job in (job for job in jobs if job.state != "COMPLETING"):
            if not job.is_node_test:
                hosts = format_host_list(set(names).intersection(job.hosts))
                raise ResurgeError(
                    f"job {job.handle} runs on {hosts}; drain that, and wait until it is empty"
                )
            slurm.cancel(job)
        return not jobs

    wait_until(is_empty, "the nodes' jobs to complete; see `squeue`")


def _record(config: Config, node: Node, results: Sequence[NodeTestResult]) -> None:
    """Leave the results in jobs that never run, which the controller reads and cancels."""
    slurm = Slurm(config.slurm)
    try:
        own = (name for name in partitions_by_tier(slurm) if name in node.partitions)
        partition = config.node_tests.partition or next(own, "")
        for start in range(0, len(results), _RESULTS_PER_JOB):
            job_id = submit_node_test(config, partition, "--hold", "--time=1", "--wrap=true")
            publish_results(slurm, job_id, results[start : start + _RESULTS_PER_JOB])
            if not config.controller.enabled:
                slurm.run("scancel", str(job_id))
    except SlurmError as error:
        log.error("the results will be missing from the ledger: %s", error)
