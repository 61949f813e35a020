"""Faults that pass, and nodes that cannot be used, under the launcher on one machine."""

import os
import re
import signal
from pathlib import Path

import pytest
from launching import (
    LEARN,
    RESURGE,
    RESURGE_RUN,
    assert_learned_as_if_undisturbed,
    await_log,
    await_steps,
    log,
    started,
    worker_pid,
)
from outages import lost_mount
from support import run
from web import Endpoint

from resurge.sandbox.hardware import SimulatedHardware
from resurge.sandbox.layout import build_libraries

QUICKLY = "--retry=first_delay=10ms,max_delay=100ms"


def test_a_data_servers_outage_is_waited_out_to_the_same_bits(monkeypatch):
    with Endpoint() as server:
        monkeypatch.setenv("DATA_URL", f"http://127.0.0.1:{server.port}")
        with started(*RESURGE_RUN, QUICKLY, LEARN) as launcher:
            await_steps(2, 25)
            server.status = 503
            await_log("before restart 5: ")
            server.status = 200
            await_steps(2)
            Path("finish").touch()
            assert launcher.wait(120) == 0
    assert "HTTP Error 503: Service Unavailable [network]" in log()
    assert_learned_as_if_undisturbed(".", 2)


def test_a_lost_mount_under_the_checkpoints_is_waited_out_to_the_same_bits(monkeypatch):
    monkeypatch.setenv("DATA_URL", Path("checkpoints/data").absolute().as_uri())
    Path("checkpoints").mkdir()
    Path("checkpoints/data").touch()
    with started(*RESURGE_RUN, QUICKLY, LEARN) as launcher:
        await_steps(2, 25)
        with lost_mount("checkpoints"):
            await_log("before restart 5: ")
        await_steps(2)
        Path("finish").touch()
        assert launcher.wait(120) == 0
    assert "Transport endpoint is not connected" in log()
    assert_learned_as_if_undisturbed(".", 2)


def test_an_outage_that_does_not_pass_is_given_up(script):
    name = script("raise ConnectionResetError")
    done = run(RESURGE, "run", f"{QUICKLY},give_up_after=1s", name, check=False)
    assert done.returncode == 1
    assert re.match(
        r"resurge: failed: no progress in \S+ s of retries", done.stderr.splitlines()[-1]
    )


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGTERM, 75), (signal.SIGINT, 130)])
def test_a_wait_yields_to_a_signal(script, number, exit_code):
    name, waiting = script("raise TimeoutError"), "waiting 60 min before restart 1"
    with started(RESURGE, "run", "--retry=first_delay=1h", name, once=waiting) as launcher:
        launcher.send_signal(number)
        assert launcher.wait(120) == exit_code


def test_cuda_that_no_longer_starts_ends_with_75(script):
    name = script("""
is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
error = "unspecified launch failure" if is_first else "invalid device ordinal"
raise RuntimeError(f"CUDA error: {error}")
""")
    done = run(RESURGE, "run", name, check=False)
    assert done.returncode == 75
    assert re.search(r"needs other nodes: .* ordinal \[gpu_fault\]$", done.stderr)


def test_new_workers_wait_until_a_simulated_gpu_has_freed_its_memory(tmp_path, monkeypatch):
    (hardware := SimulatedHardware(tmp_path)).install()
    build_libraries(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("RESURGE_SIMULATED_GPUS", str(hardware.gpu_file))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    healthy = hardware.gpus()
    with started("resurge", "run", LEARN) as launcher:
        await_steps(1)
        hardware.write_gpus([gpu | {"used_mib": 5000} for gpu in healthy])
        os.kill(worker_pid(0), signal.SIGKILL)
        await_log("GPU 0 has not freed 5000 MiB")
        assert "restart 1" not in log()
        hardware.write_gpus([healthy[0] | {"used_mib": 5000}, healthy[1]])  # another job's
        await_log("restart 1, in place")
        Path("finish").touch()
        assert launcher.wait(120) == 0
