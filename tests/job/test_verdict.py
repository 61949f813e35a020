"""The launcher's pure decisions: the verdict, the restart, and the deadline."""

import math

import pytest
from support import make_history, make_job

from ckpt.launcher.deadline import explain_signal, seconds_to_leave, time_to_save
from ckpt.launcher.ladder import final_verdict
from ckpt.launcher.messages import Failure, Status, WorkerState
from ckpt.launcher.options import Endpoint
from ckpt.launcher.verdict import Scope, interrupted, judge, signal_request, signalled
from ckpt.training.slot import Activity
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, Kind

PEER = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
USR1 = signalled(signal_request(10))


def node(*workers):
    states = [WorkerState(rank, **fields) for rank, fields in enumerate(workers)]
    return [Status(id=1, node="n1", unit="n1", venue=Endpoint("", 0), workers=states)]


def test_the_cause_is_the_rank_that_failed_not_the_peers_that_noticed():
    ends = node(
        {"exit_code": 1, "failure": Failure(1, PEER)}, {"failure": Failure(2, "KeyError: 1")}
    )
    verdict = judge(ends, [], None, None)
    assert (verdict.exit_code, verdict.reason) == (1, "rank 1 on n1 failed: KeyError: 1")


def test_a_drain_outranks_the_error_that_the_gpu_caused():
    drained = interrupted(Cause.GPU_FAULT, "n1 was drained", Scope.NODES)
    verdict = judge(node({"exit_code": 1, "failure": Failure(1, "ValueError")}), [], drained, None)
    assert (verdict.exit_code, verdict.cause) == (75, Cause.GPU_FAULT)


def test_growing_excuses_no_failure():
    growing = interrupted(Cause.RESIZED, "growing", Scope.NODES)
    ends = node({"exit_code": 1, "failure": Failure(1, "ValueError")})
    assert judge(ends, [], growing, None).cause is Cause.USER_ERROR


def test_ctrl_c_outranks_a_lost_node():
    assert judge(node({}), node({}), signalled(signal_request(2)), None).exit_code == 130


def test_a_script_that_finishes_although_asked_to_leave_has_finished():
    assert judge(node({"exit_code": 0, "signal": 10}), [], USR1, None).exit_code == 0
    assert judge(node({"exit_code": 0, "activity": Activity.CLOSED}), [], USR1, None).exit_code == 0


def test_the_peers_that_a_halt_takes_away_do_not_hide_a_hang():
    hang = interrupted(Cause.HANG, "rank 1 hangs", Scope.WORKERS)
    assert judge(node({"failure": Failure(1, PEER)}), [], None, hang) == hang


@pytest.mark.parametrize("exit_code", [0, 75, -6])
def test_a_rank_that_saved_to_leave_is_interrupted_however_it_exits(exit_code):
    ends = node({"exit_code": exit_code, "activity": Activity.LEFT, "step": 9})
    verdict = judge(ends, [], USR1, None)
    assert (verdict.exit_code, verdict.reason) == (75, "received SIGUSR1; saved step 9")


def restarts(verdict, *events, **changes):
    facts = {"has_nodes": True, "restarts_left": None, "can_come_back": False} | changes
    return final_verdict(verdict, make_history(*events), **facts) is None


def restarted(cause, kind=Kind.RESTARTED, attempt=Attempt(7), **figures):  # noqa: B008
    return kind, {"cause": cause, "attempt": attempt, "figures": {"step": 0} | figures}


def test_the_budget_is_by_cause_and_spans_jobs():
    hang = interrupted(Cause.HANG, "", Scope.WORKERS)
    earlier = [restarted(Cause.HANG, attempt=Attempt(6)), restarted(Cause.HANG, Kind.REQUEUED)]
    assert restarts(hang, *earlier, *[restarted(Cause.NETWORK)] * 3)
    assert not restarts(hang, *earlier, can_come_back=True)  # the last try is another job's
    assert not restarts(hang, *earlier, restarted(Cause.HANG))
    assert restarts(hang, *earlier * 2, (Kind.SAVED, {"figures": {"step": 1}}))
    assert restarts(interrupted(Cause.RESIZED, "", Scope.NODES), *[restarted(Cause.RESIZED)] * 9)


def test_what_is_never_restarted_in_place():
    lost = interrupted(Cause.NODE_FAILURE, "", Scope.NODES)
    assert restarts(lost, restarts_left=0)
    assert not restarts(lost, has_nodes=False)
    assert not restarts(USR1, restarts_left=9)


def test_an_exception_is_tried_again_once_and_only_with_a_checkpointer():
    def failed(activity, step):
        failure = Failure(1, "KeyError: 1", origin="KeyError at a.py:3")
        ends = node({"exit_code": 1, "failure": failure, "activity": activity, "step": step})
        return judge(ends, [], None, None)

    first = failed(Activity.CLOSED, 4)
    before = restarted(Cause.USER_ERROR, attempt=Attempt(6), exception=first.exception)
    assert restarts(first)
    assert not restarts(first, before, restarts_left=9)
    assert restarts(failed(Activity.CLOSED, 5), before)
    assert not restarts(failed(Activity.UNKNOWN, 0))


@pytest.mark.parametrize(
    ("job", "cause", "seconds"),
    [
        ({"state": "RUNNING", "preempt_time": 1000, "end_time": 1600}, Cause.PREEMPTED, 504),
        ({"state": "RUNNING", "end_time": 1120}, Cause.TIME_LIMIT, 120),
        ({"state": "RUNNING", "end_time": 90_000}, Cause.SIGNAL, 300),
        ({"state": "COMPLETING", "reason": "TimeLimit"}, Cause.TIME_LIMIT, 24),
        ({"state": "COMPLETING", "end_time": 1000}, Cause.SIGNAL, 24),
    ],
)
def test_the_jobs_state_says_what_a_signal_meant_and_how_long_there_is(job, cause, seconds):
    assert explain_signal(USR1, Attempt(7), make_job(**job), now=1000).cause is cause
    assert seconds_to_leave(make_job(**job), 30, 1000, None) == pytest.approx(seconds)
    assert seconds_to_leave(make_job(**job), 30, 1000, 100) == pytest.approx(min(seconds, 100))


def test_the_last_save_leaves_room_for_two_steps_but_takes_no_more_than_a_quarter():
    assert time_to_save(make_job(start_time=0, end_time=10_000), longest_step=90) == 9700
    assert time_to_save(make_job(start_time=0, end_time=60), longest_step=1) == 45
    assert time_to_save(None, longest_step=1) == math.inf
