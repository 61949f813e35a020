"""What NVIDIA's XIDs and SXids mean. The actions follow its catalog for Ampere and newer."""

import re
from collections.abc import Mapping

from slurm_hooks.core.findings import Action

Meaning = tuple[Action, str]

_CATALOG: list[tuple[Action, str, tuple[int, ...]]] = [
    (Action.IGNORE, "firmware notice", (37, 38)),
    (Action.IGNORE, "a channel was stopped", (43,)),
    (Action.IGNORE, "fault in a context switch", (44,)),
    (Action.IGNORE, "clean-up after something else", (45,)),
    (Action.IGNORE, "bad access by the driver", (66, 67)),
    (Action.IGNORE, "test message", (106, 107)),
    (Action.IGNORE, "NVLink privilege error", (137,)),
    (Action.IGNORE, "CUDA fast-path error", (141,)),
    (Action.IGNORE, "deep-learning accelerator error", (152, 153)),
    (Action.IGNORE, "the driver asks for no action", (154,)),
    (Action.WARN, "a memory row is marked for remapping", (63,)),
    (Action.WARN, "vGPU did not start", (78,)),
    (Action.WARN, "many single-bit ECC errors", (92,)),
    (Action.WARN, "InfoROM wear", (93,)),
    (Action.WARN, "corrected chip-to-chip errors", (121,)),
    (Action.WARN, "video encoder error", (142,)),
    (Action.WARN, "NVLink error, not fatal", tuple(range(144, 151))),
    (Action.WARN, "a resource could not be retired", (157, 161)),
    (Action.WARN, "CHI error", (159,)),
    (Action.WARN, "a channel was retired", (160,)),
    (Action.WARN, "power smoothing notice", (162, 163, 164, 165)),
    (Action.WARN, "confidential computing error", (166, 170)),
    (Action.WARN, "PCIe timeout", (167,)),
    (Action.WARN, "errors in the write-protected region", (168,)),
    (Action.WARN, "security micro-controller halted", (169,)),
    (Action.WARN, "details of a double-bit ECC error", (171, 172)),
    (Action.APPLICATION, "bad command stream or data", (11, 25, 32, 69, 80)),
    (Action.APPLICATION, "engine exception", (13,)),
    (Action.APPLICATION, "memory page fault", (31,)),
    (Action.RESTART, "stopped work on a channel", (8,)),
    (Action.RESTART, "copy engine error", (39, 40, 41, 70, 71, 72, 75, 76, 77, 85)),
    (Action.RESTART, "copy engine error", tuple(range(126, 136))),
    (Action.RESTART, "video or image engine error", (60, 68, 82, 83, 84, 86, 88, 89, 139)),
    (Action.RESTART, "video or image engine error", tuple(range(96, 106))),
    (Action.RESTART, "contained memory error", (94,)),
    # A contained error logs this too. One that is not contained also logs 95.
    (Action.RESET_LATER, "double-bit ECC error", (48,)),
    (Action.RESET_LATER, "a resource was retired", (156,)),
    (Action.REPLACE, "auxiliary power is missing", (54,)),
    (Action.RESET, "stopped processing", (46,)),
    (Action.RESET, "micro-controller halted", (62,)),
    (Action.RESET, "memory row remapping failed", (64,)),
    (Action.RESET, "NVLink error", (74,)),
    (Action.RESET, "uncontained memory error", (95,)),
    (Action.RESET, "context switch timed out", (109,)),
    (Action.RESET, "security fault", (110,)),
    (Action.RESET, "GSP timed out", (119,)),
    (Action.RESET, "GSP error", (120,)),
    (Action.RESET, "link training failed", (136,)),
    (Action.RESET, "unrecovered ECC error", (140,)),
    (Action.RESET, "initialisation failed", (143,)),
    (Action.RESET, "NVLink software error", (155,)),
    (Action.RESET, "fatal timeout", (158,)),
    (Action.REBOOT, "fell off the bus", (79,)),
    (Action.REBOOT, "key rotation failed", (151,)),
]
XIDS = {xid: (action, meaning) for action, meaning, xids in _CATALOG for xid in xids}

# For the XIDs in BY_DETAIL the rest of the line decides, by the first pattern that matches.
# None fits into the 15 characters of the process name there, which a job can choose.
_CHANGED_TO = r"changed from .* to 0x"
_NEEDS_RESET = r'RST: Yes(, D-RST: \w+)?\s*($|",)'
# Bits 0, 23 and 30 of the first register, and no other
_HARMLESS_NVLINK_BITS = r"\(0x(?!0+\b)(40[08]00|[08]00|0*)00[01](, 0x0+){2,}\)\s*$"
_NVLINK_DETAILS = [
    (r"NETIR_LINK.*\(0x\w[26ae]8\w{5}\b", Action.WARN, "an NVLink's other end went down"),
    (r"^(?!.*Nonfatal +XC).*\bFatal\b", Action.RESET, "fatal NVLink error"),
]
BY_DETAIL: dict[int, list[tuple[str, Action, str]]] = {
    74: [(_HARMLESS_NVLINK_BITS, Action.WARN, "NVLink notice")],
    94: [(_NEEDS_RESET, Action.RESET, "contained memory error that needs a reset")],
    154: [
        (rf"{_CHANGED_TO}\w+ \(.*Reboot", Action.REBOOT, "the driver asks for a reboot"),
        (rf"{_CHANGED_TO}\w+ \(Drain and Reset", Action.RESET_LATER, "the driver asks for a reset"),
        (rf"{_CHANGED_TO}\w+ \(Recover IMEX", Action.WARN, "the IMEX domain needs recovery"),
        (rf"{_CHANGED_TO}(?!0\b)", Action.RESET, "the driver asks for a reset"),
    ],
    **dict.fromkeys(range(144, 151), _NVLINK_DETAILS),
}

SXIDS = {
    # Healthy switches log it when a job is killed during an NVLS collective.
    12028: (Action.WARN, "egress error, as after a killed job"),
    22013: (Action.IGNORE, "link interrupt"),
}


def xid_meaning(xid: int, detail: str, overrides: Mapping[int, Action]) -> Meaning:
    """Return an XID's action and description. `detail` is the rest of its line."""
    action, meaning = XIDS.get(xid, (Action.WARN, "not in the catalog"))
    for pattern, special_action, special_meaning in BY_DETAIL.get(xid, ()):
        if re.search(pattern, detail):
            return overrides.get(xid, special_action), special_meaning
    return overrides.get(xid, action), meaning


def sxid_meaning(sxid: int, is_fatal: bool, overrides: Mapping[int, Action]) -> Meaning:
    """Return an NVSwitch error's action and description."""
    usual = (Action.REBOOT, "fatal error") if is_fatal else (Action.WARN, "error, not fatal")
    action, meaning = SXIDS.get(sxid, usual)
    return overrides.get(sxid, action), meaning
