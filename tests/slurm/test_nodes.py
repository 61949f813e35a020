"""`resurge nodes`, `check` and `why` on the head, from real agents over simulated hardware."""

import json

import pytest
from observing import past_week, would_be_drains
from services import Redis
from support import assert_one_line_error

from resurge.site.run_watcher import wait_until
from slurm_hooks.slurm.node_extra import parse_health, read_extras


def observe(site, *nodes, **sections):
    """Start the controller and some agents in observe mode. Return what types on the head."""
    cluster, folder = site.cluster, site.cluster.sandbox.folder
    cluster.only_observe()
    cluster.configure(node={"check_interval": "2s"}, **sections)
    (folder / "n2/state").mkdir()
    (folder / "n2/state/events.jsonl").write_bytes(past_week("n2"))
    for node in nodes:
        site.daemons.start(node, "/bin/sh", "-c", f". {folder}/{node}/env; exec resurge agent")
    site.start_controller()

    def head(command):  # which sees no node's journal
        return cluster.shell(f"resurge {command} --config={cluster.top}/head.yaml", check=False)

    text = (cluster.top / "controller.yaml").read_text()
    (cluster.top / "head.yaml").write_text(text.replace("{node}/state", "{node}/elsewhere"))
    return head


def await_report(slurm, node, text):
    wait_until(lambda: text in read_extras(slurm)[node], f"{node} to report {text}", 60)


def test_the_head_sees_a_week_of_observing_drift_and_outages_without_redis(site):
    cluster, slurm = site.cluster, site.cluster.slurm
    cluster.sandbox.hardware("n3").set_software(acs=True)
    head = observe(site, "n1", "n2", "n3")
    for node in ("n1", "n2", "n3"):
        await_report(slurm, node, "health")
    cluster.inject("n2", "xid:48")
    await_report(slurm, "n2", "XID 48")
    slurm.update_node("n[3-4]", State="DRAIN", Reason="new \x1b[2J cables")
    site.await_ledger("outage")

    report = json.loads(head("nodes --json").stdout)
    assert would_be_drains(report) == {"n2": [1, 6]}
    verdicts = [(node["state"], node["verdict"]) for node in report["nodes"]]
    assert verdicts == [
        *(("idle", "healthy"), ("idle", "faulty")),
        *(("idle+drain", "warning"), ("idle+drain", "could_not_check")),
    ]
    print(text := head("nodes").stdout)
    assert "7 would-be drains in the last 7 days: n2" in text and "\x1b" not in text
    assert "drift PCI ACS: on, but off on 2 of 3 like nodes" in text
    assert "Not seen: n4" in text

    print((checked := head("check 'n[1-3]'")).stdout)
    assert (checked.returncode, head("check n4").returncode) == (2, 3)
    assert_one_line_error(head("nodes 'n[3-6]'"), "Slurm has no node n[5-6]")

    slurm.update_node("n[3-4]", State="RESUME")
    site.await_ledger("outage_ended")
    print(head("why 'n[1-4]'").stdout)
    n2, n3 = json.loads(head("why 'n[2-3]' --json").stdout)["nodes"]
    assert n2["reason"].startswith("faulty: GPU 0") and n2["runbook"].endswith("ecc-errors.md")
    assert [event["kind"] for event in n3["events"]] == ["outage", "outage_ended"]
    (outage,) = json.loads(head("report --json").stdout)["outages"]
    assert outage["nodes"] == "n[3-4]"
    site.await_metric("controller", "resurge_fleet_would_be_drains", 7)
    site.await_metric("controller", "resurge_fleet_drifted_nodes PCI ACS", 1)
    site.await_metric("controller", "resurge_fleet_nodes faulty", 1)


@pytest.mark.slow
def test_with_redis_the_week_shows_once_and_also_where_the_site_uses_the_extra_field(site):
    cluster, slurm = site.cluster, site.cluster.slurm
    slurm.update_node("n1", Extra="rack=7")
    head = observe(site, "n1", "n2", redis=Redis(site.daemons).config)
    await_report(slurm, "n2", "health")
    for node in ("n1", "n2"):
        cluster.inject(node, "xid:48")
    wait_until(lambda: len(site.ledger("observed")) == 9, "all events to reach the ledger", 60)
    await_report(slurm, "n2", "XID 48")

    report = json.loads(head("nodes --json").stdout)
    assert would_be_drains(report) == {"n1": [1], "n2": [1, 6]}
    assert report["nodes"][0]["not_seen"] == "the site uses its Extra field"
    extras = read_extras(slurm)
    assert extras["n1"] == "rack=7" and len(parse_health(extras["n2"]).observed) == 2
