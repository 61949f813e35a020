"""Any state in any loop ends with the same bits after any interruptions."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from kinds import KINDS, SHARDED_KINDS, STEPS
from ranks import on_ranks
from resuming import LOADERS, Loop, assert_resumes_exactly

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:Sparse")

loops = st.builds(
    Loop,
    accumulation=st.integers(1, 3),
    clears=st.sampled_from(["before", "after", "never"]),
    set_to_none=st.booleans(),
    loader=st.sampled_from([None, *LOADERS]),
    every=st.sampled_from([1, 2, 5]),
)
interruptions = st.lists(
    st.tuples(st.sampled_from(["crash", "usr1"]), st.integers(0, STEPS - 1)),
    min_size=1,
    max_size=3,
).map(lambda drawn: sorted(drawn, key=lambda interruption: interruption[1]))


def mixes(kinds):
    return st.lists(st.sampled_from(list(kinds.values())), min_size=1, max_size=3, unique=True)


def generated(count):
    """Return settings without shrinking, which would take minutes. The examples are small."""
    return settings(
        max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_state(folder, name, caplog):
    assert_resumes_exactly(folder, [KINDS[name]], Loop(accumulation=2))
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []


@pytest.mark.parametrize("clears", ["before", "after", "never"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_each_way_to_clear_gradients(folder, clears, set_to_none):
    kinds = [KINDS["experts_that_take_turns"], KINDS["tied_weights_and_statistics"]]
    assert_resumes_exactly(folder, kinds, Loop(clears=clears, set_to_none=set_to_none))


@pytest.mark.parametrize("loader", LOADERS)
def test_each_kind_of_loader(folder, loader):
    assert_resumes_exactly(folder, [], Loop(loader=loader))


@pytest.mark.parametrize("name", SHARDED_KINDS)
def test_each_kind_of_state_on_two_ranks(folder, name):
    on_ranks(2, assert_resumes_exactly, folder, [SHARDED_KINDS[name]], Loop(accumulation=3))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_fsdp1_gradients_that_the_loop_never_clears_on_two_ranks(folder, accumulation):
    kinds = [kind for name, kind in SHARDED_KINDS.items() if name.startswith("fsdp1")]
    on_ranks(2, assert_resumes_exactly, folder, kinds, Loop(accumulation, clears="never"))


def test_unreduced_fsdp_gradients_delay_a_save_although_another_optimizer_has_stepped(folder):
    kinds = [SHARDED_KINDS["fsdp2_without_sync"], KINDS["two_optimizers_with_different_periods"]]
    on_ranks(2, assert_resumes_exactly, folder, kinds, Loop(accumulation=3), [("usr1", 3)])


def test_partial_gradients_that_the_loop_zeroes_in_place_stay_partial_on_two_ranks(folder):
    kinds = [SHARDED_KINDS["sequence_parallel_with_partial_gradients"]]
    loop = Loop(accumulation=2, clears="before", set_to_none=False)
    on_ranks(2, assert_resumes_exactly, folder, kinds, loop, [("crash", 4), ("crash", 6)])


@generated(60)
@given(kinds=mixes(KINDS), loop=loops, interruptions=interruptions)
def test_generated_runs(tmp_path, kinds, loop, interruptions):
    with tempfile.TemporaryDirectory(dir=tmp_path) as top:
        assert_resumes_exactly(Path(top, "run"), kinds, loop, interruptions)


@generated(8)
@given(kinds=mixes(KINDS), sharded=mixes(SHARDED_KINDS), loop=loops, interruptions=interruptions)
def test_generated_runs_on_two_ranks(tmp_path, kinds, sharded, loop, interruptions):
    with tempfile.TemporaryDirectory(dir=tmp_path) as top:
        on_ranks(2, assert_resumes_exactly, Path(top, "run"), kinds + sharded, loop, interruptions)
