"""`resurge drill`. It knows nothing of the sandbox, which stands in for a real cluster."""

import json
import re
import signal
import subprocess

from support import assert_one_line_error

from resurge.site.run_watcher import wait_until


def assert_no_trace(cluster, comment=""):
    node = cluster.slurm.node("n2")
    assert (node.out_of_service, node.comment) == (False, comment)
    assert all(job.ended for job in cluster.slurm.jobs())
    assert [path.name for path in cluster.work.iterdir()] == ["train.py"]


def test_a_drill_is_timed_and_leaves_no_trace_even_where_resurge_only_observes(cluster):
    cluster.only_observe()
    cluster.slurm.update_node("n2", Comment="rack 4")
    cluster.inject("n2", "xid:48")  # which stays observed, and no more

    result = json.loads(cluster.shell("resurge drill n2 --json").stdout)

    assert 0 < result["drain_seconds"] < result["recovery_seconds"]
    first, second = map(cluster.slurm.job, result["jobs"])
    assert first.hosts == ["n2"] != second.hosts
    assert (first.partition, second.state) == ("main", "COMPLETED")
    assert_no_trace(cluster, "rack 4")
    assert "XID 48" in cluster.on_node("n2", "resurge check").stdout


def test_a_drill_refuses_a_node_that_is_drained_unknown_foreign_or_without_an_agent(cluster):
    cluster.slurm.update_node("n2", Comment="rack 4")
    cluster.slurm.update_node("n1", State="DRAIN", Reason="the admin's")
    assert_one_line_error(cluster.shell("resurge drill n1", check=False), "idle node", "n2")
    assert_one_line_error(cluster.shell("resurge drill n9", check=False), "no node", "n9")
    cluster.slurm.update_node("n3", Comment='{"podName":"a"}')
    assert_one_line_error(cluster.shell("resurge drill n3", check=False), "JSON", "n3")

    cluster.kill_daemon("n2", "agent")
    failed = cluster.shell("resurge drill n2", check=False)
    assert failed.returncode == 1
    assert re.search("no agent.* n2", failed.stderr)
    assert_no_trace(cluster, "rack 4")


def test_a_drill_that_is_interrupted_cleans_up_but_leaves_a_real_fault_drained(cluster):
    cluster.kill_daemon("head", "controller")  # so that the drill waits

    def interrupt_drill(node, meanwhile):
        argv, env = ["resurge", "drill", node], cluster.sandbox.environment
        with subprocess.Popen(argv, cwd=cluster.work, env=env, stderr=subprocess.PIPE) as drill:
            assert "drill fault" in cluster.await_drain(node)
            meanwhile()
            drill.send_signal(signal.SIGTERM)
            return drill.communicate()[1].decode()

    assert "n2 is in service" in interrupt_drill("n2", lambda: None)
    assert_no_trace(cluster)

    def fail_for_real():
        cluster.inject("n3", "xid:48")
        wait_until(lambda: cluster.slurm.node("n3").drain_record.cause == "gpu_fault", "the agent")

    assert "n3 stays out" in interrupt_drill("n3", fail_for_real)
    assert "XID 48" in cluster.slurm.node("n3").reason
