"""Computes `resurge why`: what happened to a run or a node, and which runbook helps with it."""

import heapq
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, TypeVar

import msgspec

from ckpt.runs.local import LOCAL_RUN_ID
from ckpt.runs.progress import RunProgress
from ckpt.runs.record import RESUBMISSIONS, RESULTS, History
from requeue.fleet.lemons import LemonScores, NodeScore
from requeue.fleet.nodes import MAX_JOURNALS, NodeSummary, read_nodes, select_nodes
from requeue.fleet.outages import OUTAGE_KINDS, OutageTracker, for_each_node
from requeue.ledger.ledger import Ledger
from requeue.reports.nodes import describe_finding
from requeue.reports.report import user_name
from requeue.reports.status import find_run
from requeue.reports.summary import RunSummary, summarize
from requeue.resubmit.lookup import JOB_ID, RUN_ID, job_of_run
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.findings import Finding, Remedy, Verdict
from slurm_hooks.core.payloads import StepTime
from slurm_hooks.node.breaker import is_unconfirmed
from slurm_hooks.node.remediation.node_tests import CONFIRMED
from slurm_hooks.node.self_report import BREAKER
from slurm_hooks.node.state import read_journal
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import EVACUATION_PREFIX, Node
from slurm_hooks.slurm.node_extra import Observation

T = TypeVar("T")

_DRAINS = Kind.DRAINED, Kind.RETURNED
_BY_CAUSE = {
    Cause.NETWORK: "collective-timeout",
    Cause.COLLECTIVE_TIMEOUT: "collective-timeout",
    Cause.HANG: "collective-timeout",
    Cause.PEER_DIED: "collective-timeout",
    Cause.RENDEZVOUS: "collective-timeout",
    Cause.STRAGGLER: "straggler",
    Cause.STORAGE: "no-checkpoint",
}
# Where the cause says too little, the first pattern that the reason matches decides.
_GPU_FAULTS = {
    r"(?i)nvlink|nvswitch|fabric (down|limited)|link training": "nvlink",
    r"\bECC\b|SRAM|uncorrectable|memory (error|row|repair)|(?i:retire|remap)": "ecc-errors",
    r"(?i)temperature|thermal|slowdown|power(:| is| smoothing)": "hot-gpu",
    r"": "gpu-off-the-bus",
}
_NODE_FAILURES = {
    r"host memory kernel": "ecc-errors",
    r"(PCIe device|disk) \S+ kernel": "gpu-off-the-bus",
    r"lost contact with": "collective-timeout",
}
# A run's warnings have neither a cause nor a payload.
_RUN_WARNINGS = {
    r"^could not save|^ALL PROGRESS IS LOST": "no-checkpoint",
    r"^not (resubmitted|back) yet": "slow-recovery",  # older records say "back"
}
# A node's warnings have no cause either, but they name their subject.
_SUBJECTS = {
    r"(^|: )(GPUs?|NVSwitch) ": Cause.GPU_FAULT,
    r"(^|: )(ports?|network card) ": Cause.NETWORK,
    r"(^|: )(host memory|PCIe device|disk) ": Cause.NODE_FAILURE,
    r"(^|: )/\S* [\w ]+: ": Cause.STORAGE,
}


class EventTrail(msgspec.Struct):
    """Holds the state of a run or a node, the events that led to it, and the runbook to read."""

    subject: str
    state: str
    cause: Cause | None
    reason: str
    events: list[Event]
    runbook: str | None


class LemonReport(msgspec.Struct):
    """Holds a node's lemon score, and the failures behind it."""

    score: float
    is_lemon: bool
    reason: str
    evidence: list[dict[str, Any]]  # each `Evidence`, with its user's name


class NodeTrail(EventTrail):
    """Adds what is known of a node now."""

    node: str
    verdict: Verdict
    findings: list[Finding]
    observed: Sequence[Observation]
    lemon: LemonReport | None  # None without a score, or without the ledger


def is_run(name: str) -> bool:
    """Return whether `name` is the id of a run or a job, and so no host list."""
    return any(pattern.fullmatch(name) for pattern in (JOB_ID, RUN_ID, LOCAL_RUN_ID))


def run_trail(slurm: Slurm, ledger: Ledger | None, config: Config, name: str) -> EventTrail:
    """Explain the run that an id names."""
    history, record = find_run(slurm, ledger, name, or_notice=True)
    job, progress = None, RunProgress.load(record) if record else RunProgress()
    if jobs := history.jobs:
        job = job_of_run(slurm, record, jobs[-1]) if record else slurm.job(jobs[-1])
    summary = summarize(history, {job.id: job} if job else {}, progress)
    subject = f"run {summary.run}" if summary.run else f"job {name}"
    is_held = job is not None and job.held_by_resurge and job.pending
    runbook = runbook_for_run(history, summary, config.report.mfu_alert_percent, is_held=is_held)
    return EventTrail(
        subject, summary.state, summary.cause, summary.reason, history.events, runbook
    )


def node_trails(
    slurm: Slurm, ledger: Ledger | None, config: NodeConfig, hosts: str
) -> list[NodeTrail]:
    """Explain each node in a host list."""
    nodes = slurm.nodes()
    try:
        names = select_nodes(nodes, hosts)
    except ResurgeError as error:
        raise ResurgeError(f"{hosts[:100]!r} is neither a job id nor a node: {error}") from None
    if len(names) > MAX_JOURNALS:
        raise ResurgeError(f"`why` takes {MAX_JOURNALS} nodes at most; `resurge nodes` shows all")
    outages = ledger.of_kinds(OUTAGE_KINDS) if ledger else []
    # What the controller has yet to record, or what a user cannot read in the ledger
    unrecorded = OutageTracker(outages).update((nodes[name] for name in names), time.time())
    outages = list(for_each_node(outages + unrecorded, set(names)))
    scores, trails = LemonScores.load(ledger).nodes, []
    for summary in read_nodes(slurm, ledger, config, nodes, names):
        node = nodes[name := summary.node]
        recorded = ledger.about_node(name) if ledger else []
        recorded += [event for event in outages if event.node == name]
        events = _node_events(node, recorded, read_journal(config, name))
        trails.append(
            NodeTrail(
                **msgspec.structs.asdict(_explain_node(node, summary, events)),
                node=name,
                verdict=summary.verdict,
                findings=summary.findings,
                observed=summary.observed,
                lemon=_lemon_report(scores[name]) if name in scores else None,
            )
        )
    return trails


def _node_events(node: Node, recorded: list[Event], journal: list[Event]) -> list[Event]:
    """Merge the ledger's events with the journal, which knows more about drains and returns."""
    if node.drained_by_resurge and node.drain_event not in recorded:
        recorded = [*recorded, node.drain_event]
    in_journal = {(event.time, event.reason) for event in journal}
    others = (
        event
        for event in sorted(recorded, key=lambda event: event.time)
        if (event.time, event.reason) not in in_journal
        and (event.kind not in _DRAINS or not journal or event.time < journal[0].time - 2)
    )
    return list(heapq.merge(others, journal, key=lambda event: event.time))


def _explain_node(node: Node, summary: NodeSummary, events: list[Event]) -> EventTrail:
    """Say what state a node is in, and the worst that is known of it."""
    subject, drain = f"node {node.name}", node.drain_record
    if node.drained_by_resurge:
        tried = "" if drain.tried is Remedy.NONE else f"; a {drain.tried.value} has been tried"
        tried += node.evacuation and f"; evacuated: {node.evacuation}"
        runbook = runbook_for_fault(drain.cause, node.fault)
        return EventTrail(subject, "drained", drain.cause, node.fault + tried, events, runbook)
    state, parts = "out of service" if node.reason else "in service", []
    if is_unconfirmed(node):
        parts.append(f"the breaker has yet to confirm it; {node.reason}")
    elif node.evacuation:
        state, parts = "evacuating", [node.reason.removeprefix(EVACUATION_PREFIX)]
    elif node.reason:
        parts.append(f"not by Resurge: {node.reason}")
    elif node.is_on_probation(time.time()):
        hours = (drain.probation_ends - time.time()) / 3600
        parts.append(f"on probation for {hours:.0f} h more; faults in a row: {drain.faults}")
    parts += map(describe_finding, summary.findings[:1])
    # A hook's fault is in the journal before the agent reports it.
    last = _first(e for e in reversed(events) if e.kind in _DRAINS or _is_undrained_fault(e))
    if last and last.kind not in _DRAINS and summary.verdict is not Verdict.FAULTY:
        parts.append(f"last observed: {last.reason}")
    runbook, pages = runbook_for_node(events), []
    for found in summary.findings:
        if found.subject == BREAKER:
            runbook = "breaker-tripped"
        elif found.is_fault:
            pages.append(runbook_for_fault(found.cause, found.reason))
    reason = "; ".join(parts) or "Resurge knows of no fault"
    return EventTrail(subject, state, None, reason, events, runbook or _first(pages))


def _is_undrained_fault(event: Event) -> bool:
    return event.kind is Kind.OBSERVED or (event.kind is Kind.TROUBLE and event.cause is not None)


def _lemon_report(score: NodeScore) -> LemonReport:
    evidence = [msgspec.structs.asdict(e) | {"user": user_name(e.uid)} for e in score.evidence]
    return LemonReport(score.score, score.is_lemon, score.reason, evidence)


def runbook_for_fault(cause: Cause | None, reason: str) -> str | None:
    """Return the page of docs/runbooks for a fault, if there is one."""
    if CONFIRMED in reason:
        return "node-test"
    if cause is Cause.GPU_FAULT:
        return _look_up(_GPU_FAULTS, reason)
    if cause is Cause.NODE_FAILURE:
        return _look_up(_NODE_FAILURES, reason)
    return _BY_CAUSE.get(cause) if cause else None


def runbook_for_run(
    history: History, summary: RunSummary, min_mfu_percent: float, *, is_held: bool
) -> str | None:
    """Return the page for what stopped the run, or else for its latest problem."""
    if is_held:
        return "breaker-tripped"
    if summary.state == "failed":
        ends = reversed(history.all(Kind.FAILED, Kind.STOPPED))
        return next((_for_event(end) for end in ends if end.reason == summary.reason), None)
    sample = history.last(Kind.PACE)
    mfu = sample.payload(StepTime).mfu if sample else None
    is_slow = mfu is not None and mfu * 100 < min_mfu_percent
    # A resubmission repeats the result's cause, but not always the details.
    judged = {(e.attempt, e.cause) for e in history.all(*RESULTS)}
    pages = (
        _for_event(e)
        for e in reversed(history.events)
        if not (e.kind in RESUBMISSIONS and (e.attempt, e.cause) in judged)
    )
    return _first(pages) or ("mfu-falling" if is_slow else None)


def runbook_for_node(events: Sequence[Event]) -> str | None:
    """Return the page for a node that is not drained, by the events since its last drain."""
    recent = list(takewhile(lambda e: e.kind not in _DRAINS, reversed(events)))
    # Of a node's warnings, only the breaker's refusal to drain it has a cause.
    if any(event.kind is Kind.TROUBLE and event.cause for event in recent):
        return "breaker-tripped"
    return _first(runbook_for_fault(_look_up(_SUBJECTS, e.reason), e.reason) for e in recent)


def _for_event(event: Event) -> str | None:
    if event.kind is Kind.STOPPED:
        return "slow-recovery"
    return _look_up(_RUN_WARNINGS, event.reason) or runbook_for_fault(event.cause, event.reason)


def _look_up(patterns: Mapping[str, T], reason: str) -> T | None:
    return _first(found for pattern, found in patterns.items() if re.search(pattern, reason))


def _first(candidates: Iterable[T | None]) -> T | None:
    return next(filter(None, candidates), None)
