"""Runs with on_spike="skip" meet poisoned batches and simulated bit flips."""

import json
import re
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from launching import RESURGE, await_log, log, started
from ports import free_port
from ranks import on_ranks
from scripts.spiky import learn
from support import SCRIPTS
from training import assert_identical

from ckpt.storage.directory import steps

SPIKY = SCRIPTS / "spiky.py"


def launch(ranks, **settings):
    flags = f"--nproc-per-node={ranks}", "--max-restarts=0"  # so that going back must be free
    with started(RESURGE, "run", *flags, SPIKY, json.dumps(settings)) as launcher:
        assert launcher.wait(240) == 0


def assert_as_if_undisturbed(ranks, **settings):
    expected = on_ranks(ranks, partial(learn, "reference", undisturbed=True, **settings))
    assert_identical([torch.load(f"weights-{rank}.pt") for rank in range(ranks)], expected)


@pytest.mark.parametrize("source", ["GlobalBatches", "batches", "should_skip"])
def test_each_poisoned_batch_is_left_out_and_no_other(source):
    poisoned = {15: "nan", 51: "large", 74: "gradient", 90: "large", 91: "nan"}
    launch(2, source=source, poisoned=poisoned)
    assert log().count("and the loss spike is gone") == 4
    assert_as_if_undisturbed(2, source=source, poisoned=poisoned)


def test_a_later_resume_leaves_out_the_same_batches_without_going_back():
    settings = {"poisoned": {30: "large", 60: "large"}, "keep": 9}
    launch(2, **settings)
    assert not Path("checkpoints/.run/spikes.json").exists()
    for entry in steps(Path("checkpoints")):  # a restart may have added one, by the clock
        if entry.step > 75:
            shutil.rmtree(entry.path)
    Path("log").unlink()
    launch(2, on_spike="warn", **settings)
    assert "restored step 75" in log() and "spike" not in log()
    assert_as_if_undisturbed(2, **settings)


def test_each_bit_flip_is_put_down_to_its_rank_and_no_batch_is_left_out():
    flips = {30: [2, "activation"], 50: [0, "gradient"], 74: [1, "weight"], 99: [2, "gradient"]}
    flips[120] = [1, "activation"]  # whose verdict comes as the workers end
    launch(3, flips=flips, snapshot_every=10)
    ranks = ["2", "0", "1", "2", "1"]
    assert re.findall(r"rank (\d) alone differed first", log()) == ranks
    assert re.findall(r"rank (\d) on .* in a replay; asking for a check", log()) == ranks
    assert "restored step 70 from memory" in log()
    assert_as_if_undisturbed(3)


def test_a_suspect_rank_moves_to_a_spare(monkeypatch):
    monkeypatch.setenv("RESURGE_JOB_KEY", "a key for this test")
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [RESURGE, "run", *meeting, "--rdzv-conf=last_call_timeout=600", "--nnodes=2"]
    script = SPIKY, json.dumps({"flips": {40: [1, "weight"]}})
    Path("hold-80").touch()
    with ExitStack() as stack:
        launchers = [
            stack.enter_context(started(*command, "--spares=1", f"--node-rank={rank}", *script))
            for rank in range(3)
        ]
        await_log("asking for a check of the node")
        Path("hold-80").unlink()
        assert [launcher.wait(240) for launcher in launchers] == [0] * 3
    assert re.search(r"restart 2, with 2 ranks.*rank 1 on .* computed something else", log())
    assert_as_if_undisturbed(2)


def test_a_script_that_cannot_leave_a_batch_out_is_told_how_and_trains_on():
    launch(2, source="a list", poisoned={60: "large"})
    assert "to leave it out the script must take batches from" in log()
    assert log().count("restart ") == 1
