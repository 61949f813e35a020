"""`resurge why`."""

from collections.abc import Iterator
from itertools import groupby

import click

from requeue.ledger.ledger import Ledger, ledger_path
from requeue.reports import why as why_report
from requeue.reports.wording import clock
from resurge.cli.main import config_option, json_option
from resurge.cli.output import print_json, print_table
from resurge.site.files import shipped
from slurm_hooks.core.config import load_config
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.slurm.client import Slurm


@click.command()
@click.argument("name", metavar="JOB|NODE")
@json_option
@config_option
def why(name: str, as_json: bool) -> None:
    """Tell what happened to a run or a node, and why.

    JOB is the id of a run, or of any of its jobs. NODE is a node's name in Slurm.
    """
    config = load_config()
    slurm, ledger = Slurm(config.slurm), Ledger.if_readable(ledger_path(config.controller))
    story = why_report.why(slurm, ledger, config, name)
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
                    clock(e.time),
                    e.node or f"job {e.attempt}".removesuffix(".0"),
                    e.kind.value,
                    e.reason,
                )
                for e in _without_repeated_progress(story.events)
            ],
        )
    if story.runbook:
        click.echo(f"\nRunbook: {story.runbook}")


def _without_repeated_progress(events: list[Event]) -> Iterator[Event]:
    """Of each stretch in which nothing else happened, the last save and the last pace."""
    for is_progress, stretch in groupby(events, lambda e: e.kind in (Kind.SAVED, Kind.PACE)):
        if is_progress:
            yield from sorted({e.kind: e for e in stretch}.values(), key=lambda e: e.time)
        else:
            yield from stretch
