"""The hooks and the agent under real Slurm, over simulated GPUs."""

import fcntl
import re
from collections import Counter

import pytest

from resurge.sandbox.layout import NODES
from resurge.site.daemons import node_config
from resurge.site.run_watcher import wait_until
from slurm_hooks.node.breaker import UNCONFIRMED_PREFIX
from slurm_hooks.node.job_channel import request_check


def stop_agents(cluster):
    """Kill the agents, so that only the hooks act."""
    for node in NODES:
        cluster.kill_daemon(node, "agent")


def run_hook(cluster, name, node, variables=""):
    hook = cluster.sandbox.folder / f"hooks/resurge-{name}"
    return cluster.shell(
        f"env -i SLURMD_NODENAME={node} {variables} {hook}", check=False
    ).returncode


def hooks_log(cluster, node):
    return (cluster.sandbox.folder / node / "hooks.log").read_text()


def test_the_agent_drains_on_a_fatal_xid_and_respects_a_resume(cluster):
    cluster.inject("n1", "xid:45")
    cluster.inject("n1", "xid:13")
    cluster.shell(f"resurge sandbox inject {cluster.sandbox.folder} n2 xid:79 --gpu 3")
    assert cluster.await_drain("n2") == "resurge: GPU 3 (0000:4e:00) XID 79: fell off the bus"

    cluster.shell(f"resurge sandbox repair {cluster.sandbox.folder} n2")
    cluster.shell("scontrol update NodeName=n2 State=RESUME", check=False)
    job = cluster.submit("true", "--nodes=4", sbatch="sbatch")
    assert cluster.await_state(job, "COMPLETED").restarts == 0
    assert cluster.drained() == []


def test_the_health_check_drains(cluster):
    stop_agents(cluster)
    for fault, reason in {
        "lost": "GPU 2 (0000:3c:00) lost: yes",
        "ecc": "GPU 2 (0000:3c:00) uncorrectable ECC errors: 1",
        "missing": "GPUs count: 3 of 4, GPU 2 (0000:3c:00) is gone",
        "xid:48": "GPU 2 (0000:3c:00) XID 48: double-bit ECC error",
    }.items():
        cluster.inject("n3", fault, gpu=2)
        run_hook(cluster, "health-check", "n3")
        assert cluster.slurm.node("n3").reason == f"resurge: {reason}"
        cluster.sandbox.hardware("n3").install()
        cluster.shell("scontrol update NodeName=n3 State=RESUME")
        run_hook(cluster, "health-check", "n3")


def test_the_epilog_drains_a_node_that_failed_during_a_job(cluster):
    stop_agents(cluster)
    job = cluster.submit(
        f"resurge sandbox inject {cluster.sandbox.folder} n4 ecc", "-w n4", sbatch="sbatch"
    )
    cluster.await_state(job, "COMPLETED")
    assert "uncorrectable ECC" in cluster.slurm.nodes()["n4"].reason


@pytest.mark.parametrize(
    ("options", "sick"),
    [("", "n1"), ("--no-requeue", "n1"), ("-N2", "n2"), ("-N2 --no-requeue", "n2")],
)
def test_a_job_that_the_prolog_refuses_starts_elsewhere_by_itself(cluster, options, sick):
    stop_agents(cluster)
    cluster.inject(sick, "ecc")
    job = cluster.submit("echo ran", f"--open-mode=append {options}", sbatch="sbatch")

    done = cluster.await_state(job, "COMPLETED", "CANCELLED", "FAILED")
    assert f"job {job} on {sick}" in hooks_log(cluster, sick)
    assert (done.state, done.restarts) == ("COMPLETED", 1)
    assert done.start_time < done.submit_time + 60  # Slurm alone would wait 120 s
    assert done.requeueable == ("--no-requeue" not in options)
    assert sick not in cluster.nodes_of(job)
    assert cluster.output().splitlines().count("ran") == 1
    assert cluster.slurm.nodes()[sick].reason.startswith("resurge: GPU 0")


def test_a_job_that_is_refused_starts_elsewhere_without_prolog_flags_too(cluster):
    conf = cluster.sandbox.folder / "resurge.conf"
    conf.write_text(conf.read_text().replace("PrologFlags=", "#PrologFlags="))
    cluster.shell("scontrol reconfigure")
    stop_agents(cluster)
    for node in ("n1", "n2"):
        cluster.inject(node, "ecc")
    job = cluster.submit("srun true", "-N2", sbatch="sbatch")

    done = cluster.await_state(job, "COMPLETED", "CANCELLED", "FAILED")
    assert (done.state, done.nodes) == ("COMPLETED", "n[3-4]")
    assert done.start_time < done.submit_time + 60


def test_the_prolog_does_not_revive_a_job_that_is_cancelled_while_it_runs(cluster):
    stop_agents(cluster)
    cluster.inject("n1", "ecc")
    with (cluster.sandbox.folder / "n1/run/state.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # holds the prolog up
        job = cluster.submit("true", sbatch="sbatch")
        cluster.await_state(job, "RUNNING")
        cluster.shell(f"scancel {job}")
    cluster.await_drain("n1")
    assert cluster.await_state(job, "CANCELLED", "PENDING").restarts == 0


def test_an_admins_drain_is_neither_overwritten_nor_lifted(cluster):
    cluster.shell("scontrol update NodeName=n1 State=DRAIN Reason='new fans'")
    cluster.inject("n1", "ecc")
    run_hook(cluster, "health-check", "n1")
    cluster.sandbox.hardware("n1").install()
    run_hook(cluster, "health-check", "n1")
    assert cluster.slurm.nodes()["n1"].reason == "new fans"
    wait_until(lambda: cluster.why("n1")["verdict"] == "faulty", "the agent's report")
    assert re.fullmatch("not .*Resurge.*: new fans; faulty: .*ECC.*", cluster.why("n1")["reason"])


def await_checks(cluster, count):
    """Wait until each agent has run so many more checks, as the script of `count_checks` shows."""
    files = [cluster.top / f"checks-{node}" for node in NODES]
    goals = {file: count + (file.stat().st_size if file.exists() else 0) for file in files}
    wait_until(lambda: all(f.exists() and f.stat().st_size >= goals[f] for f in files), "checks")


def count_checks(cluster):
    """Make the agents check often, and count their checks."""
    count = f"sh -c 'echo >>{cluster.top}/checks-$SLURMD_NODENAME'"
    cluster.configure(node={"check_interval": "300ms"}, scripts={"periodic": [count]})
    for node in NODES:
        request_check(node_config(cluster.sandbox.config, node), may_ask_slurm=False)
    await_checks(cluster, 3)


def rpc_counts(cluster):
    """Return slurmctld's counts of the calls that Resurge's commands make."""
    rows = re.findall(r"REQUEST_(\w+) +\( *\d+\) count:(\d+)", cluster.slurm.run("sdiag"))
    ours = "NODE_INFO|JOB_|PARTITION_INFO|RESERVATION_INFO|BUILD_INFO|FED_INFO|UPDATE"
    return Counter({name: int(count) for name, count in rows if re.match(ours, name)})


def test_a_healthy_node_makes_no_call_to_slurmctld(cluster):
    cluster.kill_daemon("head", "controller")
    count_checks(cluster)
    before = rpc_counts(cluster)
    for node in NODES:
        for hook in ("prolog", "health-check", "epilog"):
            assert run_hook(cluster, hook, node, "SLURM_JOB_ID=1") == 0
    await_checks(cluster, 5)
    assert before["NODE_INFO_SINGLE"] > 0  # when the agents started
    assert rpc_counts(cluster) - before == {}


def test_a_false_alarm_on_every_node_cannot_drain_the_cluster_or_flood_slurmctld(cluster):
    cluster.kill_daemon("head", "controller")
    cluster.configure(node={"check_interval": "1h"})  # so that a refusal stands for minutes
    before = rpc_counts(cluster)
    for node in NODES:
        cluster.sandbox.hardware(node).log_xid(0, 79)
    wait_until(
        lambda: all("XID 79" in str(cluster.node_events(node)) for node in NODES),
        "all agents to act",
    )
    count_checks(cluster)
    first = rpc_counts(cluster) - before
    await_checks(cluster, 10)
    later = rpc_counts(cluster) - before - first
    print(f"until all had acted: {dict(first)}; in ten more checks: {dict(later)}")
    # Each node lists all nodes twice. The two that stay drained may have to wait and look again.
    assert first["NODE_INFO"] <= 2 * len(NODES) + 2 * 4
    assert first["JOB_INFO"] == 2
    assert later.keys() == {"NODE_INFO_SINGLE", "PARTITION_INFO"}  # a drained node reads itself
    assert len(cluster.drained()) == 2

    job = cluster.submit("true", "--nodes=2", sbatch="sbatch")
    assert cluster.await_state(job, "COMPLETED").restarts == 0
    assert len(cluster.drained()) == 2
    events = cluster.why(cluster.nodes_of(job)[0])["events"]  # the breaker's refusal
    assert ("trouble", "gpu_fault") in [(event["kind"], event["cause"]) for event in events]


def test_a_drain_that_a_killed_agent_left_unconfirmed_is_withdrawn_by_the_next(cluster):
    cluster.sandbox.machine("n1").power_off()
    cluster.slurm.update_node("n1", State="DRAIN", Reason=f"{UNCONFIRMED_PREFIX}GPU 0 lost: yes")
    cluster.sandbox.power_on("n1")
    wait_until(lambda: cluster.drained() == [], "n1 to be undrained")
    assert (cluster.slurm.node("n1").comment, cluster.node_events("n1")) == ("", [])


def test_a_broken_config_fails_no_job_and_drains_no_node(cluster):
    config = cluster.sandbox.folder / "resurge.yaml"
    config.write_text(config.read_text() + "mdoe: enforce\n")
    (cluster.work / "finish").touch()
    job = cluster.submit_training(sbatch="sbatch")

    assert cluster.await_state(job, "COMPLETED", "FAILED").state == "COMPLETED"
    assert cluster.drained() == []
    assert "unknown key 'mdoe'" in hooks_log(cluster, cluster.nodes_of(job)[0])
    assert "unknown key 'mdoe'" in cluster.output()
