"""Stores the files of a compile cache in zip archives, from which other nodes copy them.

An archive holds files that the earlier ones lack, under their paths in the cache. It never changes.
"""

import hashlib
import json
import os
import platform
import re
import shutil
import stat
import struct
import sys
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from slurm_hooks.core.files import atomic_path
from slurm_hooks.core.log import log

VERSION = 1
MAX_BYTES = 2 << 30  # before compression
_MAX_ARCHIVES = 256
_FREE_SPACE_FACTOR = 4  # checkpoints and other jobs need the space more
_ABANDONED_SECONDS = 3600
_CHUNK_BYTES = 1 << 20
_TEMPORARY = re.compile(r"\.|tmp\.|locks$|.*\.(lock|tmp|o)$")
# Triton lists a kernel's files by absolute path, and the cache's path may differ on the next node.
_TRITON_GROUP = "__grp__"
_PARTIAL_HEADER = b"gpcWrite"  # GCC replaces it once a precompiled header is complete


class CacheFile(NamedTuple):
    """A file in a node's cache."""

    name: str  # relative to the cache
    size: int
    written_at: float
    used_at: float


def list_files(cache: Path) -> Iterator[CacheFile]:
    """Yield this user's regular files in a cache, without locks and temporary files."""
    for parent, directories, names in os.walk(cache):
        directories[:] = [name for name in directories if not _TEMPORARY.match(name)]
        for path in (Path(parent, name) for name in names if not _TEMPORARY.match(name)):
            with suppress(FileNotFoundError):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
                    name, used_at = path.relative_to(cache), max(status.st_atime, status.st_mtime)
                    yield CacheFile(str(name), status.st_size, status.st_mtime, used_at)


def choose_files(files: Iterable[CacheFile], stored: Set[str], room: int) -> list[CacheFile]:
    """Return the files that are not stored yet and fit in `room` bytes, the last used first."""
    chosen = []
    for file in sorted(files, key=lambda file: -file.used_at):
        if file.name not in stored and file.size <= room:
            chosen.append(file)
            room -= file.size
    return chosen


def is_private(status: os.stat_result) -> bool:
    """Return whether a file is this user's, and nobody else may write to it."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def platform_digest() -> str:
    """Digest what compiled code depends on, and Inductor's keys omit: it uses -march=native."""
    import torch

    cpu = re.search(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())
    software = platform.libc_ver(), sys.implementation.cache_tag, str(torch.__version__)
    facts = platform.machine(), cpu and cpu[0], software
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


class CompileStore:
    """The archives that suit this node, in a directory that all nodes see. Any call may hang."""

    def __init__(self, directory: Path, cache: Path) -> None:
        self._directory, self._cache = directory / f"v{VERSION}-{platform_digest()}", cache
        self._sizes: dict[str, int] = {}  # of the stored files, by name
        self._indexed: set[Path] = set()
        self._fetched: set[Path] = set()

    def fetch(self) -> None:
        """Copy the files that the cache lacks from the new archives."""
        for path in sorted(self._archives() - self._fetched):
            with self._open(path) as archive:
                if archive:
                    self._extract(archive)
            self._fetched.add(path)

    def publish(self, files: Iterable[CacheFile]) -> int:
        """Store those of the files that no archive has, within the limits. Return how many."""
        if not (new := [file for file in files if file.name not in self._sizes]):
            return 0
        for path in (archives := self._archives()) - self._indexed:
            with self._open(path):
                pass
        room = MAX_BYTES - sum(self._sizes.values())
        chosen = choose_files(filter(self._is_complete, new), self._sizes.keys(), room)
        if not chosen or len(archives) >= _MAX_ARCHIVES:
            return 0
        self._directory.parent.mkdir(0o700, exist_ok=True)
        self._directory.mkdir(0o700, exist_ok=True)
        self._remove_abandoned()
        _require_space(self._directory, sum(file.size for file in chosen))
        path = self._directory / f"{time.time_ns():x}-{os.urandom(4).hex()}.zip"
        with _create(path) as output:
            with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for file in chosen:
                    self._add(archive, file.name)
            output.flush()
            os.fsync(output.fileno())
        self._sizes |= {file.name: file.size for file in chosen}
        self._indexed.add(path)
        self._fetched.add(path)
        return len(chosen)

    def _archives(self) -> set[Path]:
        with suppress(FileNotFoundError):
            return {path for path in self._directory.iterdir() if path.suffix == ".zip"}
        return set()

    @contextmanager
    def _open(self, path: Path) -> Iterator[zipfile.ZipFile | None]:
        """Index an archive and yield it, or None if it cannot be used. Delete a damaged one."""
        archive = None
        # The open file is checked, since a colleague may be able to rename a parent directory.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if is_private(os.fstat(file.fileno())):
                try:
                    archive = zipfile.ZipFile(file)
                except zipfile.BadZipFile as error:
                    _discard(path, error)
            else:
                log.warning("ignoring %s, since another user could have written it", path)
            sizes = {info.filename: info.file_size for info in archive.filelist} if archive else {}
            self._indexed.add(path)
            self._sizes |= sizes
            try:
                yield archive
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                self._sizes = {k: size for k, size in self._sizes.items() if k not in sizes}
                _discard(path, error)

    def _extract(self, archive: zipfile.ZipFile) -> None:
        missing = [
            info
            for info in archive.filelist
            if _is_inside(info.filename) and not (self._cache / info.filename).exists()
        ]
        _require_space(self._cache, sum(info.file_size for info in missing))
        for info in sorted(missing, key=lambda info: _TRITON_GROUP in info.filename):
            path = self._cache / info.filename
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.name.startswith(_TRITON_GROUP):
                with archive.open(info) as source, _create(path) as output:
                    shutil.copyfileobj(source, output, _CHUNK_BYTES)
            elif group := _relocate_group(archive.read(info), path.parent):
                with _create(path) as output:
                    output.write(group)

    def _add(self, archive: zipfile.ZipFile, name: str) -> None:
        with (self._cache / name).open("rb") as source, archive.open(name, "w") as output:
            shutil.copyfileobj(source, output, _CHUNK_BYTES)

    def _is_complete(self, file: CacheFile) -> bool:
        """Tell whether a file is whole. Compilers write in place, and may be killed meanwhile."""
        if not file.name.endswith((".so", ".gch")):
            return True  # torch and Triton rename theirs into place
        with (self._cache / file.name).open("rb") as source:
            head = source.read(64)
        if len(head) < 64 or file.name.endswith(".gch"):
            return len(head) == 64 and not head.startswith(_PARTIAL_HEADER)
        # The table of sections comes last in a library.
        magic, table, entry_size, entries = struct.unpack("=4s36xQ10xHH2x", head)
        return bool(magic == b"\x7fELF" and 0 < table + entry_size * entries <= file.size)

    def _remove_abandoned(self) -> None:
        for path in self._directory.glob(".*.zip.*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()


def _relocate_group(content: bytes, directory: Path) -> bytes:
    """Point a Triton group at the files in `directory`. It is empty unless all are there."""
    with suppress(ValueError, LookupError, TypeError):
        group = json.loads(content)
        paths = {name: directory / Path(name).name for name in group["child_paths"]}
        if all(path.exists() for path in paths.values()):
            return json.dumps(group | {"child_paths": paths}, default=str).encode()
    return b""


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


@contextmanager
def _create(path: Path) -> Iterator[IO[bytes]]:
    """Yield a private file, which appears at `path` once it is complete."""
    with atomic_path(path) as temporary:
        descriptor = os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            yield file


def _discard(path: Path, error: Exception) -> None:
    log.warning("deleting %s, which is damaged (%s)", path, error)
    path.unlink(missing_ok=True)


def _require_space(directory: Path, size: int) -> None:
    if shutil.disk_usage(directory).free < size * _FREE_SPACE_FACTOR:
        raise OSError(f"{directory} has too little free space for {size >> 20} MiB")
