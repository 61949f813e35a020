"""Reading the kernel log, and the finding for each kind of message."""

import json
import os
import re
import time
from contextlib import closing
from pathlib import Path

import pytest
from support import reference_data

from ckpt.diagnosis.explain import KEYWORDS, explain, find_lines
from slurm_hooks.core.config import KernelConfig
from slurm_hooks.core.findings import Action
from slurm_hooks.health.kernel_log import Cursor, KernelLog, judge_kernel_log
from slurm_hooks.health.kernel_rules import RULES

XID = "NVRM: Xid (PCI:0000:1b:00): "
FATAL = f"{XID}79, pid=1, GPU has fallen off the bus."


def judge(text, **config):
    return judge_kernel_log(text.splitlines(), KernelConfig(**config))


def action(text, **config):
    return next((finding.action.value for finding in judge(text, **config)), "ignore")


def both_verdicts(path):
    """That of the node's check, and that of `resurge explain`."""
    findings = judge_kernel_log(KernelLog(path).new_lines(), KernelConfig())
    actions = {"drain" if f.is_fault else f.action.value for f in findings}
    of_node = "drain" if "drain" in actions else "restart_job" if "restart" in actions else "none"
    with path.open("rb") as file:
        return of_node, explain(find_lines(KEYWORDS, file), KernelConfig()).node_action


def test_every_reference_case_gets_its_verdict(tmp_path):
    cases = list(map(json.loads, reference_data("kernel_cases.jsonl").read_text().splitlines()))
    assert len(cases) > 20
    for case in cases:
        (tmp_path / "log").write_text(case["text"] + "\n")
        assert both_verdicts(tmp_path / "log") == (case["node_action"],) * 2, case


def test_every_reported_case_gets_an_accepted_verdict(tmp_path):
    lines = reference_data("reported_kernel_logs.jsonl").read_text().splitlines()
    assert len(lines) > 20
    for case in map(json.loads, lines):
        (tmp_path / "log").write_text(case["text"])
        of_node, of_explain = both_verdicts(tmp_path / "log")
        assert of_node == of_explain, case
        assert of_node in case["accept"], case


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.example[:60])
def test_each_rule_matches_its_example_and_the_reader_finds_it(rule, tmp_path):
    lines = [f"{{2}}[Hardware Error]:  Error 0, type: {name}" for name in rule.severities[:1]]
    path = tmp_path / "log"
    path.write_text("".join(f"3,1,2,-;{line}\n" for line in [*lines, rule.example]))
    (finding,) = judge_kernel_log(KernelLog(path).new_lines(), KernelConfig())
    assert (finding.action, finding.reading) == (rule.action, rule.meaning)
    assert finding.cause is rule.component.cause
    first = next(other for other in RULES if re.match(other.pattern, rule.example))
    assert first.pattern == rule.pattern
    of_node, of_explain = both_verdicts(path)
    assert of_node == of_explain


def apei(record, *lines):
    return "".join(f"{{{record}}}[Hardware Error]: {line}\n" for line in lines)


MEMORY = "  section_type: memory error"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (apei(1, "event severity: recoverable", MEMORY), "reboot_later"),
        (apei(1, "event severity: corrected", MEMORY, "  error_type: 3, multi-bit ECC"), "warn"),
        (apei(1, "event severity: fatal", " Error 0, type: corrected", MEMORY), "warn"),
        (apei(1, "event severity: recoverable", "  section_type: PCIe error"), "ignore"),
        (apei(1, "event severity: recoverable") + apei(2, MEMORY), "ignore"),
        # At boot the kernel prints the last boot's record, without a number.
        (f"[Hardware Error]: event severity: fatal\n[Hardware Error]: {MEMORY}", "ignore"),
    ],
)
def test_host_memory_drains_by_the_severity_of_its_own_section(text, expected):
    assert action(text) == expected


@pytest.mark.parametrize(
    "message",
    [
        "pcieport 0000:30:01.0: AER: Multiple Corrected error received: 0000:30:01.0",
        "pcieport 0000:30:01.0: PCIe Bus Error: severity=Corrected, type=Physical Layer",
        "pcieport 0000:30:01.0: PCIe Bus Error: severity=Uncorrectable (Non-Fatal), type=x",
        "nvme nvme0: I/O 5 QID 3 timeout, reset controller",
        "I/O error, dev loop3, sector 0 op 0x0:(READ)",
        "NVRM: API mismatch: the client has the version 1, but",
        "mlx5_core 0000:0c:00.0: cmd_out_err:8:(pid 9): CREATE_MKEY(0x200) failed, status limits",
    ],
)
def test_what_was_corrected_or_what_a_job_can_cause_does_not_drain(message):
    assert not any(finding.is_fault for finding in judge(message))


@pytest.mark.parametrize(
    "frame",
    [
        "{} invoked oom-killer: gfp_mask=0x1",
        "{}: page allocation failure: order:0, mode:0x1(GFP_KERNEL), cpuset=x on y",
        "{} (12): drop_caches: 3",
        "{}[12]: segfault at 0 ip 0 sp 0 error 4 in {example}[400000+1000]",
        "[: page allocation failure: order:0, mode:0x1(GFP_KERNEL), cpuset=]{example}",
        "amdgpu 0000:1b:00.0: amdgpu:  for process {0} pid 12 thread {0} pid 12",
        "Out of memory: Killed process 12 ({}) total-vm:1kB",
    ],
)
def test_no_name_of_a_process_or_a_file_drains(frame):
    lines = [
        "6,1,2,-;" + frame.format(rule.example[start : start + 15], example=rule.example)
        for rule in RULES
        for start in range(len(rule.example))
    ]
    lines.append("6,1,2,-;" + frame.format("EDAC x: 1 UE on", example=FATAL))
    assert [f.reason for f in judge_kernel_log(lines, KernelConfig()) if f.is_fault] == []


def test_no_long_line_takes_long():
    parts = [*(rule.example[:40] for rule in RULES), "[", "{", "a:", "kernel: ", " ", "1,"]
    for part in parts:
        for line in (part * 2000)[:2000], (part + part[-1] * 2000)[:2000]:
            start = time.process_time()
            judge(line)
            assert time.process_time() - start < 0.1, part


@pytest.mark.parametrize(
    ("capture", "verdict"),
    [("dmesg_xid_119", "drain"), ("dmesg_decode_xid_13", "none"), ("kmsg_healthy", "none")],
)
def test_captures_from_real_nodes(capture, verdict):
    assert both_verdicts(reference_data(f"captures/{capture}.log")) == (verdict, verdict)


@pytest.mark.parametrize(
    "frame",
    [
        "{}",
        "3,88,7741203355,-,caller=T1;{}",
        "[   12.345678] {}",
        "<3>[   12.345678][ T4711] {}",
        "[Mo Mär  4 02:11:09 2025] {}",
        "2025-05-02T10:00:41,118204+00:00 {}",
        "kern  :err   : [   12.345678] {}",
        "Jun  9 23:40:02 gpu017 kernel: [71002.118243] {}",
        "2025-08-14T06:30:55.123+00:00 gpu003.example kernel: {}",
        "Thu 2025-08-14 06:30:55 UTC gpu003 kernel: {}",
        "[   12.345678] gpu003 kernel: {}",
        "<3>1 2025-08-14T06:30:55Z gpu003 kernel - - - [12.3] {}",
        '{{"_TRANSPORT":"kernel","MESSAGE":"{}","PRIORITY":"3"}}',
        "MESSAGE={}",
        "gpu003: [   12.345678] {}",
    ],
)
def test_every_common_log_format_is_read(frame):
    assert action(frame.format(FATAL)) == "reboot"


@pytest.mark.parametrize(
    "frame",
    [
        "6,1,2,-;a.out[12]: segfault at 0 ip 0 sp 0 error 4 in {}[400000+1000]",
        "6,1,2,-;a.out[12]: segfault at 0 in kernel: {}",
        "6,1,2,-;traps: x kernel: {}",
        "6,1,2,-;CPU 3 is running x kernel: {}",
        "[ 1.0] a.out[12]: segfault at 0 in {}",
        "Jun  9 23:40:02 gpu017 alice: {}",
        "Jun  9 23:40:02 gpu017 alice[7]: kernel: {}",
    ],
)
def test_a_user_cannot_put_a_fault_into_another_message(frame):
    assert judge(frame.format(FATAL)) == []


@pytest.mark.parametrize(
    "name", ["EDAC x: 1 UE ", "Linux version 1", "Linux version ", "amdgpu 0000:00:"]
)
@pytest.mark.parametrize(
    "rest", ["[12]: segfault at 0 in on x", " invoked oom-killer: gfp_mask=0x1"]
)
def test_a_processes_name_neither_raises_a_fault_nor_hides_one(name, rest):
    assert [f.check for f in judge(f"{FATAL}\n6,1,2,-;{name}{rest}") if f.is_fault] == ["XID 79"]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (f"{XID}45, pid=1, name=python, Ch 4", "ignore"),
        (f"{XID}999, never heard of", "warn"),
        (f"{XID}48, DBE", "reset_later"),
        (
            f"{XID}154, GPU recovery action changed from 0x2 (Node Reboot Required) to 0x0 (None)",
            "ignore",
        ),
        (
            f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
            "reset",
        ),
        (
            f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)",
            "reset_later",
        ),
        (f"{XID}94, pid=1, name=RST: Yes, Contained: SM (0x1). RST: No, D-RST: No", "restart"),
        (f"{XID}94, pid=1, name=x, RST: Yes, Contained: SM (0x1). RST: No, D-RST: No", "restart"),
        (f"{XID}94, pid=1, name=x, Contained: SM. RST: No, D-RST: Yes", "reset"),
        (f"{XID}94, pid=1, name=x, SM, RST: Yes, D-RST: No", "reset"),
        (f"{XID}145, pid=1, name=Fatal, RLW_RXPIPE Nonfatal XC0", "warn"),
        (f"{XID}149, NETIR_LINK_EVT Fatal XC0 i0 Link 05 (0x028005c6 0x00000000)", "warn"),
        (f"{XID}13, pid=1, name=x): 79, y, Graphics Exception", "application"),
        (f"{XID}74, NVLink: fatal error detected on link 7(0x40800001, 0x0, 0x0)", "warn"),
        (f"{XID}74, NVLink: fatal error detected on link 7(0x40000002, 0x0, 0x0)", "reset"),
        (f"{XID}74, NVLink: fatal error detected on link 7(0x0, 0x0, 0x10000)", "reset"),
        ("nvidia-nvswitch0: SXid (PCI:0000:c5:00.0): 22013, Non-fatal, Link 1 Minion", "ignore"),
        ("nvidia-nvswitch0: SXid (PCI:0000:c5:00.0): 12028, Non-fatal, Link 1 egress", "warn"),
        (
            "nvidia-nvswitch0: SXid (PCI:0000:c5:00.0): 20034, Severity 1 Engine instance 17",
            "ignore",
        ),
        (
            "NVRM: The NVIDIA GPU 0000:c7:00.0\\x0aNVRM: has\\x0aNVRM: fallen off the bus and",
            "reboot",
        ),
        ("NVRM: The NVIDIA GPU 0000:c7:00.0\nNVRM: is not supported by this driver", "ignore"),
        ("amdgpu 0000:26:00.0: amdgpu: 0 uncorrectable hardware errors detected in umc", "ignore"),
        ("amdgpu 0000:26:00.0: amdgpu: GPU reset(2) failed", "reboot"),
        ("mlx5_core 0000:aa:00.0: poll_health:1:(pid 0): Fatal error 1 detected", "reboot"),
        ("EDAC MC2: 1 UE memory read error on DIMM#0", "reboot_later"),
    ],
)
def test_the_rest_of_the_line_can_decide_but_a_process_name_cannot(message, expected):
    assert action(message) == expected


def test_killing_a_job_in_an_nvls_collective_drains_nothing():
    burst = [
        "nvidia-nvswitch0: SXid (PCI:0000:c5:00.0): 12028, Non-fatal, Link 1 egress non-posted",
        f"{XID}137, pid=1, name=python, TLC RX interrupt hit on link 2",
        f"{XID}94, pid=1, name=python, Contained: SM (0x1). RST: No, D-RST: No",
    ]
    assert [finding.action.value for finding in judge("\n".join(burst))] == ["warn", "restart"]


def test_a_site_overrides_the_table():
    assert action(f"{XID}63, row", xids={63: Action.RESET_LATER}) == "reset_later"
    assert (
        action(
            f"{FATAL}\nNVRM: GPU 0000:1b:00.0: GPU has fallen off the bus.",
            xids={79: Action.IGNORE},
        )
        == "ignore"
    )


def test_a_fault_is_one_event_that_names_its_gpu_and_outlasts_any_noise():
    noise = [f"{XID}{xid}, x" for xid in range(200, 2000)]
    line = "3,1,2,-;NVRM: Xid (PCI:0000:4E:00 GPU-I:01): 79, pid=1, GPU has fallen off the bus."
    lines = [*noise, line, "NVRM: GPU 0000:4e:00.0: GPU has fallen off the bus."]
    findings = judge_kernel_log(lines, KernelConfig(), ["0001:4e:00", "0000:4e:00"])
    assert [f.reason for f in findings if f.is_fault] == [
        "GPU 1 (0000:4e:00) XID 79: fell off the bus"
    ]
    assert len(findings) < 300


def test_a_log_file_is_read_in_whole_lines_and_across_a_rotation(tmp_path):
    path = tmp_path / "kernel.log"
    path.write_bytes(b"x" * 1_000_000 + b"\nNVRM: one\nother\nNVRM: tw")
    first = KernelLog(path)
    assert list(first.new_lines()) == ["NVRM: one"]
    with path.open("ab") as file:
        file.write(b"o \xff\n")
    second = KernelLog(path, first.cursor)
    assert list(second.new_lines()) == ["NVRM: two \ufffd"]
    path.rename(tmp_path / "older")
    path.write_bytes(b"NVRM: new\n" + b"\n" * 2_000_000)
    assert list(second.new_lines()) == ["NVRM: new"]


@pytest.mark.skipif(os.geteuid() != 0 or not Path("/dev/kmsg").exists(), reason="needs /dev/kmsg")
def test_the_real_kernel_log_is_read_from_its_cursor():
    with closing(KernelLog(Path("/dev/kmsg"))) as log:
        old = list(log.new_text())
    with closing(KernelLog(Path("/dev/kmsg"), Cursor(log.cursor.position - 1))) as again:
        assert next(again.new_text()) == old[-1]
