"""Rollbacks by the command and by the script, forks, and the guide's recipes for changing a run."""

import json
import re
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from support import CHECKOUT
from torch.optim import lr_scheduler
from training import assert_identical, build, copy_of, flip_a_byte, names, restored_step, train

from ckpt.storage import directory
from ckpt.training.load import rollback
from resurge import Checkpointer, ResurgeError
from resurge.cli.main import main


def invoke(*argv):
    return CliRunner().invoke(main, ["ckpt", *map(str, argv)], catch_exceptions=False)


def ckpt(*argv):
    done = invoke(*argv, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def refusal(*argv):
    done = invoke(*argv)
    assert done.exit_code == 1
    (line,) = done.stderr.splitlines()
    return line


def files(folder):
    return {path: path.read_bytes() for path in folder.glob("step_*/*")}


def test_a_rollback_happens_once_and_loses_nothing(folder):
    before = copy_of(train(folder, 6))
    said = ckpt("rollback", folder, 2)
    assert (said["step"], said["checkpoint"]) == (2, str(folder / "step_2"))
    assert names(folder) == ["step_2", "step_4.abandoned", "step_6.abandoned"]
    assert said["abandoned"] == [str(folder / name) for name in names(folder)[1:]]
    assert restored_step(folder) == 2
    train(folder, 5, seed=1)
    assert restored_step(folder) == 5
    assert_identical(copy_of(train(folder, 6, seed=2)), before)
    ckpt("fork", folder / "step_6.abandoned", "undone")
    assert_identical(copy_of(train("undone", 6, seed=3)), before)


def test_a_rollback_to_a_name_makes_it_the_newest_step(folder):
    values = {"x": 0}
    with Checkpointer(folder, {"values": values}, every=1) as checkpointer:
        for values["x"] in (1, 2, 3):
            checkpointer.step()
            checkpointer.wait()
            if values["x"] == 2:
                values["x"] = "best"
                checkpointer.save("best")
    ckpt("rollback", folder, "best")
    assert names(folder) == ["best", "step_1", "step_2", "step_2.abandoned", "step_3.abandoned"]
    assert (restored_step(folder, {"values": values}), values["x"]) == (2, "best")


def test_a_rollback_lets_a_run_that_kept_failing_start_again(folder):
    train(folder, 6)
    for start in range(9):
        (folder / f".run/failed.6.{start}").touch()
    (folder / ".run/spikes.json").write_text("{}")
    ckpt("rollback", folder, "step_4")
    assert restored_step(folder) == 4
    assert not (folder / ".run/spikes.json").exists()


def test_a_refusal_changes_nothing(folder):
    train(folder, 6)
    flip_a_byte(folder / "step_2/__0_0.distcp")
    before = files(folder)
    for argv, words in [
        (["rollback", folder, 3], "no checkpoint called 'step_3'; it has step_6, step_4, step_2"),
        (["rollback", folder, "../x"], "no checkpoint called '../x'"),
        (["rollback", folder, 2], "is corrupt"),
        (["rollback", "nowhere", 2], "no directory nowhere"),
        (["rollback", ".", 2], "holds no checkpoint"),
        (["rollback", folder / "step_4", 4], "is one checkpoint"),
        (["fork", folder, folder / "step_4/manifest.json"], "is a file"),
        (["fork", folder / "step_2", "new"], "is corrupt"),
        (["fork", folder, folder], "holds checkpoints already"),
        (["fork", folder, folder / "step_6/new"], "inside the checkpoint"),
        (["fork", folder, "/dev/null/new"], "/dev/null/new"),
    ]:
        assert words in refusal(*argv)
    assert files(folder) == before
    assert names(Path("new")) == []


@pytest.mark.parametrize("later_steps", ["quarantined", "deleted"])
def test_the_mirror_does_not_bring_abandoned_steps_back(folder, later_steps):
    for steps in (2, 4, 6):
        train(folder, steps, mirror="mirror")
    for path in ckpt("rollback", folder, 2)["abandoned"]:
        if later_steps == "deleted":
            shutil.rmtree(path)
    with Checkpointer(folder, build(), mirror="mirror") as checkpointer:
        assert checkpointer.restore() == 2
    assert len(list(Path("mirror").glob("*/__0_0.distcp"))) == 1 + 2 * (later_steps == "deleted")
    with Checkpointer("elsewhere", build(), mirror="mirror") as checkpointer:
        assert checkpointer.restore() == 2

    train(folder, 4, mirror="mirror")  # the same step anew, which does count
    shutil.rmtree(folder / "step_4")
    with Checkpointer(folder, build(), mirror="mirror") as checkpointer:
        assert checkpointer.restore() == 4


@pytest.fixture
def start(folder, monkeypatch):
    """Return a function that stands for a new process, and returns the step that it restored."""

    def start(command, name, until=0, *, crashes=False, job=None, **options):
        monkeypatch.setattr(sys, "argv", command.split())
        monkeypatch.setattr(rollback, "_used_names", set())
        if job:
            monkeypatch.setenv("RESURGE_RUN_ID", "a")
            monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(job))
        with (
            pytest.raises(StopIteration),
            Checkpointer(folder, {}, **{"every": 2} | options) as checkpointer,
        ):
            for _ in range(first := checkpointer.restore(name), until):
                checkpointer.step()
                checkpointer.wait()
            if not crashes:
                checkpointer.close()
            raise StopIteration
        return first

    return start


def test_a_scripts_rollback_happens_once_even_after_its_step_is_rotated_away(folder, start):
    start("train.py", None, 6)
    assert start("train.py", "step_2", 4) == 2
    assert start("train.py", "step_2", 12) == 4
    assert start("train.py", "step_2", 12) == 12
    assert names(folder) == ["step_10", "step_12", "step_4.abandoned", "step_6.abandoned", "step_8"]
    ckpt("rollback", folder, 8)
    assert start("train.py", "step_2") == 8


def test_a_crash_before_the_first_save_starts_there_again_with_the_new_config(folder, start):
    start("train.py", None, 6, config={"lr": 1})
    for _ in range(2):
        assert start("train.py", "step_2", 3, crashes=True, config={"lr": 2}) == 2
    assert names(folder) == ["step_2", "step_4.abandoned", "step_6.abandoned"]


def test_a_restart_does_not_insist_on_a_step_that_the_run_has_since_rejected(folder, start):
    start("train.py", None, 6)
    start("train.py", "step_4", 5, crashes=True)
    (folder / "step_4").rename(folder / "step_4.abandoned")
    assert start("train.py", "step_4") == 2


def test_another_command_gets_the_checkpoint_that_it_names(start):
    start("train.py", None, 4)
    start("train.py", "step_2", 6)
    assert start("evaluate.py", "step_2") == start("train.py --evaluate", "step_2") == 2
    assert start("train.py", "step_2") == 6
    assert start("train.py --lr=2", "step_2", 4) == 2
    assert start("train.py --lr=2", "step_2") == 4


def test_a_restart_with_other_arguments_does_not_go_back_again(start):
    start("train.py", None, 4, job=1)
    assert start("train.py --job=2", "step_2", 6, job=2) == 2
    assert start("train.py --evaluate", "step_2", job=2) == 2
    assert start("train.py --job=3", "step_2", job=3) == 6


def test_training_from_a_name_saves_at_once_and_a_later_look_at_it_is_literal(folder, start):
    with Checkpointer(folder, {}, every=100) as checkpointer:
        for step in range(1, 9):
            checkpointer.step()
            if step == 3:
                checkpointer.save("best")
    assert start("train.py", "best", 50, crashes=True, every=100) == 3
    resumed = start("train.py", "best")
    assert 3 < resumed <= 50
    with Checkpointer(folder, {}) as checkpointer:
        assert checkpointer.restore("best") == 3


def test_a_fork_is_a_new_run_with_the_optimizer_and_the_step(folder, monkeypatch, caplog):
    expected = copy_of(train(folder, 6, config={"name": "old"}))
    before = files(folder)
    assert ckpt("fork", folder / "step_2", "fork")["step"] == 2
    assert ckpt("fork", folder, "newest")["step"] == 6
    assert_identical(copy_of(train("fork", 6, seed=1, keep=1, config={"name": "new"})), expected)
    assert "name: 'old' -> 'new'" in caplog.text
    assert files(folder) == before
    runs = {directory.read_manifest(Path(path, "step_6")).run for path in (folder, "fork")}
    assert len(runs - {""}) == 2
    with pytest.raises(ResurgeError, match="the config differs"):
        train("fork", 6, config={"name": "old"})

    shutil.rmtree(folder)
    monkeypatch.setenv("RESURGE_RUN_ID", "newest")
    with Checkpointer("{run}", build()) as checkpointer:
        assert (checkpointer.restore(), checkpointer.run_id) == (6, "newest")


def test_a_fork_may_not_use_its_sources_mirror(folder):
    train(folder, 4, mirror="mirror")
    ckpt("fork", folder / "step_2", "fork")
    with pytest.raises(ResurgeError, match="a mirror of its own"):
        train("fork", 6, mirror="mirror")
    train("fork", 2, mirror="another")
    train("fork", 3, mirror="another")


def follow_recipe(heading, **variables):
    guide = (CHECKOUT / "docs/researchers.md").read_text()
    exec(re.search(rf"(?s)### {heading}\n.*?```python\n(.*?)```", guide)[1], variables)


@pytest.mark.parametrize(
    "schedule_for",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
        lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9),
    ],
)
def test_the_recipe_for_a_new_learning_rate(schedule_for):
    def rates(folder, lr, until):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr)
        schedule, seen = schedule_for(optimizer), []
        state, args = {"optimizer": optimizer, "schedule": schedule}, Namespace(lr=lr)
        with Checkpointer(folder, state, config=args, allow_config_change=True) as checkpointer:
            first = checkpointer.restore()
            follow_recipe("Change the learning rate", args=args, **state)
            for _ in range(first, until):
                seen.append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                schedule.step()
                checkpointer.step()
        return seen

    rates("a", 0.3, 3)
    shutil.copytree("a", "b")
    changed = rates("a", 0.007, 8)
    assert changed == pytest.approx(rates("low from the start", 0.007, 8)[3:])
    assert rates("b", 0.007, 4) + rates("b", 0.007, 8) == changed


def test_the_recipe_for_adding_an_ema(folder, caplog):
    def with_ema(folder, until, seed, **options):
        state = build(seed)
        follow_recipe("Add an EMA or another entry", state=state, model=state["model"])
        with Checkpointer(folder, state, **options) as checkpointer:
            for _ in range(checkpointer.restore(), until):
                state["optimizer"].zero_grad()
                state["model"](torch.randn(5, 4)).sum().backward()
                state["optimizer"].step()
                state["ema"].update_parameters(state["model"])
                checkpointer.step()
        return state

    train(folder, 3)
    shutil.copytree(folder, "undisturbed")
    with pytest.raises(ResurgeError, match=r"has no 'ema'.*allow_config_change=True"):
        with_ema(folder, 4, 1)
    first = with_ema(folder, 4, 1, allow_config_change=True)
    assert "has no 'ema', so that starts as it was built" in caplog.text
    assert_identical(list(first["ema"].parameters()), list(first["model"].parameters()))
    expected = with_ema("undisturbed", 6, 2, allow_config_change=True)
    assert_identical(copy_of(with_ema(folder, 6, 3)), copy_of(expected))


def test_a_renamed_entry_is_not_taken_for_a_new_one(folder):
    train(folder, 2)
    renamed = {"net": build()["model"]}
    with (
        pytest.raises(ResurgeError, match="has no 'net'"),
        Checkpointer(folder, renamed, allow_config_change=True) as checkpointer,
    ):
        checkpointer.restore()
