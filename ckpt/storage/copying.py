"""Copies checkpoints into a directory: from the mirror, or from another run for a fork."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from ckpt.storage import directory, layouts
from ckpt.storage.commit import DirectoryWriter, Lease, LeaseHolder, sync
from ckpt.storage.directory import CorruptCheckpoint, Manifest
from ckpt.storage.io import BlockReader, in_threads
from slurm_hooks.core.errors import ResurgeError

# Takes the total bytes to verify, and returns a function to call with each verified block's size.
Progress = Callable[[int], Callable[[int], object]]


def copy_checkpoint(
    writer: DirectoryWriter,
    manifest: Manifest,
    get_file: Callable[[str, Path], object],
    on_progress: Callable[[int], object] | None = None,
) -> Path:
    """Have `get_file` put each file in its place, verify them, and commit. Return the path."""
    path = writer.begin(manifest.label)

    def copy_file(name: str) -> None:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CorruptCheckpoint(f"{name!r} is not a plain file name")
        (folder := (path / name).parent).mkdir(parents=True, exist_ok=True)
        get_file(name, path / name)
        sync(path / name)
        if folder != path:
            sync(folder)

    in_threads(copy_file, manifest.files)
    BlockReader(path, manifest).verify(on_progress)
    writer.publish(path, manifest)
    return path


def link_as_step(
    writer: DirectoryWriter, source: Path, manifest: Manifest, progress: Progress
) -> Path:
    """Make a `step_<n>` of the checkpoint at `source`, with hard links where they work."""

    def link_or_copy(name: str, target: Path) -> None:
        try:
            os.link((source / name).resolve(), target)
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{name} is missing") from None
        except OSError:  # another file system, or another user's file
            shutil.copyfile(source / name, target)

    unnamed = msgspec.structs.replace(manifest, name=None)
    try:
        return copy_checkpoint(writer, unnamed, link_or_copy, progress(manifest.size))
    except BaseException:
        writer.sweep()
        raise


@contextmanager
def sole_writer(root: Path) -> Iterator[DirectoryWriter]:
    """Hold a directory's lease for a command, which belongs to no run and rotates nothing."""
    with closing(Lease(root, LeaseHolder(run="", attempt=None))) as lease:
        yield DirectoryWriter(os.fsencode(root), lease.token, keep=0)


def find_run_directory(path: Path) -> Path:
    """Return `path`, or its subdirectory for the callback that --checkpoints adds."""
    if not directory.is_dir(path):
        raise ResurgeError(f"there is no directory {path}; check the path")
    if directory.is_checkpoint(path):
        raise ResurgeError(f"{path} is one checkpoint; name its run's directory, {path.parent}")
    if directory.is_dir(later := layouts.callback_directory(path, 2)):
        raise ResurgeError(
            f"{path} holds several trainings; name one's directory, such as {later.parent} for "
            f"the first or {later}"
        )
    for place in (path, layouts.callback_directory(path)):
        if any(map(directory.is_committed, directory.checkpoints(place))):
            return place
    raise ResurgeError(
        f"{path} holds no checkpoint of a Checkpointer or a callback; check the path, or move or "
        "copy a script's own checkpoints by hand"
    )


def fork(source: Path, root: Path, progress: Progress) -> tuple[Path, Path, int]:
    """Start a run in `root` from a checkpoint, or a run's newest. Return both, and the step.

    The copy names no run, so the first to resume from it keeps its own id, as any new run does.
    """
    if directory.is_native_dcp(source):
        raise ResurgeError(f"{source} is native DCP's; copy it to {root}/step_<n> by hand")
    if not directory.is_checkpoint(source):
        source = directory.resolve_checkpoint(find_run_directory(source))
    source, root = source.resolve(), root.resolve()
    if root.is_relative_to(source):
        raise ResurgeError(f"{root} is inside the checkpoint; choose a directory of its own")
    _require_no_steps(root)
    if _is_callbacks(source.parent) and not _is_callbacks(root):
        root = layouts.callback_directory(root)
    try:
        manifest = directory.read_manifest(source)
        unowned = msgspec.structs.replace(manifest, run="", array_task=None, attempt=None)
        root.mkdir(parents=True, exist_ok=True)
        with sole_writer(root) as writer:
            _require_no_steps(root)
            return source, link_as_step(writer, source, unowned, progress), manifest.step
    except CorruptCheckpoint as error:
        state = f"is corrupt ({error})" if directory.exists(source) else "has just been deleted"
        raise ResurgeError(f"{source} {state}; fork from another checkpoint") from None


def _is_callbacks(path: Path) -> bool:
    return path == layouts.callback_directory(path.parent)


def _require_no_steps(root: Path) -> None:
    if directory.is_file(root):
        raise ResurgeError(f"{root} is a file; fork into a new directory")
    if directory.steps(root):
        raise ResurgeError(f"{root} holds checkpoints already; fork into a new directory")
