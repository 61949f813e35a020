"""The next step for a node that Resurge has drained."""

import pytest

from slurm_hooks.core.config import RecoveryConfig
from slurm_hooks.core.findings import Action, Finding, Remedy, Verdict, verdict_of
from slurm_hooks.node.remediation.policy import NextAction, NodeContext, decide_remediation
from slurm_hooks.slurm.model import DrainRecord, Node, with_drain_record

DRAINED = frozenset({"mixed", "drain", "planned"})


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
