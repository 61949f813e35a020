"""One check of this node, as every hook and the agent run it: judge the readings, and act."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind
from slurm_hooks.core.findings import Finding, Remedy, Verdict
from slurm_hooks.health.probes import Reading
from slurm_hooks.health.rules import Baseline
from slurm_hooks.node.drain import drain, record_job, update_drain
from slurm_hooks.node.drill import DRILL, admit_drill
from slurm_hooks.node.evaluate import evaluate, faults_among
from slurm_hooks.node.job_channel import post_eviction, withdraw_evictions
from slurm_hooks.node.jobs import LocalJob
from slurm_hooks.node.state import NodeState, node_state, record_event
from slurm_hooks.slurm.client import Slurm, SlurmError, is_paused
from slurm_hooks.slurm.model import Job, Node, with_drain_record


class CheckResult(NamedTuple):
    findings: list[Finding]
    state: NodeState
    fault: Finding | None  # that keeps the node out of service


def check_node(
    config: Config,
    readings: Sequence[Reading] = (),
    once: Sequence[Reading] = (),
    newcomer: LocalJob | None = None,
) -> CheckResult:
    """With no readings, only the kernel log is read. A healthy node makes no call to Slurm."""
    slurm = Slurm(config.slurm)
    with node_state(config.node) as state:
        if state.out_by or DRILL.key in state.alerts:
            sync_with_slurm(config, state, slurm.node(config.node.slurm_name))
        if newcomer and newcomer.gpus:
            state.gpus_in_slurm = max(state.gpus_in_slurm, max(newcomer.gpus) + 1)
        findings = evaluate(config, state, readings, once)
        doubts = [f for f in findings if f.verdict in (Verdict.WARNING, Verdict.COULD_NOT_CHECK)]
        for doubt in doubts:
            _say_once(config, state, Kind.TROUBLE, doubt.reason, doubt.key)
        healthy = {found.key for found in findings if found.verdict is Verdict.HEALTHY}
        state.logged_once = {
            said for said in state.logged_once if said.partition("\n")[0] not in healthy
        }
        config, faults = admit_drill(config, faults_among(findings))
        if readings and not faults:
            state.is_refused = False
        is_out = bool(faults) and _respond(config, slurm, state, faults)
        if newcomer and not is_out:  # only now, since what was logged so far is not its doing
            state.jobs[newcomer.job] = newcomer
        return CheckResult(findings, state, faults[0] if is_out else None)


def observe_only_reason(config: Config, slurm: Slurm) -> str | None:
    """Why nothing may be done, if so."""
    if config.mode == "observe":
        return "mode is observe"
    return "Resurge is paused" if is_paused(slurm) else None


def sync_with_slurm(config: Config, state: NodeState, node: Node) -> None:
    state.gpus_in_slurm = node.gpus
    if node.drain_record.drill_until or DRILL.key in state.alerts:
        state.alerts[DRILL.key] = DRILL, node.drain_record.drill_until
    if node.drained_by_resurge:
        state.out_by = "resurge"
    elif state.out_by and not node.out_of_service:
        record_event(config.node, Kind.RETURNED, "resumed by an admin, which closes its faults")
        if state.out_by == "resurge":  # so the admin knew, and takes the node as it is now
            state.acknowledged |= {charge.key for charge in state.handled_faults}
            _forget_baselines(state)
            Slurm(config.slurm).update_node(
                node.name, Comment=with_drain_record(node.comment, None)
            )
        close_case(config, state)


def _forget_baselines(state: NodeState) -> None:
    """Only of the devices that it was drained for."""
    devices = {
        charge.gpu or charge.subject.removeprefix("port ") for charge in state.handled_faults
    }
    best = {device: best for device, best in state.baseline.best.items() if device not in devices}
    state.baseline = Baseline(best, state.baseline.samples)
    if any(charge.key == "GPUs count" for charge in state.handled_faults):
        state.gpus = []


def close_case(config: Config, state: NodeState) -> None:
    state.out_by, state.latched_faults, state.handled_faults, state.logged_once = "", [], [], set()
    withdraw_evictions(config.node)


def _respond(config: Config, slurm: Slurm, state: NodeState, faults: list[Finding]) -> bool:
    """Return whether the node is out of service."""
    known, gravest = {(charge.key, charge.action) for charge in state.handled_faults}, faults[0]
    news = [fault for fault in faults if (fault.key, fault.action) not in known]
    if not news:
        return True
    if why := observe_only_reason(config, slurm):
        jobs = " and ask its jobs to leave" * gravest.action.is_urgent
        reason = f"would drain it{jobs}, but {why}: {gravest.reason}"
        _say_once(config, state, Kind.OBSERVED, reason, f"{gravest.key}\nobserved")
        with suppress(SlurmError):  # an admin who mends it on_idle closes its faults by a resume
            if not state.out_by and slurm.node(config.node.slurm_name).out_of_service:
                state.out_by = "someone else"
        return False
    node = drain(slurm, config, gravest)
    state.is_refused = isinstance(node, str)
    if isinstance(node, str):
        if (key := f"{gravest.key}\nbreaker") not in state.logged_once:
            state.logged_once.add(key)
            state.breaker_refusals += 1
            reason = f"faulty ({gravest.reason}) but stays in service: {node}"
            record_event(config.node, Kind.TROUBLE, reason, gravest.cause, is_bad=True)
        return False
    is_new = node.drained_by_resurge and not state.out_by
    state.drains += is_new
    state.out_by = state.out_by or ("resurge" if node.drained_by_resurge else "someone else")
    if node.drained_by_resurge and not (is_new or node.is_rebooting):
        _add_to_case(config, slurm, node, news[0], state.handled_faults)

    # Listed after the drain, so that no job can arrive unnoticed.
    jobs_here = slurm.jobs_on(node.name)
    hit = [job for job in jobs_here if job.id in state.jobs and _is_hit(job, gravest, state)]
    if is_new and len(hit) == 1 and gravest.cause is Cause.GPU_FAULT:
        record_job(slurm, config, node, hit[0])
    for job in jobs_here:
        if fault := next((f for f in faults if _must_leave(job, f, state, config)), None):
            post_eviction(config.node, job.attempt, fault)
    state.handled_faults += news
    return True


def _add_to_case(
    config: Config, slurm: Slurm, node: Node, fault: Finding, charges: list[Finding]
) -> None:
    """The reason names the gravest fault, and the cause decides which deep checks run."""
    case = node.drain_record
    if fault.cause is Cause.GPU_FAULT:
        faults = case.faults + (case.cause is Cause.STORAGE)
        case = msgspec.structs.replace(case, cause=fault.cause, faults=faults)
    if fault.action.is_urgent and case.jobs_may_finish and not case.evicted_at:
        case = msgspec.structs.replace(case, evicted_at=int(time.time()))
    is_gravest = all(fault.action.severity > charge.action.severity for charge in charges)
    if case != node.drain_record or (charges and is_gravest):
        update_drain(slurm, config, node, fault, case)


def _is_hit(job: Job, fault: Finding, state: NodeState) -> bool:
    tenant = state.jobs.get(job.id)
    return not (fault.gpu and tenant) or tenant.has_gpu(fault.gpu, state.gpus)


def _must_leave(job: Job, fault: Finding, state: NodeState, config: Config) -> bool:
    needs_the_node = fault.action.remedy is Remedy.REBOOT and config.recovery.reboot
    return fault.action.is_urgent and (needs_the_node or _is_hit(job, fault, state))


def _say_once(config: Config, state: NodeState, kind: Kind, reason: str, key: str) -> None:
    if key not in state.logged_once:
        state.logged_once.add(key)
        record_event(config.node, kind, reason)
