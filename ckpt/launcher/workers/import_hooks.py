"""Calls a function once a module is imported, without importing it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with that module: now if it is loaded, and else right after its import."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _PostImportFinder(name, callback))


class _PostImportFinder(importlib.abc.MetaPathFinder):
    """Lets the other finders find one module, and wraps the loader that they return."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._is_active = True

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != self._name or not self._is_active:
            return None
        self._is_active = False
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_active = True  # the caller may only be asking whether it exists
        if not (spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self._is_active:
                self._is_active = False
                self._callback(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]
