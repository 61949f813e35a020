"""Choosing the checkpoint to go on from: the newest that every rank finds whole."""

from pathlib import Path

from ckpt.runs.history import History
from ckpt.store.directory import Checkpoint, CheckpointDirectory
from ckpt.store.manifest import Damaged, read_manifest, verify_file
from ckpt.training.ranks import Ranks
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Kind
from slurm_hooks.core.log import log


def newest_whole(directory: CheckpointDirectory, ranks: Ranks) -> Checkpoint | None:
    """Collective. None only if nothing was ever committed here."""
    damaged: dict[Path, Damaged] = {}

    def set_aside() -> None:
        for folder, damage in damaged.items():
            log.warning(
                "%s is damaged (%s); moved to %s", folder, damage, directory.set_aside(folder)
            )

    for checkpoint in ranks.first(directory.checkpoints):
        try:
            _verify(checkpoint, ranks)
        except Damaged as damage:
            damaged[checkpoint.folder] = damage
        else:
            ranks.first(set_aside)
            return checkpoint
    if damaged:
        details = "; ".join(f"{folder.name}: {damage}" for folder, damage in damaged.items())
        raise ResurgeError(
            f"every checkpoint in {directory.path} is damaged ({details}); "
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
        return None
    step, place = int(expected.figures["step"]), expected.figures["directory"]
    if found is None:
        raise ResurgeError(
            f"this run saved step {step} in {place}, but {directory} has no checkpoint; "
            "bring it back there, or submit a new job to start over"
        )
    if here and found < step:
        return f"this run saved step {step}, but falls back to step {found}"
    return None


def _verify(checkpoint: Checkpoint, ranks: Ranks) -> None:
    folder = checkpoint.folder
    manifest = ranks.first(lambda: read_manifest(folder))
    if manifest.step != checkpoint.step:
        raise Damaged(f"it holds step {manifest.step}")
    if manifest.world_size != ranks.size:
        raise ResurgeError(
            f"{folder} was saved with a world size of {manifest.world_size}, and this job's is "
            f"{ranks.size}; run it on as many ranks as before, or use a new directory"
        )

    def verify_share() -> None:
        for name in sorted(manifest.files)[ranks.rank :: ranks.size]:
            verify_file(folder / name, manifest.files[name])

    ranks.each(verify_share)
