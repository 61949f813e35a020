"""The shipped alert rules and dashboard agree with the config, DCGM's counters and the runbooks."""

import csv
import json
import re

import yaml
from support import CHECKOUT

from slurm_hooks.core.config import Config
from slurm_hooks.core.units import parse_duration

CONF = CHECKOUT / "conf"


GROUPS = yaml.safe_load((CONF / "alert-rules.yml").read_text())["groups"]


RULES = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}
PANELS = json.loads((CONF / "grafana-dashboard.json").read_text())["panels"]


def runbook_of(alert):
    return RULES[alert]["annotations"]["runbook_url"].rpartition("}}")[2]


def test_thresholds_are_the_defaults_of_the_config():
    gpus, report = Config().gpus, Config().report
    defaults = {
        "GpuTooHot": gpus.max_temperature,
        "GpuPowerTooHigh": gpus.max_power_percent,
        "GpuDoubleBitError": gpus.max_uncorrectable_errors,
        "GpuSingleBitErrors": gpus.max_corrected_errors_an_hour,
        "GpuNvlinkRecoveries": gpus.max_nvlink_recoveries_an_hour,
        "GpuNvlinkCrcErrors": gpus.max_nvlink_crc_errors_an_hour,
        "RunMfuLow": report.mfu_target_percent / 100,
        "MfuBelowTarget": report.mfu_target_percent / 100,
        "MfuObjectiveMissed": report.mfu_alert_percent / 100,
        "UnattendedObjectiveMissed": report.unattended_alert_percent / 100,
        "RecoveryObjectiveMissed": report.recovery_alert,
    }
    for alert, default in defaults.items():
        thresholds = re.findall(r"(?m)[<>] ([\d.]+)$", RULES[alert]["expr"])
        assert set(map(float, thresholds)) == {default}, alert
    for alert in ("GpuTooHot", "GpuPowerTooHigh"):
        assert parse_duration(RULES[alert]["for"]) == gpus.patience

    objectives = [panel["fieldConfig"]["defaults"]["thresholds"]["steps"] for panel in PANELS[:3]]
    assert [[step["value"] for step in steps[1:]] for steps in objectives] == [
        [report.mfu_alert_percent / 100, report.mfu_target_percent / 100],
        [report.unattended_alert_percent / 100, report.unattended_target_percent / 100],
        [report.recovery_target, report.recovery_alert],
    ]


def test_the_counters_file_has_just_the_fields_that_are_read():
    lines = (CONF / "dcgm-counters.csv").read_text().splitlines()
    rows = csv.reader((line for line in lines if line[:1] not in "#"), skipinitialspace=True)
    types = {name: kind for name, kind, _ in rows}
    assert set(types) == set(re.findall(r"DCGM_\w+", json.dumps([RULES, PANELS])))
    assert set(types.values()) == {"gauge", "counter"}


def test_each_rule_links_to_a_runbook_that_exists():
    assert [page for page in map(runbook_of, RULES) if not (CHECKOUT / page).is_file()] == []
