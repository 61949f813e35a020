"""What an agent writes to its node's Extra field, and how often."""

import time
from unittest.mock import Mock

import pytest

from slurm_hooks.core.config import Config, NodeConfig
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.node import self_report
from slurm_hooks.node.check import CheckResult
from slurm_hooks.node.self_report import BURST, MAX_LISTED, Publisher, summarize_observed
from slurm_hooks.node.state import NodeState
from slurm_hooks.slurm.node_extra import (
    NodeFingerprint,
    format_extra,
    parse_fingerprint,
    parse_health,
)

FINGERPRINT = NodeFingerprint("1.0", "c", "h")


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Return a function that reports a check 30 s after the last, and returns all writes so far."""
    config = Config(node=NodeConfig(name="n1", state_dir=str(tmp_path), sysfs=str(tmp_path)))
    publisher, clock, writes = Publisher(), Mock(wraps=time), []
    clock.monotonic.return_value = 0
    monkeypatch.setattr(self_report, "time", clock)
    monkeypatch.setattr(self_report, "publish", lambda *arguments: writes.append(arguments[-1]))

    def check(*findings):
        clock.monotonic.return_value += 30
        publisher.see_check(config.node, CheckResult(list(findings), NodeState(""), None), [])
        publisher.publish(config, FINGERPRINT)
        return writes

    return check


def test_readings_that_wobble_and_warnings_that_flap_are_written_once(check):
    for n in range(100):
        verdict = Verdict.HEALTHY if n % 3 else Verdict.WARNING
        writes = check(Finding(verdict, "GPU 0", "temperature", f"{86 + n % 5} C"))
    assert [report.findings[0].reading for report in writes] == ["86 C"]
    for _ in range(20):
        check()
    assert len(writes) == 2 and not writes[-1].findings


def test_a_fault_that_flaps_is_rate_limited_and_never_hidden(check):
    for _ in range(120):  # two hours
        assert check(Finding(Verdict.FAULTY, "script", "fan", "stopped"))[-1].findings
        writes = check()
    assert len(writes) <= BURST + 2 * 24


def test_a_report_is_bounded_and_reads_back(check):
    warnings = [Finding(Verdict.WARNING, f"GPU {n}", "off", "yes", gpu=f"{n}") for n in range(8)]
    assert [found.subject for found in check(*warnings)[-1].findings] == ["8 GPUs"]
    faults = [Finding(Verdict.FAULTY, "script", f"s{n}", '"\n|' * 999) for n in range(99)]
    report = check(*faults)[-1]
    extra = format_extra(FINGERPRINT, report)
    assert len(report.findings) == MAX_LISTED + 1 and len(extra) < 4000 and "\n" not in extra
    assert (parse_fingerprint(extra), parse_health(extra)) == (FINGERPRINT, report)


def test_no_would_be_drain_is_lost_to_the_bound():
    reasons = [f"would drain it, but mode is observe: GPU {n % 12} hot: {n} C" for n in range(30)]
    reasons += [f"mode is observe, or it would kill what job {n} left" for n in range(500)]
    events = [Event(kind=Kind.OBSERVED, reason=reason) for reason in reasons]
    observed = summarize_observed(events, time.time())
    assert len(observed) == MAX_LISTED + 2
    assert sum(seen.count for seen in observed if seen.is_drain) == 30
    assert summarize_observed(events, time.time() + 8 * 86400) == ()
