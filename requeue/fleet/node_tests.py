"""What the controller and the node tests share: a test's plan, its results, and the nodes' past.

Results travel in the AdminComment of a job of root's. No user can write that, and the controller
reads it with each poll, so it takes neither Redis nor a shared file system.
"""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from json import JSONDecoder
from typing import Literal

import msgspec

from requeue.ledger.ledger import Ledger
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.findings import Verdict
from slurm_hooks.core.payloads import NodeTestInfo, to_attributes
from slurm_hooks.node.remediation.policy import PAIRED_TRIAL
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import NODE_TEST_DIRECTORY, NODE_TEST_JOB, Job

Speeds = dict[str, float]  # by trial

TIMED_TRIALS = ("matmul", "host_copy", "local_all_reduce", PAIRED_TRIAL)
_REMEMBERED_TESTS, _MEMORY_SECONDS = 5, 60 * 86400
_KEPT_VARIABLES = ("PATH", "SLURM_CONF", "NCCL_", "GLOO_")


class NodeTestPlan(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tells a test what is known of its nodes."""

    test: Literal["idle", "burn-in", "retest"]
    like_nodes: dict[str, Speeds] = {}  # the median, by model
    own_past: dict[str, dict[str, Speeds]] = {}  # the best, by node and model
    suspected: dict[str, list[str]] = {}  # by node, the trials whose bad result it is to confirm
    required: dict[str, Speeds] = {}  # by node, the trials that have drained it

    def usual_speed(self, node: str, model: str, trial: str) -> float:
        """Return the speed to expect of a node, or 0 if nothing is known."""
        own = self.own_past.get(node, {}).get(model, {})
        known = self.like_nodes.get(model, {}), own, self.required.get(node, {})
        return max(speeds.get(trial, 0) for speeds in known)


class NodeTestResult(msgspec.Struct, frozen=True):
    """Holds what a test has concluded of one node."""

    node: str
    reason: str
    info: NodeTestInfo

    def as_event(self, at: float) -> Event:
        """Return it for the ledger."""
        attributes = to_attributes(self.info)
        reason = f"{self.info.test} test: {self.reason}"
        return Event(
            time=at, node=self.node, kind=Kind.TESTED, reason=reason, attributes=attributes
        )


class _StoredResults(msgspec.Struct):
    version: Literal[1]
    results: list[NodeTestResult]


class NodeTestHistory:
    """Holds each node's last few tests. It is a fold over the ledger's events."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._tests: dict[str, list[NodeTestInfo]] = {}
        self.tested_at: dict[str, float] = {}
        self.checked_at: dict[str, float] = {}  # by a test that could check it
        for event in events:
            self.add(event)

    @classmethod
    def load(cls, ledger: Ledger | None) -> "NodeTestHistory":
        """Return the history in a ledger, or none where there is no ledger."""
        return cls(ledger.of_kinds([Kind.TESTED], time.time() - _MEMORY_SECONDS) if ledger else ())

    def add(self, event: Event) -> bool:
        """Take a TESTED event, and return whether it is new."""
        node, info = event.node or "", event.payload(NodeTestInfo)
        if event.time <= self.tested_at.get(node, 0):
            return False
        self.tested_at[node] = event.time
        if info.verdict != Verdict.COULD_NOT_CHECK:
            self.checked_at[node] = event.time
        self._tests[node] = [*self._tests.get(node, ()), info][-_REMEMBERED_TESTS:]
        return True

    def last(self, node: str) -> NodeTestInfo:
        """Return a node's last test, or an empty one."""
        return self._tests[node][-1] if node in self._tests else NodeTestInfo()

    def plan(self, test: Literal["idle", "burn-in"], nodes: Collection[str]) -> NodeTestPlan:
        """Return the plan of a test of these nodes, with the speeds to expect."""
        samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for tests in self._tests.values():
            for trial, speed in _sound_speeds(tests[-1]).items():
                samples[tests[-1].model or ""][trial].append(speed)
        like_nodes = {
            model: {trial: statistics.median_high(speeds) for trial, speeds in trials.items()}
            for model, trials in samples.items()
        }
        return NodeTestPlan(test, like_nodes, {node: self._best_speeds(node) for node in nodes})

    def _best_speeds(self, node: str) -> dict[str, Speeds]:
        best: dict[str, Speeds] = defaultdict(dict)
        for info in self._tests.get(node, ()):
            for trial, speed in _sound_speeds(info).items():
                speeds = best[info.model or ""]
                speeds[trial] = max(speed, speeds.get(trial, 0))
        return best


def _sound_speeds(info: NodeTestInfo) -> Speeds:
    """Return the speeds of a test that found no fault, and so may set the standard for others."""
    if info.suspected or info.verdict == Verdict.FAULTY:
        return {}
    return {trial: speed for trial in TIMED_TRIALS if (speed := getattr(info, trial))}


def may_test_nodes(slurm: Slurm) -> bool:
    """Return whether we are slurmd's user, who owns the nodes' state: root, but in a sandbox."""
    return slurm.settings()["SlurmdUser"].endswith(f"({os.geteuid()})")


def node_test_environment(slurm: Slurm) -> dict[str, str]:
    """Return a test's environment, with nothing of an admin's shell that could change the test."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_VARIABLES)}
    return slurm.environment(kept | {"RESURGE_CONFIG": str(config_path())})


def submit_node_test(config: Config, partition: str, *options: str) -> int:
    """Submit a job that the controller knows as a node test."""
    slurm, tests = Slurm(config.slurm), config.node_tests
    chosen = {"partition": partition, "qos": tests.qos, "account": tests.account}
    arguments = [
        *(f"--job-name={NODE_TEST_JOB}", f"--chdir={NODE_TEST_DIRECTORY}", "--output=/dev/null"),
        *("--no-requeue", "--export=ALL"),
        *(f"--{key}={value}" for key, value in chosen.items() if value),
    ]
    return slurm.submit([*arguments, *options], env=node_test_environment(slurm))


def publish_results(slurm: Slurm, job_id: int, results: Sequence[NodeTestResult]) -> None:
    """Store results in a job, for the controller to find."""
    text = msgspec.json.encode(_StoredResults(1, list(results))).decode()
    slurm.run("scontrol", "update", f"JobId={job_id}", f"AdminComment={text}")


def read_results(job: Job) -> list[NodeTestResult]:
    """Return the results in a job of ours, or none if it has none yet."""
    try:  # others may have added to the field
        return msgspec.convert(
            JSONDecoder().raw_decode(job.admin_comment)[0], _StoredResults
        ).results
    except (ValueError, msgspec.ValidationError):
        return []
