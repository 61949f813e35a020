"""`resurge sandbox`."""

import shlex
from pathlib import Path

import click

from resurge.rehearsal import faults
from resurge.rehearsal.hardware import BUSES
from resurge.rehearsal.sandbox import Sandbox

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
