"""Changing a framework's own objects for a while, where it has no hook."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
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
        if not hasattr(owner, method):
            raise ResurgeError(
                f"this version of {type(owner).__name__} has no {method}(); install the one that "
                "Resurge's [lightning] or [huggingface] extra asks for"
            )
        self.set(owner, **{method: partial(wrapper, getattr(owner, method))})
