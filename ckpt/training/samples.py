"""A few elements from the diagonal of each of many tensors, which show a write to `.data`."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy
import torch

from ckpt.training.shards import Shape

_COUNT = 8


def sample(tensors: Sequence[torch.Tensor], sizes: Sequence[Shape]) -> torch.Tensor:
    """A row of bytes for each. They have one type and one device, and none is empty."""
    steps = list(map(_diagonal_step, sizes, map(torch.Tensor.stride, tensors)))
    if not tensors[0].is_cpu:
        rows = [t.as_strided((_COUNT,), (step,)) for t, step in zip(tensors, steps, strict=True)]
        return torch.cat(rows).view(torch.uint8).view(len(rows), -1)
    # By address, in one call: a view of each would take a third of the stall in step().
    width = tensors[0].element_size()
    starts = numpy.array(list(map(torch.Tensor.data_ptr, tensors)))
    elements = starts[:, None] + numpy.outer(steps, numpy.arange(_COUNT) * width)
    low, high = int(elements.min()), int(elements.max()) + width
    interface = {"version": 3, "data": (low, True), "shape": (high - low,), "typestr": "|u1"}
    memory = numpy.asarray(SimpleNamespace(__array_interface__=interface))
    found = memory[elements[..., None] + (numpy.arange(width) - low)]
    return torch.from_numpy(found.reshape(len(tensors), -1))


@functools.lru_cache(4096)
def _diagonal_step(sizes: Shape, strides: Shape) -> int:
    pairs = zip(sizes, strides, strict=True)
    return sum((size - 1) // (_COUNT - 1) * stride for size, stride in pairs)
