"""NVIDIA's XID messages in the kernel log, and which of them condemn a node.

The actions follow NVIDIA's XID catalog for Ampere and newer.
"""

import re
from collections.abc import Sequence

from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.health.gpus import gpu_label

# The GPU needs a reset or a repair.
FATAL = {
    46: "stopped processing",
    48: "double-bit ECC error",
    54: "auxiliary power is missing",
    62: "micro-controller halted",
    64: "memory row remapping failed",
    74: "NVLink error",
    79: "fell off the bus",
    95: "uncontained memory error",
    109: "context switch timed out",
    110: "security fault",
    119: "GSP timed out",
    120: "GSP error",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "initialisation failed",
    155: "NVLink software error",
    156: "resource retired",
    158: "fatal timeout",
}

# Fatal only if the rest of the line says so. A job can choose the process name in that line.
FATAL_IF = {
    94: (r"RST: Yes(, D-RST: \w+)?\s*$", "contained memory error that needs a reset"),
    154: (r"recovery action changed .* to 0x(?!0\b)", "the driver asks for a recovery action"),
    **dict.fromkeys(range(144, 151), (r"^(?!.*Nonfatal).*\bFatal\b", "fatal NVLink error")),
}

_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F]{4}:\w\w:\w\w)[^)]*\): (\d{1,4}),(.*)")


def judge_kernel_line(line: str, bus_ids: Sequence[str]) -> Finding | None:
    """The finding for a line with an XID. Any XID that is not listed above only warns."""
    match = _XID.search(line)
    if not match:
        return None
    bus_id, xid, detail = match[1].lower(), int(match[2]), match[3]
    index = bus_ids.index(bus_id) if bus_id in bus_ids else None
    subject = f"{gpu_label(index, bus_id)} XID {xid}"
    if xid in FATAL:
        return Finding(Verdict.FAULTY, f"{subject}, {FATAL[xid]}")
    if xid in FATAL_IF and re.search(FATAL_IF[xid][0], detail):
        return Finding(Verdict.FAULTY, f"{subject}, {FATAL_IF[xid][1]}")
    return Finding(Verdict.WARNING, f"{subject}, not a reason to drain")
