"""One node's SIMULATED hardware: the state file behind the stand-in NVML, and a kernel log."""

import time
from dataclasses import dataclass
from pathlib import Path

from slurm_hooks.health.xids import FATAL
from slurm_hooks.node.state import replace_file

BUSES = ("1b", "2a", "3c", "4e")


@dataclass(frozen=True)
class SimulatedHardware:
    folder: Path

    @property
    def gpu_file(self) -> Path:
        return self.folder / "gpus"

    @property
    def kernel_log(self) -> Path:
        return self.folder / "kernel.log"

    def reset(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.kernel_log.touch()
        replace_file(self.gpu_file, "".join(f"{bus} ok 0\n" for bus in BUSES).encode())

    def set_gpu(self, index: int, state: str = "ok", ecc_errors: int = 0) -> None:
        lines = self.gpu_file.read_text().splitlines(keepends=True)
        lines[index] = f"{BUSES[index]} {state} {ecc_errors}\n"
        replace_file(self.gpu_file, "".join(lines).encode())

    def log_xid(self, index: int, xid: int) -> None:
        text = f"pid='<unknown>', name=<unknown>, {FATAL.get(xid, 'error')} (simulated)"
        line = f"NVRM: Xid (PCI:0000:{BUSES[index]}:00): {xid}, {text}"
        with self.kernel_log.open("a") as file:
            file.write(f"[{time.monotonic():12.6f}] {line}\n")
