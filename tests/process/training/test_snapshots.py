"""Staging: the copy that runs behind the next step, and the buffers that it goes to."""

import os

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import (
    assert_identical,
    copy_held_back,
    copy_of,
    names,
    needs_cuda,
    restored_step,
    stock_load,
)

from ckpt import ipc
from ckpt.storage import memory_limit
from ckpt.storage.directory import read_manifest
from ckpt.storage.snapshot import SnapshotBuffer
from ckpt.training.save import staging
from ckpt.training.save.staging import StagingJob
from resurge import Checkpointer

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def large_state(device="cpu"):
    """Return enough state for a deferred copy, with three kinds that no optimizer changes."""
    torch.manual_seed(0)
    layers = nn.Embedding(64, 1024, max_norm=1), nn.Linear(1024, 1024), nn.BatchNorm1d(1024)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    return {"model": model, "optimizer": optimizer, "ema": {"x": torch.zeros(9, device=device)}}


def forward_and_backward(state):
    state["optimizer"].zero_grad()
    state["model"](torch.arange(64, device=state["ema"]["x"].device)).pow(3).mean().backward()
    state["ema"]["x"] += 1


def train_a_step(state):
    forward_and_backward(state)
    state["optimizer"].step()


@on_each_device
def test_a_slow_copy_blocks_the_optimizer_and_nothing_else(folder, device, monkeypatch):
    state, await_copy = large_state(device), StagingJob.await_copy
    with Checkpointer(folder, state, every=1) as checkpointer, copy_held_back() as gate:
        train_a_step(state)
        expected = copy_of(state)
        checkpointer.step()
        forward_and_backward(state)
        assert not (folder / "step_1/manifest.json").exists()
        monkeypatch.setattr(StagingJob, "await_copy", lambda self: (gate.set(), await_copy(self)))
        state["optimizer"].step()
        assert gate.is_set()
        checkpointer.step()
    with Checkpointer(folder, loaded := large_state(device)) as checkpointer:
        checkpointer.restore("step_1")
    assert_identical(copy_of(loaded), expected)


@pytest.mark.parametrize("through", ["no_grad", "data"])
def test_a_change_during_the_copy_drops_the_snapshot_and_later_copies_block(
    folder, through, caplog
):
    state = large_state()
    weight = state["model"][1].weight
    with Checkpointer(folder, state, every=1) as checkpointer:
        for _ in range(2):
            train_a_step(state)
            expected = weight.detach().clone()
            with copy_held_back(), torch.no_grad():
                checkpointer.step()
                (weight.data if through == "data" else weight).mul_(2)
        checkpointer.step()
    assert "model.1.weight changed outside an optimizer's step" in caplog.text
    assert names(folder) == ["step_2", "step_3"]
    assert_identical(stock_load(folder / "step_2")["model"]["1.weight"], expected)


def test_blocking_serves_a_loop_that_changes_weights_itself(folder):
    state = large_state()
    with Checkpointer(folder, state, every=1, blocking=True) as checkpointer:
        expected = state["model"][1].weight.detach().clone()
        with copy_held_back():
            checkpointer.step()
            state["model"][1].weight.data.zero_()
        checkpointer.step()
    assert_identical(stock_load(folder / "step_1")["model"]["1.weight"], expected)


def save_beside_barriers(folder):
    state = large_state()
    with Checkpointer(folder, state, every=1) as checkpointer:
        for _ in range(8):
            checkpointer.step()
            for _ in range(20):
                dist.barrier()


def test_saves_back_to_back_do_not_disturb_the_scripts_collectives(folder):
    on_ranks(2, save_beside_barriers, folder)
    assert names(folder) == ["step_6", "step_7", "step_8"]
    # What both ranks hold is stored once.
    assert read_manifest(folder / "step_8").size < 1.2 * (1024 + 64) * 1024 * 4


def drift_apart(folder, device):
    state = large_state(device)
    weight = state["model"][1].weight
    with Checkpointer(folder, state, every=1, keep=9) as checkpointer:
        if checkpointer.restore():
            return weight[5, 7].item()
        checkpointer.step()
        checkpointer.wait()
        weight.data[5, 7] = dist.get_rank()
        checkpointer.step()
        checkpointer.wait()
        return weight[5, 7].item()


@on_each_device
def test_replicas_that_drift_apart_in_one_value_are_each_saved(folder, device):
    on_ranks(2, drift_apart, folder, device)
    assert on_ranks(2, drift_apart, folder, device) == [0, 1]


def test_a_frozen_tensor_is_linked_until_it_changes_and_survives_pruning(folder):
    model = nn.Linear(1024, 1024).requires_grad_(False)
    with Checkpointer(folder, {"model": model}, every=1, keep=2) as checkpointer:
        for change in (0, 0, 1, 0, 0, 0):
            model.weight.data[500, 3] += change
            checkpointer.step()
            checkpointer.wait()
            links = (folder / names(folder)[-1] / "__0_0.distcp").stat().st_nlink
            assert links == (1 if change or len(names(folder)) == 1 else 2)
    restored_step(folder, {"model": (loaded := nn.Linear(1024, 1024))})
    assert_identical(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("spare_mib", "warning"),
    [(30, "one snapshot in memory instead of two"), (1, "in a file under")],
)
def test_too_little_memory_falls_back_and_warns_once(
    folder, monkeypatch, caplog, spare_mib, warning
):
    lent = [SnapshotBuffer(), SnapshotBuffer()]
    monkeypatch.setattr(ipc, "node_buffers", lambda: lent)
    monkeypatch.setattr(memory_limit, "snapshot_budget", lambda *_: spare_mib << 20)
    state = large_state()
    with Checkpointer(folder, state, every=1) as checkpointer:
        for _ in range(3):
            train_a_step(state)
            checkpointer.step()
        assert sum(os.fstat(buffer.descriptor).st_size for buffer in lent) < spare_mib << 20
    assert caplog.text.count(warning) == 1
    restored_step(folder, loaded := large_state())
    assert_identical(copy_of(loaded), copy_of(state))


@needs_cuda
def test_the_buffer_is_pinned_and_step_does_not_wait_for_the_gpu(folder, monkeypatch):
    state, pinned, pin = large_state("cuda"), [], staging.pin
    monkeypatch.setattr(staging, "pin", lambda *where: pinned.append(pin(*where)) or pinned[-1])
    with Checkpointer(folder, state, every=1) as checkpointer:
        for _ in range(3):
            train_a_step(state)
            checkpointer.wait()
            torch.cuda._sleep(1 << 31)
            busy = torch.cuda.current_stream().record_event()
            checkpointer.step(state["ema"]["x"].sum())
        assert not busy.query()
    assert pinned and all(pinned)
