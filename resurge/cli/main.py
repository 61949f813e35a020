"""Defines the root command, which imports only the subcommand in use, and the shared options."""

import importlib
import os
import signal
from collections import UserDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from slurm_hooks.core.errors import ResurgeError

T = TypeVar("T")

# The module of each command, in the order of --help
_MODULES = {
    "run": "run",
    "test-resume": "resume_test",
    "sbatch": "jobs",
    "srun": "jobs",
    "resume": "jobs",
    "cancel": "jobs",
    "ckpt": "checkpoints",
    "status": "reports",
    "logs": "reports",
    "why": "reports",
    "report": "reports",
    "explain": "explain",
    "preflight": "preflight",
    "plan": "reports",
    "install": "admin",
    "doctor": "admin",
    "nodes": "nodes",
    "check": "nodes",
    "evacuate": "nodes",
    "burn-in": "preflight",
    "pause": "nodes",
    "unpause": "nodes",
    "agent": "daemons",
    "controller": "daemons",
    "notify": "admin",
    "drill": "sandbox",
    "demo": "sandbox",
    "sandbox": "sandbox",
}
# The context_settings of a command that passes all its arguments to one of Slurm's
PASS_THROUGH = {
    "ignore_unknown_options": True,
    "allow_interspersed_args": False,
    "help_option_names": ["--help"],
}

# For `shell_complete`, where an argument may be a file's name but is not checked as one.
complete_files = click.Path().shell_complete


def parse_with(
    parse: Callable[[str], T],
) -> Callable[[click.Context, click.Parameter, str | None], T | None]:
    """Make an option's callback from `parse`, whose ValueError becomes a one-line error."""

    def callback(_context: click.Context, option: click.Parameter, text: str | None) -> T | None:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise ResurgeError(f"{option.opts[0]}: {error}") from None

    return callback


def _use_config(_context: click.Context, _option: click.Parameter, path: str | None) -> None:
    if path:  # through the environment, so that jobs and workers see it too
        os.environ["RESURGE_CONFIG"] = str(Path(path).absolute())


config_option = click.option(
    "--config",
    metavar="FILE",
    shell_complete=complete_files,
    callback=_use_config,
    expose_value=False,
    help="The config file. Default: $RESURGE_CONFIG, else /etc/resurge/resurge.yaml.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def interrupt_on_signals() -> None:
    """Make TERM and HUP raise KeyboardInterrupt, so that the command cleans up."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


class _LazyCommands(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        module = importlib.import_module(f"resurge.cli.{self.data[name]}")
        return getattr(module, name.replace("-", "_"))


class _RootGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on it
        except (ResurgeError, OSError) as error:
            click.echo(f"resurge: error: {error}", err=True)
            ctx.exit(1)


@click.group(
    cls=_RootGroup,
    commands=_LazyCommands(_MODULES),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="resurge")
@config_option
def main() -> None:
    """Keep PyTorch training alive on Slurm.

    `resurge demo` shows it at work, and `resurge COMMAND --help` explains a command.
    """
