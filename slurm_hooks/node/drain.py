"""Draining this node in Slurm, behind the breaker, and holding a job that breaks GPUs."""

import time
import zlib
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, RecoveryConfig
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.findings import Finding, Remedy
from slurm_hooks.node import breaker
from slurm_hooks.node.drain_record import with_copied_record, with_record, write_record
from slurm_hooks.node.state import append_to_journal, record_event
from slurm_hooks.slurm.client import Slurm, SlurmError, find_node
from slurm_hooks.slurm.model import (
    DRAIN_PREFIX,
    HOLD_PREFIX,
    DrainRecord,
    Job,
    Node,
    with_evacuation,
)

# Up to this multiple of the failures expected of a job's size still count as bad luck.
_MARGIN_FOR_CHANCE = 4


class DrainResult(NamedTuple):
    """The node after an attempt to drain it, and the breaker's refusal if any."""

    node: Node
    refusal: str | None = None


def drain(slurm: Slurm, config: Config, fault: Finding) -> DrainResult:
    """Drain this node, unless it is out of service already or the breaker refuses.

    Nothing else starts a drain. If this fails midway, or the node that it returns is still
    unconfirmed, a later call or `withdraw_drain` must finish it.
    """
    name, nodes = config.node.slurm_name, slurm.nodes()
    if not (node := find_node(nodes, name)).out_of_service:
        if refusal := breaker.breaker_refusal(node, nodes.values(), config.breaker, time.time()):
            return DrainResult(node, refusal)
        slurm.update_node(name, State="DRAIN", Reason=breaker.UNCONFIRMED_PREFIX + _quotable(fault))
        nodes = slurm.nodes()
    node, now = with_copied_record(config.node, find_node(nodes, name)), time.time()
    if not node.out_of_service:
        raise SlurmError(f"{name} was resumed while it was being drained")
    if not breaker.is_unconfirmed(node):
        return DrainResult(node)  # a second drain would overwrite the first one's reason
    decision = breaker.decide_confirmation(node, nodes.values(), config.breaker, now)
    if decision.refusal:
        withdraw_drain(slurm, node)
    if decision.refusal or decision.must_wait:
        return DrainResult(node, decision.refusal)
    record = _next_record(node.drain_record, fault, config.recovery, now)
    node = update_drain(slurm, config, node, fault, record)
    append_to_journal(config.node, node.drain_event)
    return DrainResult(node)


def withdraw_drain(slurm: Slurm, node: Node) -> None:
    """Undrain the node if its drain is unconfirmed."""
    if breaker.is_unconfirmed(node):
        slurm.update_node(node.name, **changes_to_undrain(node))


def changes_to_undrain(node: Node) -> dict[str, str]:
    """Return the update that lifts Resurge's own drain, and leaves an admin's evacuation."""
    if node.evacuation:
        return {"State": "DRAIN", "Reason": with_evacuation("", node.evacuation)}
    return {"State": "UNDRAIN"}


def update_drain(
    slurm: Slurm, config: Config, node: Node, fault: Finding, record: DrainRecord
) -> Node:
    """Set the node to DRAIN, with `fault` as its Reason and with `record`. Return it as changed."""
    reason = DRAIN_PREFIX + _quotable(fault)
    if record.faults >= config.recovery.max_faults:
        reason += f"; stays out after {record.faults} faults in a row"
    reason = with_evacuation(reason, node.evacuation)
    write_record(slurm, config.node, node, record, State="DRAIN", Reason=reason)
    return with_record(replace(node, reason=reason), record)


def _quotable(fault: Finding) -> str:
    return one_line(fault.reason).replace('"', "'")  # which scontrol would take for quoting


def record_or_hold_job(slurm: Slurm, config: Config, node: Node, job: Job) -> Job:
    """Record which job had the faulty GPU, and hold it after too many. Return it as changed."""
    record = replace(node.drain_record, job_signature=job_signature(job), attempt=str(job.attempt))
    write_record(slurm, config.node, node, record)
    if not (reason := reason_to_hold(job, slurm.nodes().values(), config, time.time())):
        return job
    comment = f"{job.admin_comment.partition(HOLD_PREFIX)[0]} {HOLD_PREFIX}, since {reason}"
    try:
        slurm.update_job(job, AdminComment=comment.strip())
        job = replace(job, admin_comment=comment.strip())
        slurm.hold(job)
    except SlurmError as error:
        kind, text = Kind.TROUBLE, f"cannot hold job {job.handle}: {error}"
    else:
        remedy = f"release it with `scontrol release {job.handle}`"
        kind, text = Kind.HELD, f"held job {job.handle}, since {reason}; {remedy}"
    record_event(config.node, kind, text, is_error=True)
    return job


def reason_to_hold(job: Job, nodes: Collection[Node], config: Config, now: float) -> str | None:
    """Return why `job` must be held, or None. `nodes` includes the drain that just happened."""
    limits, signature = config.breaker, job_signature(job)
    records = {node.name: node.drain_record for node in nodes}
    drained_under = {
        record.attempt: name
        for name, record in records.items()
        if record.job_signature == signature and now - record.drained_at < limits.job_window
    }
    gpu_hours = job.node_count * max(node.gpus for node in nodes) * limits.job_window / 3600
    by_chance = int(_MARGIN_FOR_CHANCE * gpu_hours / config.checkpoint.gpu_hours_between_failures)
    if len(drained_under) < limits.drains_to_hold_a_job + by_chance:
        return None
    return f"GPUs failed under it on {', '.join(sorted(drained_under.values()))}"


def job_signature(job: Job) -> str:
    """Return a hash of the job that stays the same when it is resubmitted."""
    parts = job.uid, job.work_dir, job.name, job.handle.partition("_")[2]
    return f"{zlib.crc32(ascii(parts).encode()):08x}"


def _next_record(
    last: DrainRecord, fault: Finding, config: RecoveryConfig, now: float
) -> DrainRecord:
    """Return the record of a new drain, which continues the count of a node on probation."""
    probation_ends: float = last.probation_ends
    # After a reboot that timed out, ReturnToService=2 puts a node back untested.
    if not probation_ends and last.tried is Remedy.REBOOT and last.faults < config.max_faults:
        probation_ends = last.drained_at + config.probation
    faults = last.faults if now < probation_ends else 0
    if fault.cause is not Cause.STORAGE:  # which says nothing about the node's hardware
        faults += 1
    may_finish = int(not fault.action.is_urgent)
    return DrainRecord(
        faults, fault.cause, int(now), drill_until=last.drill_until, jobs_may_finish=may_finish
    )
