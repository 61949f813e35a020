"""Sets up the soak: root's sandbox with Redis and two controllers, and a plain user's runs."""

import os
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from string import digits

from outages import memory_limit, own_memory_cgroup
from processes import those
from services import Redis, Site, kill
from support import SCRIPTS, run
from web import Endpoint

from ckpt.runs.record import RunRecord
from resurge.sandbox.demo import ExampleRun
from resurge.sandbox.layout import NODES
from slurm_hooks.core.events import Kind

STEPS = 300
# A node of the sandbox fails more often in an hour than a real one in its life.
_NEVER = 10_000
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
        options = f"size=48m,uid={cluster.work.stat().st_uid},mode=755"
        mount = run("mount", "-t", "tmpfs", "-o", options, "soak", self.disk, check=False)
        self.has_own_disk = mount.returncode == 0
        self._exits = ExitStack()
        self.data_server = self._exits.enter_context(Endpoint())
        (data := cluster.top / "input/data").mkdir(parents=True)
        data.parent.chmod(0o777)
        self.data_file, self.has_cgroups = data / "shard", bool(own_memory_cgroup())
        self.data_file.touch()
        self.variables = f"{_JOIN} {_RETRY} DATA_FILE={self.data_file}"
        self.variables += f" DATA_PORT={self.data_server.port} {self._limit_memory()}"
        self.redis, self.controllers = Redis(self.daemons), {}
        cluster.configure(
            redis=self.redis.config | {"lease": "4s"},
            controller={"follow_interval": "20s"},
            breaker={"max_drains": _NEVER, "drains_to_hold_a_job": _NEVER},
            recovery={"max_faults": _NEVER},
        )
        cluster.kill_daemon("head", "controller")
        for node in NODES:  # an agent looks for Redis when it starts
            self.sandbox.machine(node).restart()
        self.start_controllers()

    def _limit_memory(self):
        """Return the variable that puts each task into its node's cgroup, as Slurm would."""
        if not self.has_cgroups:
            return ""
        for node in NODES:
            members = self._exits.enter_context(
                memory_limit(_NODES_MEMORY_MIB, self.disk.stat().st_uid)
            )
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

    def job_processes(self, *names):
        """Return (node, process) pairs. `names` leave out the number that ends a worker's name."""

        def is_wanted(process):
            return process.name().rstrip(digits) in names

        on = self.sandbox.machine
        return [(node, p) for node in NODES for p in those(on(node).processes(), is_wanted)]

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
        self.cluster, self._variables, owner = site.cluster, site.variables, site.disk.stat()
        (self.folder / "train.py").rename(self.folder / "example.py")
        shutil.copy(SCRIPTS / "with_input.py", self.folder / "train.py")
        for path in (self.folder, *self.folder.iterdir()):
            os.chown(path, owner.st_uid, -1)

    def command(self, *argv):
        words = ["python" if word == sys.executable else word for word in argv]
        return self.cluster.shell(
            f"cd {self.folder} && {self._variables} {shlex.join(words)}"
        ).stdout

    def train(self, step_seconds, *, plain=False):
        options = [f"--steps={STEPS}", f"--step-seconds={step_seconds}", "--save-every=5", "--cpu"]
        self.sbatch("train.sbatch", *options, plain=plain)

    @property
    def record(self):
        return next(map(RunRecord, self.folder.glob(f".resurge/{self.first_job}-*")), None)

    @property
    def has_finished(self):
        return self.history.last(Kind.FINISHED) is not None
