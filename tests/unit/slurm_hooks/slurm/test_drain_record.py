"""The drain record in a node's Comment."""

from unittest.mock import patch

import pytest

from slurm_hooks.core.findings import Remedy
from slurm_hooks.core.log import log
from slurm_hooks.slurm.model import DrainRecord, parse_drain_record, with_drain_record


def test_the_record_shares_the_comment_with_an_admins_text():
    record = DrainRecord(faults=2, tried=Remedy.RESET, job_signature="00123456", attempt="7.0")
    comment = with_drain_record(with_drain_record("rack 4 [top]", DrainRecord(faults=1)), record)
    assert (parse_drain_record(comment), with_drain_record(comment, None)) == (
        record,
        "rack 4 [top]",
    )


def test_the_stored_field_names_stay():
    comment = "[resurge/1 drained=1 drill=2 mild=1 evicted=3 work=ab attempt=7.0]"
    record = parse_drain_record(comment)
    assert (record.drill_until, record.jobs_may_finish, record.evicted_at) == (2, 1, 3)
    assert (record.job_signature, with_drain_record("", record)) == ("ab", comment)


@pytest.mark.parametrize("comment", ["[resurge/1 faults=many]", "[resurge/2 x=1]", "[resurge/1 fa"])
def test_an_unreadable_record_is_ignored_and_logged_once(comment):
    with patch.object(log, "error") as error:
        assert [parse_drain_record(comment), parse_drain_record(comment)] == [None, None]
        assert parse_drain_record("rack 4") is None
    assert error.call_count == 1
