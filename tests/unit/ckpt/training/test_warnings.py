"""The warnings for a script whose resume would not do what it seems to ask for."""

import itertools

import pytest
import torch
from torch import nn
from training import names

from resurge import Checkpointer, ResurgeError


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def run_in_order(folder, order, *, by_epochs=False):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    with Checkpointer(folder, state) as checkpointer:
        calls = {
            "backward": lambda: model(torch.ones(1)).sum().backward(),
            "update": lambda: (optimizer.step(), optimizer.zero_grad()),
            "schedule": schedule.step,
            "step": checkpointer.step,
            "save": checkpointer.save,
        }
        body, _, epoch_end = order.partition("|")
        for _ in checkpointer.epochs(3) if by_epochs else [None]:
            for _ in checkpointer.batches(range(3)) if by_epochs else range(4):
                for name in body.split():
                    calls[name]()
            for name in epoch_end.split():
                calls[name]()


@pytest.mark.parametrize(
    ("order", "by_epochs", "expected"),
    [
        ("backward update schedule save step", False, "makes that update twice"),
        ("backward update step | backward update", False, "makes that update twice"),
        ("backward step update schedule step", False, "may drop that update"),
        ("backward update step schedule", False, "'schedule' has stepped after step()"),
        ("save backward update step", True, "counts a batch that no step() has followed"),
    ],
)
def test_a_call_at_the_wrong_place_gives_one_warning(folder, caplog, order, by_epochs, expected):
    run_in_order(folder, order, by_epochs=by_epochs)
    (warning,) = warnings_in(caplog)
    assert expected in warning


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize(
    ("order", "by_epochs"),
    [
        ("backward update schedule step save", False),
        ("schedule backward update step", False),
        ("backward step backward update schedule step", False),
        ("backward step | update schedule save", True),
    ],
)
def test_a_loop_that_resumes_exactly_gives_no_warning(folder, caplog, order, by_epochs):
    run_in_order(folder, order, by_epochs=by_epochs)
    assert warnings_in(caplog) == []


def start_with(folder, config, scheduled):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), config["lr"])
    state = {"model": model, "optimizer": optimizer}
    if scheduled:
        state["schedule"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["steps"])
    with Checkpointer(folder, state, config=config, allow_config_change=True) as checkpointer:
        checkpointer.restore()
        optimizer.step()
        if scheduled:
            state["schedule"].step()
        checkpointer.step()


@pytest.mark.parametrize(
    ("change", "scheduled", "expected"),
    [
        ({"lr": 0.2}, False, "stay in force: optimizer.param_groups[0]['lr'] = 0.1 (not 0.2);"),
        ({"lr": 0.2}, True, "stay in force: optimizer.param_groups[0]['initial_lr'] = 0.1 (not"),
        ({"steps": 20}, True, "stay in force: schedule.T_max = 10 (not 20);"),
        ({"batch": 8}, True, "(batch: 4 -> 8); the new values are in force"),
    ],
)
def test_a_changed_config_says_which_value_is_in_force(folder, caplog, change, scheduled, expected):
    start_with(folder, config := {"lr": 0.1, "steps": 10, "batch": 4}, scheduled)
    start_with(folder, config | change, scheduled)
    (warning,) = warnings_in(caplog)
    assert expected in warning


def test_what_a_restore_cannot_make_is_named_at_the_save(folder, caplog):
    model = nn.Sequential(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters())
    with Checkpointer(folder, {"model": model, "optimizer": optimizer}, every=1) as checkpointer:
        checkpointer.step()
        model.append(nn.Linear(1, 1, bias=False))
        checkpointer.step()
        optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
        checkpointer.step()
    assert [warning.partition(" was made after")[0] for warning in warnings_in(caplog)] == [
        "model.1.weight",
        "parameter 2 of 'optimizer'",
    ]


def test_a_group_that_the_script_no_longer_builds_is_not_added(folder):
    def state(groups):
        model = nn.Linear(1, 1)
        parameters = [{"params": [parameter]} for parameter in model.parameters()]
        return {"model": model, "optimizer": torch.optim.SGD(parameters[:groups])}

    Checkpointer(folder, state(2)).close()
    with (
        pytest.raises(ResurgeError, match="'optimizer' has other parameters"),
        Checkpointer(folder, state(1)) as checkpointer,
    ):
        checkpointer.restore()


def test_an_iterator_gives_a_warning_that_a_restore_replaces_it(folder, caplog):
    Checkpointer(folder, {"data": {"position": iter(range(9))}}).close()
    assert "data.position is an iterator, which a restore replaces" in caplog.text


def test_what_cannot_be_pickled_is_refused_by_name_at_the_first_save(folder):
    with pytest.raises(ResurgeError, match=r"cannot save data\.batches: .*generator"):
        Checkpointer(folder, {"data": {"batches": (n for n in itertools.count())}}).close()
    assert names(folder) == []
