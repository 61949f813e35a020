"""Unpickles parts of a checkpoint through an allow-list, so that no code from it runs."""

import enum
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import torch

from ckpt.storage.file_formats import placeholder_class
from slurm_hooks.core.errors import ResurgeError

_DCP_METADATA = "torch.distributed.checkpoint.metadata"
_ALLOWED = {
    "_io": {"BytesIO"},
    "builtins": {"complex", "frozenset", "set"},
    "collections": {"OrderedDict"},
    "functools": {"partial"},
    "numpy": {"dtype"},
    "torch": {"Size", "device"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
}
# Importing these adds their tensor subclasses to `torch.serialization.get_safe_globals()`.
# Their dataclasses, which hold those tensors' settings, are allowed too.
_REGISTERING_PACKAGES = ("torchao",)
# Newer releases of torchao add this class too, but 0.12 does not.
_UNREGISTERED_CLASSES = {"WeightWithDynamicFloat8CastTensor"}


class NotAllowed(ResurgeError):
    """A checkpoint names a class or a function that is not on the allow-list."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"the checkpoint needs {name[:200]!r}, which could run any code; "
            "if you trust whoever wrote it, pass --trust"
        )


def find_allowed(module: str, name: str) -> Any:
    """Return a class or a function if it is known to be harmless, or raise `NotAllowed`."""
    if stand_in := _STAND_INS.get((module, name)):
        return stand_in
    if module in _ALLOWED or module == _DCP_METADATA:
        found = vars(importlib.import_module(module)).get(name)
        is_metadata = getattr(found, "__module__", None) == _DCP_METADATA
        if name in _ALLOWED.get(module, ()) or is_metadata or isinstance(found, torch.dtype):
            return found
    if (package := module.partition(".")[0]) in _REGISTERING_PACKAGES:
        with suppress(ImportError):
            importlib.import_module(package)
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        is_harmless = is_dataclass(found) or name in _UNREGISTERED_CLASSES
        if isinstance(found, type) and is_harmless and found.__module__ == module:
            return found
    for safe in torch.serialization.get_safe_globals():
        if isinstance(safe, type) and (safe.__module__, safe.__qualname__) == (module, name):
            return safe
    raise NotAllowed(f"{module}.{name}")


def load(file: io.BytesIO) -> Any:
    """Unpickle a value, or raise `NotAllowed`."""
    return _StrictUnpickler(file).load()


def load_with_placeholders(file: io.BytesIO) -> Any:
    """Unpickle a value, with a placeholder for each object that is not allowed."""
    return _LenientUnpickler(file).load()


class _StrictUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return find_allowed(module, name)


class _LenientUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return find_allowed(module, name)
        except NotAllowed:
            return placeholder_class()


def _enum_member(kind: object, name: str) -> object:
    """Stand in for `getattr`, by which Python 3.11 pickles the members of an enum."""
    return kind.__members__[name] if isinstance(kind, enum.EnumMeta) else placeholder_class()


def _load_tensor(file: object, **_: object) -> Any:
    """Stand in for `torch.load`, by which a tensor inside another value is stored."""
    if not isinstance(file, io.BytesIO):
        raise NotAllowed("torch.load")
    return torch.load(file, weights_only=True)


_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("builtins", "getattr"): _enum_member,
    ("torch.serialization", "load"): _load_tensor,
}
