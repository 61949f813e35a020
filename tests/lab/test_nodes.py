"""Nodes under systemd, beside a site's own health check, and with host names of their own."""

import json

import pytest

from resurge.sandbox.faults import inject, repair
from resurge.site.run_watcher import wait_until

pytestmark = pytest.mark.lab


def why(machine, node):
    return json.loads(machine.run(f"resurge why {node} --json").stdout)


def test_a_node_stays_out_while_the_sites_own_check_fails(lab):
    node = lab.machine("gpu1")
    inject(lab, "gpu1", "xid:79")
    lab.await_drain("gpu1")
    node.path("/etc/site-fault").touch()
    node.reboot()

    def has_failed_three_times():
        assert lab.slurm.node("gpu1").out_of_service
        return node.run("journalctl -qb -t site-check").stdout.count("failed") >= 3

    wait_until(has_failed_three_times, "the site's check", 300)
    node.path("/etc/site-fault").unlink()
    lab.await_idle("gpu1", timeout=300)
    assert "returned" in [event["kind"] for event in why(node, "gpu1")["events"]]


def test_each_check_goes_by_the_nodes_name_and_not_the_hosts(lab):
    lab.configure(nodes={"gpu3": {"gpus.max_temperature": 80}})
    lab.hardware("gpu3").set_gpu(0, temperature=84)
    lab.await_drain("gpu3")
    for options in ("", "--deep"):
        done = lab.machine("gpu3").run(f"resurge check --json {options}", check=False)
        result = json.loads(done.stdout)
        assert (result["node"], result["verdict"]) == ("gpu3", "faulty")


@pytest.fixture
def observing_node(lab):
    """Return gpu2, which only observes, once it has seen a fault."""
    lab.configure(mode="observe")
    node = lab.machine("gpu2")
    node.run("systemctl restart resurge-agent")
    inject(lab, "gpu2", "xid:79")
    wait_until(lambda: "XID 79" in json.dumps(why(node, "gpu2")["events"]), "the fault")
    return node


def test_a_node_that_only_observes_logs_its_fault_and_stays_in_service(lab, observing_node):
    assert "XID 79" in observing_node.run("journalctl -u resurge-agent").stdout
    assert not lab.slurm.node("gpu2").out_of_service


def test_the_summary_of_why_names_an_observed_fault(observing_node):
    assert "XID 79" in why(observing_node, "gpu2")["reason"]


def test_probation_outlives_an_edit_of_the_comment(lab):
    inject(lab, "gpu1", "xid:79")
    lab.await_drain("gpu1")
    repair(lab, "gpu1")
    lab.await_idle("gpu1")
    lab.slurm.update_node("gpu1", Comment="ticket 55")
    inject(lab, "gpu1", "xid:79")
    lab.await_drain("gpu1")
    node = lab.slurm.node("gpu1")
    assert (node.drain_record.faults, node.comment[:9]) == (2, "ticket 55")


def test_systemd_restarts_an_agent_that_is_wedged(lab):
    node = lab.machine("gpu2")

    def agent():
        return node.run("systemctl show --value -p MainPID resurge-agent").stdout.strip()

    wedged = agent()
    node.run("systemctl kill -s STOP resurge-agent")
    wait_until(lambda: agent() not in (wedged, "0"), "a new agent", 600)
    inject(lab, "gpu2", "xid:79")
    lab.await_drain("gpu2")
