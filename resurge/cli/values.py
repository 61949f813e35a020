"""How the commands read and complete their values."""

from collections.abc import Callable
from typing import TypeVar

import click

from slurm_hooks.core.errors import ResurgeError

T = TypeVar("T")

# For `shell_complete`, where an argument may be a file's name but is not checked as one.
complete_files = click.Path().shell_complete


def read_with(
    parse: Callable[[str], T],
) -> Callable[[click.Context, click.Parameter, str | None], T | None]:
    """An option's callback. `parse` raises a ValueError that names the remedy."""

    def read(_context: click.Context, option: click.Parameter, text: str | None) -> T | None:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise ResurgeError(f"{option.opts[0]}: {error}") from None

    return read
