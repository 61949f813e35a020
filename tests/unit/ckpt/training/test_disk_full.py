"""One process on a full disk."""

import pytest
from full_disk import SimulatedDisk, fill_the_disk_for_folders
from training import build, names, restored_step, train

from resurge import Checkpointer, ResurgeError


def test_a_full_disk_keeps_training_and_the_old_checkpoint_until_there_is_space(
    folder, monkeypatch, caplog
):
    disk = SimulatedDisk(monkeypatch)
    with Checkpointer(folder, build(), every=10**6, keep=1) as checkpointer:
        checkpointer.save()
        checkpointer.wait()
        disk.is_full = True
        checkpointer.step()
        checkpointer.save()
        while "could not save step_1: [Errno 122] Disk quota exceeded" not in caplog.text:
            checkpointer.step()
        assert (folder / "step_0/manifest.json").exists()
        disk.is_full = False
        while (folder / "step_0").exists():
            checkpointer.step()
    assert restored_step(folder) > 1


def test_frequent_saves_do_not_use_up_the_time_to_free_space(folder, monkeypatch, caplog):
    disk = SimulatedDisk(monkeypatch, seconds_until_retry=3600)
    with Checkpointer(folder, build(), every=1) as checkpointer:
        checkpointer.restore()
        disk.is_full = True
        for _ in range(20):
            checkpointer.step()
        with pytest.raises(ResurgeError, match=r"could not save step 20: .*quota"):
            checkpointer.wait()
        disk.is_full = False
    assert caplog.text.count("could not save") == 1
    assert names(folder) == ["step_20"]


def test_a_final_save_that_keeps_failing_is_an_error(folder, monkeypatch):
    SimulatedDisk(monkeypatch).is_full = True
    with pytest.raises(ResurgeError, match=r"could not save 5 times in a row: .*quota"):
        train(folder, 3)


def test_a_start_that_never_gets_space_is_an_error(folder, monkeypatch, caplog):
    train(folder, 2)
    fill_the_disk_for_folders(monkeypatch)
    with pytest.raises(ResurgeError, match=r"cannot write in .*No space.*; free disk space"):
        train(folder, 3)
    monkeypatch.undo()
    assert caplog.text.count("waiting for disk space") == 1
    assert restored_step(folder) == 2


def test_a_failed_save_says_whether_there_is_a_checkpoint(folder, monkeypatch):
    SimulatedDisk(monkeypatch).is_full = True
    with pytest.raises(ResurgeError, match="; there is no checkpoint; free disk space"):
        train(folder, 3)
