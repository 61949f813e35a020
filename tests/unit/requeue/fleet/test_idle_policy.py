"""Which idle nodes are tested, and when a test gives way."""

import pytest
from msgspec.structs import replace
from support import make_job

from requeue.fleet.idle_policy import IdlePolicy
from requeue.fleet.node_tests import NodeTestHistory, NodeTestResult
from slurm_hooks.core.config import NodeTestConfig
from slurm_hooks.core.payloads import NodeTestInfo
from slurm_hooks.slurm.model import NODE_TEST_JOB, Node

DAY, START = 86400, 100 * 86400
LATER = START + 200  # than idle_for


def nodes(count=8, **states):
    """Return n1, n2 and so on, which are idle unless named."""
    names = [f"n{number}" for number in range(1, count + 1)]
    flags = {name: frozenset(states.get(name, "idle").split("+")) for name in names}
    return [Node(name, flags[name], partitions=frozenset(["main"]), gpus=8) for name in names]


def waiting(count=1, reason="Resources", **fields):
    usual = {"id": 9, "handle": "9", "state": "PENDING", "partition": "main"}
    return make_job(**usual | fields, node_count=count, reason=reason)


def history_of(**tests):
    """Each node's last test is given as its age in days, or as that and its payload's fields."""
    history = NodeTestHistory()
    for node, test in tests.items():
        days, fields = test if isinstance(test, tuple) else (test, {})
        info = NodeTestInfo(**{"verdict": "healthy", "test": "idle"} | fields)
        history.add(NodeTestResult(node, "", info).as_event(START - days * DAY))
    return history


def settled(cluster, history=None, jobs=(), share=0.99):
    policy = IdlePolicy(NodeTestConfig(when_idle=True, max_share=share), history or history_of())
    for now in (START, LATER):
        policy.see(jobs, cluster, now)
    return policy


def started(policy, lemons=(), now=LATER):
    return [test.nodes for test in policy.new_tests(["main"], lemons, (), now)]


TEST = make_job(name=NODE_TEST_JOB, state="RUNNING", nodes="n[1-2]", end_time=LATER + 900)
FULL = {f"n{number}": "allocated" for number in range(1, 9)}


def test_lemons_come_first_then_the_longest_untested_within_the_share():
    history = history_of(n1=0.5, n2=4, n3=5, n4=2, n5=6, n6=1, n7=1.5)
    policy = settled(nodes(), history, share=0.5)
    assert started(policy, lemons=["n1", "n4"]) == [["n4", "n8"], ["n5", "n3"]]


def test_one_test_is_always_allowed_and_running_ones_count():
    assert started(settled(nodes(), share=0.01)) == [["n1", "n2"]]
    assert started(settled(nodes(), jobs=[TEST], share=0.25)) == []
    namesake = replace(TEST, uid=TEST.uid + 1)
    assert len(started(settled(nodes(), jobs=[namesake], share=0.25))) == 1


def test_only_plainly_idle_nodes_are_tested_and_not_at_once():
    states = ("idle+drain", "idle+powered_down", "idle+reserved", "mixed", "idle+not_responding")
    policy = settled(nodes(6, **{f"n{n}": state for n, state in enumerate(states, 1)}))
    assert started(policy) == [["n6"]]
    assert started(policy, now=START + 60) == []


def test_a_bad_result_is_confirmed_with_a_new_partner_of_the_same_model():
    suspect = 0, {"suspected": "matmul", "partner": "n2", "model": "H100"}
    history = history_of(n1=suspect, n2=1, n3=(1, {"model": "A100"}), n4=0)
    (test,) = settled(nodes(4), history).new_tests(["main"], (), (), LATER)
    assert (test.nodes, test.confirms) == (["n1", "n4"], True)
    assert started(settled(nodes(3), history)) == []


def test_a_bad_all_reduce_gets_two_partners():
    first, second = ((0, {"suspected": "all_reduce", "partner": name}) for name in ("n2", "n1"))
    history = history_of(n1=first, n2=second, n3=0, n4=0)
    assert started(settled(nodes(4), history)) == [["n1", "n3", "n4"]]


@pytest.mark.parametrize(
    ("job", "others", "gives_way"),
    [
        (waiting(), {}, True),
        (waiting(2, "Priority", partition="other,main"), {}, True),
        (waiting(1, "None"), {}, True),
        (waiting(1, "None"), {"n3": "idle"}, False),
        (waiting(3), {}, False),
        (waiting(3), {"n3": "mixed"}, True),
        (waiting(partition="other"), {}, False),
        *((waiting(1, why), {}, False) for why in ("JobHeldUser", "Dependency", "QOSMaxJobs")),
    ],
)
def test_a_test_gives_way_to_a_new_job_that_could_use_its_nodes(job, others, gives_way):
    policy = settled(nodes(**FULL | others), jobs=[TEST])
    policy.see([TEST, job], nodes(**FULL | others), LATER + 2)
    reason = policy.reason_to_cancel(TEST, LATER, LATER + 2)
    assert reason == ("job 9 could use its nodes" if gives_way else None)


def test_a_job_that_waits_beside_idle_nodes_stops_no_test_until_something_changes():
    job, two_idle = waiting(2), nodes(**FULL | {"n1": "idle", "n2": "idle"})
    policy = settled(two_idle)
    policy.see([job], two_idle, LATER)
    assert started(policy) == []

    policy = settled(two_idle, jobs=[job])
    assert started(policy) == [["n1", "n2"]]

    def gives_way(job, **states):
        policy.see([TEST, job], nodes(**FULL | states), LATER + 2)
        return bool(policy.reason_to_cancel(TEST, LATER, LATER + 2))

    assert not gives_way(job)
    assert gives_way(job, n3="idle")
    assert not gives_way(replace(job, start_time=TEST.end_time + DAY), n3="mixed")
    assert gives_way(replace(job, start_time=TEST.end_time), n3="mixed")
    assert gives_way(replace(job, reason="Priority"))


def test_a_test_that_does_not_start_is_cancelled():
    test = replace(TEST, state="PENDING", nodes="", comment="n1,n2", submit_time=LATER)
    policy = settled(nodes(), jobs=[test])
    assert not policy.reason_to_cancel(test, LATER, LATER + 60)
    assert "has not started" in policy.reason_to_cancel(test, LATER, LATER + 600)


def test_speeds_are_expected_of_like_nodes_and_of_its_own_past_but_not_of_bad_results():
    speeds = {"n1": 900.0, "n2": 500.0, "n3": 510.0, "n4": 490.0, "n5": 480.0}
    tests = {node: (1, {"model": "H100", "matmul": speed}) for node, speed in speeds.items()}
    bad = {f"m{n}": (1, {"model": "H100", "matmul": 9.0, "verdict": "faulty"}) for n in range(9)}
    plan = history_of(**tests, **bad).plan("idle", ["n1", "n5"])
    assert [plan.usual_speed(node, "H100", "matmul") for node in ("n1", "n5")] == [900, 500]
    assert plan.usual_speed("n1", "B200", "matmul") == 0
