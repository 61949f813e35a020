"""Node remediation, from a fault to the node's return, on real Slurm and simulated GPUs."""

import itertools
import re
import shlex
import tarfile

import pytest
from processes import named
from support import Cluster, assert_one_line_error

from resurge.sandbox import faults
from resurge.sandbox.layout import NODES
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.findings import Remedy

# What the drain's reason says, and whether the jobs on GPU 0 are evicted
EXPECTED = {
    "xid:79": ("XID 79: fell off the bus", True),
    "xid:95": ("XID 95: uncontained memory error", True),
    "xid:94": ("uncorrectable ECC errors: 1", False),
    "xid:154": ("the driver asks for a reset", True),
    "lost": ("lost: yes", True),
    "missing": ("3 of 4, GPU 0 (0000:1b:00) is gone", True),
    "ecc": ("uncorrectable ECC errors: 1", False),
    "ecc-storm": ("corrected ECC errors: 5000 an hour (limit 1000 an hour)", False),
    "remap": ("memory repair pending", False),
    "remap-failed": ("memory repair failed", False),
    "hot": ("temperature: 92 C (limit 85 C)", False),
    "power-brake": ("hardware slowdown", False),
    "nvlink": ("NVLinks up: 17 (limit 18, as seen before)", True),
    "pcie": ("PCIe lanes: 4", False),
    "fabric": ("fabric down", True),
    "nvswitch": ("SXid 20034", True),
    "ib-down": ("port mlx5_0/1 down", True),
    "ib-slow": ("rate: 100 Gb/s", False),
    "host-memory": ("host memory", False),
    "unmounted": ("not mounted", False),
    "leak": ("leftover memory: 20480 MiB", None),  # only on a GPU without a job
    "hung": ("GPUs driver: no answer", True),
}
# test_node_tests.py and test_preflight.py inject these.
SEEN_BY_NO_SENSOR = {"wrong-results", "slow", "slow-network"}
_NODES_IN_TURN = itertools.cycle(NODES)


def occupy(cluster, node, options="--gpus=1"):
    """Start a job on a node, and return its id once its prolog has run."""
    body = "touch started-$SLURM_JOB_ID; exec sleep 600"
    job = cluster.submit(body, f"-w {node} {options}", sbatch="sbatch")
    wait_until((cluster.work / f"started-{job}").exists, "the job")
    return job


def is_evicted(cluster, node, job):
    """Wait until the node has handled its fault, and return whether it has evicted the job."""
    wait_until(lambda: cluster.node_state(node)["charges"], "the node's response")
    return any((cluster.sandbox.folder / node).glob(f"run/leave-{job}.*"))


def await_return(cluster, *nodes):
    wait_until(lambda: set(cluster.drained()).isdisjoint(nodes), f"{nodes} to return")


@pytest.fixture(scope="module")
def tolerant_cluster():
    """Return a sandbox whose nodes may fail any number of times."""
    with Cluster() as cluster:
        breaker = {"max_share": 0.9, "max_drains": 99, "drains_to_hold_a_job": 99}
        cluster.configure(breaker=breaker, recovery={"max_faults": 99})
        yield cluster


@pytest.fixture
def node(tolerant_cluster):
    """Return the next node in turn, and afterwards put it back in service, come what may."""
    yield (node := next(_NODES_IN_TURN))
    tolerant_cluster.print_logs()
    if tolerant_cluster.drained():
        faults.repair(tolerant_cluster.sandbox, node)
    tolerant_cluster.reset()


def test_every_named_fault_has_an_expectation():
    assert set(faults.NAMED_FAULTS) - EXPECTED.keys() == SEEN_BY_NO_SENSOR


@pytest.mark.slow
@pytest.mark.parametrize("fault", EXPECTED)
def test_a_fault_drains_its_node_which_returns_after_a_repair(tolerant_cluster, node, fault):
    cluster, (words, evicts) = tolerant_cluster, EXPECTED[fault]
    job = None if evicts is None else occupy(cluster, node)
    cluster.inject(node, fault)
    assert words in cluster.await_drain(node)
    assert is_evicted(cluster, node, job) is bool(evicts)

    cluster.shell("scancel --me")
    faults.repair(cluster.sandbox, node)
    await_return(cluster, node)
    assert node in cluster.status()["on_probation"]
    assert re.search("probation.* 24 h", cluster.why(node)["reason"])


def test_a_reset_waits_for_the_jobs_on_other_gpus_and_a_reboot_evicts_them(cluster):
    cluster.configure(recovery={"reset": True, "reboot": True, "cap": True})
    cluster.shell("scontrol update NodeName=n1 Comment='rack 4'")
    hit, bystander = occupy(cluster, "n1"), occupy(cluster, "n1")
    cluster.inject("n1", "xid:119")
    assert (is_evicted(cluster, "n1", hit), is_evicted(cluster, "n1", bystander)) == (True, False)
    cluster.shell(f"scancel {hit}")
    cluster.await_node_event("n1", "noted", "jobs", "reset")  # what it waits for, and why
    assert_one_line_error(cluster.on_node("n1", "resurge check --deep"), "drain n1", "empty")
    cluster.shell(f"scancel {bystander}")
    cluster.inject("n3", "hot")
    await_return(cluster, "n1")
    events = cluster.why("n1")["events"]
    actions = ("drained", "remedied", "returned")
    kinds = [e["kind"] for e in events if e["kind"] in actions or "DCGM" in e["reason"]]
    assert kinds == ["drained", "remedied", "noted", "returned"]  # the third is the diagnosis

    bystander = occupy(cluster, "n1")
    cluster.inject("n1", "xid:79", gpu=3)
    assert is_evicted(cluster, "n1", bystander)
    cluster.shell(f"scancel {bystander}")
    await_return(cluster, "n1")
    node = cluster.slurm.node("n1")
    assert (node.drain_record.faults, node.drain_record.tried, node.comment[:7]) == (
        2,
        Remedy.REBOOT,
        "rack 4 ",
    )
    cluster.await_node_event("n3", "returned")
    assert cluster.slurm.node("n3").drain_record.tried is Remedy.CAP


def test_a_diskless_node_that_keeps_failing_stays_out_until_an_admin_resumes_it(cluster):
    cluster.configure(recovery={"reset": True, "reboot": True})
    job = occupy(cluster, "n2")
    cluster.shell(f"resurge sandbox inject {cluster.sandbox.folder} n2 xid:119 --gpu 1 --lasting")
    is_evicted(cluster, "n2", job)
    cluster.shell(
        f"scontrol update NodeName=n2 State=DRAIN Reason='Kill task failed'; scancel {job}"
    )
    cluster.await_node_event("n2", "noted", "3 faults")  # so it stays drained
    node = cluster.slurm.node("n2")
    assert node.drain_record.tried is Remedy.REBOOT
    assert "GPU 1 (0000:2a:00) DCGM memory: bad memory" in node.reason
    bundle = max((cluster.sandbox.folder / "n2/state/evidence").iterdir())
    with tarfile.open(bundle) as files:
        texts = {m.name.split("/")[1]: files.extractfile(m).read().decode() for m in files}
    assert "Xid (PCI:0000:2a:00): 119" in texts["kernel.txt"]
    assert "bad memory" in texts["summary.txt"]
    assert cluster.on_node("n2", "resurge check --deep").returncode == 2

    assert "failed too often" in faults.repair(cluster.sandbox, "n2")
    cluster.shell("scontrol update NodeName=n2 State=RESUME")
    cluster.await_state(cluster.submit("true", "-w n2", sbatch="sbatch"), "COMPLETED")
    cluster.inject("n2", "remap-failed")
    cluster.await_drain("n2")
    assert cluster.slurm.node("n2").drain_record.faults == 1

    # As Slurm leaves a node whose reboot has outlasted ResumeTimeout
    late = "State=DOWN Reason='resurge: x : reboot issued : reboot timed out'"
    cluster.shell(f"scontrol update NodeName=n2 {late}; scontrol update NodeName=n2 State=UNDRAIN")
    assert cluster.slurm.node("n2").states & {"down", "drain"} == {"down"}
    faults.repair(cluster.sandbox, "n2")
    await_return(cluster, "n2")


def test_an_admins_resume_ends_a_long_diagnosis_and_accepts_what_it_can(cluster):
    cluster.configure(scripts={"deep": ["sleep 600"]})
    cluster.inject("n1", "ib-slow")
    cluster.inject("n2", "remap")
    cluster.await_drain("n1")
    faults.repair(cluster.sandbox, "n1")
    wait_until(lambda: named(cluster.sandbox.machine("n1").processes(), "sleep"), "the diagnosis")
    is_evicted(cluster, "n2", None)
    cluster.shell("scontrol update NodeName=n[1-2] State=RESUME")
    cluster.await_node_event("n1", "returned", "admin")
    assert not named(cluster.sandbox.machine("n1").processes(), "sleep")

    job = cluster.submit("true", "--nodes=4", sbatch="sbatch")
    assert cluster.await_state(job, "COMPLETED").restarts == 0
    assert "accepted" in cluster.on_node("n2", "resurge check").stdout
    cluster.inject("n2", "lost")
    assert "lost" in cluster.await_drain("n2")


def test_a_node_returns_only_once_the_sites_own_check_passes_and_keeps_its_probation(cluster):
    site = cluster.top / "the site's check"
    site.write_text(f"#!/bin/sh\ntest -e {cluster.top}/ok-$SLURMD_NODENAME\n")
    site.chmod(0o755)
    hook = cluster.sandbox.folder / "hooks/resurge-health-check"
    hook.write_text(hook.read_text().replace("SITE=''", f"SITE={shlex.quote(str(site))}"))
    cluster.configure(node={"check_interval": "1s"})
    cluster.inject("n1", "ecc")
    cluster.await_drain("n1")
    faults.repair(cluster.sandbox, "n1")
    cluster.await_node_event("n1", "noted", "HealthCheckProgram", "exits with 1")
    assert cluster.drained() == ["n1"]
    (cluster.top / "ok-n1").touch()
    await_return(cluster, "n1")

    cluster.slurm.update_node("n1", Comment="ticket 55")
    wait_until(lambda: "probation" in cluster.why("n1")["reason"], "its drain record")
    assert cluster.slurm.node("n1").comment.startswith("ticket 55 [resurge/1 faults=1")


def test_a_pause_records_what_would_be_done_and_outlives_a_reconfiguration(cluster):
    cluster.shell("resurge pause && resurge pause && scontrol reconfigure")
    cluster.inject("n1", "xid:119")
    cluster.await_node_event("n1", "observed", "drain", "jobs", "paused")
    job = cluster.submit("true", "--nodes=4", sbatch="sbatch")
    assert cluster.await_state(job, "COMPLETED").restarts == 0
    assert (cluster.drained(), cluster.status()["paused"]) == ([], True)
    assert "observed" in [event["kind"] for event in cluster.why("n1")["events"]]

    cluster.shell("resurge unpause")
    cluster.on_node("n1", f"{cluster.sandbox.folder}/hooks/resurge-health-check")
    assert (cluster.drained(), cluster.status()["paused"]) == (["n1"], False)


def test_a_job_under_which_node_after_node_fails_is_held(cluster):
    cluster.configure(breaker={"drains_to_hold_a_job": 2})
    harm = f"""
resurge sandbox inject {cluster.sandbox.folder} $SLURMD_NODENAME xid:119
until [ -e {cluster.sandbox.folder}/$SLURMD_NODENAME/run/leave-$SLURM_JOB_ID.* ]; do sleep 0.1; done
"""
    cluster.submit(f"{harm}exit 75", "--gpus=1")
    resubmitted = cluster.await_events("resubmitted", 2)
    assert "is held" in resubmitted["reason"]
    held = cluster.slurm.job(resubmitted["figures"]["successor"])
    assert (len(cluster.drained()), held.state, held.reason) == (2, "PENDING", "JobHeldUser")

    cluster.configure(breaker={"max_share": 0.9})
    job = cluster.submit(
        f"{harm}scontrol requeue $SLURM_JOB_ID; sleep 600", "--gpus=1", sbatch="sbatch"
    )
    wait_until(lambda: cluster.slurm.job(job).restarts, "the requeue")
    assert cluster.await_state(job, "PENDING").held_by_resurge
    wait_until(lambda: cluster.slurm.job(job).reason == "JobHeldUser", "the hold")
