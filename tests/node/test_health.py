import json
import os
from contextlib import closing
from pathlib import Path

import pytest
from support import reference_data

from slurm_hooks.core.findings import Verdict
from slurm_hooks.health.gpus import Gpu, GpuReading, judge_gpus
from slurm_hooks.health.kernel_log import KernelLog
from slurm_hooks.health.xids import judge_kernel_line


def drains(line):
    finding = judge_kernel_line(line, [])
    return finding is not None and finding.verdict is Verdict.FAULTY


def test_a_fatal_xid_names_its_gpu():
    line = "3,1,2,-;NVRM: Xid (PCI:0000:4E:00 GPU-I:01): 79, pid=1, GPU has fallen off the bus."
    known = ["0001:4e:00", "0000:4e:00"]
    assert judge_kernel_line(line, known).reason == "GPU 1 (0000:4e:00) XID 79, fell off the bus"
    assert judge_kernel_line(line, []).reason == "GPU (0000:4e:00) XID 79, fell off the bus"


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("45, pid=1, name=python, Ch 4", False),
        ("999, never heard of", False),
        ("154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", False),
        ("154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)", True),
        ("94, pid=1, name=RST: Yes, Contained: SM (0x1). RST: No, D-RST: No", False),
        ("145, pid=1, name=Fatal, RLW_RXPIPE Nonfatal XC0", False),
        ("13, pid=1, name=x): 79, y, Graphics Exception", False),
    ],
)
def test_only_listed_xids_drain_whatever_a_job_calls_itself(rest, expected):
    assert drains(f"NVRM: Xid (PCI:0000:1b:00): {rest}") is expected


def test_every_reference_case_with_an_xid_gets_its_verdict():
    cases = map(json.loads, reference_data("kernel_cases.jsonl").read_text().splitlines())
    cases = [case for case in cases if "NVRM: Xid" in case["text"]]
    assert len(cases) > 10
    for case in cases:
        assert drains(case["text"]) == (case["node_action"] == "drain"), case


@pytest.mark.parametrize(
    ("capture", "expected"),
    [("dmesg_xid_119.log", True), ("dmesg_decode_xid_13.log", False), ("kmsg_healthy.log", False)],
)
def test_captures_from_real_nodes(capture, expected):
    lines = KernelLog(reference_data(f"captures/{capture}")).new_lines()
    assert any(map(drains, lines)) is expected


def test_a_log_file_is_read_once_and_in_whole_lines(tmp_path):
    path = tmp_path / "kernel.log"
    path.write_bytes(b"one\ntw")
    first = KernelLog(path)
    assert list(first.new_lines()) == ["one\n"]
    path.write_bytes(b"one\ntwo \xff\n")
    second = KernelLog(path, first.cursor)
    assert list(second.new_lines()) == ["two \ufffd\n"]
    path.write_bytes(b"new\n")
    assert list(second.new_lines()) == ["new\n"]


@pytest.mark.skipif(os.geteuid() != 0 or not Path("/dev/kmsg").exists(), reason="needs /dev/kmsg")
def test_the_real_kernel_log_is_read_from_its_cursor():
    with closing(KernelLog(Path("/dev/kmsg"))) as log:
        old = list(log.new_lines())
    with closing(KernelLog(Path("/dev/kmsg"), log.cursor - 1)) as again:
        assert next(again.new_lines()) == old[-1]


@pytest.mark.parametrize(
    ("reading", "configured", "expected"),
    [
        (GpuReading(has_driver=False, error="no library"), 0, Verdict.HEALTHY),
        (GpuReading(has_driver=False, error="no library"), 8, Verdict.COULD_NOT_CHECK),
        (GpuReading(error="version mismatch"), 0, Verdict.COULD_NOT_CHECK),
        (GpuReading([Gpu("a", error="timeout")]), 1, Verdict.COULD_NOT_CHECK),
        (GpuReading([Gpu("a", needs_reset=True)]), 1, Verdict.FAULTY),
        (GpuReading([]), 1, Verdict.FAULTY),
    ],
)
def test_could_not_check_is_never_taken_for_another_verdict(reading, configured, expected):
    assert [finding.verdict for finding in judge_gpus(reading, [], configured)] == [expected]
