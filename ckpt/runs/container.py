"""What a job knows of itself where it cannot ask Slurm, as in a container: its variables."""

import os
from pathlib import Path

from ckpt.runs.record import RunRecord
from slurm_hooks.core.events import Attempt
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job

# Newer releases of Slurm set these themselves.
_START, _END = "SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME"


def has_commands(slurm: Slurm) -> bool:
    try:
        return bool(slurm.command("squeue"))
    except SlurmError:
        return False


def container_env(job: Job, record: RunRecord) -> dict[str, str]:
    """The variables that `resurge srun` adds."""
    times = {_START: str(job.start_time), _END: str(job.end_time)}
    return times | {_record_variable(str(job.id)): str(record.folder)}


def host_record_path() -> Path | None:
    """Where `resurge srun` keeps the record, if it has started this process."""
    folder = os.environ.get(_record_variable(os.environ.get("SLURM_JOB_ID", "")))
    return Path(folder) if folder else None


def job_from_environment(attempt: Attempt) -> Job:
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


def record_inside(job: Job, *, create: bool) -> RunRecord | None:
    """A working directory that is mounted at another path is usually the current one."""
    outside = host_record_path()
    usual, name = (outside.parents[1], outside.name) if outside else (job.work_dir, str(job.id))
    if record := RunRecord.find(Path(usual), name) or RunRecord.find(Path.cwd(), name):
        return record
    return RunRecord.open(job) if create and not outside else None


def _record_variable(job_id: str) -> str:
    """Named for its job, since one that is submitted from within inherits it."""
    return f"RESURGE_RECORD_{job_id}"


def _time(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
