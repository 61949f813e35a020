"""Other frameworks' checkpoints: a save that stops after any file, or within one, is torn."""

import io
import json
import os
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from ckpt.storage import layouts
from ckpt.storage.layouts import find_checkpoints
from ckpt.storage.listing import list_checkpoints, verify_checkpoint
from slurm_hooks.core.errors import ResurgeError

WEIGHTS = {"w": torch.arange(500.0)}
SAFETENSORS = safetensors.torch.save(WEIGHTS)


def saved(**fields):
    torch.save(WEIGHTS | fields, file := io.BytesIO())
    return file.getvalue()


def dcp_files(prefix):
    dcp.save(WEIGHTS, checkpoint_id="stock")
    names = ("__0_0.distcp", ".metadata")
    return {f"{prefix}/{name}": Path("stock", name).read_bytes() for name in names}


def trainer(step):
    files = {
        "model.safetensors": SAFETENSORS,
        "training_args.bin": saved(),
        "optimizer.pt": saved(),
        "scheduler.pt": saved(),
        "rng_state_0.pth": saved(),
        "trainer_state.json": json.dumps({"global_step": step}).encode(),
        "rng_state_1.pth": saved(),
    }
    return {f"checkpoint-{step}/{name}": data for name, data in files.items()}


def accelerate(step):
    files = {"model.safetensors": SAFETENSORS, "optimizer.bin": saved()}
    files |= {f"random_states_{rank}.pkl": saved() for rank in range(2)}
    return {f"checkpoints/checkpoint_{step}/{name}": data for name, data in files.items()}


def deepspeed(step):
    header = {"global_steps": step, "dp_world_size": 2, "mp_world_size": 1, "param_shapes": []}
    files = {"mp_rank_00_model_states.pt": saved(**header)}
    files |= {f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt": saved() for rank in range(2)}
    return {f"global_step{step}/{name}": data for name, data in files.items()}


def megatron(step):
    name = f"iter_{step:07}"
    return {f"{name}/common.pt": saved(), **dcp_files(name), f"{name}/metadata.json": b'{"a": 1}'}


def lightning(step):
    fields = {"global_step": step, "pytorch-lightning_version": "2.6", "optimizer_states": []}
    return {f"version_0/checkpoints/epoch=0-step={step}.ckpt": saved(**fields)}


# The files of one save, in the order in which they are written
SAVES = {
    "transformers": trainer,
    "accelerate": accelerate,
    "deepspeed": deepspeed,
    "megatron": megatron,
    "dcp": lambda step: dcp_files(f"checkpoint/step-{step}"),
    "lightning": lightning,
    "torch.save": lambda step: {f"ckpt_{step}.pt": saved(iter_num=step)},
}


def write(root, files, time=0):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
        os.utime(root / name, (time, time))


@pytest.mark.parametrize("layout", SAVES)
def test_a_save_is_complete_only_with_its_last_byte(folder, layout):
    write(folder, SAVES[layout](9))
    (older,) = find_checkpoints(folder, ranks=2)
    assert (older.layout, older.problem) == (layout, "")
    for name, data in SAVES[layout](10).items():
        for size in (0, 3, len(data) // 2, len(data) - 1):
            write(folder, {name: data[:size]}, time=size + 1)
            found = find_checkpoints(folder, ranks=2)
            assert [c.path for c in found if not c.problem] == [older.path], (name, size)
            assert len(found) == 2
        write(folder, {name: data}, time=10**6)
    newest, _ = find_checkpoints(folder, ranks=2)
    step = None if layout == "accelerate" else 10  # its numbers count saves
    assert (newest.layout, newest.step, newest.problem) == (layout, step, "")
    assert newest.path != older.path


@pytest.mark.parametrize("layout", SAVES)
def test_ls_and_verify_read_each_layout(folder, layout):
    write(folder, SAVES[layout](9))
    (entry,) = list_checkpoints(folder)
    assert (entry.layout, entry.state) == (layout, "stock")
    has_crcs = layout in ("deepspeed", "lightning", "torch.save")
    assert verify_checkpoint(entry).state == ("whole" if has_crcs else "stock")
    assert [alone.layout for alone in list_checkpoints(Path(entry.path))] == [layout]


def test_verify_finds_a_flipped_bit_in_a_torch_file(folder):
    data = bytearray(saved())
    data[data.index(WEIGHTS["w"].numpy().tobytes()) + 99] ^= 1
    write(folder, {"ckpt.pt": data})
    (entry,) = list_checkpoints(folder)
    assert (entry.state, verify_checkpoint(entry).state) == ("stock", "damaged")


def test_reading_a_checkpoint_runs_none_of_its_code(folder):
    class Command:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    write(folder, {"ckpt.pt": saved(step=7, hook=Command())})
    write(folder, {"step-1/.metadata": pickle.dumps(Command())})
    assert {checkpoint.step for checkpoint in find_checkpoints(folder)} == {1, 7}
    assert not Path("ran").exists()


def test_what_is_no_checkpoint_is_left_alone(folder):
    write(folder, {"step_5/sample.png": b"x", "notes.pt": b"text", "train.bin": b"", "log": b""})
    assert find_checkpoints(folder) == []


def test_a_directory_that_is_too_large_is_refused(folder, monkeypatch):
    write(folder, {f"image-{number}": b"" for number in range(3)})
    monkeypatch.setattr(layouts, "MAX_ENTRIES", 2)
    with pytest.raises(ResurgeError, match="name the directory of the checkpoints"):
        find_checkpoints(folder)


@pytest.mark.parametrize(
    ("layout", "tracker", "stale", "expected"),
    [
        ("deepspeed", "latest", "global_step10", "global_step9"),
        ("megatron", "latest_checkpointed_iteration.txt", "", "9"),
        ("transformers", "latest", "/runs/checkpoint-10", "/runs/checkpoint-9"),
        ("transformers", "latest", "my own notes", "my own notes"),
    ],
)
def test_latest_is_pointed_at_the_newest_complete_one(folder, layout, tracker, stale, expected):
    write(folder, SAVES[layout](9) | {tracker: stale.encode()})
    layouts.update_latest(folder, folder, *find_checkpoints(folder))
    assert (folder / tracker).read_text() == expected


def test_quarantine_overwrites_nothing_and_keeps_out_of_accelerates_way(folder):
    for _ in range(2):
        write(folder, accelerate(1))
        layouts.quarantine(folder / "checkpoints", folder / "checkpoints/checkpoint_1")
    assert list((folder / "checkpoints").iterdir()) == []
    assert len(list(folder.glob(".quarantine/checkpoints/*/optimizer.bin"))) == 2
    assert find_checkpoints(folder) == []
