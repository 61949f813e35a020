"""Checkpoints that a release wrote restore every value, and training resumes from them."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from release import loops
from release.host import command_json
from release.stored import assert_holds, copy_checkpoints, describe, for_each_release

from ckpt.training.torch_internals import RELEASE
from resurge import Checkpointer, ResurgeError

pytestmark = for_each_release


def states_in(folder):
    return {c["name"]: c["state"] for c in command_json("ckpt", "verify", folder)["checkpoints"]}


def weights_in(values):
    return {key: text for key, text in values.items() if key.startswith("model/")}


def test_every_stored_checkpoint_is_valid(release, tmp_path):
    names = [path.stem for path in release.glob("checkpoints/*.json")]
    assert names
    for name in names:
        folder, _ = copy_checkpoints(release, name, tmp_path)
        assert states_in(folder) == {path.name: "whole" for path in folder.glob("[!.]*")}


def test_a_step_loop_resumes_between_two_micro_batches(release, tmp_path):
    folder, stored = copy_checkpoints(release, "steps", tmp_path)
    assert stored["5"]["gradients/0.weight"] != "None"

    found = loops.step_loop(folder, seed=1, last_step=8)

    assert_holds(found["5"], stored["5"])
    assert weights_in(found["8"]) != weights_in(found["5"])
    assert states_in(folder) == {"step_8": "whole", "step_5": "whole"}
    assert_holds(loops.step_loop(folder, seed=2, last_step=9)["8"], found["8"])


def test_the_stored_config_is_still_compared(release, tmp_path):
    folder, _ = copy_checkpoints(release, "steps", tmp_path)
    state = loops.make_state(1) | {"progress": loops.make_progress()}
    with (
        pytest.raises(ResurgeError, match=r"lr: 0\.01 -> 0\.5"),
        Checkpointer(folder, state, config=loops.CONFIG | {"lr": 0.5}) as checkpointer,
    ):
        checkpointer.restore()


def test_an_epoch_loop_resumes_in_mid_epoch(release, tmp_path):
    folder, stored = copy_checkpoints(release, "epochs", tmp_path)

    loops.epoch_loop(folder, 1, seen := [])

    assert_holds(seen[0]["before"], stored["values"])
    assert [entry["at"] for entry in seen] == [[1, 2], [1, 3], [2, 0], [2, 1], [2, 2], [2, 3]]
    epoch = [*stored["batches"], seen[0]["batch"], seen[1]["batch"]]
    assert sorted(sample for batch in epoch for sample in batch) == list(range(loops.SAMPLES))
    assert states_in(folder) == {"step_12": "whole", "step_6": "whole", "best": "whole"}


def test_a_named_checkpoint_is_restored(release, tmp_path):
    folder, stored = copy_checkpoints(release, "epochs", tmp_path)
    state = loops.make_state(1)
    with Checkpointer(folder, state) as checkpointer:
        assert checkpointer.restore("best") == 4
        assert_holds(loops.values_of(state), stored["best"])


@pytest.mark.parametrize("method", ["init_from", "export", "dcp.load"])
def test_the_weights_alone_are_read(release, method, tmp_path):
    folder, stored = copy_checkpoints(release, "steps", tmp_path)
    state = {"model": loops.make_state(1)["model"]}
    if method == "init_from":
        with Checkpointer(tmp_path / "new", state, init_from=folder) as checkpointer:
            assert checkpointer.restore() == 0
    elif method == "export":
        command_json("ckpt", "export", folder, tmp_path / "weights.pt")
        state["model"].load_state_dict(torch.load(tmp_path / "weights.pt"))
    else:
        if release.name == "61d87ba" and RELEASE >= (2, 16):
            pytest.skip("this torch's DCP refuses the non-zip files of format 1")
        dcp.load(state, checkpoint_id=folder / "step_5")
    assert describe(state) == weights_in(stored["5"])
