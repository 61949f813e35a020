"""The fingerprints that show whether replicas are equal."""

import pytest
import torch
from training import needs_cuda

from ckpt.training.save.replicas import gpu_fingerprint


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_the_gpu_fingerprint_notices_a_changed_value_and_a_moved_one(device):
    values = torch.arange(50_001.0, device=device)
    changed, swapped, tail = values.clone(), values.clone(), values.clone()
    changed[100] += 1
    swapped[[2, 8194]] = values[[8194, 2]]
    tail[-1] = 0
    tensors = values, values.clone(), changed, swapped, tail
    first, *others = (gpu_fingerprint(tensor.view(torch.uint8)) for tensor in tensors)
    assert [torch.equal(first, other) for other in others] == [True, False, False, False]
