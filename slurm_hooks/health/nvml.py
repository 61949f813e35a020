"""Reads NVIDIA's GPUs. Call it only in a probe: a query on a faulty GPU can block for minutes."""

import ctypes
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pynvml

from slurm_hooks.health.gpus import MEMORY_IN_USE, Gpu, GpuIdentity, GpuReading

# Drivers often report a GPU that has left the bus as an unknown error.
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN)
_UNSUPPORTED = (
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_NO_DATA,
    pynvml.NVML_ERROR_DEPRECATED,
)
# Only these make a query's failure a fault. A new driver may give any other on every node at once.
_OF_HARDWARE = (
    pynvml.NVML_ERROR_INSUFFICIENT_POWER,
    pynvml.NVML_ERROR_TIMEOUT,
    pynvml.NVML_ERROR_IRQ_ISSUE,
    pynvml.NVML_ERROR_CORRUPTED_INFOROM,
    pynvml.NVML_ERROR_GPU_NOT_FOUND,
    pynvml.NVML_ERROR_UNKNOWN,
)
# A field's value, by its type
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_SLOWDOWN = 0x8 | 0x40 | 0x80  # by the hardware: in general, for heat, and the power brake
_SOFTWARE_THERMAL = 0x20
_FABRIC_STARTING, _FABRIC_UNHEALTHY, _FABRIC_LIMITED = (1, 2), 2, 3
_SLOWEST_BUSY_PSTATE = 2  # in a lower performance state the PCIe link saves power


def read_gpus(*, with_counters: bool) -> GpuReading:
    """Read all GPUs through NVML."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        has_library = error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        is_mismatched = error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        return GpuReading(error=str(error), has_library=has_library, is_mismatched=is_mismatched)
    reading = GpuReading([_GpuReader(index).read(with_counters) for index in range(count)])
    with suppress(pynvml.NVMLError, UnicodeError):
        reading.driver = pynvml.nvmlSystemGetDriverVersion()
    return reading


class _GpuReader:
    """Reads one GPU. A query that it does not support is left out."""

    def __init__(self, index: int) -> None:
        self._gpu, self._index = Gpu(values={"lost": 0}), index
        self._values = self._gpu.values
        self._handle: Any = None

    def read(self, with_counters: bool) -> Gpu:
        with self._recording_errors(lost=_LOST):
            self._handle = pynvml.nvmlDeviceGetHandleByIndex(self._index)
            pci = pynvml.nvmlDeviceGetPciInfo(self._handle)
            bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"
            self._gpu.identity = GpuIdentity(
                bus_id, self._query("GetMinorNumber"), self._instances()
            )
        parts = [self._recovery, self._memory, self._repairs, self._thermal, self._power]
        parts += [self._nvlinks, self._fabric, self._pcie, self._processes, self._persistence]
        for part in [*parts, self._counters, self._versions] if with_counters else parts:
            if self._gpu.identity.bus_id and not self._values["lost"]:
                part()
        return self._gpu

    def _instances(self) -> int:
        if not self._query("GetMigMode", then=lambda modes: modes[0]):
            return 0
        slots = range(self._query("GetMaxMigDeviceCount") or 0)
        found = (self._query("GetMigDeviceHandleByIndex", slot) for slot in slots)
        return max(1, sum(handle is not None for handle in found))

    def _recovery(self) -> None:
        if (action := self._field(pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)) is not None:
            self._record("needs a reboot", action in (2, 7))
            self._record("needs a reset now", action in (1, 3, 6))
            self._record("needs a reset", action == 4)

    def _memory(self) -> None:
        self._record("uncorrectable ECC errors", self._field(pynvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL))
        sram = pynvml.c_nvmlEccSramErrorStatus_v1_t()
        if self._query("GetSramEccErrorStatus", ctypes.byref(sram)) is not None:
            self._record("too many SRAM errors", sram.bThresholdExceeded)

    def _repairs(self) -> None:
        """Rows are remapped from Ampere on. Older GPUs retire pages."""
        if rows := self._query("GetRemappedRows"):
            self._record("memory repair pending", rows[2])
            self._record("memory repair failed", rows[3])
        self._record("memory repair pending", self._query("GetRepairStatus", then=any))
        self._record("memory repair pending", self._field(pynvml.NVML_FI_DEV_RETIRED_PENDING))
        pages = pynvml.NVML_FI_DEV_RETIRED_SBE, pynvml.NVML_FI_DEV_RETIRED_DBE
        self._record("retired pages", self._field(*pages))

    def _thermal(self) -> None:
        self._record("temperature", self._query_either("GetTemperatureV", "GetTemperature", 0))
        names = "GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"
        if (reasons := self._query_either(*names)) is not None:
            self._record("hardware slowdown", bool(reasons & _SLOWDOWN))
            self._record("thermal throttling", bool(reasons & _SOFTWARE_THERMAL))

    def _power(self) -> None:
        draw, limit = self._query("GetPowerUsage"), self._query("GetEnforcedPowerLimit")
        if draw is not None and limit:
            self._record("power", round(100 * draw / limit))

    def _nvlinks(self) -> None:
        states = [self._query("GetNvLinkState", link) for link in self._links()]
        if states and not self._gpu.identity.instances:  # MIG turns them off
            self._record("NVLinks up", states.count(pynvml.NVML_FEATURE_ENABLED))

    def _links(self) -> range:
        return range(self._field(pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT) or 0)

    def _fabric(self) -> None:
        for name, info in (
            ("GetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v3_t()),
            ("GetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v2_t()),
            ("GetGpuFabricInfo", pynvml.c_nvmlGpuFabricInfo_t()),  # before driver 550
        ):
            if self._query(name, ctypes.byref(info)) is not None and info.state:
                health = getattr(info, "healthSummary", 0)
                is_down = info.state in _FABRIC_STARTING or health == _FABRIC_UNHEALTHY
                self._record("fabric down", is_down or bool(info.status))
                self._record("fabric limited", health == _FABRIC_LIMITED)
                return

    def _pcie(self) -> None:
        if self._query("GetPerformanceState", then=lambda state: state <= _SLOWEST_BUSY_PSTATE):
            lanes, most = self._query("GetCurrPcieLinkWidth"), self._query("GetMaxPcieLinkWidth")
            self._record("PCIe lanes", lanes)
            self._record("PCIe lanes unused", most - lanes if lanes and most else None)
            self._record("PCIe generation", self._query("GetCurrPcieLinkGeneration"))

    def _processes(self) -> None:
        kinds = "GetComputeRunningProcesses", "GetGraphicsRunningProcesses"
        computing, drawing = map(self._query, kinds)
        pids = {process.pid for process in (computing or []) + (drawing or [])}
        self._gpu.processes = sorted(filter(_is_alive, pids))
        # Memory that is coherent with the host's, as beside a Grace CPU, also holds its page cache.
        is_shared = self._gpu.identity.instances or self._field(pynvml.NVML_FI_DEV_C2C_LINK_COUNT)
        if computing is not None and not is_shared:
            used = self._query("GetMemoryInfo", pynvml.nvmlMemory_v2, then=lambda m: m.used >> 20)
            self._record(MEMORY_IN_USE, used)

    def _persistence(self) -> None:
        self._record("persistence mode off", self._query("GetPersistenceMode", then=operator.not_))

    def _counters(self) -> None:
        self._record("corrected ECC errors", self._field(pynvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL))
        self._record("PCIe replays", self._field(pynvml.NVML_FI_DEV_PCIE_REPLAY_COUNTER))
        links = self._links()
        for name, field in (  # each generation has some of them
            ("NVLink recoveries", pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY),
            ("NVLink recoveries", pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS),
            ("NVLink CRC errors", pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC),
        ):
            self._record(name, self._field(*((field, link) for link in links)))

    def _versions(self) -> None:
        with suppress(pynvml.NVMLError, UnicodeError):  # which says nothing about its health
            self._gpu.model = pynvml.nvmlDeviceGetName(self._handle)
            self._gpu.vbios = pynvml.nvmlDeviceGetVbiosVersion(self._handle)

    def _record(self, name: str, value: int | None) -> None:
        if value is not None:
            self._values[name] = max(int(value), self._values.get(name, 0))

    def _field(self, *fields: int | tuple[int, int]) -> int | None:
        """Return the sum of the supported fields. The call succeeds even where a field fails."""
        found = []
        for field in (self._query("GetFieldValues", fields) or ()) if fields else ():
            with self._recording_errors():
                if field.nvmlReturn:
                    raise pynvml.NVMLError(field.nvmlReturn)
                found.append(int(getattr(field.value, _VALUE_MEMBERS[field.valueType])))
        return sum(found) if found else None

    def _query_either(self, new_name: str, old_name: str, *arguments: object) -> Any:
        answer = self._query(new_name, *arguments)
        return self._query(old_name, *arguments) if answer is None else answer

    def _query(
        self, name: str, *arguments: object, then: Callable[[Any], Any] | None = None
    ) -> Any:
        """Call nvmlDevice<name> on this GPU, and return None if that fails."""
        with self._recording_errors():
            if function := getattr(pynvml, f"nvmlDevice{name}", None):
                answer = function(self._handle, *arguments)
                return then(answer) if then else answer
        return None

    @contextmanager
    def _recording_errors(self, lost: tuple[int, ...] = _LOST[:1]) -> Iterator[None]:
        try:
            yield
        except pynvml.NVMLLibraryMismatchError:  # raised for some functions that a driver lacks
            pass
        except pynvml.NVMLError as error:
            if error.value in lost:
                self._record("lost", True)
            elif error.value == pynvml.NVML_ERROR_RESET_REQUIRED:
                self._record("needs a reset now", True)
            elif error.value not in _UNSUPPORTED:
                # A GPU that cannot even be identified is no use, whatever the error.
                if error.value in _OF_HARDWARE or not self._gpu.identity.bus_id:
                    self._gpu.error = str(error)
                else:
                    self._gpu.notice = str(error)


def _is_alive(pid: int) -> bool:
    with suppress(OSError):
        return not Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    return True  # it may be in another namespace
