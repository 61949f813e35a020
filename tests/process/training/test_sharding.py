"""Saving, resharding and exporting state that is spread over ranks, and `init_from=` on it."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from kinds import SHARDED_KINDS, Wrapper, fsdp1, mesh, network, random_loss
from ranks import on_ranks
from resuming import Loop, run_attempt
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from training import assert_identical, names, restored_step, stock_load

from ckpt.storage.directory import read_manifest
from ckpt.training.load.export import export_weights
from resurge import Checkpointer, ResurgeError


def plain_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(network(301), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[1].weight
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    return model


def with_fsdp1(folder, seed, steps, options=None, *, has_optimizer=True, init_from=None):
    """Train, and return the full weights. A save must not gather them."""
    options = dict(options or {})
    if options.get("sharding_strategy") is ShardingStrategy.HYBRID_SHARD:
        options["device_mesh"] = mesh(2, 2)
    model = plain_model(seed)
    model[0] = fsdp1(model[0], **options)
    model = fsdp1(model, **options)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model} | ({"optimizer": optimizer} if has_optimizer else {})
    with Checkpointer(folder, state, init_from=init_from) as checkpointer:
        for _ in range(checkpointer.restore(), steps):
            optimizer.zero_grad()
            random_loss(model)().backward()
            optimizer.step()
            checkpointer.step()
        with pytest.MonkeyPatch.context() as patch:
            for name in (name for name in dir(dist) if name.startswith("all_gather")):
                patch.setattr(dist, name, None)
            checkpointer.close()
    with FullyShardedDataParallel.summon_full_params(model):
        return {key: value.detach().clone() for key, value in model.named_parameters()}


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (3, {"use_orig_params": True}),
        (2, {"mixed_precision": MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)}),
        (2, {"sharding_strategy": ShardingStrategy.NO_SHARD}),
        (4, {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}),
    ],
    ids=["uneven", "mixed precision", "unsharded", "hybrid"],
)
def test_fsdp1_saves_its_shards_as_one_full_model(folder, ranks, options):
    trained, *_ = on_ranks(ranks, with_fsdp1, folder, 0, 2, options)
    assert_identical(on_ranks(ranks, with_fsdp1, folder, 1, 2, options)[0], trained)
    files = read_manifest(folder / "step_2").files
    stored = sum(b.size for name in files if re.match(r"__\d_\d", name) for b in files[name])
    assert stored < 3 * sum(weight.nbytes for weight in trained.values()) + ranks * 32_000
    for weights in (
        stock_load(folder / "step_2")["model"],
        export_weights(folder / "step_2", Path("weights.pt"), None),
    ):
        (model := plain_model(2)).load_state_dict(weights)
        assert_identical(dict(model.named_parameters()), trained)


def test_on_another_number_of_ranks_fsdp1_gets_its_weights_but_not_its_optimizer(folder):
    trained, _ = on_ranks(2, with_fsdp1, folder, 0, 2)
    with pytest.raises(ResurgeError, match="world size of 2, this job's is 3, and 'optimizer'"):
        on_ranks(3, with_fsdp1, folder, 1, 2)
    assert_identical(on_ranks(3, start_fsdp1_from, folder), [trained] * 3)


def start_fsdp1_from(folder):
    return with_fsdp1("new", 1, 0, init_from=folder)


def restore_after_an_evaluation(folder):
    model, batch = fsdp1(plain_model(0)).eval(), torch.ones(4)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with Checkpointer(folder, {"model": model}) as checkpointer:
        checkpointer.save("first")
        (before := model(batch)).sum().backward()
        optimizer.step()
        checkpointer.step()
        with torch.no_grad():
            assert not torch.equal(model(batch), before)
            checkpointer.restore("first")
            assert_identical(model(batch), before.detach())


def test_a_restore_drops_the_weights_that_fsdp1_had_gathered(folder):
    on_ranks(2, restore_after_an_evaluation, folder)
    assert names(folder) == ["first", "step_1"]


def save_without_sync(folder, version):
    from torch.distributed.fsdp import fully_shard

    model = fsdp1(network()) if version == 1 else fully_shard(network(), mesh=mesh())
    optimizer = torch.optim.SGD(model.parameters())
    warnings = []
    with Checkpointer(folder, {"model": model, "optimizer": optimizer}, every=1) as checkpointer:
        checkpointer._runtime.reporter.warn = warnings.append
        for syncs in (False, False, True, False):
            if version == 2:
                model.set_requires_gradient_sync(syncs)
            with model.no_sync() if version == 1 and not syncs else torch.enable_grad():
                random_loss(model)().backward()
            if syncs:
                optimizer.step()
                optimizer.zero_grad()
            checkpointer.step()
    return warnings


@pytest.mark.parametrize("version", [1, 2])
def test_saves_wait_for_fsdp_to_reduce_its_gradients_and_the_final_one_warns(folder, version):
    (warning,), _ = on_ranks(2, save_without_sync, folder, version)
    assert names(folder) == ["step_3", "step_4"]
    assert warning.startswith("step_4 lacks the gradients that FSDP has not reduced yet")


def experts(folder, init_from=None, final_values=()):
    """Each rank has weights of its own under one name, as in Megatron's tensor parallelism."""
    model = nn.Linear(1, 1, bias=False)
    with Checkpointer(folder, {"model": model}, init_from=init_from, every=1) as checkpointer:
        if not (checkpointer.restore() or init_from):
            for value in (0, dist.get_rank() + 1, *final_values):
                nn.init.constant_(model.weight, value)
                checkpointer.step()
                checkpointer.wait()
    return model.weight.item()


def test_weights_that_differ_by_rank_are_restored_by_rank_and_never_resharded(folder):
    assert on_ranks(2, experts, folder) == on_ranks(2, experts, "new", folder) == [1, 2]
    for arguments in ([folder], ["other", folder]):
        with pytest.raises(ResurgeError, match=r"model\.weight differs between the 2 ranks"):
            on_ranks(1, experts, *arguments)


def test_weights_that_differ_by_rank_are_exported_only_by_rank(folder):
    on_ranks(2, experts, folder)
    with pytest.raises(ResurgeError, match=r"model\.weight differs .* --rank"):
        export_weights(folder / "step_2", Path("weights.pt"), None)
    assert export_weights(folder / "step_2", Path("weights.pt"), None, rank=1)["weight"] == 2
    with pytest.raises(ResurgeError, match="has no rank 2"):
        export_weights(folder / "step_2", Path("weights.pt"), None, rank=2)


def test_weights_that_have_differed_but_no_longer_do_may_be_resharded(folder):
    on_ranks(2, experts, folder, None, [9])
    assert on_ranks(3, experts, folder) == [9] * 3


def with_statistics(folder):
    model = nn.BatchNorm1d(1)
    model(torch.full((2, 1), 10.0 * (dist.get_rank() + 1)))
    Checkpointer(folder, {"model": model}).close()


def test_an_export_takes_rank_0s_buffers_and_warns_if_they_differ(folder, caplog):
    on_ranks(2, with_statistics, folder)
    assert export_weights(folder / "step_0", Path("weights.pt"), None)["running_mean"] == 1
    assert "model.running_mean differs between the ranks; this is rank 0's" in caplog.text
    assert restored_step(folder, {"model": nn.BatchNorm1d(1)}) == 0


def test_partial_dtensors_are_refused_on_another_world_size(folder):
    arguments = folder, [SHARDED_KINDS["replicas_that_drift_apart"]], Loop(), 0
    on_ranks(2, run_attempt, *arguments)
    with pytest.raises(ResurgeError, match=r"tensors\.sum has a part on each rank"):
        on_ranks(1, run_attempt, *arguments)


def with_a_replica_that_drifts(folder):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(4, 4), mesh=mesh(2, 2))
    with Checkpointer(folder, {"model": model}, every=1) as checkpointer:
        for step in range(checkpointer.restore(), 2):
            model.weight.detach().to_local().fill_(step if dist.get_rank() == 3 else 0)
            model.bias.detach().to_local().zero_()
            checkpointer.step()
    return model.weight.to_local().mean().item()


def test_one_replica_of_a_shard_that_differs_is_kept(folder):
    assert on_ranks(4, with_a_replica_that_drifts, folder) == [0, 0, 0, 1]
    assert on_ranks(4, with_a_replica_that_drifts, folder) == [0, 0, 0, 1]


def save_a_wrapped_model(folder):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(512, 511), mesh=mesh())
    optimizer = torch.optim.SGD(model.parameters())
    Checkpointer(folder, {"model": Wrapper(model), "optimizer": optimizer}).close()


def test_the_shards_of_a_model_within_another_object_are_stored_once(folder):
    on_ranks(2, save_a_wrapped_model, folder)
    assert read_manifest(folder / "step_0").size < 1.2 * 512 * 512 * 4
