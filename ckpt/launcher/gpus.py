"""The job's GPUs as NVML shows them, since a process that has asked CUDA cannot fork workers."""

import os
from contextlib import suppress
from typing import Any

import pynvml


def visible_gpus() -> list[Any]:
    """NVML's handles, in the order of CUDA's devices. Empty if NVML cannot tell.

    Under a device cgroup, NVML and CUDA_VISIBLE_DEVICES both count the job's GPUs from 0.
    """
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        every = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
        names = os.environ.get("CUDA_VISIBLE_DEVICES", every).replace(",", " ").split()
        return [
            pynvml.nvmlDeviceGetHandleByIndex(int(name))
            if name.isdecimal()
            else pynvml.nvmlDeviceGetHandleByUUID(name)
            for name in names
        ]
    return []
