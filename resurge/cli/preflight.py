"""Defines `resurge preflight` and `burn-in`."""

import signal
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

from requeue.fleet.node_tests import NodeTestResult
from resurge.cli.main import (
    complete_files,
    config_option,
    interrupt_on_signals,
    json_option,
    parse_with,
)
from resurge.cli.output import exit_with_worst, print_json, print_table, report_and_exit
from resurge.node_tests.burn_in import BurnedInNode, run_burn_in
from resurge.preflight.results import PreflightOptions
from resurge.preflight.run import is_first_task, run_preflight
from slurm_hooks.core.config import load_config
from slurm_hooks.core.findings import Verdict
from slurm_hooks.core.hostlist import format_host_list
from slurm_hooks.core.units import format_duration, parse_duration, parse_speed

_MAX_SECONDS = 3650 * 86400


def _parse_size(text: str) -> float:
    with suppress(ValueError):
        if 1 <= (size := parse_speed(f"{text.strip().upper().removesuffix('B')}B/s", "")) <= 1e16:
            return size
    raise ValueError(f"{text[:40]!r} is not a size; write one such as 700GB or 1.5TiB")


def _parse_seconds(text: str) -> float:
    if (seconds := parse_duration(text)) > _MAX_SECONDS:
        raise ValueError(f"{text[:40]!r} is over ten years")
    return seconds


def _parse_interval(text: str) -> float | None:
    return None if text == "auto" else _parse_seconds(text)


@click.command()
@click.argument("directory", default=".", shell_complete=complete_files)
@click.option(
    "--state-size", "state_bytes", callback=parse_with(_parse_size), metavar="SIZE",
    help="The size of one checkpoint, such as 700GB.",
)  # fmt: skip
@click.option(
    "--every", callback=parse_with(_parse_interval), metavar="DURATION", default="auto",
    help="The time between the run's checkpoints. Default: auto.",
)  # fmt: skip
@click.option(
    "--watchdog", callback=parse_with(_parse_seconds), metavar="DURATION", default="60s",
    help="How long the run takes to notice a hang: --hang-timeout of `resurge run`, or else the "
    "timeout of init_process_group. Default: 60s.",
)  # fmt: skip
@click.option(
    "--duration", callback=parse_with(_parse_seconds), metavar="DURATION",
    help="How long the run will last, such as 30d.",
)  # fmt: skip
@click.option("--no-dcgm", is_flag=True, help="Skip DCGM's diagnostics, which take minutes.")
@click.option(
    "--timeout", callback=parse_with(_parse_seconds), metavar="DURATION", default="2m",
    help="How long each check may take on a node. Default: 2m.",
)  # fmt: skip
@json_option
@config_option
def preflight(no_dcgm: bool, as_json: bool, **flags: Any) -> None:
    """Test every node of this allocation before a big run.

    It tests the GPUs, the network and the storage, and names the nodes to exclude. Outside Slurm it
    tests this machine. DIRECTORY is where the run's checkpoints will go. It exits with 2 if
    something is faulty, or else with 3 if something could not be checked. To test the training
    script itself, use `resurge test-resume`.
    """
    if not is_first_task():
        return
    interrupt_on_signals()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm's signal to save a checkpoint
    options = PreflightOptions(**flags)
    report = run_preflight(options._replace(dcgm_level=0) if no_dcgm else options, load_config())
    if not as_json:
        click.echo("To test the training script itself, run `resurge test-resume SCRIPT`.\n")
    about = {"exclude": report.exclude} if as_json else {}
    report_and_exit(report.findings, as_json, nodes=report.nodes, **about)


@click.command()
@click.argument("hostlist")
@click.option(
    "--duration", callback=parse_with(_parse_seconds), metavar="DURATION", default="30m",
    help="How long to repeat the trials, after DCGM and their first round. Default: 30m.",
)  # fmt: skip
@click.option("--resume", is_flag=True, help="Return the drained nodes that pass, on probation.")
@json_option
@config_option
def burn_in(hostlist: str, duration: float, resume: bool, as_json: bool) -> None:
    """Stress new or repaired nodes before they take jobs.

    Run it as root, on nodes that are drained or idle. No job starts on them meanwhile. It runs
    DCGM's long diagnostics, and then repeats known-answer trials on each GPU and between the nodes.
    It exits with 2 if a node is faulty, or else with 3 if one could not be checked or resumed.
    """
    started = 0.0

    def show(count: int, results: Sequence[NodeTestResult]) -> None:
        nonlocal started
        started = started or time.monotonic()
        left = format_duration(max(0, started + duration - time.monotonic()))
        verdicts = Counter(Verdict(result.info.verdict).label for result in results)
        so_far = ", ".join(f"{number} {verdict}" for verdict, number in verdicts.items())
        click.echo(f"round {count}: {so_far}; {left} left", err=True)

    interrupt_on_signals()
    nodes = run_burn_in(load_config(), hostlist, duration, resume, show)
    if as_json:
        print_json({"nodes": nodes})
    else:
        _print_burn_in(nodes)
    is_stuck = resume and any(node.has_passed and not node.in_service for node in nodes)
    exit_with_worst([*(node.verdict for node in nodes), *[Verdict.COULD_NOT_CHECK] * is_stuck])


def _print_burn_in(nodes: Sequence[BurnedInNode]) -> None:
    alike = defaultdict(list)
    for node in nodes:
        state = "on probation" if node.resumed else "in service" if node.in_service else "drained"
        alike[node.verdict.label, state, node.reason].append(node.node)
    rows = [(format_host_list(names), *row) for row, names in alike.items()]
    print_table(["NODES", "VERDICT", "STATE", "REASON"], rows)
