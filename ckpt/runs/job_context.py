"""Finds the Slurm job and the run that this process belongs to, also from inside a container.

A failure here is logged and not raised, since Resurge's own trouble must not fail the job.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ckpt.runs.record import History, RunRecord
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, RetryConfig, load_config
from slurm_hooks.core.config_parser import parse_value
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import Payload
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.model import Job, current_attempt

RETRY_VARIABLE = "RESURGE_RETRY"
# For `job_variable`. The leader gives its workers the record's path, and where to send events.
RECORD_PREFIX, EVENTS_PREFIX = "RESURGE_LEADER_RECORD", "RESURGE_LEADER_EVENTS"
_HOST_RECORD_PREFIX = "RESURGE_RECORD"
# Newer releases of Slurm set these themselves.
_START, _END = "SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME"


def has_slurm_commands(slurm: Slurm) -> bool:
    """Return whether Slurm's commands are installed here."""
    try:
        return bool(slurm.command("squeue"))
    except SlurmError:
        return False


def container_env(job: Job, record: RunRecord) -> dict[str, str]:
    """Return the variables by which `resurge srun` describes the job to its step."""
    times = {_START: str(job.start_time), _END: str(job.end_time)}
    return times | {f"{_HOST_RECORD_PREFIX}_{job.id}": str(record.directory)}


def host_record_path() -> Path | None:
    """Return the run record's path on the host, if `resurge srun` started this process."""
    path = os.environ.get(job_variable(_HOST_RECORD_PREFIX))
    return Path(path) if path else None


def job_variable(prefix: str) -> str:
    """Name a variable for this job, since a job that is submitted from within inherits it."""
    return f"{prefix}_{os.environ.get('SLURM_JOB_ID', '')}"


def _job_from_environment(attempt: Attempt) -> Job:
    return Job(
        id=attempt.job,
        handle=str(attempt.job),
        restarts=attempt.restarts,
        state="RUNNING",
        uid=os.getuid(),
        gid=os.getgid(),
        name=os.environ.get("SLURM_JOB_NAME", ""),
        work_dir=os.environ.get("SLURM_SUBMIT_DIR") or str(Path.cwd()),
        start_time=_time(_START),
        end_time=_time(_END),
    )


def _record_in_container(job: Job, *, create: bool) -> RunRecord | None:
    """Find the record at its usual path or in the current directory, where it may be mounted."""
    outside = host_record_path()
    usual, name = (outside.parents[1], outside.name) if outside else (job.work_dir, str(job.id))
    if record := RunRecord.find(Path(usual), name) or RunRecord.find(Path.cwd(), name):
        return record
    return RunRecord.open(job) if create and not outside else None


def _time(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def config_or_defaults() -> Config:
    """Load the config, or warn and return the defaults."""
    try:
        return load_config()
    except ResurgeError as error:
        log.warning("using the default config: %s", error)
        return Config()


def retry_limits(config: Config) -> RetryConfig:
    """Return the config's retry limits, with the overrides of `resurge run --retry`."""
    text, limits = os.environ.get(RETRY_VARIABLE, ""), config.retry
    types = RetryConfig.__annotations__
    for setting in filter(None, text.split(",")):
        key, _, value = map(str.strip, setting.partition("="))
        if (key := key.replace("-", "_")) not in types:
            raise ResurgeError(f"--retry has no {key[:100]!r}; the keys are {', '.join(types)}")
        try:
            limits = msgspec.structs.replace(limits, **{key: parse_value(types[key], value, key)})
        except ValueError as error:
            raise ResurgeError(f"--retry is not understood: {error}") from None
    return limits


class CurrentRun:
    """Gives access to this process's job and run record. Outside Slurm it has neither."""

    def __init__(self, config: Config, *, create: bool) -> None:
        self.slurm = Slurm(config.slurm)
        self.attempt = current_attempt()
        self.job: Job | None = None  # as it was at the start
        self.record: RunRecord | None = None
        self.lacks_slurm = False  # Slurm's commands are missing or useless, as in a container
        if not self.attempt:
            return
        from_slurm = self.query_job(self.attempt.job)
        # Slurm sets no count in a first attempt, which so keeps that of a job that submitted it.
        if from_slurm and from_slurm.restarts < self.attempt.restarts:
            self.attempt = from_slurm.attempt
        self.job = job = from_slurm or _job_from_environment(self.attempt)
        try:
            if known := os.environ.get(job_variable(RECORD_PREFIX)):  # a lookup could hang
                self.record = RunRecord(Path(known))
            elif from_slurm:
                self.record = RunRecord.open(job) if create else RunRecord.of(job)
            else:
                self.record = _record_in_container(job, create=create)
        except (OSError, ResurgeError) as error:
            if not self.lacks_slurm:  # else the launcher says more
                log.warning("this job has no run record, so it will not be resubmitted: %s", error)

    def query_job(self, job_id: int) -> Job | None:
        """Return a job as Slurm shows it now, or None if Slurm cannot tell."""
        if self.lacks_slurm and host_record_path():
            return None  # without munge's socket, each try takes seconds
        try:
            job = self.slurm.job(job_id)
        except SlurmError as error:
            if not self.lacks_slurm and has_slurm_commands(self.slurm):
                log.warning("cannot ask Slurm about job %s: %s", job_id, error)
            self.lacks_slurm = not isinstance(error, Unreachable)
            return None
        self.lacks_slurm = False
        return job

    def history(self) -> History:
        """Return the run's events, which are none without a readable record."""
        try:
            return self.record.history() if self.record else History([])
        except (OSError, ResurgeError) as error:
            log.warning("cannot read the run's record: %s", error)
            return History([])

    def emit(
        self, kind: Kind, reason: str, cause: Cause | None = None, payloads: Iterable[Payload] = ()
    ) -> None:
        """Append an event to the run's record, if it has one."""
        if self.record and self.attempt:
            try:
                self.record.append(kind, self.attempt, reason, cause, payloads)
            except OSError as error:
                log.warning("cannot write to the run's record: %s", error)
