"""Touching a folder that may be on a mount that hangs.

Secrets have files of their own, since every user can read the config.

Reading stored JSON, all of which carries a version.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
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


_MAX_BYTES = 1 << 16


def read_secret(path: str, key: str) -> str:
    """`key` is the config's key that names the file."""
    try:
        with Path(path).open("rb") as file:
            mode, content = os.fstat(file.fileno()).st_mode, file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ResurgeError(f"cannot read {path}: {error.strerror}; check {key}") from None
    if mode & 0o077:
        raise ResurgeError(f"{path} ({key}) is open to other users; run `chmod 600` on it")
    if len(content) > _MAX_BYTES:
        raise ResurgeError(f"{path} is over 64 KiB; check {key}")
    return content.decode("utf-8-sig", errors="replace").strip()


_SECONDS = 3
_threads: list[threading.Thread] = []


def with_io_timeout(work: Callable[[], T]) -> T | None:
    """None if it fails with an OSError, takes too long, or an earlier call has yet to return."""
    results: list[T] = []

    def run() -> None:
        with suppress(OSError):
            results.append(work())

    if not any(thread.is_alive() for thread in _threads):
        _threads[:] = [threading.Thread(target=run, daemon=True)]
        _threads[0].start()
        _threads[0].join(_SECONDS)
    return next(iter(results), None)
