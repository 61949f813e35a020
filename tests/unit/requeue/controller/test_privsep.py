"""What root accepts from the child process that runs as a job's owner."""

import msgspec
import pytest
from support import make_job

from requeue.controller.policy import WorkItem
from requeue.controller.privsep import deserves_boost, sanitize
from slurm_hooks.core import payloads
from slurm_hooks.core.events import Event, Kind


def test_what_an_owner_reports_is_bounded_and_cannot_name_a_node():
    fields = {"step": "x", "successor": 2**70, "more": 1}
    event = sanitize(
        Event(node="n1", kind=Kind.DRAINED, reason="\x1b" + "x" * 9999, attributes=fields)
    )
    assert (event.node, event.attributes, event.reason) == (None, {}, "x" * 497 + "...")


@pytest.mark.parametrize(
    ("failed", "successor", "deserved"),
    [
        ("NODE_FAIL", {}, True),
        ("PREEMPTED", {}, False),
        ("NODE_FAIL", {"id": 8, "command": "/.resurge/7-1/after-7.0/script/job.sh"}, True),
        ("NODE_FAIL", {"id": 8}, False),
        ("NODE_FAIL", {"node_count": 2}, False),
        ("NODE_FAIL", {"uid": 12345}, False),
        ("NODE_FAIL", {"handle": "8_[0-999]"}, False),
    ],
)
def test_an_owner_cannot_get_an_undeserved_boost(failed, successor, deserved):
    waiting = make_job(state="PENDING", **successor)
    assert deserves_boost(WorkItem(make_job(state=failed)), waiting) is deserved


def test_just_these_fields_reach_the_ledger():
    names = {
        field.encode_name
        for payload in payloads.Payload.__subclasses__()
        for field in msgspec.structs.fields(payload)
    }

    def passing(value):
        event = Event(kind=Kind.STARTED, reason="", attributes=dict.fromkeys(names, value))
        return set(sanitize(event).attributes)

    assert passing("text") == {"name", "node"}
    assert passing(1) == {
        *("by_hand", "delay", "gpus", "mfu", "noticed", "ranks", "reached", "save_cost"),
        *("saving", "seconds", "since", "spare_gpus", "step", "stepped", "successor"),
    }
