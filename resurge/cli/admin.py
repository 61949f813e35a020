"""Defines `resurge install`, `doctor` and `notify`."""

import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from requeue.controller.notifications import Notification, read_routes
from resurge.cli.main import config_option, json_option, parse_with
from resurge.cli.output import print_json, print_table, report_and_exit
from resurge.site import install as installer
from resurge.site.install import FileChange, ManualStep, apply_changes
from resurge.site.slurm_conf import FRAGMENT
from resurge.site.target import HOST_ROOT, UNITS_DIR, current_config, find_target
from resurge.site.uninstall import plan_removal, uninstall, uninstall_blockers
from slurm_hooks.core.config import config_path, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.settings import Version, parse_version

_DIR = click.Path(file_okay=False, path_type=Path)
_TEST_RESULTS = {None: "not tried; add --test", True: "sent", False: "FAILED; check its URL"}


def _parse_release(text: str) -> Version:
    if version := parse_version(text):
        return version
    raise ValueError(f"{text!r} is not a release of Slurm, such as 24.11")


@click.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@click.option("--undo", is_flag=True, help="Uninstall. This removes the config and the ledger too.")
@click.option("--root", metavar="DIR", type=_DIR, help="Install under DIR, such as a node image.")
@click.option("--units", metavar="DIR", type=_DIR, help=f"For systemd units. Default: {UNITS_DIR}.")
@click.option(
    "--slurm-version",
    metavar="RELEASE",
    callback=parse_with(_parse_release),
    help="The Slurm release to install for, such as 24.11. Default: this host's.",
)
@json_option
@config_option
def install(
    yes: bool,
    undo: bool,
    root: Path | None,
    units: Path | None,
    slurm_version: Version | None,
    as_json: bool,
) -> None:
    """Install or uninstall the hooks and daemons on this host.

    It writes the config file, the prolog, epilog and health check, a file for slurm.conf to
    include, and systemd units. It shows the changes and asks first, and then lists what is left to
    do. With --json and without --yes it changes nothing.
    """
    root = _absolute(root or HOST_ROOT)
    config, receipt = current_config(root), installer.read_receipt(root, config_path())
    if not undo:
        units = _absolute(units or Path(receipt.units if receipt else UNITS_DIR))
        target = find_target(config, root, units, slurm_version)
        changes = installer.plan_install(target)
        notes = list(installer.install_notes(target, config))

        def apply() -> list[ManualStep]:
            apply_changes(changes)
            return list(installer.next_steps(target, config))

        _confirm_and_apply(notes, changes, apply, yes, as_json)
    elif not receipt:
        notes = [f"Nothing is installed: there is no {installer.receipt_path(config_path())}."]
        _confirm_and_apply(notes, [], list, yes, as_json)
    elif blockers := list(uninstall_blockers(config, root)):
        if as_json:
            print_json({"notes": [], "changes": [], "done": False, "steps": blockers})
        else:
            _print_steps("First:", blockers)
        raise ResurgeError("Resurge is in use, so nothing was removed; take these steps first")
    else:
        plan = plan_removal(config, root, receipt)
        changes = [FileChange(path, None, None) for path in plan.files]
        notes = ["First copy whatever you want to keep, such as the config or the ledger."]
        _confirm_and_apply(notes, changes, partial(uninstall, config, root, plan), yes, as_json)


@click.command()
@json_option
@config_option
def doctor(as_json: bool) -> None:
    """Check the installation, the daemons and Slurm's settings.

    It changes nothing, and prints the command or setting that fixes each problem. It exits with 2
    if something is faulty, or else with 3 if something could not be checked.
    """
    from resurge.site.doctor.checks import check_site  # which loads redis and the controller

    report_and_exit(list(check_site()), as_json, host=socket.gethostname())


@click.command()
@click.option("--test", is_flag=True, help="Send each a test message, which may page someone.")
@json_option
@config_option
def notify(test: bool, as_json: bool) -> None:
    """List the services that the controller notifies. It exits with 1 if a test fails."""
    message = Notification(
        "Resurge: a test", f"Notifications from {socket.gethostname()} arrive here."
    )
    routes = read_routes(load_config().notify)
    sent = {route.name: route.send(message) if test else None for route in routes}
    if as_json:
        print_json({"routes": [{"name": name, "sent": ok} for name, ok in sent.items()]})
    else:
        print_table(["SERVICE", "TEST"], ((name, _TEST_RESULTS[ok]) for name, ok in sent.items()))
    sys.exit(1 if False in sent.values() else 0)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (removes `..`, but keeps symlinks)


def _confirm_and_apply(
    notes: list[str],
    changes: list[FileChange],
    apply: Callable[[], list[ManualStep]],
    yes: bool,
    as_json: bool,
) -> None:
    if as_json:
        done = yes or not changes
        steps = apply() if done else []
        rows = [{"action": c.action, "path": str(c.path), "diff": c.diff} for c in changes]
        print_json({"notes": notes, "changes": rows, "done": done, "steps": steps})
        return
    click.echo("\n".join([*notes, ""]))
    for change in changes:
        click.secho(f"{change.action:8}{click.format_filename(change.path)}", bold=True)
        if change.action == "replace" or change.path.name == FRAGMENT:
            for line in change.diff.splitlines():
                color = {"+": "green", "-": "red"}.get(line[0])
                click.secho(f"        {click.format_filename(line)}", fg=color)
    if changes and not yes:
        with suppress(click.Abort):
            yes = click.confirm("\nGo ahead?")
        if not yes:
            click.echo("\nNothing was changed. Pass --yes to skip the question.")
            sys.exit(1)
    steps = apply()
    click.echo("\nDone." if changes else "There is nothing to change.")
    _print_steps("\nNext:", steps)


def _print_steps(title: str, steps: Sequence[ManualStep]) -> None:
    if steps:
        click.secho(title, bold=True)
    for number, step in enumerate(steps, 1):
        click.echo("\n     ".join([f"{number}. {step.what}", *step.commands]))
