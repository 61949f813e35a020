"""One health check of this node, as every hook and the agent run it: evaluate, then act."""

import random
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind
from slurm_hooks.core.findings import Finding, Remedy, Verdict
from slurm_hooks.health.probes import Reading
from slurm_hooks.health.rules import Baseline
from slurm_hooks.node.breaker import is_overwritten, is_unconfirmed
from slurm_hooks.node.drain import (
    DrainResult,
    drain,
    record_or_hold_job,
    update_drain,
    withdraw_drain,
)
from slurm_hooks.node.drain_record import read_node, restore_record, write_record
from slurm_hooks.node.drill import apply_drill
from slurm_hooks.node.evaluate import evaluate, faults_among
from slurm_hooks.node.job_channel import (
    post_eviction,
    read_eviction,
    request_check,
    withdraw_evictions,
)
from slurm_hooks.node.jobs import LocalJob
from slurm_hooks.node.state import (
    NodeState,
    NodeStatus,
    Refusal,
    Trigger,
    locked_state,
    record_event,
    store_state,
)
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable, is_paused
from slurm_hooks.slurm.model import DrainRecord, Job, Node

_MAX_REFUSAL_SECONDS = 600


class CheckResult(NamedTuple):
    """What a check found, and the node's state after it."""

    findings: list[Finding]
    state: NodeState
    fault: Finding | None  # the one that keeps the node out of service


def check_node(
    config: Config,
    readings: Sequence[Reading] = (),
    diagnostics: Sequence[Reading] = (),
    new_job: LocalJob | None = None,
) -> CheckResult:
    """Evaluate the readings and the kernel log. On a fault, drain the node and evict its jobs.

    `new_job` is the job whose prolog this is. A healthy node makes no call to Slurm.
    """
    slurm = Slurm(config.slurm)
    with locked_state(config.node) as state:
        if state.is_drained:
            sync_with_slurm(config, state, read_node(slurm, config.node))
        if new_job and new_job.gpus:
            state.gpus_in_slurm = max(state.gpus_in_slurm, max(new_job.gpus) + 1)
        findings = evaluate(config, state, readings, diagnostics)
        _record_warnings(config, state, findings)
        config, faults = apply_drill(config, state, faults_among(findings))
        if readings and not faults:
            state.transition(Trigger.FAULTS_CLEARED)
        is_out = bool(faults) and _handle_faults(config, slurm, state, faults)
        if new_job and not is_out:  # only now, since it did not cause what was logged so far
            state.jobs[new_job.job] = new_job
        if state.may_be_unconfirmed and not is_out and (readings or faults):
            node = read_node(slurm, config.node)
            sync_with_slurm(config, state, node)
            withdraw_drain(slurm, node)
            state.may_be_unconfirmed = False
        return CheckResult(findings, state, faults[0] if is_out else None)


def observe_only_reason(config: Config, slurm: Slurm) -> str | None:
    """Return why Resurge may only record what it would do, or None if it may act."""
    if config.mode == "observe":
        return "mode is observe"
    return "Resurge is paused" if is_paused(slurm) else None


def sync_with_slurm(config: Config, state: NodeState, node: Node) -> None:
    """Update the state from Slurm: a drain that a reboot made us forget, or an admin's resume."""
    slurm, state.gpus_in_slurm = Slurm(config.slurm), node.gpus
    restore_record(slurm, config.node, node)
    if is_unconfirmed(node):  # which the next check confirms or withdraws
        state.transition(Trigger.RETURNED)
        state.may_be_unconfirmed, state.handled_faults = True, []
    elif node.drained_by_resurge or is_overwritten(node):
        state.transition(Trigger.OWN_DRAIN_SEEN)
    elif state.is_drained and not node.out_of_service:
        record_event(config.node, Kind.RETURNED, "resumed by an admin, which clears its faults")
        if state.status is NodeStatus.DRAINED:  # the admin saw our reason, and accepts the node
            _acknowledge_faults(state)
            write_record(slurm, config.node, node, None)
        mark_returned(config, state)


def mark_returned(config: Config, state: NodeState) -> None:
    """Clear the faults and evictions of a node that is back in service."""
    state.transition(Trigger.RETURNED)
    state.latched_faults, state.handled_faults, state.logged_once = [], [], set()
    withdraw_evictions(config.node)


def return_on_probation(config: Config, state: NodeState, node: Node, record: DrainRecord) -> None:
    """Resume a node that has passed its tests. Only under the state's lock is that not an admin."""
    record = replace(record, probation_ends=int(time.time() + config.recovery.probation), retest="")
    new_state = "UNDRAIN" if node.states.isdisjoint({"down", "fail"}) else "RESUME"
    write_record(Slurm(config.slurm), config.node, node, record, State=new_state)
    mark_returned(config, state)


def _acknowledge_faults(state: NodeState) -> None:
    """Accept the faults that the node was drained for, and reset those devices' baselines."""
    faults = state.handled_faults
    state.acknowledged |= {fault.key for fault in faults}
    devices = {fault.gpu or fault.subject.removeprefix("port ") for fault in faults}
    best = {device: best for device, best in state.baseline.best.items() if device not in devices}
    state.baseline = Baseline(best, state.baseline.samples)
    if any(fault.key == "GPUs count" for fault in faults):
        state.gpus = []


def _record_warnings(config: Config, state: NodeState, findings: list[Finding]) -> None:
    """Record each warning once, until its check reads as healthy again."""
    for found in findings:
        is_warning = found.verdict in (Verdict.WARNING, Verdict.COULD_NOT_CHECK)
        if is_warning and _is_first(state, found.key):
            record_event(config.node, Kind.TROUBLE, found.reason)
    healthy = {found.key for found in findings if found.verdict is Verdict.HEALTHY}
    state.logged_once = {key for key in state.logged_once if key.partition("\n")[0] not in healthy}


def _handle_faults(config: Config, slurm: Slurm, state: NodeState, faults: list[Finding]) -> bool:
    """Act on `faults`, which come worst first. Return whether the node is out of service."""
    handled, worst = {(fault.key, fault.action) for fault in state.handled_faults}, faults[0]
    new_faults = [fault for fault in faults if (fault.key, fault.action) not in handled]
    if not new_faults:
        return True
    if not state.is_drained and time.monotonic() < state.refusal.until:
        _stay_in_service(config, state, worst)
        return False
    if why := observe_only_reason(config, slurm):
        _observe(config, slurm, state, worst, why)
        return False
    node, refusal = _drain(config, slurm, state, worst)
    if refusal:
        state.refusal = next_refusal(state.refusal, refusal, config, time.monotonic())
        _stay_in_service(config, state, worst)
        return False
    if state.may_be_unconfirmed:  # it waits for other nodes to withdraw their drains
        request_check(config.node, may_ask_slurm=False)
        return True
    is_ours = node.drained_by_resurge
    is_new_drain = is_ours and not state.is_drained
    if is_new_drain:
        state.drains += 1
    elif is_ours and not node.is_rebooting:
        _add_to_drain(config, slurm, node, new_faults[0], state.handled_faults)
    state.transition(Trigger.OWN_DRAIN_SEEN if is_ours else Trigger.OTHER_DRAIN_SEEN)

    jobs = slurm.jobs_on(node.name)  # after the drain, so that no job can arrive unnoticed
    local = (job for job in jobs if job.id in state.jobs and not job.is_node_test)
    affected = [job for job in local if _is_affected(job, worst, state)]
    if is_new_drain and len(affected) == 1 and worst.cause is Cause.GPU_FAULT:
        changed = record_or_hold_job(slurm, config, node, affected[0])
        jobs = [changed if job.id == changed.id else job for job in jobs]
    worst_for = {
        j: next((f for f in faults if _must_evict(j, f, state, config)), None) for j in jobs
    }
    _evict(config, slurm, {job: fault for job, fault in worst_for.items() if fault})
    if is_ours and (retests := [fault.retest for fault in new_faults if fault.retest]):
        _require_retests(config, slurm, retests)
    state.handled_faults += new_faults
    return True


def _evict(config: Config, slurm: Slurm, faults: dict[Job, Finding]) -> None:
    """Tell the jobs' launchers, and then through Slurm their owners and the controller."""
    prefix = f"{config.node.slurm_name} was drained: "
    for job, fault in faults.items():
        post_eviction(config.node, job.attempt, fault.cause, prefix + fault.reason)
    for job, fault in faults.items():
        try:
            slurm.post_notice(job, fault.cause, prefix + fault.reason)
        except Unreachable:
            raise  # so that the next check tries again
        except SlurmError as error:
            reason = f"cannot tell job {job.handle} of the fault: {error}"
            record_event(config.node, Kind.TROUBLE, reason)


def follow_evacuation(config: Config, state: NodeState, node: Node) -> None:
    """Evict the jobs of a node that an admin is evacuating, or take that back after a resume."""
    if not (node.out_of_service or state.is_drained):
        withdraw_evictions(config.node)
    if not node.evacuation or node.states.isdisjoint({"allocated", "mixed"}):
        return
    # Asking for a node's jobs lists the whole cluster's, and many nodes may be evacuated at once.
    slurm, reason = Slurm(config.slurm), f"{node.name} is evacuated: {node.evacuation}"
    for job in map(slurm.job, state.jobs) if state.jobs else slurm.jobs_on(node.name):
        if job and job.running and not read_eviction(config.node, job.attempt):
            post_eviction(config.node, job.attempt, Cause.EVACUATED, reason)
            record_event(config.node, Kind.NOTED, f"asked job {job.handle} to leave: {reason}")


def _require_retests(config: Config, slurm: Slurm, retests: list[str]) -> None:
    """Put them in the drain record, since a reboot clears the faults but repairs nothing."""
    node = read_node(slurm, config.node)
    listed = [*filter(None, node.drain_record.retest.split(",")), *retests]
    by_trial = {retest.partition(":")[0]: retest for retest in listed}
    record = replace(node.drain_record, retest=",".join(by_trial.values()))
    write_record(slurm, config.node, node, record)


def _drain(config: Config, slurm: Slurm, state: NodeState, fault: Finding) -> DrainResult:
    """Drain the node so that the next check finishes the drain, wherever this is cut short."""
    if state.is_drained and (node := read_node(slurm, config.node)).out_of_service:
        result = DrainResult(node)  # without listing all nodes
    else:
        state.may_be_unconfirmed = True
        store_state(config.node, state)
        result = drain(slurm, config, fault)
    state.may_be_unconfirmed = not result.refusal and is_unconfirmed(result.node)
    return result


def next_refusal(last: Refusal, reason: str, config: Config, now: float) -> Refusal:
    """Return a refusal that stands twice as long as a recent one, and for a random part of that."""
    backoff = 2 * last.backoff if now < last.until + _MAX_REFUSAL_SECONDS else 0
    backoff = min(max(backoff, config.node.check_interval), _MAX_REFUSAL_SECONDS)
    return Refusal(reason, now + backoff * random.uniform(0.5, 1), backoff)


def _stay_in_service(config: Config, state: NodeState, fault: Finding) -> None:
    """Record that the breaker keeps the node in service despite the fault."""
    state.transition(Trigger.BREAKER_REFUSED)
    if _is_first(state, f"{fault.key}\nbreaker"):
        state.breaker_refusals += 1
        reason = f"faulty ({fault.reason}) but stays in service: {state.refusal.reason}"
        record_event(config.node, Kind.TROUBLE, reason, fault.cause, is_error=True)


def _observe(config: Config, slurm: Slurm, state: NodeState, fault: Finding, why: str) -> None:
    """Record what would be done about the fault."""
    if _is_first(state, f"{fault.key}\nobserved"):
        what = "drain it and evict its jobs" if fault.action.is_urgent else "drain it"
        record_event(config.node, Kind.OBSERVED, f"would {what}, but {why}: {fault.reason}")
    with suppress(SlurmError):  # an admin who drains and repairs it clears its faults by a resume
        if not state.is_drained:
            node = slurm.node(config.node.slurm_name)
            if node.out_of_service and not is_unconfirmed(node):
                state.transition(Trigger.OTHER_DRAIN_SEEN)


def _add_to_drain(
    config: Config, slurm: Slurm, node: Node, fault: Finding, handled: list[Finding]
) -> None:
    """Add a further fault: the Reason names the worst, and the cause selects the deep checks."""
    record = node.drain_record
    if fault.cause is Cause.GPU_FAULT:
        faults = record.faults + 1 if record.cause is Cause.STORAGE else record.faults
        record = replace(record, cause=fault.cause, faults=faults)
    if fault.action.is_urgent and record.jobs_may_finish and not record.evicted_at:
        record = replace(record, evicted_at=int(time.time()))
    is_worst = all(fault.action.severity > other.action.severity for other in handled)
    if record != node.drain_record or (handled and is_worst):
        update_drain(slurm, config, node, fault, record)


def _is_affected(job: Job, fault: Finding, state: NodeState) -> bool:
    local = state.jobs.get(job.id)
    return not (fault.gpu and local) or local.has_gpu(fault.gpu, state.gpus)


def _must_evict(job: Job, fault: Finding, state: NodeState, config: Config) -> bool:
    will_reboot = fault.action.remedy is Remedy.REBOOT and config.recovery.reboot
    return fault.action.is_urgent and (will_reboot or _is_affected(job, fault, state))


def _is_first(state: NodeState, key: str) -> bool:
    """Return whether `key` has not been logged yet, and count it as logged from now on."""
    is_first = key not in state.logged_once
    state.logged_once.add(key)
    return is_first
