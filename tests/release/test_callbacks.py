"""A release's callbacks and their checkpoints still work. The trainers are slow to import."""

import pytest
from release.host import command_json
from release.loops import SAMPLES
from release.stored import assert_holds, copy_checkpoints, for_each_release
from release.surface import assert_kept, callbacks

pytestmark = for_each_release


@pytest.mark.parametrize("name", ["lightning", "huggingface"])
def test_a_trainer_resumes_in_mid_epoch(release, name, tmp_path, monkeypatch):
    from release import trainers  # not while tests are collected

    monkeypatch.chdir(tmp_path)
    folder, stored = copy_checkpoints(release, name, tmp_path)

    getattr(trainers, f"with_{name}")(folder, 1, seen := [])

    assert_holds(seen[0]["before"], stored["values"])
    assert [entry["step"] for entry in seen] == [7, 8]
    epoch = [*stored["batches"], *(entry["batch"] for entry in seen)]
    assert sorted(sample for batch in epoch for sample in batch) == list(range(SAMPLES))
    listed = command_json("ckpt", "verify", folder)["checkpoints"]
    assert [(entry["step"], entry["state"]) for entry in listed] == [(8, "whole"), (6, "whole")]


def test_the_surface_of_the_callbacks_is_kept(release, tmp_path):
    assert_kept(release, callbacks, tmp_path)
