"""Simulates a node's hardware in files: GPUs, a kernel log, an InfiniBand port and a mount."""

import os
import struct
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from slurm_hooks.core.files import atomic_write
from slurm_hooks.health.kernel_log import NEW_BOOT

BUSES = (0x1B, 0x2A, 0x3C, 0x4E)
_PORT = "sys/class/infiniband/mlx5_0/ports/1"
_BRIDGE = "sys/devices/pci0000:00/0000:00:01.0"
_ZERO_WHEN_HEALTHY = (
    *("link_recoveries", "link_crc_errors", "pcie_replays", "corrected", "uncorrectable"),
    *("remap_pending", "remap_failed", "sram_exceeded", "recovery_action"),
    *("performance_state", "used_mib", "process", "mig_instances"),
)
# The readings of an idle H100, by the names that nvml.c looks up
_HEALTHY = dict.fromkeys(_ZERO_WHEN_HEALTHY, 0) | {
    "model": 100,
    "driver": 580,
    "vbios": 74,
    "persistence": 1,
    "temperature": 35,
    "milliwatts": 70_000,
    "milliwatts_allowed": 700_000,
    "clock_events": 1,
    "lanes": 16,
    "most_lanes": 16,
    "generation": 5,
    "fabric_state": 3,
    "links": 18,
    "links_up": 18,
}
# Neither a reset nor a reboot changes these.
_LASTING = ("remap_failed", "sram_exceeded", "model", "driver", "vbios")

SimulatedGpu = dict[str, int]


class SimulatedHardware:
    """Reads and changes the files in which one node's checks find its hardware."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.gpu_file = folder / "gpus"  # read by nvml.c
        self.kernel_log = folder / "kernel.log"

    def install(self, buses: Sequence[int] = BUSES) -> None:
        """Replace all hardware with healthy parts, and boot."""
        (self.folder / _PORT / "counters").mkdir(parents=True, exist_ok=True)
        self.write_gpus([healthy_gpu(bus, minor) for minor, bus in enumerate(buses)])
        (devices := self.folder / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
        for name in (f"0000:{bus:02x}:00.0" for bus in buses):
            (self.folder / _BRIDGE / name).mkdir(parents=True, exist_ok=True)
            if not (devices / name).is_symlink():
                (devices / name).symlink_to(f"../../../../{_BRIDGE}/{name}")
        self.set_software()
        self.boot()

    def boot(self) -> None:
        """Clear the faults that a reboot clears, and change the boot id."""
        for index in range(len(self.gpus())):
            self.reset_gpu(index)
        self.set_port("4: ACTIVE")
        self.set_mounted(True)
        self.log(f"{NEW_BOOT}0.0 (simulated)")
        atomic_write(self.folder / "boot_id", str(uuid.uuid4()).encode())

    def gpus(self) -> list[SimulatedGpu]:
        """Return each GPU's readings."""
        rows = (line.split() for line in self.gpu_file.read_text().splitlines())
        return [{name: int(value) for name, value in (w.split("=") for w in row)} for row in rows]

    def write_gpus(self, gpus: Sequence[Mapping[str, int]]) -> None:
        """Replace all GPUs' readings."""
        lines = (" ".join(f"{name}={value}" for name, value in gpu.items()) for gpu in gpus)
        atomic_write(self.gpu_file, "".join(f"{line}\n" for line in lines).encode())

    def set_gpu(self, index: int, **readings: int) -> None:
        """Change some of one GPU's readings."""
        gpus = self.gpus()
        gpus[index] |= readings
        self.write_gpus(gpus)

    def reset_gpu(self, index: int) -> None:
        """Clear the faults that a reset clears. A GPU that is `broken` stays as it is."""
        gpus = self.gpus()
        if not (old := gpus[index]).get("broken"):
            lasting = {name: old[name] for name in _LASTING if name in old}
            gpus[index] = healthy_gpu(old["bus"], old["minor"]) | lasting
            self.write_gpus(gpus)

    def set_port(self, state: str, rate: int = 400) -> None:
        """Set the InfiniBand port's state, and its rate in Gb/s."""
        files = {"state": state, "rate": f"{rate} Gb/sec", "counters/link_downed": "0"}
        for name, text in files.items():
            atomic_write(self.folder / _PORT / name, f"{text}\n".encode())

    def set_software(
        self, *, fabric_manager: bool = True, peermem: bool = True, acs: bool = False
    ) -> None:
        """Start or stop Fabric Manager, load or unload nvidia_peermem, and set the bridge's ACS."""
        for name, text, exists in (
            ("proc/900/comm", "nv-fabricmanage\n", fabric_manager),
            ("sys/module/nvidia_peermem/version", "580.65.06\n", peermem),
        ):
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text) if exists else path.unlink(missing_ok=True)
        config = bytearray(4096)  # error reporting's capability points to that of ACS
        struct.pack_into("<I", config, 0x100, 0x148 << 20 | 0x1_0001)
        struct.pack_into("<IHH", config, 0x148, 0x1_000D, 0x5F, 0x1D if acs else 0)
        atomic_write(self.folder / _BRIDGE / "config", bytes(config))

    def set_mounted(self, is_mounted: bool) -> None:
        """Point the `checkpoints` symlink at a mount point, or at a plain directory."""
        draft = self.folder / f".checkpoints.{os.getpid()}"
        draft.symlink_to("/dev/shm" if is_mounted else "sys")
        draft.replace(self.folder / "checkpoints")

    def log(self, message: str) -> None:
        """Append a line to the kernel log."""
        with self.kernel_log.open("a") as file:
            file.write(f"[{time.monotonic():12.6f}] {message}\n")

    def log_xid(self, index: int, xid: int, text: str = "simulated") -> None:
        """Log an XID for a GPU, as NVIDIA's driver would."""
        device = f"PCI:0000:{self.gpus()[index]['bus']:02x}:00"
        self.log(f"NVRM: Xid ({device}): {xid}, pid='<unknown>', name=<unknown>, {text}")


def healthy_gpu(bus: int, minor: int) -> SimulatedGpu:
    """Return the readings of a healthy, idle GPU."""
    return {"bus": bus, "minor": minor} | _HEALTHY
