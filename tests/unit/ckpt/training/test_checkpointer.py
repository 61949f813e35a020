"""The Checkpointer in one process."""

import json
from collections import Counter
from contextlib import closing

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from training import assert_identical, build, flip_a_byte, names, needs_cuda, restored_step, train

from ckpt.storage import directory
from ckpt.training.runtime import RankState
from resurge import Checkpointer, ResurgeError


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_resumed_run_is_bit_exact(tmp_path, folder, device):
    expected = train(tmp_path / "uninterrupted", 10, device=device)
    train(folder, 0, device=device)
    train(folder, 5, seed=1, device=device)
    resumed = train(folder, 10, seed=2, device=device)
    assert_identical(resumed["model"].state_dict(), expected["model"].state_dict())
    assert_identical(
        resumed["optimizer"].state_dict()["state"], expected["optimizer"].state_dict()["state"]
    )


def test_three_checkpoints_are_kept(folder):
    train(folder, 9)
    assert names(folder) == ["step_6", "step_8", "step_9"]


def test_native_dcp_reads_a_checkpoint(folder, tmp_path):
    trained, fresh = train(folder, 3), build(1)
    model, optimizer = get_state_dict(fresh["model"], fresh["optimizer"])
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "step_3")
    assert_identical(model, trained["model"].state_dict())
    assert_identical(optimizer["state"]["0.weight"], trained["optimizer"].state_dict()["state"][0])

    dcp_to_torch_save(folder / "step_3", tmp_path / "all.pt")
    assert_identical(torch.load(tmp_path / "all.pt", weights_only=False)["model"], dict(model))


def test_wrappers_leave_no_prefix_but_a_layer_called_module_keeps_its_name(folder):
    def model():
        return nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)})

    wrapped = model()
    Checkpointer(folder, {"model": torch.compile(nn.DataParallel(wrapped))}).close()
    keys = dcp.FileSystemReader(folder / "step_0").read_metadata().state_dict_metadata
    assert [key for key in keys if key.startswith("model")] == ["model.module.weight"]
    restored_step(folder, {"model": (bare := model())})
    assert_identical(bare.state_dict(), wrapped.state_dict())


def test_a_plain_dict_is_restored_completely_and_in_place(folder):
    values = {
        "empty": {},
        3: (1, None),
        "seen": Counter(a=2),
        "log": [{"loss": 0.5}, {}],
        "raw": b"\0",
    }
    tensors = {"ema": torch.ones(2), "grown": [torch.ones(3, dtype=torch.bfloat16), torch.ones(0)]}
    Checkpointer(folder, {"extra": values | tensors}).close()

    ema = torch.zeros(2)
    extra = {"ema": ema, "grown": [], "stale": 1}
    restored_step(folder, {"extra": extra})
    assert extra["ema"] is ema
    assert_identical({name: extra.pop(name) for name in tensors}, tensors)
    assert extra == values


@pytest.mark.parametrize("order", [["model", "extra"], ["extra", "model"]])
def test_tensors_share_memory_after_a_restore_only_if_they_did_when_saved(folder, order):
    def state():
        model = nn.Linear(1, 1)
        objects = {"model": model, "extra": {"best": model.weight.detach(), "bias": model.bias}}
        return {name: objects[name] for name in order}

    saved, loaded = state(), state()
    saved["extra"]["best"] = torch.full((1, 1), 7.0)
    Checkpointer(folder, saved).close()
    restored_step(folder, loaded)
    assert_identical(loaded["model"].state_dict(), saved["model"].state_dict())
    assert loaded["extra"]["best"].item() == 7
    assert loaded["extra"]["bias"] is loaded["model"].bias


def test_a_generator_resumes_where_it_was(folder):
    saved, loaded = torch.Generator().manual_seed(1), torch.Generator()
    Checkpointer(folder, {"shuffle": saved}).close()
    restored_step(folder, {"shuffle": loaded})
    assert torch.rand(1, generator=loaded) == torch.rand(1, generator=saved)


def test_optimizer_state_follows_names_not_positions(folder):
    def state(order):
        models = {"a": nn.Linear(2, 2, bias=False), "b": nn.Linear(2, 2, bias=False)}
        return models | {"sgd": torch.optim.SGD([models[n].weight for n in order], momentum=0.9)}

    saved, loaded = state("ab"), state("ba")
    (saved["a"].weight.sum() + 2 * saved["b"].weight.sum()).backward()
    saved["sgd"].step()
    Checkpointer(folder, saved).close()
    restored_step(folder, loaded)
    assert loaded["sgd"].state[loaded["b"].weight]["momentum_buffer"].tolist() == [[2, 2], [2, 2]]


def test_saving_a_step_again_keeps_the_later_state(folder):
    values = {"best": 1}
    with Checkpointer(folder, {"values": values}, every=1, keep=1) as checkpointer:
        checkpointer.step()
        values["best"] = 2
    assert names(folder) == ["step_1"]
    values.clear()
    assert restored_step(folder, {"values": values}) == 1
    assert values == {"best": 2}


def test_a_duration_saves_by_the_clock(folder):
    with Checkpointer(folder, {}, every="50ms") as checkpointer:
        while not names(folder):
            checkpointer.step()
        checkpointer.wait()
        assert (folder / names(folder)[0] / "manifest.json").exists()


def test_an_exception_saves_nothing(folder):
    with pytest.raises(KeyError), Checkpointer(folder, build()) as checkpointer:
        checkpointer.step()
        raise KeyError
    with pytest.raises(KeyError), closing(Checkpointer(folder, build())):
        raise KeyError
    assert names(folder) == []


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "manifest.json"])
@pytest.mark.parametrize(
    "damage",
    [flip_a_byte, lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:9])],
    ids=["flipped", "deleted", "truncated"],
)
def test_a_corrupt_checkpoint_is_quarantined(folder, name, damage):
    train(folder, 4)
    damage(folder / "step_4" / name)
    assert restored_step(folder) == 2
    assert names(folder) == ["step_2", "step_4.damaged"]


def test_a_run_whose_checkpoints_are_all_corrupt_stops_every_time(folder):
    train(folder, 4)
    for path in folder.glob("*/*.distcp"):
        flip_a_byte(path)
    for _ in range(2):
        with pytest.raises(ResurgeError, match=r"every checkpoint .* is corrupt .*checksum"):
            train(folder, 6)


def test_a_newer_format_is_refused_and_left_in_place(folder):
    train(folder, 4)
    (folder / "step_4/manifest.json").write_text(json.dumps({"version": directory.VERSION + 1}))
    with pytest.raises(ResurgeError, match="upgrade Resurge"):
        train(folder, 6)
    assert names(folder) == ["step_2", "step_4"]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (
            lambda: {"model": nn.Linear(2, 3)},
            r"model.weight is torch.float32\[3, 2\] but was saved",
        ),
        (lambda: {"model": nn.Linear(2, 2).double()}, "model.weight is torch.float64"),
        (lambda: {"model": nn.Linear(2, 2, bias=False)}, "model.bias is in only one"),
        (lambda: {"other": {}}, "has no 'other'"),
    ],
)
def test_a_state_that_does_not_fit_is_named(folder, state, message):
    Checkpointer(folder, {"model": nn.Linear(2, 2)}).close()
    with pytest.raises(ResurgeError, match=message), Checkpointer(folder, state()) as checkpointer:
        checkpointer.restore()


def test_forgetting_to_restore_overwrites_nothing(folder):
    train(folder, 2)
    with (
        pytest.raises(ResurgeError, match="call restore"),
        Checkpointer(folder, {}) as checkpointer,
    ):
        checkpointer.step()
    assert names(folder) == ["step_2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"every": 0}, "every=0"),
        ({"every": "soon"}, "every='soon'"),
        ({"keep": 0}, "keep=0"),
        ({"state": {"epoch": 3}}, r"state\['epoch'\] is of type int"),
        ({"state": {"nets": {"g": [nn.Linear(1, 1)]}}}, r"state\['nets'\]\['g'\]\[0\] cannot"),
        ({"state": nn.Linear(1, 1)}, "must map names"),
        ({"directory": "/dev/null/x"}, "cannot make /dev/null/x"),
    ],
)
def test_bad_arguments_are_refused_at_once(folder, arguments, message):
    with pytest.raises(ResurgeError, match=message):
        Checkpointer(**{"directory": folder, "state": {}} | arguments)


def test_milestones_escape_rotation(folder):
    train(folder, 12, every=2, keep=1, keep_every=5)
    assert names(folder) == ["step_10", "step_12", "step_5"]
    train(folder, 14, keep=1)
    assert names(folder) == ["step_10", "step_14", "step_5"]


def test_the_state_follows_the_calls(folder):
    train(folder, 2)
    with Checkpointer(folder, build()) as checkpointer:
        runtime = checkpointer._runtime
        assert runtime.state is RankState.NEW
        for call, expected in [
            (checkpointer.restore, RankState.RESTORED),
            (checkpointer.save, RankState.RESTORED),
            (checkpointer.step, RankState.TRAINING),
            (lambda: checkpointer.restore("step_2"), RankState.INSPECTING),
            (lambda: checkpointer.save("best"), RankState.INSPECTING),
            (checkpointer.step, RankState.TRAINING),
        ]:
            call()
            assert runtime.state is expected
    assert runtime.state is RankState.CLOSED


def test_close_does_not_repeat_the_save_of_a_step_that_was_restored_by_name(folder):
    train(folder, 4, every=2)
    with Checkpointer(folder, build()) as checkpointer:
        checkpointer.restore()
        checkpointer.restore("step_2")
        checkpointer.save()
        checkpointer.wait()
        saved = (folder / "step_2/manifest.json").read_bytes()
    assert (folder / "step_2/manifest.json").read_bytes() == saved


@pytest.mark.parametrize("method", ["restore", "step", "save"])
def test_a_closed_checkpointer_refuses_calls(folder, method):
    (checkpointer := Checkpointer(folder, {})).close()
    with pytest.raises(ResurgeError, match="is closed"):
        getattr(checkpointer, method)()


@pytest.mark.parametrize("first", ["restore", "step", "save"])
def test_restore_must_come_first_and_once(folder, first):
    with Checkpointer(folder, {}) as checkpointer:
        getattr(checkpointer, first)()
        with pytest.raises(ResurgeError, match=r"call restore\(\) once"):
            checkpointer.restore()


def test_exiting_with_zero_saves_the_final_state(folder):
    with pytest.raises(SystemExit), Checkpointer(folder, {}) as checkpointer:
        checkpointer.step()
        raise SystemExit(0)
    assert names(folder) == ["step_1"]


def test_two_checkpointers_in_one_loop_give_a_warning(caplog):
    with Checkpointer("a", {}), Checkpointer("b", {}) as second:
        second.step()
    assert caplog.text.count("give all the state to one") == 1
