"""The controller scores nodes by real jobs, and steers a returning job away from a lemon."""

import time

from requeue.fleet.lemons import LemonScores, NodeScore
from requeue.ledger.ledger import Ledger
from resurge.site.run_watcher import wait_until


def test_a_failure_names_a_lemon_which_jobs_then_avoid_and_nothing_drains(start_cluster):
    cluster = start_cluster(bare=True)
    cluster.configure(controller={"late_fault_window": "1s"})
    ledger = Ledger(cluster.sandbox.folder / "head/ledger.db", write=True)
    # Other users' weeks of failures have left it just short of the limit.
    almost, removed = NodeScore({101: 3, 102: 3, 103: 1.99}), NodeScore({101: 11}, is_lemon=True)
    LemonScores(nodes={"n1": almost, "removed": removed}).store(ledger)
    started = time.time()
    cluster.start_controller()
    wait_until(lambda: LemonScores.load(ledger).scored_until > started, "the first scores")

    failed = cluster.submit("exit 1", "--nodelist=n1", sbatch="sbatch")
    wait_until(lambda: LemonScores.load(ledger).lemons == ["removed", "n1"], "a lemon")
    assert any(e.reason.startswith("a lemon: ") for e in ledger.about_node("n1"))

    script = "[ -e once ] || { touch once; exit 75; }"
    assert cluster.await_state(cluster.submit(script, "-N2"), "FAILED").hosts == ["n1", "n2"]
    resubmitted = cluster.await_events("resubmitted")
    assert resubmitted["reason"].endswith("it avoids n1")
    successor = cluster.await_state(resubmitted["figures"]["successor"], "COMPLETED")
    assert "n1" not in successor.hosts and cluster.nodes_of(failed) == ["n1"]
    assert cluster.drained() == []
