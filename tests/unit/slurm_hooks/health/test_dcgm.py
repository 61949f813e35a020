"""How DCGM's reports are judged."""

import json

import pytest

from slurm_hooks.health.dcgm import judge_diagnosis
from slurm_hooks.health.probes import ProgramResult


def report(version, category, name, result):
    root = {3: "DCGM GPU Diagnostic", 4: "DCGM Diagnostic"}[version]
    test = {"name": name, "results": [result]}
    test |= {"test_summary": {"status": result["status"]}} if version == 4 else {}
    return json.dumps({root: {"test_categories": [{"category": category, "tests": [test]}]}})


def failure(key="warning", **numbers):
    warning = {key: "it says so"} | {f"error_{name}": value for name, value in numbers.items()}
    return {"status": "Fail", "warnings": [warning]}


SECOND = {"entity_group": "GPU", "entity_id": 1}


@pytest.mark.parametrize(
    ("output", "verdict", "gpu"),
    [
        (report(3, "Hardware", "GPU Memory", {"gpu_id": "1", "status": "Pass"}), "healthy", "b"),
        (report(3, "Hardware", "GPU Memory", {"gpu_id": "1"} | failure(id=52)), "faulty", "b"),
        (report(3, "Hardware", "GPU Memory", {"status": "Fail", "warnings": "bad"}), "faulty", ""),
        (
            report(3, "Deployment", "Persistence Mode", {"gpu_id": 0} | failure("warnings", id=29)),
            "warning",
            "a",
        ),
        (report(3, "Deployment", "NVML Library", {"status": "Fail"}), "warning", ""),
        (report(3, "Deployment", "Page Retirement/Row Remap", {"status": "Fail"}), "faulty", ""),
        (report(4, "Deployment", "software", SECOND | failure(id=85, severity=6)), "faulty", "b"),
        (
            report(4, "Deployment", "software", SECOND | failure(severity=5, category=9)),
            "warning",
            "b",
        ),
        (
            report(4, "Stress", "targeted_power", SECOND | failure(severity=1, category=1)),
            "faulty",
            "b",
        ),
        (report(4, "Deployment", "software", SECOND | failure(id=112, severity=5)), "faulty", "b"),
        (report(4, "Hardware", "memory", SECOND | failure(severity=4, category=6)), "warning", "b"),
        (report(4, "Hardware", "memory", SECOND | failure(category=16)), "could_not_check", ""),
        (report(4, "Hardware", "memory", SECOND | {"status": "Skip"}), "could_not_check", ""),
        ('{"DCGM Diagnostic": {"runtime_error": "already running"}}', "could_not_check", ""),
        ('{"DCGM Diagnostic": {"test_categories": [7]}}', "could_not_check", ""),
        ("Error: unable to establish a connection", "could_not_check", ""),
    ],
)
def test_a_hardware_failure_is_a_fault_and_a_bad_setting_only_warns(output, verdict, gpu):
    (finding,) = judge_diagnosis(ProgramResult(226, output), ["a", "b"])
    assert (finding.verdict, finding.gpu) == (verdict, gpu)
