"""`resurge why`: what happened to a run or a node, and the reason for each action."""

import msgspec

from ckpt.runs.history import History
from requeue.controller.loop import drain_event
from requeue.ledger.ledger import Ledger
from requeue.reports.runs import summarize
from requeue.resubmit.lookup import (
    JOB_ID,
    RUN_ID,
    job_of_run,
    jobs_named,
    not_found,
    records_named,
)
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event
from slurm_hooks.slurm.client import Slurm


class Story(msgspec.Struct):
    subject: str
    state: str
    cause: Cause | None
    reason: str
    events: list[Event]


def why(slurm: Slurm, ledger: Ledger | None, name: str) -> Story:
    is_run = JOB_ID.fullmatch(name) or RUN_ID.fullmatch(name)
    return _run_story(slurm, ledger, name) if is_run else _node_story(slurm, ledger, name)


def _run_story(slurm: Slurm, ledger: Ledger | None, name: str) -> Story:
    """Users read their own records; admins read the ledger."""
    jobs = jobs_named(slurm, name)
    if len(jobs) > 1:
        raise ResurgeError(f"job {name} is an array; name one of its tasks, such as {name}_0")
    record = next(iter(records_named(name, jobs)), None)
    in_ledger = ledger.about_run(str(jobs[0].id) if jobs else name) if ledger and not record else []
    history = record.history() if record else History(in_ledger)
    if not history.events:
        raise not_found(name, jobs)
    latest = history.jobs[-1]
    job = job_of_run(slurm, record, latest) if record else slurm.job(latest)
    summary = summarize(history, {latest: job} if job else {})
    subject = f"run {summary.run}" if summary.run else f"job {name}"
    return Story(subject, summary.state, summary.cause, summary.reason, history.events)


def _node_story(slurm: Slurm, ledger: Ledger | None, name: str) -> Story:
    node = slurm.nodes().get(name)
    if node is None:
        raise ResurgeError(f"{name!r} is neither a job id nor a node; `sinfo -N` lists the nodes")
    subject, events = f"node {name}", ledger.about_node(name) if ledger else []
    if node.drained_by_resurge:
        drain = drain_event(node)
        events += [drain] * (drain not in events)
        return Story(subject, "drained", drain.cause, node.fault, events)
    if node.reason:
        return Story(subject, "out of service", None, f"not by Resurge: {node.reason}", events)
    return Story(subject, "in service", None, "Resurge holds nothing against it", events)
