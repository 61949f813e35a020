"""Training on real Slurm, with hooks, agents and a controller."""

import re
import signal

import psutil
import pytest
from processes import named
from support import assert_no_step_lost, printed_steps

from resurge.site.run_watcher import wait_until


@pytest.mark.parametrize("which", [0, 1], ids=["first-node", "second-node"])
def test_a_killed_node_leads_to_a_finished_run(cluster, which):
    job = cluster.submit_training()
    saved = cluster.await_events("saved")
    victim = cluster.nodes_of(job)[which]
    cluster.inject(victim, "power-off")

    restored = cluster.await_events("restored")
    cluster.finish()
    assert restored["figures"]["step"] >= saved["figures"]["step"]
    assert [event["cause"] for event in cluster.events("interrupted")] == ["node_failure"]
    assert len(cluster.events("started")) == 2
    assert victim not in cluster.events("started")[1]["reason"]
    assert [job.state for job in cluster.slurm.jobs()].count("COMPLETED") == 1


def test_the_time_limit_warning_leads_to_a_finished_run(cluster):
    job = cluster.submit_training("--time=10")
    cluster.await_events("training")
    cluster.shell(f"scontrol update JobId={job} TimeLimit=2")

    assert cluster.await_events("resubmitted")["cause"] == "time_limit"
    assert_no_step_lost(cluster.finish())
    assert cluster.slurm.job(job).exit_code == 75


@pytest.mark.no_hooks
def test_the_time_limit_itself_leads_to_a_finished_run(cluster):
    job = cluster.submit_training("--time=10", sbatch="sbatch")
    cluster.await_events("training")
    cluster.shell(f"scontrol update JobId={job} EndTime=now+1")

    assert cluster.await_events("requeued")["cause"] == "time_limit"
    assert "SIGTERM" in cluster.events("interrupted")[0]["reason"]
    assert_no_step_lost(cluster.finish())


def test_a_fatal_xid_makes_a_living_job_save_and_exit(cluster):
    job = cluster.submit_training()
    cluster.await_events("training")
    victim = cluster.nodes_of(job)[1]
    cluster.inject(victim, "xid:119")

    successor = cluster.await_events("resubmitted")["figures"]["successor"]
    assert_no_step_lost(cluster.finish())
    assert victim not in cluster.nodes_of(successor)
    why = cluster.why(job)
    assert why["state"] == "finished"
    (resubmitted,) = [event for event in why["events"] if event["kind"] == "resubmitted"]
    assert resubmitted["cause"] == "gpu_fault"
    assert re.search(rf"{victim} .*GPU 0 \(0000:1b:00\) XID 119", resubmitted["reason"])
    assert cluster.why(victim)["state"] == "drained"
    status = cluster.shell("resurge status").stdout
    assert "finished" in status
    assert "XID 119: GSP timed out" in status


def test_a_plain_job_that_ends_with_echo_skips_the_requeue_wait(cluster):
    job = cluster.submit_training(sbatch="sbatch", then="echo done")
    cluster.await_events("training")
    cluster.shell(f"scancel --signal=USR1 {job}")

    cluster.await_events("requeued")
    waiting = wait_until(lambda: (found := cluster.slurm.job(job)).restarts and found, "a requeue")
    running = cluster.await_state(job, "RUNNING")
    # Slurm itself starts no requeued job until 120 s after its new submit time.
    assert running.start_time < waiting.submit_time + 60
    assert_no_step_lost(cluster.finish())
    assert [(job.id, job.restarts) for job in cluster.slurm.jobs()] == [(job, 1)]


@pytest.mark.no_hooks
def test_a_second_stage_waits_for_the_first_to_finish(cluster):
    job = cluster.submit_training(then="srun resurge run train.py --directory second")
    cluster.await_events("training")
    cluster.shell(f"scancel --signal=USR1 {job}")

    cluster.await_events("restored")
    assert not (cluster.work / "second").exists()
    cluster.finish()
    assert (cluster.work / "second/step_1").exists()


@pytest.mark.no_hooks
def test_one_task_of_an_array_is_requeued_alone(cluster):
    body = "srun resurge run train.py --directory task-$SLURM_ARRAY_TASK_ID"
    job = cluster.submit(body, "--array=0-1")
    cluster.await_events("training", 2)
    cluster.shell(f"scancel --signal=USR1 {job}_1")  # its own id is the array's

    cluster.await_events("restored")
    assert {job.handle: job.restarts for job in cluster.slurm.jobs()} == {
        f"{job}_0": 0,
        f"{job}_1": 1,
    }
    cluster.shell(f"resurge cancel {job}")
    for task in (0, 1):
        cluster.await_state(f"{job}_{task}", "CANCELLED")


@pytest.mark.parametrize("sbatch", ["resurge sbatch", "sbatch"])
@pytest.mark.no_hooks
def test_scancel_stays_final(cluster, sbatch):
    job = cluster.submit_training(sbatch=sbatch)
    cluster.await_events("training")
    cluster.shell(f"scancel {job}")

    cluster.await_events("cancelled")
    marker = cluster.await_controller()
    assert {job.id: job.state for job in cluster.slurm.jobs()} == {
        job: "CANCELLED",
        marker: "COMPLETED",
    }
    assert "cancelled" in cluster.shell(f"resurge resume {job}", check=False).stderr


def test_a_bug_neither_drains_nor_loops(cluster):
    job = cluster.submit_training(arguments="--bug-at 15", then="echo done")
    stop = cluster.await_events("stopped")

    assert stop["cause"] == "user_error"
    assert "rank 1" in stop["reason"]
    assert "KeyError: 'labels'" in stop["reason"]
    assert cluster.output().count("Exited with exit code 1\n") == 2
    marker = cluster.await_controller()
    assert {job.id for job in cluster.slurm.jobs()} == {job, marker}
    assert cluster.drained() == []
    assert cluster.why(job)["state"] == "failed"


def test_a_crash_that_makes_no_progress_stops_after_three_retries(cluster):
    cluster.submit("srun resurge run train.py --segfault-at 2")
    stop = cluster.await_events("stopped")

    assert re.search(r"\b3 .*checkpoint", stop["reason"])
    assert "SIGSEGV" in stop["reason"]
    assert (len(cluster.events("restarted")), len(cluster.slurm.jobs())) == (2, 2)
    assert cluster.drained() == []


@pytest.mark.no_hooks
def test_a_run_whose_checkpoints_have_vanished_does_not_start_over(cluster):
    job = cluster.submit("srun resurge run train.py --directory run-$SLURM_JOB_ID")
    cluster.await_events("training")
    cluster.shell(f"scancel --signal=USR1 {job}")

    assert "no checkpoint" in cluster.await_events("stopped")["reason"]
    assert printed_steps(cluster.output()).count(1) == 1


def process_of(cluster, target):
    worker = psutil.Process(int((cluster.work / "pid-1").read_text()))
    (job,) = [job for job in cluster.slurm.jobs() if job.running]
    on_batch_host = cluster.sandbox.machine(job.batch_host).processes()
    srun = named(on_batch_host, "srun")[0]
    launcher = worker.parent().parent()
    return {"worker": worker, "launcher": launcher, "srun": srun, "shell": srun.parent()}[target]


@pytest.mark.long
@pytest.mark.no_hooks
def test_usr1_to_any_one_process_saves_on_all_ranks(cluster):
    cluster.submit_training()
    cluster.await_events("training")
    for count, target in enumerate(["worker", "launcher", "srun", "shell"], 1):
        process_of(cluster, target).send_signal(signal.SIGUSR1)
        assert "saved step" in cluster.await_events("interrupted", count)["reason"], target
        if target != "shell":  # whose death ends srun before it can report
            cluster.await_events("training", count + 1)
            assert cluster.output().count("Exited with exit code 75") == 2 * count, target
    assert_no_step_lost(cluster.finish())


@pytest.mark.long
def test_a_node_that_reboots_before_slurm_notices_does_not_stall_its_job(cluster):
    job = cluster.submit_training()
    cluster.await_events("training")
    node = cluster.nodes_of(job)[-1]
    cluster.inject(node, "power-off")
    cluster.sandbox.power_on(node)

    assert cluster.await_events("resubmitted")["cause"] == "node_failure"
    assert cluster.slurm.job(job).state == "FAILED"
    assert cluster.events("interrupted")[0]["figures"]["slurm_step"] == "0"
    cluster.await_events("training", 2)
    assert cluster.finish()


@pytest.mark.parametrize("task", [0, 1], ids=["first-node", "second-node"])
def test_a_launcher_that_dies_before_the_rendezvous_does_not_stall_its_job(cluster, task):
    die_once = f'[ $SLURM_PROCID = {task} ] && mkdir died && kill -KILL $$; exec "$@"'
    launch = "resurge run --rdzv-conf=join_timeout=1 train.py"
    cluster.submit(f"srun sh -c '{die_once}' - {launch}", "--nodes=2 --ntasks-per-node=1")
    assert cluster.await_events("resubmitted")["cause"] == ["signal", "rendezvous"][task]
    assert cluster.drained() == []
