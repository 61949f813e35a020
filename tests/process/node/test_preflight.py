"""`resurge preflight` on one machine, and its runners' processes."""

import os
import subprocess

import psutil
from processes import living
from support import assert_one_line_error

from resurge.preflight.protocol import Check, GpuAllocation, RunnerRequest
from resurge.preflight.runner_pool import RunnerPool, local_runner
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Verdict


def test_one_machine_passes_without_slurm_whatever_the_advice(node, tmp_path):
    node.hardware.write_gpus([])
    node.configure(node={"address": "127.0.0.1"})
    (runs := tmp_path / "runs").mkdir()

    done = node.command("preflight", runs / "gpt", "--state-size=2 MiB", "--every=10m")

    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("written and restored", "a save of 2.1 MB", "no controller", "docs/runbooks"):
        assert words in done.stdout
    assert done.stdout.endswith("n1: warning\n")
    assert not list(runs.iterdir())


def test_a_directory_that_cannot_be_written_is_refused_in_one_line(node, tmp_path):
    (tmp_path / "file").touch()
    assert_one_line_error(node.command("preflight", tmp_path / "file"), "cannot write in", "file")


def test_a_terminated_preflight_leaves_no_file_and_no_process(node, tmp_path):
    os.mkfifo(started := tmp_path / "started")
    node.configure(dcgm={"command": node.script("slow", f"echo $$ >{started}; exec sleep 600")})
    (runs := tmp_path / "runs").mkdir()
    argv = ["resurge", "preflight", runs, f"--config={node.folder}/resurge.yaml"]
    with subprocess.Popen(argv, env=os.environ | node.environment) as preflight:
        diagnosis = psutil.Process(int(started.read_text()))
        assert list(runs.iterdir())
        preflight.terminate()
    assert not list(runs.iterdir())
    assert not living([diagnosis])


def test_a_runner_that_hangs_or_dies_is_dropped_and_the_others_go_on(node, tmp_path):
    node.hardware.write_gpus(node.hardware.gpus()[2:])  # as a cgroup shows a half of the node
    node.configure(node={"gpus": 4})
    (spec,) = local_runner(Config()).values()
    settings = {"RESURGE_CONFIG": f"{node.folder}/resurge.yaml", "SLURM_JOB_ID": "7"}
    spec = spec._replace(env=spec.env | node.environment | settings)
    broken = spec._replace(env=spec.env | {"RESURGE_CONFIG": f"{tmp_path}/none"})
    stopped = spec._replace(argv=["sh", "-c", 'kill -STOP $$; exec "$@"', "-", *spec.argv])

    def send(check, *nodes, timeout=300):
        request = RunnerRequest(check, 60, GpuAllocation(2, 4), str(tmp_path))
        return pool.send(dict.fromkeys(nodes, request), timeout)

    pool, before = RunnerPool(), set(psutil.Process().children())
    pool.start({"healthy": spec, "broken": broken, "stopped": stopped})
    runners = set(psutil.Process().children()) - before
    try:
        assert not send(Check.HARDWARE, "stopped", timeout=0.1)
        replies = send(Check.HARDWARE, "healthy", "broken", "stopped")
        (dcgm,) = send(Check.DCGM, "healthy")["healthy"].findings
    finally:
        pool.close()

    assert list(replies) == ["healthy"]
    assert {found.verdict for found in replies["healthy"].findings} == {Verdict.HEALTHY}
    assert "GPUs are the job's" in dcgm.reading  # and so it loads no other job's
    assert pool.lost["stopped"] == "no answer in 0.1 s, during the hardware check"
    assert "cannot read the config file" in pool.lost["broken"]
    assert not psutil.wait_procs(runners, timeout=60)[1]
