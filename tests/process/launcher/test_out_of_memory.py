"""Under a real memory cgroup: what an OOM kill is called, and that snapshots give way."""

import re
from pathlib import Path

from outages import memory_limit
from support import run

LIMIT_MIB = 1500

TRAINING = """
import torch, resurge
from ckpt.storage.memory_limit import Cgroup
from ckpt.ipc import node_buffers

def snapshot_mib():
    return sum(buffer.size_in_memory() for buffer in node_buffers()) >> 20

def use_all_but(mib, wait=lambda left: None):
    "Of the memory that there would be without snapshots."
    ballast = []
    while (left := (min(Cgroup().available()) >> 20)) + snapshot_mib() > mib:
        wait(left)
        ballast.append(bytearray(16 << 20))

state = {"x": torch.zeros(25 << 20)}
with resurge.Checkpointer("checkpoints", {"state": state}, every=1) as checkpointer:
    for step in range(checkpointer.restore(), 6):
        state["x"] += 1
        if step == 4:
            checkpointer.wait()
            print("snapshots:", snapshot_mib() // 100)
            %s
        checkpointer.step()
assert state["x"].min() == state["x"].max() == 6
"""


def launch(name):
    with memory_limit(LIMIT_MIB) as members:
        return run("sh", "-c", f"echo $$ >{members}; exec resurge run {name}", check=False)


def test_snapshots_are_counted_after_a_restart_and_give_way_to_a_peak(script):
    peak = """os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.abort()
            def wait(left):
                while left < 60 and snapshot_mib():
                    time.sleep(0.01)
            use_all_but(80, wait)"""
    done = launch(script(TRAINING % peak))
    assert (done.returncode, done.stdout) == (0, "snapshots: 2\n" * 2), done.stderr
    assert done.stderr.count("resurge: restart ") == 1, done.stderr
    assert "memory is short for snapshots" in done.stderr


def test_an_oom_kill_is_named_and_tried_again_without_snapshots(script):
    done = launch(script(TRAINING % f"bytearray({LIMIT_MIB} << 20)"))
    assert done.returncode == 1
    first, second = re.findall(r"resurge: restart .*", done.stderr)
    assert re.search(rf"limit of {LIMIT_MIB} MiB, with a peak of {LIMIT_MIB} MiB; snapshots", first)
    assert "snapshots" not in second
    assert re.search(
        r"failed: the same error twice at the same step: .* \[host_oom\]$", done.stderr
    )
    assert Path("checkpoints/step_4").exists()
