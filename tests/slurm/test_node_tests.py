"""Idle tests and burn-ins on a sandbox, whose products are made wrong or slow (simulated)."""

import json
import subprocess

import pytest
from services import Redis, kill
from support import assert_one_line_error, read_ledger
from web import await_metric

from resurge.sandbox.faults import repair
from resurge.sandbox.layout import free_ports
from resurge.site.run_watcher import wait_until
from slurm_hooks.slurm.model import NODE_TEST_JOB


def results(cluster, node=None):
    events = read_ledger(cluster.sandbox.folder / "head/ledger.db", "tested")
    return [event for event in events if node in (None, event["node"])]


def running_tests(cluster):
    return [job for job in cluster.jobs() if job.is_node_test and job.running]


def hang_tests(cluster):
    cluster.configure(dcgm={"command": "sh -c 'sleep 100'"})


@pytest.mark.slow
def test_a_wrong_and_a_slow_gpu_are_drained_while_idle_and_return_only_once_mended(start_cluster):
    cluster = start_cluster()
    cluster.inject("n2", "wrong-results")
    cluster.inject("n3", "slow")
    cluster.configure(node_tests={"when_idle": True, "interval": "1d"})
    cluster.kill_daemon("head", "controller")
    cluster.start_controller()
    wait_until(lambda: {"n2", "n3"} <= set(cluster.drained()), "both drains", 240)

    assert "wrong values" in cluster.await_drain("n2")
    assert "times slower" in cluster.await_drain("n3")
    for node in ("n2", "n3"):
        cluster.await_node_event(node, "drained", "failed its test")
        verdicts = [event["figures"]["verdict"] for event in results(cluster, node)]
        assert verdicts[-2:] == ["warning", "faulty"]
    assert cluster.drained() == ["n2", "n3"]
    wait_until(lambda: len(cluster.why("n2")["findings"]) == 1, "the fault to be shown once")

    cluster.sandbox.hardware("n2").boot()  # which clears its latched fault
    cluster.inject("n2", "wrong-results")
    repair(cluster.sandbox, "n3")
    cluster.await_node_event("n3", "returned", "on probation")
    wait_until(lambda: cluster.slurm.node("n2").drain_record.faults == 3, "its second retest")
    assert cluster.drained() == ["n2"]
    assert not cluster.status()["runs"]


def test_a_test_runs_beside_a_waiting_job_and_gives_way_to_one_that_wants_its_nodes(start_cluster):
    cluster, port = start_cluster(bare=True), next(free_ports())
    hang_tests(cluster)
    cluster.configure(node_tests={"when_idle": True}, metrics={"controller_port": port})
    with (cluster.sandbox.folder / "slurm.conf").open("a") as conf:
        conf.write("SchedulerParameters=batch_sched_delay=0,bf_interval=1\n")
    cluster.slurm.run("scontrol", "reconfigure")
    on_n4 = "--nodelist=n4 --exclusive --time=60"
    cluster.await_state(cluster.submit("sleep 600", on_n4, sbatch="sbatch"), "RUNNING")
    waiting = cluster.submit("true", on_n4, sbatch="sbatch")
    cluster.start_controller()
    (test,) = wait_until(lambda: running_tests(cluster), "a test")
    await_metric(port, "resurge_nodes_under_test", 2)

    job = cluster.submit("true", "--nodes=3 --exclusive --time=1", sbatch="sbatch")
    cluster.await_state(job, "COMPLETED")
    assert cluster.slurm.job(test.id).state == "CANCELLED"
    assert cluster.slurm.job(waiting).pending
    assert not results(cluster)

    cluster.configure(node_tests={"python": "/no/python"})
    cluster.shell(f"scancel --name={NODE_TEST_JOB}")
    event, *_ = wait_until(lambda: results(cluster), "a result")
    assert event["figures"]["verdict"] == "could_not_check"
    assert "cannot run /no/python; check node_tests.python" in event["reason"]
    assert not cluster.drained()


@pytest.mark.slow
def test_in_observe_mode_a_confirmed_fault_is_only_recorded(start_cluster):
    cluster = start_cluster()
    cluster.inject("n2", "wrong-results")
    cluster.only_observe()
    cluster.configure(node_tests={"when_idle": True, "interval": "1d"})
    cluster.kill_daemon("head", "controller")
    cluster.start_controller()
    wait_until(lambda: len(results(cluster, "n2")) >= 2, "the second test", 240)

    cluster.await_node_event("n2", "observed", "would drain it", "wrong values")
    assert not cluster.drained()


def test_a_standby_takes_over_a_running_test_and_makes_it_give_way(site):
    cluster, redis = site.cluster, Redis(site.daemons)
    hang_tests(cluster)
    shared = {"redis": redis.config, "node_tests": {"when_idle": True}}
    leader = site.start_controller("leader", **shared)
    site.await_role("leader", leads=True)
    site.start_controller("standby", **shared)
    (test,) = wait_until(lambda: running_tests(cluster), "a test")
    site.await_metric("standby", "resurge_nodes_under_test", 0)

    kill(leader)
    redis.expire_lease()
    site.await_metric("standby", "resurge_nodes_under_test", 2)
    assert [job.id for job in cluster.jobs()] == [test.id]
    job = cluster.submit("true", "--nodes=4 --exclusive --time=1", sbatch="sbatch")
    cluster.await_state(job, "COMPLETED")
    assert cluster.slurm.job(test.id).state == "CANCELLED"


@pytest.mark.slow
def test_a_burn_in_returns_only_the_nodes_that_pass_and_only_when_asked(cluster):
    def burn_in(arguments):
        done = cluster.shell(f"resurge burn-in --duration=1ms --json {arguments}", check=False)
        assert "round 2" in done.stderr
        return done.returncode, {row["node"]: row for row in json.loads(done.stdout)["nodes"]}

    cluster.slurm.update_node("n[1-2]", State="DRAIN", Reason="new")
    cluster.inject("n2", "wrong-results")
    code, rows = burn_in("n1,n2 --resume")
    assert (code, rows["n1"]["resumed"], rows["n2"]["verdict"]) == (2, True, "faulty")
    assert (cluster.drained(), cluster.slurm.node("n2").reason) == (["n2"], "new")
    assert cluster.slurm.node("n1").drain_record.probation_ends
    wait_until(lambda: len(results(cluster)) == 2, "the results")

    repair(cluster.sandbox, "n2")
    assert burn_in("n2")[0] == 0
    assert cluster.drained() == ["n2"]
    assert not cluster.node_state("n2")["tenants"]
    cluster.await_all_ended()


def test_an_interrupted_burn_in_keeps_jobs_off_and_leaves_the_nodes_as_they_were(start_cluster):
    cluster = start_cluster(bare=True)
    hang_tests(cluster)
    cluster.slurm.update_node("n1", State="DRAIN", Reason="new")
    before = cluster.slurm.nodes()
    argv = ["resurge", "burn-in", "n[1-2]", "--resume"]
    with subprocess.Popen(argv, env=cluster.sandbox.environment, stderr=subprocess.PIPE) as burn_in:
        try:
            assert b"checking" in burn_in.stderr.readline()
            job = cluster.submit("true", "--nodelist=n2", sbatch="sbatch")
            wait_until(lambda: cluster.slurm.job(job).reason != "None", "Slurm to look at the job")
            assert cluster.slurm.job(job).pending
            assert_one_line_error(
                cluster.shell("resurge burn-in n2", check=False), "another burn-in"
            )
        finally:
            burn_in.terminate()
    cluster.slurm.run("scancel", str(job))
    wait_until(lambda: cluster.slurm.nodes() == before, "the nodes' old states")

    cluster.await_state(cluster.submit("sleep 600", "--nodelist=n3", sbatch="sbatch"), "RUNNING")
    for hosts, words in (("n3", "runs on n3"), ("n[4-5]", "no node n5"), ("'n['", "host list")):
        assert_one_line_error(cluster.shell(f"resurge burn-in {hosts}", check=False), words)
