"""Processes that die in the middle of a save, or with a snapshot in memory."""

import itertools
import os
import re
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launching import RESURGE_RUN, TORCHRUN
from ranks import Killed, on_ranks
from support import run
from torch import nn
from training import names

from ckpt.storage import io
from ckpt.storage.listing import list_checkpoints, verify_checkpoint
from resurge import Checkpointer

FILE_OPERATIONS = {
    "open",
    "write",
    "fsync",
    "mkdir",
    "link",
    "replace",
    "rename",
    "unlink",
    "rmdir",
}


def marked(step):
    """Every value tells its step, and its rank if it has one. Frozen weights will be linked."""
    model, frozen = nn.Linear(2, 2), nn.Linear(1024, 512).requires_grad_(False)
    state = {"model": model, "frozen": frozen, "own": {"mark": torch.zeros(2)}}
    nn.init.constant_(frozen.weight, step > 0)
    nn.init.zeros_(frozen.bias)
    mark(state, step)
    return state


def mark(state, step):
    nn.init.constant_(state["model"].weight, step)
    state["own"]["mark"].copy_(torch.tensor([step, dist.get_rank()]))
    state["own"]["step"] = step


def save_and_die(folder, victim, fatal_count, last_step):
    count = itertools.count()

    def watch(_frame, event, function):
        is_counted = is_armed and event == "c_call" and function.__name__ in FILE_OPERATIONS
        is_writer = threading.current_thread().name.startswith("resurge-writer")
        if is_counted and is_writer and next(count) == fatal_count:
            os.kill(os.getpid(), signal.SIGKILL)

    is_armed, state = False, marked(1)
    io.THREADS = 1  # so that the operations come in one order
    threading.setprofile(watch)
    checkpointer = Checkpointer(folder, state, every=1, keep=1)
    checkpointer.step()
    checkpointer.wait()
    is_armed = dist.get_rank() == victim
    mark(state, last_step)
    checkpointer.step() if last_step == 2 else checkpointer.save()
    checkpointer.wait()


def resume(folder):
    state = marked(0)
    with Checkpointer(folder, state, keep=1) as checkpointer:
        step = checkpointer.restore()
        assert state["own"]["mark"].tolist() == [step, dist.get_rank()]
        assert state["own"]["step"] == step
        assert state["model"].weight.eq(step).all() and state["frozen"].weight.eq(1).all()
        checkpointer.step()
    return step


def resume_each(folders):
    return tuple(map(resume, folders))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "victim", "last_step", "outcomes"),
    [(1, 0, 2, [1, 2]), (2, 0, 2, [1, 2]), (2, 1, 2, [1]), (1, 0, 1, [1])],
    ids=["one rank", "first of two", "second of two", "the same step again"],
)
def test_a_writer_killed_at_any_file_operation_leaves_a_valid_checkpoint(
    tmp_path, size, victim, last_step, outcomes
):
    crashed = []
    for fatal_count in itertools.count():
        folder = tmp_path / str(fatal_count)
        try:
            on_ranks(size, save_and_die, folder, victim, fatal_count, last_step)
            break
        except Killed:
            crashed.append(folder)
    (resumed,) = set(on_ranks(size, resume_each, crashed))
    assert [names(folder) for folder in crashed] == [[f"step_{step + 1}"] for step in resumed]
    assert len(resumed) > 8
    assert [step for step, _ in itertools.groupby(resumed)] == outcomes


def test_every_ranks_state_is_restored_from_memory(script):
    name = script("""
import pathlib, torch, torch.distributed as dist, resurge
dist.init_process_group("gloo")
state = {"own": {"data": torch.zeros(1 << 16)}}
with resurge.Checkpointer("checkpoints", state) as checkpointer:
    if not checkpointer.restore():
        state["own"]["data"] += 1 + dist.get_rank()
        checkpointer.step()
        checkpointer.save()
        checkpointer.wait()
        for path in pathlib.Path("checkpoints").glob(f"*/__{dist.get_rank()}_[0-9]*"):
            path.write_bytes(bytes(path.stat().st_size))
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    assert state["own"]["data"].eq(1 + dist.get_rank()).all()""")
    assert "restored step 1" in run(*RESURGE_RUN, name).stderr


COUNTING = """
import torch, torch.distributed as dist, resurge
from ckpt import ipc
dist.init_process_group("gloo")
rank = dist.get_rank()
state = {"shared": torch.zeros(1 << 16), "own": torch.zeros(())}
with resurge.Checkpointer("checkpoints", {"state": state}, every="1h") as checkpointer:
    step = checkpointer.restore()
    assert state["shared"].eq(step).all() and state["own"] == step * (rank + 1)
    while sys.argv[1:] == ["die"]:
        state["shared"] += 1
        state["own"] += rank + 1
        checkpointer.step()
        dist.barrier()
        sealed = [buffer.shard() for buffer in ipc.node_buffers()]
        if rank == 1 and all(sealed):
            print("newest in memory:", max(s.id.step for s in sealed), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_launcher_flushes_the_snapshot_of_dead_workers(script):
    before = set(Path("/dev/shm").glob("*resurge*"))
    done = run(*RESURGE_RUN, "--max-restarts=0", script(COUNTING), "die", check=False)
    assert done.returncode == 75
    step = int(re.findall(r"saved step (\d+) from the workers' memory", done.stderr)[0])
    assert step >= int(done.stdout.split()[-1]) > 0
    (entry,) = list_checkpoints(Path("checkpoints"))
    assert (entry.step, verify_checkpoint(entry).state) == (step, "whole")
    assert f"restored step {step} " in run(*TORCHRUN, "script.py").stderr
    assert set(Path("/dev/shm").glob("*resurge*")) == before


def test_a_script_that_ends_without_closing_finishes_its_save(script):
    name = script("""
import torch, resurge
resurge.Checkpointer("checkpoints", {"state": {"x": torch.ones(1 << 24)}}, every=1).step()""")
    run(sys.executable, name)
    assert [verify_checkpoint(entry).state for entry in list_checkpoints(Path("checkpoints"))] == [
        "whole"
    ]
