"""Named checkpoints, those of other runs and of stock DCP, and the `resurge ckpt` commands."""

import json
import os
import pty

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support import assert_one_line_error, run
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from training import assert_identical, build, copy_of, flip_a_byte, names, restored_step, train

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
def test_a_run_goes_on_from_what_stock_dcp_saved(folder, recipe):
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


def states(*argv):
    done = run("resurge", "ckpt", *argv, "--json", check=False)
    return done.returncode, {c["name"]: c["state"] for c in json.loads(done.stdout)["checkpoints"]}


def test_ls_is_quick_and_verify_reads_every_byte(folder):
    train(folder, 4)
    assert states("verify", folder) == (0, {"step_4": "whole", "step_2": "whole"})
    flip_a_byte(folder / "step_2/__0_0.distcp")
    assert states("ls", folder) == (0, {"step_4": "committed", "step_2": "committed"})
    assert states("verify", folder) == (1, {"step_4": "whole", "step_2": "damaged"})
    assert states("verify", folder / "step_4") == (0, {"step_4": "whole"})
    assert (
        "damaged: __0_0.distcp fails"
        in run("resurge", "ckpt", "verify", folder, check=False).stdout
    )


def test_verify_shows_a_bar_on_a_terminal(folder):
    train(folder, 2)
    ours, theirs = pty.openpty()
    command = f"resurge ckpt verify {folder} 2>{os.ttyname(theirs)}"
    run("sh", "-c", command, env=os.environ | {"TERM": "xterm"})
    assert "━" in os.read(ours, 1 << 16).decode()


@pytest.mark.parametrize(("name", "load"), [("w.safetensors", load_file), ("w.pt", torch.load)])
def test_export_writes_what_the_module_loads(folder, name, load):
    trained = train(folder, 3)
    assert "step_3" in run("resurge", "ckpt", "export", folder, name).stdout
    assert_identical(load(name), dict(trained["model"].state_dict()))
    assert_one_line_error(run("resurge", "ckpt", "export", folder, name, check=False), "--force")


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["ls", "nowhere"], "no directory nowhere"),
        (["verify", "."], "holds none"),
        (["export", ".", "w.pt"], "holds none"),
        (["export", ".", "w.bin"], ".safetensors or .pt"),
    ],
)
def test_bad_paths_get_one_line(argv, said):
    assert_one_line_error(run("resurge", "ckpt", *argv, check=False), said)


def test_looking_at_a_run_changes_nothing_in_it(folder):
    train(folder, 9, keep=9)
    before = {path: path.read_bytes() for path in folder.glob("step_*/*")}
    for name in (None, "step_2"):
        with Checkpointer(folder, {"model": build()["model"]}) as checkpointer:
            checkpointer.restore(name)
            if name:
                checkpointer.save("chosen")
    assert {path: path.read_bytes() for path in folder.glob("step_*/*")} == before
    (folder / "chosen/manifest.json").unlink()
    assert states("ls", folder)[1]["chosen"] == "damaged"
