"""Notices in a job's AdminComment, its --signal, and what follows for one without a launcher."""

import json
from signal import SIGTERM, SIGUSR1, SIGUSR2

import pytest
from msgspec.structs import replace
from support import make_history, make_job

from requeue.controller import policy
from requeue.controller.eviction import parse_warning_signal, signal_option
from requeue.controller.policy import ClusterSnapshot, JobAction
from resurge.site.evacuation import outlook
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import ControllerConfig, RetryConfig
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.slurm.model import HOLD_PREFIX, Node, with_notice

SIGNALLED = (Kind.NOTED, {"cause": Cause.EVACUATED, "attributes": {"delay": 60}})


def noticed(cause=Cause.EVACUATED, before="", reason="n1 is evacuated: BIOS", **fields):
    usual = {"state": "RUNNING", "nodes": "n1", "comment": "resurge"}
    admin_comment = with_notice(before, Attempt(7), cause, reason, 100)
    return make_job(admin_comment=admin_comment, **usual | fields)


def decide(job, history, states=("drain",), **config):
    (item,) = ClusterSnapshot([Node("n1", frozenset(states))], 30).work_items([job], {})
    return item, policy.decide(item, history, ControllerConfig(**config), RetryConfig(), 100)


@pytest.mark.parametrize(
    ("line", "script", "expected"),
    [
        ("", "#SBATCH --signal=B:USR1@90\n", (SIGUSR1, 90, True)),
        ("sbatch -N 2 --signal R:12 job.sh", "#SBATCH --signal=B:USR1@90\n", (SIGUSR2, 60, False)),
        ("sbatch job.sh --signal=USR1", "#SBATCH --signal=SIGTERM@5\n", (SIGTERM, 5, False)),
        ("sbatch --wrap timeout --signal=INT 5 train", "", None),
        ("", "true\n#SBATCH --signal=USR1\n", None),
        ("", "#SBATCH --signal=KILL@60\n", None),  # which would cancel the job
        ("", "#SBATCH --signal=USR1@soon\n", None),
    ],
)
def test_the_signal_is_read_as_sbatch_reads_it(line, script, expected):
    assert parse_warning_signal(signal_option(line, script)) == expected


def test_a_notice_keeps_the_rest_of_the_comment():
    first = noticed(before=f"ticket 5 {HOLD_PREFIX}, since GPUs failed").admin_comment
    job = noticed(Cause.GPU_FAULT, first, 'n[1-2]: "lost"\x1b')
    assert job.admin_comment == (
        "ticket 5 [resurge/1 job=7.0 cause=gpu_fault time=100: n(1-2): 'lost'] "
        "resurge: held, since GPUs failed"
    )
    assert job.current_notice.cause is Cause.GPU_FAULT
    assert replace(job, restarts=1).current_notice is None
    job = noticed(before='{"project": 3}')
    assert json.loads(job.admin_comment)["project"] == 3
    assert job.notice.reason == "n1 is evacuated: BIOS"


def test_evacuations_use_up_no_budget():
    def after_many(cause, **config):
        history = make_history(*[(Kind.REQUEUED, {"cause": cause, "attempt": Attempt(6)})] * 9)
        return decide(noticed(cause), history, **config)[1].action.resubmits

    assert after_many(Cause.EVACUATED, max_comebacks=1)
    assert not after_many(Cause.GPU_FAULT)


@pytest.mark.parametrize(
    ("events", "states", "expected"),
    [
        ([], ["drain"], True),
        ([Kind.STARTED], ["drain"], False),
        ([Kind.CANCELLED], ["drain"], False),
        ([Kind.REQUEUED], ["drain"], False),
        ([], ["mixed"], False),
        ([SIGNALLED], ["mixed"], True),
    ],
)
def test_which_running_jobs_are_evicted(events, states, expected):
    history = make_history(*events)
    item, decision = decide(noticed(), history, states)
    assert policy.must_evict(item, history, decision) is expected


@pytest.mark.parametrize(
    ("job", "events", "action"),
    [
        ({"state": "COMPLETED"}, [SIGNALLED], JobAction.RESUBMIT_FROM_ZERO),
        ({"state": "FAILED", "exit_code": 1}, [SIGNALLED], JobAction.RESUBMIT_FROM_ZERO),
        ({"state": "CANCELLED"}, [SIGNALLED], JobAction.STOP),
        ({"state": "COMPLETED"}, [], JobAction.NOTHING),
    ],
)
def test_only_a_job_that_had_its_signal_is_requeued_whatever_its_exit_code(job, events, action):
    assert decide(noticed(**job), make_history(*events))[1].action is action


@pytest.mark.parametrize(
    ("job", "events", "now", "will_leave", "text"),
    [
        ({}, [], 101, True, "the controller requeues it"),
        ({}, [], 999, False, "no controller"),
        ({}, [SIGNALLED], 30, True, "to save"),
        ({"comment": ""}, [], 101, False, "no --comment=resurge"),
        ({"batch": False}, [], 101, False, "interactive"),
        ({"requeueable": False}, [], 101, False, "may not be requeued"),
        ({"state": "SUSPENDED"}, [], 101, False, "suspended"),
        ({"comment": ""}, [Kind.STARTED], 101, True, "asked to save"),
        ({}, [Kind.STARTED], 999, False, "scancel --signal=USR1 7"),
    ],
)
def test_the_admin_learns_which_jobs_will_not_leave(job, events, now, will_leave, text):
    found = outlook(noticed(**job), make_history(*events), ControllerConfig(enabled=True), now)
    assert found[0] is will_leave
    assert text in found[1]
