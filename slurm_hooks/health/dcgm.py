"""Turns the report of `dcgmi diag --json`, from DCGM 3.x or 4.x, into findings. Pure."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Action, Finding, Verdict, verdict_of
from slurm_hooks.health.gpus import gpu_label
from slurm_hooks.health.probes import ProgramResult

_HARDWARE_IDS = (4, 14, 52, 58, 80, 81, 85, 120)  # values of error_id
_FABRIC_NOT_TRAINED = 112  # DCGM calls it a setting, but no CUDA program starts
_SETUP_IDS = (25, 28, 29)
_ISOLATE, _CONFIGURATION, _RESET = 2, 5, 6  # severities
_PERFORMANCE, _HARDWARE, _INTERNAL = (1, 2), range(9, 16), 16  # categories
_DEPLOYMENT_TESTS_OF_HARDWARE = re.compile("Page Retirement|Inforom", re.I)


def judge_diagnosis(result: ProgramResult, bus_ids: Sequence[str]) -> list[Finding]:
    """Judge by the JSON: the exit code is the same for a broken GPU and for a bad setting."""
    try:
        root = json.JSONDecoder().raw_decode(result.output[result.output.index("{") :])[0]
        report = root.get("DCGM Diagnostic") or root["DCGM GPU Diagnostic"]
        findings = [
            finding
            for category in report.get("test_categories") or ()
            for test in category["tests"]
            for finding in _judge_test(test, category["category"] == "Deployment", bus_ids)
        ]
        problem = report.get("runtime_error") or ("" if findings else "it ran no test")
    except (ValueError, LookupError, TypeError, AttributeError):
        findings, problem = [], result.output.strip() or f"exit code {result.exit_code}"
    if problem:
        findings.append(_unchecked("diagnosis", str(problem)))
    return list(dict.fromkeys(findings))


def _judge_test(test: Any, is_deployment: bool, bus_ids: Sequence[str]) -> Iterator[Finding]:
    check, results = f"DCGM {test['name']}", test.get("results") or []
    summary = test.get("test_summary") or {}
    # 4.x puts there what concerns no single GPU.
    summary_adds = summary.get("warnings") or all(
        r["status"] != summary.get("status") for r in results
    )
    is_setup = is_deployment and not _DEPLOYMENT_TESTS_OF_HARDWARE.search(check)
    for result in [*results, summary] if summary and summary_adds else results:
        bus_id, status = _bus_id(result, bus_ids), result["status"].lower()
        subject = gpu_label(bus_id, bus_ids) if bus_id else "GPUs"
        if status == "pass":
            yield Finding(Verdict.HEALTHY, subject, check, "passed", gpu=bus_id)
        for warning in _warnings(result) if status in ("fail", "warn") else ():
            text = str(warning.get("warning") or warning.get("warnings") or status + "ed")
            action = _action(warning, is_setup) if status == "fail" else Action.WARN
            if action is None:
                yield _unchecked(check, text)
            else:
                what = subject, check, one_line(text)[:200]
                yield Finding(verdict_of(action), *what, action=action, gpu=bus_id)


def _warnings(result: Any) -> list[Any]:
    """Early releases of 3.x give bare text."""
    found = result.get("warnings") or [{}]
    listed = found if isinstance(found, list) else [found]
    return [item if isinstance(item, dict) else {"warning": item} for item in listed]


def _action(warning: Any, is_setup: bool) -> Action | None:
    """Return the action for a failed test, or None if DCGM itself has failed."""
    code, severity, category = (warning.get(f"error_{n}") for n in ("id", "severity", "category"))
    if code in _HARDWARE_IDS:
        return Action.RESET_LATER
    if code == _FABRIC_NOT_TRAINED:
        return Action.REBOOT_LATER
    if code in _SETUP_IDS or severity == _CONFIGURATION:
        return Action.WARN
    if severity in (_ISOLATE, _RESET) or category in _HARDWARE:
        return Action.RESET_LATER
    if category == _INTERNAL:
        return None
    is_faulty = category in _PERFORMANCE if category else not is_setup
    return Action.RESET_LATER if is_faulty else Action.WARN


def _bus_id(result: Any, bus_ids: Sequence[str]) -> str:
    is_gpu = result.get("entity_group", "GPU") == "GPU"
    index = str(result.get("entity_id", result.get("gpu_id")))
    return bus_ids[int(index)] if is_gpu and index.isdecimal() and int(index) < len(bus_ids) else ""


def _unchecked(check: str, text: str) -> Finding:
    return Finding(Verdict.COULD_NOT_CHECK, "DCGM", check, one_line(text)[:200], action=Action.WARN)
