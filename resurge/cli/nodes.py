"""Defines `resurge nodes`, `check`, `evacuate`, `pause` and `unpause`."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress

import click
import msgspec

from requeue.fleet.nodes import NodeSummary, read_nodes, select_nodes
from requeue.ledger.ledger import Ledger, ledger_path
from requeue.reports import nodes as nodes_report
from resurge.cli.main import config_option, interrupt_on_signals, json_option, parse_with
from resurge.cli.output import print_json, report_and_exit
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.hostlist import format_host_list
from slurm_hooks.core.units import parse_duration
from slurm_hooks.health.probes import Reading, collect
from slurm_hooks.node.evaluate import evaluate
from slurm_hooks.node.node_name import with_node_name
from slurm_hooks.node.probe_sets import deep_probes, routine_probes
from slurm_hooks.node.state import NodeState, read_state
from slurm_hooks.slurm import client
from slurm_hooks.slurm.client import Slurm, SlurmError


@click.command()
@click.argument("hosts", metavar="[HOSTLIST]", required=False)
@json_option
@config_option
def nodes(hosts: str | None, as_json: bool) -> None:
    """Show the health of all nodes, or of those in HOSTLIST.

    Equal nodes share a row. Below it are their open faults and warnings, their drift from like
    nodes, and what observe mode would have done in the last 7 days. Tests, failures and lemons come
    from the ledger, which root can read on the controller's host.
    """
    config = load_config()
    ledger = Ledger.if_readable(ledger_path(config.controller))
    summaries = _read_nodes(config, ledger, hosts)
    if ledger:
        nodes_report.add_failures(summaries, ledger)
    if as_json:
        print_json({"nodes": [nodes_report.as_json(summary) for summary in summaries]})
    else:
        click.echo("\n".join([*nodes_report.table(summaries), "", *nodes_report.totals(summaries)]))


def _read_nodes(config: Config, ledger: Ledger | None, hosts: str | None) -> list[NodeSummary]:
    slurm = Slurm(config.slurm)
    if not (known := slurm.visible_nodes()):
        raise ResurgeError("Slurm shows you no nodes, as under PrivateData=nodes; ask an admin")
    return read_nodes(slurm, ledger, config.node, known, select_nodes(known, hosts))


@click.command()
@click.argument("hosts", metavar="[HOSTLIST]", required=False)
@click.option("--deep", is_flag=True, help="Add the long diagnostics. Drain the node first.")
@json_option
@config_option
def check(hosts: str | None, deep: bool, as_json: bool) -> None:
    """Run this node's health checks, and show the results.

    With HOSTLIST, it shows from any host what those nodes' agents found in their latest checks. It
    changes nothing. It exits with 2 if a node is faulty, or else with 3 if something could not be
    checked.
    """
    config = load_config()
    if hosts is not None:
        if deep:
            raise ResurgeError("--deep runs on the node itself; run it there, without a host list")
        summaries = _read_nodes(config, Ledger.if_readable(ledger_path(config.controller)), hosts)
        listed = format_host_list(summary.node for summary in summaries)
        report_and_exit(nodes_report.folded_findings(summaries), as_json, nodes=listed)
    slurm = Slurm(msgspec.structs.replace(config.slurm, timeout=2))
    with suppress(SlurmError):  # it works without Slurm too
        config = with_node_name(config, slurm, "check")
    state = read_state(config.node)
    with suppress(SlurmError):
        state.gpus_in_slurm = state.gpus_in_slurm or slurm.node(config.node.slurm_name).gpus
    lock_dir = config.node.path(config.node.run_dir)
    readings = collect(routine_probes(config, is_quick=False), lock_dir)
    findings = evaluate(config, state, readings)
    if deep:
        findings = evaluate(config, state, readings, list(_deep_checks(config, state)))
    report_and_exit(findings, as_json, node=config.node.slurm_name)


@click.command()
@config_option
def pause() -> None:
    """Stop all draining, remediation and resuming of nodes.

    Until `resurge unpause`, each node only records what it would do. Interrupted jobs are still
    resubmitted.
    """
    slurm = Slurm(load_config().slurm)
    if not client.is_paused(slurm):
        client.pause(slurm)
    click.echo("Paused: no node is drained, remediated or resumed. Jobs are still resubmitted.")


@click.command()
@config_option
def unpause() -> None:
    """End a pause. Faults that are still open then drain their nodes."""
    slurm = Slurm(load_config().slurm)
    if not client.is_paused(slurm):
        click.echo("Resurge was not paused.")
        return
    client.unpause(slurm)
    click.echo("Unpaused: each node acts on its open faults at its next check.")


@click.command()
@click.argument("hostlist")
@click.option(
    "--reason", required=True, metavar="TEXT", help="Why, for sinfo and the jobs' owners."
)
@click.option(
    "--timeout",
    metavar="DURATION",
    callback=parse_with(parse_duration),
    help="Stop watching after this long, such as 30m. Default: when the nodes are empty.",
)
@json_option
@config_option
def evacuate(hostlist: str, reason: str, timeout: float | None, as_json: bool) -> None:
    """Drain nodes for maintenance, and move their jobs.

    It shows progress until the nodes are empty, and exits with 3 if it ends before that. The
    evacuation goes on without it, and it can safely be run again. Only an admin's resume returns
    the nodes.
    """
    from resurge.site.evacuation import Evacuation, progress_lines  # which loads the controller

    shown: set[str] = set()
    interrupt_on_signals()
    evacuation = Evacuation(load_config(), hostlist, reason)
    with suppress(KeyboardInterrupt):
        for status in evacuation.follow(math.inf if timeout is None else timeout):
            lines = progress_lines(status)
            for line in (line for line in lines if line not in shown):
                click.echo(line, err=as_json)
            shown = set(lines)
    if as_json:
        print_json(evacuation.status)
    if evacuation.status.occupied:
        click.echo("The evacuation goes on; run this command again to watch it.", err=True)
    sys.exit(3 if evacuation.status.occupied or evacuation.status.resumed else 0)


def _deep_checks(config: Config, state: NodeState) -> Iterator[Reading]:
    slurm, name = Slurm(config.slurm), config.node.slurm_name
    node = slurm.node(name)
    if not node.out_of_service or slurm.jobs_on(name):
        raise ResurgeError(f"--deep would disturb jobs; drain {name}, and wait until it is empty")
    for probe in deep_probes(config, state.bus_ids):
        click.echo(f"running {probe.subject} {probe.check}, which can take a long time", err=True)
        yield from collect([probe], config.node.path(config.node.run_dir))
