"""Turns the rounds of a node test into a verdict on each node, and into faults. No I/O.

Preflight judges each round. A bad result becomes a fault only the second time, and only if the like
nodes in the same round did better. A trial that ends in an error says nothing of the hardware.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_high

from msgspec import structs

from requeue.fleet.node_tests import TIMED_TRIALS, NodeTestPlan, NodeTestResult, Speeds
from resurge.preflight import pairs
from resurge.preflight.evaluate import PAIRS, judge_hardware, judge_torch, judge_trials
from resurge.preflight.protocol import NOT_INSTALLED, Check
from resurge.preflight.results import NodeFinding, Results
from resurge.preflight.settings import COULD_NOT_CHECK, FAULTY, HEALTHY, WARNING
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Action, Finding
from slurm_hooks.core.payloads import NodeTestInfo
from slurm_hooks.node.remediation.node_tests import CONFIRMED
from slurm_hooks.node.remediation.policy import PAIRED_TRIAL

_DEVICE_CHECKS = Check.MATMUL, Check.HOST_COPY, Check.LOCAL_ALL_REDUCE
_PEER_RATIO = 1.5  # a node is slow by its own fault if a like one beside it is this much faster
_SET_PYTHON = "node_tests.python must be a Python with PyTorch and Resurge"


@dataclass
class _NodeCard:
    """Holds what the rounds so far have shown of one node. All but `others` is by trial."""

    strikes: Counter[str]  # the bad results that were the node's own
    required: set[str]  # which must run, since they have found a fault before
    model: str | None = None
    speeds: Speeds = field(default_factory=dict)  # the best
    ran: set[str] = field(default_factory=set)
    passed: set[str] = field(default_factory=set)  # in any round
    bad: dict[str, Finding] = field(default_factory=dict)
    faults: dict[str, Finding] = field(default_factory=dict)
    others: dict[str, Finding] = field(default_factory=dict)  # all else that is not healthy


class Scorecard:
    """Adds up the rounds of one test."""

    def __init__(self, nodes: Sequence[str], plan: NodeTestPlan, *, accept_cpu: bool) -> None:
        self._plan, self._accept_cpu = plan, accept_cpu
        self._cards = {
            node: _NodeCard(Counter(plan.suspected.get(node, ())), {*plan.required.get(node, ())})
            for node in nodes
        }

    def add(self, results: Results) -> None:
        """Take one round."""
        unfit = dict(self._unfit_nodes(results))
        for node, reading in unfit.items():
            found = Finding(COULD_NOT_CHECK, "node", "test", reading)
            self._cards[node].others[found.key] = found
        results = self._comparable(results, unfit.keys())
        speeds = _speeds(results)
        bad: dict[str, dict[str, Finding]] = {node: {} for node in results.nodes}
        for node, found, _, check in self._findings(results):
            if found.retest:  # an earlier test has left it on the node
                self._cards[node].required.add(found.retest.partition(":")[0])
            elif check and found.is_fault:
                bad[node].setdefault(check.trial, found)
            elif found.verdict is not HEALTHY:
                self._cards[node].others[found.key] = found
        for node in results.nodes:
            card = self._cards[node]
            card.model = results.node_model(node)
            card.speeds |= {t: max(s, card.speeds.get(t, 0)) for t, s in speeds[node].items()}
            card.ran |= speeds[node].keys()
            for trial in speeds[node].keys() - bad[node].keys():
                card.passed.add(trial)
                if trial in card.bad and _is_slow(card.bad[trial]):  # noise only slows
                    del card.bad[trial], card.strikes[trial]
        for node in results.completed(Check.DCGM):
            self._cards[node].ran.add(Check.DCGM.trial)
        for node in (node for node in bad if bad[node]):
            self._add_strikes(node, bad, speeds, results)

    def _add_strikes(
        self,
        node: str,
        bad: Mapping[str, Mapping[str, Finding]],
        speeds: Mapping[str, Speeds],
        results: Results,
    ) -> None:
        card = self._cards[node]
        like = [n for n in results.nodes if n != node and self._cards[n].model == card.model]
        for trial, found in bad[node].items():
            if trial not in card.bad or _is_slow(card.bad[trial]):
                card.bad[trial] = found
            peers = [speeds[other][trial] for other in like if trial in speeds[other]]
            if _is_slow(found):
                is_shared = 0 < max(peers, default=0) < _PEER_RATIO * speeds[node].get(trial, 0)
            else:
                theirs = (bad[other].get(trial) for other in like)
                is_shared = bool(like) and all(each and not _is_slow(each) for each in theirs)
            card.strikes[trial] += not is_shared
            if not is_shared and card.strikes[trial] > 1:
                usual = max(results.usual_speeds.get((node, trial), 0), median_high(peers or [0]))
                card.faults[trial] = _as_fault(found, trial, usual)

    def faults(self, node: str) -> list[Finding]:
        """Return the confirmed faults, for the node to latch."""
        return list(self._cards[node].faults.values())

    def findings(self, node: str) -> list[Finding]:
        """Return all that is not healthy, the worst first."""
        card = self._cards[node]
        found = [*self.faults(node), *self._unconfirmed(node), *card.others.values()]
        for trial in sorted(card.required - card.ran - card.bad.keys()):
            need = "a partner of the same model" if trial == PAIRED_TRIAL else "to run again"
            reading = f"its last fault was in the trial {trial}, which needs {need}"
            found.append(Finding(COULD_NOT_CHECK, "node", "test", reading))
        return sorted(found, key=lambda finding: -finding.verdict.severity)

    def result(self, node: str) -> NodeTestResult:
        """Return the verdict on a node."""
        card, findings = self._cards[node], self.findings(node)
        suspected = ",".join(self._suspected(node))
        others = (other for other in self._cards if other != node)
        info = NodeTestInfo(
            (findings[0].verdict if findings else HEALTHY).value,
            self._plan.test,
            card.model,
            next(others, None) if suspected else None,
            suspected or None,
            **{trial: float(round(speed)) for trial, speed in card.speeds.items()},
        )
        reason = "passed" if PAIRED_TRIAL in card.speeds else "passed, without a partner"
        return NodeTestResult(node, one_line(findings[0].reason if findings else reason), info)

    def _suspected(self, node: str) -> list[str]:
        """Return the trials for another test to confirm. Two bad nodes may have met in this one."""
        card, is_first = self._cards[node], not self._plan.suspected
        if self._plan.test != "idle" or card.faults:
            return []
        known = self._plan.suspected.get(node, ())
        return [t for t in card.bad if is_first or (card.strikes[t] and t not in known)]

    def _unconfirmed(self, node: str) -> Iterator[Finding]:
        card = self._cards[node]
        for trial, found in card.bad.items():
            if trial in self._suspected(node):
                verdict, note = WARNING, "to be confirmed with another partner"
            elif trial in card.faults:
                continue
            elif trial in card.passed and _is_slow(found):
                verdict, note = WARNING, "in the last round"
            else:
                verdict, note = COULD_NOT_CHECK, "not confirmed as this node's own fault"
            changes = {"subject": found.subject or "network", "reading": f"{found.reading}, {note}"}
            yield structs.replace(found, verdict=verdict, **changes)

    def _unfit_nodes(self, results: Results) -> Iterator[tuple[str, str]]:
        """Yield the nodes whose GPUs could not be measured, each with the reason."""
        for node, reason in results.lost.items():
            yield node, reason.replace("preflight's", "its")
        for node, found, *_ in judge_torch(_without(results, results.lost)):
            is_accepted = self._accept_cpu and results.gpu_model(node) == "CPU"
            if found.verdict is not HEALTHY and not is_accepted:
                yield node, f"{found.reading}; {_SET_PYTHON}"

    def _comparable(self, results: Results, unfit: Container[str]) -> Results:
        """Add the speeds to expect, and drop unfit nodes and the pairs of unlike ones."""
        results = _without(results, unfit)
        usual = {
            (node, trial): self._plan.usual_speed(node, results.node_model(node), trial)
            for node in results.nodes
            for trial in TIMED_TRIALS
        }
        alike = [p for p in results.pairs if len(set(map(results.node_model, p.nodes))) == 1]
        return replace(results, pairs=alike, usual_speeds=usual)

    def _findings(self, results: Results) -> Iterator[NodeFinding]:
        for each in judge_hardware(results):
            found = each.finding
            if each.trial:
                if not found.reading.endswith(NOT_INSTALLED):
                    yield each
            elif found.is_fault:  # the node's own checks decide on a drain
                verdict = FAULTY if self._plan.test == "burn-in" else WARNING
                yield each._replace(finding=structs.replace(found, verdict=verdict))
        for each in judge_trials(results):
            found = each.finding
            if each.trial and (found.is_fault or found.limit):  # else it had nothing to compare
                yield each
            elif found.is_fault:
                yield each._replace(finding=structs.replace(found, verdict=COULD_NOT_CHECK))
        # Preflight blames neither node of a pair that has failed, unless one passes with another.
        explained = pairs.best_speeds(results.pairs).keys() | pairs.bad_nodes(results.pairs).keys()
        for pair in results.pairs:
            for node in set(pair.nodes) - explained:
                found = Finding(FAULTY if pair.wrong else COULD_NOT_CHECK, "", PAIRS, pair.failure)
                yield NodeFinding(node, found, trial=Check.ALL_REDUCE)


def _without(results: Results, dropped: Container[str]) -> Results:
    return Results(
        [node for node in results.nodes if node not in dropped],
        node_replies={
            check: {node: reply for node, reply in replies.items() if node not in dropped}
            for check, replies in results.node_replies.items()
        },
        pairs=[pair for pair in results.pairs if not any(node in dropped for node in pair.nodes)],
    )


def _is_slow(found: Finding) -> bool:
    return bool(found.limit)  # a wrong result has none


def _speeds(results: Results) -> dict[str, Speeds]:
    """Return each node's speed in each trial, which is that of its slowest device."""
    speeds: dict[str, Speeds] = defaultdict(dict)
    for check in _DEVICE_CHECKS:
        for node in results.completed(check):
            measurements = results.replies(check)[node].measurements
            speeds[node][check.trial] = min(each.values["speed"] for each in measurements)
    for node, speed in pairs.best_speeds(results.pairs).items():
        speeds[node][PAIRED_TRIAL] = speed
    return speeds


def _as_fault(found: Finding, trial: str, usual_speed: float) -> Finding:
    return structs.replace(
        found,
        subject=found.subject or "network",
        reading=f"{found.reading}, {CONFIRMED}",
        action=found.action if found.action.drains else Action.DRAIN,
        cause=Cause.NETWORK if trial == PAIRED_TRIAL else Cause.GPU_FAULT,
        advice="",
        retest=f"{trial}:{usual_speed:.0f}",
    )
