"""`resurge report`."""

import gc
from pathlib import Path

import click
import msgspec

from requeue.ledger.ledger import Ledger, ledger_path
from requeue.reports import page, sources, wording
from requeue.reports.figures import Report
from requeue.reports.report import make_report
from resurge.cli.main import config_option, json_option
from resurge.cli.output import print_json, print_table
from resurge.cli.values import read_with
from slurm_hooks.core.config import load_config
from slurm_hooks.core.config_values import parse_value
from slurm_hooks.core.durations import parse_duration
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.sections import Price
from slurm_hooks.slurm.client import Slurm

_LONGEST_PERIOD = 20 * 365 * 86400


def _price(text: str) -> float:
    price: float = parse_value(Price, text, "a GPU-hour's price")
    return price


@click.command()
@click.argument("job", required=False)
@click.option("--user", metavar="NAME", help="Only this user's runs.")
@click.option(
    "--since",
    metavar="DURATION",
    callback=read_with(parse_duration),
    help="How far back to look. Default: 7d.",
)
@click.option(
    "--price",
    metavar="PRICE",
    callback=read_with(_price),
    help="A GPU-hour's price. Default: report.price_per_gpu_hour.",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the report to FILE, as a web page.",
)
@json_option
@config_option
def report(
    job: str | None,
    user: str | None,
    since: float | None,
    price: float | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Show what failures have cost one run, a user or the cluster.

    JOB is the id of a run, or of any of its jobs. Without it, root on the controller's host gets
    the cluster's report, and anyone else that of their own runs.
    """
    if job and (user or since):
        raise ResurgeError("a run's report covers that whole run; leave out --user and --since")
    gc.disable()  # a year's events make millions of objects, and no garbage
    config = load_config()
    if price is not None:
        rules = msgspec.structs.replace(config.report, price_per_gpu_hour=price)
        config = msgspec.structs.replace(config, report=rules)
    slurm, ledger = Slurm(config.slurm), Ledger.if_readable(ledger_path(config.controller))
    seconds = min(since or 7 * 86400, _LONGEST_PERIOD)
    subject, period = (
        sources.period_of_run(slurm, ledger, job)
        if job
        else sources.period_of_all(slurm, ledger, user, seconds)
    )
    figures = make_report(subject, period, config)
    if html:
        try:
            html.write_text(page.render(figures), encoding="utf-8")
        except OSError as error:
            raise ResurgeError(
                f"cannot write {html}: {error.strerror}; name another file"
            ) from None
        click.echo(f"Wrote {html}", err=True)
    if as_json:
        print_json(figures)
    elif not html:
        _print(figures)


def _print(report: Report) -> None:
    click.echo(one_line(f"Resurge: {report.subject}"))
    click.echo("\n".join([wording.heading(report), "", *wording.summary(report)]))
    for table in wording.tables(report).values():
        if table.rows or table.if_empty:
            click.secho(f"\n{table.title}", bold=True)
        if table.rows:
            print_table([column.upper() for column in table.columns], table.rows)
        elif table.if_empty:
            click.echo(table.if_empty)
