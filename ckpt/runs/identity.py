"""Tells runs apart, so that a sweep cannot mix up their checkpoints.

A run is known by its id, its array task and its config. A preempted run has no process to hold its
directory's lease, so it leaves an owner file there, which counts while Slurm has a job of the run.
"""

import argparse
import dataclasses
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import msgspec
import psutil

from ckpt.runs.job_context import CurrentRun, host_record_path
from ckpt.runs.record import RunRecord
from ckpt.storage.directory import RUN_STATE, Manifest
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.files import atomic_write, decode_versioned
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job

RUN_ID_VARIABLE = "RESURGE_RUN_ID"
LAUNCH_VARIABLE = "RESURGE_LAUNCH_ID"  # outside Slurm, keeps the run's id across restarts
MAX_CONFIG_BYTES = 1 << 20
_SHOWN_DIFFERENCES = 10
_DATE_AND_TIME = re.compile(r"(20\d\d)" + r"[-_./T: ]?(\d\d)" * 5)
_OWNER_FILE = "owner.json"
_OWNER_VERSION = 1


class RunId(NamedTuple):
    """Holds a run's id, and how it was obtained."""

    text: str
    chosen: bool = False  # by the user, and not worked out from the job
    stable: bool = True  # the same command would get this id again


def run_id(record: RunRecord | None) -> RunId:
    """Return this run's id: from RESURGE_RUN_ID, its record, its job or its launcher, or random."""
    given, task = os.environ.get(RUN_ID_VARIABLE), array_task()
    directory = record.directory if record else host_record_path()
    if directory and given in (None, "", directory.name):
        return RunId(directory.name)
    if given:
        if not re.fullmatch(r"\w[\w.=+,@-]{0,199}", given):
            raise ResurgeError(
                f"{RUN_ID_VARIABLE}={given!r} cannot be part of a path; "
                "use up to 200 letters, digits and any of _ . = + , @ -"
            )
        suffix = f"_{task}" if task else ""
        return RunId(given.removesuffix(suffix) + suffix, chosen=True)
    if job := os.environ.get("SLURM_JOB_ID"):
        return RunId(job)
    return RunId(os.environ.get(LAUNCH_VARIABLE) or os.urandom(4).hex(), stable=False)


def expand_path(template: str, run: RunId) -> Path:
    """Return the absolute path of a checkpoint directory, with `{run}` filled in."""
    return Path(template.replace("{run}", run.text)).resolve()


def dated_directory_warning(path: str) -> str | None:
    """Return a warning if a directory is named after this process's start, as Hydra's is."""
    for match in _DATE_AND_TIME.finditer(path):
        with suppress(ValueError):
            named = time.mktime(time.strptime("".join(match.groups()), "%Y%m%d%H%M%S"))
            # Both the name and the kernel's start time are rounded to seconds.
            if psutil.Process().create_time() - 2 <= named <= time.time():
                return (
                    f"{path} is named after the time of this start, so A RESTART WILL NOT FIND "
                    "CHECKPOINTS THERE; save to a fixed directory, as with hydra.run.dir=runs/gpt"
                )
    return None


def array_task() -> str | None:
    """Return this job's index in its array, if it is in one."""
    return os.environ.get("SLURM_ARRAY_TASK_ID")


def flatten_config(config: object) -> dict[str, str]:
    """Return a config as dotted keys and text, which is all that a comparison needs."""
    flat, size = {}, 0
    try:
        for key, value in _settings("config", config):
            flat[key.removeprefix("config.")] = value
            size += len(key) + len(value)
            if size > MAX_CONFIG_BYTES:
                break
        else:
            return flat
    except RecursionError:
        pass
    raise ResurgeError("config= is over 1 MiB as text; pass the run's settings alone")


def refusal_reason(saved: Manifest, run: RunId, task: str | None) -> str | None:
    """Return why this run must not resume from a checkpoint, or None if it may."""
    if task and saved.array_task and task != saved.array_task:
        return f"array task {saved.array_task} saved it, and this is task {task}"
    if run.chosen and saved.run not in (run.text, ""):  # a fork names no run
        return f"run {saved.run} saved it, and {RUN_ID_VARIABLE} is {run.text}"
    return None


def config_difference(saved: Mapping[str, str] | None, now: Mapping[str, str] | None) -> str:
    """Describe how two flattened configs differ. It is empty if they match or one is unknown."""
    if saved is None or now is None:
        return ""
    changes = [
        f"{key}: {saved.get(key, 'unset')} -> {now.get(key, 'unset')}"
        for key in sorted(saved.keys() | now.keys())
        if saved.get(key) != now.get(key)
    ]
    more = len(changes) - _SHOWN_DIFFERENCES
    return ", ".join(changes[:_SHOWN_DIFFERENCES]) + (f", and {more} more" if more > 0 else "")


def _is_bare_object(value: object) -> bool:
    """Return whether its repr says nothing of its settings."""
    return type(value).__repr__ is object.__repr__ and hasattr(value, "__dict__")


def _settings(key: str, value: object) -> Iterator[tuple[str, str]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace | SimpleNamespace) or _is_bare_object(value):
        value = vars(value)
    elif isinstance(value, Set):
        value = sorted(value, key=repr)
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _settings(f"{key}.{name}", item)
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        for index, item in enumerate(value):
            yield from _settings(f"{key}.{index}", item)
    else:
        plain = os.fspath(value) if isinstance(value, os.PathLike) else value
        yield key, re.sub(r" at 0x[0-9a-f]+", "", repr(plain))  # addresses differ each time


class Owner(msgspec.Struct, frozen=True, kw_only=True):
    """Names the run and the job that a checkpoint directory belongs to. It is stored there."""

    version: int = _OWNER_VERSION
    run: str
    job: int
    # Job ids are reused, so these two must match as well.
    uid: int
    job_name: str
    record: bytes | None  # the run record's path, which need not be UTF-8


def find_owner_job(owner: Owner, jobs: Iterable[Job], newcomer: Job | None) -> Job | None:
    """Return the job among `jobs` that will go on using the owner's directory, if any."""
    for job in jobs:
        is_ending = job.state == "COMPLETING" and not (job.preempted or job.ended_by_slurm)
        is_owners = job.batch and (job.uid, one_line(job.name)) == (owner.uid, owner.job_name)
        if not is_owners or job.ended or is_ending:
            continue
        # The jobs of a chain take turns at one training, as does one job's series of scripts.
        is_chained = newcomer and newcomer.name == job.name and "singleton" in job.dependency
        if not (is_chained or (newcomer and newcomer.id == job.id)):
            return job
    return None


def require_unowned(directory: Path, run: str, current: CurrentRun) -> None:
    """Raise ResurgeError if the directory belongs to another run that Slurm still has."""
    if (owner := _read_owner(directory)) is None or owner.run == run:
        return
    if job := find_owner_job(owner, _ask_for_jobs(owner, directory, current.slurm), current.job):
        raise ResurgeError(
            f"{directory} belongs to run {owner.run}, which continues in job {job.handle} "
            f"({job.state.lower()}); give each run a directory of its own, for instance with "
            f"{{run}} in the path, or end that one with `scancel {job.handle}`"
        )


def running_owner_job(directory: Path, slurm: Slurm) -> Job | None:
    """Return the job of the directory's run that is running now, unless this process is in it."""
    if (owner := _read_owner(directory)) is None:
        return None
    jobs, own = _ask_for_jobs(owner, directory, slurm), os.environ.get("SLURM_JOB_ID")
    return find_owner_job(owner, (job for job in jobs if job.running and str(job.id) != own), None)


def owner_record(directory: Path) -> RunRecord | None:
    """Return the record of the directory's run, if it has one and that is ours."""
    if not ((owner := _read_owner(directory)) and owner.record):
        return None
    path = Path(os.fsdecode(owner.record))
    return RunRecord.find(path.parent.parent, path.name)


def write_owner(directory: Path, run: str, current: CurrentRun) -> None:
    """Write the owner file, while holding the lease. Outside Slurm a run leaves none."""
    if not (job := current.job):
        remove_owner(directory)
        return
    record = os.fsencode(current.record.directory) if current.record else None
    owner = Owner(run=run, job=job.id, uid=job.uid, job_name=one_line(job.name), record=record)
    atomic_write(directory / RUN_STATE / _OWNER_FILE, msgspec.json.encode(owner), mode=None)


def remove_owner(directory: Path) -> None:
    """Remove the owner file."""
    with suppress(OSError):
        (directory / RUN_STATE / _OWNER_FILE).unlink()


def _read_owner(directory: Path) -> Owner | None:
    path = directory / RUN_STATE / _OWNER_FILE
    with suppress(FileNotFoundError, ValueError):
        return decode_versioned(path.read_bytes(), Owner, _OWNER_VERSION, path)
    return None


def _ask_for_jobs(owner: Owner, directory: Path, slurm: Slurm) -> list[Job]:
    try:
        return list(filter(None, map(slurm.job, _latest_jobs(owner))))
    except SlurmError as error:
        log.warning("cannot tell whether run %s still uses %s: %s", owner.run, directory, error)
        return []


def _latest_jobs(owner: Owner) -> set[int]:
    with suppress(OSError):  # it has been deleted, or is another user's
        if owner.record:
            return {owner.job, *RunRecord(Path(os.fsdecode(owner.record))).history().jobs[-1:]}
    return {owner.job}
