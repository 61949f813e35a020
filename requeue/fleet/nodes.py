"""Computes `resurge nodes` from what Slurm shows, the agents' reports in it, and the ledger."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache

import msgspec

from requeue.fleet.lemons import LemonScores, NodeScore
from requeue.ledger.ledger import Ledger
from slurm_hooks.core.config import NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.findings import Action, Finding, Verdict, worst_first, worst_verdict
from slurm_hooks.core.hostlist import HostList, format_host_list
from slurm_hooks.core.payloads import NodeTestInfo
from slurm_hooks.health.inventory import CHECKS
from slurm_hooks.node.self_report import OBSERVED_SECONDS, summarize_observed, topic_of
from slurm_hooks.node.state import read_journal
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Node
from slurm_hooks.slurm.node_extra import (
    HealthReport,
    Observation,
    parse_fingerprint,
    parse_health,
    read_extras,
)

DRIFT = "drift"  # the subject of such findings
NOT_SEEN = "not seen"  # the check of such findings
MAX_JOURNALS = 100  # that one command reads, since they may be on a network file system
# The states in which the last report may be out of date
_OFFLINE = ("not_responding", "powered_down", "powering_down", "powering_up", "future", "unknown")
_BASE_STATES = ("allocated", "down", "error", "future", "idle", "mixed", "unknown")


class LastTest(msgspec.Struct, frozen=True):
    """Describes a node's latest idle test or burn-in."""

    time: float
    verdict: str
    test: str
    reason: str


class NodeSummary(msgspec.Struct):
    """Holds what is known of one node."""

    node: str
    state: str  # in Slurm, such as idle+drain
    reason: str  # in Slurm
    verdict: Verdict
    not_seen: str | None  # why it has no current report
    findings: list[Finding]  # those that are not healthy, the worst first
    observed: Sequence[Observation]
    inventory: Mapping[str, str]
    last_test: LastTest | None = None
    failures: int | None = None  # None without the ledger
    lemon: bool = False
    lemon_score: float | None = None


def select_nodes(nodes: Mapping[str, Node], hosts: str | None) -> list[str]:
    """Return the names in a host list that a person has typed, or without one all names."""
    if hosts is None:
        return list(nodes)
    try:
        wanted = set(HostList(hosts).names())
    except ValueError as error:
        raise ResurgeError(str(error)) from None
    if unknown := wanted - {name.lower() for name in nodes}:
        listed = format_host_list(unknown)[:200]
        raise ResurgeError(f"Slurm has no node {listed}; `sinfo -N` lists the nodes")
    return [name for name in nodes if name.lower() in wanted]


def read_nodes(
    slurm: Slurm,
    ledger: Ledger | None,
    config: NodeConfig,
    nodes: Mapping[str, Node],
    names: Collection[str],
) -> list[NodeSummary]:
    """Describe the nodes in `names`. `nodes` has all, since drift is measured against the rest."""
    now = time.time()
    everyone = summarize_nodes(nodes.values(), read_extras(slurm), now)
    scores, observed = LemonScores.load(ledger).nodes, defaultdict(list)
    for event in ledger.of_kinds([Kind.OBSERVED], now - OBSERVED_SECONDS) if ledger else []:
        observed[event.node].append(event)
    for name in names:
        tests = ledger.latest(Kind.TESTED, name) if ledger else []
        if len(names) <= MAX_JOURNALS:
            tests += [event for event in read_journal(config, name) if event.kind is Kind.TESTED]
        _add_history(everyone[name], tests, observed.get(name, ()), now)
        if ledger:
            _add_score(everyone[name], scores.get(name))
    return [everyone[name] for name in names]


def summarize_nodes(
    nodes: Collection[Node], extras: Mapping[str, str], now: float
) -> dict[str, NodeSummary]:
    """Describe each node by its state and its Extra field alone."""
    parse, label, summaries = cache(_parse_report), cache(_label_inventory), {}
    like_nodes: dict[tuple[str, int], list[NodeSummary]] = defaultdict(list)
    for node in nodes:
        report, not_seen = parse(extras.get(node.name, ""))
        not_seen = _offline_reason(node.states) or not_seen
        findings = list(report.findings)
        if node.drained_by_resurge and worst_verdict(findings) is not Verdict.FAULTY:
            cause = node.drain_record.cause
            findings.append(Finding(Verdict.FAULTY, "node", "drained", node.fault, cause=cause))
        if not_seen:
            findings.append(Finding(Verdict.COULD_NOT_CHECK, "node", NOT_SEEN, not_seen))
        summary = summaries[node.name] = NodeSummary(
            node=node.name,
            state=_state_text(node.states),
            reason=node.reason,
            verdict=worst_verdict(findings),
            not_seen=not_seen,
            findings=worst_first(findings),
            observed=[
                seen for seen in report.observed if seen.last > now - OBSERVED_SECONDS - 3600
            ],
            inventory=label(report.inventory),
        )
        if summary.inventory and not not_seen:
            like_nodes[report.inventory[0], node.gpus].append(summary)
    for group in like_nodes.values():
        _warn_of_drift(group)
    return summaries


def _parse_report(extra: str) -> tuple[HealthReport, str | None]:
    """Return the report in an Extra field, or an empty one and why there is none."""
    try:
        if report := parse_health(extra):
            return report, None
    except ValueError:
        return HealthReport(), "its report is corrupt, or from a newer Resurge than this host's"
    if parse_fingerprint(extra):
        return HealthReport(), "its agent has finished no check, or is too old to report"
    return HealthReport(), "the site uses its Extra field" if extra else "no agent has reported"


def _label_inventory(inventory: tuple[str, ...]) -> dict[str, str]:
    return {check: value for check, value in zip(CHECKS, inventory, strict=False) if value}


@cache
def _offline_reason(states: frozenset[str]) -> str | None:
    found = (state for state in _OFFLINE if state in states)
    return next((f"Slurm shows it as {state.replace('_', ' ')}" for state in found), None)


@cache
def _state_text(states: frozenset[str]) -> str:
    return "+".join(sorted(states, key=lambda state: (state not in _BASE_STATES, state)))


def _warn_of_drift(like_nodes: list[NodeSummary]) -> None:
    """Add a warning for each difference from a value that more than half of these nodes have."""
    for check in CHECKS[1:]:
        values = [summary.inventory.get(check) for summary in like_nodes]
        counts = Counter(filter(None, values))
        usual, count = next(iter(counts.most_common(1)), ("", 0))
        if counts.total() / 2 < count < counts.total():
            others = f"but {usual} on {count:,} of {counts.total():,} like nodes"
            for summary, value in zip(like_nodes, values, strict=True):
                if value and value != usual:
                    _warn(summary, DRIFT, check, f"{value}, {others}")


def _add_history(
    summary: NodeSummary, tests: Sequence[Event], observed: Sequence[Event], now: float
) -> None:
    if observed:  # the ledger may know more, as of a node that has no report or lost its journal
        both = [*summary.observed, *summarize_observed(observed, now)]
        by_topic = {topic_of(seen.reason): seen for seen in sorted(both, key=lambda s: s.count)}
        summary.observed = sorted(by_topic.values(), key=lambda seen: -seen.last)
    if tests:
        event = max(tests, key=lambda event: event.time)
        info = event.payload(NodeTestInfo)
        summary.last_test = LastTest(event.time, info.verdict, info.test, event.reason)
        is_shown = any(
            found.is_fault and found.reason in event.reason for found in summary.findings
        )
        if info.verdict in (Verdict.FAULTY, Verdict.WARNING) and not is_shown:
            _warn(summary, "node", "last test", event.reason)


def _add_score(summary: NodeSummary, score: NodeScore | None) -> None:
    summary.lemon_score = score.score if score else 0
    if score and score.is_lemon:
        summary.lemon = True
        _warn(summary, "node", "is a lemon", score.reason)


def _warn(summary: NodeSummary, subject: str, check: str, reading: str) -> None:
    summary.findings.append(Finding(Verdict.WARNING, subject, check, reading, action=Action.WARN))
    summary.verdict = worst_verdict(summary.findings)
