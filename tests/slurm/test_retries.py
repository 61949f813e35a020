"""The retry policy across jobs, and what a job's log says of it."""

import os
import re
import shutil
import time

import pytest
from launching import assert_learned_as_if_undisturbed, await_steps
from outages import memory_limit
from support import SCRIPTS
from web import Endpoint

from resurge.site.run_watcher import wait_until
from slurm_hooks.core.events import Attempt
from slurm_hooks.slurm.client import await_requeue

COLD = "srun resurge run --no-warm-start"


def write(cluster, text):
    (cluster.work / "script.py").write_text(f"import os, signal, sys, time\n{text}\n")


def state_of_run(cluster):
    return "".join(f"{run['state']}: {run['reason']}" for run in cluster.status()["runs"])


@pytest.mark.parametrize(
    ("sbatch", "has_controller"),
    [("resurge sbatch", True), ("resurge sbatch", False), ("sbatch", True), ("sbatch", False)],
)
def test_an_outage_is_waited_out_in_place_and_then_in_the_queue(
    start_cluster, sbatch, has_controller
):
    cluster = start_cluster(bare=True)
    if has_controller:
        cluster.start_controller()
    write(cluster, "os.path.exists('fixed') or exec('raise TimeoutError')")
    first = cluster.submit(
        f"{COLD} --retry=first_delay=1h --max-restarts=0 script.py", sbatch=sbatch
    )
    wait_until(lambda: cluster.events("resubmitted", "requeued"), "a resubmission")

    def is_delayed(job):  # after a requeue, Slurm's own two minutes show first
        return job.reason == "BeginTime" and job.start_time > time.time() + 600

    wait_until(lambda: any(map(is_delayed, cluster.jobs())), "its delay")
    queued = r"queued: .*\d\d:\d\d:\d\d.*TimeoutError"
    wait_until(lambda: re.match(queued, state_of_run(cluster)), "the status to say until when")
    (job,) = (job for job in cluster.slurm.jobs() if job.state == "PENDING")
    assert (job.id == first) is (sbatch == "sbatch")
    assert 3500 < job.start_time - cluster.events("interrupted")[0]["time"] < 3700
    assert ("--open-mode=append" in cluster.output()) is (sbatch == "sbatch")

    (cluster.work / "fixed").touch()
    if job.id == first:  # Slurm can refuse a job that restarts the instant that it is pending
        assert await_requeue(cluster.slurm, Attempt(first), timeout=60)
    cluster.shell(f"scontrol update job {job.id} StartTime=now")
    cluster.await_events("finished")
    assert re.search(r"attempt 2 \(job \d+\): 1 rank on n\d, after network", cluster.output())


@pytest.mark.no_hooks
def test_a_long_outage_gives_the_nodes_back_and_ends_with_the_same_bits(cluster):
    shutil.copy(SCRIPTS / "learn.py", cluster.work)
    with Endpoint() as server:
        retry = "--retry=first_delay=3s,wait_in_place=5s"
        data = f"DATA_URL=http://127.0.0.1:{server.port}"
        cluster.submit(f"{data} srun resurge run {retry} learn.py", "--nodes=2")
        await_steps(2, 25, cluster.output)
        server.status = 503
        cluster.await_events("waiting")
        wait_until(lambda: re.match(r"running: .* 3\.0 s", state_of_run(cluster)), "a wait")
        resubmitted = cluster.await_events("resubmitted")
        # The first delay, or with jitter up to half of the outage so far
        outage = float(re.search(r"no progress in ([\d.]+) s", resubmitted["reason"])[1])
        assert 3 <= resubmitted["figures"]["delay"] <= max(3, outage / 2 + 0.3)
        server.status = 200
        await_steps(2, 5, cluster.output)
        cluster.finish()
    assert_learned_as_if_undisturbed(cluster.work, 2)


@pytest.mark.no_hooks
def test_a_script_that_saves_for_itself_outlives_its_time_limits_with_any_signal(cluster):
    write(
        cluster,
        """
signal.signal(signal.SIGALRM, lambda *_: sys.exit(75))
if len(os.listdir("saves")) < 4:
    os.mkdir(f"saves/{os.getpid()}")
    os.system("scancel --signal=ALRM $SLURM_JOB_ID")
    time.sleep(600)""",
    )
    (cluster.work / "saves").mkdir()
    cluster.forks_launchers = False  # a launcher reads its job's --signal at import
    cluster.submit(f"#SBATCH --signal=ALRM@60\n{COLD} script.py", "--time=10")
    cluster.await_events("finished", timeout=300)
    assert [event["cause"] for event in cluster.events("resubmitted")] == ["time_limit"] * 4


def test_a_job_without_a_controller_leaves_a_node_on_which_cuda_does_not_start(cluster):
    cluster.configure(controller={"enabled": False})
    cluster.kill_daemon("head", "controller")
    write(
        cluster,
        """
if os.environ["SLURMD_NODENAME"] == "n1":
    raise RuntimeError("No CUDA GPUs are available")""",
    )
    cluster.submit(f"{COLD} script.py", "--gpus-per-node=1")
    cluster.await_events("finished")
    (resubmitted,) = cluster.events("resubmitted", "restarted")
    assert resubmitted["reason"].endswith(" n1")
    successor = cluster.slurm.job(resubmitted["figures"]["successor"])
    assert cluster.slurm.with_placement(successor).excluded == "n1"
    assert cluster.drained() == []


@pytest.mark.no_hooks
def test_a_raised_hang_timeout_outlives_a_requeue_in_a_directory_with_a_latin_1_name(cluster):
    (folder := cluster.work / os.fsdecode(b"caf\xe9")).mkdir()
    write(
        cluster,
        """
import resurge
with resurge.Checkpointer("checkpoints", {}) as checkpointer:
    for step in range(checkpointer.restore(), 5):
        checkpointer.step()
        time.sleep(12 * (step == 3))""",
    )
    flags = "--hang-timeout=1 --retry=max_without_progress=9 --max-restarts=0"
    (folder / "job.sh").write_text(f"#!/bin/sh\nsrun resurge run {flags} ../script.py\n")
    cluster.shell("cd caf*/ && resurge sbatch job.sh")
    wait_until(lambda: any(folder.glob("checkpoints/step_5/manifest.json")), "its end", 300)
    assert not any("Traceback" in log.read_text(errors="replace") for log in folder.glob("*.out"))


@pytest.mark.no_hooks
def test_a_run_that_survives_an_oom_kill_starts_its_dependants_whatever_srun_returns(cluster):
    write(
        cluster,
        """
while not os.path.exists("has-dependant"):
    time.sleep(0.1)
os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and bytearray(900 << 20)""",
    )
    cluster.forks_launchers = False  # a fork would not be in the cgroup
    with memory_limit(800) as members:
        # The sandbox's Slurm has no cgroups, so the `false` stands for its report of the kill.
        job = cluster.submit(f"srun sh -c 'echo $$ >{members}; exec {COLD[5:]} script.py'; false")
        then = cluster.submit("true", f"--dependency=afterok:{job}", sbatch="sbatch")
        (cluster.work / "has-dependant").touch()
        cluster.await_state(then, "COMPLETED")
    assert [event["cause"] for event in cluster.events("restarted")] == ["host_oom"]
    assert cluster.slurm.job(job).state == "FAILED"
