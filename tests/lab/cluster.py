"""Starts the lab: a Slurm cluster of six machines, set up as sites do."""

import os
import shlex
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import yaml
from lab import image
from lab.machine import CONTROLLERS, GPUS, Cgroup, Machine, Switch, own_cgroups
from support import CHECKOUT, run

from resurge.site.run_watcher import wait_until
from slurm_hooks.core.config import Config, NodeConfig, SlurmConfig
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.node_extra import read_extras

NODES = ("gpu1", "gpu2", "gpu3", "gpu4")
HOST_NAMES = {name: name for name in ("head", "login", *NODES)} | {"gpu3": "rack7-u12"}
CONFIG = "/etc/resurge/resurge.yaml"
CONTAINER = "/containers/debian"  # with Python, and without Slurm

_ADDRESSES = {name: f"10.77.0.{10 + n}" for n, name in enumerate(HOST_NAMES)}
_FILES = Path(__file__).with_name("etc")
# What an admin would set, the simulated hardware, and shorter waits
_SETTINGS = {
    "node": {
        "kernel_log": "/hardware/kernel.log",
        "boot_id": "/hardware/boot_id",
        "sysfs": "/hardware/sys",
        "boot_grace": "5s",
    },
    "gpus": {"patience": "3s"},
    "infiniband": {"patience": "3s"},
    "file_systems": {"mounts": ["/shared"], "max_used_percent": 100},
    "recovery": {"calm": "3s"},
    "dcgm": {"level_after_failed_job": 0, "level_before_return": 0},
    "breaker": {"max_share": 0.5},
    "controller": {"enabled": True},
}


def obstacle():
    """Return why this machine cannot host the lab, or None."""
    if os.geteuid():
        return "it needs root, for namespaces, cgroups and mounts"
    programs = "debootstrap", "unshare", "nsenter", "setpriv", "ip", "gcc", "git"
    if missing := [name for name in programs if not shutil.which(name)]:
        return f"it needs {', '.join(missing)} on PATH"
    if run("unshare", "--mount", "--pid", "--net", "--cgroup", "true", check=False).returncode:
        return "root may not make namespaces here; in a container, it needs --privileged"
    cgroups = own_cgroups()
    if missing := CONTROLLERS - {name for key in cgroups for name in key.split(",")}:
        return (
            f"it needs cgroup v1, and finds no {', '.join(sorted(missing))} there; "
            "boot with systemd.unified_cgroup_hierarchy=0"
        )
    if not all(os.access(folder, os.W_OK) for folder in cgroups.values()):
        return "the cgroups are read-only here; in a container, it needs --privileged"
    if missing := {"overlay", "fuse"} - set(Path("/proc/filesystems").read_text().split()):
        return f"the kernel lacks a file system; try `modprobe --all {' '.join(sorted(missing))}`"
    if len(os.sched_getaffinity(0)) < 2:
        return "it needs two cores"
    return None


def build_software(folder, commit=None):
    """Build a layer with the wheel of the checkout or of a commit, installed in both venvs."""
    source, layer = CHECKOUT, folder / "layer"
    if commit:
        (source := folder / "source").mkdir()
        run("git", "-C", CHECKOUT, "archive", f"--output={folder}/source.tar", commit)
        run("tar", "--extract", f"--file={folder}/source.tar", f"--directory={source}")
    build = "-m", "hatchling", "build", "--target=wheel", f"--directory={layer}/opt/wheel"
    run(sys.executable, *build, cwd=source)
    for name in ("work", "root"):
        (folder / name).mkdir()
    options = f"lowerdir={image.environments()}:{image.base()},upperdir=layer,workdir=work"
    script = f"mount -t overlay -o {options} overlay root"
    for venv in ("resurge", "train"):
        script += f"; chroot root sh -c '/opt/{venv}/bin/pip install --no-index /opt/wheel/*.whl'"
    run("unshare", "--mount", "sh", "-ec", script, cwd=folder, env={"PATH": os.environ["PATH"]})

    # Hooks get no variables, so the simulated NVML always finds its GPUs in the same file.
    (library := layer / "usr/lib/libnvidia-ml.so.1").parent.mkdir(parents=True, exist_ok=True)
    sources = CHECKOUT / "resurge/sandbox/nvml.c", "-xc", "-"
    getenv = 'char *getenv(const char *name) { return "/hardware/gpus"; }'
    run("gcc", "-shared", "-fPIC", "-Dgetenv=gpu_file", "-o", library, *sources, input=getenv)
    return layer


class Lab(ExitStack):
    """Boots the machines on entry. On exit it removes them, with their disks and cgroups.

    It offers enough of a Sandbox for that one's `inject` and `repair`.
    """

    environment = None  # commands run on its machines, which have their own

    def __init__(self, software, shared_size="2g"):
        super().__init__()
        self._shared_size = shared_size
        layers = software, image.environments(), image.apptainer(), image.node()
        self._layers = [layer for layer in layers if layer]

    def __enter__(self):
        with ExitStack() as stack:
            self.top = Path(tempfile.mkdtemp(prefix="resurge-lab-", dir=image.CACHE))
            stack.callback(shutil.rmtree, self.top)
            self._start(stack)
            self.push(stack.pop_all())
        return self

    def _start(self, stack):
        self.export = self.top / "export"  # what each machine mounts as /shared
        options = f"size={self._shared_size},mode=755"
        run("mount", "--mkdir", "-t", "tmpfs", "-o", options, "shared", self.export)
        stack.callback(run, "umount", "--lazy", self.export)
        (self.export / "ops").mkdir()
        self.scratch = self.top / "scratch"  # and as /scratch, without caches
        self.scratch.mkdir()
        self.scratch.chmod(0o777)
        for user, uid in image.USERS.items():
            (self.export / user).mkdir(mode=0o700)
            os.chown(self.export / user, uid, uid)
        cgroup = Cgroup(self.top.name).create()
        stack.callback(wait_until, cgroup.remove, "the lab's cgroups to empty")
        for folder in cgroup.folders.values():
            if (folder / "cpu.shares").exists():  # else all machines get the share of one process
                (folder / "cpu.shares").write_text(str(1024 * len(HOST_NAMES)))
        stack.callback((switch := Switch()).close)
        mounts = {"export": self.export, "scratch": self.scratch, CONTAINER[1:]: image.base()}
        self.machines = {}
        for name, address in _ADDRESSES.items():
            machine = Machine(self.top / name, address, self._layers, mounts, switch, self.top.name)
            self.machines[name] = machine
            _set_up_disk(machine.folder / "disk", name)
            stack.callback(machine.power_off)
            machine.power_on()
        for machine in self.machines.values():
            machine.await_boot()
        self.head, self.login = self.machines["head"], self.machines["login"]
        self.slurm = self._slurm_client()
        self.await_idle()

    def _slurm_client(self):
        """Return a client for the tests, whose commands run on the head machine."""
        (folder := self.top / "bin").mkdir()
        for name in ("sinfo", "squeue", "scontrol", "scancel"):
            command = shlex.join(self.head.command(f"/usr/bin/{name}"))
            (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / name).chmod(0o755)
        return Slurm(SlurmConfig(bin_dir=str(folder), conf="/etc/slurm/slurm.conf"))

    def on_each(self, script, names=HOST_NAMES):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda name: self.machines[name].run(script), names))

    def install(self, **sections):
        """Install Resurge and enforce, by the steps of docs/admins.md."""
        self.on_each("resurge install --yes && systemctl daemon-reload")
        self.configure(mode="enforce", **_SETTINGS)
        self.configure(**sections)
        self.on_each("systemctl enable --now resurge-agent", NODES)
        self.head.run("systemctl enable --now resurge-controller")
        self.on_each("sed -i --follow-symlinks '$a Include resurge.conf' /etc/slurm/slurm.conf")
        self.head.run("scontrol reconfigure")
        wait_until(lambda: all(read_extras(self.slurm).values()), "the agents' fingerprints")
        return self

    def configure(self, **sections):
        """Change keys of the config on every machine."""
        for machine in self.machines.values():
            config = yaml.safe_load(machine.path(CONFIG).read_text())
            for name, value in sections.items():
                config[name] = (
                    (config.get(name) or {}) | value if isinstance(value, dict) else value
                )
            (draft := machine.path(f"{CONFIG}.new")).write_text(yaml.safe_dump(config))
            draft.replace(machine.path(CONFIG))

    def await_idle(self, *names, timeout=120):
        def are_idle():
            nodes = self.slurm.nodes()
            return all(nodes[name].states == {"idle"} for name in names or NODES)

        wait_until(are_idle, f"{', '.join(names or NODES)} to be idle", timeout)

    @property
    def config(self):
        """Return a config with which the host reaches each node's agent."""
        return Config(node=NodeConfig(run_dir=f"{self.top}/{{node}}/live/run/resurge"))

    def machine(self, name):
        return self.machines[name]

    def hardware(self, node):
        return self.machines[node].hardware

    def require_up(self):
        assert self.head.is_on

    def power_on(self, node):
        self.machines[node].power_on()
        self.machines[node].await_boot()

    def await_drain(self, node):
        wait_until(lambda: self.slurm.node(node).drained_by_resurge, f"{node} to be drained")

    def keep_logs(self, folder):
        """Copy the journals, Slurm's logs, and the jobs' output and records."""
        shutil.rmtree(folder, ignore_errors=True)
        ignore = shutil.ignore_patterns("runs")
        shutil.copytree(self.export, folder, symlinks=True, ignore=ignore)
        for name, machine in self.machines.items():
            if machine.is_on:
                script = "journalctl --merge; tail -n +1 /var/log/slurm/*; sinfo -R; squeue -t all"
                (folder / f"{name}.log").write_text(machine.run(script, check=False).stdout)


def _set_up_disk(disk, name):
    shutil.copytree(_FILES, disk / "etc")
    hosts = "".join(f"{_ADDRESSES[each]} {host}\n" for each, host in HOST_NAMES.items())
    files = {
        "hostname": f"{HOST_NAMES[name]}\n",
        "hosts": f"127.0.0.1 localhost\n{hosts}",
        "resolv.conf": "",
        "slurm/gres.conf": f"Name=gpu File=/dev/nvidia[0-{GPUS - 1}]\n",
    }
    for path, text in files.items():
        (disk / "etc" / path).write_text(text)
    if name != "login":
        unit = "slurmd.service" if name in NODES else "slurmctld.service"
        (wants := disk / "etc/systemd/system/multi-user.target.wants").mkdir(parents=True)
        (wants / unit).symlink_to(f"/lib/systemd/system/{unit}")
    (disk / "shared").mkdir()
