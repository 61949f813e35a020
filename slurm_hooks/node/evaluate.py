"""Turns readings, alerts and the kernel log into findings, given the node's state."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from operator import attrgetter

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.health import file_systems, gpus, infiniband, rules
from slurm_hooks.health.kernel_log import KernelLog, judge_kernel_log
from slurm_hooks.health.probes import Reading
from slurm_hooks.health.xids import XIDS
from slurm_hooks.node.jobs import attribute_xids
from slurm_hooks.node.state import NodeState

_MAX_LATCHED_FAULTS = 100
_severity = attrgetter("action.severity")


def evaluate(
    config: Config,
    state: NodeState,
    readings: Sequence[Reading],
    diagnostics: Iterable[Reading] = (),
) -> list[Finding]:
    """Return all findings, and update `state`. Nothing is stored, and Slurm is not called.

    `diagnostics` are results that the next check will not repeat, so their faults are latched.
    """
    now = time.time()
    findings = [found for reading in readings for found in _judge(config, state, reading, now)]
    if readings:
        unread = _unread_seen_times(state, readings, findings)
        findings, seen_times = rules.debounce(findings, state.seen_times, now)
        state.seen_times = unread | seen_times
        findings += _read_alerts(state, now)
    if time.clock_gettime(time.CLOCK_BOOTTIME) < config.node.boot_grace:
        findings = list(map(_while_booting, findings))
    events = _read_kernel_log(config, state) + [e for e in diagnostics if isinstance(e, Finding)]
    jobs = state.jobs.values()
    state.xid_history, repeated = attribute_xids(
        state.xid_history, events, jobs, state.gpus, config.kernel, now
    )
    events = _without_ignored(config, events + repeated)
    findings = _without_ignored(config, findings)

    latched = sorted(state.latched_faults + [e for e in events if e.is_fault], key=_severity)
    worst_by_key = {fault.key: fault for fault in latched}
    state.latched_faults = list(worst_by_key.values())[-_MAX_LATCHED_FAULTS:]
    state.acknowledged -= {found.key for found in findings if found.verdict is Verdict.HEALTHY}
    findings = [_apply_acknowledgement(state, found) for found in findings]
    return state.latched_faults + [event for event in events if not event.is_fault] + findings


def evaluate_readonly(
    config: Config, state: NodeState, readings: Sequence[Reading]
) -> list[Finding]:
    """Evaluate as a user, who cannot read the kernel log but sees what the hooks found there."""
    now = time.time()
    findings = [found for reading in readings for found in _judge(config, state, reading, now)]
    findings = _without_ignored(config, findings)
    return state.latched_faults + [_apply_acknowledgement(state, found) for found in findings]


def faults_among(findings: Iterable[Finding]) -> list[Finding]:
    """Return the faults, the worst first, and among equals the first to be found."""
    return sorted((found for found in findings if found.is_fault), key=_severity, reverse=True)


def _unread_seen_times(
    state: NodeState, readings: Sequence[Reading], findings: Iterable[Finding]
) -> rules.SeenTimes:
    """Return the times of the warnings that a partial reading of the GPUs says nothing about."""
    if not any(isinstance(r, gpus.GpuReading) and r.is_partial for r in readings):
        return {}
    read = {found.key for found in findings}
    return {k: at for k, at in state.seen_times.items() if k.startswith("GPU") and k not in read}


def _judge(config: Config, state: NodeState, reading: Reading, now: float) -> Iterator[Finding]:
    def apply(table: list[rules.DeviceRule], devices: Iterable[rules.Device]) -> Iterator[Finding]:
        for device in list(devices):
            state.baseline = rules.update_baseline(state.baseline, device, table, now)
            yield from rules.judge(state.baseline, device, table)

    match reading:
        case Finding():
            yield reading
        case file_systems.Mount():
            yield from file_systems.judge_mount(reading, config.file_systems)
        case infiniband.Ports():
            state.baseline = infiniband.update_known_ports(reading, state.baseline)
            for port in list(infiniband.as_devices(reading, state.baseline)):
                if_down = infiniband.action_if_down(port.id, reading, state.baseline)
                is_efa = port.id in reading.efa
                table = infiniband.port_rules(config.infiniband, if_down, is_efa=is_efa)
                yield from apply(table, [port])
            yield from infiniband.judge_ports(reading, state.baseline, config.infiniband)
        case gpus.GpuReading():
            known = state.gpus = gpus.update_known_gpus(reading, state.gpus, config.gpus.numbering)
            jobs = state.jobs.values()
            in_use = [bus for bus in state.bus_ids if any(job.has_gpu(bus, known) for job in jobs)]
            devices = gpus.as_devices(reading, known, in_use, state.orphan_pids)
            yield from apply(gpus.gpu_rules(config.gpus), devices)
            if reading.is_partial:
                return
            expected = config.node.gpus, state.gpus_in_slurm
            yield from gpus.judge_driver(reading, known, *expected, config.gpus.patience)
            state.orphan_pids &= {pid for gpu in reading.gpus for pid in gpu.processes}


def _read_alerts(state: NodeState, now: float) -> list[Finding]:
    """Return a finding for each alert. An expired one is healthy, to end its acknowledgement."""
    findings = [
        fault if now < until else Finding(Verdict.HEALTHY, fault.subject, fault.check, "ended")
        for fault, until in state.alerts.values()
    ]
    state.alerts = {key: alert for key, alert in state.alerts.items() if now < alert[1]}
    return findings


def _read_kernel_log(config: Config, state: NodeState) -> list[Finding]:
    path = config.node.path(config.node.kernel_log)
    try:
        with closing(KernelLog(path, state.cursor)) as kernel_log:
            findings = judge_kernel_log(kernel_log.new_lines(), config.kernel, state.bus_ids)
    except OSError as error:
        problem = f"cannot read {path}: {error.strerror}"
        return [Finding(Verdict.COULD_NOT_CHECK, "kernel", "log", problem, action=Action.WARN)]
    state.cursor = kernel_log.cursor
    for xid in (int(found.check[4:]) for found in findings if found.check.startswith("XID ")):
        label = str(xid) if xid in XIDS else "other"
        state.xids[label] = state.xids.get(label, 0) + 1
    return findings or [Finding(Verdict.HEALTHY, "kernel", "log", "nothing new")]


def _without_ignored(config: Config, findings: list[Finding]) -> list[Finding]:
    ignored = set(config.node.ignore)
    return [f for f in findings if ignored.isdisjoint({f.subject, f.check, f.key})]


def _while_booting(finding: Finding) -> Finding:
    """Lower a fault to a warning if it may only mean that something is not up yet."""
    may_come_up = finding.is_fault and (finding.min_duration or finding.cause is Cause.STORAGE)
    return msgspec.structs.replace(finding, verdict=Verdict.WARNING) if may_come_up else finding


def _apply_acknowledgement(state: NodeState, finding: Finding) -> Finding:
    """Lower a fault that an admin's resume has accepted to a warning, unless it is urgent."""
    action = finding.action
    if finding.key not in state.acknowledged or action.is_urgent or not action.drains:
        return finding
    reading = f"{finding.reading}, which an admin has accepted"
    changes = {"verdict": Verdict.WARNING, "action": Action.WARN, "reading": reading}
    return msgspec.structs.replace(finding, **changes)
