"""A node's ranks meet in their launcher's store, and only the first talks to the job's."""

from contextlib import ExitStack
from pathlib import Path

import pytest
from launching import RESURGE, log, started
from ports import free_port

SCRIPT = """
import os, sys, torch.distributed as dist, resurge
from ckpt.training.collectives import CollectiveError, StoreCollectives

dist.init_process_group("gloo")
rank = dist.get_rank()
if sys.argv[1] == "flat" and rank == 3:
    del os.environ["RESURGE_NODE_STORE"]
ranks = StoreCollectives()
assert ranks.top_tier_size == {"flat": 4, "tiers": 2}[sys.argv[1]]
for size in (1, 5 << 20, 1):  # the large one takes several chunks
    gathered = ranks.gather_broadcast("list", lambda: bytes([rank]) * size, list)
    assert gathered == [bytes([each]) * size for each in range(4)]
try:
    ranks.run_on_all("other" if rank == 3 else "same", int)
except CollectiveError as error:
    assert "rank 3 is in other" in str(error)
else:
    sys.exit("the mismatch went unnoticed")
with resurge.Monitor(every="1s") as monitor:
    step = 1
    while not monitor.step(step):
        dist.barrier()
        step += 1
    dist.all_gather_object(steps := [None] * 4, step)
    assert steps == [step] * 4
ranks.exit_barrier()
"""


@pytest.mark.parametrize("expected", ["tiers", "flat"])
def test_two_nodes_gather_in_order_and_agree_on_a_step(expected, monkeypatch):
    monkeypatch.setenv("RESURGE_JOB_KEY", "a key for this test")
    Path("script.py").write_text(SCRIPT)
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [RESURGE, "run", "--nnodes=2", "--nproc-per-node=2", "--max-restarts=0", *meeting]
    with ExitStack() as stack:
        launchers = [
            stack.enter_context(started(*command, f"--node-rank={rank}", "script.py", expected))
            for rank in range(2)
        ]
        assert [launcher.wait(120) for launcher in launchers] == [0, 0], log()
