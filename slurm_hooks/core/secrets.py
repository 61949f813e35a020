"""Secrets have files of their own, since every user can read the config."""

import os
from pathlib import Path

from slurm_hooks.core.errors import ResurgeError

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
