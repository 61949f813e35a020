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
    sick = [Node(f"{partition}-s{n}", DRAINED, reason, at, **where) for n in range(drained)]
    return [
        Node(f"{partition}{n}", frozenset({"idle"}), **where) for n in range(size - drained)
    ] + sick


@pytest.mark.parametrize(
    ("nodes", "objection"),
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
def test_the_breaker(nodes, objection):
    said = breaker_refusal(nodes[0], nodes, BreakerConfig(), now=1001)
    assert objection in said if objection else said is None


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
    cases = [
        DrainRecord(drained=1, job_signature=job_signature(make_job()), attempt=a)
        for a in attempts.split()
    ]
    nodes = [
        Node(f"n{n}", DRAINED, comment=with_drain_record("", c), gpus=8)
        for n, c in enumerate(cases)
    ]
    assert bool(reason_to_hold(make_job(**changes), nodes, Config(), now)) is is_held


def test_a_case_shares_the_comment_with_the_admins_words():
    case = DrainRecord(faults=2, tried=Remedy.RESET, job_signature="00123456", attempt="7.0")
    comment = with_drain_record(with_drain_record("rack 4 [top]", DrainRecord(faults=1)), case)
    assert (parse_drain_record(comment), with_drain_record(comment, None)) == (case, "rack 4 [top]")
    assert parse_drain_record("[resurge/1 faults=many]") is None


def fault(action, gpu="a", patience=0):
    return Finding(verdict_of(action, patience), "GPU", "x", "y", action=action, gpu=gpu)


UNCHECKED = Finding(Verdict.COULD_NOT_CHECK, "GPUs", "driver", "?", action=Action.WARN)
ALL = {"cap": True, "reset": True, "reboot": True}


@pytest.mark.parametrize(
    ("findings", "case", "changes", "config", "expected"),
    [
        ([], DrainRecord(), {}, {}, NextAction.TEST_AND_RETURN),
        ([fault(Action.WARN)], DrainRecord(), {}, {}, NextAction.TEST_AND_RETURN),
        ([], DrainRecord(), {"calm_seconds": 119}, {}, NextAction.WAIT),
        ([], DrainRecord(), {"is_empty": False}, {}, NextAction.WAIT),
        (
            [],
            DrainRecord(),
            {"is_empty": False, "has_deep_checks": False},
            {},
            NextAction.TEST_AND_RETURN,
        ),
        ([], DrainRecord(faults=3), {}, ALL, NextAction.WAIT_FOR_A_PERSON),
        ([], DrainRecord(), {}, {"enabled": False}, NextAction.WAIT_FOR_A_PERSON),
        ([UNCHECKED], DrainRecord(), {}, ALL, NextAction.WAIT),
        ([fault(Action.REBOOT, patience=9)], DrainRecord(), {}, ALL, NextAction.WAIT),
        ([fault(Action.DRAIN)], DrainRecord(), {}, ALL, NextAction.WAIT),
        (
            [fault(Action.DRAIN)],
            DrainRecord(),
            {"latched_faults": [fault(Action.DRAIN)]},
            {},
            NextAction.TEST_AND_RETURN,
        ),
        (
            [fault(Action.RESET)],
            DrainRecord(),
            {"latched_faults": [fault(Action.RESET)]},
            {},
            NextAction.WAIT_FOR_A_PERSON,
        ),
        ([fault(Action.RESET)], DrainRecord(), {}, ALL, Remedy.RESET),
        ([fault(Action.RESET)], DrainRecord(), {"is_empty": False}, ALL, NextAction.WAIT),
        ([fault(Action.RESET)], DrainRecord(), {}, {"reboot": True}, Remedy.REBOOT),
        ([fault(Action.RESET, gpu="")], DrainRecord(), {}, ALL, Remedy.REBOOT),
        ([fault(Action.RESET)], DrainRecord(tried=Remedy.RESET), {}, ALL, Remedy.REBOOT),
        (
            [fault(Action.RESET)],
            DrainRecord(tried=Remedy.REBOOT),
            {},
            ALL,
            NextAction.WAIT_FOR_A_PERSON,
        ),
        ([fault(Action.REBOOT)], DrainRecord(), {}, {"reset": True}, NextAction.WAIT_FOR_A_PERSON),
        (
            [fault(Action.RESET), fault(Action.REPLACE)],
            DrainRecord(),
            {},
            ALL,
            NextAction.WAIT_FOR_A_PERSON,
        ),
        ([], DrainRecord(), {"handled_faults": [fault(Action.CAP)]}, ALL, Remedy.CAP),
        (
            [],
            DrainRecord(),
            {"handled_faults": [fault(Action.CAP)]},
            {},
            NextAction.TEST_AND_RETURN,
        ),
        (
            [],
            DrainRecord(tried=Remedy.CAP),
            {"handled_faults": [fault(Action.CAP)]},
            ALL,
            NextAction.TEST_AND_RETURN,
        ),
    ],
)
def test_the_way_back(findings, case, changes, config, expected):
    node = Node("n1", DRAINED, "resurge: x", comment=with_drain_record("", case))
    situation = NodeContext(node, findings, [], [], True, True, 120)._replace(**changes)
    step = decide_remediation(situation, RecoveryConfig(**config))
    assert (step.remedy if step.action is NextAction.REMEDY else step.action) is expected
