"""What the tests share: a sandbox to type commands into, and small builders."""

import fcntl
import json
import os
import pwd
import re
import shutil
import signal
import sqlite3
import subprocess
import sysconfig
import tempfile
import uuid
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import forked
import pytest
from processes import signal_all, those

from ckpt.runs.record import History
from resurge.sandbox import faults
from resurge.sandbox.cluster import Sandbox
from resurge.sandbox.layout import build_libraries
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.events import Attempt, Event
from slurm_hooks.core.files import atomic_write
from slurm_hooks.node.breaker import is_unconfirmed
from slurm_hooks.slurm.model import Job

CHECKOUT = Path(__file__).parents[2]
SCRIPTS = CHECKOUT / "tests/scripts"
# Not nobody, whom Slurm 26.05 refuses as its SlurmUser.
PLAIN_USER = pwd.getpwnam("daemon") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def unavailable(what):
    """Skip the test for lack of something, or in CI fail it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def require_slurm():
    if not shutil.which("slurmd", path=f"{os.environ['PATH']}:/usr/sbin"):
        unavailable("Slurm is not installed; `make test` installs it")


def reference_data(name):
    path = CHECKOUT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"{name} is not here")
    return path


def run(*argv, check=True, **options):
    """Run a command and capture its output. It must succeed, unless `check` is false."""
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
    """Build a history. Each entry is a kind, or (kind, fields). The attempt is 7.0 by default."""
    pairs = [entry if isinstance(entry, tuple) else (entry, {}) for entry in entries]
    usual = {"attempt": Attempt(7), "reason": "as it happened"}
    return History(
        Event(time=time, kind=kind, **usual | fields) for time, (kind, fields) in enumerate(pairs)
    )


def printed_steps(text):
    return [int(step) for step in re.findall(r"^step (\d+)$", text, re.MULTILINE)]


def assert_no_step_lost(steps):
    assert steps == list(range(1, len(steps) + 1))
    assert steps


def built_once(name, build):
    """Return a directory that `build` has filled, once for all of pytest's workers."""
    folder = Path(os.environ["TEST_SESSION_DIR"], name)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
            build(folder)
            (folder / "built").touch()
    return folder


def read_events(*paths):
    """Return the complete lines of those JSON Lines files that exist."""
    texts = (path.read_text() for path in paths if path.exists())
    return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]


def read_ledger(path, *kinds):
    """Return a controller's events of the given kinds, or all of them."""
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as ledger:
        rows = ledger.execute("SELECT event FROM events ORDER BY time").fetchall()
    return _of_kinds((json.loads(text) for (text,) in rows), kinds)


def _of_kinds(events, kinds):
    return [event for event in events if not kinds or event["kind"] in kinds]


def _build_caching_compiler(folder):
    """Compile the sandbox's libraries, and write a `cc` that only copies them."""
    build_libraries(folder)
    (folder / "cc").write_text(
        f'#!/bin/sh\nuntil [ "$1" = -o ]; do shift; done\nexec cp "{folder}/${{2##*/}}" "$2"\n'
    )
    (folder / "cc").chmod(0o755)


class Cluster:
    """A sandbox and a working directory. `admin` starts the sandbox, and `user` types in it.

    As a context manager, it starts the sandbox and removes it. Its jobs fork their launchers (see
    forked.py). Set `forks_launchers` to False where it matters that they are children of Slurm.
    """

    def __init__(self, *, bare=False, admin=None, user=None, bin_folder=None):
        require_slurm()
        self.top = Path(tempfile.mkdtemp(prefix="resurge-test-"))
        self.top.chmod(0o777)
        self.sandbox = Sandbox(self.top / "sandbox")
        self.admin, self.user, self._bare = admin, user or admin, bare
        self.bin, self._is_this_python = bin_folder or sysconfig.get_path("scripts"), not bin_folder
        self.forks_launchers, self._earlier_jobs = True, set()
        self._controller_host = self.sandbox.machine("head")
        self._make_working_directory("work")

    def _make_working_directory(self, name):
        self.work = self.top / name
        self.work.mkdir()
        shutil.copy(SCRIPTS / "train.py", self.work)
        if self.user:
            os.chown(self.work, self.user.pw_uid, self.user.pw_gid)

    def __enter__(self):
        path = f"{built_once('compiler', _build_caching_compiler)}:{self.bin}:/usr/bin:/bin"
        with patch.dict(os.environ, PATH=path, ADMIN_SECRET="the admin's"):
            if self._is_this_python and not self.admin:
                self.sandbox.up(bare=self._bare)
            else:
                argv = ["resurge", "sandbox", "up", self.sandbox.folder]
                run(*argv, *(["--bare"] if self._bare else []), **self.ids(self.admin), cwd="/")
        self.slurm = self.sandbox.slurm
        return self

    def __exit__(self, *_):
        self.print_logs()
        self._controller_host.power_off()
        self.sandbox.down()

        def remove():  # a forked launcher dies a moment after its proxy, and may still write
            shutil.rmtree(self.top, ignore_errors=True)
            return not self.top.exists()

        wait_until(remove, f"{self.top} to be removed", 30)

    def print_logs(self):
        """Print the end of each log, which pytest shows if the test has failed."""
        patterns = [f"{self.work.name}/*.out", "*.log"]
        patterns += [f"sandbox/*/{name}.log" for name in ("agent", "hooks", "controller")]
        for log in (path for pattern in patterns for path in self.top.glob(pattern)):
            text = re.sub(r"(?m)^step \d+\n", "", log.read_text(errors="replace"))
            print(f"--- {log}\n{text[-3000:]}")

    def reset(self):
        """Prepare for another test: idle nodes, no job in `jobs()`, and a new working directory."""
        self.slurm.run("scancel", "--me")
        if drained := self.drained():
            self.slurm.update_node(",".join(drained), State="RESUME")
        wait_until(lambda: all(job.ended for job in self.slurm.jobs()), "all jobs to end")
        wait_until(lambda: all(n.states == {"idle"} for n in self.slurm.nodes().values()), "nodes")
        self._earlier_jobs = {job.id for job in self.slurm.jobs()}
        self._make_working_directory(f"work-{uuid.uuid4().hex[:8]}")

    def shell(self, command, *, as_admin=False, **options):
        """Type a command, in a clean shell that has read the sandbox's env file."""
        ids = self.ids(self.admin if as_admin else self.user)
        lines = [f". {self.sandbox.folder}/env", command]
        if self.forks_launchers and not as_admin:
            lines.insert(1, f"PATH={forked.start_server(self.bin, **ids)}:$PATH")
        argv, env = ["/bin/bash", "-c", "\n".join(lines)], {"PATH": "/usr/bin:/bin"}
        return run(*argv, cwd=self.work, env=env, **ids, **options)

    def on_node(self, node, command):
        """Type a command that sees a node's simulated hardware."""
        return self.shell(f". {self.sandbox.folder}/{node}/env; {command}", check=False)

    def submit(self, body, options="", *, sbatch="resurge sbatch"):
        """Submit a bash script, and return its job's id."""
        (self.work / "job.sh").write_text(f"#!/bin/bash\n{body}\n")
        return int(self.shell(f"{sbatch} --parsable {options} job.sh").stdout)

    def submit_training(self, options="", *, sbatch="resurge sbatch", arguments="", then=""):
        """Submit one rank on each of two nodes, which train until `finish` is called."""
        shape = "--nodes=2 --ntasks-per-node=1 --gpus-per-node=1 --open-mode=append"
        body = f"srun resurge run train.py {arguments}\n{then}"
        return self.submit(body, f"{shape} {options}", sbatch=sbatch)

    def finish(self):
        """Let the training finish, and return the steps in its logs."""
        (self.work / "finish").touch()
        self.await_events("finished")
        self.await_all_ended()
        return printed_steps(self.output())

    def preempt(self):
        self.shell("sbatch -p urgent -N4 --exclusive -o /dev/null --wrap true")

    def inject(self, node, fault, gpu=0):
        faults.inject(self.sandbox, node, fault, gpu)

    def configure(self, **sections):
        self.sandbox.configure(**sections)

    def only_observe(self):
        config = self.sandbox.folder / "resurge.yaml"
        atomic_write(config, config.read_bytes().replace(b"mode: enforce", b"mode: observe"))

    def start_controller(self):
        """Give a bare sandbox a controller, which is far cheaper than hooks and agents too."""
        self.configure(controller={"enabled": True})
        daemons = {"controller": [f"{self.bin}/resurge", "controller"]}
        self._controller_host = self.sandbox.machine("login")
        self._controller_host.folder.mkdir()
        self._controller_host.power_on(daemons, self.sandbox.environment)
        wait_until((self.sandbox.folder / "head/ledger.db").exists, "the controller")

    def kill_daemon(self, machine, name):
        """Kill a machine's "agent" or "controller"."""
        processes = self.sandbox.machine(machine).processes()
        signal_all(those(processes, lambda p: p.cmdline()[-1:] == [name]), signal.SIGKILL)

    def status(self):
        return json.loads(self.shell("resurge status --json").stdout)

    def why(self, name, **options):
        return json.loads(self.shell(f"resurge why {name} --json", **options).stdout)

    def jobs(self):
        """Return this test's jobs."""
        return [job for job in self.slurm.jobs() if job.id not in self._earlier_jobs]

    def nodes_of(self, job):
        return self.slurm.job(job).hosts

    def drained(self):
        return [node.name for node in self.slurm.nodes().values() if node.out_of_service]

    def output(self):
        """Return the logs of all jobs, in the order of their ids."""
        logs = sorted(self.work.glob("slurm-*.out"), key=lambda path: (len(path.name), path.name))
        return "".join(path.read_text() for path in logs)

    def events(self, *kinds):
        """Return the events of every run in the working directory, or those of some kinds."""
        return _of_kinds(read_events(*self.work.glob(".resurge/*/events.*")), kinds)

    def node_events(self, node, *kinds):
        """Return the events in a node's journal, or those of some kinds."""
        return _of_kinds(read_events(self.sandbox.folder / node / "state/events.jsonl"), kinds)

    def node_state(self, node):
        return json.loads((self.sandbox.folder / node / "run/state.json").read_text())

    def await_events(self, kind, count=1, timeout=150):
        """Wait for `count` events of a kind, and return the last of those."""
        wait_until(lambda: len(self.events(kind)) >= count, f"{count} {kind} events", timeout)
        return self.events(kind)[count - 1]

    def await_node_event(self, node, kind, *facts):
        """Wait for a node's event of a kind whose reason has all `facts`, and return it."""

        def find():
            events = self.node_events(node, kind)
            return [event for event in events if all(fact in event["reason"] for fact in facts)]

        return wait_until(find, f"a {kind} event on {node} with {facts}")[0]

    def await_state(self, job, *states):
        wait_until(lambda: self.slurm.job(job).state in states, f"job {job} to be {states}")
        return self.slurm.job(job)

    def await_all_ended(self):
        wait_until(lambda: all(job.ended for job in self.jobs()), "all jobs to end", 150)

    def await_drain(self, node):
        """Wait until a node is out of service, and return the reason."""

        def reason():
            found = self.slurm.node(node)
            return found.out_of_service and not is_unconfirmed(found) and found.reason

        return wait_until(reason, f"{node} to drain", 60)

    def await_controller(self):
        """Wait until the controller has handled every job that had ended, by submitting another."""
        marker = self.submit("true", "--output=/dev/null --job-name=marker")
        host = self._controller_host

        def has_seen_marker():
            submitted = read_ledger(self.sandbox.folder / "head/ledger.db", "submitted")
            return any(event["attempt"] == [marker, 0] for event in submitted)

        wait_until(has_seen_marker, "the controller")
        wait_until(lambda: not those(host.processes(), _is_reconciling), "its children to exit")
        return marker

    @staticmethod
    def ids(user):
        """Return Popen's arguments for running as a user."""
        if user is None or user.pw_uid == os.geteuid():
            return {}
        return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def _is_reconciling(process):
    return any(word.startswith("requeue.controller.") for word in process.cmdline())
