"""Which run a checkpoint directory belongs to while no process holds its lease.

A preempted run has no process, but it will come back. So the job that saves in a directory leaves
its name there, and others stay out for as long as Slurm has a job of that run.

What tells one run from another, so that a sweep cannot mix them up.
"""

import argparse
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import msgspec

from ckpt.runs.job_context import CurrentRun, host_record_path
from ckpt.runs.record import RunRecord
from ckpt.storage.directory import Manifest
from ckpt.storage.lease import FOLDER
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.files import atomic_write, decode_versioned
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import SlurmError
from slurm_hooks.slurm.model import Job

VARIABLE = "RESURGE_RUN_ID"
LAUNCH_VARIABLE = "RESURGE_LAUNCH_ID"  # holds an id without a job steady across restarts
MAX_CONFIG_BYTES = 1 << 20
_SHOWN_DIFFERENCES = 10


class RunId(NamedTuple):
    text: str
    chosen: bool = False  # by the user, and not worked out from the job
    stable: bool = True


def run_id(record: RunRecord | None) -> RunId:
    given, task = os.environ.get(VARIABLE), array_task()
    folder = record.folder if record else host_record_path()
    if folder and given in (None, "", folder.name):
        return RunId(folder.name)
    if given:
        if not re.fullmatch(r"\w[\w.=+,@-]{0,199}", given):
            raise ResurgeError(
                f"{VARIABLE}={given!r} cannot be part of a path; "
                "use up to 200 letters, digits and any of _ . = + , @ -"
            )
        suffix = f"_{task}" if task else ""
        return RunId(given.removesuffix(suffix) + suffix, chosen=True)
    if job := os.environ.get("SLURM_JOB_ID"):
        return RunId(job)
    return RunId(os.environ.get(LAUNCH_VARIABLE) or os.urandom(4).hex(), stable=False)


def array_task() -> str | None:
    return os.environ.get("SLURM_ARRAY_TASK_ID")


def flatten_config(config: object) -> dict[str, str]:
    """As text, since that is all that a comparison and a diff need."""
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
    """Why a checkpoint is not this run's to go on from."""
    if task and saved.array_task and task != saved.array_task:
        return f"array task {saved.array_task} saved it, and this is task {task}"
    if run.chosen and run.text != saved.run:
        return f"run {saved.run} saved it, and {VARIABLE} is {run.text}"
    return None


def config_difference(saved: Mapping[str, str] | None, now: Mapping[str, str] | None) -> str:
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
    """Its text would say nothing of its settings."""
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
    atomic_write(directory / FOLDER / _NAME, msgspec.json.encode(owner), mode=None)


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
