"""Where the soak plays: root's sandbox with Redis and two controllers, and a plain user's runs."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from string import digits

from processes import those
from services import Redis, Site, kill
from support import run

from ckpt.runs.record import RunRecord
from resurge.rehearsal.example import ExampleRun
from resurge.rehearsal.layout import NODES
from slurm_hooks.core.events import Kind

STEPS = 300
# A node of the sandbox fails more often in an hour than a real one in its life.
_NEVER = 10_000
_CONTROLLERS = ("first", "second")
# A launcher that is killed before it has met the others costs this long, by default ten minutes.
_JOIN = "PET_RDZV_CONF=join_timeout=60"


class Stage(Site):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.sandbox, self.slurm, self.disk = cluster.sandbox, cluster.slurm, cluster.work
        options = f"size=48m,uid={cluster.work.stat().st_uid},mode=755"
        mount = run("mount", "-t", "tmpfs", "-o", options, "soak", self.disk, check=False)
        self.has_own_disk = mount.returncode == 0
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

    def start_controllers(self):
        """Their ledgers share the disk that fills up."""
        for name in set(_CONTROLLERS) - set(self.controllers):
            ledger = {"ledger": str(self.disk / f"ledgers/{name}.db")}
            self.controllers[name] = self.start_controller(name, until="", controller=ledger)

    def kill_controller(self, name):
        kill(self.controllers.pop(name))

    def job_processes(self, *names):
        """With the node of each. A worker's name ends in its number, which `names` leave out."""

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
        if self.has_own_disk:
            run("umount", "--lazy", self.disk)


class UsersRun(ExampleRun):
    """Root watches it."""

    def __init__(self, stage, name, on_look=lambda: None):
        super().__init__(stage.sandbox, stage.disk / name, on_look)
        self.cluster, owner = stage.cluster, stage.disk.stat()
        for path in (self.folder, *self.folder.iterdir()):
            os.chown(path, owner.st_uid, -1)

    def command(self, *argv):
        words = ["python" if word == sys.executable else word for word in argv]
        return self.cluster.shell(f"cd {self.folder} && {_JOIN} {shlex.join(words)}").stdout

    def train(self, step_seconds, *, plain=False):
        options = [f"--steps={STEPS}", f"--step-seconds={step_seconds}", "--save-every=5", "--cpu"]
        self.sbatch("train.sbatch", *options, plain=plain)

    @property
    def record(self):
        return next(map(RunRecord, self.folder.glob(f".resurge/{self.first_job}-*")), None)

    @property
    def has_finished(self):
        return self.history.last(Kind.FINISHED) is not None
