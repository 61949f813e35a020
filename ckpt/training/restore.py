"""Choosing the checkpoint to go on from: the newest that every rank finds whole."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from ckpt.runs import retry
from ckpt.runs.history import History
from ckpt.store import directory
from ckpt.store.directory import Checkpoint
from ckpt.store.failures import CrashLoopGuard
from ckpt.store.manifest import CorruptCheckpoint
from ckpt.store.mirror import Mirror
from ckpt.store.writer import DirectoryWriter
from ckpt.training.ranks import StoreCollectives
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import RetryConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.core.log import log

T = TypeVar("T")


class _Candidate(NamedTuple):
    checkpoint: Checkpoint
    is_mirrored: bool


def newest_valid(
    writer: DirectoryWriter,
    mirror: Mirror | None,
    ranks: StoreCollectives,
    limits: RetryConfig,
    load: Callable[[Checkpoint], T],
) -> T | None:
    """What `load` returns for it, or None if nothing was ever committed. Rank 0 has the mirror."""
    damaged: dict[_Candidate, CorruptCheckpoint] = {}

    def fetch(candidate: _Candidate) -> Checkpoint:
        if not (mirror and candidate.is_mirrored):
            return candidate.checkpoint
        return candidate.checkpoint._replace(folder=mirror.fetch(candidate.checkpoint, writer))

    def tidy_up() -> None:
        for (checkpoint, is_mirrored), damage in damaged.items():
            if is_mirrored:
                log.warning("the mirror's %s is damaged (%s)", checkpoint.folder, damage)
            else:
                moved = writer.set_aside(checkpoint.folder, "damaged")
                log.warning("%s is damaged (%s); moved to %s", checkpoint.folder, damage, moved)
        if candidate.is_mirrored:
            writer.prune()  # gives the copy its plain name

    for candidate in ranks.first("restore()", lambda: _candidates(writer, mirror, limits)):
        try:
            checkpoint = ranks.first("restore()", partial(fetch, candidate))
            loaded = ranks.each("restore()", partial(load, checkpoint))
        except CorruptCheckpoint as damage:
            damaged[candidate] = damage
        else:
            ranks.first("restore()", tidy_up)
            return loaded
    if damaged:
        details = "; ".join(f"{c.checkpoint.folder.name}: {why}" for c, why in damaged.items())
        raise ResurgeError(
            f"every checkpoint in {writer.path} is damaged ({details}); "
            "restore one from a backup, or move them away to start over"
        )
    return None


def check_against_record(
    history: History, attempt: Attempt | None, directory: str, found: int | None
) -> str | None:
    """Compare the step that was found with what the run has saved. Return a warning, if any."""
    saves = history.all(Kind.SAVED, Kind.RESTORED)
    here = [event for event in saves if event.figures["directory"] == directory]
    if any(event.attempt == attempt for event in here):
        return None  # nothing was interrupted since, so whatever has changed was meant
    # A script may go through several directories, but its first is the same in each attempt.
    first_of_attempt = all(event.attempt != attempt for event in saves)
    expected = here[-1] if here else saves[-1] if saves and first_of_attempt else None
    if expected is None:
        is_lost = not saves and found is None and history.last(Kind.TRAINING)
        return (
            "STARTING OVER FROM STEP 0: this run never committed a checkpoint" if is_lost else None
        )
    step, place = int(expected.figures["step"]), expected.figures["directory"]
    if found is None:
        raise ResurgeError(
            f"this run saved step {step} in {place}, but {directory} has no checkpoint; "
            "bring it back there, or submit a new job to start over"
        )
    if here and found < step:
        return f"this run saved step {step}, but falls back to step {found}"
    return None


def _candidates(
    writer: DirectoryWriter, mirror: Mirror | None, limits: RetryConfig
) -> list[_Candidate]:
    _get_over_failures(writer, limits)
    found = [_Candidate(checkpoint, False) for checkpoint in directory.steps(writer.path)]
    try:
        copies = mirror.checkpoints() if mirror else []
    except ResurgeError as error:
        if not found:  # it may hold the whole run
            raise ResurgeError(f"{error}; mend that, or drop mirror= to start over") from None
        log.warning("%s; going on without it", error)
        copies = []
    found += [_Candidate(c, True) for c in copies if not (c.step is None or writer.was_rejected(c))]
    return sorted(found, key=lambda candidate: -(candidate.checkpoint.step or 0))


def _get_over_failures(writer: DirectoryWriter, limits: RetryConfig) -> None:
    """The failures are counted beside the checkpoints, since there may be no launcher or record."""
    failures, checkpoints = CrashLoopGuard(writer.path), directory.steps(writer.path)
    if not (count := failures.count()):
        return
    failure = retry.Failure(Cause.USER_ERROR)
    past = retry.RetryHistory(
        [retry.Retry(failure)] * (count - 1), has_rolled_back=failures.went_back
    )
    decision = retry.decide_retry(
        past, failure, retry.RetryOptions(checkpoints=len(checkpoints)), limits
    )
    if decision.action is retry.RetryAction.STOP:
        raise ResurgeError(
            f"{decision.reason}; mend the cause, "
            f"then delete {failures.folder}/failed.* to try again"
        )
    if decision.action is retry.RetryAction.ROLL_BACK:
        failures.note_going_back()
        log.warning(
            "%s; going back to %s, and keeping the newer checkpoint as %s",
            decision.reason,
            checkpoints[1].label,
            writer.set_aside(checkpoints[0].folder, "suspect"),
        )
