"""What the tests share: a sandbox to type commands into, and small builders."""

import json
import os
import pwd
import re
import shutil
import signal
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import forked
import pytest
from processes import signal_all, those

from ckpt.runs.record import History
from resurge.sandbox.cluster import Sandbox
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.events import Attempt, Event
from slurm_hooks.slurm.model import Job

CHECKOUT = Path(__file__).parents[1]
SCRIPTS = Path(__file__).with_name("scripts")
# Not nobody, whom Slurm 26.05 refuses as its SlurmUser.
PLAIN_USER = pwd.getpwnam("daemon") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def unavailable(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def reference_data(name):
    path = CHECKOUT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"{name} is not here")
    return path


def run(*argv, check=True, **options):
    if argv[0] == forked.RESURGE:
        done = forked.run(argv, timeout=400, **options)
    else:
        options = {"stdin": subprocess.DEVNULL} | options if "input" not in options else options
        words = [str(word) for word in argv]
        done = subprocess.run(words, capture_output=True, text=True, timeout=400, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def assert_one_line_error(done, *words):
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    for word in words:
        assert word in line


def make_job(**fields):
    usual = {"id": 7, "handle": "7", "state": "FAILED", "work_dir": "/work", "command": "job.sh"}
    return Job(**{"uid": os.geteuid(), "gid": os.getegid(), **usual, **fields})


def make_history(*entries):
    """Each entry is a kind, or (kind, fields). The attempt is 7.0 by default."""
    pairs = [entry if isinstance(entry, tuple) else (entry, {}) for entry in entries]
    usual = {"attempt": Attempt(7), "reason": "as it happened"}
    return History(
        Event(time=time, kind=kind, **usual | fields) for time, (kind, fields) in enumerate(pairs)
    )


def printed_steps(text):
    return [int(step) for step in re.findall(r"^step (\d+)$", text, re.MULTILINE)]


class Cluster:
    """A sandbox and a working directory. `admin` starts the sandbox, and `user` types in it."""

    def __init__(self, *, bare=False, admin=None, user=None, bin_folder=None):
        self.top = Path(tempfile.mkdtemp(prefix="resurge-test-"))
        self.top.chmod(0o777)
        self.sandbox = Sandbox(self.top / "sandbox")
        self.work = self.top / "work"
        self.admin, self.user, self._bare = admin, user or admin, bare
        self.bin = bin_folder or sysconfig.get_path("scripts")
        self.work.mkdir()
        shutil.copy(SCRIPTS / "train.py", self.work)
        if self.user:
            os.chown(self.work, self.user.pw_uid, self.user.pw_gid)

    def up(self):
        argv = ["resurge", "sandbox", "up", self.sandbox.folder, *["--bare"] * self._bare]
        env = os.environ | {"PATH": f"{self.bin}:/usr/bin:/bin", "ADMIN_SECRET": "the admin's"}
        run(*argv, cwd=self.top, env=env, **self.ids(self.admin))
        self.slurm = self.sandbox.slurm

    def remove(self):
        """pytest shows what this prints if the test has failed."""
        logs = [
            "work/*.out",
            "*.log",
            *(f"sandbox/*/{name}.log" for name in ("agent", "hooks", "controller")),
        ]
        for log in (path for pattern in logs for path in self.top.glob(pattern)):
            text = re.sub(r"(?m)^step \d+\n", "", log.read_text(errors="replace"))
            print(f"--- {log}\n{text[-3000:]}")
        self.sandbox.down()
        shutil.rmtree(self.top)

    def shell(self, command, *, as_admin=False, **options):
        """Type a command, in a clean shell that has read the sandbox's env file."""
        script = f". {self.sandbox.folder}/env\n{command}"
        ids = self.ids(self.admin if as_admin else self.user)
        return run(
            "/bin/bash",
            "-c",
            script,
            cwd=self.work,
            env={"PATH": "/usr/bin:/bin"},
            **ids,
            **options,
        )

    def submit(self, body, options="", *, sbatch="resurge sbatch"):
        (self.work / "job.sh").write_text(f"#!/bin/bash\n{body}\n")
        return int(self.shell(f"{sbatch} --parsable {options} job.sh").stdout)

    def submit_training(self, options="", *, sbatch="resurge sbatch", arguments="", then=""):
        """One rank on each of two nodes, which train until `finish` is called."""
        shape = "--nodes=2 --ntasks-per-node=1 --gpus-per-node=1 --open-mode=append"
        body = f"srun resurge run train.py {arguments}\n{then}"
        return self.submit(body, f"{shape} {options}", sbatch=sbatch)

    def inject(self, node, fault):
        self.shell(f"resurge sandbox inject {self.sandbox.folder} {node} {fault}", as_admin=True)

    def configure(self, **sections):
        self.sandbox.configure(**sections)

    def on_node(self, node, command):
        return self.shell(f". {self.sandbox.folder}/{node}/env; {command}", check=False)

    def status(self):
        return json.loads(self.shell("resurge status --json").stdout)

    def why(self, name, **options):
        return json.loads(self.shell(f"resurge why {name} --json", **options).stdout)

    def events(self, *kinds):
        """Those of every run in the working directory, as their owner would see them."""
        lines = [
            line
            for path in self.work.glob(".resurge/*/events.*")
            for line in path.read_text().splitlines(True)
        ]
        events = [json.loads(line) for line in lines if line.endswith("\n")]
        return [event for event in events if not kinds or event["kind"] in kinds]

    def await_events(self, kind, count=1, timeout=150):
        wait_until(lambda: len(self.events(kind)) >= count, f"{count} {kind} events", timeout)
        return self.events(kind)[count - 1]

    def await_state(self, job, *states):
        wait_until(lambda: self.slurm.job(job).state in states, f"job {job} to be {states}")
        return self.slurm.job(job)

    def await_drain(self, node):
        wait_until(lambda: self.slurm.nodes()[node].out_of_service, f"{node} to drain", 60)
        return self.slurm.nodes()[node].reason

    def await_controller(self):
        """Return once the controller has dealt with every job that had ended before."""
        marker = self.submit("true", "--output=/dev/null --job-name=marker")
        log = self.sandbox.folder / "head/controller.log"
        wait_until(lambda: f"job {marker}.0: submitted" in log.read_text(), "the controller")
        head = self.sandbox.machine("head")
        wait_until(lambda: not those(head.processes(), _is_errand), "the errands")
        return marker

    def kill_daemon(self, machine, name):
        """One of Resurge's: the agent, or the controller."""
        processes = self.sandbox.machine(machine).processes()
        signal_all(those(processes, lambda p: p.cmdline()[-1:] == [name]), signal.SIGKILL)

    def finish(self):
        """Let the training finish, and return the steps in its logs."""
        (self.work / "finish").touch()
        self.await_events("finished")
        wait_until(lambda: all(job.ended for job in self.slurm.jobs()), "all jobs to end")
        return printed_steps(self.output())

    def output(self):
        logs = sorted(self.work.glob("slurm-*.out"), key=lambda path: (len(path.name), path.name))
        return "".join(path.read_text() for path in logs)

    def nodes_of(self, job):
        return self.slurm.job(job).hosts

    def drained(self):
        return [node.name for node in self.slurm.nodes().values() if node.out_of_service]

    def preempt(self):
        self.shell("sbatch -p urgent -N4 --exclusive -o /dev/null --wrap true")

    @staticmethod
    def ids(user):
        if user is None or user.pw_uid == os.geteuid():
            return {}
        return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def _is_errand(process):
    return "requeue.controller.reconcile" in process.cmdline()


def assert_no_step_lost(steps):
    assert steps == list(range(1, len(steps) + 1))
    assert steps
