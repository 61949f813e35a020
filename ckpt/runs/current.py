"""The Slurm job that this process runs in. No trouble of Resurge's own may fail that job."""

import os

import msgspec

from ckpt.runs.container import has_commands, host_record_path, job_from_environment, record_inside
from ckpt.runs.history import History
from ckpt.runs.record import RunRecord
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config, RetryConfig, load_config
from slurm_hooks.core.config_values import parse_value
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.model import Job, current_attempt

RETRY_VARIABLE = "RESURGE_RETRY"


def config_or_defaults() -> Config:
    try:
        return load_config()
    except ResurgeError as error:
        log.warning("going on with the default config: %s", error)
        return Config()


def retry_limits(config: Config) -> RetryConfig:
    """The config's, with what `resurge run --retry` has changed, such as "give_up_after=1d"."""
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
    """Outside Slurm, or where the record cannot be written, this records nothing."""

    def __init__(self, config: Config, *, create: bool) -> None:
        self.slurm = Slurm(config.slurm)
        self.attempt = current_attempt()
        self.job: Job | None = None  # as it was at the start
        self.record: RunRecord | None = None
        self.is_cut_off = False  # Slurm's commands are missing or useless, as in a container
        if not self.attempt:
            return
        shown = self.ask_slurm(self.attempt.job)
        self.job = job = shown or job_from_environment(self.attempt)
        try:
            if shown:
                self.record = RunRecord.open(job) if create else RunRecord.of(job)
            else:
                self.record = record_inside(job, create=create)
        except (OSError, ResurgeError) as error:
            if not self.is_cut_off:  # else the launcher says more
                log.warning("this job has no record, so it will not be brought back: %s", error)

    def ask_slurm(self, job_id: int) -> Job | None:
        if self.is_cut_off and host_record_path():
            return None  # without munge's socket, each try takes seconds
        try:
            job = self.slurm.job(job_id)
        except SlurmError as error:
            if not self.is_cut_off and has_commands(self.slurm):
                log.warning("cannot ask Slurm about job %s: %s", job_id, error)
            self.is_cut_off = not isinstance(error, Unreachable)
            return None
        self.is_cut_off = False
        return job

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
