"""What differs between releases of torch and builds of Python."""

import os
import signal
from pathlib import Path

import pytest
from launching import (
    LEARN,
    RESURGE_RUN,
    assert_learned_as_if_undisturbed,
    await_log,
    await_steps,
    log,
    started,
    worker_pid,
)
from support import CHECKOUT, assert_one_line_error, run


def test_a_run_resumes_exactly_after_a_killed_worker_and_a_usr1():
    """Through the plain command, so that the launcher starts as it does for a user."""
    command = ["resurge", *RESURGE_RUN[1:], LEARN]
    with started(*command) as launcher:
        await_steps(2, 25)
        os.kill(worker_pid(1), signal.SIGKILL)
        await_log("restart 1, in place")
        await_steps(2)
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.wait(120) == 75
    with started(*command) as launcher:
        await_steps(2)
        Path("finish").touch()
        assert launcher.wait(120) == 0
    assert log().count("restored step") == 2
    assert_learned_as_if_undisturbed(".", 2)


@pytest.mark.parametrize("flags", [[], ["--no-warm-start"]], ids=["warm", "cold"])
def test_the_launcher_refuses_an_old_torch_in_one_line(flags):
    Path("old").mkdir()
    Path("old/torch.py").write_text("__version__ = '2.1.2'")
    done = run("resurge", "run", *flags, LEARN, env=os.environ | {"PYTHONPATH": "old"}, check=False)
    assert_one_line_error(done, "torch 2.1.2 is too old")


def test_nothing_needs_what_conda_forges_python_lacks():
    packages = ("ckpt", "requeue", "resurge", "slurm_hooks")
    sources = (path for package in packages for path in (CHECKOUT / package).rglob("*.py"))
    lacking = ("os.memfd_create(", "os.pidfd_open(", "signal.pidfd_send_signal(", "os.unshare(")
    assert [path for path in sources if any(name in path.read_text() for name in lacking)] == []
