"""Listing, verifying and exporting run no code from a checkpoint. Each plants a `mkdir`."""

import enum
import io
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from training import assert_identical, build, train

from ckpt.storage.directory import INDEX
from ckpt.training import allow_list, dcp_format
from ckpt.training.load.export import export_weights
from ckpt.training.save import plan
from resurge import Checkpointer, ResurgeError


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


class Tagged(torch.Tensor):
    pass


class Colour(enum.Enum):
    RED = 1


@pytest.fixture(autouse=True)
def nothing_has_run():
    yield
    assert not Path("planted").exists()


def export(checkpoint, **options):
    return export_weights(checkpoint, Path("weights.pt"), "model", **options)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_code_in_a_dcp_index_is_left_out(folder):
    weights = dict(build()["model"].state_dict())
    dcp.save({"model": weights, "other": Planted()}, checkpoint_id=folder)
    index = pickle.loads((folder / INDEX).read_bytes())
    index.extension = Planted()
    (folder / INDEX).write_bytes(pickle.dumps(index))
    assert_identical(export(folder), weights)


def test_code_in_a_skeleton_is_left_out(folder, monkeypatch):
    def planted_hints(hints):
        return pickle_hints(hints._replace(changes={"model": (Planted(), None)}))

    pickle_hints = dcp_format.pickle_hints
    for module in (dcp_format, plan):
        monkeypatch.setattr(module, "pickle_hints", planted_hints, raising=False)
    trained = train(folder, 2)
    assert b"planted" in (folder / "step_2/rank_0.pickle").read_bytes()
    assert_identical(export(folder / "step_2"), dict(trained["model"].state_dict()))


def test_a_tensor_class_that_is_not_known_needs_trust(folder):
    model = torch.nn.Module()
    model.register_buffer("tagged", torch.ones(2).as_subclass(Tagged))
    with Checkpointer(folder, {"model": model}) as checkpointer:
        checkpointer.step()
    with pytest.raises(ResurgeError, match=r"needs '.*\.Tagged', which could run .* --trust"):
        export(folder / "step_1")
    assert export(folder / "step_1", trust=True)["tagged"].tolist() == [1, 1]


@pytest.mark.parametrize("value", [Planted(), eval, torch.hub.load, Colour.RED, Tagged])
def test_what_is_not_listed_is_refused(value):
    with pytest.raises(allow_list.NotAllowed):
        allow_list.load(io.BytesIO(pickle.dumps(value)))


@pytest.mark.parametrize("name", ["os", "os.mkdir", "dataclass", "torch.load", "__builtins__"])
def test_an_allowed_module_leads_nowhere_else(name):
    with pytest.raises(allow_list.NotAllowed):
        allow_list.find_allowed("torch.distributed.checkpoint.metadata", name)


def test_a_nested_torch_file_is_read_with_weights_only():
    load = allow_list.find_allowed("torch.serialization", "load")
    torch.save(Planted(), file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError):
        load(io.BytesIO(file.getvalue()), weights_only=False)
