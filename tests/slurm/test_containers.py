"""Steps in a mount namespace that hides Slurm's commands, munge's socket and the record."""

import shutil
import subprocess

import pytest
from support import (
    SCRIPTS,
    assert_no_step_lost,
    make_history,
    make_job,
    printed_steps,
    unavailable,
)

from requeue.controller.policy import JobAction
from requeue.srun_wrapper import judge_step
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import ControllerConfig, RetryConfig
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.slurm.model import Node

LOUD = "THIS JOB MAY NOT COME BACK; in the batch script, put `resurge srun` in the place of `srun`"


@pytest.fixture
def container(tmp_path):
    """The words that run a command in one. `tmp_path` is its shared storage."""
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        unavailable("this machine allows no user namespaces")
    shutil.copy(SCRIPTS / "train.py", tmp_path)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "resurge.yaml").write_text(f"node: {{address: 127.0.0.1, run_dir: {tmp_path}/run}}")
    return lambda cluster, mount="none": f"{SCRIPTS}/container.sh {cluster.top} {tmp_path} {mount}"


def await_steps(cluster, count):
    wait_until(lambda: len(printed_steps(cluster.output())) >= count, f"{count} steps", 150)


def await_the_end(cluster):
    wait_until(lambda: all(job.ended for job in cluster.slurm.jobs()), "all jobs to end", 150)


def test_two_nodes_with_no_folder_and_no_controller_come_back_until_cancelled(
    start_cluster, container
):
    cluster = start_cluster(bare=True)
    training = "resurge run train.py --directory 'checkpoints/{run}'"
    body = f"trap : TERM\nresurge srun {container(cluster)} {training}\necho done"
    job = cluster.submit(body, "--nodes=2 --ntasks-per-node=1")
    await_steps(cluster, 3)
    cluster.preempt()

    comeback = cluster.await_events("resubmitted")
    assert comeback["cause"] == "preempted"
    await_steps(cluster, len(printed_steps(cluster.output())) + 3)
    successor = comeback["figures"]["successor"]
    cluster.shell(f"scancel {successor}")
    await_the_end(cluster)

    assert [each.id for each in cluster.slurm.jobs() if each.name == "job.sh"] == [job, successor]
    assert cluster.why(job)["state"] == "cancelled"
    assert_no_step_lost(printed_steps(cluster.output()))
    assert f"mount {cluster.work} in the container" in cluster.output()
    assert LOUD not in cluster.output()


def test_a_plain_job_whose_folder_is_mounted_elsewhere_outlives_its_time_limit(
    start_cluster, container
):
    cluster = start_cluster(bare=True)
    inside = container(cluster, cluster.top / "workspace")
    body = f"exec resurge srun {inside} resurge run train.py"
    job = cluster.submit(body, "--time=10 --open-mode=append", sbatch="sbatch")
    cluster.await_events("training")
    cluster.shell(f"scontrol update JobId={job} EndTime=now+1")

    cluster.await_events("requeued")
    cluster.shell(f"resurge resume {job}")  # lifts Slurm's two minutes
    cluster.await_events("training", 2)
    assert_no_step_lost(cluster.finish())
    assert [(each.id, each.restarts) for each in cluster.slurm.jobs()] == [(job, 1)]


def test_a_controller_brings_back_what_was_interrupted_and_no_bug(cluster, container):
    inside = container(cluster)
    bug = cluster.submit(f"srun {inside} resurge run train.py --bug-at 2")
    once = "[ $SLURM_RESTART_COUNT ] && exit 1; exit 75"
    plain = cluster.submit(f"resurge srun {inside} sh -c '{once}'\necho done", sbatch="sbatch")
    assert cluster.await_events("stopped")["cause"] == "user_error"
    wait_until(lambda: cluster.slurm.job(plain).restarts, "a requeue")
    await_the_end(cluster)

    marker = cluster.await_controller()
    assert {job.id: job.restarts for job in cluster.slurm.jobs()} == {bug: 0, plain: 1, marker: 0}
    assert cluster.output().count(LOUD) == 1
    assert cluster.output().index(LOUD) < cluster.output().index("step 1\n")
    assert "not brought back: it ended as FAILED with exit code 1" in cluster.output()


def test_a_step_that_left_no_word_is_judged_by_its_exit_code_and_its_nodes():
    def judged(code, nodes=(), history=(), now=100, **job):
        job = make_job(**{"state": "RUNNING", "nodes": "n1"} | job)
        events = make_history(Kind.SUBMITTED, *history)
        action, cause, *_ = judge_step(
            code, job, nodes, events, ControllerConfig(), RetryConfig(), now
        )
        return cause if action.brings_back else action

    assert judged(0, highest_step_exit_code=75) is JobAction.NOTHING
    assert judged(1, highest_step_exit_code=75) is judged(130) is JobAction.STOP
    assert judged(75) is Cause.UNKNOWN
    assert judged(75, end_time=220) is Cause.TIME_LIMIT
    assert judged(1, end_time=220) is JobAction.STOP
    assert judged(143, state="COMPLETING", reason="TimeLimit") is Cause.TIME_LIMIT
    assert judged(1, [Node("n1", frozenset({"down"}))]) is Cause.NODE_FAILURE
    # Its progress cannot be seen, so an attempt that ran long counts as progress.
    fields = {"cause": Cause.UNKNOWN, "figures": {"step": 0}}
    thrice = [(Kind.RESUBMITTED, fields | {"attempt": Attempt(job)}) for job in (4, 5, 6)]
    assert judged(75, history=thrice) is JobAction.STOP
    assert judged(75, history=thrice, start_time=1, now=86400) is Cause.UNKNOWN
