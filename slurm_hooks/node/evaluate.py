"""From readings to findings, in the light of what the node remembers."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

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


def evaluate(
    config: Config, state: NodeState, readings: Sequence[Reading], once: Iterable[Reading] = ()
) -> list[Finding]:
    """`once` are the results of diagnostics that the next check will not repeat."""
    now = time.time()
    findings = [found for reading in readings for found in _judge(config, state, reading, now)]
    if readings:
        findings, state.seen_times = rules.debounce(findings, state.seen_times, now)
        findings += _read_alerts(state, now)
    if time.clock_gettime(time.CLOCK_BOOTTIME) < config.node.boot_grace:
        findings = list(map(_while_booting, findings))
    events = _read_kernel_log(config, state) + [e for e in once if isinstance(e, Finding)]
    jobs = state.jobs.values()
    state.xid_history, repeated = attribute_xids(
        state.xid_history, events, jobs, state.gpus, config.kernel, now
    )
    events, findings = (_without_ignored(config, found) for found in (events + repeated, findings))

    incidents = sorted(state.latched_faults + [e for e in events if e.is_fault], key=_severity)
    state.latched_faults = list({fault.key: fault for fault in incidents}.values())[
        -_MAX_LATCHED_FAULTS:
    ]
    state.acknowledged -= {found.key for found in findings if found.verdict is Verdict.HEALTHY}
    findings = _with_pardons(state, findings)
    return state.latched_faults + [event for event in events if not event.is_fault] + findings


def evaluate_readonly(
    config: Config, state: NodeState, readings: Sequence[Reading]
) -> list[Finding]:
    """For a user, who cannot read the kernel log. What the hooks have found in it counts."""
    now = time.time()
    findings = [found for reading in readings for found in _judge(config, state, reading, now)]
    return state.latched_faults + _with_pardons(state, _without_ignored(config, findings))


def faults_among(findings: Iterable[Finding]) -> list[Finding]:
    """The gravest first, and among equals the first to be found."""
    return sorted((found for found in findings if found.is_fault), key=_severity, reverse=True)


def _judge(config: Config, state: NodeState, reading: Reading, now: float) -> Iterator[Finding]:
    def apply(table: list[rules.DeviceRule], devices: Iterable[rules.Device]) -> Iterator[Finding]:
        for device in list(devices):
            state.baseline = rules.learn(state.baseline, device, table, now)
            yield from rules.judge(state.baseline, device, table)

    match reading:
        case Finding():
            yield reading
        case file_systems.Mount():
            yield from file_systems.judge_mount(reading, config.file_systems)
        case infiniband.Ports():
            table = infiniband.port_rules(config.infiniband)
            yield from apply(table, infiniband.as_devices(reading, state.baseline))
            yield from infiniband.judge_ports(reading, state.baseline, config.infiniband)
        case gpus.GpuReading():
            known = state.gpus = gpus.remember_gpus(reading, state.gpus, config.gpus.numbering)
            jobs = state.jobs.values()
            in_use = [bus for bus in state.bus_ids if any(t.has_gpu(bus, known) for t in jobs)]
            devices = gpus.as_devices(reading, known, in_use, state.orphan_pids)
            yield from apply(gpus.gpu_rules(config.gpus), devices)
            expected = config.node.gpus, state.gpus_in_slurm
            yield from gpus.judge_driver(reading, known, *expected, config.gpus.patience)
            state.orphan_pids &= {pid for gpu in reading.gpus for pid in gpu.processes}


def _read_alerts(state: NodeState, now: float) -> list[Finding]:
    """One that has ended reads as healthy once, which ends an admin's pardon of it."""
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
    return [
        found for found in findings if ignored.isdisjoint({found.subject, found.check, found.key})
    ]


def _while_booting(finding: Finding) -> Finding:
    may_come_up = finding.is_fault and (finding.min_duration or finding.cause is Cause.STORAGE)
    return msgspec.structs.replace(finding, verdict=Verdict.WARNING) if may_come_up else finding


def _with_pardons(state: NodeState, findings: list[Finding]) -> list[Finding]:
    return [_pardoned(found) if found.key in state.acknowledged else found for found in findings]


def _pardoned(finding: Finding) -> Finding:
    if finding.action.is_urgent or not finding.action.drains:
        return finding
    reading = f"{finding.reading}, which an admin has accepted"
    changes = {"verdict": Verdict.WARNING, "action": Action.WARN, "reading": reading}
    return msgspec.structs.replace(finding, **changes)


def _severity(finding: Finding) -> int:
    return finding.action.severity
