"""The controller's decisions on real Slurm, for jobs that need no PyTorch."""

import json
import os
import time

import pytest
from msgspec.structs import replace
from services import USER, Redis, kill
from support import PLAIN_USER, assert_no_step_lost, make_job, needs_root

from requeue.controller.policy import WorkItem
from requeue.controller.work_queue import ControllerCursor
from requeue.ledger.ledger import Ledger
from resurge.site.run_watcher import wait_until
from slurm_hooks.node.state import read_journal


def once(ending, then="true"):
    """Return a script that runs `ending` at its first start, and `then` at any other."""
    mark = "$SLURM_JOB_NAME$SLURM_ARRAY_TASK_ID.once"
    return f"[ -e {mark} ] && {{ {then}; exit; }}; touch {mark}; {ending}"


def drain(cluster, node):
    cluster.slurm.update_node(node, State="DRAIN", Reason="resurge: GPU 0 is lost")


def await_stop(cluster, job):
    def stop():
        return next((e for e in cluster.events("stopped") if e["attempt"][0] == job), None)

    return wait_until(stop, f"job {job} to be stopped")["reason"]


def test_jobs_that_opt_in_are_judged_by_their_signal(site):
    cluster = site.cluster
    site.start_controller(controller={"opt_in_partitions": ["urgent"]})

    def plain(name, ending, options):
        return cluster.submit(once(ending), f"-J {name} {options}", sbatch="sbatch")

    unasked = plain("unasked", "kill -9 $$", "")
    bug_in_partition = plain("bug-in-partition", "exit 1", "-p urgent")
    by_comment = plain("by-comment", "kill -9 $$", "--comment=resurge")
    by_partition = plain("by-partition", "kill -BUS $$", "-p urgent")
    bug = plain("bug", "exit 1", "--comment=resurge")
    forbidden = plain("forbidden", "kill -9 $$", "--comment=resurge --no-requeue")
    array = plain(
        "array", "exit $((75 * (SLURM_ARRAY_TASK_ID == 1)))", "--comment=resurge -a 0-3%1"
    )
    after_array = plain("after", "true", f"-d afterok:{array}")
    mixed = int(cluster.shell("resurge sbatch --parsable -n1 : -n1 --wrap 'exit 75'").stdout)

    for job in (by_comment, by_partition, f"{array}_1"):
        assert cluster.await_state(job, "COMPLETED").restarts == 1
    cluster.await_state(after_array, "COMPLETED")
    assert "exit code 1" in await_stop(cluster, bug)
    assert "--requeue" in await_stop(cluster, forbidden)
    assert "heterogeneous" in await_stop(cluster, mixed)
    site.await_ledger("stopped", job=bug_in_partition)
    assert sum(job.restarts for job in cluster.slurm.jobs()) == 3
    for job in (unasked, bug_in_partition):
        assert not (cluster.work / f".resurge/job-{job}").exists()


def test_a_late_fault_resubmits_a_job_on_spare_nodes_ahead_of_others(site):
    cluster = site.cluster
    spares = "ReservationName=spares Nodes=n4 Users=-daemon Flags=FLEX"
    cluster.shell(f"scontrol create reservation {spares} StartTime=now Duration=60")
    site.start_controller(controller={"spare_reservation": "spares", "priority_boost": 1000})
    job = cluster.submit(once("exit 1"), "-N3 --exclusive")
    assert "exit code 1" in await_stop(cluster, job)
    drain(cluster, "n2")

    resubmitted = cluster.await_events("resubmitted")
    assert resubmitted["cause"] == "gpu_fault"
    successor = cluster.await_state(resubmitted["figures"]["successor"], "COMPLETED")
    assert successor.hosts == ["n1", "n3", "n4"]
    wait_until(lambda: any("Nice=-1000" in e["reason"] for e in site.ledger("boosted")), "a boost")


def test_a_step_that_outlasts_its_launcher_is_cancelled(site):
    """As when a node dies after its launcher has recorded a result, but before srun hears."""
    cluster = site.cluster
    site.start_controller(controller={"follow_interval": "1s"})
    job = cluster.submit(once("srun true; srun sh -c 'touch stuck; sleep 600'; exit 75"))
    wait_until((cluster.work / "stuck").exists, "the step")
    result = cluster.events("submitted")[0] | {"kind": "interrupted", "cause": "gpu_fault"}
    result |= {"time": result["time"] - 600, "figures": {"slurm_step": "1"}}
    with next(cluster.work.glob(".resurge/*/events.*")).open("a") as events:
        print(json.dumps(result), file=events)

    cluster.await_state(cluster.await_events("resubmitted")["figures"]["successor"], "COMPLETED")
    assert f"step {job}.1" in cluster.await_events("trouble")["reason"]


def test_slurms_own_requeue_and_a_lost_batch_host(site):
    cluster = site.cluster
    site.stop_slurmctld()
    site.start_slurmctld(SlurmdTimeout=3)
    site.start_controller()
    usual = cluster.submit(once("sleep 600"), "-J usual -N2")
    headless = cluster.submit(once("sleep 600"), "-J headless -N2 --no-kill")
    wait_until(lambda: len(list(cluster.work.glob("*.once"))) == 2, "both to start")
    assert {job.batch_host for job in cluster.slurm.jobs()} == {"n1"}
    cluster.inject("n1", "power-off")

    for job in (usual, headless):
        assert cluster.await_state(job, "COMPLETED").restarts == 1
    assert len(cluster.slurm.jobs()) == 2
    requeues = cluster.events("requeued", "slurm_requeued")
    assert {(e["attempt"][0], e["kind"], e["cause"]) for e in requeues} == {
        (usual, "slurm_requeued", "node_failure"),
        (headless, "requeued", "node_failure"),
    }


@pytest.mark.parametrize("sbatch", ["resurge sbatch", "sbatch"])
def test_a_dependant_waits_for_the_whole_run_despite_a_trailing_echo(site, sbatch):
    cluster = site.cluster
    site.start_controller()
    job = cluster.submit(
        "srun resurge run train.py\necho done", "--open-mode=append", sbatch=sbatch
    )
    dependant = cluster.submit("test -e finish", f"-d afterok:{job}", sbatch="sbatch")
    cluster.await_events("training")
    cluster.shell(f"scancel --signal=USR1 {job}")

    cluster.await_events("restored")
    assert cluster.slurm.job(dependant).state == "PENDING"
    cluster.finish()
    assert cluster.slurm.job(dependant).state == "COMPLETED"


@pytest.mark.long
@needs_root
def test_accounting_brings_forgotten_jobs_limits_and_preemption_by_qos(site):
    cluster, accounting = site.cluster, site.start_accounting()
    site.stop_slurmctld()
    site.start_slurmctld(**accounting, MinJobAge=2, AccountingStorageEnforce="limits,qos")
    cluster.shell(
        f"""set -e
        sacctmgr -i add qos rescue set Preempt=normal Priority=100
        sacctmgr -i add qos few set MaxSubmitJobsPerUser=1
        sacctmgr -i modify user {USER} set QOS=normal,few"""
    )
    site.stop_slurmctld()
    site.start_slurmctld(PreemptType="preempt/qos", PreemptMode="CANCEL", SlurmdTimeout=5)
    cluster.shell("scontrol update PartitionName=main GraceTime=0")

    # While the controller is away, one job fails, one is cancelled, and Slurm forgets both.
    kill(site.start_controller())
    failed = cluster.submit(once("exit 75", then="sleep 600"), "-J 'a|b' --qos=few")
    cancelled = cluster.submit("sleep 600")
    cluster.await_state(cancelled, "RUNNING")
    cluster.shell(f"scancel {cancelled}")
    wait_until(lambda: not cluster.slurm.jobs(), "Slurm to forget")
    wait_until(lambda: len(cluster.slurm.past_jobs(since=1e9)) == 2, "accounting")
    (past,) = cluster.slurm.past_jobs(name=f"{failed},999")
    assert (past.name, past.work_dir, past.exit_code) == ("a|b", str(cluster.work), 75)
    assert time.time() - 600 < past.submit_time <= past.end_time
    blocker = cluster.submit("true", "--qos=few --hold", sbatch="sbatch")
    site.start_controller(controller={"recovery_qos": "rescue"})
    assert "QOSMaxSubmitJobPerUserLimit" in cluster.await_events("trouble")["reason"]
    cluster.shell(f"scancel {blocker}")
    successor = cluster.await_events("resubmitted")["figures"]["successor"]
    cluster.await_state(successor, "RUNNING")
    assert [event["attempt"] for event in cluster.events("cancelled")] == [[cancelled, 0]]
    assert f"ended job {successor}" in cluster.shell(f"cd /; resurge cancel {failed}").stdout
    wait_until(lambda: all(job.ended for job in cluster.jobs()), "the successor to be cancelled")

    # A job that a node has failed takes its place from another job, which is resubmitted in turn.
    filler = cluster.submit(once("sleep 600"), "-J filler -N2 --exclusive")
    wait_until((cluster.work / "filler.once").exists, "the filler job")
    until_told = "until [ -e fail ]; do sleep 0.1; done; exit 1"
    victim = cluster.submit(once(until_told), "-J victim -N2 --exclusive")
    drain(cluster, cluster.await_state(victim, "RUNNING").hosts[0])
    (cluster.work / "fail").touch()
    cluster.await_events("resubmitted", 3)
    causes = {event["attempt"][0]: event["cause"] for event in cluster.events("resubmitted")}
    assert causes == {failed: "unknown", victim: "gpu_fault", filler: "preempted"}

    # Slurm 22.05 lets a job that has lost a node be changed only where there is accounting.
    headless = cluster.submit(once("sleep 600"), "-J headless -N2 --no-kill --no-requeue")
    wait_until((cluster.work / "headless.once").exists, "the job to start")
    cluster.inject(cluster.slurm.job(headless).batch_host, "power-off")
    assert cluster.await_events("requeued")["attempt"] == [headless, 0]


def test_a_plain_user_runs_a_controller_with_no_config_at_all(start_site, wheel_bin):
    site = start_site(user=PLAIN_USER, bin_folder=wheel_bin)
    cluster = site.cluster
    script = f". {cluster.sandbox.folder}/env; unset RESURGE_CONFIG; exec resurge controller"
    options = {"env": {"HOME": str(cluster.work), "PATH": "/usr/bin:/bin"}, "cwd": "/"}
    site.daemons.start("own", "/bin/sh", "-c", script, **options, **cluster.ids(PLAIN_USER))
    job = cluster.submit(once("kill -9 $$"), "--comment=resurge", sbatch="sbatch")
    assert cluster.await_state(job, "COMPLETED").restarts == 1
    assert (cluster.work / ".local/state/resurge/ledger.db").exists()


def test_cancel_reaches_a_job_that_opted_in_and_has_just_failed(site):
    cluster = site.cluster
    cancelled, other = (
        cluster.submit(once("kill -9 $$"), f"-J {name} --comment=resurge", sbatch="sbatch")
        for name in "ab"
    )
    cluster.await_state(cancelled, "FAILED")
    cluster.shell(f"resurge cancel {cancelled}")
    (cluster.top / "controller.db").write_text("a damaged ledger stops no recovery")
    site.start_controller()
    site.await_metric("controller", "resurge_trouble ledger", 1)
    cluster.await_state(other, "COMPLETED")
    assert cluster.slurm.job(cancelled).restarts == 0


def test_a_nodes_events_outlast_an_outage_of_redis(site):
    cluster, redis = site.cluster, Redis(site.daemons, tls=True)
    cluster.configure(redis=redis.config)
    agent = ["/bin/sh", "-c", f". {cluster.sandbox.folder}/n1/env; exec resurge agent"]
    first = site.daemons.start("agent", *agent, env=cluster.sandbox.environment)
    wait_until((cluster.sandbox.folder / "n1/run/state.json").exists, "the agent")
    kill(redis.process)
    cluster.inject("n1", "xid:79")
    cluster.await_drain("n1")
    site.daemons.await_log("agent", "Redis")  # it mentions Redis only when it cannot use it
    kill(first)

    redis.start()
    site.daemons.start("agent", *agent, env=cluster.sandbox.environment)
    wait_until(lambda: redis.client.xlen(f"resurge:{os.geteuid()}:events"), "the stream")
    site.start_controller()
    ledger, node = Ledger(cluster.top / "controller.db"), cluster.sandbox.config.node
    wait_until(lambda: ledger.about_node("n1") == read_journal(node, "n1"), "the whole journal")
    assert [event.kind.value for event in ledger.about_node("n1")].count("drained") == 1


def test_a_record_that_is_out_of_reach_is_reported_and_looked_for_again(site):
    cluster = site.cluster
    (cluster.work / "job.sh").write_text(f"#!/bin/sh\n{once('exit 75')}\n")
    job = int(cluster.shell("mkdir run; cd run; resurge sbatch --parsable ../job.sh").stdout)
    unrecorded = cluster.submit("exit 75", sbatch="sbatch")
    cluster.await_all_ended()
    (cluster.work / "run").rename(cluster.work / "not-mounted")
    site.start_controller()
    assert "cannot look for its run record" in site.await_ledger("trouble", job=job)[0]["reason"]
    assert "no run record" in site.await_ledger("stopped", job=unrecorded)[0]["reason"]

    (cluster.work / "not-mounted").rename(cluster.work / "run")
    (resubmitted,) = site.await_ledger("resubmitted", job=job)
    cluster.await_state(resubmitted["figures"]["successor"], "COMPLETED")


def test_only_job_ids_are_taken_from_redis_and_put_there(site):
    cluster, redis = site.cluster, Redis(site.daemons)
    key, now = f"resurge:{os.geteuid()}:bookmark", time.time()
    job = make_job(id=999, handle="999", exit_code=75, comment="resurge", end_time=int(now))
    unknown = WorkItem(replace(job, work_dir=str(cluster.work)))
    redis.client.set(key, ControllerCursor(now, now, [unknown]).as_text())
    site.start_controller(redis=redis.config)
    assert "has forgotten job 999" in site.await_ledger("trouble", job=999)[0]["reason"]
    assert not (cluster.work / ".resurge").exists()

    stuck = cluster.submit(
        'rmdir "$PWD"; exit 75', "-D gone -o /dev/null", sbatch="mkdir gone; sbatch"
    )
    wait_until(lambda: json.loads(redis.client.get(key))["job_ids"] == [stuck], "the cursor")
    assert json.loads(redis.client.get(key))["open"] == []


@needs_root
def test_a_plain_user_needs_no_sight_of_the_nodes(start_site, wheel_bin):
    site = start_site(user=PLAIN_USER, bin_folder=wheel_bin)
    cluster = site.cluster
    site.stop_slurmctld()
    site.start_slurmctld(PrivateData="jobs,nodes,reservations")
    assert cluster.shell("sinfo", check=False).returncode
    script = f". {cluster.sandbox.folder}/env; unset RESURGE_CONFIG; exec resurge controller"
    options = {"env": {"HOME": str(cluster.work), "PATH": "/usr/bin:/bin"}, "cwd": "/"}
    site.daemons.start("own", "/bin/sh", "-c", script, **options, **cluster.ids(PLAIN_USER))
    job = cluster.submit(once("exit 75"))
    assert cluster.await_events("resubmitted")["attempt"] == [job, 0]
    assert [run["jobs"][0] for run in cluster.status()["runs"]] == [job]


def test_a_hold_that_a_requeue_has_left_is_reported_and_stays(site):
    cluster = site.cluster
    site.start_controller()
    job = cluster.submit("sleep 600")
    cluster.await_state(job, "RUNNING")
    cluster.shell(f"scontrol requeuehold {job}")
    assert f"Slurm holds job {job}" in cluster.await_events("trouble")["reason"]
    assert cluster.slurm.job(job).held_by_requeue


@pytest.fixture
def expediting(site):
    if "expedite" not in site.cluster.slurm.run("sbatch", "--help"):
        pytest.skip("this Slurm has no --requeue=expedite")
    site.stop_slurmctld()
    site.start_slurmctld(SlurmctldParameters="enable_expedited_requeue")
    site.start_controller()
    return site.cluster


@pytest.mark.parametrize("sbatch", ["resurge sbatch", "sbatch"])
def test_an_expedited_job_is_released_after_an_interruption(expediting, sbatch):
    cluster = expediting
    job = cluster.submit_training("--requeue=expedite", sbatch=sbatch)
    dependant = cluster.submit("test -e finish", f"-d afterok:{job}", sbatch="sbatch")
    cluster.await_events("training")
    cluster.shell(f"scancel --signal=USR1 {job}")

    cluster.await_events("restored")
    assert_no_step_lost(cluster.finish())
    assert [(j.id, j.state) for j in cluster.jobs()] == [
        (job, "COMPLETED"),
        (dependant, "COMPLETED"),
    ]
    assert [event["kind"] for event in cluster.events("requeued", "slurm_requeued")] == ["requeued"]


def test_an_expedited_job_stays_held_after_its_own_error_or_a_persons_hold(expediting):
    cluster = expediting
    bug = cluster.submit(once("exit 1"), "-J bug --requeue=expedite")
    assert "exit code 1" in await_stop(cluster, bug)
    assert cluster.why(bug)["state"] == "failed"
    assert cluster.slurm.job(bug).held_after_failure
    cluster.shell(f"resurge resume {bug}")
    cluster.await_state(bug, "COMPLETED")

    # Its first start fails too, so that Slurm has had an exit code for it.
    waits = "trap 'exit 75' TERM; touch again; sleep 600 & wait"
    held = cluster.submit(once("exit 75", then=waits), "-J held --requeue=expedite")
    wait_until((cluster.work / "again").exists, "its second start")
    cluster.shell(f"scontrol requeuehold {held}")
    wait_until(
        lambda: any(e["attempt"] == [held, 1] for e in cluster.events("trouble")), "a report"
    )
    assert cluster.slurm.job(held).held_by_requeue


def test_a_cancelled_run_counts_as_no_failure(site):
    cluster = site.cluster
    site.start_controller()
    job = cluster.submit_training()
    cluster.await_events("training")
    cluster.shell(f"resurge cancel {job}")
    site.await_ledger("interrupted", job=job)

    report = json.loads(cluster.shell(f"resurge report {job} --json").stdout)
    assert (report["runs"][0]["state"], report["recoveries"]) == ("cancelled", [])
    site.await_metric("controller", "resurge_events_total cancelled cancelled", 1)
    site.await_metric("controller", "resurge_events_total signal interrupted", 0)
