"""Defines `resurge explain`."""

import zlib
from typing import Any

import click

from ckpt.diagnosis import explain as explaining
from ckpt.diagnosis.explain import find_lines
from ckpt.runs.job_context import config_or_defaults
from resurge.cli.main import complete_files, config_option, json_option
from resurge.cli.output import print_json
from slurm_hooks.core.errors import ResurgeError


@click.command()
@click.argument("file", shell_complete=complete_files)
@json_option
@config_option
def explain(file: str, as_json: bool) -> None:
    """Find the cause of a failure in a log.

    FILE is any job's log or a kernel log, of any size and encoding, gzipped or not. Give - for
    standard input.
    """
    kernel = config_or_defaults().kernel
    try:
        source: Any = click.open_file(file, "rb")
        with source:
            found = explaining.explain(find_lines(explaining.KEYWORDS, source), kernel)
    except (OSError, EOFError, zlib.error) as error:
        problem = getattr(error, "strerror", None) or error
        raise ResurgeError(f"cannot read {file!r}: {problem}; name a job's log file") from None
    if as_json:
        print_json(found)
        return
    rank = "" if found.rank is None else f", first on rank {found.rank}"
    click.echo(f"cause: {found.cause.value}{rank}")
    for line in found.lines:
        click.echo(f"  line {line.number}: {line.text}")
    click.echo(found.advice)
