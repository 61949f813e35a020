import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_hooks.slurm.parsing import JOB_FIELDS, parse_jobs, parse_nodes

SEPARATOR = "|0123456789ab|"


def row(*cells):
    return "".join(cell + SEPARATOR for cell in cells) + "\n"


def job_row(**cells):
    return row(*(cells.get(field, "0") for field in JOB_FIELDS))


@pytest.mark.parametrize(
    ("printed", "code"), [("19200", 75), ("75:0", 75), ("9", 137), ("0:9", 137), ("0", 0)]
)
def test_exit_codes_in_the_old_form_and_the_new(printed, code):
    assert parse_jobs(job_row(DerivedEC=printed), SEPARATOR)[0].highest_step_exit_code == code


@given(st.text())
def test_any_text_in_a_field_stays_in_it(text):
    jobs = parse_jobs(job_row(WorkDir=text) + job_row(JobID="2"), SEPARATOR)
    assert [(job.id, job.work_dir) for job in jobs] == [(0, text), (2, "0")]


@pytest.mark.parametrize("text", ["something else\n", row("1", "2"), job_row(JobID="x")])
def test_output_that_is_not_understood_is_refused(text):
    with pytest.raises(ValueError):
        parse_jobs(text, SEPARATOR)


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
