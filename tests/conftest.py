"""Hooks and fixtures for all the tests. tests/slurm/conftest.py has more for sandboxes."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings
from support import CHECKOUT, Cluster, built_once

from ckpt.ipc import own_status_block

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Make the directory for what all of xdist's workers share. They inherit the variables."""
    if not hasattr(config, "workerinput"):
        # Not under $TMPDIR: it holds sockets, whose paths must be short, and other users read it.
        folder = Path(tempfile.mkdtemp(prefix="resurge-tests-", dir="/tmp"))
        folder.chmod(0o755)
        os.environ.update(TEST_SESSION_DIR=str(folder), TEST_SESSION_PID=str(os.getpid()))
        config.add_cleanup(lambda: shutil.rmtree(folder))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Pause the garbage collector, which would scan torch's many objects again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Interleave the tests on Slurm, which mostly wait, with the others, which compute.

    The longest come first, and the last half has only the others, so that all workers end together.
    """
    if not hasattr(config, "workerinput"):
        return
    waiting = [item for item in items if item.path.parent.name in ("slurm", "soak")]
    waiting.sort(key=lambda item: not item.get_closest_marker("long"))
    places = {item: n / len(waiting) / 2 for n, item in enumerate(waiting)}
    others = [item for item in items if item not in places]
    places |= {item: n / len(others) for n, item in enumerate(others)}
    items.sort(key=places.get)


def pytest_runtest_setup(item):
    """Skip a test that needs a GPU if there is none. Under `-m gpu`, fail it."""
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            (pytest.fail if item.config.option.markexpr == "gpu" else pytest.skip)("needs a GPU")


@pytest.fixture(autouse=True)
def away_from_any_real_cluster(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("SLURM", "SBATCH_", "RESURGE_")):
            monkeypatch.delenv(name)
    (tmp_path / "empty.yaml").write_text("{}")
    monkeypatch.setenv("RESURGE_CONFIG", str(tmp_path / "empty.yaml"))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "no-slurm.conf"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")


@pytest.fixture(autouse=True)
def in_a_new_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """Undo the handlers that a Checkpointer installs, and forget any signal that they got."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    own_status_block().signal = 0


@pytest.fixture
def folder(tmp_path):
    """Return a path for checkpoints."""
    return tmp_path / "checkpoints"


@pytest.fixture
def script(tmp_path):
    """Return a function that writes a training script, and returns its name."""

    def write(text):
        (tmp_path / "script.py").write_text(f"import os, signal, sys, time\n{text}\n")
        return "script.py"

    return write


@pytest.fixture
def start_cluster():
    """Return a function that starts a sandbox for this test alone, with `Cluster`'s options."""
    with ExitStack() as clusters:
        yield lambda **options: clusters.enter_context(Cluster(**options))


@pytest.fixture
def cluster(start_cluster, request):
    """Return a new sandbox with a controller and, unless marked `no_hooks`, hooks and agents."""
    if not request.node.get_closest_marker("no_hooks"):
        return start_cluster()
    cluster = start_cluster(bare=True)
    cluster.start_controller()
    return cluster


@pytest.fixture(scope="session")
def wheel_bin():
    """Return the bin directory of an install from a wheel, which any user can run."""
    return built_once("wheel", install_wheel) / "bin"


def install_wheel(folder):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    subprocess.run(build, cwd=CHECKOUT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)

    def link_or_copy(source, target):
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    # Borrow the dependencies, to spare a second download of torch.
    packages = Path(sysconfig.get_path("purelib"))
    shutil.copytree(
        packages,
        folder / packages.relative_to(sys.prefix),
        ignore=shutil.ignore_patterns("*resurge*"),
        copy_function=link_or_copy,
        dirs_exist_ok=True,
    )
    install = ["-m", "pip", "install", "--no-deps", "--no-index", *folder.glob("*.whl")]
    subprocess.run([folder / "bin/python", *install], cwd=folder, check=True)
