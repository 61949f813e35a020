"""`resurge srun`."""

import sys

import click

from ckpt.runs.current import config_or_defaults
from requeue.controller import stand_in
from resurge.cli.main import PASS_THROUGH


@click.command(context_settings=PASS_THROUGH)
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
def srun(arguments: tuple[str, ...]) -> None:
    """Run a step in a container, and bring its job back.

    It belongs in a batch script, takes srun's arguments, and exits with srun's code.
    """
    sys.exit(stand_in.srun(config_or_defaults(), arguments))
