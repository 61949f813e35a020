"""Attributing the end of a generation to one cause."""

import pytest

from ckpt.ipc import WorkerActivity
from ckpt.launcher.attribution import (
    Scope,
    attribute_failure,
    blame_cuda_startup,
    interrupted,
    signal_request,
    signalled,
)
from ckpt.launcher.options import Endpoint
from ckpt.launcher.protocol import AgentStatus, WorkerFailure, WorkerState
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.payloads import Progress

PEER = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
USR1 = signalled(signal_request(10))


def node(*workers):
    states = [WorkerState(rank, **fields) for rank, fields in enumerate(workers)]
    return [
        AgentStatus(id=1, node="n1", node_id="n1", master_endpoint=Endpoint("", 0), workers=states)
    ]


def test_the_cause_is_the_rank_that_failed_not_the_peers_that_noticed():
    agents = node(
        {"exit_code": 1, "failure": WorkerFailure(1, PEER)},
        {"failure": WorkerFailure(2, "KeyError: 1")},
    )
    result = attribute_failure(agents, [], None, None)
    assert (result.exit_code, result.reason) == (1, "rank 1 on n1 failed: KeyError: 1")


def test_a_drain_outranks_the_error_that_the_gpu_caused():
    drained = interrupted(Cause.GPU_FAULT, "n1 was drained", Scope.NODES)
    result = attribute_failure(
        node({"exit_code": 1, "failure": WorkerFailure(1, "ValueError")}), [], drained, None
    )
    assert (result.exit_code, result.cause) == (75, Cause.GPU_FAULT)


def test_growing_excuses_no_failure():
    growing = interrupted(Cause.RESIZED, "growing", Scope.NODES)
    agents = node({"exit_code": 1, "failure": WorkerFailure(1, "ValueError")})
    assert attribute_failure(agents, [], growing, None).cause is Cause.USER_ERROR


def test_ctrl_c_outranks_a_lost_node():
    assert (
        attribute_failure(node({}), node({}), signalled(signal_request(2)), None).exit_code == 130
    )


def test_a_script_that_finishes_although_asked_to_exit_has_finished():
    assert attribute_failure(node({"exit_code": 0, "signal": 10}), [], USR1, None).exit_code == 0
    assert (
        attribute_failure(
            node({"exit_code": 0, "activity": WorkerActivity.CLOSED}), [], USR1, None
        ).exit_code
        == 0
    )


def test_the_peers_lost_by_killing_the_workers_do_not_hide_a_hang():
    hang = interrupted(Cause.HANG, "rank 1 hangs", Scope.WORKERS)
    assert attribute_failure(node({"failure": WorkerFailure(1, PEER)}), [], None, hang) == hang


@pytest.mark.parametrize("exit_code", [0, 75, -6])
def test_a_rank_that_saved_on_request_is_interrupted_however_it_exits(exit_code):
    agents = node({"exit_code": exit_code, "activity": WorkerActivity.EXITING, "step": 9})
    result = attribute_failure(agents, [], USR1, None)
    assert (result.exit_code, result.reason) == (75, "received SIGUSR1; saved step 9")


def test_an_nvlink_error_is_secondary_to_a_peers_death_and_a_fault_by_itself():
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
    agents = node({"exit_code": 1, "failure": WorkerFailure(1, f"RuntimeError: {error}")})
    result = attribute_failure(agents, [], None, None)
    result = blame_cuda_startup(result, has_worked=has_worked, may_have_gpus=may_have_gpus)
    expected = (Cause.GPU_FAULT, 75, True) if is_the_nodes else (Cause.USER_ERROR, 1, False)
    assert (result.cause, result.exit_code, result.is_node_unusable) == expected


def test_a_wrong_device_after_some_steps_is_the_scripts_error():
    agents = node(
        {"exit_code": 1, "failure": WorkerFailure(1, "CUDA error: invalid device ordinal")}
    )
    result = attribute_failure(agents, [], None, None)._replace(payloads=[Progress(reached=9)])
    assert blame_cuda_startup(result, has_worked=True, may_have_gpus=True) == result


def test_ctrl_c_on_one_node_of_several_is_no_error_of_the_script():
    assert not signalled(signal_request(2), Scope.NODES).failure.is_permanent
    assert signalled(signal_request(2)).failure.is_permanent


def test_an_exception_can_be_recognised_again_only_with_a_checkpointer():
    def signature(activity):
        failure = WorkerFailure(1, "KeyError: 1", "Traceback", origin="KeyError at a.py:3")
        agents = node({"exit_code": 1, "failure": failure, "activity": activity, "step": 4})
        return attribute_failure(agents, [], None, None).failure.signature

    assert signature(WorkerActivity.CLOSED) == "KeyError at a.py:3 in step 5"
    assert not signature(WorkerActivity.UNKNOWN)
