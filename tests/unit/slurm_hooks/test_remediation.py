"""The breaker, the hold, and the way back into service."""

import pytest
from support import make_job

from slurm_hooks.core.config import BreakerConfig, Config, RecoveryConfig
from slurm_hooks.core.findings import Action, Finding, Remedy, Verdict, verdict_of
from slurm_hooks.node.drain import breaker_refusal, job_signature, reason_to_hold
from slurm_hooks.node.remediation.policy import NextAction, NodeContext, decide_remediation
from slurm_hooks.slurm.model import DrainRecord, Node, parse_drain_record, with_drain_record

DRAINED = frozenset({"mixed", "drain", "planned"})


def fleet(size, drained, reason="resurge: XID 79", at=1000, partition="all"):
    where = {"partitions": frozenset({"all", partition})}
    faulty = [Node(f"{partition}-s{n}", DRAINED, reason, at, **where) for n in range(drained)]
    return [
        Node(f"{partition}{n}", frozenset({"idle"}), **where) for n in range(size - drained)
    ] + faulty


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (fleet(2, 0), None),
        (fleet(2, 1), "max_share"),
        (fleet(100, 7), None),
        (fleet(100, 8), "max_drains"),
        (fleet(100, 24, at=0), None),
        (fleet(100, 25, at=0), "max_share"),
        (fleet(100, 50, reason="maintenance"), None),
        (fleet(8, 2, partition="h100") + fleet(100, 0), "2 of 8 nodes in h100"),
        (fleet(100, 0) + fleet(8, 2, partition="h100"), None),
    ],
)
def test_the_breaker(nodes, expected):
    refusal = breaker_refusal(nodes[0], nodes, BreakerConfig(), now=1001)
    assert expected in refusal if expected else refusal is None


@pytest.mark.parametrize(
    ("attempts", "changes", "now", "is_held"),
    [
        ("1.0 2.0 2.1", {}, 100, True),
        ("1.0 2.1 2.1", {}, 100, False),
        ("1.0 2.0 2.1", {}, 4000, False),
        ("1.0 2.0 2.1", {"name": "other"}, 100, False),
        ("1.0 2.0 2.1", {"node_count": 10_000}, 100, False),
    ],
)
def test_a_job_is_held_when_chance_does_not_explain_its_drains(attempts, changes, now, is_held):
    records = [
        DrainRecord(drained=1, job_signature=job_signature(make_job()), attempt=a)
        for a in attempts.split()
    ]
    nodes = [
        Node(f"n{n}", DRAINED, comment=with_drain_record("", c), gpus=8)
        for n, c in enumerate(records)
    ]
    assert bool(reason_to_hold(make_job(**changes), nodes, Config(), now)) is is_held


def test_a_case_shares_the_comment_with_the_admins_words():
    record = DrainRecord(faults=2, tried=Remedy.RESET, job_signature="00123456", attempt="7.0")
    comment = with_drain_record(with_drain_record("rack 4 [top]", DrainRecord(faults=1)), record)
    assert (parse_drain_record(comment), with_drain_record(comment, None)) == (
        record,
        "rack 4 [top]",
    )
    assert parse_drain_record("[resurge/1 faults=many]") is None


def fault(action, gpu="a", min_duration=0):
    return Finding(verdict_of(action, min_duration), "GPU", "x", "y", action=action, gpu=gpu)


UNCHECKED = Finding(Verdict.COULD_NOT_CHECK, "GPUs", "driver", "?", action=Action.WARN)
HOT, DRAIN, RESET = fault(Action.CAP), fault(Action.DRAIN), fault(Action.RESET)
ALL = {"cap": True, "reset": True, "reboot": True}


def decide(findings, record, context, config):
    node = Node("n1", DRAINED, "resurge: x", comment=with_drain_record("", DrainRecord(**record)))
    context = NodeContext(node, findings, [], [], True, True, 120)._replace(**context)
    return decide_remediation(context, RecoveryConfig(**config))


@pytest.mark.parametrize(
    ("findings", "record", "context", "config"),
    [
        ([], {}, {}, {}),
        ([fault(Action.WARN)], {}, {}, {}),
        ([], {}, {"is_empty": False, "has_deep_checks": False}, {}),
        ([DRAIN], {}, {"latched_faults": [DRAIN]}, {}),
        ([], {}, {"handled_faults": [HOT]}, {}),
        ([], {"tried": Remedy.CAP}, {"handled_faults": [HOT]}, ALL),
    ],
)
def test_a_node_that_nothing_blocks_is_tested_and_returned(findings, record, context, config):
    assert decide(findings, record, context, config).action is NextAction.TEST_AND_RETURN


@pytest.mark.parametrize(
    ("findings", "context", "config", "reason"),
    [
        ([], {"healthy_seconds": 119}, {}, "after 120 s without a fault"),
        ([], {"is_empty": False}, {}, "its jobs to end, for the deep checks"),
        ([UNCHECKED], {}, ALL, "a healthy reading"),
        ([fault(Action.REBOOT, min_duration=9)], {}, ALL, "a healthy reading"),
        ([DRAIN], {}, ALL, "a healthy reading"),
        ([RESET], {"is_empty": False}, ALL, "its jobs to end, for a reset"),
    ],
)
def test_a_node_waits_for_what_passes_by_itself(findings, context, config, reason):
    decision = decide(findings, {}, context, config)
    assert decision.action is NextAction.WAIT
    assert reason in decision.reason


@pytest.mark.parametrize(
    ("findings", "record", "context", "config"),
    [
        ([], {"faults": 3}, {}, ALL),
        ([], {}, {}, {"enabled": False}),
        ([RESET], {}, {"latched_faults": [RESET]}, {}),
        ([RESET], {"tried": Remedy.REBOOT}, {}, ALL),
        ([fault(Action.REBOOT)], {}, {}, {"reset": True}),
        ([RESET, fault(Action.REPLACE)], {}, {}, ALL),
    ],
)
def test_a_node_with_no_remedy_left_waits_for_an_admin(findings, record, context, config):
    decision = decide(findings, record, context, config)
    assert decision.action is NextAction.WAIT
    assert "an admin" in decision.reason


@pytest.mark.parametrize(
    ("findings", "record", "context", "config", "remedy"),
    [
        ([RESET], {}, {}, ALL, Remedy.RESET),
        ([RESET], {}, {}, {"reboot": True}, Remedy.REBOOT),
        ([fault(Action.RESET, gpu="")], {}, {}, ALL, Remedy.REBOOT),
        ([RESET], {"tried": Remedy.RESET}, {}, ALL, Remedy.REBOOT),
        ([], {}, {"handled_faults": [HOT]}, ALL, Remedy.CAP),
    ],
)
def test_the_mildest_allowed_remedy_is_tried_once(findings, record, context, config, remedy):
    decision = decide(findings, record, context, config)
    assert (decision.action, decision.remedy) == (NextAction.REMEDY, remedy)
