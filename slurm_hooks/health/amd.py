"""Reading AMD's GPUs, from the amdgpu driver's RAS counters."""

import re
from pathlib import Path

from slurm_hooks.health.gpus import Gpu, Identity
from slurm_hooks.health.sysfs import number_in, text_of

_VENDOR = "0x1002"
_PARTITIONS = {"DPX": 2, "TPX": 3, "QPX": 4, "CPX": 8}


def read_amd_gpus(sysfs: Path) -> list[Gpu]:
    cards = (card for card in sysfs.glob("class/drm/card*") if card.name[4:].isdecimal())
    folders = [(card / "device").resolve() for card in cards]
    ours = (folder for folder in folders if text_of(folder / "vendor") == _VENDOR)
    return [_read(folder) for folder in sorted(ours, key=lambda folder: folder.name)]


def _read(folder: Path) -> Gpu:
    instances = _PARTITIONS.get(text_of(folder / "current_compute_partition"), 0)
    gpu = Gpu(Identity(folder.name.partition(".")[0], instances=instances))
    texts = [text_of(path) for path in folder.glob("ras/*_err_count")]
    if counts := re.findall(r"(?m)^(ue|ce|de): (\d+)", "\n".join(texts)):
        # A deferred error is an uncorrectable one that nothing has read yet.
        gpu.values["uncorrectable ECC errors"] = sum(int(n) for kind, n in counts if kind != "ce")
        gpu.values["corrected ECC errors"] = sum(int(n) for kind, n in counts if kind == "ce")
    if any("inaccessible" in text for text in texts):
        gpu.error = "its RAS counters are inaccessible"
    if (pages := folder / "ras/gpu_vram_bad_pages").exists():
        flags = re.findall(r"(?m): ([RPF])$", text_of(pages))
        gpu.values["memory repair pending"] = int("P" in flags)
        gpu.values["memory repair failed"] = int("F" in flags)
    if (replays := number_in(folder / "pcie_replay_count")) is not None:
        gpu.values["PCIe replays"] = replays
    return gpu
