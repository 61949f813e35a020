"""`resurge preflight` by a plain user, on nodes whose faults are simulated."""

import json
import os
import signal
import sys

import psutil
import pytest
from support import PLAIN_USER

from resurge.sandbox.faults import inject
from resurge.site.run_watcher import wait_until


def test_one_table_names_each_bad_node_and_leaves_no_trace(start_cluster, wheel_bin):
    cluster = start_cluster(bare=True, admin=PLAIN_USER, bin_folder=wheel_bin)
    top, sandbox = cluster.top, cluster.sandbox
    (top / "task-prolog").write_text(f"""#!/bin/sh
grep -v 'export PATH' {sandbox.folder}/$SLURMD_NODENAME/env
echo print a greeting from the site
echo export LD_PRELOAD={sandbox.folder}/lib/silicon.so
[ $SLURMD_NODENAME != n4 ]
""")
    (top / "task-prolog").chmod(0o755)
    inject(sandbox, "n1", "ecc", gpu=3, lasting=True)  # which is not the job's
    inject(sandbox, "n2", "hot", gpu=1)
    inject(sandbox, "n3", "nvlink", lasting=True)
    inject(sandbox, "n3", "ib-down")
    inject(sandbox, "n2", "wrong-results")
    inject(sandbox, "n3", "slow-network")

    command = "resurge preflight runs/gpt --state-size=3MB --json >report.json"
    job = cluster.submit(
        f"SLURM_TASK_PROLOG={top}/task-prolog {command}", "--nodes=4 --gpus-per-node=2"
    )
    wait_until(lambda: cluster.slurm.job(job).ended, "the preflight", 400)

    report = json.loads((cluster.work / "report.json").read_text())
    rows = {f"{row['subject']}: {row['check']}": row for row in report["checks"]}
    assert {key for key, row in rows.items() if row["verdict"] == "faulty"} == {
        "GPU 1 (0000:2a:00) on n2: temperature",
        "device cpu on n2: matrix product",
        "GPU 0 (0000:1b:00) on n3: NVLinks",
        "GPU 0 (0000:1b:00) on n3: DCGM memory",
        "node n3: InfiniBand",
        "node n3: all-reduce in pairs",
        "node n4: answer",
        "nodes: to leave out",
    }
    assert (report["nodes"], report["exclude"]) == ("n[1-4]", "n[2-4]")
    assert rows["nodes: to leave out"]["advice"] == "#SBATCH --exclude=n[2-4]"
    assert all(row["advice"] for row in rows.values() if row["verdict"] != "healthy")
    assert rows["nodes n[1-3]: PyTorch"]["verdict"] == "could_not_check"  # it has no GPU to use
    assert rows["nodes n[1-2]: checkpoint"]["reading"].startswith("written and restored")
    assert rows["GPU 1 (0000:2a:00) on n1: DCGM memory"]["reading"] == "passed"

    assert cluster.slurm.job(job).exit_code == 2
    assert not cluster.events("saved", "restored"), "the run would expect that checkpoint"
    left = {path.name for path in cluster.work.iterdir()}
    assert left == {".resurge", "job.sh", "report.json", f"slurm-{job}.out", "train.py"}


# Drives the pool as preflight does, with a pause before the start and before the second check.
TWO_CHECKS = """
import json, os, pathlib, subprocess, time
from resurge.preflight.protocol import Check, RunnerRequest
from resurge.preflight.runner_pool import RunnerPool, job_runners
from slurm_hooks.core.config import load_config

def pause(name):
    pathlib.Path(f"before-{name}").touch()
    while os.path.exists(f"hold-{name}"):
        time.sleep(0.1)

def send(check, timeout):
    requests = {node: RunnerRequest(check, 60, s.allocation, ".") for node, s in specs.items()}
    return pool.send(requests, timeout)

specs, pool = job_runners(load_config()), RunnerPool()
pause("start")
pool.start(specs)
send(Check.HARDWARE, 100)
steps = subprocess.check_output(["squeue", "-hs", "-o%j %N"], text=True).splitlines()
pause("second")
second = send(Check.HARDWARE, 5)
pool.close()
pathlib.Path("result.json").write_text(json.dumps({
    "steps": sorted(line.split()[1] for line in steps if line.startswith("preflight")),
    "answered": list(second),
    "lost": pool.lost,
}))
"""


def start_two_checks(cluster, options, *, until=None):
    (cluster.work / "checks.py").write_text(TWO_CHECKS)
    (cluster.work / f"hold-{until}").touch()
    job = cluster.submit(f"{sys.executable} checks.py", f"--no-kill {options}", sbatch="sbatch")
    if until:
        wait_until((cluster.work / f"before-{until}").exists, f"the pause before the {until}")
    return job


def finish_two_checks(cluster, job):
    for hold in cluster.work.glob("hold-*"):
        hold.unlink()
    wait_until(lambda: cluster.slurm.job(job).state not in ("PENDING", "RUNNING"), "its end", 300)
    return json.loads((cluster.work / "result.json").read_text())


def runner_on(cluster, node):
    for process in psutil.process_iter(["cmdline", "environ"]):
        command, env = process.info["cmdline"] or [], process.info["environ"] or {}
        is_here = env.get("SLURM_SUBMIT_DIR") == str(cluster.work)
        is_runner = command[1:] == ["-m", "resurge.preflight.node_runner"]
        if is_here and is_runner and env["SLURMD_NODENAME"] == node:
            return process
    raise AssertionError(f"{node} has no runner")


def gpus_of_runner(cluster, node):
    return len(runner_on(cluster, node).environ()["CUDA_VISIBLE_DEVICES"].split(","))


@pytest.mark.long
def test_one_step_serves_all_nodes_and_outlives_those_that_die_or_hang(start_cluster):
    cluster = start_cluster(bare=True)
    job = start_two_checks(cluster, "--nodes=4 --gpus-per-node=2", until="second")
    assert [gpus_of_runner(cluster, f"n{n}") for n in (1, 2, 3, 4)] == [2] * 4
    dying, hanging = runner_on(cluster, "n2"), runner_on(cluster, "n3")
    with open(f"/proc/{dying.pid}/fd/2", "w") as stderr:  # noqa: PTH123
        stderr.write("its last words\n")
    dying.kill()
    os.kill(hanging.pid, signal.SIGSTOP)
    cluster.inject("n4", "power-off")
    wait_until(lambda: "down" in cluster.slurm.nodes()["n4"].states, "Slurm to notice")

    result = finish_two_checks(cluster, job)

    assert result["steps"] == ["n[1-4]"]
    assert result["answered"] == ["n1"]
    assert result["lost"] == {
        "n2": "preflight's process died, during the hardware check (its last words)",
        "n3": "no answer in 5 s, during the hardware check",
        "n4": "preflight's process died, during the hardware check",
    }
    wait_until(lambda: not hanging.is_running(), "the hung runner's end")


@pytest.mark.long
def test_a_node_that_is_dead_from_the_start_is_left_out_of_the_step(start_cluster):
    cluster = start_cluster(bare=True)
    job = start_two_checks(cluster, "--nodes=4", until="start")
    cluster.inject("n3", "power-off")

    result = finish_two_checks(cluster, job)

    assert result["answered"] == ["n1", "n2", "n4"]
    assert "n[1-2,4]" in result["steps"]
    assert "srun: error" in result["lost"]["n3"]


@pytest.mark.parametrize(
    "options", ["--gpus=8", "--gres=gpu:4", "--ntasks-per-node=4 --gpus-per-task=1"]
)
def test_the_step_has_all_gpus_however_the_job_asked_for_them(bare, options):
    job = start_two_checks(bare, f"--nodes=2 {options}", until="second")
    gpus = [gpus_of_runner(bare, node) for node in bare.nodes_of(job)]

    result = finish_two_checks(bare, job)

    assert gpus == [4, 4]
    assert (len(result["steps"]), len(result["answered"])) == (1, 2)


def test_a_node_with_another_number_of_gpus_gets_a_step_of_its_own(bare):
    job = start_two_checks(bare, "--nodes=3 --gpus=10", until="second")
    gpus = {node: gpus_of_runner(bare, node) for node in bare.nodes_of(job)}

    result = finish_two_checks(bare, job)

    assert sorted(gpus.values()) == [2, 4, 4]
    odd = min(gpus, key=gpus.get)
    assert len(result["steps"]) == 2 and odd in result["steps"]
    assert len(result["answered"]) == 3
