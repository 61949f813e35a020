"""Submits a plain user's job to the lab, and follows it."""

import json
import os
import shlex
import shutil

from lab.image import USERS
from support import SCRIPTS, printed_steps

from ckpt.runs.record import RunRecord
from resurge.site.run_watcher import WatchedRun, wait_until
from slurm_hooks.core.events import Kind

TWO_NODES = "--nodes=2 --ntasks-per-node=1 --gpus-per-node=1 --cpus-per-task=2"


class UserRun(WatchedRun):
    """Has a directory in the user's home, with train.py and any other `files`, by name."""

    def __init__(self, lab, files=(), name="run", user="alice"):
        super().__init__(lab.export / user / name, {})
        self._lab, self._user = lab, user
        self.folder.mkdir()
        os.chown(self.folder, USERS[user], USERS[user])
        shutil.copy(SCRIPTS / "train.py", self.folder)
        (self.folder / "finish").symlink_to("/scratch/finish")  # whose absence no node caches
        for file, text in dict(files).items():
            (self.folder / file).write_text(text)
            (self.folder / file).chmod(0o755)

    def shell(self, script, check=True):
        """Type a command on the login machine."""
        return self._lab.login.run(f"cd {self.folder.name}\n{script}", self._user, check).stdout

    def submit(self, line, options=TWO_NODES):
        submit = f"resurge sbatch --parsable {options} --wrap={shlex.quote(line)}"
        self.first_job = self.shell(submit).strip()
        return self

    def ask(self, command):
        return json.loads(self.shell(f"resurge {command} --json"))

    @property
    def record(self):
        return next(map(RunRecord, self.folder.glob(f".resurge/{self.first_job}-*")), None)

    @property
    def job(self):
        return self._lab.slurm.job(self.history.jobs[-1])

    @property
    def output(self):
        logs = sorted(self.folder.glob("slurm-*.out"), key=lambda path: int(path.stem[6:]))
        return "".join(path.read_text() for path in logs)

    @property
    def steps(self):
        return printed_steps(self.output)

    def await_more_steps(self, count=15):
        wanted = len(self.steps) + count
        self.wait(lambda: len(self.steps) >= wanted, f"{count} more steps", 300)

    def await_end(self):
        """Wait until the first job has ended, and return it."""
        slurm = self._lab.slurm
        wait_until(lambda: slurm.job(self.first_job).ended, "the job's end", 300)
        return slurm.job(self.first_job)

    def finish(self):
        """Let train.py finish, and wait for its job's end."""
        (self._lab.scratch / "finish").touch()
        self.await_event(Kind.FINISHED)
        wait_until(lambda: self.job.ended, "the job's end")
