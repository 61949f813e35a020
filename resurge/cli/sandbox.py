"""`resurge sandbox`.

`resurge demo` and `resurge drill`.
"""

import shlex
import sys
from functools import partial
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.text import Text

from resurge.cli.main import config_option, interrupt_on_signals, json_option, parse_with
from resurge.cli.output import print_json, print_table
from resurge.sandbox import faults
from resurge.sandbox.cluster import Sandbox
from resurge.sandbox.demo import STEPS, DemoResult, run_demo
from resurge.sandbox.hardware import BUSES
from resurge.site.drill import Drill
from resurge.site.run_watcher import Moment
from slurm_hooks.core.config import load_config
from slurm_hooks.core.events import one_line
from slurm_hooks.core.units import parse_duration


class _Terminal:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bars: dict[str, TaskID] = {}

    def tell(self, moment: Moment) -> None:
        _tell(self._progress.console, moment)

    def show_progress(self, label: str, step: int) -> None:
        if label not in self._bars:
            self._bars[label] = self._progress.add_task(label, total=STEPS)
        self._progress.update(self._bars[label], completed=step)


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
        result = run_demo(_Terminal(progress))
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
    """Rehearse a fault on an idle node, and time the recovery.

    It drains NODE under a job of its own, even in observe mode, and returns it afterwards. Run it
    as root or as one of Slurm's admins, from a folder that the nodes and the controller share.
    """
    interrupt_on_signals()
    result = Drill(load_config(), node, timeout, partial(_tell, Console(stderr=True))).play(
        sbatch_options
    )
    if as_json:
        print_json(result)
    else:
        click.echo(
            f"\nThe drill has passed: {node} was drained after {result.drain_seconds:.1f} s, "
            f"and its job ran on another node after {result.recovery_seconds:.1f} s."
        )


def _tell(console: Console, moment: Moment) -> None:
    style = "bold red" if moment.what.startswith(("FAULT", "PREEMPTION")) else ""
    line = Text.assemble((f"{moment.seconds:6.1f} s  ", "dim"), (one_line(moment.what), style))
    console.print(line, soft_wrap=True)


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


_folder = click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))


@click.group()
def sandbox() -> None:
    """Run a private Slurm cluster with simulated GPUs."""


@sandbox.command()
@_folder
@click.option("--bare", is_flag=True, help="Slurm alone: no hooks, agents or controller.")
def up(folder: Path, bare: bool) -> None:
    """Start a four-node cluster in DIR."""
    Sandbox(folder).up(bare=bare)
    click.echo(
        f"n1 to n4 are up, with {len(BUSES)} simulated GPUs each. Partition urgent preempts main."
    )
    click.echo(f"To use them:  . {shlex.quote(str(folder.absolute() / 'env'))}")


@sandbox.command()
@_folder
def down(folder: Path) -> None:
    """End every process of the sandbox. Its logs stay."""
    Sandbox(folder).down()
    click.echo("The sandbox is down.")


@sandbox.command(epilog=f"FAULT is {faults.FAULTS}.")
@_folder
@click.argument("node")
@click.argument("fault")
@click.option(
    "--gpu",
    type=click.IntRange(0, len(BUSES) - 1),
    default=0,
    metavar="N",
    help="The GPU to break. Default: 0.",
)
@click.option("--lasting", is_flag=True, help="The GPU's fault outlives resets and reboots.")
def inject(folder: Path, node: str, fault: str, gpu: int, lasting: bool) -> None:
    """Break a node with a fault, such as xid:79."""
    click.echo(faults.inject(Sandbox(folder), node, fault, gpu, lasting=lasting))


@sandbox.command()
@_folder
@click.argument("node")
def repair(folder: Path, node: str) -> None:
    """Mend a node, so that its agent can return it."""
    click.echo(faults.repair(Sandbox(folder), node))
