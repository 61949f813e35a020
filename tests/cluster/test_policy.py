import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_history, make_job

from requeue.controller.policy import Action, decide
from requeue.resubmit.resume import Way, choose_way
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.slurm.model import ENDED_STATES, Node

DRAINED = [Node("n2", frozenset({"idle", "drain"}), "resurge: GPU 1 is lost")]
INTERRUPTED = (Kind.INTERRUPTED, {"cause": Cause.SIGNAL})
BUG = (Kind.FAILED, {"cause": Cause.USER_ERROR})


def comeback(job, cause=Cause.SIGNAL, step=0):
    figures = {"step": step, "successor": job + 1}
    return Kind.RESUBMITTED, {"attempt": Attempt(job), "cause": cause, "figures": figures}


@pytest.mark.parametrize(
    ("job", "events", "action", "cause"),
    [
        ({"state": "COMPLETED"}, [INTERRUPTED], Action.RESUME, Cause.SIGNAL),
        ({"exit_code": 137}, [BUG], Action.STOP, Cause.USER_ERROR),
        ({"exit_code": 137}, [Kind.FINISHED], Action.NOTHING, Cause.UNKNOWN),
        ({"state": "TIMEOUT"}, [Kind.FINISHED], Action.RESUME, Cause.TIME_LIMIT),
        (
            {"state": "COMPLETED", "restarts": 1, "highest_step_exit_code": 75},
            [],
            Action.NOTHING,
            Cause.UNKNOWN,
        ),
        ({"state": "CANCELLED"}, [INTERRUPTED], Action.STOP, Cause.CANCELLED),
        ({"state": "COMPLETED"}, [], Action.NOTHING, Cause.UNKNOWN),
        ({"exit_code": 1}, [], Action.STOP, Cause.USER_ERROR),
        ({"exit_code": 75}, [], Action.RESUME, Cause.UNKNOWN),
        (
            {"state": "COMPLETED", "highest_step_exit_code": 137},
            [Kind.STARTED],
            Action.RESUME,
            Cause.SIGNAL,
        ),
        ({"state": "COMPLETED", "highest_step_exit_code": 1}, [], Action.NOTHING, Cause.UNKNOWN),
        (
            {"state": "TIMEOUT"},
            [Kind.STARTED, Kind.FINISHED, Kind.STARTED],
            Action.RESUME,
            Cause.TIME_LIMIT,
        ),
        ({"state": "NODE_FAIL"}, [], Action.RESUME, Cause.NODE_FAILURE),
        ({"state": "PREEMPTED"}, [], Action.RESUME, Cause.PREEMPTED),
        ({"state": "OUT_OF_MEMORY"}, [], Action.STOP, Cause.HOST_OOM),
        ({"state": "PENDING", "restarts": 1}, [INTERRUPTED], Action.RESUME, Cause.SIGNAL),
        ({"exit_code": 75}, [INTERRUPTED, comeback(7)], Action.NOTHING, Cause.UNKNOWN),
    ],
)
def test_the_verdict_outranks_exit_codes_and_cancellation_outranks_both(job, events, action, cause):
    assert decide(make_job(**job), make_history(*events), [])[:2] == (action, cause)


def test_the_nodes_evidence_explains_what_looked_like_a_bug():
    decision = decide(make_job(exit_code=1), make_history(BUG), DRAINED)
    assert decision == (Action.RESUME, Cause.GPU_FAULT, "n2 was drained: GPU 1 is lost")


def test_the_nodes_evidence_does_not_revive_a_run_that_a_person_stopped():
    history = make_history((Kind.FAILED, {"cause": Cause.CANCELLED}))
    assert decide(make_job(exit_code=130), history, DRAINED).action is Action.STOP


def test_the_budget_counts_only_comebacks_without_progress():
    def action(*earlier):
        return decide(make_job(), make_history(*earlier, INTERRUPTED), []).action

    stalled = [comeback(job) for job in (4, 5, 6)]
    assert action(*stalled[1:]) is Action.RESUME
    assert action(*stalled) is Action.STOP
    assert action(*stalled[1:], comeback(6, Cause.NETWORK)) is Action.RESUME
    assert action(*stalled, (Kind.SAVED, {"figures": {"step": 10}})) is Action.RESUME
    assert action(*(comeback(job, Cause.PREEMPTED) for job in range(1, 7))) is Action.RESUME


jobs = st.builds(
    make_job,
    state=st.sampled_from(sorted({*ENDED_STATES, "PENDING", "RUNNING", "COMPLETING"})),
    restarts=st.integers(0, 1),
    exit_code=st.sampled_from([0, 1, 75, 137]),
    preempt_time=st.integers(0, 1),
    requeueable=st.booleans(),
)
pasts = st.lists(st.sampled_from([Kind.STARTED, Kind.FINISHED, INTERRUPTED, BUG]))
ACTIVE = (Way.REQUEUE, Way.RESUBMIT)


@given(jobs, pasts, st.booleans())
def test_a_cancelled_run_never_comes_back(job, past, recorded):
    history = make_history(*past, Kind.CANCELLED)
    assert decide(job, history, DRAINED).action is not Action.RESUME
    assert choose_way(Attempt(7), job, history, recorded)[0] is Way.IMPOSSIBLE


@given(jobs, pasts, st.booleans())
def test_an_attempt_with_a_successor_gets_no_second(job, past, recorded):
    assert choose_way(Attempt(7), job, make_history(*past, comeback(7)), recorded)[0] not in ACTIVE
    if job.restarts:
        assert choose_way(Attempt(7), job, make_history(*past), recorded)[0] not in ACTIVE


@pytest.mark.parametrize(
    ("job", "recorded", "way"),
    [
        (make_job(), True, Way.RESUBMIT),
        (None, True, Way.RESUBMIT),
        (make_job(), False, Way.REQUEUE),
        (None, False, Way.IMPOSSIBLE),
        (make_job(requeueable=False), False, Way.IMPOSSIBLE),
        (make_job(batch=False), False, Way.IMPOSSIBLE),
        (make_job(state="COMPLETING"), True, Way.NONE_NEEDED),
        (make_job(state="COMPLETING", preempt_time=10, end_time=15), True, Way.NONE_NEEDED),
        (make_job(state="COMPLETING", preempt_time=10, end_time=10), True, Way.RESUBMIT),
        (make_job(state="COMPLETING", reason="TimeLimit"), True, Way.RESUBMIT),
    ],
)
def test_the_way_back(job, recorded, way):
    assert choose_way(Attempt(7), job, make_history(INTERRUPTED), recorded)[0] is way
