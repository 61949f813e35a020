"""InfiniBand and RoCE ports. Nodes have unused ones and mixed rates, so their past is the norm."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import InfinibandConfig
from slurm_hooks.core.findings import Action, Finding, verdict_of
from slurm_hooks.health.rules import Baseline, Device, DeviceRule, RuleKind
from slurm_hooks.health.sysfs import number_in, text_of

_ACTIVE = 4
_DOWN, _RATE = "down", "rate"
_COUNTERS = {
    "link drops": ("link_downed",),
    "link errors": (
        "symbol_error",
        "port_rcv_errors",
        "link_error_recovery",
        "local_link_integrity_errors",
        "excessive_buffer_overrun_errors",
    ),
}


class Ports(msgspec.Struct, tag=True):
    active: dict[str, dict[str, int]] = {}  # one that is down still shows a rate
    polling: list[str] = []


def read_ports(sysfs: Path, *, with_counters: bool) -> Ports:
    ports = Ports()
    for folder in sorted(sysfs.glob("class/infiniband/*/ports/*")):
        card = folder.parents[1]
        name = f"{card.name}/{folder.name}"
        if (card / "device/physfn").exists():  # a virtual function comes and goes with its guest
            continue
        if number_in(folder / "state") == _ACTIVE:
            ports.active[name] = values = {_RATE: number_in(folder / "rate") or 0}
            for signal, files in _COUNTERS.items() if with_counters else ():
                counts = [number_in(folder / "counters" / file) for file in files]
                if counts.count(None) < len(counts):
                    values[signal] = sum(filter(None, counts))
        elif "Polling" in text_of(folder / "phys_state"):
            ports.polling.append(name)
    return ports


def port_rules(config: InfinibandConfig) -> list[DeviceRule]:
    return [
        DeviceRule(_DOWN, RuleKind.FLAG, Action.EVACUATE, patience=config.patience),
        DeviceRule(_RATE, RuleKind.BASELINE, Action.DRAIN, patience=config.patience, unit=" Gb/s"),
        DeviceRule("link drops", RuleKind.HOURLY, Action.DRAIN, config.max_link_drops_an_hour),
        DeviceRule("link errors", RuleKind.HOURLY, Action.DRAIN, config.max_errors_an_hour),
    ]


def as_devices(ports: Ports, past: Baseline) -> Iterator[Device]:
    """Those that are active or have been."""
    before = [name for name, best in past.best.items() if _RATE in best]
    for name in dict.fromkeys([*ports.active, *before]):
        values = ports.active.get(name, {}) | {_DOWN: int(name not in ports.active)}
        yield Device(name, f"port {name}", Cause.NETWORK, values)


def judge_ports(ports: Ports, past: Baseline, config: InfinibandConfig) -> Iterator[Finding]:
    """What the ports' own past cannot tell."""
    for name in (name for name in ports.polling if name not in past.best):
        what = f"port {name}", "state", "polling, and never seen active"
        yield Finding(verdict_of(Action.WARN), *what, action=Action.WARN, cause=Cause.NETWORK)
    if config.ports:
        action = Action.DRAIN if len(ports.active) < config.ports else Action.IGNORE
        what = "ports", "count", f"{len(ports.active)} active"
        verdict = verdict_of(action, config.patience)
        yield Finding(verdict, *what, str(config.ports), action, config.patience, Cause.NETWORK)
