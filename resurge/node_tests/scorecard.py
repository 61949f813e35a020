"""Turns the rounds of a node test into a verdict on each node, and into faults. No I/O.

Preflight judges each round. A bad result becomes a fault only the second time, and only if the like
nodes in the same round did better. A trial that ends in an error says nothing of the hardware.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from ckpt.launcher.detectors import WARNING_RATIO
from requeue.fleet.node_tests import PAIRED_TRIAL, NodeTestPlan, NodeTestResult, Speeds
from resurge.preflight import pairs
from resurge.preflight.evaluate import PAIRS, judge_hardware, judge_trials
from resurge.preflight.protocol import NOT_INSTALLED, Check
from resurge.preflight.results import NodeFinding, Results
from resurge.preflight.settings import COULD_NOT_CHECK, FAULTY, HEALTHY, WARNING
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Action, Finding
from slurm_hooks.core.payloads import NodeTestInfo

_DEVICE_CHECKS = Check.MATMUL, Check.HOST_COPY, Check.LOCAL_ALL_REDUCE
_WORST_FIRST = FAULTY, COULD_NOT_CHECK, WARNING, HEALTHY
_SET_PYTHON = "node_tests.python must be a Python with PyTorch and Resurge"


@dataclass
class _NodeCard:
    """Holds what the rounds so far have shown of one node."""

    strikes: Counter[str]  # the bad results that were the node's own, by trial
    model: str | None = None
    speeds: Speeds = field(default_factory=dict)  # the best
    trials_run: set[str] = field(default_factory=set)
    bad: dict[str, Finding] = field(default_factory=dict)  # by trial
    others: dict[str, Finding] = field(default_factory=dict)  # all else that is not healthy


class Scorecard:
    """Adds up the rounds of one test."""

    def __init__(self, nodes: Sequence[str], plan: NodeTestPlan, *, accept_cpu: bool) -> None:
        self._plan, self._accept_cpu = plan, accept_cpu
        self._cards = {
            node: _NodeCard(Counter({*plan.suspected.get(node, ()), *plan.required.get(node, ())}))
            for node in nodes
        }
        self._faults: dict[str, dict[str, Finding]] = defaultdict(dict)  # by node and trial

    def add(self, results: Results) -> None:
        """Take one round."""
        unfit = dict(self._unfit_nodes(results))
        results = self._comparable(results, set(unfit))
        speeds = _speeds(results)
        bad: dict[tuple[str, str], Finding] = {}
        for node, found, _, check in self._findings(results):
            if node in unfit or found.verdict is HEALTHY:
                continue
            if check and found.is_fault:
                bad.setdefault((node, check.trial), found)
            else:
                self._cards[node].others[found.key] = found
        for node, card in self._cards.items():
            card.model = results.node_model(node) or None
            if node in unfit:
                card.others.setdefault("unfit", unfit[node])
                continue
            card.speeds |= {t: max(s, card.speeds.get(t, 0)) for t, s in speeds[node].items()}
            card.trials_run |= speeds[node].keys()
            if node in results.completed(Check.DCGM):
                card.trials_run.add(Check.DCGM.trial)
        for (node, trial), found in bad.items():
            card = self._cards[node]
            card.bad[trial] = found
            like = [
                other
                for other, theirs in self._cards.items()
                if other != node and other not in unfit and theirs.model == card.model
            ]
            peers = [speeds[other][trial] for other in like if trial in speeds[other]]
            if found.limit and trial in speeds[node]:  # it was slow
                is_shared = 0 < max(peers, default=0) < WARNING_RATIO * speeds[node][trial]
            else:
                is_shared = bool(like) and all((other, trial) in bad for other in like)
            card.strikes[trial] += not is_shared
            if not is_shared and card.strikes[trial] > 1:
                usual = results.usual_speeds.get((node, trial), 0)
                usual = max(usual, statistics.median_high(peers or [0]))
                self._faults[node][trial] = _as_fault(found, trial, usual)

    def faults(self, node: str) -> list[Finding]:
        """Return the confirmed faults, for the node to latch."""
        return list(self._faults[node].values())

    def findings(self, node: str) -> list[Finding]:
        """Return all that is not healthy, the worst first."""
        card = self._cards[node]
        found = [*self.faults(node), *self._unconfirmed(node), *card.others.values()]
        for trial in self._plan.required.get(node, {}).keys() - card.trials_run:
            need = "a partner of the same model" if trial == PAIRED_TRIAL else "to run again"
            reading = f"it was drained for a fault in {trial}, which needs {need}"
            found.append(Finding(COULD_NOT_CHECK, "node", "test", reading))
        return sorted(found, key=lambda finding: _WORST_FIRST.index(finding.verdict))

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
        if self._plan.test != "idle" or self._faults[node]:
            return []
        known = self._plan.suspected.get(node, ())
        return [t for t in card.bad if is_first or (card.strikes[t] and t not in known)]

    def _unconfirmed(self, node: str) -> Iterator[Finding]:
        card = self._cards[node]
        for trial, found in card.bad.items():
            if trial in self._suspected(node):
                verdict, note = WARNING, "to be confirmed with another partner"
            elif trial in self._faults[node]:
                continue
            else:
                verdict, note = COULD_NOT_CHECK, "not confirmed as this node's own fault"
            changes = {"subject": found.subject or "network", "reading": f"{found.reading}, {note}"}
            yield structs.replace(found, verdict=verdict, **changes)

    def _unfit_nodes(self, results: Results) -> Iterator[tuple[str, Finding]]:
        """Yield the nodes whose measurements do not count, since they were not of their GPUs."""
        for node, found, *_ in judge_trials(results):
            if node in results.lost and found.check == "answer":
                reading = results.lost[node].replace("preflight's", "its")
            elif found.check != Check.TORCH.value or found.verdict is HEALTHY or (self._accept_cpu and results.gpu_model(node) == "CPU"):
                continue
            else:
                reading = f"{found.reading}; {_SET_PYTHON}"
            yield node, Finding(COULD_NOT_CHECK, "node", "test", reading)

    def _comparable(self, results: Results, unfit: set[str]) -> Results:
        """Add the speeds to expect, and drop the pairs that are not of two like nodes."""
        usual = {
            (node, trial): self._plan.usual_speed(node, results.node_model(node), trial)
            for node in self._cards
            for trial in (check.trial for check in (*_DEVICE_CHECKS, Check.ALL_REDUCE))
        }
        fit = (pair for pair in results.pairs if unfit.isdisjoint(pair.nodes))
        alike = [pair for pair in fit if len(set(map(results.node_model, pair.nodes))) == 1]
        return replace(results, pairs=alike, usual_speeds=usual)

    def _findings(self, results: Results) -> Iterator[NodeFinding]:
        for each in judge_hardware(results):
            found = each.finding
            if each.trial:
                if not found.reading.endswith(NOT_INSTALLED):
                    yield each
            elif found.is_fault and not found.retest:  # the node's own checks decide on a drain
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
        reading=f"{found.reading}, for the second time",
        action=found.action if found.action.drains else Action.DRAIN,
        cause=Cause.NETWORK if trial == PAIRED_TRIAL else Cause.GPU_FAULT,
        advice="",
        retest=f"{trial}:{usual_speed:.0f}",
    )
