"""Reading the GPUs through NVML, in a child that can be abandoned.

A query on a sick GPU can block for minutes, where even SIGKILL does not reach it.
"""

import fcntl
import os
import select
import signal
from pathlib import Path
from typing import NoReturn

import msgspec
import pynvml

from slurm_hooks.core.processes import reap_children
from slurm_hooks.health.gpus import Gpu, GpuReading

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
# Drivers often report a GPU that has left the bus as an unknown error.
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN)


def read_gpus(timeout: float, lock: Path) -> GpuReading:
    """Probes queue up behind `lock`, so that at most one is ever stuck in the driver."""
    reap_children()  # earlier probes, some of them abandoned
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        _probe(writer, lock)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        if not select.select([pipe], [], [], timeout)[0]:
            os.kill(child, signal.SIGKILL)
            return GpuReading(error=f"NVML gave no answer in {timeout:g} s")
        answer = pipe.read()
    if not answer:
        return GpuReading(error="the probe crashed")
    return msgspec.json.decode(answer, type=GpuReading)


def _probe(writer: int, lock: Path) -> NoReturn:
    try:
        os.closerange(0, 3)  # Slurm waits for whoever holds a hook's output open
        fcntl.flock(os.open(lock, os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX)
        os.write(writer, msgspec.json.encode(_read_all()))
    finally:
        os._exit(0)


def _read_all() -> GpuReading:
    try:
        pynvml.nvmlInit()
        return GpuReading([_read_one(index) for index in range(pynvml.nvmlDeviceGetCount())])
    except pynvml.NVMLError as error:
        return GpuReading(has_driver=error.value not in _NO_DRIVER, error=str(error))


def _read_one(index: int) -> Gpu:
    gpu = Gpu()
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pci = pynvml.nvmlDeviceGetPciInfo(handle)
        gpu.bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"
        gpu.uncorrectable_errors = pynvml.nvmlDeviceGetTotalEccErrors(
            handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        )
    except pynvml.NVMLError as error:
        gpu.lost = error.value in _LOST
        gpu.needs_reset = error.value == pynvml.NVML_ERROR_RESET_REQUIRED
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            gpu.error = str(error)
    return gpu
