"""The root command. It imports only the subcommand that is called."""

import importlib
import os
from pathlib import Path
from typing import Any

import click

from slurm_hooks.core.errors import ResurgeError

_MODULES = {
    "run": "launcher",
    "sbatch": "jobs",
    "srun": "srun",
    "resume": "jobs",
    "cancel": "jobs",
    "ckpt": "checkpoints",
    "status": "reports",
    "why": "reports",
    "report": "report",
    "explain": "explain",
    "preflight": "preflight",
    "plan": "plan",
    "install": "site",
    "doctor": "site",
    "check": "nodes",
    "pause": "nodes",
    "unpause": "nodes",
    "agent": "daemons",
    "controller": "daemons",
    "notify": "notify",
    "drill": "rehearsals",
    "demo": "rehearsals",
    "sandbox": "sandbox",
}


def _use_config(_context: click.Context, _option: click.Parameter, path: str | None) -> None:
    if path:  # through the environment, so that jobs and workers see it too
        os.environ["RESURGE_CONFIG"] = str(Path(path).absolute())


config_option = click.option(
    "--config",
    metavar="FILE",
    callback=_use_config,
    expose_value=False,
    help="The config file. Default: $RESURGE_CONFIG, else /etc/resurge/resurge.yaml.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"resurge.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on it
        except (ResurgeError, OSError) as error:
            click.echo(f"resurge: error: {error}", err=True)
            ctx.exit(1)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="resurge")
@config_option
def main() -> None:
    """Keep PyTorch training alive on Slurm."""
