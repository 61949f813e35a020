"""Named checkpoints, `init_from=`, and checkpoints of native DCP."""

import pytest
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from training import assert_identical, build, copy_of, names, restored_step, train

from resurge import Checkpointer, ResurgeError


def test_the_best_is_kept_and_loading_it_leaves_the_runs_own_state(folder):
    values = {"x": 0}
    with Checkpointer(folder, {"values": values}, every=1, keep=1) as checkpointer:
        for values["x"] in range(1, 6):
            checkpointer.step()
            if values["x"] < 3:
                checkpointer.save(name="best")
        assert checkpointer.restore("best") == values["x"] == 2
    assert names(folder) == ["best", "step_5"]
    assert restored_step(folder, {"values": values}) == values["x"] == 5


@pytest.mark.parametrize(
    ("method", "name", "message"),
    [
        ("save", "../best", "cannot name a checkpoint"),
        ("save", "step_9", "cannot name a checkpoint"),
        ("restore", "bets", "no checkpoint called 'bets'; it has step_0"),
    ],
)
def test_a_bad_name_is_refused(folder, method, name, message):
    Checkpointer(folder, {}).close()
    with pytest.raises(ResurgeError, match=message), Checkpointer(folder, {}) as checkpointer:
        getattr(checkpointer, method)(name)


def test_init_from_gives_a_new_run_the_weights_and_an_old_one_nothing(folder):
    base = train("base", 3)
    started = train(folder, 0, seed=1, init_from="base")
    assert_identical(started["model"].state_dict(), base["model"].state_dict())
    assert not started["optimizer"].state
    tuned = train(folder, 2, init_from="base")
    resumed = train(folder, 2, init_from="gone by now")
    assert_identical(resumed["model"].state_dict(), tuned["model"].state_dict())


def test_init_from_names_what_does_not_fit(folder):
    Checkpointer("base", {"net": nn.Linear(2, 2)}).close()
    with (
        pytest.raises(ResurgeError, match=r"model.weight is torch.float32\[3, 2\]"),
        Checkpointer(folder, {"model": nn.Linear(2, 3)}, init_from="base") as checkpointer,
    ):
        checkpointer.restore()


@pytest.mark.parametrize("recipe", ["get_state_dict", "state_dict"])
def test_a_run_resumes_from_a_native_dcp_checkpoint(folder, recipe):
    trained = train("elsewhere", 3)
    del trained["schedule"]
    trees = get_state_dict(*trained.values())
    if recipe == "state_dict":
        trees = [item.state_dict() for item in trained.values()]
    dcp.save(dict(zip(trained, trees, strict=True)), checkpoint_id=folder / "step_3")
    loaded = {name: item for name, item in build(1).items() if name in trained}
    assert restored_step(folder, loaded) == 3
    assert_identical(copy_of(loaded), copy_of(trained))
    started = train("new", 0, seed=2, init_from=folder / "step_3")
    assert_identical(started["model"].state_dict(), trained["model"].state_dict())
