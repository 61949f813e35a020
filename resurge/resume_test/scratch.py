"""Keeps a resume test away from the user's files.

The script runs among links to the files of the working directory, so it reads its data as usual.
Before it writes to one, the link is replaced by a copy. A write anywhere else is refused.
"""

import os
import shutil
import sys
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ckpt.storage.directory import RUN_STATE
from slurm_hooks.core.errors import ResurgeError

_MAX_LINKS, _MAX_LINKS_PER_DIRECTORY = 5000, 1000  # beyond these, a directory is linked whole
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Audit events, with the positions of each path and of the descriptor that it is relative to
_CHANGES_OF_NAMES = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}
_CHANGES_OF_FILES = ("os.truncate", "os.chmod", "os.chown", "os.utime")


def link_working_directory(real: Path, root: Path, hidden: Collection[Path]) -> Path:
    """Build a stand-in for `real` under `root`, and return it. Checkpoints are left out of it."""

    def stand_in(path: Path) -> Path:
        return root / path.relative_to("/")

    stand_in(real).mkdir(parents=True)
    for parent in real.parents:  # for paths such as ../data
        for path in _entries(parent, _MAX_LINKS_PER_DIRECTORY):
            with suppress(FileExistsError):
                stand_in(path).symlink_to(path)
    pending, links = deque([(real, _entries(real, None))]), 0
    while pending:
        directory, entries = pending.popleft()
        stand_in(directory).mkdir(exist_ok=True)
        for path in entries:
            if path in hidden or os.path.isdir(path / RUN_STATE):  # noqa: PTH112
                continue
            is_open = links < _MAX_LINKS and not path.name.startswith(".")
            if is_open and os.path.isdir(path):  # noqa: PTH112
                inner = _entries(path, _MAX_LINKS_PER_DIRECTORY + 1)
                if len(inner) <= _MAX_LINKS_PER_DIRECTORY:
                    pending.append((path, inner))
                    links += len(inner) + 1
                    continue
            stand_in(path).symlink_to(path)
    return stand_in(real)


def _entries(directory: Path, limit: int | None) -> list[Path]:
    try:
        with os.scandir(directory) as entries:
            return [Path(entry.path) for entry in islice(entries, limit)]
    except OSError:
        return []


class WriteGuard:
    """Confines the writes of Python code to the scratch folder and to caches."""

    def __init__(self, scratch: Path, real_directory: Path) -> None:
        self._scratch, self._real_directory = scratch, real_directory

    def install(self) -> None:
        """Check every later write of this process and its forks."""
        sys.addaudithook(self._audit)

    def before_write(self, file: object, *, keeps_contents: bool = False) -> None:
        """Make a write to `file` harmless, or raise. What is not a path is open already."""
        if not isinstance(file, str | bytes | os.PathLike):
            return
        given = Path(os.fsdecode(file))
        if given.is_relative_to("/proc") or self._may_write(target := _resolve(given)):
            return
        self._require(link := _resolve(given.parent) / given.name)
        copy = link.with_name(f".copy-{os.getpid()}")
        if keeps_contents and target.is_file():
            shutil.copyfile(target, copy)
            copy.replace(link)
        elif link.is_symlink():
            link.unlink(missing_ok=True)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITING:
            self.before_write(arguments[0], keeps_contents=not arguments[2] & os.O_TRUNC)
        elif event in _CHANGES_OF_FILES:
            self.before_write(arguments[0], keeps_contents=True)
        for name, base in _CHANGES_OF_NAMES.get(event, ()):
            start = f"/proc/self/fd/{arguments[base]}" if arguments[base] >= 0 else ""
            path = Path(start, os.fsdecode(arguments[name]))
            if not (event == "os.mkdir" and path.exists()):
                self._require(_resolve(path.parent) / path.name)

    def _require(self, path: Path) -> None:
        if not self._may_write(path):
            raise ResurgeError(
                f"the script would change {path}, which is outside the test's scratch folder and "
                "may be a real run's; for this test, give it a new relative path, such as out/"
            )

    def _may_write(self, path: Path) -> bool:
        if path.is_relative_to(self._scratch) or "__pycache__" in path.parts:
            return True
        places = (place for place in _shared_places() if path.is_relative_to(place))
        return any(not self._real_directory.is_relative_to(place) for place in places)


def _shared_places() -> list[Path]:
    """Return the devices and caches that libraries write to, and that belong to no run."""
    names = (name for name in os.environ if "CACHE" in name or name in ("HF_HOME", "TORCH_HOME"))
    places = ["/dev", "/proc", *(os.environ[name] for name in names)]
    home = os.path.expanduser("~")  # noqa: PTH111
    places += [f"{home}/{name}" for name in (".cache", ".config", ".triton", ".nv")]
    return [_resolve(Path(place)) for place in places if place.startswith("/")]


def _resolve(path: Path) -> Path:
    return Path(os.path.realpath(path))
