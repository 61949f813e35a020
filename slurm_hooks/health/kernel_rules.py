"""The table of kernel messages other than XIDs, and what each calls for.

A pattern is matched from the message's first character, and the first that matches wins. A job
chooses the 15 characters of its process name, with which some messages start and which amdgpu
quotes. So a pattern that drains must not skip over such a name, nor fit into one.
"""

from enum import Enum
from typing import NamedTuple

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.findings import Action


class Component(Enum):
    """The part of a node that a message is about."""

    GPU = "GPU"
    NETWORK_CARD = "network card"
    MEMORY = "host memory"
    PCIE = "PCIe device"
    DISK = "disk"
    FILE_SYSTEM = "file system"

    @property
    def cause(self) -> Cause:
        """Return the cause that a fault in it is reported under."""
        causes = {
            Component.GPU: Cause.GPU_FAULT,
            Component.NETWORK_CARD: Cause.NETWORK,
            Component.FILE_SYSTEM: Cause.STORAGE,
        }
        return causes.get(self, Cause.NODE_FAILURE)


class KernelRule(NamedTuple):
    """One kind of message. The tests check that `pattern` matches `example`."""

    component: Component
    action: Action
    meaning: str
    pattern: str  # its group `device`, if any, says which one
    example: str
    severities: tuple[str, ...] = ()  # an earlier line of its APEI record must name one of them


BUS = r"[0-9a-fA-F]{4,8}:\w\w:\w\w"
NVIDIA = r"NVRM: (?:GPU (?:at )?|The NVIDIA GPU )"
APEI = r"\{(?P<record>\d+)\}\[Hardware Error\]: +"

_DEVICE = rf"(?P<device>{BUS})"
_DRIVER = r"NVRM: (?:GPU\d+ )?"
_AMD = rf"amdgpu {_DEVICE}\.\d: (?:amdgpu: )?(?:\{{\d+\}} ?)?"
_MLX5 = rf"mlx5_core {_DEVICE}.*"
_PCIE = rf"[\w-]{{1,20}} {_DEVICE}\.\d: (?:AER: )?"
_NVME = r"nvme (?P<device>nvme\d+): "
_UNCORRECTED = r"PCIe Bus Error: severity=Uncorrect(?:ed|able) "

RULES = [
    KernelRule(Component.GPU, Action.RESET, "did not start",
        rf"{NVIDIA}{_DEVICE}.*(?:RmInitAdapter|rm_init_adapter) fail",
        "NVRM: GPU 0000:1b:00.0: rm_init_adapter failed, device minor number 2"),
    KernelRule(Component.GPU, Action.REBOOT_LATER, "cannot detect its NVLinks",
        rf"{_DRIVER}knvlink\w+: (?:Failed to update Rx Detect|Getting \S+ postRxDetLinkMask fail)",
        "NVRM: GPU1 knvlinkDiscoverPostRxDetLinks_GH100: Getting peer0's postRxDetLinkMask "
        "failed!"),
    KernelRule(Component.GPU, Action.REBOOT_LATER, "fatal error in unified memory",
        rf"{_DRIVER}nvGpuOpsReportFatalError: uvm encountered global fatal error",
        "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60"),

    KernelRule(Component.GPU, Action.RESET, "uncorrectable errors",
        rf"{_AMD}(?:socket: \d+, die: \d+,? )?[1-9]\d* (?:new )?uncorrectable hard",
        "amdgpu 0000:1b:00.0: amdgpu: socket: 1, die: 0, 3 new uncorrectable hardware errors"),
    KernelRule(Component.GPU, Action.REBOOT, "fatal error",
        rf"{_AMD}(?:uncorrectable hardware error ?\(ERREVENT_ATHUB|Fatal error during GPU init)",
        "amdgpu 0000:1b:00.0: amdgpu: uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT)"),
    KernelRule(Component.GPU, Action.REBOOT, "reset failed",
        rf"{_AMD}(?:(?:GPU|ASIC) (?:mode\d )?reset\S* failed|GPU Recovery Failed)",
        "amdgpu 0000:1b:00.0: amdgpu: GPU Recovery Failed: -110"),
    KernelRule(Component.GPU, Action.REBOOT, "fell off the bus",
        rf"{_AMD}device lost from bus",
        "amdgpu 0000:1b:00.0: amdgpu: device lost from bus!"),
    KernelRule(Component.GPU, Action.RESTART, "was reset by its driver",
        rf"{_AMD}GPU reset begin",
        "amdgpu 0000:1b:00.0: GPU reset begin!"),
    # A job's endless kernel can cause these. The driver resets the GPU, and says if that fails.
    KernelRule(Component.GPU, Action.RESTART, "its command processor is stuck",
        rf"(?:{_AMD}|amdgpu: )(?:The cp|MES) might be in (?:an )?unrecoverable state",
        "amdgpu 0000:1b:00.0: amdgpu: The cp might be in an unrecoverable state due to"),
    KernelRule(Component.GPU, Action.APPLICATION, "memory page fault",
        rf"{_AMD}.*\] (?:no-retry )?page fault",
        "amdgpu 0000:1b:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:0)"),

    KernelRule(Component.NETWORK_CARD, Action.REBOOT, "firmware stopped",
        rf"{_MLX5}(?:health compromised|Fatal error \d+ detected|unrecoverable hardware error)",
        "mlx5_core 0000:0c:00.0: print_health_info:5:(pid 0): synd 0x8: unrecoverable hardware "
        "error"),
    KernelRule(Component.NETWORK_CARD, Action.REBOOT, "fell off the bus",
        rf"{_MLX5}PCI slot is unavailable",
        "mlx5_core 0000:0c:00.0: mlx5_health_try_recover:3:(pid 9): PCI slot is unavailable"),
    # The answer may still come, so running jobs may finish.
    KernelRule(Component.NETWORK_CARD, Action.REBOOT_LATER, "a firmware command timed out",
        rf"{_MLX5}timeout\. Will cause a leak of a command resource",
        "mlx5_core 0000:0c:00.1: wait_func:9:(pid 7): CREATE_CQ(0x400) timeout. Will cause a "
        "leak of a command resource"),
    KernelRule(Component.NETWORK_CARD, Action.WARN, "is too hot",
        rf"{_MLX5}High [Tt]emperature",
        "mlx5_core 0000:0c:00.0: temp_warn:1:(pid 0): High temperature on sensors with bit set"),
    KernelRule(Component.NETWORK_CARD, Action.WARN, "its transceiver reports an error",
        rf"{_MLX5}Port module event\[error\]",
        "mlx5_core 0000:0c:00.0: Port module event[error]: module 0, Cable error, Bus stuck"),

    # If the device is gone too, its driver says so, and that evicts the jobs.
    KernelRule(Component.GPU, Action.REBOOT_LATER, "did not recover from a PCIe error",
        rf"(?:nvidia|amdgpu) {_DEVICE}\.\d: AER: [Cc]an't recover",
        "nvidia 0000:1b:00.0: AER: Can't recover (no error_detected callback)"),
    KernelRule(Component.PCIE, Action.REBOOT_LATER, "fatal error",
        rf"{_PCIE}{_UNCORRECTED}\(Fatal\)",
        "nvme 0000:30:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible"),
    KernelRule(Component.PCIE, Action.REBOOT_LATER, "its link was shut down after an error",
        rf"{_PCIE}DPC: .{{0,60}}unmasked uncorrectable error detected",
        "pcieport 0000:30:01.0: DPC: unmasked uncorrectable error detected"),
    KernelRule(Component.PCIE, Action.WARN, "uncorrected error, not fatal",
        rf"{_PCIE}{_UNCORRECTED}",
        "pcieport 0000:30:01.0: AER: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=x"),
    KernelRule(Component.PCIE, Action.WARN, "corrected error",
        rf"{_PCIE}PCIe Bus Error: severity=Correct",
        "nvidia 0000:1b:00.0: PCIe Bus Error: severity=Correctable, type=Physical Layer"),

    KernelRule(Component.MEMORY, Action.REBOOT_LATER, "uncorrectable error",
        r"EDAC MC\d+: [1-9]\d* UE [^:(\[]{0,200}\bon ",
        "EDAC MC0: 1 UE Multi-bit ECC on unknown memory (node:0 card:1)"),
    KernelRule(Component.MEMORY, Action.REBOOT_LATER, "uncorrectable error",
        r"mce: Uncorrected hardware memory",
        "mce: Uncorrected hardware memory error in user-access at 1f000"),
    KernelRule(Component.MEMORY, Action.REBOOT_LATER, "uncorrectable error",
        rf"{APEI}section_type: memory error",
        "{2}[Hardware Error]:   section_type: memory error", ("recoverable", "fatal")),
    KernelRule(Component.MEMORY, Action.WARN, "corrected error",
        rf"{APEI}section_type: memory error",
        "{2}[Hardware Error]:   section_type: memory error", ("corrected",)),
    KernelRule(Component.MEMORY, Action.WARN, "a page was retired",
        r"Memory failure: 0x\w+: recovery action",
        "Memory failure: 0x1f: recovery action for dirty LRU page: Recovered"),
    KernelRule(Component.MEMORY, Action.WARN, "corrected error",
        r"EDAC \w+: [1-9]\d* CE ",
        "EDAC MC1: 4 CE memory read error on DIMM_A1"),
    KernelRule(Component.MEMORY, Action.WARN, "machine check",
        r"mce: \[Hardware Error\]",
        "mce: [Hardware Error]: CPU 3: Machine Check: 0 Bank 7"),

    # Errors of file systems and plain I/O errors are left out: a user's loop device can log them.
    KernelRule(Component.DISK, Action.REBOOT_LATER, "was disabled by its driver",
        rf"{_NVME}(?:Disabling device after reset|Removing after probe) failure",
        "nvme nvme1: Removing after probe failure status: -19"),
    KernelRule(Component.DISK, Action.REBOOT_LATER, "was disabled by its driver",
        r"(?P<device>ata\d+)(?:\.\d+)?: reset failed, giving up",
        "ata3: reset failed, giving up"),
    KernelRule(Component.DISK, Action.REBOOT_LATER, "was disabled by its driver",
        r"sd (?P<device>[\d:]{7,20}): (?:\[\w+\] )?Device offlined - not ready after error",
        "sd 2:0:1:0: Device offlined - not ready after error recovery"),
    KernelRule(Component.DISK, Action.WARN, "has left its RAID array",
        r"md/raid\d*:\w+: Disk failure on (?P<device>\w+)",
        "md/raid1:md0: Disk failure on sdb1, disabling device."),
    KernelRule(Component.DISK, Action.WARN, "has an unreadable sector",
        r"(?:\w+: )?critical medium error, dev (?P<device>\w+)",
        "blk_update_request: critical medium error, dev nvme0n1, sector 2048"),

    # The client connects again by itself, but reads and writes that were under way fail.
    KernelRule(Component.FILE_SYSTEM, Action.RESTART, "Lustre evicted this client",
        r"LustreError: (?:167-0: )?(?P<device>\w+)-\S+ This client was evicted",
        "LustreError: home-MDT0000-mdc-ff: This client was evicted by home-MDT0000"),
]  # fmt: skip
