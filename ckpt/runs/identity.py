"""What tells one run from another, so that a sweep cannot mix them up."""

import argparse
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import NamedTuple

from ckpt.runs.container import host_record_path
from ckpt.runs.record import RunRecord
from ckpt.store.manifest import Manifest
from slurm_hooks.core.errors import ResurgeError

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
