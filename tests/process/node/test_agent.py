"""The agent as systemd runs it, the node's name, and the GPU reset. Slurm's commands are fakes."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import assert_one_line_error, run

from resurge.site.files import UNITS, unit_text
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.findings import Remedy
from slurm_hooks.core.systemd import notify_systemd
from slurm_hooks.node.remediation.remediator import with_gpu_released

HOST = socket.gethostname()


@contextmanager
def agent(node, **variables):
    """Run an agent, and yield it with a function that returns its log."""
    argv = [sys.executable, "-m", "resurge", "agent", f"--config={node.folder}/resurge.yaml"]
    with (log := node.folder / "agent.log").open("w") as file:
        process = subprocess.Popen(argv, env=node.environment | variables, stderr=file)
    try:
        yield process, log.read_text
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def systemd():
    """Return a socket that stands in for systemd's, and its name as NOTIFY_SOCKET has it."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind("")  # an unused abstract name
        server.settimeout(120)
        yield server, f"@{server.getsockname()[1:].decode()}"


def test_the_watchdog_is_reset_during_a_long_probe_and_an_abort_logs_the_stack(node, systemd):
    server, name = systemd
    started = node.folder / "started"
    script = node.script(
        "slow", f"echo $$ >{started}.new; mv {started}.new {started}; exec sleep 600"
    )
    node.configure(scripts={"quick": [script], "timeout": "10m"})
    with agent(node, NOTIFY_SOCKET=name, WATCHDOG_USEC="1000000") as (process, log):
        wait_until(started.exists, "the probe")
        try:
            assert {server.recv(100) for _ in range(30)} == {b"WATCHDOG=1"}
            process.send_signal(signal.SIGABRT)
            process.wait(60)
        finally:
            os.kill(int(started.read_text()), signal.SIGKILL)
    assert "in _check" in log()


def test_a_notification_needs_no_listener_and_never_blocks(monkeypatch, systemd, tmp_path):
    server, name = systemd
    for address in ("", f"{tmp_path}/nobody", name):
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        for _ in range(2000):  # more than the socket holds
            notify_systemd("READY=1")
    assert server.recv(100) == b"READY=1"


@pytest.mark.parametrize("name", UNITS)
def test_systemd_understands_all_of_a_unit(name, tmp_path):
    if not os.access("/usr/bin/systemd-analyze", os.X_OK):
        pytest.skip("needs systemd-analyze")
    (tmp_path / name).write_text(unit_text(name, sys.executable, tmp_path / "resurge.yaml"))
    assert name not in run("systemd-analyze", "verify", tmp_path / name).stderr


def test_the_agent_waits_until_slurmctld_can_tell_its_name(node):
    del node.environment["SLURMD_NODENAME"]
    node.script("sinfo", f"echo n0 other; echo n1 {HOST}")
    with agent(node) as (_, log):
        wait_until(lambda: "waiting to learn this node's name" in log(), "it to fail")
        node.script("scontrol", "")  # as once slurm.conf is there, without this host
        wait_until(lambda: "the agent of n1 " in log(), "its name")


def test_check_finds_the_nodes_name_and_applies_its_settings(node):
    del node.environment["SLURMD_NODENAME"]
    node.configure(nodes={"gpu3": {"gpus.max_uncorrectable_errors": 5}})
    node.hardware.set_gpu(0, uncorrectable=1)
    node.script("scontrol", "echo gpu3")
    report = json.loads(node.command("check", "--json").stdout)
    assert (report["node"], report["verdict"]) == ("gpu3", "healthy")

    node.script("scontrol", "echo gpu3 gpu4")
    assert_one_line_error(node.command("check"), "SLURMD_NODENAME=gpu3 resurge check")


@pytest.mark.parametrize(
    ("mode", "reset", "code"),
    [("Enabled", "exit 0", 0), ("Disabled", "exit 255", 255), ("Enabled", "kill $PPID", 143)],
)
def test_a_reset_releases_the_gpu_and_restores_all_however_it_ends(node, mode, reset, code):
    calls = node.folder / "calls"
    is_active = '[ "$3" = dcgm-exporter ] || [ "$3" = nvidia-dcgm ]'
    node.script("systemctl", f"if [ $1 = is-active ]; then {is_active}; else echo $* >>{calls}; fi")
    cases = (
        f"--query*) echo {mode};; --gpu-reset) echo $* >>{calls}; {reset};; *) echo $* >>{calls}"
    )
    node.script("nvidia-smi", f"case $2 in {cases};; esac")
    command = with_gpu_released("nvidia-smi --id=a --gpu-reset", Remedy.RESET, "a")

    done = run(*shlex.split(command), env={"PATH": str(node.folder)}, check=False)

    expected = ["stop dcgm-exporter", "stop nvidia-dcgm", "--id=a --persistence-mode=0"]
    expected += ["--id=a --gpu-reset", "start --no-block nvidia-dcgm dcgm-exporter"]
    expected += ["--id=a --persistence-mode=1"]
    expected = [call for call in expected if mode == "Enabled" or "persistence" not in call]
    assert (done.returncode, calls.read_text().splitlines()) == (code, expected)


def test_a_sites_own_reset_and_a_cap_run_as_they_are():
    assert with_gpu_released("/site/reset a", Remedy.RESET, "a") == "/site/reset a"
    assert with_gpu_released("nvidia-smi -lgc 0,1", Remedy.CAP, "a") == "nvidia-smi -lgc 0,1"
