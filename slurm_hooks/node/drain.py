"""The one function that drains a node."""

import time

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, RecoveryConfig
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.findings import Finding, Remedy
from slurm_hooks.node.breaker import breaker_refusal, job_signature, reason_to_hold
from slurm_hooks.node.journal import note, note_event
from slurm_hooks.slurm.case import DrainRecord, with_drain_record
from slurm_hooks.slurm.client import Slurm, SlurmError, find_node
from slurm_hooks.slurm.model import DRAIN_PREFIX, HOLD_PREFIX, Job, Node


def drain(slurm: Slurm, config: Config, fault: Finding) -> Node | str:
    """Return the node, which is out of service now, or the breaker's objection."""
    name, now, nodes = config.node.slurm_name, time.time(), slurm.nodes()
    before = find_node(nodes, name)
    if before.out_of_service:
        return before  # a second drain would overwrite the first one's reason
    if objection := breaker_refusal(before, nodes.values(), config.breaker, now):
        return objection
    earlier = _faults_so_far(before.case, config.recovery, now)
    # A file system's trouble says nothing about the node's hardware.
    case = DrainRecord(earlier + (fault.cause is not Cause.STORAGE), fault.cause, int(now))
    mild = int(not fault.action.is_urgent)
    case = msgspec.structs.replace(case, drill=before.case.drill, mild=mild)
    update_drain(slurm, config, before, fault, case)
    # Nodes that raise the same false alarm at once all pass the first look. Not the second.
    nodes = slurm.nodes()
    objection = breaker_refusal(before, nodes.values(), config.breaker, time.time())
    if objection and nodes[name].drained_by_resurge:
        slurm.update_node(name, State="UNDRAIN", Comment=before.comment)
        return objection
    note_event(config.node, nodes[name].drain_event)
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
    case = msgspec.structs.replace(node.case, work=job_signature(job), attempt=str(job.attempt))
    slurm.update_node(node.name, Comment=with_drain_record(node.comment, case))
    if reason := reason_to_hold(job, slurm.nodes().values(), config, time.time()):
        comment = f"{job.admin_comment.partition(HOLD_PREFIX)[0]} {HOLD_PREFIX}, since {reason}"
        try:
            slurm.update_job(job, AdminComment=comment.strip())
            slurm.hold(job)
        except SlurmError as error:
            note(config.node, Kind.TROUBLE, f"cannot hold job {job.handle}: {error}", is_bad=True)
        else:
            note(config.node, Kind.HELD, f"held job {job.handle}, since {reason}", is_bad=True)
