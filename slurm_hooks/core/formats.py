"""Reading stored JSON, all of which carries a version."""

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
