"""Restarts from the snapshot in memory: in place, and from a peer's copy when a node is lost."""

import json
import os
import re
import signal
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from launching import (
    RESURGE,
    RESURGE_RUN,
    WATCHED,
    await_log,
    await_steps,
    finish,
    log,
    started,
    worker_pid,
)
from outages import lost_mount
from ports import free_port
from support import SCRIPTS, run

from resurge.site.run_watcher import wait_until

COUNTING = WATCHED, SCRIPTS / "counting.py"
OFTEN = json.dumps({"snapshot_every": 1})


def steps_redone():
    steps = [int(step) for step in re.findall(r"(?m)^step (\d+) of", log())]
    return [last + 1 - following for last, following in pairwise(steps) if following <= last]


def restart(number):
    os.kill(worker_pid(number % 2), signal.SIGKILL)
    wait_until(lambda: log().count(" from memory") == number, f"restore {number}")
    await_steps(2)


def test_with_a_snapshot_at_every_step_a_restart_redoes_two_at_most_and_reads_no_file():
    with started(*RESURGE_RUN, *COUNTING, OFTEN) as launcher:
        await_steps(2)
        for number in (1, 2, 3):
            restart(number)
        await_log("resurge: saved step")  # in the background, long before `every` is due
        finish(launcher)
    assert max(steps_redone(), default=0) <= 2
    assert not Path("disk-reads").exists()


@pytest.mark.parametrize("hangs", [True, False], ids=["hung", "failing"])
def test_restarts_need_no_checkpoint_directory(hangs):
    with started(*RESURGE_RUN, *COUNTING, OFTEN) as launcher:
        await_steps(2)
        with lost_mount("checkpoints", hangs=hangs):
            for number in (1, 2):
                restart(number)
        finish(launcher)
    assert max(steps_redone(), default=0) <= 2
    assert run("resurge", "ckpt", "verify", "checkpoints").stdout


def test_a_snapshot_that_is_damaged_in_memory_is_never_used():
    with started(*RESURGE_RUN, *COUNTING, json.dumps({"every": 5})) as launcher:
        await_log("saved step 10")
        Path("hold-1").touch()
        os.kill(worker_pid(1), signal.SIGKILL)
        await_log("restart 1")
        for descriptor in Path(f"/proc/{launcher.pid}/fd").iterdir():
            if "resurge-snapshot" in str(descriptor.resolve()):
                with descriptor.open("r+b") as buffer:
                    os.pwrite(buffer.fileno(), b"damaged", 1 << 16)
        Path("hold-1").unlink()
        await_log("cannot restore from memory")
        await_steps(2)
        finish(launcher)
    assert Path("disk-reads").exists()


STAGES = """
import torch, resurge
for stage in ("first", "second"):
    state = {"count": torch.zeros(())}
    with resurge.Checkpointer(stage, {"state": state}, snapshot_every=1) as checkpointer:
        for step in range(checkpointer.restore(), 9):
            state["count"] += 1
            checkpointer.step()
            if (stage, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("second", 6, "0"):
                os.kill(os.getpid(), signal.SIGKILL)
    assert state["count"] == 9"""


def test_the_snapshot_of_a_later_checkpointer_is_written_out_before_an_earlier_one_starts(script):
    text = run(RESURGE, "run", script(STAGES)).stderr
    step = re.search(r"saved step ([67]) from the workers' memory", text)[1]
    assert re.search(rf"restored step {step} from \S+/second", text)


def test_a_script_that_closes_right_after_a_restore_from_memory_saves_it(script):
    name = script("""
import resurge
with resurge.Checkpointer("checkpoints", {"state": {}}, snapshot_every=1) as checkpointer:
    if not checkpointer.restore():
        for _ in range(5):
            checkpointer.step()
        os.kill(os.getpid(), signal.SIGKILL)""")
    step = re.search(r"restored step (\d) from memory", run(RESURGE, "run", name).stderr)[1]
    assert Path(f"checkpoints/step_{step}/manifest.json").exists()


@pytest.fixture
def nodes(monkeypatch):
    """Return a function that starts launchers of one rank each, and returns them in order."""
    monkeypatch.setenv("RESURGE_JOB_KEY", "a key for this test")

    def start(count, *flags):
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--peer-timeout=600"]
        command = [RESURGE, "run", *meeting, "--rdzv-conf=last_call_timeout=600", *flags]
        return [
            stack.enter_context(started(*command, f"--node-rank={rank}", *COUNTING, OFTEN))
            for rank in range(count)
        ]

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("flags", "count", "ranks_after"),
    [(["--nnodes=3", "--spares=1"], 4, 3), (["--nnodes=2:3"], 3, 2)],
    ids=["a spare", "the survivors"],
)
def test_a_lost_nodes_shard_comes_from_its_partner(nodes, flags, count, ranks_after):
    launchers = nodes(count, *flags)
    await_steps(3, 8)
    launchers.pop(1).kill()  # it is noticed long before the timeout
    await_log(" from memory")
    await_steps(ranks_after)
    finish(*launchers)
    assert max(steps_redone(), default=0) <= 2
    assert not Path("disk-reads").exists()


def test_a_node_that_is_lost_during_a_copy_leaves_the_copy_before(nodes):
    first, second, spare = nodes(3, "--nnodes=2", "--spares=1", "--peer-copy-rate=0.005")
    await_steps(2, 5)  # each of them waits for a copy, which takes most of a second
    second.kill()
    await_log(" from memory")
    finish(first, spare)
    assert not Path("disk-reads").exists()


def test_a_second_loss_during_the_recovery_is_recovered_from_too(nodes):
    launchers = nodes(6, "--nnodes=4", "--spares=2")
    await_steps(4, 8)
    Path("hold-0").touch()
    launchers.pop(1).kill()
    await_log("restart 1")
    launchers.pop(1).kill()  # rank 2, whose copy is with rank 0
    await_log("restart 2")
    Path("hold-0").unlink()
    await_log(" from memory")
    await_steps(4)
    finish(*launchers)
    assert not Path("disk-reads").exists()


def test_a_node_that_is_lost_with_its_partner_sends_all_ranks_to_the_disk(nodes):
    first, second, third, *spares = nodes(5, "--nnodes=3", "--spares=2")
    await_steps(3, 8)
    os.kill(worker_pid(0), signal.SIGKILL)  # so that there is a checkpoint
    await_log("resurge: saved step")
    await_steps(3, 8)
    psutil.Process(third.pid).suspend()
    second.kill()
    third.kill()
    await_log("all ranks resume from disk")
    await_steps(3)
    finish(first, *spares)
    assert Path("disk-reads").exists()
