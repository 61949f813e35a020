"""Checks InfiniBand and RoCE ports by a baseline: nodes have unused ones and mixed rates."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import InfinibandConfig
from slurm_hooks.core.findings import Action, Finding, verdict_of
from slurm_hooks.health.rules import Baseline, Device, DeviceRule, RuleKind
from slurm_hooks.health.sysfs import read_number, read_text

_ACTIVE = 4
_DOWN, _RATE, _ETHERNET = "down", "rate", "ethernet"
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
    """The reading of all of a node's ports."""

    active: dict[str, dict[str, int]] = {}  # one that is down still shows a rate
    polling: list[str] = []
    ethernet: set[str] = set()  # those of all ports that are not InfiniBand


def read_ports(sysfs: Path, *, with_counters: bool) -> Ports:
    """Read the ports from sysfs."""
    ports = Ports()
    for directory in sorted(sysfs.glob("class/infiniband/*/ports/*")):
        card = directory.parents[1]
        name = f"{card.name}/{directory.name}"
        if (card / "device/physfn").exists():  # a virtual function comes and goes with its guest
            continue
        if read_text(directory / "link_layer") == "Ethernet":
            ports.ethernet.add(name)
        if read_number(directory / "state") == _ACTIVE:
            ports.active[name] = values = {_RATE: read_number(directory / "rate") or 0}
            for signal, files in _COUNTERS.items() if with_counters else ():
                counts = [read_number(directory / "counters" / file) for file in files]
                if counts.count(None) < len(counts):
                    values[signal] = sum(filter(None, counts))
        elif "Polling" in read_text(directory / "phys_state"):
            ports.polling.append(name)
    return ports


def update_known_ports(ports: Ports, baseline: Baseline) -> Baseline:
    """Return the baseline, with each port's link layer and without ports that were renamed.

    A port that is active for the first time takes the place of one of its kind that is not.
    """
    best = {
        name: values | {_ETHERNET: 1} if name in ports.ethernet else values
        for name, values in baseline.best.items()
    }
    for new in (name for name in ports.active if name not in best):
        is_ethernet = new in ports.ethernet
        missed = (name for name in best if _RATE in best[name] and name not in ports.active)
        if old := next((n for n in missed if (_ETHERNET in best[n]) == is_ethernet), None):
            del best[old]
        best[new] = {_ETHERNET: 1} if is_ethernet else {}
    return Baseline(best, baseline.samples)


def action_if_down(name: str, ports: Ports, baseline: Baseline) -> Action:
    """Return what the loss of a port calls for. Beside InfiniBand, Ethernet is not the jobs'."""
    has_infiniband = not ports.ethernet.issuperset(ports.active)
    return Action.DRAIN if has_infiniband and _ETHERNET in baseline.best[name] else Action.EVACUATE


def port_rules(config: InfinibandConfig, if_down: Action = Action.EVACUATE) -> list[DeviceRule]:
    """Return the rule for each signal of a port."""
    return [
        DeviceRule(_DOWN, RuleKind.FLAG, if_down, min_duration=config.patience),
        DeviceRule(_RATE, RuleKind.BASELINE, Action.DRAIN, 0, config.patience, unit=" Gb/s"),
        DeviceRule("link drops", RuleKind.HOURLY, Action.DRAIN, config.max_link_drops_an_hour),
        DeviceRule("link errors", RuleKind.HOURLY, Action.DRAIN, config.max_errors_an_hour),
    ]


def as_devices(ports: Ports, baseline: Baseline) -> Iterator[Device]:
    """Yield the ports that are active or have been, for the rules to judge."""
    before = [name for name, best in baseline.best.items() if _RATE in best]
    for name in dict.fromkeys([*ports.active, *before]):
        values = ports.active.get(name, {}) | {_DOWN: int(name not in ports.active)}
        yield Device(name, f"port {name}", Cause.NETWORK, values)


def judge_ports(ports: Ports, baseline: Baseline, config: InfinibandConfig) -> Iterator[Finding]:
    """Yield what the rules cannot find: ports that never came up, and too few active ones."""
    for name in (name for name in ports.polling if name not in baseline.best):
        what = f"port {name}", "state", "polling, and never seen active"
        yield Finding(verdict_of(Action.WARN), *what, action=Action.WARN, cause=Cause.NETWORK)
    if config.ports:
        action = Action.DRAIN if len(ports.active) < config.ports else Action.IGNORE
        what = "ports", "count", f"{len(ports.active)} active"
        verdict = verdict_of(action, config.patience)
        yield Finding(verdict, *what, str(config.ports), action, config.patience, Cause.NETWORK)
