"""The admin's commands about nodes' health."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

import click
import msgspec

from resurge.cli.main import config_option, json_option
from resurge.cli.output import print_json, print_table
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.health.probes import Reading, collect
from slurm_hooks.node.examine import examine
from slurm_hooks.node.plan import deep_probes, routine_probes
from slurm_hooks.node.state import NodeState, read_state
from slurm_hooks.slurm import pause as pausing
from slurm_hooks.slurm.client import Slurm, SlurmError

_EXIT_CODES = {
    Verdict.FAULTY: 2,
    Verdict.COULD_NOT_CHECK: 3,
    Verdict.WARNING: 0,
    Verdict.HEALTHY: 0,
}


class Row(msgspec.Struct):
    subject: str
    check: str
    reading: str
    limit: str
    verdict: Verdict
    action: Action


class Report(msgspec.Struct):
    node: str
    verdict: Verdict
    checks: list[Row]


@click.command()
@click.option("--deep", is_flag=True, help="Add the long diagnostics, on a drained, empty node.")
@json_option
@config_option
def check(deep: bool, as_json: bool) -> None:
    """Show this node's readings, limits and verdicts. It changes nothing.

    Exits with 2 if the node is faulty, and else with 3 if something could not be checked.
    """
    config = load_config()
    folder, state = config.node.path(config.node.run_dir), read_state(config.node)
    with suppress(SlurmError):  # it works without Slurm too
        state.gpus_in_slurm = (
            state.gpus_in_slurm or _slurm(config, 2).node(config.node.slurm_name).gpus
        )
    readings = collect(routine_probes(config, is_quick=False), folder)
    findings = examine(config, state, readings)
    if deep:
        findings = examine(config, state, readings, list(_deep_checks(config, state)))
    verdicts = {finding.verdict for finding in findings}
    verdict = next(verdict for verdict in _EXIT_CODES if verdict in verdicts | {Verdict.HEALTHY})
    if as_json:
        rows = [Row(f.subject, f.check, f.reading, f.limit, f.verdict, f.action) for f in findings]
        print_json(Report(config.node.slurm_name, verdict, rows))
    else:
        print_table(["VERDICT", "SUBJECT", "CHECK", "LIMIT", "READING"], _table(findings))
        click.echo(f"\n{config.node.slurm_name}: {_in_words(verdict)}")
    sys.exit(_EXIT_CODES[verdict])


@click.command()
@config_option
def pause() -> None:
    """Make every node only record what it would do, until `resurge unpause`."""
    slurm = Slurm(load_config().slurm)
    if not pausing.is_paused(slurm):
        pausing.pause(slurm)
    click.echo("Paused: no node is drained, mended or returned. Interrupted jobs still come back.")


@click.command()
@config_option
def unpause() -> None:
    """End a pause. Faults that are still open then drain their nodes."""
    slurm = Slurm(load_config().slurm)
    if not pausing.is_paused(slurm):
        click.echo("Resurge was not paused.")
        return
    pausing.unpause(slurm)
    click.echo("Unpaused: each node acts on its open faults at its next check.")


def _slurm(config: Config, timeout: float) -> Slurm:
    return Slurm(msgspec.structs.replace(config.slurm, timeout=timeout))


def _deep_checks(config: Config, state: NodeState) -> Iterator[Reading]:
    slurm, name = Slurm(config.slurm), config.node.slurm_name
    node = slurm.node(name)
    if not node.out_of_service or slurm.jobs_on(name):
        raise ResurgeError(f"--deep would disturb jobs; drain {name}, and wait until it is empty")
    for probe in deep_probes(config, state.bus_ids):
        click.echo(f"running {probe.subject} {probe.check}, which can take long", err=True)
        yield from collect([probe], config.node.path(config.node.run_dir))


def _table(findings: Sequence[Finding]) -> Iterator[Sequence[str | None]]:
    """Healthy devices of a kind share a row, and the worst rows come last."""
    groups: dict[object, list[Finding]] = {}
    for found in findings:
        kind = found.subject.partition(" ")[0], found.check, found.limit
        groups.setdefault(kind if found.verdict is Verdict.HEALTHY else found, []).append(found)
    for group in sorted(groups.values(), key=lambda g: -list(_EXIT_CODES).index(g[0].verdict)):
        first, readings = group[0], sorted({found.reading for found in group}, key=_by_number)
        subject = f"{len(group)} {first.subject.split()[0]}s" if group[1:] else first.subject
        reading = " to ".join(dict.fromkeys((readings[0], readings[-1])))
        if first.action.drains and not first.is_fault:
            reading += f"; a fault if it lasts {first.patience:g} s"
        yield _in_words(first.verdict), subject, first.check, first.limit or None, reading


def _by_number(reading: str) -> int:
    return int(match[0]) if (match := re.match(r"\d+", reading)) else 0


def _in_words(verdict: Verdict) -> str:
    return verdict.value.replace("_", " ")
