"""The one function that drains a node.

What keeps a false alarm, or one job, from draining the cluster. Pure.
"""

import time
import zlib
from collections.abc import Collection

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import BreakerConfig, Config, RecoveryConfig
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.findings import Finding, Remedy
from slurm_hooks.node.state import append_to_journal, record_event
from slurm_hooks.slurm.client import Slurm, SlurmError, find_node
from slurm_hooks.slurm.model import (
    DRAIN_PREFIX,
    HOLD_PREFIX,
    DrainRecord,
    Job,
    Node,
    with_drain_record,
)

# How many times the failures that are to be expected of a job's size are still bad luck.
_MARGIN_FOR_CHANCE = 4


def breaker_refusal(
    node: Node, nodes: Collection[Node], limits: BreakerConfig, now: float
) -> str | None:
    """Why `node` may not be drained as well, if it may not."""
    others = [other for other in nodes if other.drained_by_resurge and other.name != node.name]
    for partition in sorted(node.partitions):
        size, out = (sum(partition in n.partitions for n in among) for among in (nodes, others))
        if out >= max(1, int(limits.max_share * size)):
            return f"{out} of {size} nodes in {partition} are drained already (breaker.max_share)"
    recent = sum(now - other.drained_at < limits.window for other in others)
    if recent >= limits.max_drains:
        return f"{recent} nodes were drained within {limits.window:g} s (breaker.max_drains)"
    return None


def job_signature(job: Job) -> str:
    """Names what a job does, which stays the same when it is submitted anew."""
    parts = job.uid, job.work_dir, job.name, job.handle.partition("_")[2]
    return f"{zlib.crc32(ascii(parts).encode()):08x}"


def reason_to_hold(job: Job, nodes: Collection[Node], config: Config, now: float) -> str | None:
    """`nodes` has the case that this attempt has just added."""
    limits, work = config.breaker, job_signature(job)
    cases = {node.name: node.drain_record for node in nodes}
    followed = {
        case.attempt: name
        for name, case in cases.items()
        if case.job_signature == work and now - case.drained < limits.job_window
    }
    gpu_hours = job.node_count * max(node.gpus for node in nodes) * limits.job_window / 3600
    by_chance = int(_MARGIN_FOR_CHANCE * gpu_hours / config.checkpoint.gpu_hours_between_failures)
    if len(followed) < limits.drains_to_hold_a_job + by_chance:
        return None
    return f"drains have followed it to {', '.join(sorted(followed.values()))}"


def drain(slurm: Slurm, config: Config, fault: Finding) -> Node | str:
    """Return the node, which is out of service now, or the breaker's objection."""
    name, now, nodes = config.node.slurm_name, time.time(), slurm.nodes()
    before = find_node(nodes, name)
    if before.out_of_service:
        return before  # a second drain would overwrite the first one's reason
    if objection := breaker_refusal(before, nodes.values(), config.breaker, now):
        return objection
    earlier = _faults_so_far(before.drain_record, config.recovery, now)
    # A file system's trouble says nothing about the node's hardware.
    case = DrainRecord(earlier + (fault.cause is not Cause.STORAGE), fault.cause, int(now))
    mild = int(not fault.action.is_urgent)
    case = msgspec.structs.replace(
        case, drill_until=before.drain_record.drill_until, jobs_may_finish=mild
    )
    update_drain(slurm, config, before, fault, case)
    # Nodes that raise the same false alarm at once all pass the first look. Not the second.
    nodes = slurm.nodes()
    objection = breaker_refusal(before, nodes.values(), config.breaker, time.time())
    if objection and nodes[name].drained_by_resurge:
        slurm.update_node(name, State="UNDRAIN", Comment=before.comment)
        return objection
    append_to_journal(config.node, nodes[name].drain_event)
    return nodes[name]


def _faults_so_far(case: DrainRecord, config: RecoveryConfig, now: float) -> int:
    """After a reboot that timed out, ReturnToService=2 puts a node back untested."""
    if not case.probation_ends and case.tried is Remedy.REBOOT and case.faults < config.max_faults:
        return case.faults * (now < case.drained + config.probation)
    return case.faults * (now < case.probation_ends)


def update_drain(
    slurm: Slurm, config: Config, node: Node, fault: Finding, case: DrainRecord
) -> None:
    reason = one_line(fault.reason).replace('"', "'")  # which scontrol would take for quoting
    if case.faults >= config.recovery.max_faults:
        reason += f"; stays out after {case.faults} faults in a row"
    comment = with_drain_record(node.comment, case)
    slurm.update_node(node.name, State="DRAIN", Reason=DRAIN_PREFIX + reason, Comment=comment)


def record_job(slurm: Slurm, config: Config, node: Node, job: Job) -> None:
    """Note whose GPU it was, and hold that job if this has happened too often."""
    case = msgspec.structs.replace(
        node.drain_record, job_signature=job_signature(job), attempt=str(job.attempt)
    )
    slurm.update_node(node.name, Comment=with_drain_record(node.comment, case))
    if reason := reason_to_hold(job, slurm.nodes().values(), config, time.time()):
        comment = f"{job.admin_comment.partition(HOLD_PREFIX)[0]} {HOLD_PREFIX}, since {reason}"
        try:
            slurm.update_job(job, AdminComment=comment.strip())
            slurm.hold(job)
        except SlurmError as error:
            record_event(
                config.node, Kind.TROUBLE, f"cannot hold job {job.handle}: {error}", is_bad=True
            )
        else:
            record_event(
                config.node, Kind.HELD, f"held job {job.handle}, since {reason}", is_bad=True
            )
