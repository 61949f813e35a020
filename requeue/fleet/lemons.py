"""Scores nodes by the unexplained failures of the jobs that held them.

A *lemon* is a node that passes its health checks, and yet makes jobs fail. A node's score is a
CUSUM: the log of how much likelier its recent jobs' outcomes are if it is one. A failure adds the
less, the more the job was expected to fail anyway, by its size and its own past. Each hour of work
without a failure takes something away.
"""

import heapq
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import msgspec

from requeue.ledger.ledger import Ledger
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.files import decode_versioned
from slurm_hooks.core.units import plural

VERSION = 1
_LEDGER_KEY = "lemons"
LEMON_SCORE = 8
MAX_AVOIDED = 32  # lemons that one job is steered away from
_MAX_USER_SCORE = 3.5  # so that it takes three users to name a node, and none can frame it alone
_MAX_SCORE = 11  # from which a repaired node is clear within a week of work
_MEMORY_SECONDS = 28 * 86400
# Failures an hour: those that a lemon adds, and those of a sound node
_LEMON_RATE, _SOUND_RATE = 1 / 48, 1 / (200 * 24)
_LEMON_SHARE = 0.01  # of all nodes
# What a workload counts as having behind it before its first job
_PRIOR_FAILURES, _PRIOR_HOURS = 0.5, 1
_WORKLOAD_MEMORY_HOURS, _MAX_WORKLOADS = 1000, 20_000
_CULPRIT_ACCURACY = 0.7  # of a launcher that names a node
_LEAST_EVIDENCE, _MAX_EVIDENCE = 0.1, 20


class Workload(NamedTuple):
    """Identifies the jobs that run the same code, and so have the same bugs."""

    uid: int
    signature: str


class Symptom(NamedTuple):
    """Describes a failure, a hang or a slow rank that no known fault explains."""

    time: float
    job: int
    cause: Cause
    culprit: str = ""  # the node that the job's launcher has named


class Evidence(msgspec.Struct, frozen=True):
    """Describes one symptom that counts against a node."""

    time: float
    job: int
    uid: int
    cause: Cause
    nodes: int  # that the job held
    was_named: bool
    weight: float


class NodeScore(msgspec.Struct):
    """Holds what speaks against one node."""

    by_user: dict[int, float] = {}
    evidence: list[Evidence] = []  # the latest
    is_lemon: bool = False  # from LEMON_SCORE, until the score has halved

    @property
    def score(self) -> float:
        """The sum of all users' parts."""
        return sum(self.by_user.values())

    @property
    def reason(self) -> str:
        """Sum up the evidence."""
        users = plural(len({each.uid for each in self.evidence}), "user")
        failures = plural(len(self.evidence), "unexplained failure")
        return f"lemon score {self.score:.1f} (limit {LEMON_SCORE}), from {failures} of {users}"

    def _scale_to(self, score: float) -> None:
        factor = score / self.score
        self.by_user = {uid: part * factor for uid, part in self.by_user.items()}


class _Record(msgspec.Struct, array_like=True):
    """Holds a workload's past, in which old hours count less."""

    hours: float = 0
    failures: float = 0
    hours_since_failure: float = 0
    last_seen: float = 0


class LemonScores(msgspec.Struct):
    """Holds the score of every node that has one. The ledger stores it."""

    version: int = VERSION
    scored_until: float = 0
    nodes: dict[str, NodeScore] = {}
    _workloads: dict[str, _Record] = msgspec.field(default_factory=dict, name="workloads")

    @classmethod
    def load(cls, ledger: Ledger | None) -> "LemonScores":
        """Return the stored scores, or none where there is no ledger."""
        text = ledger and ledger.metadata(_LEDGER_KEY)
        return decode_versioned(text, cls, VERSION, "the lemon scores") if text else cls()

    def store(self, ledger: Ledger) -> None:
        """Replace the stored scores."""
        ledger.set_metadata(_LEDGER_KEY, msgspec.json.encode(self).decode())

    @property
    def lemons(self) -> list[str]:
        """The nodes that count as lemons, with the highest score first."""
        named = (name for name, node in self.nodes.items() if node.is_lemon)
        return sorted(named, key=lambda name: -self.nodes[name].score)

    def add_work(self, workload: Workload, hosts: Sequence[str], hours: float, now: float) -> None:
        """Count hours for which a job has held those nodes."""
        record = self._record(workload, now)
        kept = math.exp(-hours / _WORKLOAD_MEMORY_HOURS)
        record.hours, record.failures = record.hours * kept + hours, record.failures * kept
        record.hours_since_failure += hours
        for name in self.nodes.keys() & hosts:
            node = self.nodes[name]
            if (score := node.score - _LEMON_RATE * hours) <= 0:
                del self.nodes[name]
            else:
                node._scale_to(score)
                node.is_lemon &= score > LEMON_SCORE / 2

    def add_symptom(self, workload: Workload, hosts: Sequence[str], symptom: Symptom) -> list[str]:
        """Count a symptom against the job's nodes, and return those that it makes lemons."""
        record, size = self._record(workload, symptom.time), len(hosts)
        own_rate = max(
            (record.failures + _PRIOR_FAILURES) / (record.hours + _PRIOR_HOURS),
            _PRIOR_FAILURES / (record.hours_since_failure + _PRIOR_HOURS),  # a bug repeats soon
        )
        record.failures, record.hours_since_failure = record.failures + 1, 0
        # How much likelier this symptom is for each node's lemon than for a cause in no one node
        fits = dict.fromkeys(hosts, 1.0)
        if symptom.culprit in hosts[1:]:  # rank 0 does more than the others, and has more bugs
            fits = dict.fromkeys(hosts, 1 - _CULPRIT_ACCURACY)
            fits[symptom.culprit] += _CULPRIT_ACCURACY * size
        # A node that is under suspicion already explains it, and so spares the others.
        suspected = {
            name: _LEMON_RATE * fits[name] * _probability(self.nodes[name].score)
            for name in self.nodes.keys() & hosts
        }
        expected = max(own_rate, size * _SOUND_RATE) + sum(suspected.values())
        named = []
        for name, fit in fits.items():
            weight = math.log1p(_LEMON_RATE * fit / (expected - suspected.get(name, 0)))
            node = self.nodes.setdefault(name, NodeScore())
            part = node.by_user.get(workload.uid, 0) + weight
            node.by_user[workload.uid] = min(part, _MAX_USER_SCORE)
            node._scale_to(min(node.score, _MAX_SCORE))
            if weight >= _LEAST_EVIDENCE:
                time, job, cause, culprit = symptom
                evidence = Evidence(time, job, workload.uid, cause, size, name == culprit, weight)
                node.evidence = [*node.evidence, evidence][-_MAX_EVIDENCE:]
            if node.score >= LEMON_SCORE and not node.is_lemon:
                node.is_lemon = True
                named.append(name)
        return named

    def forget(self, faulty: Container[str], now: float) -> None:
        """Drop the nodes whose fault has been found, and all of which nothing is recent."""
        since = now - _MEMORY_SECONDS
        recent = [item for item in self._workloads.items() if item[1].last_seen > since]
        self._workloads = dict(heapq.nlargest(_MAX_WORKLOADS, recent, lambda i: i[1].last_seen))
        self.nodes = {
            name: node
            for name, node in self.nodes.items()
            if name not in faulty and not (node.evidence and node.evidence[-1].time < since)
        }

    def _record(self, workload: Workload, now: float) -> _Record:
        record = self._workloads.setdefault(f"{workload.uid} {workload.signature}", _Record())
        record.last_seen = now
        return record


def _probability(score: float) -> float:
    return 1 / (1 + math.exp(-score) / _LEMON_SHARE)
