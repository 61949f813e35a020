"""Reads the kernel log from where the last reader stopped, and turns its lines into findings.

A message counts only from its first character, since others quote the names of users' files.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slurm_hooks.core.config import KernelConfig
from slurm_hooks.core.files import find_matching_lines
from slurm_hooks.core.findings import Action, Finding, verdict_of
from slurm_hooks.health.gpus import gpu_label
from slurm_hooks.health.kernel_rules import APEI, BUS, NVIDIA, RULES, Component, KernelRule
from slurm_hooks.health.xids import BY_DETAIL, sxid_meaning, xid_meaning

NEW_BOOT = "Linux version "
# A line that holds none of these says nothing of interest.
KEYWORDS = ("NVRM: ", "SXid (PCI:", "amdgpu", "mlx5_core ", "EDAC ", "rror", " fail", NEW_BOOT)
_RECORD_BYTES = 8192
_CHUNK_BYTES = 1 << 18
_NEEDLES = [keyword.encode() for keyword in KEYWORDS]
_MAX_FINDINGS = 256  # and then as many faults again, which no flood of warnings may hide

_LINE_PREFIX = re.compile(
    r"""
    (?: \d+,\d+,\d+,[^;]*;                                    # /dev/kmsg
      | \s*(?:\{.*?)?"MESSAGE"\s*:\s*" | MESSAGE=             # journalctl's JSON and export
      | <\d+>1\ \S+\ \S+\ kernel\ \S+\ \S+\ (?:-|\[.*?\])\    # RFC 5424
      | (?!\d+,\d+,\d+,)(?:[\w.-]+:\s+(?!\s))?                # a label, as from pdsh or srun
        (?: (?:[^:]|:\S)*?\bkernel(?:\[\d+\])?:\s             # syslog, journalctl
          | (?:<\d+>|kern\s*:\w+\s*:\ )?(?:\d{4}-\S+\ )? )    # dmesg
    ) \s*(?!\s) (?:\[[^\]]{0,40}\]\s*(?!\s)){0,2}
    (?= NVRM: | nvidia-nvswitch | SXid | amdgpu | mlx5_core | EDAC | mce: | Memory\ fail
      | \{\d+\}\[Hardware\ Error | [\w-]{1,20}\ \w{4,8}:\w\w:\w\w\.\d:\ (?:AER|DPC|PCIe\ Bus)
      | nvme\ nvme\d | ata\d+[:.] | sd\ \d+:\d | md/raid | (?:\w+:\ )?critical\ medium
      | LustreError:\ (?:167-0:\ )?\S+\ This\ client | Linux\ version\ \d+\. )
    (?!.{1,15}(?:\[\d+\]:|\ invoked\ oom))  # these start with the name that a process chose
    """,
    re.VERBOSE,
)
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?({BUS})[^)]*\): (\d{{1,4}})\b,?(.*)")
_SXID = rf"(?:nvidia-nvswitch\d+: )?SXid \(PCI:({BUS})[^)]*\): (\d{{1,6}}), (Fatal|Non-fatal)"
_NVIDIA = rf"{NVIDIA}({BUS})"
_PATTERNS = [(re.compile(rule.pattern), rule) for rule in RULES]
_APEI_SEVERITY = re.compile(rf"{APEI}(?:event severity|Error \d+, type): (\w+)")


def message_of(line: str) -> str:
    """Return a line without its prefix, or nothing if it is from a driver that we ignore."""
    prefix = _LINE_PREFIX.match(line)
    return line[prefix.end() :] if prefix else ""


class KernelJudge:
    """Judges kernel messages in order, since some only make sense after an earlier one."""

    def __init__(self, config: KernelConfig, bus_ids: Sequence[str] = ()) -> None:
        self._config, self._bus_ids = config, bus_ids
        self._last_named = ""  # a message of several lines names its GPU in the first
        self._severities: dict[str, str] = {}  # of the APEI record that is being printed

    def judge(self, message: str) -> Finding | None:
        """Return the finding for one message, or None if no rule matches it."""
        if match := _XID.match(message):
            meaning = xid_meaning(int(match[2]), match[3], self._config.xids)
            return self._about_gpu(match[1], f"XID {match[2]}", *meaning)
        if match := re.match(_SXID, message):
            action, text = sxid_meaning(int(match[2]), match[3] == "Fatal", self._config.sxids)
            subject, check = f"NVSwitch {match[1].lower()}", f"SXid {match[2]}"
            return Finding(verdict_of(action), subject, check, text, action=action)
        if match := re.match(_NVIDIA, message):
            self._last_named = match[1]
        is_nvidia = match or message.startswith("NVRM: fallen off")
        if is_nvidia and "fallen off the bus" in message:  # the same event, with its XID or without
            meaning = xid_meaning(79, "", self._config.xids)
            return self._about_gpu(self._last_named, "XID 79", *meaning)
        if match := _APEI_SEVERITY.match(message):
            self._severities = {match["record"]: match[2]}
            return None
        for pattern, rule in _PATTERNS:
            if (match := pattern.match(message)) and (
                not rule.severities or self._severities.get(match["record"]) in rule.severities
            ):
                return self._by_rule(rule, match.groupdict().get("device") or "")
        return None

    def _by_rule(self, rule: KernelRule, device: str) -> Finding:
        check, action, component = "kernel message", rule.action, rule.component
        if component is Component.GPU and device:
            return self._about_gpu(device, check, action, rule.meaning)
        subject = "GPU driver" if component is Component.GPU else f"{component.value} {device}"
        verdict, cause = verdict_of(action), component.cause
        return Finding(verdict, subject.strip(), check, rule.meaning, action=action, cause=cause)

    def _about_gpu(self, bus_id: str, check: str, action: Action, text: str) -> Finding:
        bus_id = bus_id.lower()[-10:]
        label = gpu_label(bus_id, self._bus_ids)
        return Finding(verdict_of(action), label, check, text, action=action, gpu=bus_id)


def judge_kernel_log(
    lines: Iterable[str], config: KernelConfig, bus_ids: Sequence[str] = ()
) -> list[Finding]:
    """Return one finding for each kind of event since the last boot, however often it recurs."""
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
        if finding is None or finding.action is Action.IGNORE:
            continue
        if len(findings) < (2 * _MAX_FINDINGS if finding.is_fault else _MAX_FINDINGS):
            findings[finding] = None
    return list(findings)


class Cursor(NamedTuple):
    """How far the log has been read."""

    position: int = 0  # a sequence number in /dev/kmsg, an offset in a file
    inode: int = 0


class KernelLog:
    """Reads /dev/kmsg, or a text file, onward from a cursor."""

    def __init__(self, path: Path, cursor: Cursor | None = None) -> None:
        self.cursor = cursor or Cursor()
        self._path = path
        self._device = None
        if stat.S_ISCHR(path.stat().st_mode):
            self._device = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def new_lines(self) -> Iterator[str]:
        """Yield the unread lines that contain one of KEYWORDS."""
        for text in self.new_text():
            for start, end in find_matching_lines(text, _NEEDLES):
                yield text[start : min(end, start + _RECORD_BYTES)].decode(errors="replace")

    def new_text(self) -> Iterator[bytes]:
        """Yield all unread text, in pieces that end with a newline."""
        return self._chunks() if self._device is None else self._records(self._device)

    def close(self) -> None:
        """Close the device."""
        if self._device is not None:
            os.close(self._device)

    def _records(self, device: int) -> Iterator[bytes]:
        while True:
            try:
                record = os.read(device, _RECORD_BYTES)
            except BrokenPipeError:  # the ring overtook us; the next read gives its oldest record
                continue
            except BlockingIOError:
                return
            if not record:
                return
            sequence = int(record.split(b",", 2)[1])
            if sequence >= self.cursor.position:
                self.cursor = Cursor(sequence + 1)
                yield record.partition(b"\n")[0] + b"\n"

    def _chunks(self) -> Iterator[bytes]:
        with self._path.open("rb", buffering=0) as file:
            status, position = os.fstat(file.fileno()), self.cursor.position
            if status.st_ino != self.cursor.inode or status.st_size < position:  # rotated
                position = 0
            while True:
                self.cursor = Cursor(position, status.st_ino)
                chunk = os.pread(file.fileno(), _CHUNK_BYTES, position)
                end = chunk.rfind(b"\n") + 1
                if not end and len(chunk) < _CHUNK_BYTES:
                    return  # the rest of this line is yet to be written
                position += end or len(chunk)
                yield chunk[:end]
