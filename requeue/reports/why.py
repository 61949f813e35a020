"""`resurge why`: what happened to a run or a node, and the reason for each action."""

import time

import msgspec

from requeue.ledger.ledger import Ledger
from requeue.reports.runbooks import runbook_for_fault, runbook_for_node, runbook_for_run
from requeue.reports.runs import summarize
from requeue.reports.sources import find_run
from requeue.resubmit.lookup import JOB_ID, RUN_ID, job_of_run
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event
from slurm_hooks.core.findings import Remedy
from slurm_hooks.node.journal import read_journal
from slurm_hooks.slurm.client import Slurm


class EventTrail(msgspec.Struct):
    subject: str
    state: str
    cause: Cause | None
    reason: str
    events: list[Event]
    runbook: str | None


def why(slurm: Slurm, ledger: Ledger | None, config: Config, name: str) -> EventTrail:
    if JOB_ID.fullmatch(name) or RUN_ID.fullmatch(name):
        return _run_story(slurm, ledger, config, name)
    return _node_story(slurm, ledger, config.node, name)


def _run_story(slurm: Slurm, ledger: Ledger | None, config: Config, name: str) -> EventTrail:
    history, record = find_run(slurm, ledger, name)
    latest = history.jobs[-1]
    job = job_of_run(slurm, record, latest) if record else slurm.job(latest)
    summary = summarize(history, {latest: job} if job else {})
    subject = f"run {summary.run}" if summary.run else f"job {name}"
    is_held = job is not None and job.held_by_resurge and job.state == "PENDING"
    runbook = runbook_for_run(history, summary, config.report.mfu_alert_percent, is_held=is_held)
    return EventTrail(
        subject, summary.state, summary.cause, summary.reason, history.events, runbook
    )


def _node_story(slurm: Slurm, ledger: Ledger | None, config: NodeConfig, name: str) -> EventTrail:
    node = slurm.nodes().get(name)
    if node is None:
        raise ResurgeError(f"{name!r} is neither a job id nor a node; `sinfo -N` lists the nodes")
    subject, case = f"node {name}", node.case
    # The node's own journal knows more, for as far back as it goes.
    journal = read_journal(config, name)
    events = ledger.about_node(name) if ledger else []
    if node.drained_by_resurge and node.drain_event not in events:
        events.append(node.drain_event)
    events = [e for e in events if not journal or e.time < journal[0].time - 2] + journal
    if node.drained_by_resurge:
        tried = f"; a {case.tried.value} has been tried" * (case.tried is not Remedy.NONE)
        runbook = runbook_for_fault(case.cause, node.fault)
        return EventTrail(subject, "drained", case.cause, node.fault + tried, events, runbook)
    state, reason = "in service", "Resurge holds nothing against it"
    if node.reason:
        state, reason = "out of service", f"not by Resurge: {node.reason}"
    elif node.is_on_probation(time.time()):
        hours = (case.probation_ends - time.time()) / 3600
        reason = f"on probation for {hours:.0f} h more; faults in a row: {case.faults}"
    return EventTrail(subject, state, None, reason, events, runbook_for_node(events))
