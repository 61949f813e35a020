"""The shipped alert rules and routes, under promtool and amtool. The series are made up."""

import json
import re

import pytest
import yaml
from services import program
from support import CHECKOUT, run

CONF = CHECKOUT / "conf"
GROUPS = yaml.safe_load((CONF / "alert-rules.yml").read_text())["groups"]
RULES = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}
GPU, NODE, RUN = {"node": "n1", "gpu": "3"}, {"node": "n1"}, {"run": "r7", "user": "u"}
AGENT, CONTROLLER = NODE | {"job": "resurge-agent"}, {"job": "resurge-controller"}
LIMIT = {"DEV_ENFORCED_POWER_LIMIT": "700x99"}

# The alert, its labels, the minute at which it first fires and its summary then.
# Next the series, a sample a minute, that make it fire, and changes to them with which it does not.
CASES = [
    ("GpuTooHot", GPU, 3, "GPU 3 of n1 is at 86 C",
     {"DEV_GPU_TEMP": "85 86x99"}, [{"DEV_GPU_TEMP": "85x99"}, {"DEV_GPU_TEMP": "99 99 70 99"}]),
    ("GpuPowerTooHigh", GPU, 2, "GPU 3 of n1 draws 111% of its power limit",
     LIMIT | {"DEV_POWER_USAGE": "777x99"},
     [{"DEV_POWER_USAGE": "770x99"}, {"DEV_ENFORCED_POWER_LIMIT": "0x99"}]),
    ("GpuPowerTooLow", GPU, 15, "GPU 3 of n1 is busy, but draws 20% of its power limit",
     LIMIT | {"DEV_POWER_USAGE": "140x99", "DEV_GPU_UTIL": "100x99"},
     [{"DEV_POWER_USAGE": "175x99"}, {"DEV_GPU_UTIL": "0x99"}]),
    ("GpuDoubleBitError", GPU, 1, "GPU 3 of n1 has had a double-bit ECC error",
     {"DEV_ECC_DBE_VOL_TOTAL": "0 1"}, [{"DEV_ECC_DBE_VOL_TOTAL": "0 0"}]),
    ("GpuSingleBitErrors", GPU, 61, "GPU 3 of n1 corrects 1.1k ECC errors an hour",
     {"DEV_ECC_SBE_VOL_TOTAL": "0x60 1100"}, [{"DEV_ECC_SBE_VOL_TOTAL": "9000+16x99"}]),
    ("GpuNewXid", GPU, 21, "n1 has logged XID 79",
     {"DEV_XID_ERRORS": "0x20 79"},
     [{"DEV_XID_ERRORS": "0x99"}, {"DEV_XID_ERRORS": "0x5 79x99"}]),
    ("GpuNewXid", GPU | {"err_code": "48"}, 21, "n1 has logged XID 48",
     {"DEV_XID_ERRORS": "_x21 48"}, []),
    ("GpuNewXid", NODE | {"xid": "13"}, 21, "n1 has logged XID 13",
     {"resurge_node_xids_total": "4x20 5"}, [{"resurge_node_xids_total": "4x99"}]),
    ("GpuNvlinkRecoveries", GPU, 61, "The NVLinks of GPU 3 of n1 keep dropping",
     {"DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL": "0x60 11"},
     [{"DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL": "50x60 59"}]),
    *[("GpuNvlinkCrcErrors", GPU, 61, "The NVLinks of GPU 3 of n1 have many CRC errors",
       {name: "0x60 361000"}, [{name: "0+5900x99"}])
      for name in (f"DEV_NVLINK_CRC_{part}_ERROR_COUNT_TOTAL" for part in ("FLIT", "DATA"))],
    ("GpuUnderused", GPU, 15, "GPU 3 of n1 holds a job, but is 69% busy",
     {"DEV_GPU_UTIL": "69x99", "DEV_FB_USED": "60000x99"},
     [{"DEV_GPU_UTIL": "70x99"}, {"DEV_FB_USED": "0x99"}]),
    ("GpuMemoryBound", GPU, 15, "The memory of GPU 3 of n1 is 96% busy",
     {"DEV_MEM_COPY_UTIL": "96x99"}, [{"DEV_MEM_COPY_UTIL": "95x99"}]),
    ("RunMfuLow", RUN, 30, "Run r7 of u has an MFU of 59%",
     {"resurge_run_mfu_ratio": "0.59x99"}, [{"resurge_run_mfu_ratio": "0.6x99"}]),
    ("RunWithoutCheckpoint", RUN, 3, "Run r7 of u has not saved for 2h 1m 0s",
     {"resurge_run_checkpoint_age_seconds": "7080+60x99"},
     [{"resurge_run_checkpoint_age_seconds": "7080 7140 7200 0"}]),
    ("MfuBelowTarget", {}, 30, "The cluster's MFU over 7 days is 59%",
     {"resurge_mfu_ratio": "0.59x99"}, [{"resurge_mfu_ratio": "0.6x99"}]),
    ("MfuObjectiveMissed", {}, 30, "The cluster's MFU over 7 days is 49%",
     {"resurge_mfu_ratio": "0.49x99"},
     [{"resurge_mfu_ratio": "0.5x99"}, {"resurge_mfu_ratio": "_x99"}]),
    ("UnattendedObjectiveMissed", {}, 30, "Over 7 days, 84% of runs ended without a person's help",
     {"resurge_unattended_ratio": "0.84x99"}, [{"resurge_unattended_ratio": "0.85x99"}]),
    ("RecoveryObjectiveMissed", {}, 30, "P95 of the time to recover over 7 days is 1h 0m 1s",
     {"resurge_recovery_p95_seconds": "3601x99"}, [{"resurge_recovery_p95_seconds": "3600x99"}]),
    ("BreakerTripped", NODE, 1, "n1 is faulty, but the breaker keeps it in service",
     {"resurge_node_breaker_tripped": "0 1"}, [{"resurge_node_breaker_tripped": "1 0"}]),
    ("AgentSilent", AGENT, 6, "The agent of n1 is down, or finishes no check",
     {"up": "1 0x99"}, [{"up": "1 0 0 1x99"}]),
    ("AgentSilent", AGENT, 11, "The agent of n1 is down, or finishes no check",
     {"resurge_agent_last_check_timestamp_seconds": "0x99", "resurge_node_drained": "0x99"},
     [{"resurge_agent_last_check_timestamp_seconds": "0+60x99"}, {"resurge_node_drained": "1x99"}]),
    ("AgentConfigBroken", NODE, 5,
     "The agent of n1 cannot read its config, and still uses the old one",
     {"resurge_agent_config_broken": "1x99"}, [{"resurge_agent_config_broken": "1 1 0x99"}]),
    *[("ControllerSilent", CONTROLLER, 2, "A controller is down, or finishes no pass",
       {"up": values}, [{"up": "1x99"}]) for values in ("0x99", "_x99")],
    ("ControllerSilent", CONTROLLER, 5, "A controller is down, or finishes no pass",
     {"up": "1x99", "resurge_controller_last_pass_timestamp_seconds": "0x99"},
     [{"resurge_controller_last_pass_timestamp_seconds": "0+60x99"}]),
    ("ControllerInTrouble", {"part": "ledger"}, 5, "The controller has trouble with its ledger",
     {"resurge_trouble": "1x99"}, [{"resurge_trouble": "1 1 0x99"}]),
]  # fmt: skip


def runbook_of(alert):
    return RULES[alert]["annotations"]["runbook_url"].rpartition("}}")[2]


def promtool_test(alert, labels, series, expected_by_minute):
    # Controllers' metrics come twice, since a standby serves them too.
    copies = [{"instance": name} for name in "ab"] if labels in (RUN, {}) else [{}]
    inputs = [
        {
            "series": re.sub("^DEV_", "DCGM_FI_DEV_", name)
            + "{" + ",".join(f'{key}="{text}"' for key, text in (labels | copy).items()) + "}",
            "values": values,
        }
        for name, values in series.items()
        for copy in copies
    ]  # fmt: skip
    return {
        "name": f"{alert} with {series}",
        "interval": "1m",
        "external_labels": {"resurge_docs": "/site/"},
        "input_series": inputs,
        "alert_rule_test": [
            {"alertname": alert, "eval_time": f"{minute}m", "exp_alerts": alerts}
            for minute, alerts in expected_by_minute.items()
        ],
    }


def test_each_rule_fires_when_it_should_and_no_sooner(tmp_path):
    assert {case[0] for case in CASES} == set(RULES)
    tests = []
    for alert, labels, minute, summary, series, near_misses in CASES:
        fired = {
            "exp_labels": labels | RULES[alert]["labels"],
            "exp_annotations": {"summary": summary, "runbook_url": f"/site/{runbook_of(alert)}"},
        }
        tests.append(promtool_test(alert, labels, series, {minute - 1: [], minute: [fired]}))
        tests += [promtool_test(alert, labels, series | miss, {minute: []}) for miss in near_misses]
    suite = {"rule_files": [str(CONF / "alert-rules.yml")], "tests": tests}
    (tmp_path / "suite.yml").write_text(json.dumps(suite))
    run(program("promtool"), "test", "rules", tmp_path / "suite.yml")


@pytest.mark.parametrize(
    ("labels", "receivers"),
    [
        (["node=n1", "severity=critical"], "resurge,people"),
        (["node=n1", "severity=info"], "resurge,nobody"),
        (["severity=critical"], "people"),
    ],
)
def test_alertmanager_routes_a_nodes_alerts_to_resurge_and_to_people(labels, receivers):
    config = f"--config.file={CONF}/alertmanager.yml"
    done = run(program("amtool"), "config", "routes", "test", config, *labels)
    assert done.stdout.strip() == receivers
