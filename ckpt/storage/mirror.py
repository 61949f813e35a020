"""Keeps a second copy of the checkpoints in any store that fsspec supports, such as S3."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpt.storage import directory, rollbacks
from ckpt.storage.commit import DirectoryWriter
from ckpt.storage.copying import copy_checkpoint
from ckpt.storage.directory import MANIFEST, UNFINISHED, Checkpoint, CorruptCheckpoint, Manifest
from ckpt.storage.io import in_threads
from ckpt.storage.rollbacks import AbandonedSteps
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log

_ABANDONED_MANIFEST = f"{MANIFEST}.abandoned"


class Mirror:
    """Uploads checkpoints in a thread of its own, and fetches them back. Rank 0 drives it.

    As in the directory, a copy exists once its manifest does, and old ones are deleted only then.
    """

    def __init__(self, url: str) -> None:
        try:
            import fsspec

            self._fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ResurgeError(
                f"cannot use the mirror: {error}; check its URL, and install fsspec's package "
                "for that store, such as s3fs"
            ) from None
        self._root = self._root.rstrip("/")
        self.name = self._fs.unstrip_protocol(self._root)  # the URL may hold a password
        # Held to change the directory, so that nothing is deleted or renamed during its upload.
        self.lock = threading.Lock()
        self.in_use: set[Path] = set()
        # The labels to upload. Rotated steps share the key None, so a newer one replaces an older.
        self._pending: dict[str | None, str] = {}
        self._thread: threading.Thread | None = None
        # A job of several nodes replaces this with a function that shares the work.
        self.upload: Callable[[Path, Path, Sequence[str]], None] = self.upload_files

    def checkpoints(self, root: Path) -> list[Checkpoint]:
        """Return the complete copies that the run in `root` has not gone back from.

        Their paths are relative to the mirror.
        """
        steps = AbandonedSteps(root)
        with self._translate_errors("list"):
            copies = [entry for entry, names in self._listing().items() if MANIFEST in names]
        return [entry for entry in copies if not self._is_abandoned(entry, steps)]

    def fetch(self, entry: Checkpoint, writer: DirectoryWriter) -> Path:
        """Download a copy into the directory, verify it, and return its local path."""
        manifest = self.manifest(entry.path)
        log.info("fetching %s from %s", entry.label, self.name)

        def download(name: str, target: Path) -> None:
            with self._translate_errors("read"):
                try:
                    self._fs.get_file(self._url(entry.path, name), str(target))
                except FileNotFoundError:
                    raise CorruptCheckpoint(f"{name} is missing") from None

        return copy_checkpoint(writer, manifest, download)

    def manifest(self, checkpoint: Path) -> Manifest:
        """Return a copy's manifest."""
        with self._translate_errors("read"):
            return directory.decode_manifest(self._manifest_text(checkpoint), self.name)

    def enqueue(self, writer: DirectoryWriter, entry: Checkpoint) -> None:
        """Upload a checkpoint in the background."""
        is_permanent = entry.step is None or directory.is_milestone(entry)
        with self.lock:
            self._pending[entry.label if is_permanent else None] = entry.label
            if not self._thread:
                self._thread = threading.Thread(target=self._upload_all, args=[writer], daemon=True)
                self._thread.start()

    def wait(self) -> None:
        """Block until every pending upload has finished or failed."""
        if thread := self._thread:
            thread.join()

    def upload_files(self, source: Path, target: Path, names: Sequence[str]) -> None:
        """Upload some of a checkpoint's files."""
        for folder in {(target / name).parent for name in names} - {target}:
            self._make_folder(folder)
        in_threads(lambda n: self._fs.put_file(str(source / n), self._url(target, n)), names)

    def _make_folder(self, path: Path) -> None:
        with suppress(PermissionError):  # s3fs tries to create a bucket that it may not inspect
            self._fs.makedirs(self._url(path), exist_ok=True)

    def _upload_all(self, writer: DirectoryWriter) -> None:
        failed: dict[str | None, str] = {}
        while True:
            with self.lock:
                self.in_use.clear()
                if not self._pending:
                    self._pending, self._thread = failed, None
                    return
                key = next(iter(self._pending))
                label = self._pending.pop(key)
            try:
                with self._translate_errors("write to"):
                    self._copy(label, writer)
            except ResurgeError as error:
                failed[key] = label
                log.warning("%s is not mirrored; trying again at the next save: %s", label, error)

    def _copy(self, label: str, writer: DirectoryWriter) -> None:
        with self.lock:
            local = [entry for entry in directory.checkpoints(writer.path) if entry.label == label]
            if not local:
                return
            self.in_use.add(source := local[0].path)
        manifest, listing = directory.read_manifest(source), self._listing()
        same = next((entry for entry in listing if entry.label == label), None)
        text = (source / MANIFEST).read_bytes()
        if same and MANIFEST in listing[same] and self._manifest_text(same.path) == text:
            if rollbacks.read_log(writer.path):  # now, in case the directory is lost before a save
                self._prune(writer)
            return
        # A store may have no rename, so here a revision keeps its suffix.
        target = Path(f"{label}.{same.revision + 1}" if same else label)
        self._make_folder(target)
        self._fs.pipe_file(self._url(target, UNFINISHED), b"")
        self.upload(source, target, list(manifest.files))
        self._fs.pipe_file(self._url(target, MANIFEST), text)
        self._fs.rm_file(self._url(target, UNFINISHED))
        self._prune(writer)

    def _prune(self, writer: DirectoryWriter) -> None:
        listing, steps = self._listing(), AbandonedSteps(writer.path)
        local = {entry.step or 0 for entry in directory.steps(writer.path)}
        copies = [entry for entry, names in listing.items() if MANIFEST in names]
        abandoned = [e for e in copies if e.step not in local and self._is_abandoned(e, steps)]
        rejected = [e for e in abandoned if e.step in steps.quarantined]
        for entry in (e for e in abandoned if e not in rejected):  # there is no other copy of it
            text = self._manifest_text(entry.path)
            self._fs.pipe_file(self._url(entry.path, _ABANDONED_MANIFEST), text)
            self._fs.rm_file(self._url(entry.path, MANIFEST))
        # A later step that the run has not abandoned was out of reach at the restore. It stays.
        newest = max(local, default=0)
        earlier = [e for e in copies if (e.step or 0) <= newest and e not in abandoned]
        old = directory.superseded(earlier, writer.keep, self.manifest)
        torn = [e for e in listing if e not in copies and UNFINISHED in listing[e]]
        for entry in [*old, *rejected, *torn]:
            self._fs.pipe_file(self._url(entry.path, UNFINISHED), b"")
            if entry in copies:
                self._fs.rm_file(self._url(entry.path, MANIFEST))
            for name in [*listing[entry] - {MANIFEST, UNFINISHED}, UNFINISHED]:
                if name.startswith(directory.RANKS_FOLDER):
                    self._fs.rm(self._url(entry.path, name), recursive=True)
                else:
                    self._fs.rm_file(self._url(entry.path, name))
            if self._fs.exists(self._url(entry.path)):
                self._fs.rmdir(self._url(entry.path))

    def _is_abandoned(self, entry: Checkpoint, steps: AbandonedSteps) -> bool:
        return steps.includes(entry.step or 0, lambda: self.manifest(entry.path).time)

    def _manifest_text(self, checkpoint: Path) -> bytes:
        return bytes(self._fs.cat_file(self._url(checkpoint, MANIFEST)))

    def _listing(self) -> dict[Checkpoint, set[str]]:
        def names(url: str) -> set[str]:
            try:
                return {Path(child).name for child in self._fs.ls(url, detail=False)}
            except FileNotFoundError:
                return set()

        found = directory.parse_names(map(Path, names(self._root)))
        return {entry: names(self._url(entry.path)) for entry in found}

    def _url(self, checkpoint: Path, name: str = "") -> str:
        return f"{self._root}/{checkpoint / name}"

    @contextmanager
    def _translate_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except ResurgeError:
            raise
        except Exception as error:  # each of fsspec's stores has errors of its own
            raise ResurgeError(f"cannot {verb} the mirror {self.name}: {error}") from None
