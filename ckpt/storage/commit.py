"""Changing a directory of checkpoints, which only the holder of its lease can do.

Attempts that failed without getting anywhere, counted beside the checkpoints.

A checkpoint can pass every check and still lead to the same failure each time.
"""

import os
import re
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import msgspec

from ckpt.storage import directory, lease
from ckpt.storage.directory import (
    UNFINISHED,
    Checkpoint,
    CorruptCheckpoint,
    Manifest,
    exists,
    is_dir,
    read_manifest,
)
from ckpt.storage.lease import FOLDER
from slurm_hooks.core.log import log

_MARK = re.compile(r"failed\.([0-9]+)\.\w+")
_WENT_BACK = "failed.went-back"


class CrashLoopGuard:
    def __init__(self, directory: Path) -> None:
        self.path = directory / FOLDER

    def count(self) -> int:
        """Several ranks of one attempt may leave a mark. They share the lease's token."""
        return len({path.suffix for path in self._marks()})

    @property
    def went_back(self) -> bool:
        return exists(self.path / _WENT_BACK)

    def note_going_back(self) -> None:
        (self.path / _WENT_BACK).touch()

    def note(self, step: int, token: str) -> None:
        with suppress(OSError):
            (self.path / f"failed.{step}.{token}").touch()

    def forget_before(self, step: float) -> None:
        """A checkpoint past the step of a failure shows that the run has got over it."""
        with suppress(OSError):
            for path, failed_at in self._marks().items():
                if failed_at < step:
                    path.unlink()
            if not self._marks():
                (self.path / _WENT_BACK).unlink(missing_ok=True)

    def _marks(self) -> dict[Path, int]:
        matches = ((path, _MARK.fullmatch(path.name)) for path in self.path.glob("failed.*"))
        return {path: int(match[1]) for path, match in matches if match}


class DirectoryWriter(msgspec.Struct, frozen=True):
    """Plain data, so that the launcher can finish what a dead worker began."""

    place: bytes  # since msgspec refuses text that is not UTF-8
    token: str
    keep: int

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.place))

    def begin(self, label: str) -> Path:
        """Make the folder for a save, and sweep away earlier ones that were cut short."""
        self.sweep()
        same = [entry for entry in directory.entries(self.path) if entry.label == label]
        folder = self.path / (f"{label}.{same[0].revision + 1}" if same else label)
        folder.mkdir()
        self._deliver(folder / UNFINISHED)
        return folder

    def sweep(self) -> None:
        for entry in directory.entries(self.path):
            if directory.is_unfinished(entry):
                self._delete(entry.path)

    def publish(self, folder: Path, contents: Manifest) -> None:
        """Make a checkpoint of `folder`, whose files are on disk."""
        sync(folder)  # or a power cut could keep the manifest and lose what it lists
        self._deliver(folder / directory.MANIFEST, directory.encode_manifest(contents))
        sync(folder)
        sync(self.path)
        with suppress(OSError):  # beside a manifest it means nothing
            (folder / UNFINISHED).unlink()

    def commit(self, folder: Path, contents: Manifest, in_use: Container[Path] = ()) -> Path:
        """Publish a save, and only then drop what it supersedes. Return where it lies now."""
        self.publish(folder, contents)
        try:
            for entry in self._committed():
                if contents.name is None and (entry.step or 0) > contents.step:
                    moved = self.quarantine(entry.path, "abandoned")
                    log.warning("the run has gone back to step %d; see %s", contents.step, moved)
            self.prune(in_use, rotate=contents.name is None)
        except OSError as error:  # the save itself is safe
            log.warning("cannot delete old checkpoints in %s: %s", self.path, error)
        return folder if exists(folder) else self.path / contents.label

    def prune(self, in_use: Container[Path] = (), *, rotate: bool = True) -> None:
        committed = self._committed()
        keep = self.keep if rotate else len(committed)
        for entry in directory.superseded(committed, keep, is_milestone):
            if entry.path not in in_use:
                self._delete(entry.path)
        for entry in self._committed():
            plain = self.path / entry.label
            if entry.path not in in_use and not os.path.lexists(plain):
                entry.path.rename(plain)

    def quarantine(self, folder: Path, reason: str) -> Path:
        """Move a checkpoint out of the way. It is kept for its owner to look at."""
        target = folder.with_name(f"{folder.name}.{reason}")
        while exists(target):
            target = target.with_name(f"{target.name}.again")
        return folder.rename(target)

    def was_rejected(self, entry: Checkpoint) -> bool:
        """Whether the run has gone back from a checkpoint of this step."""
        return any(exists(self.path / f"{entry.label}.{why}") for why in ("suspect", "abandoned"))

    def _committed(self) -> list[Checkpoint]:
        return list(filter(directory.is_committed, directory.entries(self.path)))

    def _deliver(self, target: Path, text: bytes = b"") -> None:
        """The file comes by way of the lease's folder, so without the lease it cannot arrive."""
        with lease.held(self.path, self.token) as folder:
            with (folder / "draft").open("wb") as file:
                file.write(text)
                file.flush()
                if text:
                    os.fsync(file.fileno())
            (folder / "draft").replace(target)

    def _delete(self, folder: Path) -> None:
        """In an order that leaves the folder either whole or marked, whenever we are killed."""
        if folder.is_symlink():  # to another run's checkpoint, which is not ours to delete
            folder.unlink()
            return
        marker = folder / UNFINISHED
        self._deliver(marker)
        (folder / directory.MANIFEST).unlink(missing_ok=True)
        for path in folder.iterdir():
            if is_dir(path) and not path.is_symlink():
                shutil.rmtree(path)
            elif path != marker:
                with suppress(OSError):  # NFS keeps a file that someone has open
                    path.unlink()
        if [path.name for path in folder.iterdir()] == [UNFINISHED]:
            marker.unlink()
            folder.rmdir()


def is_milestone(entry: Checkpoint) -> bool:
    """The checkpoint itself says so, whatever `keep_every` is today."""
    try:
        return read_manifest(entry.path).is_milestone
    except CorruptCheckpoint:
        return False


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
