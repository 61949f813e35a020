"""`resurge demo`."""

import signal
import sys

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.text import Text

from resurge.cli.main import json_option
from resurge.cli.output import print_json, print_table
from resurge.rehearsal.demo import STEPS, DemoResult, Moment, run_demo


class _Terminal:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bars: dict[str, TaskID] = {}

    def tell(self, moment: Moment) -> None:
        style = "bold red" if moment.what.startswith(("FAULT", "PREEMPTION")) else ""
        line = Text.assemble((f"{moment.seconds:6.1f} s  ", "dim"), (moment.what, style))
        self._progress.console.print(line, soft_wrap=True)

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
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the sandbox is taken down
        signal.signal(number, signal.default_int_handler)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        result = run_demo(_Terminal(progress))
    if as_json:
        print_json(result)
    else:
        _print_result(result)
    sys.exit(0 if result.identical else 1)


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
