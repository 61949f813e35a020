"""Defines `resurge demo`, `drill` and `sandbox`."""

import shlex
import sys
from functools import cache, partial
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from resurge.cli.main import config_option, interrupt_on_signals, json_option, parse_with
from resurge.cli.output import print_json, print_table
from resurge.sandbox import faults
from resurge.sandbox.cluster import Sandbox
from resurge.sandbox.demo import STEPS, DemoResult, run_demo
from resurge.sandbox.hardware import BUSES
from resurge.site.drill import Drill
from resurge.site.run_watcher import Milestone
from slurm_hooks.core.config import load_config
from slurm_hooks.core.events import one_line
from slurm_hooks.core.units import parse_duration

_DIR = click.argument("root", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))


@click.command()
@json_option
def demo(as_json: bool) -> None:
    """Watch a training run survive a dead GPU and a preemption.

    It runs on a private Slurm cluster on this machine, and needs no GPU. It exits with 0 only if
    the final weights are identical to those of an uninterrupted run.
    """
    interrupt_on_signals()
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar_of = cache(partial(progress.add_task, total=STEPS))
        result = run_demo(
            partial(_print_milestone, progress.console),
            lambda label, step: progress.update(bar_of(label), completed=step),
        )
    if as_json:
        print_json(result)
    else:
        _print_result(result)
    sys.exit(0 if result.identical else 1)


@click.command()
@click.argument("node")
@click.argument("sbatch_options", nargs=-1, metavar="[-- SBATCH_OPTIONS]")
@click.option(
    "--timeout",
    metavar="DURATION",
    callback=parse_with(parse_duration),
    default="3m",
    help="How long each stage may take. Default: 3m.",
)
@json_option
@config_option
def drill(node: str, sbatch_options: tuple[str, ...], timeout: float, as_json: bool) -> None:
    """Inject a fault on an idle node, and time the recovery.

    It starts a job of its own on NODE, drains the node, even in observe mode, and resumes it
    afterwards. Run it as root or as a Slurm admin, from a directory that the nodes and the
    controller share.
    """
    interrupt_on_signals()
    show = partial(_print_milestone, Console(stderr=True))
    result = Drill(load_config(), node, timeout, show).run(sbatch_options)
    if as_json:
        print_json(result)
    else:
        click.echo(
            f"\nThe drill has passed: {node} was drained after {result.drain_seconds:.1f} s, "
            f"and its job ran on another node after {result.recovery_seconds:.1f} s."
        )


def _print_milestone(console: Console, milestone: Milestone) -> None:
    style = "bold red" if milestone.what.startswith(("FAULT", "PREEMPTION")) else ""
    time = f"{milestone.seconds:6.1f} s  "
    console.print(Text.assemble((time, "dim"), (one_line(milestone.what), style)), soft_wrap=True)


def _print_result(result: DemoResult) -> None:
    click.echo()
    print_table(["TIME", "TIMELINE"], [(f"{m.seconds:.1f} s", m.what) for m in result.timeline])
    verdict = "IDENTICAL to" if result.identical else "DIFFERENT from"
    click.echo(f"""
Jobs:      {" -> ".join(map(str, result.jobs))}
Drained:   {", ".join(result.drained)}
Recovery:  {result.recovery_seconds:.1f} s from the XID to the next finished step
Redone:    {result.steps_lost_to_fault} steps after the fault, \
{result.steps_lost_to_preemption} after the preemption
Weights:   {verdict} the uninterrupted run's \
(SHA-256 {result.weights_sha256[:12]} and {result.reference_sha256[:12]})
Report:    {result.report}""")


@click.group()
def sandbox() -> None:
    """Run a private Slurm cluster with simulated GPUs."""


@sandbox.command()
@_DIR
@click.option("--bare", is_flag=True, help="Start only Slurm: no hooks, agents or controller.")
@click.option(
    "--idle-tests", is_flag=True, help="Test each idle node once a minute. Needs PyTorch."
)
def up(root: Path, bare: bool, idle_tests: bool) -> None:
    """Start a four-node cluster in DIR."""
    sections = {"node_tests": {"when_idle": True}} if idle_tests else {}
    Sandbox(root).up(bare=bare, **sections)
    click.echo(
        f"n1 to n4 are up, with {len(BUSES)} simulated GPUs each. Partition urgent preempts main."
    )
    click.echo(f"To use them:  . {shlex.quote(str(root.absolute() / 'env'))}")


@sandbox.command()
@_DIR
def down(root: Path) -> None:
    """Stop every process of the sandbox. Its logs are kept."""
    Sandbox(root).down()
    click.echo("The sandbox is down.")


@sandbox.command(epilog=f"FAULT is {faults.FAULTS}.")
@_DIR
@click.argument("node")
@click.argument("fault")
@click.option(
    "--gpu",
    type=click.IntRange(0, len(BUSES) - 1),
    default=0,
    metavar="N",
    help="The GPU to break. Default: 0.",
)
@click.option("--lasting", is_flag=True, help="Keep the GPU's fault after resets and reboots.")
def inject(root: Path, node: str, fault: str, gpu: int, lasting: bool) -> None:
    """Break a node with a fault, such as xid:79."""
    click.echo(faults.inject(Sandbox(root), node, fault, gpu, lasting=lasting))


@sandbox.command()
@_DIR
@click.argument("node")
def repair(root: Path, node: str) -> None:
    """Clear a node's faults, so that its agent can resume it."""
    click.echo(faults.repair(Sandbox(root), node))
