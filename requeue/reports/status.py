"""`resurge status`: the runs that the caller may see, and the nodes that Resurge has drained."""

import time
from collections import defaultdict

import msgspec

from ckpt.runs.history import History
from requeue.ledger.ledger import Ledger
from requeue.reports.runs import RunSummary, summarize
from requeue.reports.sources import own_runs
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.pause import is_paused

_LEDGER_SECONDS = 24 * 3600


class DrainedNode(msgspec.Struct):
    node: str
    since: int
    reason: str


class Status(msgspec.Struct):
    runs: list[RunSummary]
    drained: list[DrainedNode]
    on_probation: list[str]
    paused: bool


def status(slurm: Slurm, ledger: Ledger | None) -> Status:
    """Our runs that Slurm or this folder knows, and for an admin the last day's of everyone."""
    jobs = {job.id: job for job in slurm.jobs()}
    own = own_runs(jobs.values())
    runs = [(record.history(), its_jobs) for record, its_jobs in own.items()]
    records = {record.id for record in own}
    others = defaultdict(list)
    for event, owner in ledger.since(time.time() - _LEDGER_SECONDS) if ledger else []:
        if event.run and event.run not in records:
            others[event.run, owner].append(event)
    runs += [(History(events), jobs) for events in others.values()]
    runs = sorted((run for run in runs if run[0].events), key=lambda run: run[0].events[0].time)
    nodes = slurm.nodes().values()
    drained = [node for node in nodes if node.drained_by_resurge]
    return Status(
        runs=[summarize(*run) for run in runs],
        drained=[DrainedNode(node.name, node.drained_at, node.fault) for node in drained],
        on_probation=[node.name for node in nodes if node.is_on_probation(time.time())],
        paused=is_paused(slurm),
    )
