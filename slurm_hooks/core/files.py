"""Reading and writing files: versioned JSON, atomic writes, secrets, hung mounts and big logs."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from slurm_hooks.core.errors import ResurgeError

T = TypeVar("T")

_MAX_SECRET_BYTES = 1 << 16
_IO_TIMEOUT_SECONDS = 3
_io_threads: list[threading.Thread] = []
# More than twice as fast as bytes.find, for a short needle that is absent
_memmem = ctypes.CDLL(None).memmem
_memmem.argtypes = [ctypes.c_char_p, ctypes.c_size_t] * 2
_memmem.restype = ctypes.c_void_p


class _Versioned(msgspec.Struct):
    version: int


def require_known_version(found: int, newest: int, what: object) -> None:
    """Raise a ResurgeError if `what` is stored in a format newer than this release's."""
    if found > newest:
        raise ResurgeError(f"{what} has format {found}; upgrade Resurge to read it")


def decode_versioned(data: bytes | str, kind: type[T], newest: int, what: object) -> T:
    """Parse stored JSON. Raise ValueError if it is corrupt, ResurgeError if its format is newer."""
    try:
        require_known_version(msgspec.json.decode(data, type=_Versioned).version, newest, what)
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(error) from None


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def atomic_write(
    path: Path, content: bytes, mode: int | None = 0o644, *, fsync: bool = False
) -> None:
    """Write a file that is never seen half written. A `mode` of None leaves it to the umask."""
    with atomic_path(path) as temporary:
        descriptor = os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode or 0o666)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            if fsync:
                file.flush()
                os.fsync(descriptor)
        if mode and mode & 0o077:  # which the umask may have taken away
            temporary.chmod(mode)


def read_secret(path: str, key: str) -> str:
    """Read the file that the config's `key` names. The config itself is readable by all."""
    try:
        with Path(path).open("rb") as file:
            mode, content = os.fstat(file.fileno()).st_mode, file.read(_MAX_SECRET_BYTES + 1)
    except OSError as error:
        raise ResurgeError(f"cannot read {path}: {error.strerror}; check {key}") from None
    if mode & 0o077:
        raise ResurgeError(f"{path} ({key}) is open to other users; run `chmod 600` on it")
    if len(content) > _MAX_SECRET_BYTES:
        raise ResurgeError(f"{path} is over 64 KiB; check {key}")
    return content.decode("utf-8-sig", errors="replace").strip()


def with_io_timeout(work: Callable[[], T]) -> T | None:
    """Run I/O that may hang. None if it raises OSError or times out, or an earlier call hangs."""
    results: list[T] = []

    def run() -> None:
        with suppress(OSError):
            results.append(work())

    if not any(thread.is_alive() for thread in _io_threads):
        _io_threads[:] = [threading.Thread(target=run, daemon=True)]
        _io_threads[0].start()
        _io_threads[0].join(_IO_TIMEOUT_SECONDS)
    return next(iter(results), None)


def find_matching_lines(text: bytes, needles: Iterable[bytes]) -> list[tuple[int, int]]:
    """Return the start and end of each line with a needle in it. `text` ends with a newline."""
    found = set()
    for needle in (needle for needle in needles if _memmem(text, len(text), needle, len(needle))):
        end = 0
        while (at := text.find(needle, end)) >= 0:
            end = text.index(b"\n", at)
            found.add((text.rfind(b"\n", 0, at) + 1, end))
    return sorted(found)
