"""Prints JSON, tables and findings. Text from users is never interpreted as markup."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Finding, Verdict, worst_verdict

_EXIT_CODES = {Verdict.FAULTY: 2, Verdict.COULD_NOT_CHECK: 3}


def print_json(report: object) -> None:
    """Print a value as indented JSON."""
    click.echo(msgspec.json.format(msgspec.json.encode(report)))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, has_prose: bool = True
) -> None:
    """Print a table. If its last column is prose, that wraps on a terminal but not in a pipe."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(column, no_wrap=column != columns[-1], overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else one_line(str(cell))) for cell in row))
    console = Console()
    if not (console.is_terminal and has_prose):
        console.width = 1000
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def report_and_exit(findings: Sequence[Finding], as_json: bool, **about: str) -> NoReturn:
    """Print findings, and exit by the worst. `about` names what was checked, as in node="n1"."""
    verdict = worst_verdict(findings)
    if as_json:
        print_json(about | {"verdict": verdict, "checks": [found.as_json() for found in findings]})
    else:
        worst_last = sorted(findings, key=lambda found: found.verdict.severity)
        print_table(["VERDICT", "SUBJECT", "CHECK", "LIMIT", "READING"], _rows(worst_last))
        _print_advice(worst_last)
        click.echo(f"\n{one_line(' '.join(about.values()))}: {verdict.label}")
    exit_with_worst([verdict])


def exit_with_worst(verdicts: Iterable[Verdict]) -> NoReturn:
    """Exit with the code of the worst verdict."""
    worst = max(verdicts, key=lambda verdict: verdict.severity, default=Verdict.HEALTHY)
    sys.exit(_EXIT_CODES.get(worst, 0))


def _rows(findings: Sequence[Finding]) -> Iterator[Sequence[str | None]]:
    """Yield the table's rows. Healthy devices of one kind share a row."""
    groups: dict[object, list[Finding]] = {}
    for found in findings:
        kind = found.subject.partition(" ")[0], found.check, found.limit
        groups.setdefault(kind if found.verdict is Verdict.HEALTHY else found, []).append(found)
    for group in groups.values():
        first = group[0]
        readings = sorted({found.reading for found in group}, key=_leading_number)
        subject = f"{len(group)} {first.subject.split()[0]}s" if len(group) > 1 else first.subject
        reading = " to ".join(dict.fromkeys((readings[0], readings[-1])))
        if first.action.drains and not first.is_fault:
            reading += f"; a fault if it lasts {first.min_duration:g} s"
        yield first.verdict.label, subject, first.check, first.limit or None, reading


def _print_advice(findings: Sequence[Finding]) -> None:
    """Print the advice below the table, where a line to paste is never wrapped."""
    keys_by_advice: dict[str, list[str]] = {}
    for found in findings:
        if found.advice:
            keys_by_advice.setdefault(found.advice, []).append(found.key)
    for advice, keys in keys_by_advice.items():
        click.secho(f"\n{one_line(', '.join(keys))}:", bold=True)
        for line in advice.splitlines():
            click.echo(f"    {one_line(line)}")


def _leading_number(reading: str) -> int:
    return int(match[0]) if (match := re.match(r"\d+", reading)) else 0
