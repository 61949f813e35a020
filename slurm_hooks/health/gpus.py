"""What NVIDIA's and AMD's GPUs report, and the rules that judge it. Pure."""

from collections.abc import Collection, Iterator, Sequence

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import GpuConfig
from slurm_hooks.core.findings import Action, Finding, Verdict, verdict_of
from slurm_hooks.health.rules import Device, DeviceRule, RuleKind

MEMORY_IN_USE = "leftover memory"


class GpuIdentity(msgspec.Struct, frozen=True):
    """The names by which the kernel and Slurm know a GPU."""

    bus_id: str = ""  # as the kernel writes it; a lost GPU does not give it
    minor: int | None = None  # of its device file
    instances: int = 0  # where MIG or the like divides it
    numbers: frozenset[int] = frozenset()  # by which Slurm may know it


class Gpu(msgspec.Struct):
    """The reading of one GPU. `values` is keyed by the signals in `gpu_rules`."""

    identity: GpuIdentity = GpuIdentity()
    values: dict[str, int] = {}
    processes: list[int] = []
    error: str = ""  # of a query that it does support
    notice: str = ""  # an error of a query that says nothing about the hardware
    model: str = ""
    vbios: str = ""


class GpuReading(msgspec.Struct, tag=True):
    """The reading of all of a node's GPUs."""

    gpus: list[Gpu] = []
    error: str = ""  # why there is no reading
    has_library: bool = True
    is_mismatched: bool = False  # the library and the loaded driver, as after an upgrade
    is_partial: bool = False  # taken where a job's cgroup may hide some GPUs
    driver: str = ""  # its version


def gpu_rules(config: GpuConfig) -> list[DeviceRule]:
    """Return the rule for each signal of a GPU."""
    flag, level, hourly, baseline = RuleKind
    lasting, later = config.patience, Action.RESET_LATER
    return [
        DeviceRule("lost", flag, Action.REBOOT),
        DeviceRule("needs a reboot", flag, Action.REBOOT),
        DeviceRule("needs a reset now", flag, Action.RESET),
        DeviceRule("needs a reset", flag, later),
        DeviceRule("uncorrectable ECC errors", level, later, config.max_uncorrectable_errors),
        DeviceRule("corrected ECC errors", hourly, later, config.max_corrected_errors_an_hour),
        DeviceRule("memory repair pending", flag, later),
        DeviceRule("memory repair failed", flag, Action.REPLACE),
        DeviceRule("retired pages", level, Action.REPLACE, config.max_retired_pages),
        DeviceRule("too many SRAM errors", flag, Action.REPLACE),
        DeviceRule("temperature", level, Action.CAP, config.max_temperature, lasting, " C"),
        DeviceRule("power", level, Action.CAP, config.max_power_percent, lasting, "%"),
        DeviceRule("hardware slowdown", flag, Action.CAP, min_duration=lasting),
        DeviceRule("thermal throttling", flag, Action.WARN),
        DeviceRule("NVLinks up", baseline, Action.RESET, min_duration=lasting),
        DeviceRule("NVLink recoveries", hourly, later, config.max_nvlink_recoveries_an_hour),
        DeviceRule("NVLink CRC errors", hourly, later, config.max_nvlink_crc_errors_an_hour),
        DeviceRule("fabric down", flag, Action.REBOOT, min_duration=lasting),
        DeviceRule("fabric limited", flag, Action.WARN),
        DeviceRule("PCIe lanes", baseline, Action.REBOOT_LATER, min_duration=lasting),
        DeviceRule("PCIe generation", baseline, Action.REBOOT_LATER, min_duration=lasting),
        DeviceRule("PCIe lanes unused", level, Action.WARN),
        DeviceRule("PCIe replays", hourly, Action.REBOOT_LATER, config.max_pcie_replays_an_hour),
        DeviceRule("persistence mode off", flag, Action.WARN),
        DeviceRule("leftover processes", level, Action.REBOOT_LATER),
        DeviceRule(MEMORY_IN_USE, level, later, config.max_leftover_mib, lasting, " MiB"),
    ]


def gpu_label(bus_id: str, bus_ids: Sequence[str]) -> str:
    """Return a GPU's name in findings, such as "GPU 3 (0000:4e:00)"."""
    index = f" {bus_ids.index(bus_id)}" if bus_id in bus_ids else ""
    return f"GPU{index} ({bus_id})" if bus_id else f"GPU{index}"


def update_known_gpus(
    reading: GpuReading, known: Sequence[GpuIdentity], numbering: str
) -> list[GpuIdentity]:
    """Return the node's GPUs by index: those known so far, unless this reading has as many."""
    seen = [gpu.identity for gpu in reading.gpus]
    is_complete = all(gpu.bus_id for gpu in seen) and len(seen) >= len(known)
    return list(number_gpus(seen, numbering) if is_complete and not reading.is_partial else known)


def number_gpus(gpus: Sequence[GpuIdentity], numbering: str) -> Iterator[GpuIdentity]:
    """Fill in each GPU's numbers in Slurm, which counts by bus or by device file (gres.conf)."""
    first, is_divided = 0, any(gpu.instances for gpu in gpus)
    for gpu in gpus:
        numbers = frozenset(range(first, first := first + max(gpu.instances, 1)))
        if not (is_divided or gpu.minor is None or numbering == "bus"):
            numbers = frozenset({gpu.minor, *(numbers if numbering == "either" else ())})
        yield msgspec.structs.replace(gpu, numbers=numbers)


def as_devices(
    reading: GpuReading, known: Sequence[GpuIdentity], in_use: Collection[str], orphans: set[int]
) -> Iterator[Device]:
    """Yield the GPUs for the rules to judge. Memory in use counts only on a GPU with no job."""
    bus_ids = [gpu.bus_id for gpu in known]
    for index, gpu in enumerate(reading.gpus):
        bus_id, values = gpu.identity.bus_id, dict(gpu.values)
        if not bus_id and reading.is_partial:
            continue
        if not bus_id and len(reading.gpus) == len(known):
            bus_id = bus_ids[index]
        if gpu.processes or bus_id in in_use:
            values.pop(MEMORY_IN_USE, None)
        if orphans:
            values["leftover processes"] = len(orphans.intersection(gpu.processes))
        label = gpu_label(bus_id, bus_ids) if bus_id else f"GPU {index}"
        yield Device(bus_id, label, Cause.GPU_FAULT, values)


def judge_driver(
    reading: GpuReading, known: Sequence[GpuIdentity], minimum: int, in_slurm: int, grace: float
) -> Iterator[Finding]:
    """Yield findings on missing or silent GPUs, some of which are faults only after `grace` s."""
    bus_ids, expected = [gpu.bus_id for gpu in known], max(len(known), minimum)
    if reading.error and not (expected or in_slurm):
        yield Finding(Verdict.HEALTHY, "GPUs", "count", "0")
        return
    if reading.error:
        # Running jobs have the library that matches the driver, and are unharmed.
        action = Action.REBOOT_LATER if reading.is_mismatched else Action.REBOOT
        # Without the library it is Resurge that cannot see, and jobs may bring their own.
        action = action if reading.has_library else Action.WARN
        yield Finding(Verdict.COULD_NOT_CHECK, "GPUs", "driver", reading.error, "", action, grace)
        return
    for gpu in (gpu for gpu in reading.gpus if gpu.error or gpu.notice):
        bus_id = gpu.identity.bus_id
        what = gpu_label(bus_id, bus_ids), "query", gpu.error or gpu.notice
        if gpu.error:
            yield Finding(Verdict.COULD_NOT_CHECK, *what, "", Action.RESET_LATER, grace, gpu=bus_id)
        else:
            yield Finding(Verdict.WARNING, *what, action=Action.WARN, gpu=bus_id)

    present = [gpu.identity for gpu in reading.gpus]
    gone = [bus_id for bus_id in bus_ids if bus_id not in {gpu.bus_id for gpu in present}]
    instances = sum(max(gpu.instances, 1) for gpu in present)  # Slurm counts MIG instances
    if len(present) < expected:
        text = f"{len(present)} of {expected}"
        if gone:
            text += f", {gpu_label(gone[0], bus_ids)} is gone"
        only = gone[0] if len(gone) == 1 else ""
        yield Finding(Verdict.FAULTY, "GPUs", "count", text, action=Action.REBOOT, gpu=only)
    elif instances < in_slurm and all(gpu.bus_id for gpu in present):
        text = f"{instances} of the {in_slurm} that Slurm hands out"
        # MIG instances may be in the middle of being reconfigured.
        grace = grace if any(gpu.instances for gpu in present) else 0
        action = Action.REBOOT_LATER
        yield Finding(verdict_of(action, grace), "GPUs", "count", text, "", action, grace)
    else:
        limit = str(max(expected, in_slurm))
        yield Finding(Verdict.HEALTHY, "GPUs", "count", str(instances), limit)
