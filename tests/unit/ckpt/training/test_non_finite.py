"""State that holds NaN or infinity is never committed."""

import math

import pytest
import torch
from torch import nn
from training import build, names, train

from resurge import Checkpointer, ResurgeError


@pytest.mark.parametrize("culprit", ["model.0.weight", "optimizer.state.0.weight.exp_avg", "loss"])
def test_state_that_is_not_finite_is_never_committed(folder, culprit):
    train(folder, 2)
    state = build()
    weight, loss = state["model"][0].weight, torch.zeros(1, 1)
    with (
        pytest.raises(ResurgeError, match=f"{culprit} is not finite at step 3"),
        Checkpointer(folder, state) as checkpointer,
    ):
        checkpointer.restore()
        state["optimizer"].step()
        moment = state["optimizer"].state[weight]["exp_avg"]
        {"m": weight, "o": moment, "l": loss}[culprit[0]].data[0, 0] = math.nan
        checkpointer.step(loss)
    assert names(folder) == ["step_2"]


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_and_a_mask_of_infinities_are_saved(folder, fused):
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with Checkpointer(folder, {"model": model, "adam": optimizer}, every=1) as checkpointer:
        scaler.scale(loss := model(torch.tensor([math.inf]))).backward()
        scaler.step(optimizer)
        checkpointer.step(loss)
    assert names(folder) == ["step_1"]


def test_a_checkpoint_that_always_leads_to_nan_is_rolled_back_and_then_the_run_stops(folder):
    train(folder, 4)
    resumed = []
    for _ in range(6):
        with pytest.raises(ResurgeError) as error, Checkpointer(folder, {}) as checkpointer:
            resumed.append(checkpointer.restore())
            checkpointer.step(math.nan)
    assert resumed == [4, 4, 4, 2, 2]
    assert names(folder) == ["step_2", "step_4.suspect"]
    assert "failed 5 times without getting any further" in str(error.value)


def test_an_average_without_gradients_must_be_finite_too(folder):
    average = nn.Linear(2, 2).requires_grad_(False)
    with (
        pytest.raises(ResurgeError, match=r"ema\.bias is not finite"),
        Checkpointer(folder, {"ema": average}, every=1) as checkpointer,
    ):
        checkpointer.step()
        average.bias.fill_(math.inf)


FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, *FLOAT8], ids=str)
def test_nan_is_found_in_every_type_that_has_it(folder, dtype):
    model = nn.ParameterList([torch.full((9,), -3.0).to(dtype)])
    nan = torch.tensor(complex(0, math.nan) if dtype.is_complex else math.nan)
    with (
        pytest.raises(ResurgeError, match=r"model\.0 is not finite at step 2"),
        Checkpointer(folder, {"model": model}, every=1) as checkpointer,
    ):
        checkpointer.step()
        checkpointer.wait()
        model[0].data[7] = nan.to(dtype)
        checkpointer.step()
    assert names(folder) == ["step_1"]
