"""Parsing the output of squeue and sinfo."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_hooks.slurm.parsing import JOB_COLUMNS, parse_jobs, parse_nodes

SEPARATOR = "|0123456789ab|"
RELEASES = ["22.05", "24.11", "26.05"]
RECORDED_TEXT = 'a|b,"c"\n名前 ²' + os.fsdecode(b"\xff")


def row(*cells):
    return "".join(cell + SEPARATOR for cell in cells) + "\n"


def job_row(**cells):
    return row(*(cells.get(field, "0") for field, _ in JOB_COLUMNS.values()))


def sample(command, release):
    """../samples/record.py makes them."""
    return os.fsdecode(
        (Path(__file__).parents[1] / f"samples/{command}-{release}.txt").read_bytes()
    )


@pytest.mark.parametrize("release", RELEASES)
def test_what_a_real_squeue_printed(release):
    jobs = parse_jobs(sample("squeue", release), "|~|")
    assert [job.handle for job in jobs] == ["1", "2", "3", "4", "5_[0-3]", "6+0", "6+1", "8"]
    failed, killed, running, held, _, _, part, allocation = jobs
    assert (failed.ended, failed.hosts, failed.batch_host) == (True, ["n1", "n2"], "n1")
    assert (failed.exit_code, failed.highest_step_exit_code, killed.exit_code) == (75, 75, 137)
    assert 0 < failed.submit_time <= failed.start_time <= failed.end_time
    assert (running.name, running.comment, running.end_time) == (RECORDED_TEXT, RECORDED_TEXT, 0)
    assert (held.name, held.comment, held.batch_host, held.held_by_user) == ("(null)", "", "", True)
    assert held.dependency == "afterok:3(unfulfilled)"
    assert (part.id, part.heterogeneous, part.node_count) == (7, True, 2)
    assert (allocation.batch, allocation.state) == (False, "CANCELLED")


@pytest.mark.parametrize("release", RELEASES)
def test_what_a_real_sinfo_printed(release):
    nodes = parse_nodes(sample("sinfo", release), "|~|")
    assert [(name, node.states, node.gpus) for name, node in nodes.items()] == [
        ("n1", {"mixed"}, 4),
        ("n2", {"idle"}, 4),
        ("n3", {"idle"}, 4),
        ("n4", {"idle", "drain"}, 4),
    ]
    drained = nodes["n4"]
    assert (drained.fault, drained.comment) == (RECORDED_TEXT, RECORDED_TEXT)
    assert (drained.drained_by_resurge, drained.partitions) == (True, {"main", "urgent"})
    assert drained.reason_time > nodes["n1"].reason_time == 0


@pytest.mark.parametrize(
    ("printed", "code"),
    [("19200", 75), ("75:0", 75), ("9", 137), ("0:9", 137), ("0", 0), ("-2", 0), ("", 0)],
)
def test_exit_codes_in_the_old_form_and_the_new(printed, code):
    assert parse_jobs(job_row(DerivedEC=printed), SEPARATOR)[0].highest_step_exit_code == code


@given(st.text())
def test_any_text_in_a_field_stays_in_it(text):
    jobs = parse_jobs(job_row(WorkDir=text) + job_row(JobID="2"), SEPARATOR)
    assert [(job.id, job.work_dir) for job in jobs] == [(0, text), (2, "0")]


@pytest.mark.parametrize(
    "text",
    [
        "something else\n",
        row("1", "2"),
        job_row(JobID="x"),
        job_row(JobID="٣"),
        job_row(StartTime="²"),
        job_row(EndTime="2026-01-01T00:00:00"),
        job_row(BatchFlag=""),
        job_row(exit_code="1:2:3"),
        job_row() * 2,
    ],
    ids=range(9),
)
def test_output_that_is_not_understood_is_refused(text):
    with pytest.raises(ValueError):
        parse_jobs(text, SEPARATOR)


@pytest.mark.parametrize(
    ("state", "reason", "is_held"),
    [
        ("EXPEDITING", "None", False),
        ("SPECIAL_EXIT", "JobHeldUser", True),
        ("REQUEUE_HOLD", "job requeued in held state", True),
        ("REQUEUE_HOLD", "Resources", False),
        ("PENDING", "launch failed requeued held", True),
        ("PENDING", "JobHeldUser", False),
    ],
)
def test_a_requeued_job_is_pending_whatever_flag_squeue_shows(state, reason, is_held):
    (job,) = parse_jobs(job_row(State=state, Reason=reason, RestartCnt="1"), SEPARATOR)
    assert (job.requeued_from.restarts, job.held_by_requeue) == (0, is_held)


@pytest.mark.parametrize("state", ["STAGE_OUT", "?", "", "FAILED_OVER", "failed"])
def test_an_unknown_job_state_does_not_count_as_ended(state):
    (job,) = parse_jobs(job_row(State=state, RestartCnt="1"), SEPARATOR)
    assert not (job.ended or job.running or job.ended_by_slurm or job.requeued_from)


def test_a_partition_may_be_empty_but_a_host_list_must_be_understood():
    others = "n/a", "none", "Unknown", "(null)", "main", "(null)"
    assert parse_nodes(row("", *others), SEPARATOR) == {}
    with pytest.raises(ValueError):
        parse_nodes(row("n[1-3,...]", *others), SEPARATOR)


@pytest.mark.parametrize(
    ("state", "reason", "out"),
    [
        ("mixed+planned+unheard_of", "none", False),
        ("mixed+drain+planned", "fans", True),
        ("down", "fans", True),
        ("down+not_responding", "Not responding", False),
    ],
)
def test_node_states_and_flags(state, reason, out):
    text = row("n1", state, reason, "Unknown", "(null)", "main", "(null)")
    assert parse_nodes(text, SEPARATOR)["n1"].out_of_service is out


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("(null)", 0),
        ("gpu:8", 8),
        ("gpu:h100:8(S:0-1),shard:h100:64(S:0-1)", 8),
        ("gpu:1g.10gb:7(S:0,1),gpu:2080:3,gpumem:no_consume:80G", 10),
    ],
)
def test_a_nodes_gpus_and_partitions(gres, gpus):
    text = "".join(row("n1", "idle", "none", "", "(null)", name, gres) for name in "ab")
    node = parse_nodes(text, SEPARATOR)["n1"]
    assert (node.gpus, node.partitions, node.comment) == (gpus, {"a", "b"}, "")
