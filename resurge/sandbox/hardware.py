"""One node's SIMULATED hardware: GPUs for the stand-in NVML, a kernel log, a port and a mount."""

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_hooks.core.files import atomic_write
from slurm_hooks.health.kernel_log import NEW_BOOT

BUSES = (0x1B, 0x2A, 0x3C, 0x4E)
_PORT = "sys/class/infiniband/mlx5_0/ports/1"
# Like an idle H100
_HEALTHY = {
    "temperature": 35,
    "milliwatts": 70_000,
    "milliwatts_allowed": 700_000,
    "clock_events": 1,
    "performance_state": 0,
    "lanes": 16,
    "most_lanes": 16,
    "generation": 5,
    "fabric_state": 3,
    "links": 18,
    "links_up": 18,
    "link_recoveries": 0,
    "link_crc_errors": 0,
    "pcie_replays": 0,
    "corrected": 0,
    "uncorrectable": 0,
    "remap_pending": 0,
    "remap_failed": 0,
    "sram_exceeded": 0,
    "recovery_action": 0,
    "used_mib": 0,
    "process": 0,
    "mig_instances": 0,
}
# Neither a reset nor a reboot changes these.
_LASTING = ("remap_failed", "sram_exceeded")

SimulatedGpu = dict[str, int]


@dataclass(frozen=True)
class SimulatedHardware:
    folder: Path

    @property
    def gpu_file(self) -> Path:
        return self.folder / "gpus"

    @property
    def kernel_log(self) -> Path:
        return self.folder / "kernel.log"

    def install(self, buses: Sequence[int] = BUSES) -> None:
        """All new, and freshly booted."""
        (self.folder / _PORT / "counters").mkdir(parents=True, exist_ok=True)
        self.write_gpus([healthy_gpu(bus, minor) for minor, bus in enumerate(buses)])
        self.boot()

    def boot(self) -> None:
        for index in range(len(self.gpus())):
            self.reset_gpu(index)
        self.set_port("4: ACTIVE")
        self.set_mounted(True)
        self.log(f"{NEW_BOOT}0.0 (simulated)")
        atomic_write(self.folder / "boot_id", str(uuid.uuid4()).encode())

    def gpus(self) -> list[SimulatedGpu]:
        rows = (line.split() for line in self.gpu_file.read_text().splitlines())
        return [{name: int(value) for name, value in (w.split("=") for w in row)} for row in rows]

    def write_gpus(self, gpus: Sequence[Mapping[str, int]]) -> None:
        lines = (" ".join(f"{name}={value}" for name, value in gpu.items()) for gpu in gpus)
        atomic_write(self.gpu_file, "".join(f"{line}\n" for line in lines).encode())

    def set_gpu(self, index: int, **words: int) -> None:
        gpus = self.gpus()
        gpus[index] |= words
        self.write_gpus(gpus)

    def reset_gpu(self, index: int) -> None:
        """One that is `broken` stays as it is, and fails its diagnosis."""
        gpus = self.gpus()
        if not (old := gpus[index]).get("broken"):
            lasting = {name: old[name] for name in _LASTING if name in old}
            gpus[index] = healthy_gpu(old["bus"], old["minor"]) | lasting
            self.write_gpus(gpus)

    def set_port(self, state: str, rate: int = 400) -> None:
        files = {"state": state, "rate": f"{rate} Gb/sec", "counters/link_downed": "0"}
        for name, text in files.items():
            atomic_write(self.folder / _PORT / name, f"{text}\n".encode())

    def set_mounted(self, is_mounted: bool) -> None:
        """A link to a mount, or to a folder that is none."""
        draft = self.folder / f".checkpoints.{os.getpid()}"
        draft.symlink_to("/dev/shm" if is_mounted else "sys")
        draft.replace(self.folder / "checkpoints")

    def log(self, message: str) -> None:
        with self.kernel_log.open("a") as file:
            file.write(f"[{time.monotonic():12.6f}] {message}\n")

    def log_xid(self, index: int, xid: int, text: str = "simulated") -> None:
        bus = self.gpus()[index]["bus"]
        self.log(
            f"NVRM: Xid (PCI:0000:{bus:02x}:00): {xid}, pid='<unknown>', name=<unknown>, {text}"
        )


def healthy_gpu(bus: int, minor: int) -> SimulatedGpu:
    return {"bus": bus, "minor": minor} | _HEALTHY
