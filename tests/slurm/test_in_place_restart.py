"""Jobs that recover within their allocation: restarts in place, spares and resizing."""

import os
import re
import shutil
import signal

import psutil
import pytest
from launching import LEARN, WATCHED, assert_learned_as_if_undisturbed, await_steps
from outages import lost_mount
from peer_copies import freeze_during_copy
from processes import signal_all

from ckpt.runs.record import RunRecord
from resurge.site.run_watcher import wait_until


def submit(cluster, nodes, flags="", arguments="", gpus="--gpus-per-node=2"):
    """Submit learn.py with two GPUs on each node, and so two ranks."""
    shutil.copy(LEARN, cluster.work)
    body = (
        f"srun --no-kill resurge run --rdzv-conf=last_call_timeout=60 {flags} learn.py {arguments}"
    )
    return cluster.submit(body, f"--nodes={nodes} --ntasks-per-node=1 {gpus} --no-kill")


def submit_watched(cluster, nodes, flags=""):
    """Submit learn.py with one rank on each node, a snapshot at every step, and its reads noted."""
    for script in (LEARN, WATCHED):
        shutil.copy(script, cluster.work)
    launch = f"resurge run --nproc-per-node=1 --rdzv-conf=last_call_timeout=60 {flags}"
    body = f"SNAPSHOT_STEPS=1 srun --no-kill {launch} watched.py learn.py"
    return cluster.submit(body, f"--nodes={nodes} --ntasks-per-node=1 --no-kill")


def launcher(cluster, rank):
    return worker(cluster, rank).parent().parent()


def finish_from_memory(cluster, ranks, restarts):
    train_on(cluster, ranks)
    finish_as_one_job(cluster, ranks)
    assert len(cluster.events("restarted")) == restarts
    assert set(re.findall(r"restored step \d+ from (\S+)", cluster.output())) == {"memory"}
    assert not (cluster.work / "disk-reads").exists()


def train_on(cluster, ranks, steps=5):
    await_steps(ranks, steps, cluster.output)


def worker(cluster, rank):
    return psutil.Process(int((cluster.work / f"pid-{rank}").read_text()))


def finish_as_one_job(cluster, ranks, **options):
    cluster.finish()
    assert len(cluster.events("started")) == 1
    assert_learned_as_if_undisturbed(cluster.work, ranks, **options)


@pytest.mark.no_hooks
@pytest.mark.long
def test_a_suspended_job_is_not_a_hang(cluster):
    cluster.forks_launchers = False  # a proxy cannot pass SIGSTOP on
    job = submit(cluster, 2, "--hang-timeout=6 --peer-timeout=8")
    train_on(cluster, 4, 25)
    cluster.shell(f"scontrol suspend {job}")
    wait_until(lambda: worker(cluster, 3).status() == "stopped", "the suspension")
    cluster.shell(f"sleep 13; scontrol resume {job}")  # longer than every timeout
    train_on(cluster, 4, 25)
    assert cluster.events("restarted", "trouble") == []
    finish_as_one_job(cluster, 4)


@pytest.mark.long
def test_a_stopped_rank_and_a_deadlock_are_hangs(cluster):
    job = submit(cluster, 2, "--hang-timeout=6 --peer-timeout=8")
    train_on(cluster, 4, 25)
    second = cluster.nodes_of(job)[1]
    worker(cluster, 2).send_signal(signal.SIGSTOP)
    stop = cluster.await_events("restarted")
    assert re.search(f"rank 2 on {second} .*stopped by a signal", stop["reason"])

    train_on(cluster, 4, 25)
    (cluster.work / "deadlock-3").touch()
    deadlock = cluster.await_events("restarted", 2)
    assert re.search(rf"rank 3 on {second} .*wait_for_nobody \(learn.py:", deadlock["reason"])
    assert re.search(r"resurge: ranks 0-2:\n +\S+ \(torch/", cluster.output())
    assert (stop["cause"], deadlock["cause"]) == ("hang", "hang")
    train_on(cluster, 4)
    finish_as_one_job(cluster, 4)
    assert cluster.drained() == []


@pytest.mark.long
def test_a_slow_node_is_named_checked_and_replaced_but_not_drained(cluster):
    job = submit(cluster, 3, "--spares=1")
    cluster.await_state(job, "RUNNING")
    first, slow, spare = cluster.nodes_of(job)
    (cluster.work / f"slow-{slow}").touch()

    move = cluster.await_events("restarted")
    assert move["cause"] == "straggler"
    assert re.search(rf"4 ranks on {first}, {spare}\b.*rank [23] on {slow} ", move["reason"])
    assert cluster.events("trouble")[0]["figures"]["ratio"] > 2
    agent_log = cluster.sandbox.folder / slow / "agent.log"
    wait_until(lambda: "a check was asked for" in agent_log.read_text(), "the check")
    train_on(cluster, 4)
    finish_as_one_job(cluster, 4)
    assert cluster.drained() == []


@pytest.mark.long
def test_spares_take_over_from_a_dead_gpu_and_from_a_dead_node(cluster):
    job = submit(cluster, 4, "--spares=2 --peer-timeout=6")
    train_on(cluster, 4, 25)
    first, second, third, fourth = cluster.nodes_of(job)
    victim = worker(cluster, 1)
    cluster.inject(first, "xid:79", gpu=1)
    signal_all([victim], signal.SIGKILL)  # the fault cannot find a fork among its node's processes
    wait_until(lambda: f"4 ranks on {third}, {second}" in cluster.output(), "the first swap")
    train_on(cluster, 4, 25)
    cluster.inject(second, "power-off")
    wait_until(lambda: f"4 ranks on {third}, {fourth}" in cluster.output(), "the second swap")
    assert not cluster.slurm.nodes()[second].states & {"down"}  # Slurm has yet to notice
    train_on(cluster, 4)
    wait_until(lambda: "down" in cluster.slurm.nodes()[second].states, "Slurm to notice")
    train_on(cluster, 4)
    assert re.findall(r"restored step \d+ from (\w*)", cluster.output())[-1] == "memory"
    finish_as_one_job(cluster, 4)


@pytest.mark.long
@pytest.mark.slow
def test_a_node_that_loses_power_during_a_copy_is_restored_from_the_copy_before(cluster):
    job = submit_watched(cluster, 3, "--spares=1 --peer-copy-rate=0.0001")
    train_on(cluster, 2, 8)
    assert freeze_during_copy(launcher(cluster, 1), launcher(cluster, 0))
    cluster.inject(cluster.nodes_of(job)[1], "power-off")
    cluster.await_events("restored")
    finish_from_memory(cluster, 2, restarts=1)


@pytest.mark.long
@pytest.mark.slow
def test_a_second_node_loses_power_during_the_recovery(cluster):
    job = submit_watched(cluster, 4, "--spares=2")
    train_on(cluster, 2, 8)
    first, second, third, fourth = cluster.nodes_of(job)
    (hold := cluster.work / "hold-0").touch()
    cluster.inject(second, "power-off")
    assert f"on {first}, {third}" in cluster.await_events("restarted")["reason"]
    cluster.inject(third, "power-off")
    assert f"on {first}, {fourth}" in cluster.await_events("restarted", 2)["reason"]
    hold.unlink()
    finish_from_memory(cluster, 2, restarts=2)


def test_restarts_go_through_while_the_run_record_hangs_and_are_recorded_in_order(bare):
    submit_watched(bare, 1)
    train_on(bare, 1)
    with lost_mount(bare.work / ".resurge", hangs=True):
        for number in (1, 2):
            worker(bare, 0).kill()
            wait_until(lambda n=number: bare.output().count("from memory") == n, "a restore", 25)
            train_on(bare, 1, 8)
    bare.await_events("training", 3)
    finish_from_memory(bare, 1, restarts=2)
    (record,) = RunRecord.all_in(bare.work)
    kinds = [event.kind.value for event in record.history().events]
    expected = ["training", *["restarted", "restored", "training"] * 2, "finished"]
    assert [kind for kind in kinds if kind in expected] == expected


@pytest.mark.long
def test_a_job_shrinks_and_grows_again(cluster):
    job = submit(cluster, 3, "--nnodes=1:3 --peer-timeout=6", arguments="0")
    train_on(cluster, 6)
    _, second, _ = cluster.nodes_of(job)
    cluster.inject(second, "xid:119")
    train_on(cluster, 4)
    cluster.shell(f"resurge sandbox repair {cluster.sandbox.folder} {second}")
    cluster.shell(f"scontrol update NodeName={second} State=RESUME")
    train_on(cluster, 6)

    os.kill(worker(cluster, 5).parent().ppid(), signal.SIGKILL)  # its launcher
    train_on(cluster, 4)
    train_on(cluster, 6)
    causes = [event["cause"] for event in cluster.events("restarted")]
    assert causes == ["gpu_fault", "resized", "node_failure", "resized"]
    finish_as_one_job(cluster, 2, was_resized=True)


def test_a_launcher_is_replaced_in_a_job_that_asks_for_its_gpus_in_all(bare):
    submit(bare, 2, "--nnodes=1:2 --nproc-per-node=1 --peer-timeout=6", "0", gpus="--gpus=2")
    train_on(bare, 2)
    os.kill(worker(bare, 1).parent().ppid(), signal.SIGKILL)  # its launcher
    train_on(bare, 1)
    train_on(bare, 2)
    bare.finish()


def test_one_task_for_each_gpu_needs_no_flag(bare):
    (bare.work / "show.py").write_text("""
import os
names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK CUDA_VISIBLE_DEVICES".split()
os.write(1, f"{' '.join(map(os.environ.get, names))}\\n".encode())""")

    def seen(options):
        launch = f"srun -N2 --ntasks-per-node=2 {options} resurge run --no-warm-start show.py"
        return sorted(bare.shell(launch).stdout.splitlines())

    assert seen("--gpus-per-node=2") == [f"{r} 4 {r % 2} 2 {r // 2} 0,1" for r in range(4)]
    assert seen("--gpus-per-task=1") == [f"{r} 4 0 2 {r // 2} {r % 2}" for r in range(4)]


@pytest.mark.no_hooks
@pytest.mark.long
def test_a_job_saves_ahead_of_its_time_limit_without_a_signal(cluster):
    cluster.submit("srun resurge run train.py", "--time=1", sbatch="sbatch")
    interrupted = cluster.await_events("interrupted")
    assert interrupted["cause"] == "time_limit"
    assert re.fullmatch(r"\D*\d+ s \D*time limit\D*saved step \d+", interrupted["reason"])
    assert "SIG" not in interrupted["reason"]
