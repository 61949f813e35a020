"""The `resurge ckpt` commands."""

import json
import os
import pty

import pytest
import torch
from launching import RESURGE
from safetensors.torch import load_file
from support import assert_one_line_error, run
from training import assert_identical, build, flip_a_byte, train

from resurge import Checkpointer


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
        "corrupt: __0_0.distcp fails"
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
    assert "step_3" in run(RESURGE, "ckpt", "export", folder, name).stdout
    assert_identical(load(name), dict(trained["model"].state_dict()))
    assert_one_line_error(run(RESURGE, "ckpt", "export", folder, name, check=False), "--force")


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["ls", "nowhere"], "no directory nowhere"),
        (["verify", "."], "holds none"),
        (["export", ".", "w.pt"], "holds none"),
        (["export", ".", "w.bin"], ".safetensors or .pt"),
    ],
)
def test_bad_paths_get_one_line(argv, expected):
    assert_one_line_error(run("resurge", "ckpt", *argv, check=False), expected)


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
