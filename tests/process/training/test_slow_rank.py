"""A slow write and a missing rank, in the Checkpointer's collectives."""

import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

from ckpt.diagnosis.classify import classify
from ckpt.storage import io
from ckpt.training.collectives import CollectiveError, StoreCollectives
from resurge import Checkpointer
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.causes import Cause


def with_one_slow_rank():
    dist.barrier()
    dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=3))
    write_files = io.write_files
    if dist.get_rank() == 1:
        io.write_files = lambda *given: threading.Event().wait(4) or write_files(*given)
    try:
        with Checkpointer("checkpoints", {"state": {"x": torch.ones(9)}}) as checkpointer:
            checkpointer.step()
    finally:
        io.write_files = write_files
    ranks = StoreCollectives()
    if dist.get_rank() == 1:
        return wait_until(Path("gave-up").exists, "rank 0 to give up")
    with pytest.raises(CollectiveError) as absent:
        ranks.run_on_rank0("a call that rank 1 leaves out", lambda: None)
    Path("gave-up").touch()
    return classify(absent.value).cause


def test_a_write_may_outlast_the_groups_timeout_and_an_absent_rank_is_worth_a_retry():
    assert on_ranks(2, with_one_slow_rank)[0] is Cause.COLLECTIVE_TIMEOUT
    assert Path("checkpoints/step_1/manifest.json").exists()
