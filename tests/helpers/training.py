"""Provides a small training run for the Checkpointer's tests, and ways to inspect its result."""

import copy
import io
import random
import threading
from contextlib import contextmanager

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from ckpt.training.save.staging import StagingJob
from resurge import Checkpointer

needs_cuda = pytest.mark.gpu


def build(seed=0, device="cpu"):
    """Seed all RNGs, and return a model, an optimizer and a scheduler."""
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).to(
        device
    )
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 7])
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train(folder, steps, seed=0, device="cpu", **options):
    """Resume or start a run in `folder`, train it up to `steps`, and return its state."""
    state = build(seed, device)
    with Checkpointer(folder, state, **{"every": 2} | options) as checkpointer:
        for _ in range(checkpointer.restore(), steps):
            batch = torch.randn(5, 4, device=device) * random.random() + numpy.random.rand()
            state["optimizer"].zero_grad()
            loss = state["model"](batch).square().mean()
            loss.backward()
            state["optimizer"].step()
            state["schedule"].step()
            checkpointer.step(loss=loss)
    return state


def restored_step(folder, state=None):
    """Restore into `state` without saving anything, and return the step."""
    with (
        pytest.raises(StopIteration) as raised,
        Checkpointer(folder, state or build()) as checkpointer,
    ):
        raise StopIteration(checkpointer.restore())  # exits without the final save
    return raised.value.value


def names(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@contextmanager
def copy_held_back():
    """Block the copier thread until the block ends, or the yielded event is set."""
    gate, finish = threading.Event(), StagingJob.finish
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StagingJob, "finish", lambda staging: gate.wait() and finish(staging))
        try:
            yield gate
        finally:
            gate.set()


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def copy_of(state):
    """Return a deep copy of the state dicts, without the optimizers' parameter groups."""
    trees = {name: getattr(item, "state_dict", lambda i=item: i)() for name, item in state.items()}
    return copy.deepcopy({name: tree.get("state", tree) for name, tree in trees.items()})


def stock_load(checkpoint):
    """Return all of a checkpoint, as DCP's own reader sees it."""
    dcp_to_torch_save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
