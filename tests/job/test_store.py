import itertools
import os
import signal
import sys

import pytest

from ckpt.store.directory import CheckpointDirectory
from ckpt.store.interval import Interval
from ckpt.store.manifest import Manifest, read_manifest, sum_file, verify_file


def save(directory, step, text):
    folder = directory.begin(step)
    (folder / "data").write_text(text)
    files = {"data": sum_file(folder / "data")}
    directory.commit(folder, Manifest(step=step, world_size=1, attempt=None, files=files), keep=1)


def save_and_be_killed(directory, step, operations):
    """Return whether the save made that many file operations, and so was killed."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == signal.SIGKILL
    count = itertools.count()

    def audit(event, _):
        if (
            event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
            and next(count) == operations
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(audit)
        save(directory, step, "new")
    finally:
        os._exit(0)


@pytest.mark.parametrize("step", [2, 1], ids=["next-step", "same-step"])
def test_a_kill_at_any_file_operation_leaves_a_whole_checkpoint(tmp_path, step):
    found = []
    for operations in itertools.count():
        directory = CheckpointDirectory(tmp_path / str(operations))
        save(directory, 1, "old")
        if not save_and_be_killed(directory, step, operations):
            break
        for checkpoint in directory.checkpoints():
            verify_file(checkpoint.folder / "data", read_manifest(checkpoint.folder).files["data"])
        found.append((directory.checkpoints()[0].folder / "data").read_text())
        save(directory, 3, "later")
        assert [path.name for path in directory.path.iterdir()] == ["step_3"]
    assert [text for text, _ in itertools.groupby(found)] == ["old", "new"]


def test_folders_that_are_not_ours_are_never_deleted(tmp_path):
    for name in ("step_1", "step_final", "logs"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "precious").touch()
    for step in (2, 3):
        save(CheckpointDirectory(tmp_path), step, "x")
    assert len(list(tmp_path.glob("*/precious"))) == 3


def test_a_link_to_another_runs_checkpoint_is_only_unlinked(tmp_path):
    save(CheckpointDirectory(tmp_path / "first"), 1, "x")
    (tmp_path / "second").mkdir()
    (tmp_path / "second/step_1").symlink_to(tmp_path / "first/step_1")
    save(CheckpointDirectory(tmp_path / "second"), 2, "y")
    assert (tmp_path / "first/step_1/data").read_text() == "x"
    assert [path.name for path in (tmp_path / "second").iterdir()] == ["step_2"]


def test_auto_follows_young_and_daly_up_to_half_an_hour():
    auto = Interval.parse("auto")
    assert auto.seconds_until_due(save_seconds=10, gpus=10_000) == pytest.approx(1039, abs=1)
    assert auto.seconds_until_due(save_seconds=10, gpus=8) == 1800
