"""Judging a device's numbers by limits, by their growth and by the node's own baseline. Pure."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.findings import Action, Finding, Verdict, verdict_of

AS_SEEN_BEFORE = ", as seen before"

_HOUR = 3600
_SAMPLE_INTERVAL_SECONDS = 300
# Two seen_times further apart than this do not show that something has lasted.
_MAX_GAP_SECONDS = 900


class RuleKind(Enum):
    FLAG = auto()
    LEVEL = auto()
    HOURLY = auto()  # a counter, by its growth
    BASELINE = auto()  # by the best that this device has shown


class DeviceRule(NamedTuple):
    signal: str
    kind: RuleKind
    action: Action
    limit: int = 0
    min_duration: float = 0
    unit: str = ""


class Device(NamedTuple):
    id: str
    label: str
    cause: Cause
    values: Mapping[str, int]  # what it does not support is absent


class Baseline(msgspec.Struct):
    best: dict[str, dict[str, int]] = {}  # by device and signal
    samples: dict[str, list[tuple[float, int]]] = {}


def learn(baseline: Baseline, device: Device, rules: Iterable[DeviceRule], now: float) -> Baseline:
    best, samples = dict(baseline.best.get(device.id, {})), dict(baseline.samples)
    for rule in (rule for rule in rules if rule.signal in device.values):
        value, key = device.values[rule.signal], f"{device.id} {rule.signal}"
        if rule.kind is RuleKind.BASELINE:
            best[rule.signal] = max(best.get(rule.signal, 0), value)
        elif rule.kind is RuleKind.HOURLY:  # a counter that has fallen was reset
            kept = [
                (at, n) for at, n in samples.get(key, ()) if 0 <= now - at <= _HOUR and n <= value
            ]
            is_due = not kept or now - kept[-1][0] >= _SAMPLE_INTERVAL_SECONDS
            samples[key] = kept + [(now, value)] * is_due
    return Baseline(baseline.best | {device.id: best}, samples)


def judge(baseline: Baseline, device: Device, rules: Iterable[DeviceRule]) -> Iterator[Finding]:
    """`baseline` has learned from this reading."""
    for rule in (rule for rule in rules if rule.signal in device.values):
        value, limit, unit = device.values[rule.signal], rule.limit, rule.unit
        if rule.kind is RuleKind.HOURLY:
            value, unit = value - baseline.samples[f"{device.id} {rule.signal}"][0][1], " an hour"
        is_bad, shown = value > limit, (f"{value}{unit}", f"{limit}{unit}")
        if rule.kind is RuleKind.FLAG:
            shown = ("yes" if value else "no", "no")
        elif rule.kind is RuleKind.BASELINE:
            best = baseline.best[device.id][rule.signal]
            is_bad, shown = value < best, (f"{value}{unit}", f"{best}{unit}{AS_SEEN_BEFORE}")
        action = rule.action if is_bad else Action.IGNORE
        yield Finding(
            verdict_of(action, rule.min_duration),
            device.label,
            rule.signal,
            *shown,
            action=action,
            min_duration=rule.min_duration * is_bad,
            cause=device.cause,
            gpu=device.id if device.cause is Cause.GPU_FAULT else "",
        )


SeenTimes = dict[str, tuple[float, float]]  # the first and the last


def debounce(
    findings: list[Finding], before: SeenTimes, now: float
) -> tuple[list[Finding], SeenTimes]:
    """What has outlasted its min_duration becomes a fault."""
    seen_times, debounced = SeenTimes(), []
    for finding in findings:
        if finding.min_duration and finding.action.drains:
            first, last = before.get(finding.key, (now, now))
            first = first if 0 <= now - last <= _MAX_GAP_SECONDS else now
            seen_times[finding.key] = first, now
            if now - first >= finding.min_duration:
                finding = msgspec.structs.replace(finding, verdict=Verdict.FAULTY)
        debounced.append(finding)
    return debounced, seen_times
