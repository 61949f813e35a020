"""Keeps Inductor's and Triton's caches on the node, and carries them to spares and to later jobs.

The node's cache is Inductor's default directory, so whatever it holds already is still used. Its
files are carried, and not the result of `torch.compiler.save_cache_artifacts`, which has a subset
of them: that lacks the compiled C++ kernels and the precompiled headers.
"""

import fcntl
import functools
import getpass
import os
import re
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckpt.launcher.protocol import RankAssignment, StartWorkers
from ckpt.launcher.workers.compile_store import CompileStore, is_private, list_files
from ckpt.launcher.workers.import_hooks import after_import
from ckpt.runs.record import COMPILE_STORE_VARIABLE
from slurm_hooks.core.log import log

_INDUCTOR_VARIABLE, _TRITON_VARIABLE = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
_PUBLISHERS = 8  # spread over the nodes, since pipeline stages compile different kernels
_POLL_SECONDS = 5
_MAX_SCAN_SECONDS = 60  # between two looks at the cache's files
# With relatime, a read moves a file's access time only once it is a day old.
_RECENT_SECONDS = 24 * 3600
_FETCH_WAIT_SECONDS = 20
_EXIT_WAIT_SECONDS = 5


def secure_node_cache() -> None:
    """Close the cache to other users, or move $TMPDIR if that is too late. Call it before torch.

    Moving the cache alone would not do, since precompiled headers stay under $TMPDIR.
    """
    _has_triton_cache_at_home()  # now, so that no restart waits for that file system
    with suppress(OSError):  # torch will report it, if the script compiles
        if _is_placed() or _claim(cache := _default_directory()):
            return
        prefix = f"resurge-tmp-{os.geteuid()}-"
        own = (path for path in sorted(cache.parent.glob(f"{prefix}*")) if _is_own_directory(path))
        private = str(next(own, None) or tempfile.mkdtemp(prefix=prefix))
        log.warning("another user has written to %s, so TMPDIR is %s instead", cache, private)
        os.environ["TMPDIR"] = tempfile.tempdir = private
        os.environ.pop(_INDUCTOR_VARIABLE, None)
        _claim(_default_directory())


def place_worker_caches() -> None:
    """Set a new worker's variables, so that Triton's cache lies within Inductor's."""
    with suppress(OSError):
        if not _is_placed():  # the warm start has set it, and the script may want to
            os.environ.pop(_INDUCTOR_VARIABLE, None)
    if not (os.environ.get(COMPILE_STORE_VARIABLE) and (cache := _node_cache())):
        return
    # Kernels that Triton has compiled into the home directory would be lost by a move.
    if "TRITON_HOME" not in os.environ and not _has_triton_cache_at_home():
        # Where Inductor would put it, once it had compiled a kernel
        os.environ.setdefault(_TRITON_VARIABLE, str(cache / "triton" / os.environ["LOCAL_RANK"]))


def watch_for_compilation() -> None:
    """When this worker first compiles, tell its launcher, and wait for a new job's fetch."""

    def on_compile(_module: object) -> None:
        with suppress(OSError):
            if cache := _node_cache():
                os.utime(cache)
                if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
                    _await_unlock(cache, _FETCH_WAIT_SECONDS)

    if os.environ.get(COMPILE_STORE_VARIABLE):
        after_import("torch._inductor.compile_fx", on_compile)


def publishing_turn(own: RankAssignment | None, everyone: Sequence[RankAssignment]) -> int | None:
    """Return a launcher's place among the few that store their files, or None if it stores none."""
    if own is None or own.first_local_rank:
        return None
    stride = -(-(everyone[-1].node_rank + 1) // _PUBLISHERS)
    turn, offset = divmod(own.node_rank, stride)
    return None if offset else turn


class CompileCacheSync:
    """Copies between the node's cache and the store, in a thread that no restart waits for."""

    def __init__(self) -> None:
        self._cache, self._created_at = _node_cache(), time.time()
        self._thread: threading.Thread | None = None
        self._wakeup = threading.Event()
        # The main thread sets these, and the other reads them.
        self._generations = 0
        self._turn: int | None = None
        self._is_spare = False
        self._exit_code: int | None = None
        # The other thread owns these.
        self._store: CompileStore | None = None
        self._compiling_since = 0.0
        self._has_warned = False

    def start(self, start: StartWorkers, own: RankAssignment | None) -> None:
        """Take this launcher's part in a new generation. Call it before the workers start."""
        default = os.fsdecode(start.variables.get(COMPILE_STORE_VARIABLE, b""))
        directory = os.environ.get(COMPILE_STORE_VARIABLE, default)
        if not (directory and self._cache):
            return
        self._turn, self._is_spare = publishing_turn(own, start.assignments), own is None
        self._generations += 1
        self._wakeup.set()
        if not self._thread:
            arguments = Path(directory), self._cache, _lock(self._cache)
            self._thread = threading.Thread(
                None, self._run, "resurge-cache", arguments, daemon=True
            )
            self._thread.start()

    def close(self, exit_code: int) -> None:
        """Wait a moment to store the last files or, once the run has finished, to delete them."""
        self._exit_code = exit_code
        self._wakeup.set()
        if self._thread and self._turn == 0 and self._has_compiled():
            self._thread.join(_EXIT_WAIT_SECONDS)

    def _run(self, directory: Path, cache: Path, lock: int | None) -> None:
        fetched_for, next_scan, interval = 0, 0.0, _POLL_SECONDS
        while True:
            self._wakeup.clear()
            generation, exit_code = self._generations, self._exit_code
            try:
                if exit_code is None and (self._is_spare or fetched_for != generation):
                    self._fetch(directory, cache)
                    fetched_for = generation
                is_due = exit_code is not None or time.monotonic() >= next_scan
                if exit_code == 0 and COMPILE_STORE_VARIABLE not in os.environ:
                    if self._turn == 0:
                        shutil.rmtree(directory, ignore_errors=True)
                elif is_due and self._turn is not None and self._has_compiled():
                    next_scan = time.monotonic() + interval
                    interval = min(2 * interval, _MAX_SCAN_SECONDS)
                    self._publish(directory, cache, self._turn)
            except OSError as error:
                if not self._has_warned:
                    log.warning("cannot copy the compile cache, and will try again: %s", error)
                self._has_warned = True
            finally:
                if lock is not None:
                    os.close(lock)
                lock = None
            if exit_code is not None:
                return
            self._wakeup.wait(_MAX_SCAN_SECONDS if self._has_warned else _POLL_SECONDS)

    def _fetch(self, directory: Path, cache: Path) -> None:
        if directory.exists():
            self._open_store(directory, cache).fetch()

    def _publish(self, directory: Path, cache: Path, turn: int) -> None:
        """Store the files in recent use, but leave those with earlier turns the time to do so."""
        self._compiling_since = self._compiling_since or time.time()
        oldest, newest = self._created_at - _RECENT_SECONDS, time.time() - turn * _MAX_SCAN_SECONDS
        if self._compiling_since <= newest:
            files = [f for f in list_files(cache) if f.used_at > oldest and f.written_at <= newest]
            if files:
                self._open_store(directory, cache).publish(files)

    def _open_store(self, directory: Path, cache: Path) -> CompileStore:
        if not _claim(cache):  # a cleaner of /tmp may have removed it since the start
            raise OSError(f"another user has written to {cache}")
        self._store = self._store or CompileStore(directory, cache)
        return self._store

    def _has_compiled(self) -> bool:
        """Tell whether anything has touched the cache, without reading more than its top."""
        with suppress(OSError):
            if cache := self._cache:
                paths = cache, *cache.glob("locks"), *cache.glob("triton/*")
                return any(path.stat().st_mtime > self._created_at for path in paths)
        return False


def _default_directory() -> Path:
    """Return Inductor's default for its cache, which importing torch to ask would create."""
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")


@functools.cache
def _has_triton_cache_at_home() -> bool:
    with suppress(OSError, RuntimeError):
        return (Path.home() / ".triton/cache").is_dir()
    return False


def _is_placed() -> bool:
    """Tell whether the user has chosen the cache's place, by the variable or by a link."""
    default = _default_directory()
    if os.environ.get(_INDUCTOR_VARIABLE, str(default)) != str(default):  # torch sets the default
        return True
    return default.is_symlink() and default.lstat().st_uid in (0, os.geteuid())


def _node_cache() -> Path | None:
    """Return the cache to carry: none if the user has placed it, or others could replace it."""
    with suppress(OSError):
        cache = _default_directory()
        mode = cache.parent.stat().st_mode
        is_replaceable = mode & stat.S_IWOTH and not mode & stat.S_ISVTX
        if _is_own_directory(cache) and not (_is_placed() or is_replaceable):
            return cache
    return None


def _is_own_directory(path: Path) -> bool:
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and is_private(status)


def _claim(cache: Path) -> bool:
    """Create a directory or close it to others, and return whether all in it is this user's."""
    with suppress(FileExistsError):
        cache.mkdir(0o700)
    status = cache.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        return False
    if status.st_mode & 0o077:
        cache.chmod(0o700)
    if not is_private(status) and any(p.lstat().st_uid != status.st_uid for p in cache.rglob("*")):
        cache.chmod(stat.S_IMODE(status.st_mode))  # or the next job would trust it
        return False
    return True


def _lock(cache: Path) -> int | None:
    """Return a descriptor that holds a shared lock on the cache, for which workers wait."""
    descriptor = None
    with suppress(OSError):
        descriptor = os.open(cache, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return descriptor


def _await_unlock(cache: Path, timeout: float) -> None:
    descriptor, deadline = os.open(cache, os.O_RDONLY), time.monotonic() + timeout
    try:
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)
    finally:
        os.close(descriptor)
