"""A directory of checkpoints: which exist, making one, and keeping the newest."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from ckpt.store import manifest
from ckpt.store.manifest import Manifest

# Marks a folder that is being written or deleted. Only such folders are ever swept away, so one
# that has lost its manifest, or that another program wrote, is not taken for a torn save.
_UNFINISHED = ".unfinished"
_NAME = re.compile(r"step_(\d+)(?:\.(\d+))?")


class Checkpoint(NamedTuple):
    step: int
    # A step that is saved again goes to `step_<n>.<revision>` until it is safe to drop the first.
    revision: int
    folder: Path


class CheckpointDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def checkpoints(self) -> list[Checkpoint]:
        """Newest first. They may be damaged, but none is a save that was merely cut short."""
        return [entry for entry in self._entries() if not _is_unfinished(entry.folder)]

    def begin(self, step: int) -> Path:
        """Make the folder for a save, and sweep away earlier ones that were cut short."""
        for entry in self._entries():
            if _is_unfinished(entry.folder):
                _delete(entry.folder)
        revisions = [entry.revision for entry in self._entries() if entry.step == step]
        folder = self.path / (f"step_{step}.{revisions[0] + 1}" if revisions else f"step_{step}")
        folder.mkdir(parents=True)
        (folder / _UNFINISHED).touch()
        return folder

    def commit(self, folder: Path, contents: Manifest, keep: int) -> None:
        """Make the save in `folder` a checkpoint, and only then delete older ones."""
        manifest.write_manifest(folder, contents)
        (folder / _UNFINISHED).unlink()
        ours = [entry for entry in self._entries() if (entry.folder / manifest.NAME).exists()]
        for entry in superseded(ours, keep):
            _delete(entry.folder)
        plain = self.path / f"step_{contents.step}"
        if not plain.exists():
            folder.rename(plain)

    def set_aside(self, folder: Path) -> Path:
        """Move a damaged checkpoint out of the way. It is kept for its owner to look at."""
        target = folder.with_name(f"{folder.name}.damaged")
        while target.exists():
            target = target.with_name(f"{target.name}.again")
        return folder.rename(target)

    def _entries(self) -> list[Checkpoint]:
        # Not glob, which takes a folder that it cannot read for an empty one.
        folders = self.path.iterdir() if self.path.exists() else []
        matches = ((_NAME.fullmatch(folder.name), folder) for folder in folders if folder.is_dir())
        entries = (Checkpoint(int(m[1]), int(m[2] or 0), folder) for m, folder in matches if m)
        return sorted(entries, reverse=True)


def superseded(newest_first: list[Checkpoint], keep: int) -> list[Checkpoint]:
    """All but the newest revision of each of the newest `keep` steps."""
    newest_revisions = {entry.step: entry for entry in reversed(newest_first)}
    kept = sorted(newest_revisions.values(), reverse=True)[:keep]
    return [entry for entry in newest_first if entry not in kept]


def _is_unfinished(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()}
    return manifest.NAME not in names and (_UNFINISHED in names or not names)


def _delete(folder: Path) -> None:
    """In an order that leaves the folder either whole or marked, whenever we are killed."""
    if folder.is_symlink():  # to another run's checkpoint, which is not ours to delete
        folder.unlink()
        return
    marker = folder / _UNFINISHED
    marker.touch()
    (folder / manifest.NAME).unlink(missing_ok=True)
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path != marker:
            path.unlink()
    marker.unlink()
    folder.rmdir()
