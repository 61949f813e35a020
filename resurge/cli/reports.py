"""The commands that say what is happening, and what has happened."""

import time
from collections.abc import Iterator
from itertools import groupby

import click

from requeue.ledger.ledger import Ledger, ledger_path
from requeue.reports import status as status_report
from requeue.reports import why as why_report
from resurge.cli.main import config_option, json_option
from resurge.cli.output import print_json, print_table
from resurge.site.files import shipped
from slurm_hooks.core.config import load_config
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.slurm.client import Slurm


@click.command()
@json_option
@config_option
def status(as_json: bool) -> None:
    """Show your runs, and the nodes that Resurge has drained."""
    report = status_report.status(*_sources())
    if as_json:
        print_json(report)
        return
    if report.runs:
        print_table(
            ["RUN", "JOB", "STATE", "SAVED STEP", "ATTEMPTS", "REASON"],
            [(r.run, r.jobs[-1], r.state, r.step, r.attempts, r.reason) for r in report.runs],
        )
    else:
        click.echo("No runs. Start one with `resurge sbatch`.")
    click.echo()
    if report.drained:
        rows = [(node.node, _clock(node.since), node.reason) for node in report.drained]
        print_table(["DRAINED NODE", "SINCE", "REASON"], rows)
    else:
        click.echo("Resurge has no node drained.")
    if report.on_probation:
        click.echo(f"On probation: {', '.join(report.on_probation)}")
    if report.paused:
        click.echo("Resurge is paused, until `resurge unpause`.")


@click.command()
@click.argument("name", metavar="JOB|NODE")
@json_option
@config_option
def why(name: str, as_json: bool) -> None:
    """Tell what happened to a run or a node, and why."""
    story = why_report.why(*_sources(), load_config(), name)
    if story.runbook:
        story.runbook = str(shipped(f"docs/runbooks/{story.runbook}.md"))
    if as_json:
        print_json(story)
        return
    click.echo(one_line(f"{story.subject}: {story.state} ({story.reason})"))
    if story.events:
        click.echo()
        print_table(
            ["TIME", "WHO", "EVENT", "REASON"],
            [
                (
                    _clock(e.time),
                    e.node or f"job {e.attempt}".removesuffix(".0"),
                    e.kind.value,
                    e.reason,
                )
                for e in _without_repeated_progress(story.events)
            ],
        )
    if story.runbook:
        click.echo(f"\nRunbook: {story.runbook}")


def _sources() -> tuple[Slurm, Ledger | None]:
    config = load_config()
    return Slurm(config.slurm), Ledger.if_readable(ledger_path(config.controller))


def _without_repeated_progress(events: list[Event]) -> Iterator[Event]:
    """Of each stretch in which nothing else happened, the last save and the last pace."""
    for is_progress, stretch in groupby(events, lambda e: e.kind in (Kind.SAVED, Kind.PACE)):
        if is_progress:
            yield from sorted({e.kind: e for e in stretch}.values(), key=lambda e: e.time)
        else:
            yield from stretch


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
