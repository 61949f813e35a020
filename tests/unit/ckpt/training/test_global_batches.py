"""GlobalBatches gives any number of ranks the same samples, with the same weights."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt.training.data.global_batches import GlobalBatches, shard_batch
from resurge import ResurgeError


@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 9))
def test_any_number_of_ranks_weighs_every_sample_alike(size, most, ranks):
    by_rank = [shard_batch(list(range(size)), most, rank, ranks) for rank in range(ranks)]
    weights = [0] * size
    for indices, weight in (part for microbatches in by_rank for part in microbatches):
        assert 0 < len(indices) <= most
        for index in indices:
            weights[index] += weight / len(indices) / ranks
    assert len(set(map(len, by_rank))) == 1
    assert weights == pytest.approx([1 / size] * size)


def test_an_epoch_holds_each_sample_once_in_an_order_of_its_own():
    batches = GlobalBatches(12, batch_size=4, micro_batch_size=4)
    first, second = (
        [i for s in steps for i in batches.at(s)[0].indices] for steps in ([0, 1, 2], [3, 4, 5])
    )
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert batches.at(0)[0].indices == first[:4]
    with pytest.raises(ResurgeError, match="batch_size=13 must be a whole number, 1 to 12"):
        GlobalBatches(12, batch_size=13, micro_batch_size=4)
