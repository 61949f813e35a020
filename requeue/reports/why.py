"""Computes `resurge why`: what happened to a run or a node, and which runbook helps with it."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import TypeVar

import msgspec

from ckpt.runs.local import LOCAL_RUN_ID
from ckpt.runs.progress import RunProgress
from ckpt.runs.record import RESUBMISSIONS, RESULTS, History
from requeue.ledger.ledger import Ledger
from requeue.reports.status import find_run
from requeue.reports.summary import RunSummary, summarize
from requeue.resubmit.lookup import JOB_ID, RUN_ID, job_of_run
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.findings import Remedy
from slurm_hooks.core.payloads import StepTime
from slurm_hooks.node.breaker import is_unconfirmed
from slurm_hooks.node.remediation.node_tests import CONFIRMED
from slurm_hooks.node.state import read_journal
from slurm_hooks.slurm.client import Slurm

T = TypeVar("T")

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


def why(slurm: Slurm, ledger: Ledger | None, config: Config, name: str) -> EventTrail:
    """Explain the run or the node that `name` names."""
    if any(pattern.fullmatch(name) for pattern in (JOB_ID, RUN_ID, LOCAL_RUN_ID)):
        return _run_trail(slurm, ledger, config, name)
    return _node_trail(slurm, ledger, config.node, name)


def _run_trail(slurm: Slurm, ledger: Ledger | None, config: Config, name: str) -> EventTrail:
    history, record = find_run(slurm, ledger, name)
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


def _node_trail(slurm: Slurm, ledger: Ledger | None, config: NodeConfig, name: str) -> EventTrail:
    node = slurm.nodes().get(name)
    if node is None:
        raise ResurgeError(f"{name!r} is neither a job id nor a node; `sinfo -N` lists the nodes")
    subject, drain = f"node {name}", node.drain_record
    # The node's own journal knows more, for as far back as it goes.
    journal = read_journal(config, name)
    events = ledger.about_node(name) if ledger else []
    if node.drained_by_resurge and node.drain_event not in events:
        events.append(node.drain_event)
    events = [e for e in events if not journal or e.time < journal[0].time - 2] + journal
    if node.drained_by_resurge:
        tried = "" if drain.tried is Remedy.NONE else f"; a {drain.tried.value} has been tried"
        runbook = runbook_for_fault(drain.cause, node.fault)
        return EventTrail(subject, "drained", drain.cause, node.fault + tried, events, runbook)
    state, reason = "in service", "Resurge knows of no fault"
    verdicts = [e for e in events if e.kind in (Kind.OBSERVED, Kind.DRAINED, Kind.RETURNED)]
    if is_unconfirmed(node):
        state, reason = "out of service", f"the breaker has yet to confirm it; {node.reason}"
    elif node.reason:
        state, reason = "out of service", f"not by Resurge: {node.reason}"
    elif node.is_on_probation(time.time()):
        hours = (drain.probation_ends - time.time()) / 3600
        reason = f"on probation for {hours:.0f} h more; faults in a row: {drain.faults}"
    elif verdicts and verdicts[-1].kind is Kind.OBSERVED:
        reason = f"last observed: {verdicts[-1].reason}"
    return EventTrail(subject, state, None, reason, events, runbook_for_node(events))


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
    recent = list(
        takewhile(lambda e: e.kind not in (Kind.DRAINED, Kind.RETURNED), reversed(events))
    )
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
