"""Defines `resurge ckpt ls`, `verify`, `export`, `rollback` and `fork`."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from ckpt.storage import copying
from ckpt.storage.directory import resolve_checkpoint
from ckpt.storage.listing import ListedCheckpoint, list_checkpoints, verify_checkpoint
from requeue.reports.format import local_time
from resurge.cli.main import complete_files, json_option
from resurge.cli.output import print_json, print_table
from slurm_hooks.core.errors import ResurgeError

_dir_argument = click.argument("path", metavar="DIR", type=Path, shell_complete=complete_files)
# The table's words for the states that --json spells otherwise
_STATE_LABELS = {
    "whole": "verified",
    "damaged": "corrupt",
    "stock": "complete",
    "set_aside": "quarantined",
}


@click.group()
def ckpt() -> None:
    """List, verify, export, roll back and fork checkpoints.

    DIR is a run's checkpoint directory, or one checkpoint in it. `ls` and `verify` also read
    the checkpoints of other frameworks, and plain torch.save files.
    """


@ckpt.command()
@_dir_argument
@json_option
def ls(path: Path, as_json: bool) -> None:
    """List checkpoints, newest first."""
    _print_checkpoints(list_checkpoints(path), as_json)


@ckpt.command()
@_dir_argument
@json_option
def verify(path: Path, as_json: bool) -> None:
    """Verify every checksum. It exits with 1 if a checkpoint is corrupt."""
    found = list_checkpoints(path)
    if not found:
        raise ResurgeError(f"{path} is not a checkpoint, and holds none; check the path")
    with _progress_bar() as progress:
        advance = progress(sum(entry.bytes or 0 for entry in found))
        found = [verify_checkpoint(entry, advance) for entry in found]
    _print_checkpoints(found, as_json)
    if any(entry.state == "damaged" for entry in found):
        raise SystemExit(1)


@ckpt.command()
@_dir_argument
@click.argument("target", metavar="FILE", type=Path, shell_complete=complete_files)
@click.option(
    "--module", metavar="NAME", help="The model's key in `state`. Default: the only one, or model."
)
@click.option(
    "--rank",
    type=click.IntRange(0),
    metavar="RANK",
    help="The rank whose weights to write, if the ranks hold different ones.",
)
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@click.option("--trust", is_flag=True, help="Let the checkpoint run code, for its tensor classes.")
@json_option
def export(
    path: Path,
    target: Path,
    module: str | None,
    rank: int | None,
    force: bool,
    trust: bool,
    as_json: bool,
) -> None:
    """Write the weights alone to FILE, a .safetensors or .pt file."""
    if target.suffix not in (".safetensors", ".pt", ".pth"):
        raise ResurgeError(f"cannot tell the format of {target}; end it in .safetensors or .pt")
    if target.exists() and not force:
        raise ResurgeError(f"{target} exists; choose another name, or pass --force")
    if not target.parent.is_dir():
        raise ResurgeError(f"there is no directory {target.parent}; create it first")
    source = resolve_checkpoint(path)
    if not importlib.util.find_spec("torch"):
        raise ResurgeError("exporting needs PyTorch; install Resurge with its [torch] extra")

    importlib.import_module("ckpt.training.torch_internals")  # refuses an unsuitable torch
    from ckpt.training.load.export import export_weights

    count = len(export_weights(source, target, module, rank, trust=trust))
    size = target.stat().st_size
    if as_json:
        print_json(
            {"checkpoint": str(source), "file": str(target), "tensors": count, "bytes": size}
        )
    else:
        click.echo(f"wrote {count} tensors ({filesize.decimal(size)}) from {source} to {target}")


@ckpt.command()
@_dir_argument
@click.argument("step")
@json_option
def rollback(path: Path, step: str, as_json: bool) -> None:
    """Make a stopped run go on from an earlier checkpoint.

    STEP is a number, or a checkpoint's name. Later steps are kept, as step_<n>.abandoned.
    """
    # Imported here, since `ls` has no need to load them.
    from ckpt.runs.job_context import CurrentRun, config_or_defaults
    from ckpt.runs.rollback import roll_back

    label = f"step_{step.lstrip('0') or 0}" if step.isdecimal() else step
    current = CurrentRun(config_or_defaults(), create=False)
    with _progress_bar() as progress:
        newest, moved = roll_back(path, label, current, progress)
    if as_json:
        abandoned = list(map(str, moved))
        print_json({"checkpoint": str(newest.path), "step": newest.step, "abandoned": abandoned})
    else:
        click.echo(f"the run will go on from {newest.path}")


@ckpt.command()
@click.argument("source", type=Path, shell_complete=complete_files)
@_dir_argument
@json_option
def fork(source: Path, path: Path, as_json: bool) -> None:
    """Start a new run from another's checkpoint.

    SOURCE is a checkpoint, or a run's directory for its newest. A script that saves to DIR goes
    on from there, with the optimizer and the step, under a run id of its own.
    """
    with _progress_bar() as progress:
        source, copy, step = copying.fork(source, path, progress)
    if as_json:
        print_json({"source": str(source), "checkpoint": str(copy), "step": step})
    else:
        click.echo(f"forked {source}; a run that saves to {path} will go on from step {step}")


@contextmanager
def _progress_bar() -> Iterator[copying.Progress]:
    columns = BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn()
    stderr = Console(stderr=True)
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        yield lambda total: partial(bar.advance, bar.add_task("", total=total))


def _print_checkpoints(found: list[ListedCheckpoint], as_json: bool) -> None:
    if as_json:
        print_json({"checkpoints": found})
    elif not found:
        click.echo("No checkpoints.")
    else:
        columns = ["CHECKPOINT", "STEP", "SAVED", "SIZE", "RANKS", "RUN", "STATE"]
        print_table(columns, map(_row, found))


def _row(entry: ListedCheckpoint) -> tuple[object, ...]:
    saved = entry.time and local_time(entry.time)
    size = entry.bytes and filesize.decimal(entry.bytes)
    state = _STATE_LABELS.get(entry.state, entry.state)
    if entry.layout:
        state += f" ({entry.layout})"
    if entry.reason:
        state += f": {entry.reason}"
    return entry.name, entry.step, saved, size, entry.world_size, entry.run, state
