"""Checks InfiniBand, RoCE, EFA and Slingshot ports.

They are judged by a baseline, since nodes have unused ports and mixed rates.
"""

import re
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
_DROPS, _ERRORS, _TIMEOUTS = "link drops", "link errors", "command timeouts"
# For each signal, the patterns of the files that add up to it
_Counters = dict[str, tuple[str, ...]]
_INFINIBAND_COUNTERS: _Counters = {
    _DROPS: ("counters/link_downed",),
    _ERRORS: (
        "counters/symbol_error",
        "counters/port_rcv_errors",
        "counters/link_error_recovery",
        "counters/local_link_integrity_errors",
        "counters/excessive_buffer_overrun_errors",
    ),
}
# After one timeout the driver takes no more commands. EFA's other counters, of drops,
# retransmissions and failed requests, also grow with congestion, a dead peer or a job's bug.
_EFA_COUNTERS: _Counters = {_TIMEOUTS: ("hw_counters/no_completion_cmds",)}
_SLINGSHOT_COUNTERS: _Counters = {
    _DROPS: ("net/*/carrier_down_count",),
    _ERRORS: ("telemetry/hni_pcs_uncorrected_cw",),
}


class Ports(msgspec.Struct, tag=True):
    """The reading of all of a node's ports."""

    active: dict[str, dict[str, int]] = {}  # one that is down still shows a rate
    polling: list[str] = []
    ethernet: set[str] = set()  # RoCE's, active or not
    efa: set[str] = set()


def read_ports(sysfs: Path, *, with_counters: bool) -> Ports:
    """Read the ports from sysfs."""
    ports = Ports()

    def add_active(name: str, rate: int, directory: Path, counters: _Counters) -> None:
        ports.active[name] = {_RATE: rate} | _read_counters(
            directory, counters if with_counters else {}
        )

    for directory in sorted(sysfs.glob("class/infiniband/*/ports/*")):
        card = directory.parents[1]
        name = f"{card.name}/{directory.name}"
        if (card / "device/physfn").exists():  # a virtual function comes and goes with its guest
            continue
        if read_text(directory / "link_layer") == "Ethernet":
            ports.ethernet.add(name)
        counters = directory, _INFINIBAND_COUNTERS
        if (card / "device/driver").resolve().name == "efa":
            ports.efa.add(name)
            counters = card, _EFA_COUNTERS
        if read_number(directory / "state") == _ACTIVE:
            add_active(name, read_number(directory / "rate") or 0, *counters)
        elif "Polling" in read_text(directory / "phys_state"):
            ports.polling.append(name)
    for device in sorted(sysfs.glob("class/cxi/*/device")):
        if read_number(device / "properties/link") and not (device / "physfn").exists():
            add_active(device.parent.name, _slingshot_rate(device), device, _SLINGSHOT_COUNTERS)
    return ports


def _read_counters(directory: Path, counters: _Counters) -> dict[str, int]:
    """Return each signal's sum, but for those of which the driver has no file."""
    values: dict[str, int] = {}
    for signal, patterns in counters.items():
        for path in (path for pattern in patterns for path in directory.glob(pattern)):
            if (count := read_number(path)) is not None:
                values[signal] = values.get(signal, 0) + count
    return values


def _slingshot_rate(device: Path) -> int:
    """Return the Gb/s of the link's mode, which is BS_200G on Cassini 1 and ck400G on 2."""
    for file in ("port/0/link/speed", "port/speed"):
        if match := re.search(r"(\d+)G", read_text(device / file)):
            return int(match[1])
    return (read_number(device / "properties/speed") or 0) // 1000  # as configured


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
    """Return what the loss of a port calls for. Beside a fabric, Ethernet is not the jobs'."""
    has_fabric = not ports.ethernet.issuperset(ports.active)
    return Action.DRAIN if has_fabric and _ETHERNET in baseline.best[name] else Action.EVACUATE


def port_rules(
    config: InfinibandConfig, if_down: Action = Action.EVACUATE, *, is_efa: bool = False
) -> list[DeviceRule]:
    """Return the rule for each signal of a port."""
    # EFA's rate is nominal, and changes with the driver's release.
    if_slow = Action.IGNORE if is_efa else Action.DRAIN
    return [
        DeviceRule(_DOWN, RuleKind.FLAG, if_down, min_duration=config.patience),
        DeviceRule(_RATE, RuleKind.BASELINE, if_slow, 0, config.patience, unit=" Gb/s"),
        DeviceRule(_DROPS, RuleKind.HOURLY, Action.DRAIN, config.max_link_drops_an_hour),
        DeviceRule(_ERRORS, RuleKind.HOURLY, Action.DRAIN, config.max_errors_an_hour),
        DeviceRule(_TIMEOUTS, RuleKind.LEVEL, Action.REBOOT_LATER),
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
