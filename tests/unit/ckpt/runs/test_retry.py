"""The retry policy, by example and as a state machine."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from support import make_history

from ckpt.runs.record import History
from ckpt.runs.retry import (
    Failure,
    FailureClass,
    Retry,
    RetryAction,
    RetryHistory,
    RetryOptions,
    class_of,
    decide_retry,
)
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import RetryConfig
from slurm_hooks.core.events import Event, Kind
from slurm_hooks.core.payloads import to_attributes

LIMITS = RetryConfig()
BATCH = RetryOptions(can_restart=True, can_resubmit=True)
ALONE = RetryOptions(can_restart=True)
RESTART, RESUBMIT, STOP = RetryAction.RESTART, RetryAction.RESUBMIT, RetryAction.STOP


class Run:
    """It records each decision as the launcher and `resume` do."""

    def __init__(self, options=BATCH, *, has_checkpointer=True, limits=LIMITS, name="run"):
        self.options, self.limits, self.name, self.step, self.events = options, limits, name, 0, []
        if has_checkpointer:
            self.record(Kind.TRAINING)

    def record(self, kind, cause=None, **figures):
        fields = {"sequence": len(self.events) + 1, "time": -len(self.events), "run": self.name}
        self.events.append(Event(kind=kind, cause=cause, reason="", attributes=figures, **fields))

    def save(self):
        self.step += 1
        self.record(Kind.SAVED, step=self.step)

    def fail(self, failure, **changes):
        past = RetryHistory.of(History(self.events), self.limits)
        decision = decide_retry(past, failure, self.options._replace(**changes), self.limits)
        if decision.action is not STOP:
            kind = Kind.RESTARTED if decision.action is RESTART else Kind.RESUBMITTED
            self.record(
                kind,
                failure.cause,
                **to_attributes(Retry(failure, self.step, decision.delay).payload),
            )
        return decision

    def until_stopped(self, failure, most=2000):
        decisions = [self.fail(failure)]
        while decisions[-1].action is not STOP:
            assert len(decisions) < most
            decisions.append(self.fail(failure))
        return decisions


def actions(decisions):
    return [decision.action for decision in decisions]


def test_a_bug_is_confirmed_once_if_it_can_be_recognised():
    bug = Failure(Cause.USER_ERROR, signature="KeyError at a.py:3 in step 5")
    assert actions(Run().until_stopped(bug)) == [RESTART, STOP]
    assert actions(Run(BATCH._replace(restarts_left=9)).until_stopped(bug)) == [RESTART, STOP]
    assert actions(Run().until_stopped(Failure(Cause.USER_ERROR))) == [STOP]
    assert actions(Run().until_stopped(Failure(Cause.NUMERICS, is_permanent=True))) == [STOP]
    (run := Run()).fail(bug)
    run.save()
    assert run.fail(bug._replace(signature="KeyError at a.py:3 in step 6")).action is RESTART
    assert run.fail(bug).action is STOP


def test_a_second_oom_kill_stops_a_run_without_checkpoints_however_long_it_ran():
    killed = Failure(Cause.HOST_OOM, ran=86400, signature="OOM kill")
    assert actions(Run(has_checkpointer=False).until_stopped(killed)) == [RESTART, STOP]


def test_the_budget_for_crashes_is_by_cause_and_spans_jobs():
    hang, run = Failure(Cause.HANG), Run()
    assert actions(Run(ALONE).until_stopped(hang)) == [RESTART] * 3 + [STOP]
    run.until_stopped(Failure(Cause.UNKNOWN))
    assert actions(run.until_stopped(hang)) == [RESTART, RESTART, RESUBMIT, STOP]
    run.save()
    assert run.fail(hang).action is RESTART


def test_max_restarts_takes_the_place_of_the_budget():
    run = Run()
    assert {run.fail(Failure(Cause.HANG), restarts_left=1).action for _ in range(9)} == {RESTART}
    for cause, action in [
        (Cause.NETWORK, RESUBMIT),
        (Cause.UNKNOWN, RESUBMIT),
        (Cause.GPU_OOM, STOP),
    ]:
        assert Run().fail(Failure(cause), restarts_left=0).action is action


def test_an_outage_is_waited_out_in_place_then_in_the_queue_and_given_up_after_six_hours():
    *decisions, last = Run().until_stopped(Failure(Cause.NETWORK, ran=1))
    in_place = decisions[: actions(decisions).index(RESUBMIT)]
    assert in_place[0].delay == 1
    assert 300 <= sum(decision.delay + 1 for decision in in_place) < 460
    queued = [decision.delay for decision in decisions if decision.action is RESUBMIT]
    assert 75 <= queued[0] < queued[-1] <= 900
    assert 6 <= sum(decision.delay + 1 for decision in decisions) / 3600 < 6.3
    assert last.reason.startswith("no progress in 6")
    assert set(actions(Run(ALONE).until_stopped(Failure(Cause.STORAGE))[:-1])) == {RESTART}


def test_jobs_that_meet_one_outage_do_not_all_retry_at_once():
    runs = [Run(name=str(number)) for number in range(20)]
    delays = [[run.fail(Failure(Cause.NETWORK, ran=60)).delay for _ in range(2)][1] for run in runs]
    assert len(set(delays)) == 20


def test_a_gpu_gets_one_restart_and_an_unusable_one_none():
    fault = Failure(Cause.GPU_FAULT, node="n1")
    unusable = fault._replace(is_node_unusable=True)
    assert actions(Run().until_stopped(fault)) == [RESTART, RESUBMIT, RESUBMIT, STOP]
    assert Run().fail(unusable).action is RESUBMIT
    assert Run().fail(unusable, can_replace_node=True).action is RESTART
    alone = Run(ALONE)
    assert [alone.fail(unusable).action for _ in range(4)] == [RESTART] * 3 + [RESUBMIT]


def test_without_visible_checkpoints_a_long_attempt_is_progress_but_a_long_wait_is_not():
    run = Run(has_checkpointer=False)
    for failure in [Failure(Cause.TIME_LIMIT, 60), Failure(Cause.UNKNOWN, 1200)] * 9:
        assert run.fail(failure).action is RESTART
    assert len(run.until_stopped(Failure(Cause.COLLECTIVE_TIMEOUT, 1830))) == 4
    assert len(Run().until_stopped(Failure(Cause.UNKNOWN, 86400))) == 4


@pytest.mark.parametrize("kind", [Kind.RESUBMITTED, Kind.RESTORED])
def test_a_resume_or_a_rollback_by_hand_starts_the_count_anew(kind):
    (run := Run()).until_stopped(Failure(Cause.HANG))
    run.record(kind, Cause.HANG, step=0, by_hand=1)
    assert len(run.until_stopped(Failure(Cause.HANG))) == 4


def test_failures_at_a_restore_roll_back_once_and_then_stop():
    def action(count, checkpoints=3):
        failure = Failure(Cause.USER_ERROR)
        past = RetryHistory([Retry(failure)] * (count - 1), has_rolled_back=count > 3)
        return decide_retry(past, failure, RetryOptions(checkpoints=checkpoints), LIMITS).action

    assert [*map(action, range(1, 6))] == [RESTART, RESTART, RetryAction.ROLL_BACK, RESTART, STOP]
    assert action(3, checkpoints=1) is RESTART


def test_a_record_that_its_owner_has_garbled_breaks_nothing():
    history = make_history((Kind.RESTARTED, {"attributes": {"step": "x", "ran": "y", "node": 3}}))
    assert (
        decide_retry(RetryHistory.of(history, LIMITS), Failure(Cause.HANG), BATCH, LIMITS).action
        is RESTART
    )


FREE = {Cause.PREEMPTED, Cause.EVACUATED, Cause.RESIZED, Cause.STRAGGLER}
FREE |= {Cause.LOSS_SPIKE, Cause.SILENT_CORRUPTION}  # which the workers' own budget limits
SHORT = RetryConfig(first_delay=20, wait_in_place=60, give_up_after=200, long_attempt=100)
failures = st.builds(
    Failure,
    cause=st.sampled_from(Cause),
    ran=st.sampled_from([0, 0.1, 30, 99]),
    is_permanent=st.sampled_from([False, False, False, True]),
    signature=st.sampled_from(["", "a", "b", "c"]),
    node=st.sampled_from(["", "n1", "n2"]),
    is_node_unusable=st.booleans(),
)


def is_scripts(failure):
    return failure.is_permanent or class_of(failure.cause) is FailureClass.SCRIPT


class AnyRun(RuleBasedStateMachine):
    """Whatever has gone before, it goes on after progress, and ends without."""

    @initialize(can_resubmit=st.booleans(), has_checkpointer=st.booleans())
    def start(self, can_resubmit, has_checkpointer):
        options = RetryOptions(can_restart=True, can_resubmit=can_resubmit)
        self.run = Run(options, has_checkpointer=has_checkpointer, limits=SHORT)
        self.has_checkpointer = has_checkpointer

    @rule(failure=failures, can_restart=st.booleans(), restarts_left=st.none() | st.integers(0, 2))
    def fail(self, failure, can_restart, restarts_left):
        decision = self.run.fail(failure, can_restart=can_restart, restarts_left=restarts_left)
        assert can_restart or decision.action is not RESTART
        assert 0 <= decision.delay <= SHORT.max_delay
        assert not (is_scripts(failure) and decision.delay)

    @rule(failure=failures, can_restart=st.booleans())
    def a_run_that_has_made_progress_is_not_stopped(self, failure, can_restart):
        if self.has_checkpointer:
            self.run.save()
        else:
            failure = failure._replace(ran=3600)
        decision = self.run.fail(failure, can_restart=can_restart)
        assert is_scripts(failure) or decision.action is not STOP

    @rule(cycle=st.lists(failures, min_size=1, max_size=4))
    def a_run_that_makes_no_progress_ends(self, cycle):
        """Slurm's own interruptions are free, and so is a time limit that may have seen a save."""
        free = FREE if self.has_checkpointer else {*FREE, Cause.TIME_LIMIT}
        cycle = [failure for failure in cycle if failure.cause not in free]
        run, before = self.run, list(self.run.events)
        ends = {STOP} if run.options.can_resubmit else {STOP, RESUBMIT}
        assert not cycle or any(run.fail(failure).action in ends for failure in cycle * 11)
        run.events = before


TestAnyRun = AnyRun.TestCase
TestAnyRun.settings = settings(max_examples=60, stateful_step_count=20)
