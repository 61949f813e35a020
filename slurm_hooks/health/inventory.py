"""Reads the versions and settings that should be the same on all nodes with the same GPUs."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from slurm_hooks.health.gpus import GpuReading
from slurm_hooks.health.sysfs import read_text

# Where NCCL looks for the module, under its present name and its earlier ones
_PEER_MEMORY = (
    "module/nvidia_peermem/version",
    "kernel/mm/memory_peers/nv_mem/version",
    "kernel/mm/memory_peers/nv_mem_nc/version",
)
_FABRIC_MANAGER = "nv-fabricmanager"[:15]  # the kernel keeps no more of a process's name
# From the kernel's pci_regs.h. These three bits send peer-to-peer traffic up to the root complex.
_FIRST_CAPABILITY, _ACS, _ACS_CONTROL, _ACS_REDIRECTS = 0x100, 0x0D, 6, 0x04 | 0x08 | 0x20
_MAX_CAPABILITIES = 480  # as many as fit, so that a list that loops ends too


class Inventory(NamedTuple):
    """A node's GPU model, and what is compared among the nodes of that model. Unknown is empty."""

    model: str = ""
    driver: str = ""
    vbios: str = ""
    fabric_manager: str = ""
    persistence: str = ""
    peermem: str = ""
    acs: str = ""


# The name of each field in findings, and in node.ignore
CHECKS = Inventory(
    *("GPU model", "driver version", "VBIOS", "Fabric Manager"),
    *("persistence mode", "nvidia_peermem", "PCI ACS"),
)


def read_inventory(reading: GpuReading, sysfs: Path) -> Inventory:
    """Return the inventory of a node with NVIDIA's GPUs, and an empty one of any other."""
    gpus = reading.gpus
    if not (model := _distinct(gpu.model for gpu in gpus)):
        return Inventory()
    is_off = (gpu.values.get("persistence mode off") for gpu in gpus)
    has_peermem = any((sysfs / path).exists() for path in _PEER_MEMORY)
    devices = [sysfs / f"bus/pci/devices/{gpu.identity.bus_id}.0" for gpu in gpus]
    return Inventory(
        model=model,
        driver=reading.driver,
        vbios=_distinct(gpu.vbios for gpu in gpus),
        fabric_manager="running" if _runs_fabric_manager(sysfs.parent / "proc") else "stopped",
        persistence=_distinct("off" if off else "on" for off in is_off if off is not None),
        peermem="loaded" if has_peermem else "not loaded",
        acs=_read_acs([*devices, *sysfs.glob("class/infiniband/*/device")]),
    )


def _distinct(values: Iterable[str]) -> str:
    return " and ".join(sorted(set(filter(None, values))))


def _runs_fabric_manager(proc: Path) -> bool:
    for name in proc.glob("[0-9]*/comm"):
        # Any user can give a process that name, and have root own the files in its directory.
        with suppress(OSError):
            owner = name.parent.stat().st_uid
            if owner in (0, os.geteuid()) and read_text(name) == _FABRIC_MANAGER:
                return True
    return False


def _read_acs(devices: Iterable[Path]) -> str:
    """Return whether any bridge above these devices redirects their peer-to-peer traffic."""
    bridges = {parent for device in devices for parent in device.resolve().parents}
    controls = [_acs_control(bridge / "config") for bridge in bridges]
    if not (known := [control for control in controls if control is not None]):
        return ""
    return "on" if any(control & _ACS_REDIRECTS for control in known) else "off"


def _acs_control(config: Path) -> int | None:
    """Return a bridge's ACS control register, 0 if it has none, or None if it cannot be read.

    Only root may read past the first 64 bytes, and a device that is gone reads as all ones.
    """
    with suppress(OSError), config.open("rb", buffering=0) as file:
        offset = _FIRST_CAPABILITY
        for _ in range(_MAX_CAPABILITIES):
            if (entry := os.pread(file.fileno(), 8, offset)) in (b"", b"\xff" * 8):
                return None
            header = int.from_bytes(entry[:4], "little")
            if header & 0xFFFF == _ACS:
                return int.from_bytes(entry[_ACS_CONTROL:], "little")
            if (offset := header >> 20 & 0xFFC) < _FIRST_CAPABILITY:
                return 0
    return None
