"""The time that a rank waits for slower ranks does not count as its own work."""

import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard

from ckpt.training.heartbeat import comm_wait_timer


def waits_of(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if kind == "buffers" else nn.ReLU())
    if kind == "fsdp":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    waits = comm_wait_timer()
    waits.watch_backward([model.parameters()])
    for step in range(5):
        if step == 2:
            dist.barrier()
            before = waits.total()
        time.sleep(0.3 * dist.get_rank())
        model(torch.ones(2, 4)).sum().backward()
    return waits.total() - before


@pytest.mark.parametrize("kind", ["ddp", "buffers", "fsdp"])
def test_the_wait_for_a_slow_rank_is_not_counted_as_work(kind):
    quick, slow = on_ranks(2, waits_of, kind)
    assert quick - slow > 0.5
