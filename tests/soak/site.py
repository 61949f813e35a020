"""Sets up the soak: root's sandbox with Redis and two controllers, and a plain user's runs."""

import os
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from outages import can_lose_mounts, lost_mount, memory_limit, own_memory_cgroup
from services import Redis, Site, kill
from support import SCRIPTS, run
from web import Endpoint

from ckpt.runs.record import RunRecord
from resurge.sandbox.demo import ExampleRun
from resurge.sandbox.layout import NODES
from slurm_hooks.core.events import Kind

STEPS = 300
DISK_SIZE = "48m"
# A node of the soak fails more often in an hour than a real one in its life.
_NEVER = 10_000
SETTINGS = {
    "controller": {"follow_interval": "20s"},
    "breaker": {"max_drains": _NEVER, "drains_to_hold_a_job": _NEVER},
    "recovery": {"max_faults": _NEVER},
}
LIST_SHARED_MEMORY = (
    "find /dev/shm -uid $UID 2>/dev/null || true\n"
    "awk -v uid=$UID '$8 == uid {print $2}' /proc/sysvipc/shm"
)
_CONTROLLERS = ("first", "second")
# A launcher that is killed before the rendezvous costs this long, by default ten minutes.
_JOIN = "PET_RDZV_CONF=join_timeout=60"
_RETRY = "PET_RETRY=wait_in_place=15s,max_delay=10s"
_NODES_MEMORY_MIB = 1200


class SoakSite(Site):
    """Adds a small disk, a data server, memory cgroups, Redis and two controllers to a site."""

    def __init__(self, cluster):
        super().__init__(cluster)
        cluster.forks_launchers = False  # the faults and the checks look at each node's processes
        self.sandbox, self.slurm, self.disk = cluster.sandbox, cluster.slurm, cluster.work
        self.nodes, self.uid, self.home = NODES, self.disk.stat().st_uid, self.disk
        options = f"size={DISK_SIZE},uid={self.uid},mode=755"
        mount = run("mount", "-t", "tmpfs", "-o", options, "soak", self.disk, check=False)
        self.has_own_disk = mount.returncode == 0
        self._exits = ExitStack()
        self._data_server = self._exits.enter_context(Endpoint())
        self._data, self.leak_trigger = cluster.top / "input/data", cluster.top / "input/leak"
        self._data.mkdir(parents=True)
        self._data.parent.chmod(0o777)
        (self._data / "shard").touch()
        self.has_cgroups, self.can_lose_mounts = bool(own_memory_cgroup()), can_lose_mounts()
        self.variables = f"DATA_FILE={self._data}/shard {self._limit_memory()} "
        self.variables += f"DATA_URL=http://127.0.0.1:{self._data_server.port}"
        self.redis, self.controllers = Redis(self.daemons), {}
        cluster.configure(redis=self.redis.config | {"lease": "4s"}, **SETTINGS)
        cluster.kill_daemon("head", "controller")
        for node in NODES:  # an agent looks for Redis when it starts
            self.sandbox.machine(node).restart()
        self.start_controllers()

    def _limit_memory(self):
        """Return the variable that puts each task into its node's cgroup, as Slurm would."""
        if not self.has_cgroups:
            return ""
        for node in NODES:
            members = self._exits.enter_context(memory_limit(_NODES_MEMORY_MIB, self.uid))
            (self.cluster.top / f"cgroup-{node}").symlink_to(members)
        prolog = self.cluster.top / "task-prolog"
        prolog.write_text(
            f"#!/bin/sh\necho $SLURM_TASK_PID >{self.cluster.top}/cgroup-$SLURMD_NODENAME\n"
        )
        prolog.chmod(0o755)
        return f"SLURM_TASK_PROLOG={prolog}"

    def start_controllers(self):
        """Start those that are not running. Their ledgers are on the disk that fills up."""
        for name in set(_CONTROLLERS) - set(self.controllers):
            ledger = {"ledger": str(self.disk / f"ledgers/{name}.db")}
            self.controllers[name] = self.start_controller(name, wait=False, controller=ledger)

    def kill_controller(self, name):
        kill(self.controllers.pop(name))

    def kill_redis(self):
        """Return whether it was running."""
        if is_running := self.redis.process.poll() is None:
            kill(self.redis.process)
        return is_running

    def start_redis(self):
        self.redis.start()

    def restart_slurmctld(self):
        self.stop_slurmctld()
        self.start_slurmctld()

    def set_server_status(self, status):
        self._data_server.status = status

    def lost_data_mount(self):
        return lost_mount(self._data)

    def shell(self, command):
        """Type a command as the jobs' owner, and return its output."""
        return self.cluster.shell(command).stdout

    def has_strays(self):
        """Return whether a node has a process besides its slurmd and agent, orphans included."""
        return any(len(self.sandbox.machine(node).processes()) != 2 for node in NODES)

    def shared_memory(self):
        """Return the shared memory of the jobs' owner alone, since other tests run meanwhile."""
        return set(self.shell(LIST_SHARED_MEMORY).splitlines())

    def keep_logs(self, folder):
        for path in self.cluster.top.rglob("*"):
            if path.suffix in (".log", ".out", ".jsonl"):
                copy = Path(folder, path.relative_to(self.cluster.top))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)

    def remove(self):
        self.daemons.end_all()
        self.sandbox.down()  # or its jobs would still be in the cgroups
        self._exits.close()
        if self.has_own_disk:
            run("umount", "--lazy", self.disk)


class PlainUserRun(ExampleRun):
    """Runs the example as the plain user, while root watches."""

    def __init__(self, site, name, on_poll=lambda: None):
        super().__init__(site.sandbox, site.disk / name, on_poll)
        self._site, self.work_dir = site, str(site.home / name)  # `folder`, as the job sees it
        (self.folder / "train.py").rename(self.folder / "example.py")
        shutil.copy(SCRIPTS / "with_input.py", self.folder / "train.py")
        for path in (self.folder, *self.folder.iterdir()):
            os.chown(path, site.uid, -1)

    def command(self, *argv):
        words = ["python" if word == sys.executable else word for word in argv]
        variables = f"{_JOIN} {_RETRY} {self._site.variables}"
        return self._site.shell(f"cd {self.work_dir} && {variables} {shlex.join(words)}")

    def train(self, step_seconds, *, plain=False, spares=0):
        self.spares = spares
        if spares:  # so that lost nodes are replaced from a peer's memory
            script = self.folder / "train.sbatch"
            launch = f"srun --no-kill --kill-on-bad-exit=0 resurge run --spares={spares}"
            launch += " --peer-copy-rate=0.01"  # slow enough to be caught at it
            text = script.read_text().replace("--nodes=2", f"--nodes={2 + spares} --no-kill")
            script.write_text(text.replace("srun resurge run", launch))
        options = [f"--steps={STEPS}", f"--step-seconds={step_seconds}", "--save-every=5", "--cpu"]
        self.sbatch("--mem=2G", "train.sbatch", *options, plain=plain)

    @property
    def record(self):
        return next(map(RunRecord, self.folder.glob(f".resurge/{self.first_job}-*")), None)

    @property
    def has_finished(self):
        return self.history.last(Kind.FINISHED) is not None
