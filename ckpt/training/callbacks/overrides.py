"""Temporary changes to a framework's objects, and checks that its release allows them."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

from slurm_hooks.core.errors import ResurgeError


class Overrides(ExitStack):
    """They last until it is closed, and touch no class."""

    def set(self, owner: object, **attributes: object) -> None:
        own = vars(owner)
        for name, value in attributes.items():
            if name in own:
                self.callback(own.update, {name: own[name]})
            else:
                self.callback(own.pop, name)
            own[name] = value

    def wrap(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        """The wrapper's first argument is the method itself."""
        require_attributes(owner, method)
        self.set(owner, **{method: partial(wrapper, getattr(owner, method))})


def require_release(package: str, oldest: str) -> None:
    """Refuse an imported package that is older than `oldest`. Its pre-releases are accepted."""
    installed = sys.modules[package].__version__
    if _numbers(installed) < _numbers(oldest):
        raise ResurgeError(
            f"{package} {installed} is too old for Resurge's callback; install {oldest} or newer"
        )


def require_attributes(owner: object, *paths: str) -> None:
    """Refuse a release of the framework in which `owner` lacks one of these dotted names."""
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            name = getattr(owner, "__name__", type(owner).__name__)
            raise ResurgeError(
                f"this version of {name} has no {path}, which Resurge's callback needs; install "
                "a release that is listed in Resurge's docs/frameworks.md"
            ) from None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
