"""Host lists and ranges."""

from hypothesis import given
from hypothesis import strategies as st

from slurm_hooks.core.hostlist import (
    HostList,
    expand,
    expand_ranges,
    format_host_list,
    format_ranges,
)


def test_a_host_list_holds_what_it_expands_to():
    lists = ["n[1-12]", "n[01-12,099-101]", "n1[0-2],n", "r[1-2]n[8-11]", "n[1-2][1-2]", "n[1]-ib"]
    names = {name for text in lists for name in expand(text)}
    for text in lists:
        assert {name for name in names if name in HostList(text)} == set(expand(text))
    assert "n123456789" in HostList("n[1-999999999999]")


@given(st.sets(st.integers(0, 40), min_size=1).map(sorted))
def test_ranges_and_numbers_undo_each_other(tasks):
    assert list(map(int, expand_ranges(format_ranges(tasks)))) == tasks


def test_names_are_joined_with_their_leading_zeros():
    hosts = "login,gpu[08-10,12],n1"
    assert format_host_list(expand(hosts)) == hosts
