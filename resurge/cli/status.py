"""`resurge status`."""

import click

from requeue.ledger.ledger import Ledger, ledger_path
from requeue.reports import status as status_report
from requeue.reports.wording import clock
from resurge.cli.main import config_option, json_option
from resurge.cli.output import print_json, print_table
from slurm_hooks.core.config import load_config
from slurm_hooks.slurm.client import Slurm


@click.command()
@json_option
@config_option
def status(as_json: bool) -> None:
    """Show your runs, and the nodes that Resurge has drained."""
    config = load_config()
    slurm, ledger = Slurm(config.slurm), Ledger.if_readable(ledger_path(config.controller))
    report = status_report.status(slurm, ledger)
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
        rows = [(node.node, clock(node.since), node.reason) for node in report.drained]
        print_table(["DRAINED NODE", "SINCE", "REASON"], rows)
    else:
        click.echo("Resurge has no node drained.")
    if report.on_probation:
        click.echo(f"On probation: {', '.join(report.on_probation)}")
    if report.paused:
        click.echo("Resurge is paused, until `resurge unpause`.")
