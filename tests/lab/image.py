"""Builds what the lab's machines boot from, once, into the folder that LAB_CACHE names."""

import fcntl
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import tomllib

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("LAB_CACHE", CHECKOUT / ".lab_cache")).resolve()
USERS = {"alice": 2001, "bob": 2002}

_SUITE, _PYTHON = "bookworm", "3.11"
_BASE = "python3 python3-venv libgomp1"
_NODE = (
    "systemd systemd-sysv dbus slurmctld slurmd slurm-client munge redis-server bindfs fuse3 "
    "iproute2 procps"
)
_VM = "linux-image-amd64 initramfs-tools nfs-kernel-server qemu-system-x86 iproute2 e2fsprogs"
# These would change the host's kernel, or only make a boot slower.
_MASKED = (
    "systemd-sysctl.service systemd-binfmt.service systemd-modules-load.service "
    "systemd-pstore.service e2scrub_reap.service timers.target getty.target console-getty.service"
)


def base():
    """Return a Debian with Python alone. It is the container's image too."""
    with _layer("base", _SUITE, _BASE) as root:
        if root:
            mirror = os.environ.get("MIRROR", "").split()
            options = "--variant=minbase", f"--include={_BASE.replace(' ', ',')}"
            _run(*_ISOLATED, "debootstrap", *options, _SUITE, root, *mirror)
            (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
            (root / "usr/sbin/policy-rc.d").chmod(0o755)
    return CACHE / "base"


def node():
    """Return a Debian with systemd, Slurm and the plain users."""
    parent = base()
    with _layer("node", _SUITE, _BASE, _NODE, _MASKED, USERS) as root:
        if root:
            _add_packages(parent, root, _NODE)
            for user, uid in USERS.items():
                _chroot(root, f"useradd --uid {uid} --home /shared/{user} --shell /bin/bash {user}")
            _chroot(root, "systemctl disable slurmd slurmctld redis-server")
            _chroot(root, f"systemctl mask {_MASKED}")
            (root / "etc/machine-id").write_text("")
    return CACHE / "node"


def virtual_machine():
    """Return a Debian with a kernel, its NFS server, and the qemu that boots it."""
    parent = base()
    with _layer("vm", _SUITE, _BASE, _VM) as root:
        if root:
            _add_packages(parent, root, _VM)
    return CACHE / "vm"


def environments():
    """Return a layer with two venvs that lack only Resurge: the admin's, and one with torch."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    torch = [name for name in project["optional-dependencies"]["dev"] if name.startswith("torch==")]
    admins = [*project["dependencies"], "async-timeout"]  # redis needs it on Debian's Python
    venvs = {"resurge": admins, "train": [*admins, *torch, "pytest", "hypothesis"]}
    parent = base()
    with _layer("environments", _SUITE, venvs) as root:
        if root:
            (wheels := root / "opt/wheels").mkdir(parents=True)
            target = f"--python-version={_PYTHON}", "--only-binary=:all:", f"--dest={wheels}"
            _run(sys.executable, "-m", "pip", "download", *target, *venvs["train"])
            for name, packages in venvs.items():
                script = f"python3 -m venv /opt/{name} && /opt/{name}/bin/pip install "
                script += '--no-index --find-links=/opt/wheels "$@"'
                _chroot(parent, script, *packages, opt=root / "opt")
            shutil.rmtree(wheels)
    return CACHE / "environments"


def apptainer():
    """Return a layer with Apptainer in /opt/apptainer, or None without micromamba."""
    if not shutil.which("micromamba"):
        return None
    with _layer("apptainer") as root:
        if root:
            where = f"--prefix={root}/opt/apptainer", "--relocate-prefix=/opt/apptainer"
            _run("micromamba", "create", "--yes", *where, "--channel=conda-forge", "apptainer")
    return CACHE / "apptainer"


# However a command ends, its mounts and processes end with it.
_ISOLATED = "unshare", "--mount", "--pid", "--mount-proc", "--kill-child"


@contextmanager
def _layer(name, *recipe):
    """Yield the folder to build, or None if it has been built from this recipe."""
    CACHE.mkdir(parents=True, exist_ok=True)
    root = CACHE / name
    with (CACHE / f"{name}.recipe").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() == repr(recipe) and root.exists():
            yield None
            return
        print(f"Building {root}. The log is {CACHE}/build.log.", flush=True)
        stamp.truncate(0)
        _run("rm", "-rf", "--one-file-system", root)
        yield root
        stamp.write(repr(recipe))


def _add_packages(parent, root, packages):
    _run("cp", "--archive", parent, root)
    apt = "DEBIAN_FRONTEND=noninteractive apt-get --yes -o Dpkg::Options::=--force-unsafe-io"
    _chroot(root, f"{apt} update && {apt} install --no-install-recommends {packages}")
    _chroot(root, "apt-get clean")


def _chroot(root, script, *arguments, opt=None):
    enter = """cd "$0" && mount -t proc proc proc && mount --rbind /dev dev &&
        mount --bind "$1" opt && cp /etc/resolv.conf etc/ && shift &&
        exec chroot . env -i PATH=/usr/sbin:/usr/bin sh -c "$@" """
    _run(*_ISOLATED, "sh", "-c", enter, root, opt or root / "opt", script, "sh", *arguments)


def _run(*argv):
    with (CACHE / "build.log").open("a") as log:
        code = subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, umask=0o22)
    if code:
        tail = "\n".join((CACHE / "build.log").read_text(errors="replace").splitlines()[-10:])
        raise RuntimeError(f"the lab's image could not be built:\n{tail}")
