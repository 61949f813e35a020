"""The controller's decision whether to resubmit a job."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import make_history, make_job

from requeue.controller import policy
from requeue.controller.policy import ClusterSnapshot, JobAction, opts_in
from requeue.resubmit.resume import ResumeMethod, choose_resume_method
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import ControllerConfig, RetryConfig
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.node.drill import DRILL
from slurm_hooks.slurm.model import ENDED_STATES, Node

DRAINED = [Node("n2", frozenset({"idle", "drain"}), "resurge: GPU 1 is lost", reason_time=100)]
SAVED = (Kind.SAVED, {"attributes": {"step": 10}})
INTERRUPTED = (Kind.INTERRUPTED, {"cause": Cause.SIGNAL})
BUG = (Kind.FAILED, {"cause": Cause.USER_ERROR})


def decide(job, history, faulty, now=100, **config):
    """For a job that ended at 100 on n1 and n2, of a partition with four nodes."""
    job = replace(job, nodes="n[1-2]", node_count=2, partition="main", end_time=job.end_time or 100)
    healthy = {
        f"n{n}": Node(f"n{n}", frozenset({"idle"}), partitions={"main"}) for n in (1, 2, 3, 4)
    }
    nodes = healthy | {node.name: node for node in faulty}
    item = ClusterSnapshot(nodes.values(), late_fault_window=30).work_item(job)
    return policy.decide(item, history, ControllerConfig(**config), RetryConfig(), now)


def resubmission(job, cause=Cause.SIGNAL, step=0):
    figures = {"step": step, "successor": job + 1}
    return Kind.RESUBMITTED, {"attempt": Attempt(job), "cause": cause, "attributes": figures}


@pytest.mark.parametrize(
    ("job", "events", "action", "cause"),
    [
        ({"state": "COMPLETED"}, [INTERRUPTED], JobAction.RESUBMIT, Cause.SIGNAL),
        ({"exit_code": 137}, [BUG], JobAction.STOP, Cause.USER_ERROR),
        ({"exit_code": 137}, [Kind.FINISHED], JobAction.NOTHING, Cause.UNKNOWN),
        ({"state": "TIMEOUT"}, [Kind.FINISHED], JobAction.RESUBMIT, Cause.TIME_LIMIT),
        (
            {"state": "COMPLETED", "restarts": 1, "highest_step_exit_code": 75},
            [],
            JobAction.NOTHING,
            Cause.UNKNOWN,
        ),
        ({"state": "CANCELLED"}, [INTERRUPTED], JobAction.STOP, Cause.CANCELLED),
        ({"state": "COMPLETED"}, [], JobAction.NOTHING, Cause.UNKNOWN),
        ({"exit_code": 1}, [], JobAction.STOP, Cause.USER_ERROR),
        ({"exit_code": 75}, [], JobAction.RESUBMIT, Cause.UNKNOWN),
        (
            {"state": "COMPLETED", "highest_step_exit_code": 137},
            [Kind.STARTED],
            JobAction.RESUBMIT,
            Cause.SIGNAL,
        ),
        ({"state": "COMPLETED", "highest_step_exit_code": 1}, [], JobAction.NOTHING, Cause.UNKNOWN),
        (
            {"state": "TIMEOUT"},
            [Kind.STARTED, Kind.FINISHED, Kind.STARTED],
            JobAction.RESUBMIT,
            Cause.TIME_LIMIT,
        ),
        ({"state": "NODE_FAIL"}, [], JobAction.RESUBMIT, Cause.NODE_FAILURE),
        ({"state": "PREEMPTED"}, [], JobAction.RESUBMIT, Cause.PREEMPTED),
        ({"state": "OUT_OF_MEMORY"}, [], JobAction.STOP, Cause.HOST_OOM),
        ({"state": "PENDING", "restarts": 1}, [INTERRUPTED], JobAction.RESUBMIT, Cause.SIGNAL),
        ({"exit_code": 75}, [INTERRUPTED, resubmission(7)], JobAction.NOTHING, Cause.UNKNOWN),
    ],
)
def test_the_result_outranks_exit_codes_and_cancellation_outranks_both(job, events, action, cause):
    assert decide(make_job(**job), make_history(SAVED, *events), [])[:2] == (action, cause)


def test_the_nodes_evidence_explains_what_looked_like_a_bug():
    decision = decide(make_job(exit_code=1), make_history(SAVED, BUG), DRAINED)
    assert decision == policy.JobDecision(
        JobAction.RESUBMIT, Cause.GPU_FAULT, "n2 was drained: GPU 1 is lost"
    )


def test_a_drill_explains_no_jobs_failure():
    drilled = [replace(DRAINED[0], reason=f"resurge: {DRILL.reason}")]
    assert decide(make_job(exit_code=1), make_history(SAVED, BUG), drilled).action is JobAction.STOP


@pytest.mark.parametrize(
    ("events", "action"),
    [
        ([INTERRUPTED], JobAction.RESUBMIT),
        ([INTERRUPTED, Kind.SLURM_REQUEUED], JobAction.RESUBMIT),
        ([INTERRUPTED, Kind.REQUEUED], JobAction.NOTHING),
        ([BUG], JobAction.STOP),
    ],
)
def test_a_job_that_slurm_holds_after_a_failure_is_judged_as_if_it_had_ended(events, action):
    job = make_job(state="REQUEUE_HOLD", restarts=1, exit_code=1, held_after_failure=True)
    assert decide(job, make_history(SAVED, *events), []).action is action


def test_the_nodes_evidence_does_not_revive_a_run_that_a_person_stopped():
    history = make_history((Kind.FAILED, {"cause": Cause.CANCELLED}))
    assert decide(make_job(exit_code=130), history, DRAINED).action is JobAction.STOP


def test_a_step_is_overdue_only_well_after_the_last_launchers_result():
    result = (Kind.FINISHED, {"attributes": {"slurm_step": "0"}})
    assert policy.overdue_step(make_job(), make_history(result), 600) == "0"
    assert policy.overdue_step(make_job(), make_history(result), 60) is None
    assert policy.overdue_step(make_job(restarts=1), make_history(result), 600) is None
    assert policy.overdue_step(make_job(), make_history(result, Kind.STARTED), 600) is None
    assert policy.overdue_step(make_job(), make_history(INTERRUPTED), 600) is None


def test_the_budget_counts_only_resubmissions_without_progress():
    def action(*earlier):
        return decide(make_job(), make_history(*earlier, INTERRUPTED), []).action

    stalled = [resubmission(job) for job in (4, 5, 6)]
    assert action(*stalled[1:]) is JobAction.RESUBMIT_FROM_ZERO
    assert action(*stalled) is JobAction.STOP
    assert action(*stalled[1:], resubmission(6, Cause.NETWORK)) is JobAction.RESUBMIT_FROM_ZERO
    assert action(*stalled, SAVED) is JobAction.RESUBMIT
    assert (
        action(*(resubmission(job, Cause.PREEMPTED) for job in range(1, 7)))
        is JobAction.RESUBMIT_FROM_ZERO
    )


jobs = st.builds(
    make_job,
    state=st.sampled_from(sorted({*ENDED_STATES, "PENDING", "RUNNING", "COMPLETING"})),
    restarts=st.integers(0, 1),
    exit_code=st.sampled_from([0, 1, 75, 137]),
    preempt_time=st.integers(0, 1),
    requeueable=st.booleans(),
)
pasts = st.lists(st.sampled_from([Kind.STARTED, Kind.FINISHED, INTERRUPTED, BUG]))
ACTIVE = (ResumeMethod.REQUEUE, ResumeMethod.RESUBMIT)


@given(jobs, pasts, st.booleans())
def test_a_cancelled_run_is_never_resubmitted(job, past, has_submission):
    history = make_history(*past, Kind.CANCELLED)
    assert decide(job, history, DRAINED).action is JobAction.NOTHING
    assert (
        choose_resume_method(Attempt(7), job, history, has_submission)[0] is ResumeMethod.IMPOSSIBLE
    )


@given(jobs, pasts, st.booleans())
def test_an_attempt_with_a_successor_gets_no_second(job, past, has_submission):
    assert (
        choose_resume_method(Attempt(7), job, make_history(*past, resubmission(7)), has_submission)[
            0
        ]
        not in ACTIVE
    )
    if job.restarts:
        assert (
            choose_resume_method(Attempt(7), job, make_history(*past), has_submission)[0]
            not in ACTIVE
        )


@pytest.mark.parametrize(("ended", "action"), [(70, JobAction.RESUBMIT), (69, JobAction.NOTHING)])
def test_a_fault_soon_after_the_end_reopens_a_stopped_job(ended, action):
    history = make_history(SAVED, BUG, Kind.STOPPED)
    assert decide(make_job(end_time=ended), history, DRAINED).action is action


def test_a_node_that_went_down_takes_the_blame_and_an_admins_drain_does_not():
    down = Node("n1", frozenset({"down", "not_responding"}), "Not responding", 110)
    by_admin = Node("n1", frozenset({"idle", "drain"}), "new fans", 100)
    assert decide(make_job(exit_code=1), make_history(), [down]).cause is Cause.NODE_FAILURE
    assert decide(make_job(exit_code=1), make_history(), [by_admin]).action is JobAction.STOP


@pytest.mark.parametrize(
    ("suspect", "excluded", "faulty", "avoid"),
    [
        ("n1", "", [], "n1"),
        ("n1", "n4", [], "n1"),
        ("n1", "n[3-4]", [], ""),  # too few would be left
        ("n3", "", [], ""),  # not one of its own
        ("n2", "", DRAINED, ""),  # it may be healthy when it returns
    ],
)
def test_a_job_avoids_the_node_that_it_suspects_if_it_can(suspect, excluded, faulty, avoid):
    result = Kind.INTERRUPTED, {"cause": Cause.GPU_FAULT, "attributes": {"suspect": suspect}}
    assert decide(make_job(excluded=excluded), make_history(result), faulty).avoid == avoid


@pytest.mark.parametrize(
    ("config", "stops"),
    [
        ({"max_comebacks": 1}, True),
        ({"max_comebacks": 2}, False),
        ({"max_run_time": 98}, True),
        ({"max_run_time": 100}, False),
        ({"partitions": ("other",)}, True),
        ({"partitions": ("other", "main")}, False),
    ],
)
def test_a_sites_limits_stop_a_run_and_name_themselves(config, stops):
    history = make_history(Kind.SUBMITTED, resubmission(6), SAVED, INTERRUPTED)
    decision = decide(make_job(), history, [], **config)
    assert (decision.action is JobAction.STOP) is stops
    assert (f"controller.{next(iter(config))}" in decision.reason) is stops


@pytest.mark.parametrize(
    ("job", "is_in"),
    [
        ({"comment": "resurge"}, True),
        ({"comment": "sweep 3, Resurge"}, True),
        ({"comment": "no-resurge"}, False),
        ({"partition": "short,train"}, True),
        ({"partition": "training"}, False),
        ({"partition": "train", "batch": False}, False),
    ],
)
def test_opting_in(job, is_in):
    assert opts_in(make_job(**job), ControllerConfig(opt_in_partitions=("train",))) is is_in


@pytest.mark.parametrize("launcher", [[], [Kind.STARTED]], ids=["torchrun", "resurge run"])
def test_a_job_that_saves_in_its_own_way_may_reach_its_time_limit_for_ever(launcher):
    earlier = [resubmission(job, Cause.TIME_LIMIT) for job in range(1, 7)]
    job = make_job(state="TIMEOUT", comment="resurge", start_time=40)
    assert decide(job, make_history(*launcher, *earlier), []).action.resubmits
    assert decide(job, make_history(Kind.TRAINING, *earlier), []).action is JobAction.STOP


def test_a_long_attempt_that_loses_its_batch_host_counts_as_progress():
    history = make_history(*(resubmission(job, Cause.NODE_FAILURE) for job in (4, 5, 6)))
    job = make_job(state="RUNNING", start_time=1)
    assert decide(job, history, [], now=86400).action.resubmits
    assert decide(job, history, [], now=60).action is JobAction.STOP


def test_the_delay_that_the_launcher_chose_stands_unless_a_node_knows_better():
    result = Kind.INTERRUPTED, {"cause": Cause.NETWORK, "attributes": {"delay": 90, "ran": 2}}
    assert decide(make_job(), make_history(result), []).delay == 90
    assert decide(make_job(), make_history(result), DRAINED).delay == 0


@pytest.mark.parametrize(
    ("before_the_end", "drain", "excuses"),
    [
        (10, "mild=1", True),
        (1800, "mild=1", False),
        (1800, "attempt=7.0", True),  # it has waited for a collective's timeout since
        (1800, "attempt=6.0", False),
        (3 * 86400, "faults=1", False),
        (3 * 86400, "mild=1 evicted=999000 attempt=6.0", True),
    ],
)
def test_an_old_or_unrelated_drain_excuses_no_bug(before_the_end, drain, excuses):
    end, drained = 10**6, 10**6 - before_the_end
    node = replace(DRAINED[0], comment=f"[resurge/1 drained={drained} {drain}]")
    decision = decide(make_job(end_time=end), make_history(SAVED, BUG), [node], now=end)
    assert decision.action.resubmits is excuses


def test_scancel_after_a_job_has_resubmitted_itself_cancels_the_run():
    decision = decide(make_job(state="CANCELLED"), make_history(INTERRUPTED, resubmission(7)), [])
    assert decision[:2] == (JobAction.STOP, Cause.CANCELLED)


def test_only_a_job_that_has_asked_is_resubmitted_at_its_time_limit():
    assert decide(make_job(state="TIMEOUT"), make_history(), []).action is JobAction.STOP
    assert decide(make_job(state="TIMEOUT", comment="resurge"), make_history(), []).action.resubmits
