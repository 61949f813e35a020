import json

import pytest
from support import make_job, reference_data

from ckpt.diagnosis.errors import diagnose
from ckpt.launcher.verdict import NodeEnd, Request, WorkerEnd, explain_signal, judge, signal_request
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt

PEER = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
USR1 = Request(Cause.SIGNAL, "received SIGUSR1")


def node(*workers, drained=None):
    return [
        NodeEnd("n1", [WorkerEnd(rank=rank, **end) for rank, end in enumerate(workers)], drained)
    ]


def test_the_cause_is_the_rank_that_failed_not_the_peers_that_noticed():
    ends = node(
        {"exit_code": 1, "error": PEER, "time": 1},
        {"exit_code": None, "error": "KeyError: 1", "time": 2},
    )
    verdict = judge(ends, [], None)
    assert (verdict.exit_code, verdict.reason) == (1, "rank 1 on n1 failed: KeyError: 1")


def test_a_drain_outranks_the_error_that_the_gpu_caused():
    drained = Request(Cause.GPU_FAULT, "n1 was drained")
    verdict = judge(node({"exit_code": 1, "error": "ValueError"}, drained=drained), [], None)
    assert (verdict.exit_code, verdict.cause) == (75, Cause.GPU_FAULT)


def test_ctrl_c_outranks_an_earlier_request_to_leave():
    end = NodeEnd("n1", [WorkerEnd(rank=0, exit_code=None)], stopped=signal_request(2))
    assert judge([end], [], USR1).exit_code == 130


def test_a_script_that_finishes_although_asked_to_leave_has_finished():
    assert judge(node({"exit_code": 0}), [], USR1).exit_code == 0


@pytest.mark.parametrize("exit_code", [0, 75, -6])
def test_a_rank_that_saved_to_leave_is_interrupted_however_it_exits(exit_code):
    verdict = judge(node({"exit_code": exit_code, "saved_step": 9}), [], USR1)
    assert (verdict.exit_code, verdict.reason) == (75, "received SIGUSR1; saved step 9")


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"state": "RUNNING", "preempt_time": 1000, "end_time": 1030}, Cause.PREEMPTED),
        ({"state": "RUNNING", "end_time": 1120}, Cause.TIME_LIMIT),
        ({"state": "RUNNING", "end_time": 90_000}, Cause.SIGNAL),
        ({"state": "COMPLETING", "reason": "TimeLimit"}, Cause.TIME_LIMIT),
        ({"state": "COMPLETING", "end_time": 1000}, Cause.SIGNAL),
    ],
)
def test_the_jobs_state_says_what_a_signal_meant(job, cause):
    assert explain_signal(USR1, Attempt(7), make_job(**job), now=1000).cause is cause


def test_every_reference_exception_gets_its_cause():
    cases = map(json.loads, reference_data("job_log_cases.jsonl").read_text().splitlines())
    # One worker's exception is all that the launcher diagnoses: not Slurm's lines, nor a whole log.
    cases = [
        case for case in cases if " error: *** " not in case["text"] and "\n" not in case["text"]
    ]
    assert len(cases) > 10
    assert [diagnose(case["text"]).value for case in cases] == [case["cause"] for case in cases]
