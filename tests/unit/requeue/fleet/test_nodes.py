"""`resurge nodes` and `why NODE`, from made-up reports and a real ledger."""

import json
import time

import pytest
from click.testing import CliRunner

from requeue.fleet import nodes as fleet
from requeue.fleet.lemons import Evidence, LemonScores, NodeScore
from requeue.ledger.ledger import Ledger
from resurge.cli.main import main
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, Event, Kind, LedgerEntry
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Node
from slurm_hooks.slurm.node_extra import HealthReport, NodeFingerprint, format_extra

IDLE = frozenset({"idle"})
FAULT = Finding(Verdict.FAULTY, "GPU 0", "XID 79", "fell off the bus")


def extra(*findings, inventory=("H100", "580")):
    report = HealthReport(findings=findings, inventory=inventory)
    return format_extra(NodeFingerprint("1", "c", "h"), report)


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.db", write=True)


@pytest.fixture
def resurge(monkeypatch, tmp_path):
    """Return a function that runs a command on nine nodes, which are healthy unless changed."""
    config = tmp_path / "resurge.yaml"
    sections = {"controller": {"ledger": f"{tmp_path}/ledger.db"}}
    config.write_text(json.dumps(sections | {"node": {"state_dir": f"{tmp_path}/{{node}}"}}))

    def run(command, nodes=(), **extras):
        healthy = {f"n{n}": Node(f"n{n}", IDLE) for n in range(1, 10)}
        monkeypatch.setattr(Slurm, "nodes", lambda _: healthy | {n.name: n for n in nodes})
        extras = dict.fromkeys(healthy, extra()) | extras
        monkeypatch.setattr(fleet, "read_extras", lambda _: extras)
        env = {"RESURGE_CONFIG": str(config)}
        output = CliRunner().invoke(main, command, env=env, catch_exceptions=False).output
        return json.loads(output) if "--json" in command else output

    return run


def test_each_node_that_is_not_seen_says_why(resurge):
    silent = Node("n5", IDLE | {"not_responding"})
    first_form, newer = '{"resurge":"1 0.1 c h"}', extra().replace("[1,", "[2,")
    nodes = resurge("nodes --json", [silent], n1="", n2="rack=7", n3=first_form, n4=newer)["nodes"]
    causes = "no agent", "the site", "too old", "newer Resurge", "not responding"
    for node, cause in zip(nodes, causes, strict=False):
        assert cause in node["not_seen"] and node["verdict"] == "could_not_check"
    assert (nodes[5]["verdict"], nodes[5]["failures"]) == ("healthy", None)
    assert "knows of no fault" not in resurge("why n1", n1="")


def test_drift_is_from_a_majority_of_the_same_model(resurge):
    old, a100 = extra(inventory=("H100", "570")), extra(inventory=("A100", "570"))
    text = resurge("nodes", n1=old, n2=old, n3=a100, n4=extra(inventory=("A100", "535")))
    assert [line.split()[-1] for line in text.splitlines()[1:3]] == ["n[3-9]", "n[1-2]"]
    assert "driver version: 570, but 580 on 5 of 7 like nodes" in text


@pytest.mark.parametrize(
    "node",
    [
        Node("n1", IDLE),
        Node("n1", IDLE | {"drain"}, "cables"),
        Node("n1", IDLE, comment="[resurge/1 faults=1 probation_ends=9999999999]"),
    ],
)
def test_why_names_an_open_fault_in_every_state(resurge, node):
    assert f"faulty: {FAULT.reason})" in resurge("why n1", [node], n1=extra(FAULT)).splitlines()[0]


def test_why_folds_a_rack_that_is_down_even_without_the_ledger(resurge):
    rack = [Node(f"n{n}", frozenset({"down"}), "PDU", 1000) for n in (1, 2, 3)]
    text = resurge("why n[1-5]", rack)
    assert "nodes n[1-3]: out of service (not by Resurge: PDU)" in text
    assert text.count("down: PDU") == 1 and "nodes n[4-5]: in service" in text


def test_the_ledger_adds_tests_failures_and_lemons(resurge, ledger):
    now, run = time.time(), {"run": "r", "attempt": Attempt(7), "reason": ""}
    events = [
        Event(time=now - age, node="n1", kind=Kind.TESTED, reason="", attributes={"verdict": v})
        for age, v in ((99, "faulty"), (9, "healthy"))
    ]
    events += [Event(kind=Kind.FAILED, cause=Cause.HANG, attributes={"node": "n2"}, **run)]
    ledger.add(LedgerEntry(event, None) for event in events)
    evidence = Evidence(now, 41, 0, Cause.HANG, 16, True, 2.5)
    LemonScores(nodes={"n2": NodeScore({0: 9}, [evidence], is_lemon=True)}).store(ledger)

    n1, n2 = resurge("nodes n[1-2] --json")["nodes"]
    assert (n1["last_test"]["verdict"], n1["failures"], n1["verdict"]) == ("healthy", 0, "healthy")
    assert (n2["last_test"], n2["failures"], n2["verdict"]) == (None, 1, "warning")
    assert "Lemons: n2" in resurge("nodes")
    assert resurge("why n2").split()[-6:] == ["41", "root", "hang", "16", "yes", "2.50"]
    lemon = resurge("why n2 --json")["lemon"]
    assert (lemon["score"], lemon["evidence"][0]["weight"]) == (9, 2.5)


@pytest.mark.parametrize("command", ["nodes", "check", "why"])
@pytest.mark.parametrize(
    ("hosts", "problem"),
    [("n[1-", "not a host list"), ("n[1-99999999999]", "over 100,000"), ("x1", "no node x1")],
)
def test_a_bad_host_list_is_refused(resurge, command, hosts, problem):
    (line,) = resurge([command, hosts]).splitlines()
    assert problem in line
