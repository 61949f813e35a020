"""Saving from a GPU: a simulated one everywhere, and a real one where there is one."""

import math
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from cuda_stand_in import Event, SimulatedGpu
from kinds import KINDS
from ranks import on_ranks
from resuming import Loop, assert_resumes_exactly
from torch import nn
from training import assert_identical, copy_held_back, copy_of, names, needs_cuda, stock_load

from ckpt import ipc
from ckpt.storage.snapshot import SnapshotBuffer
from ckpt.training.save import saver, staging
from resurge import Checkpointer, ResurgeError
from resurge.site.run_watcher import wait_until


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu(monkeypatch)


def large_state(device="cpu", seed=0, wrap=lambda model: model, **options):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **options)
    return {"model": model, "optimizer": optimizer}


def train_a_step(state):
    model, optimizer = state.values()
    optimizer.zero_grad()
    batch = torch.randn(4, 1024, device=next(model.parameters()).device)
    (loss := model(batch).pow(3).mean()).backward()
    optimizer.step()
    return loss


def restored(folder, name, state):
    """Restore the named checkpoint into `state`, and return a copy of that."""
    with Checkpointer(folder, state) as checkpointer:
        checkpointer.restore(name)
    return copy_of(state)


def save_each_step(folder):
    gpu = SimulatedGpu(patch := pytest.MonkeyPatch())
    wrap = nn.parallel.DistributedDataParallel
    state, expected = large_state(wrap=wrap), {}
    ipc.own_status_block().pid = 1  # as under a launcher, so that collectives are timed
    with Checkpointer(folder, state, every=3, keep=9) as checkpointer:
        gpu.waits.clear()  # the constructor may wait
        for step in range(1, 11):
            loss = train_a_step(state)
            expected[f"step_{step}"] = copy_of(state)
            checkpointer.step(loss)
        assert threading.main_thread() not in gpu.waits + gpu.pinned_by
    assert (gpu.used, len(gpu.streams), gpu.pinned) == ({3}, 1, {})
    for name in ("step_3", "step_6", "step_9", "step_10"):
        assert_identical(restored(folder, name, large_state(seed=1, wrap=wrap)), expected[name])
    patch.undo()


@pytest.mark.parametrize("ranks", [1, 2])
def test_saves_use_one_side_stream_of_the_states_gpu_and_never_wait_in_step(folder, ranks):
    on_ranks(ranks, save_each_step, folder)


def test_the_stand_in_shows_a_missing_synchronization(folder, gpu, monkeypatch):
    monkeypatch.setattr(staging.StagingJob, "_await_gpus", lambda _: None)
    state = large_state()
    with Checkpointer(folder, state, every=1) as checkpointer:
        train_a_step(state)
        checkpointer.step()
        checkpointer._saver.wait_for_save()
        assert names(folder) == []


def test_mixed_state_resumes_exactly(folder, gpu):
    kinds = [
        "two_optimizers_with_different_periods",
        "views_made_in_mid_run",
        "wrappers_of_two_tensors",
    ]
    assert_resumes_exactly(folder, [KINDS[name] for name in kinds], Loop(loader="shuffled"))
    assert gpu.used == {3}


def test_the_rng_state_of_the_states_gpu_is_restored(folder, gpu):
    Checkpointer(folder, large_state()).close()
    saved = gpu.rng_states.pop(3)
    restored(folder, "step_0", large_state())
    assert_identical(gpu.rng_states, {3: saved})


def test_no_collective_is_needed_to_make_a_checkpointer(folder):
    on_ranks(2, make_without_collectives, folder)
    assert names(folder) == ["step_0"]


def make_without_collectives(folder):
    """Under NCCL one would go through cuda:0 on every rank of a script without `set_device`."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    Checkpointer(folder, {}).close()
    assert dist.group.WORLD._get_sequence_number_for_group() == before


def test_both_buffers_are_pinned_in_the_background_from_the_restore_on(folder, gpu, monkeypatch):
    train_a_step(state := large_state())
    Checkpointer(folder, state).close()
    lent = [SnapshotBuffer(), SnapshotBuffer()]
    monkeypatch.setattr(ipc, "node_buffers", lambda: lent)
    gpu.pinned_by.clear()
    with Checkpointer(folder, state := large_state(), every=1) as checkpointer:
        checkpointer.restore()
        wait_until(lambda: len(gpu.pinned) == 2, "both buffers to be pinned")
        for _ in range(3):
            train_a_step(state)
            checkpointer.step()
    assert len(gpu.pinned_by) == 2


def test_a_snapshot_costs_its_stall_and_not_the_gpus_backlog(folder, gpu, monkeypatch):
    clock, outcomes = [0.0], []
    for module in (staging, saver):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Event, "synchronize", lambda _: clock.insert(0, clock[0] + 100))
    with Checkpointer(folder, state := large_state(), every=1) as checkpointer:
        monkeypatch.setattr(checkpointer._runtime, "record_result", outcomes.append)
        train_a_step(state)
        checkpointer.step()
    assert (outcomes[0].cost, outcomes[0].snapshot_cost) == (100, 0)


def test_the_loss_is_copied_before_a_graph_can_overwrite_it(folder, gpu):
    output = torch.zeros(())
    with (
        pytest.raises(ResurgeError, match=r"at step 600, .*first went non-finite at step 300"),
        Checkpointer(folder, {}, every=600) as checkpointer,
    ):
        for step in range(1, 601):
            checkpointer.step(output.fill_(math.nan if step >= 300 else 1))
            output.fill_(1 if step >= 300 else math.nan)
        assert threading.main_thread() not in gpu.waits


def replay(state):
    """Step the optimizer as a CUDA graph does: without its hooks, and without a new version."""
    for parameter, moments in state["optimizer"].state.items():
        for tensor in (parameter, *moments.values()):
            tensor.data += 1


def test_an_optimizer_that_steps_without_its_hook_is_copied_at_once(folder, gpu, caplog):
    train_a_step(state := large_state())
    with Checkpointer(folder, state, every=1) as checkpointer:
        replay(state)
        expected = copy_of(state)
        with copy_held_back():
            checkpointer.step()
            replay(state)
        checkpointer.step()
    assert "changed outside" not in caplog.text
    assert_identical(restored(folder, "step_1", large_state()), expected)


@pytest.mark.parametrize("is_simulated", [False, True], ids=["cpu", "simulated"])
def test_a_write_to_one_moment_alone_drops_the_snapshot(folder, caplog, request, is_simulated):
    if is_simulated:
        request.getfixturevalue("gpu")
    state = large_state()
    with Checkpointer(folder, state, every=1) as checkpointer:
        train_a_step(state)
        with copy_held_back():
            checkpointer.step()
            state["optimizer"].state[state["model"][0].weight]["exp_avg_sq"].data.zero_()
        checkpointer.step()
    assert "optimizer.state.0.weight.exp_avg_sq changed outside an optimizer's step" in caplog.text
    assert names(folder) == ["step_2"]


@needs_cuda
def test_a_whole_step_in_a_cuda_graph_is_saved_and_restored_in_place(folder):
    def captured(seed):
        state, batch = large_state("cuda", seed, capturable=True), torch.eye(4, 1024, device="cuda")

        def step():
            state["model"](batch).pow(3).mean().backward()
            state["optimizer"].step()

        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        state["optimizer"].zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return state, graph, batch

    def train(folder, seed, name=None):
        state, graph, _batch = captured(seed)
        with Checkpointer(folder, state, every=1, keep=9) as checkpointer:
            for _ in range(checkpointer.restore(name), 6):
                graph.replay()
                checkpointer.step()
        return copy_of(state)

    expected = train(folder, 0)
    assert_identical(train(folder, 1, "step_3"), expected)


@needs_cuda
def test_a_loss_from_a_model_that_is_compiled_to_cuda_graphs(folder):
    model = nn.Linear(1024, 1024, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of = torch.compile(lambda batch: model(batch).square().mean(), mode="reduce-overhead")
    with Checkpointer(folder, {"model": model, "adam": optimizer}, every=1) as checkpointer:
        for _ in range(6):
            optimizer.zero_grad()
            (loss := loss_of(torch.randn(4, 1024, device="cuda"))).backward()
            optimizer.step()
            checkpointer.step(loss)
    assert_identical(
        stock_load(folder / "step_6")["model"]["weight"].cpu(), model.weight.detach().cpu()
    )


@needs_cuda
def test_mixed_state_resumes_exactly_on_a_real_gpu(folder):
    kinds = ["two_optimizers_with_different_periods", "views_made_in_mid_run", "lazy_layers"]
    kinds += ["a_parameter_in_no_module", "layers_unfrozen_in_mid_run", "wrappers_of_two_tensors"]
    with torch.device("cuda"):
        assert_resumes_exactly(folder, [KINDS[name] for name in kinds], Loop(accumulation=2))
