import fcntl
import gc
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from support import CHECKOUT, Cluster, unavailable

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it
        folder = os.environ["WHEEL_FOLDER"] = tempfile.mkdtemp(prefix="resurge-wheel-")
        config.add_cleanup(lambda: shutil.rmtree(folder))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It imports torch, whose many objects would be searched for garbage again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Tests on Slurm mostly wait, and the others compute. So xdist gets them mixed.

    The longest come first, and the last half has only the others, so that all workers end together.
    """
    if not hasattr(config, "workerinput"):
        return
    waiting = [item for item in items if item.path.parent.name in ("slurm", "soak")]
    waiting.sort(key=lambda item: not item.get_closest_marker("long"))
    others = [item for item in items if item not in waiting]
    places = {item: n / len(waiting) / 2 for n, item in enumerate(waiting)}
    places |= {item: n / len(others) for n, item in enumerate(others)}
    items.sort(key=places.get)


@pytest.fixture(autouse=True)
def away_from_any_real_cluster(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("SLURM", "SBATCH_", "RESURGE_")):
            monkeypatch.delenv(name)
    (tmp_path / "empty.yaml").touch()
    monkeypatch.setenv("RESURGE_CONFIG", str(tmp_path / "empty.yaml"))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "no-slurm.conf"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")


@pytest.fixture
def start_cluster():
    if not shutil.which("slurmd", path=f"{os.environ['PATH']}:/usr/sbin"):
        unavailable("Slurm is not installed; `make test` installs it")
    clusters = []

    def start(**options):
        clusters.append(Cluster(**options))
        clusters[-1].up()
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.remove()


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()


@pytest.fixture(scope="session")
def wheel_bin():
    """The bin folder of an install from a wheel, outside the checkout, that any user can run."""
    folder = Path(os.environ["WHEEL_FOLDER"])
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "bin/resurge").exists():
            install_wheel(folder)
    return folder / "bin"


def install_wheel(folder):
    folder.chmod(0o755)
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
