"""Touching a folder that may be on a mount that hangs.

Secrets have files of their own, since every user can read the config.

Reading stored JSON, all of which carries a version.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from slurm_hooks.core.errors import ResurgeError

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    version: int


def require_known(found: int, newest: int, what: object) -> None:
    if found > newest:
        raise ResurgeError(f"{what} has format {found}; upgrade Resurge to read it")


def decode_versioned(data: bytes | str, kind: type[T], newest: int, what: object) -> T:
    """Raise ValueError for damage, and ResurgeError for a newer format, which is not damage."""
    try:
        require_known(msgspec.json.decode(data, type=_Versioned).version, newest, what)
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


_MAX_SECRET_BYTES = 1 << 16


def read_secret(path: str, key: str) -> str:
    """`key` is the config's key that names the file."""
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


_IO_TIMEOUT_SECONDS = 3
_io_threads: list[threading.Thread] = []


def with_io_timeout(work: Callable[[], T]) -> T | None:
    """None if it fails with an OSError, takes too long, or an earlier call has yet to return."""
    results: list[T] = []

    def run() -> None:
        with suppress(OSError):
            results.append(work())

    if not any(thread.is_alive() for thread in _io_threads):
        _io_threads[:] = [threading.Thread(target=run, daemon=True)]
        _io_threads[0].start()
        _io_threads[0].join(_IO_TIMEOUT_SECONDS)
    return next(iter(results), None)
