"""When a directory is still another run's."""

import os

import pytest
from support import make_job

from ckpt.runs.identity import Owner, find_owner_job

OWNER = Owner(run="7-a", job=7, uid=os.geteuid(), job_name="gpt", record=None)


@pytest.mark.parametrize(
    ("fields", "newcomer", "returns"),
    [
        ({"state": "PENDING"}, {"id": 9, "name": "gpt"}, True),
        ({"state": "PENDING"}, None, True),  # on a login node
        ({"state": "RUNNING"}, None, True),  # between two starts of its workers
        ({"state": "COMPLETING", "preempt_time": 1}, None, True),
        ({"state": "COMPLETING"}, None, False),
        ({"state": "CANCELLED"}, None, False),
        ({"state": "FAILED"}, None, False),
        ({"state": "RUNNING", "batch": False}, None, False),  # a shell from salloc
        ({"state": "RUNNING", "name": "bert"}, None, False),  # the id has been reused
        ({"state": "RUNNING"}, {"id": 7}, False),
        (
            {"state": "PENDING", "dependency": "singleton(unfulfilled)"},
            {"id": 9, "name": "gpt"},
            False,
        ),
        (
            {"state": "PENDING", "dependency": "singleton(unfulfilled)"},
            {"id": 9, "name": "b"},
            True,
        ),
    ],
)
def test_a_run_keeps_its_directory_while_a_job_of_it_can_go_on(fields, newcomer, returns):
    job = make_job(**{"name": "gpt"} | fields)
    found = find_owner_job(OWNER, [job], newcomer and make_job(**newcomer))
    assert found == (job if returns else None)
