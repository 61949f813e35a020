"""What differs between releases of torch and builds of Python."""

import os
import runpy
import signal
from pathlib import Path

import pytest
import torch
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

from ckpt.training import torch_internals
from resurge import ResurgeError


def test_a_killed_worker_and_a_usr1_leave_the_same_bits():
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


def import_as(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    return runpy.run_path(torch_internals.__file__)["RELEASE"]


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("2.6.0a0+ecf3bae40a.nv25.1", (2, 6)),
        ("2.13.0a0+nv26.06", (2, 13)),
        ("2.10.0.dev20251101+rocm7.0", (2, 10)),
        ("3.0.0", (3, 0)),
    ],
)
def test_pre_releases_and_later_releases_are_accepted(monkeypatch, version, release):
    assert import_as(version, monkeypatch) == release


def test_an_old_torch_and_a_moved_name_are_refused(monkeypatch):
    with pytest.raises(
        ResurgeError, match=r"^torch 2\.5\.1 is too old; Resurge needs 2\.6 or newer$"
    ):
        import_as("2.5.1", monkeypatch)
    monkeypatch.delattr(torch, "_foreach_copy_")
    with pytest.raises(ResurgeError, match=r"^torch 3\.1 has no torch\._foreach_copy_, .*upgrade"):
        import_as("3.1", monkeypatch)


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
