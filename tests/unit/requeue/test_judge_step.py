"""How `resurge srun` judges a step whose launcher recorded no result."""

from support import make_history, make_job

from requeue.controller.policy import JobAction
from requeue.srun_wrapper import judge_step
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import ControllerConfig, RetryConfig
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.slurm.model import Node


def judged(code, nodes=(), history=(), now=100, **job):
    """Return the cause if the job is to be resubmitted, and otherwise the action."""
    job = make_job(**{"state": "RUNNING", "nodes": "n1"} | job)
    events = make_history(Kind.SUBMITTED, *history)
    action, cause, *_ = judge_step(code, job, nodes, events, ControllerConfig(), RetryConfig(), now)
    return cause if action.resubmits else action


def test_only_exit_code_75_of_this_step_asks_for_a_resubmission():
    assert judged(0, highest_step_exit_code=75) is JobAction.NOTHING
    assert judged(1, highest_step_exit_code=75) is judged(130) is JobAction.STOP
    assert judged(75) is Cause.UNKNOWN


def test_the_time_limit_is_recognised():
    assert judged(75, end_time=220) is Cause.TIME_LIMIT
    assert judged(1, end_time=220) is JobAction.STOP
    assert judged(143, state="COMPLETING", reason="TimeLimit") is Cause.TIME_LIMIT


def test_a_node_that_is_down_excuses_any_exit_code():
    assert judged(1, [Node("n1", frozenset({"down"}))]) is Cause.NODE_FAILURE


def test_a_long_attempt_counts_as_progress_since_no_checkpoint_can_be_seen():
    fields = {"cause": Cause.UNKNOWN, "attributes": {"step": 0}}
    thrice = [(Kind.RESUBMITTED, fields | {"attempt": Attempt(job)}) for job in (4, 5, 6)]
    assert judged(75, history=thrice) is JobAction.STOP
    assert judged(75, history=thrice, start_time=1, now=86400) is Cause.UNKNOWN
