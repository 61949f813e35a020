"""`resurge explain` as a command, and errors that come from another process."""

import errno
import json
from pathlib import Path

import pytest
import torch
from support import assert_one_line_error, run

from ckpt.diagnosis.classify import classify
from slurm_hooks.core.causes import Cause

PEER = "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:5] Connection closed by peer"
BUG = "[rank3]: KeyError: 'étiquette'"


def test_explain_prints_the_cause_as_json_or_as_plain_text():
    Path("job.out").write_text(f"{PEER}\n{BUG}\x1b]0;title\a\n")
    report = json.loads(run("resurge", "explain", "job.out", "--json").stdout)
    assert (report["cause"], report["node_action"], report["rank"]) == ("user_error", "none", 3)
    assert [line["number"] for line in report["lines"]] == [2]
    printed = run("resurge", "explain", "-", input=Path("job.out").read_text()).stdout
    assert printed.startswith(f"cause: user_error, first on rank 3\n  line 2: {BUG}")
    assert "\x1b" not in printed
    assert_one_line_error(run("resurge", "explain", ".", check=False), "Is a directory")


class Unreadable(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise OSError(errno.ESTALE, "Stale file handle", "/data/shard")


def test_an_error_from_a_loaders_worker_keeps_its_cause():
    loader = torch.utils.data.DataLoader(
        Unreadable(), num_workers=1, multiprocessing_context="fork"
    )
    with pytest.raises(OSError) as caught:
        list(loader)
    assert classify(caught.value).cause is Cause.STORAGE
