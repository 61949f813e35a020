"""`resurge status`: the runs that the caller may see, and the nodes that Resurge has drained."""

import os
import time
from collections import defaultdict
from pathlib import Path

import msgspec

from ckpt.runs.history import History
from ckpt.runs.record import RunRecord
from requeue.ledger.ledger import Ledger
from requeue.reports.runs import RunSummary, summarize
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Job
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
    jobs_by_run: dict[str, dict[int, Job]] = {}
    records = {record.id: record for record in RunRecord.all_in(Path.cwd())}
    for job in jobs.values():
        if job.uid == os.geteuid() and (record := RunRecord.of(job)):
            records[record.id] = record
            jobs_by_run.setdefault(record.id, {})[job.id] = job

    runs = [(record.history(), jobs_by_run.get(run, {})) for run, record in records.items()]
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
