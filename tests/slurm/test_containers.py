"""Steps in a mount namespace that hides Slurm's commands, munge's socket and the record."""

import re
import shutil
import subprocess

import pytest
from support import (
    SCRIPTS,
    assert_no_step_lost,
    printed_steps,
    unavailable,
)

from resurge.site.run_watcher import wait_until

WARNING = (
    "THIS JOB MAY NOT BE RESUBMITTED; "
    "in the batch script, put `resurge srun` in the place of `srun`"
)


@pytest.fixture
def container(tmp_path):
    """Return a function that gives the prefix for a command in a container.

    `tmp_path` is the container's shared storage.
    """
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        unavailable("this machine allows no user namespaces")
    shutil.copy(SCRIPTS / "train.py", tmp_path)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "resurge.yaml").write_text(f"node: {{address: 127.0.0.1, run_dir: {tmp_path}/run}}")

    def prefix(cluster, mount="none"):
        cluster.forks_launchers = False  # a fork would run outside the container
        return f"{SCRIPTS}/container.sh {cluster.top} {tmp_path} {mount}"

    return prefix


def await_steps(cluster, count):
    wait_until(lambda: len(printed_steps(cluster.output())) >= count, f"{count} steps", 150)


def test_two_nodes_with_no_mount_and_no_controller_are_resubmitted_until_cancelled(
    start_cluster, container
):
    cluster = start_cluster(bare=True)
    training = "resurge run train.py --directory 'checkpoints/{run}'"
    body = f"trap : TERM\nresurge srun {container(cluster)} {training}\necho done"
    job = cluster.submit(body, "--nodes=2 --ntasks-per-node=1")
    await_steps(cluster, 3)
    cluster.preempt()

    resubmitted = cluster.await_events("resubmitted")
    assert resubmitted["cause"] == "preempted"
    await_steps(cluster, len(printed_steps(cluster.output())) + 3)
    successor = resubmitted["figures"]["successor"]
    cluster.shell(f"scancel {successor}")
    cluster.await_all_ended()

    assert [each.id for each in cluster.slurm.jobs() if each.name == "job.sh"] == [job, successor]
    assert cluster.why(job)["state"] == "cancelled"
    assert_no_step_lost(printed_steps(cluster.output()))
    assert f"mount {cluster.work} in the container" in cluster.output()
    assert WARNING not in cluster.output()


def test_a_plain_job_whose_directory_is_mounted_elsewhere_outlives_its_time_limit(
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


@pytest.mark.no_hooks
def test_a_controller_requeues_an_interrupted_job_but_not_a_bug(cluster, container):
    inside = container(cluster)
    bug = cluster.submit(f"srun {inside} resurge run train.py --bug-at 2")
    once = "[ $SLURM_RESTART_COUNT ] && exit 1; exit 75"
    plain = cluster.submit(f"resurge srun {inside} sh -c '{once}'\necho done", sbatch="sbatch")
    assert cluster.await_events("stopped")["cause"] == "user_error"
    wait_until(lambda: cluster.slurm.job(plain).restarts, "a requeue")
    cluster.await_all_ended()

    marker = cluster.await_controller()
    assert {job.id: job.restarts for job in cluster.slurm.jobs()} == {bug: 0, plain: 1, marker: 0}
    assert cluster.output().count(WARNING) == 1
    assert cluster.output().index(WARNING) < cluster.output().index("step 1\n")
    assert re.search(r"resurge: .*FAILED.* exit code 1\b", cluster.output())
