"""Burn-ins and idle tests under Slurm's cgroups. The trials run on the CPU."""

import json

import pytest
from lab.cluster import NODES
from lab.machine import GPUS

from resurge.site.run_watcher import wait_until

pytestmark = pytest.mark.lab

# No driver is behind the devices, so opening one fails either way: the error says who refused.
PYTHON = """\
#!/bin/sh
cat /dev/nvidia? 2>/scratch/$(hostname).devices
echo $$ >/scratch/$(hostname).pid
exec /opt/train/bin/python "$@"
"""


@pytest.fixture
def lab(boot):
    lab = boot()
    for name in NODES:
        (python := lab.machine(name).path("/opt/test-python")).write_text(PYTHON)
        python.chmod(0o755)
    return lab.install(node_tests={"python": "/opt/test-python", "accept_cpu": True})


def assert_cgroups_allowed_all_gpus(lab, *hosts):
    for host in hosts:
        errors = (lab.scratch / f"{host}.devices").read_text()
        assert errors.count("No such device") == GPUS, errors


def last_tests(lab):
    rows = json.loads(lab.head.run("resurge nodes --json").stdout)["nodes"]
    return {row["node"]: row["last_test"] for row in rows if row["last_test"]}


def test_a_burn_in_reaches_all_gpus_of_drained_nodes_and_returns_them(lab):
    lab.slurm.update_node("gpu[2-3]", State="DRAIN", Reason="new")
    done = lab.head.run("resurge burn-in 'gpu[2-3]' --duration=1ms --resume --json")
    rows = json.loads(done.stdout)["nodes"]
    assert [(row["node"], row["resumed"]) for row in rows] == [("gpu2", True), ("gpu3", True)]
    assert all(row["speeds"]["all_reduce"] for row in rows)
    assert_cgroups_allowed_all_gpus(lab, "gpu2", "rack7-u12")
    lab.await_idle()
    wait_until(lambda: last_tests(lab).keys() == {"gpu2", "gpu3"}, "the results")


def test_a_killed_burn_in_leaves_no_process_on_the_nodes(lab):
    lab.slurm.update_node("gpu[1-2]", State="DRAIN", Reason="new")
    lab.head.run("systemd-run --unit=burn-in $(command -v resurge) burn-in 'gpu[1-2]'")
    wait_until(lambda: "round 1" in lab.head.run("journalctl -u burn-in").stdout, "a round", 300)

    def has_runner(node):
        return not lab.machine(node).run(f"ps $(cat /scratch/{node}.pid)", check=False).returncode

    assert has_runner("gpu1") and has_runner("gpu2")
    lab.head.run("systemctl kill --signal=KILL burn-in")
    wait_until(lambda: not (has_runner("gpu1") or has_runner("gpu2")), "the runners to end")
    assert [lab.slurm.node(node).reason for node in ("gpu1", "gpu2")] == ["new", "new"]


def test_idle_tests_reach_all_gpus_of_every_node(lab):
    lab.configure(node_tests={"when_idle": True, "idle_for": "2s"})
    lab.head.run("systemctl restart resurge-controller")
    wait_until(lambda: last_tests(lab).keys() == set(NODES), "a test of each node", 300)
    assert {test["verdict"] for test in last_tests(lab).values()} <= {"healthy", "warning"}
    assert_cgroups_allowed_all_gpus(lab, "gpu1", "gpu2", "rack7-u12", "gpu4")
    lab.await_idle()
