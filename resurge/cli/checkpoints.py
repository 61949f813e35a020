"""The commands that list, verify and export checkpoints."""

import importlib.util
from pathlib import Path

import click
from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from ckpt.storage.directory import one_checkpoint
from ckpt.storage.listing import ListedCheckpoint, list_checkpoints, verified
from requeue.reports.format import clock
from resurge.cli.main import complete_files, json_option
from resurge.cli.output import print_json, print_table
from slurm_hooks.core.errors import ResurgeError

path_argument = click.argument("path", metavar="DIR", type=Path, shell_complete=complete_files)


@click.group()
def ckpt() -> None:
    """List, verify and export checkpoints.

    DIR is a run's directory, or one checkpoint in it.
    """


@ckpt.command()
@path_argument
@json_option
def ls(path: Path, as_json: bool) -> None:
    """List checkpoints, newest first."""
    _print(list_checkpoints(path), as_json)


@ckpt.command()
@path_argument
@json_option
def verify(path: Path, as_json: bool) -> None:
    """Check every byte against its checksum. It exits with 1 on damage."""
    found, console = list_checkpoints(path), Console(stderr=True)
    if not found:
        raise ResurgeError(f"{path} is not a checkpoint, and holds none; check the path")
    columns = BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=sum(entry.bytes or 0 for entry in found))
        found = [verified(entry, lambda size: bar.advance(task, size)) for entry in found]
    _print(found, as_json)
    if any(entry.state == "damaged" for entry in found):
        raise SystemExit(1)


@ckpt.command()
@path_argument
@click.argument("target", metavar="FILE", type=Path, shell_complete=complete_files)
@click.option(
    "--module", metavar="NAME", help="Its name in `state`. Default: the only one, or model."
)
@click.option(
    "--rank",
    type=click.IntRange(0),
    metavar="RANK",
    help="Whose weights to write, where the ranks hold different ones.",
)
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@json_option
def export(
    path: Path, target: Path, module: str | None, rank: int | None, force: bool, as_json: bool
) -> None:
    """Write the weights alone to FILE, a .safetensors or a .pt."""
    if target.suffix not in (".safetensors", ".pt", ".pth"):
        raise ResurgeError(f"cannot tell the format of {target}; end it in .safetensors or .pt")
    if target.exists() and not force:
        raise ResurgeError(f"{target} exists; choose another name, or pass --force")
    if not target.parent.is_dir():
        raise ResurgeError(f"there is no folder {target.parent}; make it first")
    folder = one_checkpoint(path)
    if not importlib.util.find_spec("torch"):
        raise ResurgeError("exporting needs PyTorch; install Resurge with its [torch] extra")

    importlib.import_module("ckpt.training.torch_internals")  # refuses an unsuitable torch
    from ckpt.training.load.export import export_weights

    count, size = len(export_weights(folder, target, module, rank)), target.stat().st_size
    if as_json:
        print_json(
            {"checkpoint": str(folder), "file": str(target), "tensors": count, "bytes": size}
        )
    else:
        click.echo(f"wrote {count} tensors ({filesize.decimal(size)}) from {folder} to {target}")


def _print(found: list[ListedCheckpoint], as_json: bool) -> None:
    if as_json:
        print_json({"checkpoints": found})
    elif not found:
        click.echo("No checkpoints.")
    else:
        rows = [
            (
                entry.name,
                entry.step,
                entry.time and clock(entry.time),
                entry.bytes and filesize.decimal(entry.bytes),
                entry.world_size,
                entry.run,
                f"{entry.state}: {entry.reason}" if entry.reason else entry.state,
            )
            for entry in found
        ]
        print_table(["CHECKPOINT", "STEP", "SAVED", "SIZE", "RANKS", "RUN", "STATE"], rows)
