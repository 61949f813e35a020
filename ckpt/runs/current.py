"""The Slurm job that this process runs in. No trouble of Resurge's own may fail that job."""

import os
from pathlib import Path

from ckpt.runs.history import History
from ckpt.runs.record import RunRecord
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job, current_attempt


def config_or_defaults() -> Config:
    try:
        return load_config()
    except ResurgeError as error:
        log.warning("going on with the default config: %s", error)
        return Config()


class CurrentRun:
    """Outside Slurm, or where the record cannot be written, this records nothing."""

    def __init__(self, config: Config, *, create: bool) -> None:
        self.slurm = Slurm(config.slurm)
        self.attempt = current_attempt()
        self.record = None
        self.batch = False
        self.job = self.ask_slurm(self.attempt.job) if self.attempt else None
        if self.attempt:
            job = self.job or _job_from_environment(self.attempt)
            self.batch = job.batch
            try:
                self.record = RunRecord.open(job) if create else RunRecord.of(job)
            except (OSError, ResurgeError) as error:
                log.warning("this job has no record, so it will not be brought back: %s", error)

    def ask_slurm(self, job_id: int) -> Job | None:
        try:
            return self.slurm.job(job_id)
        except SlurmError as error:
            log.warning("cannot ask Slurm about job %s: %s", job_id, error)
            return None

    def history(self) -> History:
        try:
            return self.record.history() if self.record else History([])
        except (OSError, ResurgeError) as error:
            log.warning("cannot read the run's record: %s", error)
            return History([])

    def note(
        self, kind: Kind, reason: str, cause: Cause | None = None, **figures: int | float | str
    ) -> None:
        if self.record and self.attempt:
            try:
                self.record.append(kind, self.attempt, reason, cause, **figures)
            except OSError as error:
                log.warning("cannot write to the run's record: %s", error)


def _job_from_environment(attempt: Attempt) -> Job:
    return Job(
        id=attempt.job,
        handle=str(attempt.job),
        restarts=attempt.restarts,
        state="RUNNING",
        uid=os.getuid(),
        gid=os.getgid(),
        work_dir=os.environ.get("SLURM_SUBMIT_DIR") or str(Path.cwd()),
    )
