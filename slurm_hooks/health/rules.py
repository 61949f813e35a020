"""Judging a device's numbers by limits, by their growth and by the node's own past. Pure."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.findings import Action, Finding, Verdict, verdict_of

AS_SEEN_BEFORE = ", as seen before"

_HOUR = 3600
_SECONDS_BETWEEN_SAMPLES = 300
# Two sightings further apart than this do not show that something has lasted.
_LONGEST_GAP = 900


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
    patience: float = 0
    unit: str = ""


class Device(NamedTuple):
    id: str
    label: str
    cause: Cause
    values: Mapping[str, int]  # what it does not support is absent


class Baseline(msgspec.Struct):
    best: dict[str, dict[str, int]] = {}  # by device and signal
    samples: dict[str, list[tuple[float, int]]] = {}


def learn(past: Baseline, device: Device, rules: Iterable[DeviceRule], now: float) -> Baseline:
    best, samples = dict(past.best.get(device.id, {})), dict(past.samples)
    for rule in (rule for rule in rules if rule.signal in device.values):
        value, key = device.values[rule.signal], f"{device.id} {rule.signal}"
        if rule.kind is RuleKind.BASELINE:
            best[rule.signal] = max(best.get(rule.signal, 0), value)
        elif rule.kind is RuleKind.HOURLY:  # a counter that has fallen was reset
            kept = [
                (at, n) for at, n in samples.get(key, ()) if 0 <= now - at <= _HOUR and n <= value
            ]
            is_due = not kept or now - kept[-1][0] >= _SECONDS_BETWEEN_SAMPLES
            samples[key] = kept + [(now, value)] * is_due
    return Baseline(past.best | {device.id: best}, samples)


def judge(past: Baseline, device: Device, rules: Iterable[DeviceRule]) -> Iterator[Finding]:
    """`past` has learned from this reading."""
    for rule in (rule for rule in rules if rule.signal in device.values):
        value, limit, unit = device.values[rule.signal], rule.limit, rule.unit
        if rule.kind is RuleKind.HOURLY:
            value, unit = value - past.samples[f"{device.id} {rule.signal}"][0][1], " an hour"
        is_bad, shown = value > limit, (f"{value}{unit}", f"{limit}{unit}")
        if rule.kind is RuleKind.FLAG:
            shown = ("yes" if value else "no", "no")
        elif rule.kind is RuleKind.BASELINE:
            best = past.best[device.id][rule.signal]
            is_bad, shown = value < best, (f"{value}{unit}", f"{best}{unit}{AS_SEEN_BEFORE}")
        action = rule.action if is_bad else Action.IGNORE
        yield Finding(
            verdict_of(action, rule.patience),
            device.label,
            rule.signal,
            *shown,
            action=action,
            patience=rule.patience * is_bad,
            cause=device.cause,
            gpu=device.id if device.cause is Cause.GPU_FAULT else "",
        )


Sightings = dict[str, tuple[float, float]]  # the first and the last


def debounce(
    findings: list[Finding], before: Sightings, now: float
) -> tuple[list[Finding], Sightings]:
    """What has outlasted its patience becomes a fault."""
    sightings, ripened = Sightings(), []
    for finding in findings:
        if finding.patience and finding.action.drains:
            first, last = before.get(finding.key, (now, now))
            first = first if 0 <= now - last <= _LONGEST_GAP else now
            sightings[finding.key] = first, now
            if now - first >= finding.patience:
                finding = msgspec.structs.replace(finding, verdict=Verdict.FAULTY)
        ripened.append(finding)
    return ripened, sightings
