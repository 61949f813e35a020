"""Draining this node in Slurm, and the two guards that keep drains from spreading.

The breaker stops a false alarm from draining the cluster. The hold stops a job that breaks GPUs
wherever it runs. `breaker_refusal` and `reason_to_hold` decide that, and are pure.
"""

import time
import zlib
from collections.abc import Collection

from msgspec.structs import replace

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import BreakerConfig, Config, RecoveryConfig
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.findings import Finding, Remedy
from slurm_hooks.node.state import append_to_journal, record_event
from slurm_hooks.slurm.client import Slurm, SlurmError, find_node
from slurm_hooks.slurm.model import DRAIN_PREFIX, HOLD_PREFIX, DrainRecord, Job, Node

# Up to this multiple of the failures expected of a job's size still count as bad luck.
_MARGIN_FOR_CHANCE = 4


def drain(slurm: Slurm, config: Config, fault: Finding) -> tuple[Node, str | None]:
    """Drain this node, unless it is out of service already or the breaker refuses.

    Return the node, and the breaker's refusal if any. Nothing else starts a drain.
    """
    name, now, nodes = config.node.slurm_name, time.time(), slurm.nodes()
    before = find_node(nodes, name)
    if before.out_of_service:
        return before, None  # a second drain would overwrite the first one's reason
    if refusal := breaker_refusal(before, nodes.values(), config.breaker, now):
        return before, refusal
    record = _next_record(before.drain_record, fault, config.recovery, now)
    update_drain(slurm, config, before, fault, record)
    # Nodes that raise the same false alarm at once all pass the first test, so test again.
    nodes = slurm.nodes()
    refusal = breaker_refusal(before, nodes.values(), config.breaker, time.time())
    if refusal and nodes[name].drained_by_resurge:
        slurm.update_node(name, State="UNDRAIN", Comment=before.comment)
        return before, refusal
    append_to_journal(config.node, nodes[name].drain_event)
    return nodes[name], None


def update_drain(
    slurm: Slurm, config: Config, node: Node, fault: Finding, record: DrainRecord
) -> None:
    """Set the node to DRAIN, with `fault` as its Reason and `record` in its Comment."""
    reason = one_line(fault.reason).replace('"', "'")  # which scontrol would take for quoting
    if record.faults >= config.recovery.max_faults:
        reason += f"; stays out after {record.faults} faults in a row"
    slurm.set_drain_record(node, record, State="DRAIN", Reason=DRAIN_PREFIX + reason)


def breaker_refusal(
    node: Node, nodes: Collection[Node], limits: BreakerConfig, now: float
) -> str | None:
    """Return the limit that draining `node` would exceed, or None if it may be drained."""
    others = [other for other in nodes if other.drained_by_resurge and other.name != node.name]
    for partition in sorted(node.partitions):
        size, out = (sum(partition in n.partitions for n in among) for among in (nodes, others))
        if out >= max(1, int(limits.max_share * size)):
            return f"{out} of {size} nodes in {partition} are drained already (breaker.max_share)"
    recent = sum(now - other.drained_at < limits.window for other in others)
    if recent >= limits.max_drains:
        return f"{recent} nodes were drained within {limits.window:g} s (breaker.max_drains)"
    return None


def record_or_hold_job(slurm: Slurm, config: Config, node: Node, job: Job) -> None:
    """Record which job had the faulty GPU, and hold it if that has happened too often."""
    record = replace(node.drain_record, job_signature=job_signature(job), attempt=str(job.attempt))
    slurm.set_drain_record(node, record)
    if not (reason := reason_to_hold(job, slurm.nodes().values(), config, time.time())):
        return
    comment = f"{job.admin_comment.partition(HOLD_PREFIX)[0]} {HOLD_PREFIX}, since {reason}"
    try:
        slurm.update_job(job, AdminComment=comment.strip())
        slurm.hold(job)
    except SlurmError as error:
        kind, text = Kind.TROUBLE, f"cannot hold job {job.handle}: {error}"
    else:
        remedy = f"release it with `scontrol release {job.handle}`"
        kind, text = Kind.HELD, f"held job {job.handle}, since {reason}; {remedy}"
    record_event(config.node, kind, text, is_error=True)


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
