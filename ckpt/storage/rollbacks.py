"""Keeps the log of a run's rollbacks, by its user or for a loss spike, beside the checkpoints.

Quarantine reaches only the directory. The log also rules out the later steps that lie elsewhere, in
a mirror or among a framework's own checkpoints, and keeps a restart from repeating a rollback.
"""

import re
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from ckpt.storage import directory
from ckpt.storage.directory import CorruptCheckpoint
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt
from slurm_hooks.core.files import atomic_write, decode_versioned

_LOG, _VERSION = "rollbacks.json", 1
_QUARANTINED = re.compile(r"step_([0-9]+)(\.[0-9]+)?\.(suspect|abandoned)")


class RestoreCall(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies a script's call of `restore(name)`, from one start to the next."""

    run: str  # the job's run id
    start: str  # tells apart the run's attempts, and the restarts within one
    script: str  # a digest of its path
    command: str  # a digest of its path, its arguments and its config


class Rollback(msgspec.Struct, frozen=True):
    """Abandons every later step that was saved before `time`."""

    name: str  # of the checkpoint, as the user gave it
    step: int
    attempt: Attempt | None  # that it was made in
    call: RestoreCall | None = None  # None unless the script asked for it
    time: float = msgspec.field(default_factory=time.time)

    @property
    def is_for_spike(self) -> bool:
        """Whether Resurge made it for a loss spike. A user's rollback names its checkpoint."""
        return not self.name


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


class AbandonedSteps:
    """Tells which checkpoints outside a directory, as in its mirror, the run has gone back from."""

    def __init__(self, root: Path) -> None:
        self._log = read_log(root)
        self.quarantined: dict[int, list[Path]] = {}  # by step
        for path in root.glob("step_*.*"):
            if match := _QUARANTINED.match(path.name):
                self.quarantined.setdefault(int(match[1]), []).append(path)

    def includes(self, step: int, saved_at: Callable[[], float]) -> bool:
        """Return whether this one is. Its step may have been saved again, which the time shows."""
        cutoffs = [rollback.time for rollback in self._log if rollback.step < step]
        try:
            cutoffs += [
                directory.read_manifest_head(p).time for p in self.quarantined.get(step, ())
            ]
            return bool(cutoffs) and saved_at() <= max(cutoffs)
        except CorruptCheckpoint:
            return True
