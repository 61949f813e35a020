"""From a fault to the node's return, under real Slurm and over simulated hardware."""

import json
import tarfile

import pytest
from processes import named
from support import assert_one_line_error

from resurge.sandbox import faults
from resurge.sandbox.layout import NODES
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.findings import Remedy

# What the drain's reason says, and whether the jobs on GPU 0 must leave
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


def occupy(cluster, node, options="--gpus=1"):
    """Return the job, once its prolog has run."""
    body = "touch started-$SLURM_JOB_ID; exec sleep 600"
    job = cluster.submit(body, f"-w {node} {options}", sbatch="sbatch")
    wait_until((cluster.work / f"started-{job}").exists, "the job")
    return job


def state(cluster, node):
    return json.loads((cluster.sandbox.folder / node / "run/state.json").read_text())


def must_leave(cluster, node, job):
    """Once the node has done all that it does about its fault."""
    wait_until(lambda: state(cluster, node)["charges"], "the node's response")
    return any((cluster.sandbox.folder / node).glob(f"run/leave-{job}.*"))


def await_return(cluster, *nodes):
    wait_until(lambda: set(cluster.drained()).isdisjoint(nodes), f"{nodes} to return")


def await_word(cluster, node, words):
    path = cluster.sandbox.folder / node / "agent.log"
    wait_until(lambda: words in path.read_text(), f"the agent of {node} to say {words!r}")


@pytest.mark.long
def test_each_fault_gets_its_action_and_after_a_repair_the_node_returns_by_itself(cluster):
    assert EXPECTED.keys() >= set(faults.NAMED_FAULTS)
    cluster.configure(
        breaker={"max_share": 0.9, "drains_to_hold_a_job": 99}, recovery={"max_faults": 99}
    )
    names = list(EXPECTED)
    for start in range(0, len(names), 3):
        turn = dict(zip(NODES, names[start : start + 3], strict=False))
        jobs = {
            n: occupy(cluster, n) for n, fault in turn.items() if EXPECTED[fault][1] is not None
        }
        for node, fault in turn.items():
            faults.inject(cluster.sandbox, node, fault)
        for node, fault in turn.items():
            words, is_urgent = EXPECTED[fault]
            assert words in cluster.await_drain(node)
            assert must_leave(cluster, node, jobs.get(node)) is bool(is_urgent), fault
        cluster.shell("scancel --me")
        for node in turn:
            faults.repair(cluster.sandbox, node)
        await_return(cluster, *turn)
    assert cluster.status()["on_probation"] == list(NODES[:3])
    assert cluster.why("n1")["reason"].startswith("on probation for 24 h more")


def test_a_reset_waits_for_the_jobs_on_other_gpus_and_a_reboot_asks_them_to_leave(cluster):
    cluster.configure(recovery={"reset": True, "reboot": True, "cap": True})
    cluster.shell("scontrol update NodeName=n1 Comment='rack 4'")
    hit, bystander = occupy(cluster, "n1"), occupy(cluster, "n1")
    cluster.inject("n1", "xid:119")
    assert (must_leave(cluster, "n1", hit), must_leave(cluster, "n1", bystander)) == (True, False)
    cluster.shell(f"scancel {hit}")
    await_word(cluster, "n1", "waiting for its jobs to end, for a reset")
    assert_one_line_error(cluster.on_node("n1", "resurge check --deep"), "wait until it is empty")
    cluster.shell(f"scancel {bystander}")
    cluster.inject("n3", "hot")
    await_return(cluster, "n1")
    story = [(e["kind"], e["reason"].split()[0]) for e in cluster.why("n1")["events"]]
    expected = [
        ("drained", "drained:"),
        ("remedied", "ran"),
        ("noted", "running"),
        ("returned", "passed"),
    ]
    assert [entry for entry in story if entry in expected] == expected

    bystander = occupy(cluster, "n1")
    cluster.inject("n1", "xid:79 --gpu 3")
    assert must_leave(cluster, "n1", bystander)
    cluster.shell(f"scancel {bystander}")
    await_return(cluster, "n1")
    node = cluster.slurm.node("n1")
    assert (node.case.faults, node.case.tried, node.comment[:7]) == (2, Remedy.REBOOT, "rack 4 ")
    await_word(cluster, "n3", "is back on probation")
    assert cluster.slurm.node("n3").case.tried is Remedy.CAP


def test_a_diskless_node_that_keeps_failing_stays_out_until_an_admin_resumes_it(cluster):
    cluster.configure(recovery={"reset": True, "reboot": True})
    job = occupy(cluster, "n2")
    cluster.inject("n2", "xid:119 --gpu 1 --lasting")
    must_leave(cluster, "n2", job)
    cluster.shell(
        f"scontrol update NodeName=n2 State=DRAIN Reason='Kill task failed'; scancel {job}"
    )
    await_word(cluster, "n2", "n2: stays out after 3 faults in a row")
    node = cluster.slurm.node("n2")
    assert node.case.tried is Remedy.REBOOT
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
    assert cluster.slurm.node("n2").case.faults == 1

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
    await_word(cluster, "n1", "running script sleep 600")
    must_leave(cluster, "n2", None)
    cluster.shell("scontrol update NodeName=n[1-2] State=RESUME")
    await_word(cluster, "n1", "resumed by an admin")
    assert not named(cluster.sandbox.machine("n1").processes(), "sleep")

    job = cluster.submit("true", "--nodes=4", sbatch="sbatch")
    assert cluster.await_state(job, "COMPLETED").restarts == 0
    assert "which an admin has accepted" in cluster.on_node("n2", "resurge check").stdout
    cluster.inject("n2", "lost")
    assert "lost" in cluster.await_drain("n2")


def test_a_pause_records_what_would_be_done_and_outlives_a_reconfiguration(cluster):
    cluster.shell("resurge pause && resurge pause && scontrol reconfigure")
    cluster.inject("n1", "xid:119")
    await_word(cluster, "n1", "would drain it and ask its jobs to leave, but Resurge is paused")
    job = cluster.submit("true", "--nodes=4", sbatch="sbatch")
    assert cluster.await_state(job, "COMPLETED").restarts == 0
    assert (cluster.drained(), cluster.status()["paused"]) == ([], True)
    assert "observed" in [event["kind"] for event in cluster.why("n1")["events"]]

    cluster.shell("resurge unpause")
    cluster.on_node("n1", f"{cluster.sandbox.folder}/hooks/resurge-health-check")
    assert (cluster.drained(), cluster.status()["paused"]) == (["n1"], False)


def test_a_job_that_drains_follow_around_is_held(cluster):
    cluster.configure(breaker={"drains_to_hold_a_job": 2})
    harm = f"""
resurge sandbox inject {cluster.sandbox.folder} $SLURMD_NODENAME xid:119
until [ -e {cluster.sandbox.folder}/$SLURMD_NODENAME/run/leave-$SLURM_JOB_ID.* ]; do sleep 0.1; done
"""
    cluster.submit(f"{harm}exit 75", "--gpus=1")
    comeback = cluster.await_events("resubmitted", 2)
    assert "it is held, since drains follow it" in comeback["reason"]
    held = cluster.slurm.job(comeback["figures"]["successor"])
    assert (len(cluster.drained()), held.state, held.reason) == (2, "PENDING", "JobHeldUser")

    cluster.configure(breaker={"max_share": 0.9})
    job = cluster.submit(
        f"{harm}scontrol requeue $SLURM_JOB_ID; sleep 600", "--gpus=1", sbatch="sbatch"
    )
    wait_until(lambda: cluster.slurm.job(job).restarts, "the requeue")
    assert cluster.await_state(job, "PENDING").held_by_resurge
    wait_until(lambda: cluster.slurm.job(job).reason == "JobHeldUser", "the hold")
