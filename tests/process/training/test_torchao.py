"""torchao's own tensor subclasses: quantized weights, float8 training and low-bit optimizers."""

import importlib
import pkgutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from kinds import mesh, model_kind, random_loss
from ranks import on_ranks
from resuming import Loop, assert_resumes_exactly, bits
from support import unavailable
from torch import nn
from training import assert_identical, restored_step

from ckpt.training.load.export import export_weights
from resurge import Checkpointer, ResurgeError

WIDTH = 128
INTERRUPTIONS = [("crash", 2), ("usr1", 5)]


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """Keep the optimizers from compiling their step, which takes a minute."""
    if not importlib.util.find_spec("torchao"):
        unavailable("torchao is not installed")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")


def find(*names):
    """Return the first of these that torchao has, as its names move between releases."""
    for name in names:
        with suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(f"torchao.{name}")
    raise AssertionError(f"torchao has none of {names}")


def layers():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))


def in_int8():
    find("quantization:quantize_")(model := layers(), find("quantization:Int8WeightOnlyConfig")())
    return model


def in_nf4():
    to_nf4, model = find("quantization:to_nf4", "dtypes:to_nf4"), layers()
    for layer in model:
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 64, 256), requires_grad=False)
    return model


def in_float8():
    config = find("float8:Float8LinearConfig")(emulate=True, enable_fsdp_float8_all_gather=True)
    return find("float8:convert_to_float8_training")(layers(), config=config)


def over_a_frozen_base(loop, base):
    head = nn.Linear(WIDTH, 1)
    state, iterate, _ = model_kind(loop, head, loss=lambda: head(features()).square().mean())

    def features():
        with torch.no_grad():
            return base(torch.randn(2, WIDTH))

    return state | {"base": base}, iterate, None


def int8_weights(loop):
    return over_a_frozen_base(loop, in_int8())


def nf4_weights(loop):
    return over_a_frozen_base(loop, in_nf4())


def float8_training(loop):
    model = in_float8()
    return model_kind(loop, model, loss=random_loss(model, 16, WIDTH))


def low_bit_optimizers(loop, wrap=lambda model: model):
    model = wrap(layers())
    kinds = (find(f"optim:AdamW{bits}") for bits in ("8bit", "4bit", "Fp8"))
    optimizers = [kind(layer.parameters()) for kind, layer in zip(kinds, model, strict=True)]

    def iterate(_step):
        random_loss(model, 2, WIDTH)().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return {"model": model} | {str(n): each for n, each in enumerate(optimizers)}, iterate, None


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh())


def sharded_low_bit_optimizers(loop):
    return low_bit_optimizers(loop, sharded)


def test_training_resumes_exactly(folder):
    kinds = [int8_weights, nf4_weights, float8_training, low_bit_optimizers]
    assert_resumes_exactly(folder, kinds, Loop(accumulation=2), INTERRUPTIONS)


def test_sharded_training_resumes_exactly(folder):
    """Not in float8, which gloo cannot gather."""
    arguments = folder, [sharded_low_bit_optimizers], Loop(), INTERRUPTIONS
    on_ranks(2, assert_resumes_exactly, *arguments)


def float8_weights(folder, seed):
    torch.manual_seed(seed)
    model = sharded(in_float8())
    with Checkpointer(folder, {"model": model}) as checkpointer:
        checkpointer.restore()
    assert type(model[0].weight.to_local()) is type(in_float8()[0].weight)
    return [layer.weight.to_local()._tensor.detach() for layer in model]


def test_sharded_float8_weights_are_resharded_and_exported_plain(folder):
    halves = on_ranks(2, float8_weights, folder, 0)
    full = [torch.cat(parts) for parts in zip(*halves, strict=True)]
    assert_identical(on_ranks(1, float8_weights, folder, 1), [full])
    exported = export_weights(folder / "step_0", Path("weights.safetensors"), None)
    assert_identical(list(exported.values()), full)


@pytest.mark.parametrize("build", [in_int8, in_nf4])
def test_quantized_weights_serve_for_init_from(folder, build):
    Checkpointer("base", {"model": (base := build())}).close()
    with Checkpointer(folder, {"model": (model := build())}, init_from="base") as checkpointer:
        checkpointer.restore()
    assert bits(model) == bits(base)


@pytest.mark.parametrize("build", [in_int8, in_nf4])
def test_quantized_weights_are_exported_to_pt_but_not_to_safetensors(build):
    Checkpointer("base", {"model": (base := build())}).close()
    export_weights(Path("base/step_0"), Path("weights.pt"), None)
    assert bits(torch.load("weights.pt", weights_only=False)) == bits(dict(base.state_dict()))
    with pytest.raises(ResurgeError, match=r"0\.weight is a \w+, which safetensors cannot hold"):
        export_weights(Path("base/step_0"), Path("weights.safetensors"), None)


@pytest.mark.parametrize("build", [in_int8, in_nf4])
def test_quantized_weights_are_not_restored_into_a_plain_model(build):
    Checkpointer("base", {"model": build()}).close()
    with pytest.raises(ResurgeError, match=r"model\.0\.weight is .* but was saved as .* in a \w+;"):
        restored_step("base", {"model": layers()})
