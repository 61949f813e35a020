"""The choice between resubmitting, requeueing and leaving a job alone."""

import pytest
from support import make_history, make_job

from requeue.resubmit.resume import ResumeMethod, choose_resume_method
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Attempt, Kind

INTERRUPTED = (Kind.INTERRUPTED, {"cause": Cause.SIGNAL})


@pytest.mark.parametrize(
    ("job", "has_submission", "method"),
    [
        (make_job(), True, ResumeMethod.RESUBMIT),
        (None, True, ResumeMethod.RESUBMIT),
        (make_job(), False, ResumeMethod.REQUEUE),
        (None, False, ResumeMethod.IMPOSSIBLE),
        (make_job(requeueable=False), False, ResumeMethod.IMPOSSIBLE),
        (make_job(batch=False), False, ResumeMethod.IMPOSSIBLE),
        (make_job(heterogeneous=True), True, ResumeMethod.IMPOSSIBLE),
        (make_job(state="COMPLETING"), True, ResumeMethod.NONE_NEEDED),
        (
            make_job(state="COMPLETING", preempt_time=10, end_time=15),
            True,
            ResumeMethod.NONE_NEEDED,
        ),
        (make_job(state="COMPLETING", preempt_time=10, end_time=10), True, ResumeMethod.RESUBMIT),
        (make_job(state="COMPLETING", reason="TimeLimit"), True, ResumeMethod.RESUBMIT),
    ],
)
def test_the_method_for_an_interrupted_attempt(job, has_submission, method):
    assert (
        choose_resume_method(Attempt(7), job, make_history(INTERRUPTED), has_submission)[0]
        is method
    )
