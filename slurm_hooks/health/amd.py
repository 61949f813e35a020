"""Reads AMD's GPUs, from the amdgpu driver's RAS counters."""

import re
from pathlib import Path

from slurm_hooks.health.gpus import Gpu, GpuIdentity
from slurm_hooks.health.sysfs import read_number, read_text

_VENDOR = "0x1002"
_PARTITIONS = {"DPX": 2, "TPX": 3, "QPX": 4, "CPX": 8}


def read_amd_gpus(sysfs: Path) -> list[Gpu]:
    """Return the AMD GPUs in sysfs, in the order of their PCI addresses."""
    cards = (card for card in sysfs.glob("class/drm/card*") if card.name[4:].isdecimal())
    directories = [(card / "device").resolve() for card in cards]
    ours = (directory for directory in directories if read_text(directory / "vendor") == _VENDOR)
    return [_read(directory) for directory in sorted(ours, key=lambda directory: directory.name)]


def _read(directory: Path) -> Gpu:
    instances = _PARTITIONS.get(read_text(directory / "current_compute_partition"), 0)
    gpu = Gpu(GpuIdentity(directory.name.partition(".")[0], instances=instances))
    # Where it uses ACA, the driver gives the same counts under other names.
    paths = [*directory.glob("ras/*_err_count"), *directory.glob("ras/aca_*")]
    texts = [read_text(path) for path in paths]
    if counts := re.findall(r"(?m)^(ue|ce|de): (\d+)", "\n".join(texts)):
        # A deferred error is an uncorrectable one that nothing has read yet.
        gpu.values["uncorrectable ECC errors"] = sum(int(n) for kind, n in counts if kind != "ce")
        gpu.values["corrected ECC errors"] = sum(int(n) for kind, n in counts if kind == "ce")
    if any("inaccessible" in text for text in texts):
        gpu.error = "its RAS counters are inaccessible"
    if (pages := directory / "ras/gpu_vram_bad_pages").exists():
        flags = re.findall(r"(?m): ([RPF])$", read_text(pages))
        gpu.values["memory repair pending"] = int("P" in flags)
        gpu.values["memory repair failed"] = int("F" in flags)
    if (replays := read_number(directory / "pcie_replay_count")) is not None:
        gpu.values["PCIe replays"] = replays
    return gpu
