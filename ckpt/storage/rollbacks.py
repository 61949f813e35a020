"""Keeps the log of the rollbacks that a user has asked for, beside the checkpoints.

Quarantine reaches only the directory. The log also rules out the later steps that lie elsewhere, in
a mirror or among a framework's own checkpoints, and lets a script's rollback happen only once.
"""

import math
from collections.abc import Callable
from pathlib import Path

import msgspec

from ckpt.storage import directory
from ckpt.storage.directory import CorruptCheckpoint
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.files import atomic_write, decode_versioned

_LOG, _VERSION = "rollbacks.json", 1


class RestoreCall(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies a script's call of `restore(name)`, from one start to the next."""

    name: str
    run: str  # the job's run id
    start: str  # tells apart the run's attempts, and the restarts within one
    script: str  # a digest of its path
    command: str  # a digest of its path, its arguments and its config


class Rollback(msgspec.Struct, frozen=True):
    """Abandons every later step that was saved before `time`."""

    step: int
    time: float
    call: RestoreCall | None = None  # None for `resurge ckpt rollback`


class _Log(msgspec.Struct, kw_only=True):
    version: int = _VERSION
    rollbacks: list[Rollback]


def read_log(root: Path) -> list[Rollback]:
    """Return a checkpoint directory's rollbacks, oldest first."""
    path = root / directory.RUN_STATE / _LOG
    try:
        return decode_versioned(path.read_bytes(), _Log, _VERSION, path).rollbacks
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise ResurgeError(f"{path} is corrupt ({error}); delete it") from None


def write_log(root: Path, rollbacks: list[Rollback]) -> None:
    """Replace the log, while holding the lease."""
    text = msgspec.json.encode(_Log(rollbacks=rollbacks))
    atomic_write(root / directory.RUN_STATE / _LOG, text, mode=None, fsync=True)


def is_repeat(earlier: RestoreCall, call: RestoreCall) -> bool:
    """Return whether `call` is `earlier` made again, and not another use of that checkpoint.

    A run's arguments may differ from one start to the next, as they do with a job id in them.
    """
    is_restart = (earlier.run, earlier.script) == (call.run, call.script)
    is_restart = is_restart and earlier.start != call.start
    return earlier.name == call.name and (earlier.command == call.command or is_restart)


def quarantined(root: Path, step: int) -> list[Path]:
    """Return the checkpoints of this step that the run has gone back from."""
    patterns = (f"step_{step}.*{why}*" for why in ("suspect", "abandoned"))
    return [path for pattern in patterns for path in root.glob(pattern)]


def is_abandoned(root: Path, step: int, saved_at: Callable[[], float]) -> bool:
    """Return whether the run has gone back from a checkpoint that lies outside its directory.

    The same step may have been saved again since, so `saved_at` tells which one this is.
    """
    cutoffs = [rollback.time for rollback in read_log(root) if rollback.step < step]
    try:
        cutoffs += [directory.read_manifest_head(path).time for path in quarantined(root, step)]
    except CorruptCheckpoint:
        cutoffs.append(math.inf)
    try:
        return bool(cutoffs) and saved_at() <= max(cutoffs)
    except CorruptCheckpoint:
        return True
