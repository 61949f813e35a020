"""From the lines of a kernel log, in any of its forms, to findings. Pure.

A message counts only from its first character, since others quote the names of users' files.
"""

import re
from collections.abc import Iterable, Sequence

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import KernelConfig
from slurm_hooks.core.findings import Action, Finding, verdict_of
from slurm_hooks.health.gpus import gpu_label
from slurm_hooks.health.xids import BY_DETAIL, sxid_meaning, xid_meaning

NEW_BOOT = "Linux version "
# A line that holds none of these says nothing of interest.
KEYWORDS = (
    *("NVRM: ", "SXid (PCI:", "amdgpu ", "mlx5_core ", "EDAC ", "mce: ", "Memory failure: "),
    NEW_BOOT,
)
_MAX_KINDS = 256  # of findings, and as many faults again

_FRAME = re.compile(
    r"""
    (?: \d+,\d+,\d+,[^;]*;                                    # /dev/kmsg
      | \s*(?:\{.*?)?"MESSAGE"\s*:\s*" | MESSAGE=             # journalctl's JSON and export
      | <\d+>1\ \S+\ \S+\ kernel\ \S+\ \S+\ (?:-|\[.*?\])\ +  # RFC 5424
      | (?!\d+,\d+,\d+,)(?:[\w.-]+:\s+)?                      # a label, as from pdsh or srun
        (?: (?:[^:]|:\S)*?\bkernel(?:\[\d+\])?:\s+            # syslog, journalctl
          | (?:<\d+>|kern\s*:\w+\s*:\ )?(?:\d{4}-\S+\ )? )    # dmesg
    ) (?:\[[^\]]*\]\s*){0,2} \s*
    (?=NVRM:|nvidia-nvswitch|SXid|amdgpu|mlx5_core|EDAC|mce:|Memory\ fail|Linux\ version\ \d+\.)
    (?!.{1,15}\[\d+\]:)  # a crash's message starts with the name that the process chose
    """,
    re.VERBOSE,
)
_BUS = r"([0-9a-fA-F]{4,8}:\w\w:\w\w)"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_BUS}[^)]*\): (\d{{1,4}})\b,?(.*)")
_SXID = rf"(?:nvidia-nvswitch\d+: )?SXid \(PCI:{_BUS}[^)]*\): (\d{{1,6}}), (Fatal|Non-fatal)"
_NVIDIA, _AMD = rf"NVRM: (?:GPU (?:at )?|The NVIDIA GPU ){_BUS}", rf"amdgpu {_BUS}"
_MLX5 = rf"mlx5_core {_BUS}"
_GPU, _CARD, _MEMORY = Cause.GPU_FAULT, Cause.NETWORK, Cause.NODE_FAILURE

_OTHERS = [
    (_GPU, Action.RESET, "did not start", rf"{_NVIDIA}.*(RmInitAdapter|rm_init_adapter) fail"),
    (_GPU, Action.RESET, "uncorrectable errors", rf"{_AMD}.* [1-9]\d* (new )?uncorrectable hard"),
    (_GPU, Action.REBOOT, "fatal error", rf"{_AMD}.*(ERREVENT_ATHUB|Fatal error during GPU init)"),
    (_GPU, Action.REBOOT, "reset failed", rf"{_AMD}.*((GPU|ASIC) reset\S* failed|Recovery Failed)"),
    (_GPU, Action.RESTART, "was reset by its driver", rf"{_AMD}\.\d: (amdgpu: )?GPU reset begin"),
    (_GPU, Action.APPLICATION, "memory page fault", rf"{_AMD}.*\] (no-retry )?page fault"),
    (_CARD, Action.REBOOT, "firmware stopped", rf"{_MLX5}.*(health compromised|Fatal error \d)"),
    (_CARD, Action.REBOOT, "fell off the bus", rf"{_MLX5}.*PCI slot is unavailable"),
    (_CARD, Action.WARN, "is too hot", rf"{_MLX5}.*High [Tt]emperature"),
    (_MEMORY, Action.REBOOT_LATER, "uncorrectable error", r"EDAC \w+: [1-9]\d* UE .*\bon "),
    (_MEMORY, Action.REBOOT_LATER, "uncorrectable error", r"mce: Uncorrected hardware memory"),
    (_MEMORY, Action.WARN, "a page was retired", r"Memory failure: 0x\w+: recovery action"),
    (_MEMORY, Action.WARN, "corrected error", r"EDAC \w+: [1-9]\d* CE "),
    (_MEMORY, Action.WARN, "machine check", r"mce: \[Hardware Error\]"),
]  # fmt: skip


def message_of(line: str) -> str:
    """Empty unless it is from a part of the kernel that we listen to."""
    frame = _FRAME.match(line)
    return line[frame.end() :] if frame else ""


class KernelJudge:
    def __init__(self, config: KernelConfig, bus_ids: Sequence[str] = ()) -> None:
        self._config, self._bus_ids = config, bus_ids
        self._last_named = ""  # a message of several lines names its GPU in the first

    def judge(self, message: str) -> Finding | None:
        if match := _XID.match(message):
            meaning = xid_meaning(int(match[2]), match[3], self._config.xids)
            return self._about_gpu(match[1], f"XID {match[2]}", *meaning)
        if match := re.match(_SXID, message):
            action, text = sxid_meaning(int(match[2]), match[3] == "Fatal", self._config.sxids)
            subject, check = f"NVSwitch {match[1].lower()}", f"SXid {match[2]}"
            return Finding(verdict_of(action), subject, check, text, action=action)
        if match := re.match(_NVIDIA, message):
            self._last_named = match[1]
        is_ours = match or message.startswith("NVRM: fallen off")
        if is_ours and "fallen off the bus" in message:  # the same event, with its XID or without
            meaning = xid_meaning(79, "", self._config.xids)
            return self._about_gpu(self._last_named, "XID 79", *meaning)
        for cause, action, text, pattern in _OTHERS:
            if match := re.match(pattern, message):
                if cause is _GPU:
                    return self._about_gpu(match[1], "kernel message", action, text)
                subject = f"network card {match[1]}" if cause is _CARD else "host memory"
                verdict = verdict_of(action)
                return Finding(verdict, subject, "kernel message", text, action=action, cause=cause)
        return None

    def _about_gpu(self, bus_id: str, check: str, action: Action, text: str) -> Finding:
        bus_id = bus_id.lower()[-10:]
        label = gpu_label(bus_id, self._bus_ids)
        return Finding(verdict_of(action), label, check, text, action=action, gpu=bus_id)


def judge_kernel_log(
    lines: Iterable[str], config: KernelConfig, bus_ids: Sequence[str] = ()
) -> list[Finding]:
    """One finding for each kind of event since the last boot, however often it was logged."""
    judge, findings = KernelJudge(config, bus_ids), dict[Finding, None]()
    judged = set[tuple[str, ...]]()  # spares a flood the work of taking each line apart
    for line in lines:
        xid = _XID.search(line)
        if (xid and xid.group(1, 2) in judged) or not (message := message_of(line)):
            continue
        if message.startswith(NEW_BOOT):
            findings, judged = {}, set()
        elif xid and _XID.match(message) and int(xid[2]) not in BY_DETAIL:
            judged.add(xid.group(1, 2))
        finding = judge.judge(message)
        is_news = finding and finding.action is not Action.IGNORE
        if finding and is_news and len(findings) < _MAX_KINDS * (1 + finding.is_fault):
            findings[finding] = None
    return list(findings)
