"""How reports look. Users' text is never taken for markup."""

from collections.abc import Iterable, Sequence

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from slurm_hooks.core.events import one_line


def print_json(report: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(report)))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The last column is prose, and wraps on a terminal but not in a pipe."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(column, no_wrap=column != columns[-1], overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else one_line(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))
