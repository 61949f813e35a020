"""`resurge preflight` on one machine, and its runners' processes."""

import os
import subprocess
import sys

import psutil
from processes import living
from support import assert_one_line_error

from resurge.preflight.common_step import CommonStep, StepCommand
from resurge.preflight.protocol import REPLY_PREFIX, Check, GpuAllocation, RunnerRequest
from resurge.preflight.runner_pool import RunnerPool, RunnerSpec, local_runner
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


# Stands for srun: n1's task connects, after three clients that are no task of the step.
CONNECTS = """
import json, os, socket
callback = json.loads(os.environ["RESURGE_PREFLIGHT_CALLBACK"])
def connect(line):
    connection = socket.create_connection((callback["host"], callback["port"]))
    connection.sendall(line)
    return connection
def hello(secret):
    return json.dumps({"secret": secret, "node": "n1", "task": 0, "gpus": 0}).encode() + b"\\n"
silent = connect(b"")
assert not connect(b"\\xff\\n").recv(1) and not connect(hello("wrong")).recv(1)
connect(hello(callback["secret"])).recv(1)
"""


def test_only_a_task_with_the_steps_secret_joins_it():
    step = CommonStep(
        StepCommand([sys.executable, "-c", CONNECTS], [], {}, "127.0.0.1"), ["n1"], []
    )
    assert step.await_runners() == {"n1"}
    step.disconnect()
    assert step.process.wait(60) == 0
    step.close()


def test_each_node_gets_a_step_of_its_own_if_the_common_one_is_refused():
    refused = StepCommand(["false"], [], {"PATH": os.defpath}, "127.0.0.1")
    answer = f"read request; echo '{REPLY_PREFIX.decode()}{{}}'"
    spec, pool = RunnerSpec(["/bin/sh", "-c", answer], {}, GpuAllocation(), refused), RunnerPool()
    pool.start({"n1": spec, "n2": spec})
    request = RunnerRequest(Check.HARDWARE, 60, spec.allocation, ".")
    replies = pool.send({"n1": request, "n2": request}, 60)
    pool.close()
    assert list(replies) == ["n1", "n2"]
