"""Run ids, config changes, and a directory that is deleted under a run."""

from argparse import Namespace

import pytest
from torch import nn
from training import build, names, restored_step, train

from resurge import Checkpointer, ResurgeError
from resurge.site.run_watcher import wait_until


def run_id_of(directory):
    with Checkpointer(directory, {}) as checkpointer:
        checkpointer.restore()
    return checkpointer.run_id


def test_each_task_of_a_sweep_has_its_own_id_and_directory(folder, monkeypatch):
    monkeypatch.setenv("RESURGE_RUN_ID", "sweep")
    for task in "121":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        assert run_id_of(folder / "{run}") == f"sweep_{task}"
    assert names(folder) == ["sweep_1", "sweep_2"]
    with pytest.raises(ResurgeError, match="array task 2 saved it, and this is task 1"):
        run_id_of(folder / "sweep_2")


def test_a_run_keeps_its_id_outside_slurm(tmp_path, folder):
    assert run_id_of(folder) == run_id_of(folder) != run_id_of(tmp_path / "other")


def test_a_run_id_cannot_leave_the_directory(folder, monkeypatch):
    monkeypatch.setenv("RESURGE_RUN_ID", "../x")
    with pytest.raises(ResurgeError, match="cannot be part of a path"):
        run_id_of(folder / "{run}")


def test_another_config_stops_with_a_diff_unless_it_is_allowed(folder, caplog):
    train(folder, 2, config={"lr": 0.1, "layers": [4, 4], "act": nn.ReLU, "loss": lambda: 0})
    changed = Namespace(lr=0.2, layers=[4], act=nn.ReLU, loss=lambda: 0)
    with pytest.raises(ResurgeError, match=r"\(layers.1: 4 -> unset, lr: 0.1 -> 0.2\)"):
        train(folder, 4, config=changed)
    train(folder, 4, config=changed, allow_config_change=True)
    assert "the config has changed" in caplog.text
    train(folder, 6, config=changed)


def test_a_config_of_ones_own_class_is_compared_by_its_fields(folder):
    settings = type("Settings", (), {})()
    settings.lr = 1
    train(folder, 2, config=settings)
    settings.lr = 2
    with pytest.raises(ResurgeError, match="lr: 1 -> 2"):
        train(folder, 2, config=settings)


def test_a_huge_config_is_refused(folder):
    with pytest.raises(ResurgeError, match="over 1 MiB"):
        Checkpointer(folder, {}, config={"data": list(range(10**6))})


def test_a_deleted_directory_is_made_again_and_saved_to_at_once(folder, monkeypatch, caplog):
    monkeypatch.setattr("ckpt.storage.commit.HEARTBEAT_SECONDS", 0.01)
    with Checkpointer(folder, build(), every=10**9) as checkpointer:
        checkpointer.save()
        checkpointer.wait()
        folder.rename(folder.with_name("trash"))
        wait_until(lambda: checkpointer.step() or list(folder.glob("*/manifest.json")), "a save")
    assert caplog.text.count("has been deleted or moved, and its checkpoints with it") == 1
    assert restored_step(folder) > 0


def test_a_deleted_directory_that_another_run_has_made_again_is_left_to_it(folder):
    with pytest.raises(ResurgeError, match="taken over"), Checkpointer(folder, {}) as checkpointer:
        checkpointer.step()
        folder.rename(folder.with_name("trash"))
        train(folder, 2)
    assert [path.parent.name for path in folder.glob("*/manifest.json")] == ["step_2"]
