"""The launcher's pure decisions: the verdict and the deadline."""

import math

import pytest
from support import make_job

from ckpt.ipc import WorkerPhase
from ckpt.launcher.attribution import (
    Scope,
    attribute_failure,
    blame_cuda_startup,
    interrupted,
    signal_request,
    signalled,
)
from ckpt.launcher.options import Endpoint
from ckpt.launcher.preemption import explain_signal, seconds_to_exit, time_to_save
from ckpt.launcher.protocol import AgentStatus, WorkerFailure, WorkerState
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt
from slurm_hooks.core.payloads import (
    Progress,
)

PEER = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
USR1 = signalled(signal_request(10))


def node(*workers):
    states = [WorkerState(rank, **fields) for rank, fields in enumerate(workers)]
    return [AgentStatus(id=1, node="n1", unit="n1", venue=Endpoint("", 0), workers=states)]


def test_the_cause_is_the_rank_that_failed_not_the_peers_that_noticed():
    ends = node(
        {"exit_code": 1, "failure": WorkerFailure(1, PEER)},
        {"failure": WorkerFailure(2, "KeyError: 1")},
    )
    verdict = attribute_failure(ends, [], None, None)
    assert (verdict.exit_code, verdict.reason) == (1, "rank 1 on n1 failed: KeyError: 1")


def test_a_drain_outranks_the_error_that_the_gpu_caused():
    drained = interrupted(Cause.GPU_FAULT, "n1 was drained", Scope.NODES)
    verdict = attribute_failure(
        node({"exit_code": 1, "failure": WorkerFailure(1, "ValueError")}), [], drained, None
    )
    assert (verdict.exit_code, verdict.cause) == (75, Cause.GPU_FAULT)


def test_growing_excuses_no_failure():
    growing = interrupted(Cause.RESIZED, "growing", Scope.NODES)
    ends = node({"exit_code": 1, "failure": WorkerFailure(1, "ValueError")})
    assert attribute_failure(ends, [], growing, None).cause is Cause.USER_ERROR


def test_ctrl_c_outranks_a_lost_node():
    assert (
        attribute_failure(node({}), node({}), signalled(signal_request(2)), None).exit_code == 130
    )


def test_a_script_that_finishes_although_asked_to_leave_has_finished():
    assert attribute_failure(node({"exit_code": 0, "signal": 10}), [], USR1, None).exit_code == 0
    assert (
        attribute_failure(
            node({"exit_code": 0, "activity": WorkerPhase.CLOSED}), [], USR1, None
        ).exit_code
        == 0
    )


def test_the_peers_that_a_halt_takes_away_do_not_hide_a_hang():
    hang = interrupted(Cause.HANG, "rank 1 hangs", Scope.WORKERS)
    assert attribute_failure(node({"failure": WorkerFailure(1, PEER)}), [], None, hang) == hang


@pytest.mark.parametrize("exit_code", [0, 75, -6])
def test_a_rank_that_saved_to_leave_is_interrupted_however_it_exits(exit_code):
    ends = node({"exit_code": exit_code, "activity": WorkerPhase.LEFT, "step": 9})
    verdict = attribute_failure(ends, [], USR1, None)
    assert (verdict.exit_code, verdict.reason) == (75, "received SIGUSR1; saved step 9")


def test_an_nvlink_error_is_an_echo_of_a_neighbours_death_and_a_fault_by_itself():
    error = "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
    neighbour = {"exit_code": 1, "failure": WorkerFailure(1, error)}
    killed = attribute_failure(
        node(neighbour, {"exit_code": -9, "failure": WorkerFailure(2)}), [], None, None
    )
    assert killed.reason == "rank 1 on n1 was killed by SIGKILL"
    alone = attribute_failure(node({"failure": WorkerFailure(0, PEER)}, neighbour), [], None, None)
    assert (alone.cause, alone.is_secondary) == (Cause.GPU_FAULT, True)


@pytest.mark.parametrize(
    ("error", "has_worked", "may_have_gpus", "is_the_nodes"),
    [
        ("CUDA error: invalid device ordinal", True, True, True),
        ("CUDA error: invalid device ordinal", False, True, False),
        ("No CUDA GPUs are available", False, True, True),
        ("No CUDA GPUs are available", False, False, False),
        ("CUDA error: device-side assert triggered", True, True, False),
    ],
)
def test_cuda_that_does_not_start_where_it_should_is_the_nodes_fault(
    error, has_worked, may_have_gpus, is_the_nodes
):
    ends = node({"exit_code": 1, "failure": WorkerFailure(1, f"RuntimeError: {error}")})
    verdict = attribute_failure(ends, [], None, None)
    verdict = blame_cuda_startup(verdict, has_worked=has_worked, may_have_gpus=may_have_gpus)
    expected = (Cause.GPU_FAULT, 75, True) if is_the_nodes else (Cause.USER_ERROR, 1, False)
    assert (verdict.cause, verdict.exit_code, verdict.is_node_unusable) == expected


def test_a_wrong_device_after_some_steps_is_the_scripts_error():
    ends = node({"exit_code": 1, "failure": WorkerFailure(1, "CUDA error: invalid device ordinal")})
    verdict = attribute_failure(ends, [], None, None)._replace(payloads=[Progress(reached=9)])
    assert blame_cuda_startup(verdict, has_worked=True, may_have_gpus=True) == verdict


def test_ctrl_c_on_one_node_of_several_is_no_error_of_the_script():
    assert not signalled(signal_request(2), Scope.NODES).failure.is_permanent
    assert signalled(signal_request(2)).failure.is_permanent


def test_an_exception_can_be_recognised_again_only_with_a_checkpointer():
    def signature(activity):
        failure = WorkerFailure(1, "KeyError: 1", "Traceback", origin="KeyError at a.py:3")
        ends = node({"exit_code": 1, "failure": failure, "activity": activity, "step": 4})
        return attribute_failure(ends, [], None, None).failure.signature

    assert signature(WorkerPhase.CLOSED) == "KeyError at a.py:3 in step 5"
    assert not signature(WorkerPhase.UNKNOWN)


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
    assert seconds_to_exit(make_job(**job), 30, 1000, None) == pytest.approx(seconds)
    assert seconds_to_exit(make_job(**job), 30, 1000, 100) == pytest.approx(min(seconds, 100))


def test_the_last_save_leaves_room_for_two_steps_but_takes_no_more_than_a_quarter():
    assert time_to_save(make_job(start_time=0, end_time=10_000), longest_step=90) == 9700
    assert time_to_save(make_job(start_time=0, end_time=60), longest_step=1) == 45
    assert time_to_save(None, longest_step=1) == math.inf
