"""A second copy of the checkpoints, in any store that fsspec knows."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpt.storage import directory
from ckpt.storage.commit import DirectoryWriter, is_milestone, sync
from ckpt.storage.directory import (
    Checkpoint,
    CorruptCheckpoint,
    Manifest,
    decode_manifest,
    read_manifest,
)
from ckpt.storage.io import BlockReader, in_threads
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log


class Mirror:
    """As in the directory, a copy exists once its manifest does, and old ones go only then."""

    def __init__(self, url: str) -> None:
        try:
            import fsspec

            self._store, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ResurgeError(
                f"cannot use the mirror: {error}; check its URL, and install fsspec's package "
                "for that store, such as s3fs"
            ) from None
        self._root = self._root.rstrip("/")
        self.name = self._store.unstrip_protocol(self._root)  # the URL may hold a password
        # Held to change the directory, so that nothing is deleted or renamed while it is copied.
        self.lock = threading.Lock()
        self.in_use: set[Path] = set()
        self._wanted: dict[str | None, str] = {}
        self._thread: threading.Thread | None = None

    def checkpoints(self) -> list[Checkpoint]:
        """Their folders are bare names."""
        with self._explained("list"):
            return [
                entry for entry, names in self._listing().items() if directory.MANIFEST in names
            ]

    def fetch(self, entry: Checkpoint, writer: DirectoryWriter) -> Path:
        """Copy a checkpoint into the directory, if it is whole."""
        with self._explained("read"):
            contents = self._manifest(entry)
        log.info("fetching %s from %s", entry.label, self.name)
        folder = writer.begin(entry.label)

        def fetch_file(name: str) -> None:
            if Path(name).name != name:
                raise CorruptCheckpoint(f"{name!r} is not a file of its own")
            try:
                self._store.get_file(self._path(entry.path, name), str(folder / name))
            except FileNotFoundError:
                raise CorruptCheckpoint(f"{name} is missing") from None
            sync(folder / name)

        with self._explained("read"):
            in_threads(fetch_file, contents.files)
        BlockReader(folder, contents).verify()
        writer.publish(folder, contents)
        return folder

    def follow(self, writer: DirectoryWriter, entry: Checkpoint) -> None:
        """Copy it in the background. A step that still waits gives way to a newer one."""
        is_for_good = entry.step is None or is_milestone(entry)
        with self.lock:
            self._wanted[entry.label if is_for_good else None] = entry.label
            if not self._thread:
                self._thread = threading.Thread(target=self._catch_up, args=[writer], daemon=True)
                self._thread.start()

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def _catch_up(self, writer: DirectoryWriter) -> None:
        failed: dict[str | None, str] = {}
        while True:
            with self.lock:
                self.in_use.clear()
                if not self._wanted:
                    self._wanted, self._thread = failed, None
                    return
                queue = next(iter(self._wanted))
                label = self._wanted.pop(queue)
            try:
                with self._explained("write to"):
                    self._copy(label, writer)
            except ResurgeError as error:
                failed[queue] = label
                log.warning("%s is not mirrored, and waits for the next save: %s", label, error)

    def _copy(self, label: str, writer: DirectoryWriter) -> None:
        with self.lock:
            local = [entry for entry in directory.checkpoints(writer.path) if entry.label == label]
            if not local:
                return
            self.in_use.add(source := local[0].path)
        contents, listing = read_manifest(source), self._listing()
        same = [entry for entry in listing if entry.label == label]
        text = (source / directory.MANIFEST).read_bytes()
        if same and directory.MANIFEST in listing[same[0]]:
            copied = self._store.cat_file(self._path(same[0].path, directory.MANIFEST))
            if copied == text:
                return
        # A store may have no rename, so here a revision keeps its suffix.
        target = Path(f"{label}.{same[0].revision + 1}" if same else label)
        self._store.makedirs(self._path(target), exist_ok=True)
        self._store.pipe_file(self._path(target, directory.UNFINISHED), b"")
        in_threads(
            lambda name: self._store.put_file(str(source / name), self._path(target, name)),
            contents.files,
        )
        self._store.pipe_file(self._path(target, directory.MANIFEST), text)
        self._store.rm_file(self._path(target, directory.UNFINISHED))
        self._prune(writer)

    def _prune(self, writer: DirectoryWriter) -> None:
        listing = self._listing()
        newest = max((entry.step or 0 for entry in directory.steps(writer.path)), default=0)
        copies = [entry for entry, names in listing.items() if directory.MANIFEST in names]
        # A later step that the run has not rejected was out of reach at the restore. It stays.
        earlier = [entry for entry in copies if (entry.step or 0) <= newest]
        rejected = [
            entry for entry in copies if entry not in earlier and writer.was_rejected(entry)
        ]
        old = directory.superseded(earlier, writer.keep, self._is_milestone)
        torn = [e for e in listing if e not in copies and directory.UNFINISHED in listing[e]]
        for entry in [*old, *rejected, *torn]:
            self._store.pipe_file(self._path(entry.path, directory.UNFINISHED), b"")
            if entry in copies:
                self._store.rm_file(self._path(entry.path, directory.MANIFEST))
            for name in listing[entry] - {directory.MANIFEST, directory.UNFINISHED}:
                self._store.rm_file(self._path(entry.path, name))
            self._store.rm_file(self._path(entry.path, directory.UNFINISHED))
            if self._store.exists(self._path(entry.path)):
                self._store.rmdir(self._path(entry.path))

    def _manifest(self, entry: Checkpoint) -> Manifest:
        text = self._store.cat_file(self._path(entry.path, directory.MANIFEST))
        return decode_manifest(text, self.name)

    def _is_milestone(self, entry: Checkpoint) -> bool:
        try:
            return self._manifest(entry).is_milestone
        except CorruptCheckpoint:
            return False

    def _listing(self) -> dict[Checkpoint, set[str]]:
        def names(path: str) -> set[str]:
            try:
                return {Path(child).name for child in self._store.ls(path, detail=False)}
            except FileNotFoundError:
                return set()

        found = directory.parse_names(map(Path, names(self._root)))
        return {entry: names(self._path(entry.path)) for entry in found}

    def _path(self, folder: Path, name: str = "") -> str:
        return f"{self._root}/{folder / name}"

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except ResurgeError:
            raise
        except Exception as error:  # each of fsspec's stores has errors of its own
            raise ResurgeError(f"cannot {verb} the mirror {self.name}: {error}") from None
