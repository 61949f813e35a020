"""Judges a device's numbers by limits, by their growth and by the node's own baseline. Pure."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.findings import Action, Finding, Verdict, verdict_of

AS_SEEN_BEFORE = ", as seen before"

_HOUR = 3600
_SAMPLE_INTERVAL_SECONDS = 300
# Two readings further apart than this do not show that something has lasted.
_MAX_GAP_SECONDS = 900
SeenTimes = dict[str, tuple[float, float]]  # by a finding's key: when first and last seen


class RuleKind(Enum):
    """How a signal is judged."""

    FLAG = auto()
    LEVEL = auto()
    HOURLY = auto()  # a counter, by its growth
    BASELINE = auto()  # by the best that this device has shown


class DeviceRule(NamedTuple):
    """When one signal of a device is a fault, and what that calls for."""

    signal: str
    kind: RuleKind
    action: Action
    limit: int = 0
    min_duration: float = 0
    unit: str = ""


class Device(NamedTuple):
    """A GPU or a port, with its signals' current values."""

    id: str
    label: str
    cause: Cause
    values: Mapping[str, int]  # what it does not support is absent


class Baseline(msgspec.Struct):
    """The best values that each device has shown, and its counters' samples of the last hour."""

    best: dict[str, dict[str, int]] = {}  # by device and signal
    samples: dict[str, list[tuple[float, int]]] = {}


def update_baseline(
    baseline: Baseline, device: Device, rules: Iterable[DeviceRule], now: float
) -> Baseline:
    """Return the baseline, updated with a device's current values."""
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
            samples[key] = [*kept, (now, value)] if is_due else kept
    return Baseline(baseline.best | {device.id: best}, samples)


def judge(baseline: Baseline, device: Device, rules: Iterable[DeviceRule]) -> Iterator[Finding]:
    """Yield a finding for each of the device's signals. `baseline` already includes them."""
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
            min_duration=rule.min_duration if is_bad else 0,
            cause=device.cause,
            gpu=device.id if device.cause is Cause.GPU_FAULT else "",
        )


def debounce(
    findings: list[Finding], before: SeenTimes, now: float
) -> tuple[list[Finding], SeenTimes]:
    """Turn each warning that has lasted its `min_duration` into a fault. Return the new times."""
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
