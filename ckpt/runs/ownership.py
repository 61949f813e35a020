"""Which run a checkpoint directory belongs to while no process holds its lease.

A preempted run has no process, but it will come back. So the job that saves in a directory leaves
its name there, and others stay out for as long as Slurm has a job of that run.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from ckpt.runs.current import CurrentRun
from ckpt.runs.record import RunRecord
from ckpt.store.lease import FOLDER
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.formats import decode_versioned
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import SlurmError
from slurm_hooks.slurm.model import Job

_NAME = "owner.json"
_VERSION = 1


class Owner(msgspec.Struct, frozen=True, kw_only=True):
    version: int = _VERSION
    run: str
    job: int
    # With the id they tell a job, since ids are reused.
    uid: int
    job_name: str
    record: bytes | None  # the folder that names the job's successors; it need not be UTF-8


def job_that_returns(owner: Owner, jobs: Iterable[Job], newcomer: Job | None) -> Job | None:
    """The one among the owner's `jobs` that will go on in its directory."""
    for job in jobs:
        is_leaving = job.state == "COMPLETING" and not (job.preempted or job.cut_short)
        is_owners = job.batch and (job.uid, one_line(job.name)) == (owner.uid, owner.job_name)
        if not is_owners or job.ended or is_leaving:
            continue
        # The jobs of a chain take turns at one training, as does one job's series of scripts.
        is_chained = newcomer and newcomer.name == job.name and "singleton" in job.dependency
        if not (is_chained or (newcomer and newcomer.id == job.id)):
            return job
    return None


def require_unowned(directory: Path, run: str, current: CurrentRun) -> None:
    if (owner := _read(directory)) is None or owner.run == run:
        return
    try:
        jobs = list(filter(None, map(current.slurm.job, _latest_jobs(owner))))
    except SlurmError as error:
        log.warning("cannot tell whether run %s will return to %s: %s", owner.run, directory, error)
        return
    if job := job_that_returns(owner, jobs, current.job):
        raise ResurgeError(
            f"{directory} belongs to run {owner.run}, which goes on in job {job.handle} "
            f"({job.state.lower()}); give each run a directory of its own, for instance with "
            f"{{run}} in the path, or end that one with `scancel {job.handle}`"
        )


def note_owner(directory: Path, run: str, current: CurrentRun) -> None:
    """Call it with the lease. A run outside Slurm does not come back by itself."""
    if not (job := current.job):
        forget_owner(directory)
        return
    record = os.fsencode(current.record.folder) if current.record else None
    owner = Owner(run=run, job=job.id, uid=job.uid, job_name=one_line(job.name), record=record)
    draft = directory / FOLDER / f".{_NAME}.{os.getpid()}"
    draft.write_bytes(msgspec.json.encode(owner))
    draft.replace(draft.with_name(_NAME))


def forget_owner(directory: Path) -> None:
    with suppress(OSError):
        (directory / FOLDER / _NAME).unlink()


def _read(directory: Path) -> Owner | None:
    path = directory / FOLDER / _NAME
    with suppress(FileNotFoundError, ValueError):
        return decode_versioned(path.read_bytes(), Owner, _VERSION, path)
    return None


def _latest_jobs(owner: Owner) -> set[int]:
    with suppress(OSError):  # it has been deleted, or is another user's
        if owner.record:
            return {owner.job, *RunRecord(Path(os.fsdecode(owner.record))).history().jobs[-1:]}
    return {owner.job}
