"""The soak of tests/soak, with Slurm's own cgroups, systemd, and machines that lose power."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from lab.cluster import NODES
from lab.image import USERS
from processes import those
from soak.site import DISK_SIZE, LIST_SHARED_MEMORY, SETTINGS
from soak.test_soak import assert_promises_hold

from resurge.site.run_watcher import wait_until
from slurm_hooks.core.files import atomic_write

pytestmark = pytest.mark.lab

FAULTS = int(os.environ.get("SOAK_FAULTS", 50))
_CONTROLLER_HOSTS = ("head", "login")
_PASSWORD_FILE = "/etc/redis-password"


class LabSite:
    """Offers the soak what a SoakSite does."""

    nodes, uid, home = NODES, USERS["alice"], Path("/shared/alice")
    has_own_disk = has_cgroups = can_lose_mounts = True
    variables = "DATA_FILE=/scratch/data/shard DATA_URL=http://head:8000"

    def __init__(self, lab):
        self.sandbox = self._lab = lab
        self.slurm, self.disk, self.leak_trigger = (
            lab.slurm,
            lab.export / "alice",
            lab.scratch / "leak",
        )
        for name in ("source", "data"):
            (lab.scratch / name).mkdir()
        (lab.scratch / "source/shard").touch()
        lab.on_each(
            "echo '/scratch/source /scratch/data fuse.bindfs defaults' >>/etc/fstab\n"
            "systemctl daemon-reload && systemctl start scratch-data.mount",
            NODES,
        )
        self.set_server_status(200)
        shutil.copy(Path(__file__).with_name("data_server.py"), lab.scratch)
        lab.head.run("systemd-run python3 /scratch/data_server.py")

        lab.on_each(f"umask 077; echo lab >{_PASSWORD_FILE}")
        lab.head.run(
            """printf 'bind head\\nrequirepass lab\\nsave ""\\n' >>/etc/redis/redis.conf"""
        )
        self.start_redis()
        redis = {"url": "redis://head", "password_file": _PASSWORD_FILE, "lease": "4s"}
        lab.install(redis=redis, **SETTINGS)
        self.start_controllers()

    def start_controllers(self):
        self.controllers = set(_CONTROLLER_HOSTS)
        self._lab.on_each("systemctl start resurge-controller", self.controllers)

    def kill_controller(self, name):
        self.controllers.remove(name)
        self._kill(name, "resurge-controller")

    def kill_redis(self):
        was_running, self._has_redis = self._has_redis, False
        if was_running:
            self._kill("head", "redis-server")
        return was_running

    def start_redis(self):
        self._lab.head.run("systemctl start redis-server")
        self._has_redis = True

    def _kill(self, host, unit):
        """Kill a unit's processes, and keep systemd from starting it again."""
        script = f"systemctl kill -s KILL {unit}; systemctl stop {unit}; systemctl reset-failed"
        self._lab.machine(host).run(script)

    def restart_slurmctld(self):
        self._lab.head.run("systemctl restart slurmctld")
        wait_until(lambda: not self._lab.head.run("sinfo", check=False).returncode, "slurmctld")

    def set_server_status(self, status):
        atomic_write(self._lab.scratch / "status", str(status).encode())

    @contextmanager
    def lost_data_mount(self):
        """Kill the data's FUSE daemon on each node."""
        self._on_live_nodes("systemctl kill -s KILL scratch-data.mount || true")  # or dead already
        yield
        self._on_live_nodes("umount --lazy /scratch/data; systemctl restart scratch-data.mount")

    def _on_live_nodes(self, script):
        self._lab.on_each(script, [node for node in NODES if self._lab.machine(node).is_on])

    def shell(self, command):
        return self._lab.login.run(command, "alice").stdout

    def has_strays(self):
        def is_of_a_job(process):
            return process.uids().real == self.uid or process.name() == "slurmstepd"

        return any(those(self._lab.machine(node).processes(), is_of_a_job) for node in NODES)

    def shared_memory(self):
        lists = {node: self._lab.machine(node).run(LIST_SHARED_MEMORY, "alice") for node in NODES}
        return {(node, line) for node, done in lists.items() for line in done.stdout.splitlines()}


def test_every_promise_holds_through_random_faults(boot):
    assert_promises_hold(LabSite(boot(shared_size=DISK_SIZE)), FAULTS)


def test_the_doctor_passes_redis_and_a_standby(boot):
    LabSite(lab := boot())
    rows = json.loads(lab.login.run("resurge doctor --json").stdout)["checks"]
    redis = {row["check"]: row["verdict"] for row in rows if row["subject"] == "Redis"}
    assert redis == {"server": "healthy", "version": "healthy"}
