"""Keeps a resume test away from the user's files.

The script runs among links to the files of the working directory, so it reads its data as usual.
Before it writes to one, the link is replaced by a copy. A write anywhere else is refused.
"""

import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial, wraps
from itertools import islice, takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from xxhash import xxh3_64_hexdigest

from ckpt.launcher.workers.import_hooks import after_import
from slurm_hooks.core.errors import ResurgeError

FILES = "files"  # the root of the stand-ins, in the scratch folder
_ABSOLUTE_PATH = re.compile(r"(?P<flag>[-+\w.]+=)?(?P<path>/(?!dev/|proc/|sys/).*)")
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
_CHANGES_OF_FILES = ("os.truncate", "os.chmod", "os.chown", "os.utime", "sqlite3.connect")


class LinkTree:
    """Builds stand-ins for real paths under `root`, as directories that hold links to the files."""

    def __init__(self, root: Path, hidden: Collection[Path]) -> None:
        self._root, self._hidden = root, {Path(os.path.normpath(path)) for path in hidden}

    def add_working_directory(self, real: Path) -> Path:
        """Return the stand-in for a directory, however many entries it has."""
        self._open_parents(real)
        self._open_below(self._open(real, _entries(real, None)))
        return self._stand_in(real)

    def add_argument(self, argument: str) -> str:
        """Return one of the script's arguments, with a stand-in for an absolute path in it."""
        if not (match := _ABSOLUTE_PATH.fullmatch(argument)):
            return argument
        real = Path(match["path"])
        is_path = len(real.parts) > 2 and ".." not in real.parts and _is_directory(real.parents[-2])
        if not is_path or len(_entries(real.parent)) > _MAX_LINKS_PER_DIRECTORY:
            return argument
        self._open_parents(real)
        self._open_below([real])
        return f"{match['flag'] or ''}{self._root}{match['path']}"

    def _stand_in(self, real: Path) -> Path:
        return self._root / real.relative_to("/")

    def _open_parents(self, real: Path) -> None:
        """Open each, since a script may also read a path such as ../data."""
        for parent in takewhile(_is_directory, reversed(real.parents)):
            self._open(parent, [] if self._is_hidden(parent) else _entries(parent))

    def _open_below(self, paths: list[Path]) -> None:
        """Open directories, the nearest first, so that what native code adds to them is ours."""
        pending, links = deque(paths), 0
        while pending and links < _MAX_LINKS:
            path = pending.popleft()
            if path.name.startswith(".") or self._is_hidden(path) or not _is_directory(path):
                continue
            if len(entries := _entries(path)) <= _MAX_LINKS_PER_DIRECTORY:
                pending += self._open(path, entries)
                links += len(entries)

    def _open(self, directory: Path, entries: list[Path]) -> list[Path]:
        """Replace the link to a directory by links to its entries. Its parent must be open."""
        if (stand_in := self._stand_in(directory)).is_symlink():
            stand_in.unlink()
        stand_in.mkdir(exist_ok=True)
        for path in entries:
            if path not in self._hidden:
                with suppress(FileExistsError):
                    self._stand_in(path).symlink_to(path)
        return entries

    def _is_hidden(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._hidden))


def checkpoint_directory(given: str, scratch: Path) -> str:
    """Return where a Checkpointer or a callback saves: as given, if that is new and is ours."""
    path, files = _resolve(Path(given)), scratch / FILES
    is_real = path.is_relative_to(files) and os.path.lexists("/" / path.relative_to(files))
    if path.is_relative_to(scratch) and not is_real:
        return given
    return f"{scratch}/checkpoints-{xxh3_64_hexdigest(os.fsencode(path))}"


def _is_directory(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises without permission)


def _entries(directory: Path, limit: int | None = _MAX_LINKS_PER_DIRECTORY + 1) -> list[Path]:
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
        # These open their files in native code, which raises no audit event.
        after_import("torch", partial(self._guard_writer, "save", "f"))
        after_import("safetensors.torch", partial(self._guard_writer, "save_file", "filename"))

    def _guard_writer(self, name: str, keyword: str, module: ModuleType) -> None:
        def check(*arguments: Any, **options: Any) -> None:
            self._before_write(arguments[1] if len(arguments) > 1 else options.get(keyword))

        call_before(module, name, check)

    def _before_write(self, file: object, *, keeps_contents: bool = False) -> None:
        """Make a write to `file` harmless, or raise. What is not a path is open already."""
        if not isinstance(file, str | bytes | os.PathLike):
            return
        given = Path(os.fsdecode(file))
        if given.is_relative_to("/proc") or self._may_write(target := _resolve(given)):
            return
        self._require(link := _resolve(given.parent) / given.name)
        copy = link.with_name(f".copy-{os.getpid()}")
        if keeps_contents and target.is_file():
            shutil.copyfile(target, copy)  # not in place, as another rank may do the same
            copy.replace(link)
        elif link.is_symlink():
            link.unlink(missing_ok=True)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITING:
            self._before_write(arguments[0], keeps_contents=not arguments[2] & os.O_TRUNC)
        elif event in _CHANGES_OF_FILES:
            self._before_write(arguments[0], keeps_contents=True)
        for name, base in _CHANGES_OF_NAMES.get(event, ()):
            start = f"/proc/self/fd/{arguments[base]}" if arguments[base] >= 0 else ""
            path = Path(start, os.fsdecode(arguments[name]))
            if not (event == "os.mkdir" and path.exists()):
                self._require(_resolve(path.parent) / path.name)

    def _require(self, path: Path) -> None:
        if not self._may_write(path):
            raise ResurgeError(
                f"the script would change {path}, which is outside the test's scratch folder and "
                "may be a real run's; have it write to a new relative path, such as out/"
            )

    def _may_write(self, path: Path) -> bool:
        if path.is_relative_to(self._scratch) or "__pycache__" in path.parts:
            return True
        places = (place for place in _shared_places() if path.is_relative_to(place))
        return any(not self._real_directory.is_relative_to(place) for place in places)


def call_before(owner: object, name: str, hook: Callable[..., None]) -> None:
    """Replace a function or a method by one that first passes its arguments to `hook`."""
    original = getattr(owner, name)

    @wraps(original)
    def hooked(*arguments: Any, **options: Any) -> Any:
        hook(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, hooked)


def _shared_places() -> list[Path]:
    """Return the devices and caches that libraries write to, and that belong to no run."""
    names = (name for name in os.environ if "CACHE" in name or name in ("HF_HOME", "TORCH_HOME"))
    places = ["/dev", "/proc", *(os.environ[name] for name in names)]
    home = os.path.expanduser("~")  # noqa: PTH111
    places += [f"{home}/{name}" for name in (".cache", ".config", ".triton", ".nv")]
    return [_resolve(Path(place)) for place in places if place.startswith("/")]


def _resolve(path: Path) -> Path:
    return Path(os.path.realpath(path))
