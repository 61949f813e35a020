"""Locating a shard of a flattened tensor in the original one."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpt.training.state.tensors import flat_range_chunks


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_the_chunks_of_a_flat_range_hold_its_elements_in_order(shape, data):
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, math.prod(shape))] * 2)))
    tensor, found = torch.arange(math.prod(shape)).view(shape), []
    for offsets, sizes in flat_range_chunks(tuple(shape), start, stop):
        slices = tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
        found += tensor[slices].flatten().tolist()
    assert found == list(range(start, stop))
