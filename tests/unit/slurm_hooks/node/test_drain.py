"""The breaker, and the hold of a job under which GPUs keep failing."""

import pytest
from msgspec.structs import replace
from support import make_job

from slurm_hooks.core.config import BreakerConfig, Config
from slurm_hooks.node.breaker import breaker_refusal
from slurm_hooks.node.drain import job_signature, reason_to_hold
from slurm_hooks.slurm.model import DrainRecord, Node, with_drain_record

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
def test_the_breaker_refuses_a_drain_past_either_limit(nodes, expected):
    refusal = breaker_refusal(nodes[0], nodes, BreakerConfig(), now=1001)
    assert expected in refusal if expected else refusal is None


def test_a_refusal_says_when_power_saving_keeps_drained_nodes_from_returning():
    node, drained = fleet(2, 1)
    asleep = replace(drained, states=DRAINED | {"powered_down"})
    assert "Suspend" not in breaker_refusal(node, [node, drained], BreakerConfig(), 0)
    assert "SuspendExcStates=DRAIN" in breaker_refusal(node, [node, asleep], BreakerConfig(), 0)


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
        DrainRecord(drained_at=1, job_signature=job_signature(make_job()), attempt=a)
        for a in attempts.split()
    ]
    nodes = [
        Node(f"n{n}", DRAINED, comment=with_drain_record("", c), gpus=8)
        for n, c in enumerate(records)
    ]
    assert bool(reason_to_hold(make_job(**changes), nodes, Config(), now)) is is_held
