"""Defines `resurge test-resume`."""

import copy
import sys
from typing import Any

import click

from resurge.cli.main import interrupt_on_signals, json_option, parse_with
from resurge.cli.output import print_json
from resurge.cli.run import RESUBMITTER, TorchrunCommand, parse_options, run
from resurge.preflight.run import is_first_task
from resurge.resume_test.compare import Verdict
from resurge.resume_test.run import MIN_STEPS, run_resume_test
from slurm_hooks.core.events import one_line
from slurm_hooks.core.units import parse_duration

_SHOWN_NAMES = 12


def _unlisted(parameter: click.Parameter) -> click.Parameter:
    """Return one of `resurge run`'s parameters, which only that command's help lists."""
    if isinstance(parameter := copy.copy(parameter), click.Option):
        parameter.hidden = True
    return parameter


@click.command(
    "test-resume",
    cls=TorchrunCommand,
    context_settings=run.context_settings,
    params=list(map(_unlisted, run.params)),
)
@click.option(
    "--steps", type=click.IntRange(MIN_STEPS, 100_000), default=12, metavar="N",
    help="How many steps to compare. Default: 12.",
)  # fmt: skip
@click.option(
    "--timeout", callback=parse_with(parse_duration), metavar="DURATION", default="10m",
    help="How long a start or a step may take. Default: 10m.",
)  # fmt: skip
@json_option
def test_resume(
    script: str, arguments: tuple[str, ...], steps: int, timeout: float, as_json: bool, **flags: Any
) -> None:
    """Test whether a script resumes exactly, and say why not.

    It trains a few steps in a scratch folder, undisturbed and again with two interruptions, and
    compares them. It takes the flags of `resurge run`, but uses only this machine. It exits with 0
    if the resume is exact, and else with 1.
    """
    options = parse_options(script, arguments, flags)
    if not is_first_task():
        return
    interrupt_on_signals()
    verdict = run_resume_test(options, RESUBMITTER, steps, timeout)
    (print_json if as_json else _print_verdict)(verdict)
    sys.exit(0 if verdict.identical else 1)


def _print_verdict(verdict: Verdict) -> None:
    click.echo(verdict.reason[0].upper() + verdict.reason[1:] + "." * ("\n" not in verdict.reason))
    if verdict.differs:
        click.echo(f"Differs: {_list(verdict.differs)}")
    for cause in verdict.causes:
        click.echo(f"\nLikely cause: {one_line(cause.problem)}.\nFix: {one_line(cause.fix)}.")
    if verdict.not_restored:
        click.echo(f"Not restored, which is harmless if only logged: {_list(verdict.not_restored)}")


def _list(names: list[str]) -> str:
    more = len(names) - _SHOWN_NAMES
    return one_line(", ".join(names[:_SHOWN_NAMES])) + (f", and {more} more" if more > 0 else "")
