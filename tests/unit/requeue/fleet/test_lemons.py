"""Lemon scores: whom failures count against, and what follows from a high score."""

import sys

import pytest
from msgspec.structs import replace
from support import CHECKOUT, make_job, reference_data, run

from requeue.controller.lemon_tracker import LemonTracker
from requeue.controller.policy import ClusterSnapshot
from requeue.fleet.lemons import LemonScores, Symptom, Workload
from requeue.ledger.ledger import Ledger
from requeue.resubmit.resume import nodes_to_avoid
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind
from slurm_hooks.core.hostlist import expand
from slurm_hooks.node.drill import DRILL
from slurm_hooks.slurm.model import Node

USERS = range(1, 6)


def work(scores, uid, hosts, hours, *, fails=False, culprit="", name="train"):
    scores.add_work(Workload(uid, name), expand(hosts), hours, 0)
    if fails:
        symptom = Symptom(0, 7, Cause.UNKNOWN, culprit)
        scores.add_symptom(Workload(uid, name), expand(hosts), symptom)


@pytest.fixture
def scores():
    """Return scores in which each user's workload has run well for a long time."""
    scores = LemonScores()
    for uid in USERS:
        work(scores, uid, "elsewhere", 1000)
    return scores


def fail_on_n0(scores):
    for uid in USERS:
        work(scores, uid, f"n[0,{uid}]", 5, fails=True)


def test_the_node_that_several_users_failures_share_is_named_and_no_other(scores):
    fail_on_n0(scores)
    assert scores.lemons == ["n0"]
    assert "from 5 unexplained failures of 5 users" in scores.nodes["n0"].reason


def test_two_users_cannot_name_a_node_however_often_they_fail_there(scores):
    for number in range(100):
        for uid in (1, 2):
            work(scores, uid, "elsewhere", 1000, name=str(number))
            work(scores, uid, "n0", 0, fails=True, culprit="n0", name=str(number))
    assert scores.lemons == []


def test_new_code_that_fails_at_once_blames_nobody(scores):
    for uid in range(100):
        work(scores, uid, "n0", 0.02, fails=True, name="new")
    assert scores.lemons == []


def test_huge_jobs_blame_nobody_unless_their_launchers_name_the_same_node(scores):
    for uid in [*USERS] * 4:
        work(scores, uid, "n[0-999]", 1, fails=True)
    assert scores.lemons == []
    for uid in USERS:
        work(scores, uid, "n[0-999]", 1, fails=True, culprit="n7")
    assert scores.lemons == ["n7"]


def test_a_lemon_is_cleared_by_sound_work_by_a_drain_or_by_age(scores):
    fail_on_n0(scores)
    scores.store(ledger := Ledger(None, write=True))
    worked, drained, aged = (LemonScores.load(ledger) for _ in range(3))
    assert worked == scores
    work(worked, 1, "n0", 24)
    assert worked.lemons == ["n0"]
    work(worked, 1, "n0", 14 * 24)
    drained.forget({"n0"}, 0)
    aged.forget((), 29 * 86400)
    assert worked.lemons == drained.lemons == aged.lemons == []


def test_scores_of_a_newer_release_are_refused():
    (ledger := Ledger(None, write=True)).set_metadata("lemons", '{"version": 2}')
    with pytest.raises(ResurgeError, match="lemon scores"):
        LemonScores.load(ledger)


def evidence_after(job, events=(), nodes=()):
    """Track a job that runs on n1 and n2 for 100 hours. Return the causes held against each."""
    job = replace(job, nodes="n[1-2]", start_time=1, end_time=360_000)
    tracker, cluster = LemonTracker(LemonScores(), 60, 0), ClusterSnapshot(nodes, 60)
    tracker.see_jobs([replace(job, state="RUNNING")], 359_000)
    tracker.update(cluster, 359_000)
    for now in (360_001, 360_100, 360_200):  # Slurm goes on showing it, and events repeat
        tracker.see_jobs([job], now)
        tracker.see_events(
            Event(time=359_999, attempt=Attempt(7), **{"reason": ""} | fields) for fields in events
        )
        tracker.update(cluster, now)
    found = tracker.scores.nodes.items()
    return {name: [(e.cause.value, e.was_named) for e in node.evidence] for name, node in found}


def test_a_failed_job_counts_once_unless_something_explains_it():
    assert evidence_after(make_job()) == {"n1": [("unknown", False)], "n2": [("unknown", False)]}
    drained = Node("n2", frozenset({"drain"}), "resurge: GPU 1 is lost", reason_time=360_030)
    assert evidence_after(make_job(), nodes=[drained]) == {}
    assert evidence_after(make_job(), [{"kind": Kind.FAILED, "cause": Cause.USER_ERROR}]) == {}
    assert evidence_after(make_job(exit_code=75)) == {}
    for state in ("COMPLETED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "PREEMPTED"):
        assert evidence_after(make_job(state=state)) == {}


def test_neither_a_drill_nor_an_evacuation_counts():
    for cause, reason in ((Cause.GPU_FAULT, DRILL.reason), (Cause.EVACUATED, "BIOS update")):
        event = {"kind": Kind.INTERRUPTED, "cause": cause, "reason": reason}
        assert evidence_after(make_job(exit_code=75), [event]) == {}


@pytest.mark.parametrize(
    ("kind", "cause"), [(Kind.RESTARTED, Cause.HANG), (Kind.TROUBLE, Cause.STRAGGLER)]
)
def test_hangs_and_slow_ranks_count_against_the_jobs_own_nodes_alone(kind, cause):
    def naming(node):
        event = {"kind": kind, "cause": cause, "attributes": {"node": node}}
        return evidence_after(make_job(state="COMPLETED"), [event])

    assert naming("n2")["n2"] == [(cause.value, True)]
    assert naming("n9").keys() == {"n1", "n2"}


@pytest.mark.parametrize(
    ("placement", "in_service", "avoided"),
    [
        ({}, 9, "n[2,5]"),
        ({}, 3, "n2"),
        ({}, 2, ""),
        ({"required": "n2"}, 9, "n5"),
        ({"constraint": "h100"}, 9, "n5"),
        ({"excluded": "n[5-6]"}, 4, "n5"),
    ],
)
def test_a_returning_job_avoids_the_lemons_that_it_can_do_without(placement, in_service, avoided):
    job = make_job(nodes="n[1-2]", node_count=2, **placement)
    assert nodes_to_avoid(job, "", in_service, ["n2", "n5"]) == avoided


@pytest.mark.slow
def test_the_simulation_names_mostly_lemons():
    script = CHECKOUT / "benchmarks/lemons.py"
    printed = run(sys.executable, script, reference_data("fault_trace"), "--seeds", 1, 2).stdout
    *_, named, precision, recall, _, _ = printed.split()
    assert int(named) > 10 and int(precision[:-1]) >= 85 and int(recall[:-1]) >= 50
