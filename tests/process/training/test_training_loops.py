"""Training loops as people write them, interrupted and resumed bit for bit."""

import os
import random
import signal
from contextlib import nullcontext
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from training import assert_identical

from ckpt.training.state.tensors import to_local
from resurge import Checkpointer, ResurgeError


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((4,), index / 24) + torch.rand(4) * random.random() + numpy.random.rand()


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    numpy.random.seed(number)


def network(width=16):
    return nn.Sequential(
        nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 4)
    )


def ask_to_exit():
    os.kill(os.getpid(), signal.SIGUSR1)


def until_finished(size, loop, folder, *arguments):
    """Return the ranks' results, and how often they exited with 75."""
    for resumes in range(40):
        if (results := on_ranks(size, loop, folder, *arguments)) != [75] * size:
            return results, resumes
    raise AssertionError("the run gets nowhere")


def by_epochs(folder, is_interrupted, loading):
    seed(0)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)  # skips at first
    shuffle = torch.Generator().manual_seed(1) if loading.pop("own_generator", False) else None
    loader = DataLoader(Augmented(), 4, shuffle=True, generator=shuffle, **loading)
    log = {"scores": []}
    state = {"model": model, "adam": optimizer, "lr": schedule, "scaler": scaler, "log": log}
    with Checkpointer(folder, state, every=2) as checkpointer:
        for _ in checkpointer.epochs(3):
            model.train()
            for index, batch in checkpointer.batches(loader):
                with torch.autocast("cpu", torch.float16):
                    loss = model(batch).square().mean()
                scaler.scale(loss).backward()
                if index % 2:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                    if is_interrupted:
                        ask_to_exit()
                    checkpointer.step(loss)
            schedule.step()
            model.eval()
            held_out = DataLoader(Augmented(), 8)
            log["scores"].append(sum(model(batch).abs().sum().item() for batch in held_out))
    assert scaler.get_scale() < 2.0**20
    return model.state_dict(), optimizer.state_dict()["state"], scaler.state_dict(), log


@pytest.mark.parametrize("loading", [{}, {"num_workers": 2}, {"own_generator": True}], ids=str)
def test_epochs_with_accumulation_amp_and_evaluation(tmp_path, loading):
    expected, _ = until_finished(1, by_epochs, tmp_path / "baseline", False, loading)
    resumed, resumes = until_finished(1, by_epochs, tmp_path / "resumed", True, loading)
    assert resumes == 9
    assert len(resumed[0][-1]["scores"]) == 3
    assert_identical(resumed, expected)


def prefetching(folder, interruptions):
    seed(0)
    model = nn.parallel.DistributedDataParallel(network(), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    seed(dist.get_rank())
    data = Augmented()

    def fetch():
        return torch.stack([data[index] for index in torch.randint(24, [6])])

    ahead = {"batch": fetch()}
    with Checkpointer(folder, {"model": model, "sgd": optimizer, "ahead": ahead}) as checkpointer:
        for step in range(checkpointer.restore(), 30):
            loss = model(ahead["batch"]).square().mean()
            ahead["batch"] = fetch()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step in interruptions and dist.get_rank() == step % dist.get_world_size():
                ask_to_exit()
            checkpointer.step(loss)
    return model.state_dict(), ahead


def test_a_step_loop_that_prefetches_on_four_differently_seeded_ranks(tmp_path):
    expected, _ = until_finished(4, prefetching, tmp_path / "baseline", [])
    resumed, resumes = until_finished(4, prefetching, tmp_path / "resumed", [0, 13])
    assert resumes == 2
    assert not torch.equal(expected[0][1]["batch"], expected[1][1]["batch"])
    assert_identical(resumed, expected)


def fine_tuning(folder, interruptions, steps=12):
    seed(0)
    base = nn.Sequential(nn.Linear(4, 1023), nn.Linear(1023, 1023)).requires_grad_(False)
    model = nn.Sequential(base, nn.Dropout(), nn.Linear(1023, 1))
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (base, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model[2].parameters())
    seed(dist.get_rank())
    with Checkpointer(folder, {"model": model, "optimizer": optimizer}, every=2) as checkpointer:
        for step in range(checkpointer.restore(), steps):
            optimizer.zero_grad()
            (loss := model(torch.randn(6, 4)).square().mean()).backward()
            optimizer.step()
            if step in interruptions:
                ask_to_exit()
            checkpointer.step(loss)
    moments = {"moment": optimizer.state[model[2].weight]["exp_avg_sq"]}
    return {key: value.full_tensor() for key, value in (model.state_dict() | moments).items()}


def test_an_fsdp2_fine_tune_with_a_frozen_base(tmp_path):
    expected, _ = until_finished(2, fine_tuning, tmp_path / "baseline", [])
    resumed, resumes = until_finished(2, fine_tuning, tmp_path / "resumed", [2, 7])
    assert resumes == 2
    assert_identical(resumed, expected)
    files = [path.stat() for path in tmp_path.glob("baseline/step_12/*.distcp")]
    assert sum(file.st_size for file in files if file.st_nlink > 1) > 1023 * 1023 * 4


@pytest.mark.parametrize("size", [1, 3])
def test_sharded_state_is_restored_on_another_number_of_ranks(folder, size):
    saved, _ = on_ranks(2, fine_tuning, folder, [], 3)
    assert_identical(on_ranks(size, fine_tuning, folder, [], 3), [saved] * size)


def logging_samples(folder, batch_size, exit_after):
    sampler = DistributedSampler(range(12))
    loader = DataLoader(range(12), batch_size, sampler=sampler)
    with Checkpointer(folder, {}) as checkpointer:
        for epoch in checkpointer.epochs(2):
            sampler.set_epoch(epoch)
            for index, batch in checkpointer.batches(loader):
                with Path(f"epoch-{epoch}").open("a") as file:
                    print(*batch.tolist(), file=file)
                if (epoch, index) == exit_after:
                    ask_to_exit()
                checkpointer.step()


@pytest.mark.parametrize("size", [4, 2])
def test_each_sample_is_seen_once_on_as_many_ranks_or_fewer(folder, size):
    assert on_ranks(4, logging_samples, folder, 1, (1, 0)) == [75] * 4
    on_ranks(size, logging_samples, folder, 1, None)
    for epoch in range(2):
        assert sorted(map(int, Path(f"epoch-{epoch}").read_text().split())) == list(range(12))


def test_a_position_that_cannot_be_resharded_is_refused(folder):
    on_ranks(2, logging_samples, folder, 1, (0, 0))
    with pytest.raises(ResurgeError, match="1 batches into epoch 0, which cannot be resumed with"):
        on_ranks(1, logging_samples, folder, 3, None)


def with_a_stateful_loader(folder, is_interrupted, workers, uses_batches):
    seed(0)
    loader = StatefulDataLoader(range(12), 3, shuffle=True, num_workers=workers)
    log = {"seen": []}
    with Checkpointer(folder, {"loader": loader, "log": log}) as checkpointer:
        for _ in checkpointer.epochs(2):
            for index, batch in (checkpointer.batches if uses_batches else enumerate)(loader):
                log["seen"] += batch.tolist()
                if is_interrupted and (index % 2 or not uses_batches):
                    ask_to_exit()
                checkpointer.step()
    return log["seen"]


@pytest.mark.parametrize(("workers", "uses_batches"), [(0, True), (2, True), (0, False)])
def test_torchdatas_stateful_loader(tmp_path, workers, uses_batches):
    (expected,), _ = until_finished(
        1, with_a_stateful_loader, "baseline", False, workers, uses_batches
    )
    (resumed,), resumes = until_finished(
        1, with_a_stateful_loader, "resumed", True, workers, uses_batches
    )
    assert resumes >= 4
    assert sorted(expected[:12]) == sorted(expected[12:]) == list(range(12))
    assert resumed == expected


def by_micro_batches(folder, interruptions, wrapper):
    seed(0)
    model = network()
    if wrapper == "fsdp":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    seed(dist.get_rank())
    with Checkpointer(folder, {"optimizer": optimizer, "model": model}) as checkpointer:
        for step in range(checkpointer.restore(), 9):
            is_last = step % 3 == 2
            with nullcontext() if is_last or wrapper == "fsdp" else model.no_sync():
                model(torch.randn(5, 4)).square().mean().backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
            if step in interruptions:
                ask_to_exit()
            with torch.no_grad():  # leaves FSDP2's parameters gathered
                model(torch.ones(5, 4))
            checkpointer.step()
    return {key: to_local(value) for key, value in model.state_dict().items()}


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_gradients_that_are_being_accumulated_are_saved(wrapper):
    expected, _ = until_finished(2, by_micro_batches, "baseline", [], wrapper)
    resumed, resumes = until_finished(2, by_micro_batches, "resumed", [0, 3], wrapper)
    assert resumes == 2
    assert_identical(resumed, expected)


def with_zero(folder, interruptions):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    seed(0)
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    state = {"model": model, "optimizer": optimizer, "decay": decay}
    with Checkpointer(folder, state, config={"local_rank": dist.get_rank()}) as checkpointer:
        for step in range(checkpointer.restore(), 6):
            optimizer.zero_grad()
            model(torch.randn(5, 4)).square().mean().backward()
            optimizer.step()
            decay.step()
            if step in interruptions:
                ask_to_exit()
            checkpointer.step()
    return model.state_dict()


def test_zero_redundancy_optimizer_and_a_config_that_names_the_rank():
    resumed, resumes = until_finished(2, with_zero, "resumed", [2])
    assert resumes == 1
    assert_identical(resumed, on_ranks(2, with_zero, "baseline", []))
