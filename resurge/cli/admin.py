"""`resurge install` and `resurge doctor`.

`resurge notify`.
"""

import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import click

from requeue.controller.notifications import Message, read_routes
from resurge.cli.main import config_option, json_option, parse_with
from resurge.cli.output import print_json, print_table, report_and_exit
from resurge.site.install import (
    Change,
    ManualStep,
    install_notes,
    make_changes,
    next_steps,
    plan_install,
    read_receipt,
    receipt_path,
)
from resurge.site.slurm_conf import FRAGMENT
from resurge.site.target import HOST_ROOT, UNITS_DIR, current_config, find_target
from resurge.site.uninstall import plan_removal, remove, uninstall_blockers
from slurm_hooks.core.config import config_path, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.slurm.settings import Version, parse_version

_WORDS = {None: "not tried; add --test", True: "sent", False: "FAILED; check its URL"}


@click.command()
@click.option("--test", is_flag=True, help="Send each a message, which pages whoever is on call.")
@json_option
@config_option
def notify(test: bool, as_json: bool) -> None:
    """List the services that the controller notifies. It exits with 1 if a test fails."""
    message = Message("Resurge: a test", f"Notifications from {socket.gethostname()} arrive here.")
    routes = read_routes(load_config().notify)
    results = {route.name: route.send(message) if test else None for route in routes}
    if as_json:
        print_json({"routes": [{"name": name, "sent": sent} for name, sent in results.items()]})
    else:
        print_table(["SERVICE", "TEST"], ((name, _WORDS[sent]) for name, sent in results.items()))
    sys.exit(int(False in results.values()))


_FOLDER = click.Path(file_okay=False, path_type=Path)


def _version(text: str) -> Version:
    if version := parse_version(text):
        return version
    raise ValueError(f"{text!r} is not a release of Slurm, such as 24.11")


@click.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--undo", is_flag=True, help="Remove it all, with the config and the ledger.")
@click.option(
    "--root", metavar="DIR", type=_FOLDER, help="Write under this folder, such as a node image."
)
@click.option(
    "--units", metavar="DIR", type=_FOLDER, help=f"For systemd's units. Default: {UNITS_DIR}."
)
@click.option(
    "--slurm-version",
    metavar="RELEASE",
    callback=parse_with(_version),
    help="Such as 24.11, if not that of this host's Slurm.",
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
    """Install the hooks and the daemons on this host, or undo that.

    It writes the config, the hooks beside it, the lines for slurm.conf and systemd's units. It
    shows the changes and asks first, and then says what is left to do. With --json and no --yes it
    only shows.
    """
    root = _absolute(root or HOST_ROOT)
    config, receipt = current_config(root), read_receipt(root, config_path())
    if not undo:
        units = _absolute(units or Path(receipt.units if receipt else UNITS_DIR))
        target = find_target(config, root, units, slurm_version)
        changes, said = plan_install(target), list(install_notes(target, config))

        def act() -> list[ManualStep]:
            make_changes(changes)
            return list(next_steps(target, config))

        _offer(said, changes, act, yes, as_json)
    elif not receipt:
        said = [f"Nothing is installed: there is no {receipt_path(config_path())}."]
        _offer(said, [], list, yes, as_json)
    elif first := list(uninstall_blockers(config, root)):
        if as_json:
            _print_as_json([], [], False, first)
        else:
            _print_steps("First:", first)
        raise ResurgeError("Resurge is in use, so nothing was removed; take these steps first")
    else:
        removal = plan_removal(config, root, receipt)
        changes = [Change(path, None, None) for path in removal.files]
        said = ["Copy first what you want to keep, such as the config or the ledger."]
        _offer(said, changes, lambda: remove(config, root, removal), yes, as_json)


@click.command()
@json_option
@config_option
def doctor(as_json: bool) -> None:
    """Check the installation, the daemons and Slurm's settings.

    It changes nothing, and prints the line that mends each finding. It exits with 2 if something
    is faulty, and else with 3 if something could not be checked.
    """
    from resurge.site.doctor.checks import check_site  # which loads redis and the controller

    report_and_exit(list(check_site()), as_json, host=socket.gethostname())


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (without `..`, but with its links)


def _offer(
    said: list[str],
    changes: list[Change],
    act: Callable[[], list[ManualStep]],
    yes: bool,
    as_json: bool,
) -> None:
    if as_json:
        is_done = yes or not changes
        _print_as_json(said, changes, is_done, act() if is_done else [])
        return
    click.echo("\n".join([*said, ""]))
    for change in changes:
        click.secho(f"{change.action:8}{click.format_filename(change.path)}", bold=True)
        if change.action == "replace" or change.path.name == FRAGMENT:
            for line in change.diff.splitlines():
                color = {"+": "green", "-": "red"}.get(line[0])
                click.secho(f"        {click.format_filename(line)}", fg=color)
    if changes and not (yes or _agrees()):
        click.echo("\nNothing was changed. With --yes it does not ask.")
        sys.exit(1)
    steps = act()
    click.echo("\nDone." if changes else "There is nothing to change.")
    _print_steps("\nNext:", steps)


def _agrees() -> bool:
    with suppress(click.Abort):
        return click.confirm("\nGo ahead?")
    return False


def _print_steps(title: str, steps: Sequence[ManualStep]) -> None:
    if steps:
        click.secho(title, bold=True)
    for number, step in enumerate(steps, 1):
        click.echo("\n     ".join([f"{number}. {step.what}", *step.commands]))


def _print_as_json(
    said: list[str], changes: list[Change], done: bool, steps: list[ManualStep]
) -> None:
    rows = [{"action": c.action, "path": str(c.path), "diff": c.diff} for c in changes]
    print_json({"notes": said, "changes": rows, "done": done, "steps": steps})
