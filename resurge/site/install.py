"""`resurge install`: first the changes, as a list to show, and then their making.

What `resurge install` tells the admin: what it has found, and what is left to do.
"""

import difflib
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from resurge.site import files
from resurge.site.daemons import agent_pids, controller_pids, start_command
from resurge.site.files import HOOKS
from resurge.site.slurm_conf import FRAGMENT, add_include_command, chained_program, fragment_text
from resurge.site.target import HOST_ROOT, Target, format_version, locate, resurge_command
from slurm_hooks.core.config import DEFAULT_PATH, Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.files import atomic_write, decode_versioned


class ManualStep(msgspec.Struct):
    what: str
    commands: list[str] = []


def install_notes(target: Target, config: Config) -> Iterator[str]:
    site, conf = target.site, target.slurm_conf
    yield f"For Slurm {format_version(target.version)}, with {conf} and {target.python}."
    if not site.values:
        yield "No slurm.conf was found: if you have a prolog, epilog or NHC, set SLURM_CONF first."
    if target.has_cached_conf:
        yield f"Slurm is configless, so {FRAGMENT} comes from the install on slurmctld's host."
    for key in HOOKS:
        if own := chained_program(key, site, target.version, conf):
            yield f"Your {key} goes on running, from Resurge's hook: {own}"
    if locate(target.root, target.config).exists():
        yield f"{target.config} stays as it is. Its mode is {config.mode}."
    else:
        yield "The mode will be observe, in which no node is drained."


def next_steps(target: Target, config: Config) -> Iterator[ManualStep]:
    yield from (_on_this_host if target.root == HOST_ROOT else _in_an_image)(target, config)
    if target.config != DEFAULT_PATH:
        line = f"export RESURGE_CONFIG={shlex.quote(str(target.config))}"
        yield ManualStep("Jobs must find the config, so put this in every user's profile:", [line])
    if not (target.site.including_file or target.has_cached_conf):
        where = "slurmctld's slurm.conf" if target.site.is_configless else "each copy of slurm.conf"
        yield ManualStep(
            f"Once EVERY node has the hooks, or Slurm will drain it, add one line to {where}:",
            [add_include_command(target.slurm_conf), "scontrol reconfigure"],
        )
    else:
        yield ManualStep(f"If {FRAGMENT} has changed, let Slurm read it:", ["scontrol reconfigure"])
    yield ManualStep("Check it all:", [resurge_command("doctor")])


def _on_this_host(target: Target, config: Config) -> Iterator[ManualStep]:
    yield ManualStep("Run this install on every other node, and on the hosts that submit jobs.")
    if agent_pids(config, target.nodes) or controller_pids(config):
        yield ManualStep("After an upgrade, restart the daemons.")
        return
    several = target.nodes if len(target.nodes) > 1 else []
    yield ManualStep("Start the agent on each node:", [start_command("agent", several)])
    yield ManualStep(
        "Start the controller on one submit host, and then set controller.enabled to true in the "
        "config of all hosts:",
        [start_command("controller"), enable_controller_command(str(target.config))],
    )


def _in_an_image(target: Target, _: Config) -> Iterator[ManualStep]:
    if not (target.root / target.python.relative_to("/")).parent.exists():
        yield ManualStep(
            f"The nodes need Resurge's Python at {target.python}; copy or mount it there."
        )
    enable = shlex.join(["systemctl", f"--root={target.root}", "enable", "resurge-agent"])
    yield ManualStep("Have the agent start at boot, and then deploy the image:", [enable])


def enable_controller_command(config: str) -> str:
    edit = "/^controller:/,/^[a-z]/s/^  enabled:.*/  enabled: true/"
    return shlex.join(["sed", "-i", edit, config])


_VERSION = 1


class InstallReceipt(msgspec.Struct):
    """What has been installed, so that just that is removed again."""

    python: str
    units: str
    files: list[str]
    folders: list[str]  # that were not there before
    version: int = _VERSION


class Change(NamedTuple):
    path: Path  # on this host
    old: str | None
    new: str | None
    mode: int = 0o644

    @property
    def action(self) -> Literal["create", "replace", "remove"]:
        return "remove" if self.new is None else "create" if self.old is None else "replace"

    @property
    def diff(self) -> str:
        old, new = ((text or "").splitlines() for text in (self.old, self.new))
        return "\n".join(list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:])


def receipt_path(config: Path) -> Path:
    return config.with_name("installed.json")


def read_receipt(root: Path, config: Path) -> InstallReceipt | None:
    path = locate(root, receipt_path(config))
    try:
        return decode_versioned(path.read_bytes(), InstallReceipt, _VERSION, path)
    except FileNotFoundError:
        return None
    except ValueError:
        raise ResurgeError(f"{path} is damaged; delete it, and run `resurge install`") from None


def plan_install(target: Target) -> list[Change]:
    """In a safe order: the receipt, and last the fragment, once the hooks that it names exist."""
    root, wanted = target.root, _wanted_files(target)
    before = read_receipt(root, target.config) or InstallReceipt("", "", [], [])
    changes = [_change(locate(root, path), *wanted[path]) for path in wanted]
    for change in changes:
        is_listed = str("/" / change.path.relative_to(root)) in before.files
        if not (change.old is None or is_listed or files.SIGNATURE in change.old):
            raise ResurgeError(f"{change.path} is not from `resurge install`; move it away first")

    made = {*before.files, *map(str, wanted)}
    above = {folder for path in wanted for folder in path.parents}
    folders = {*before.folders, *(str(f) for f in above if not locate(root, f).exists())}
    receipt = InstallReceipt(str(target.python), str(target.units), sorted(made), sorted(folders))
    text = msgspec.json.format(msgspec.json.encode(receipt)).decode() + "\n"
    changes.insert(0, _change(locate(root, receipt_path(target.config)), text, 0o644))
    return [change for change in changes if not _is_made(change)]


def make_changes(changes: Sequence[Change]) -> None:
    """A hook that is running goes on with its old text, and none is ever seen half written."""
    require_writable(change.path for change in changes)
    for change in changes:
        for folder in reversed(change.path.parents):
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)  # whatever root's umask
        atomic_write(
            change.path, (change.new or "").encode("utf-8", "surrogateescape"), change.mode
        )


def require_writable(paths: Iterable[Path]) -> None:
    for path in paths:
        folder = next(folder for folder in path.parents if folder.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise ResurgeError(
                f"cannot write in {folder}, so nothing was changed; "
                "run this as root, or choose other places with --root, --config and --units"
            )


def _wanted_files(target: Target) -> dict[Path, tuple[str, int]]:
    """With their texts and modes. A config that exists is the admin's."""
    config, site, version = target.config, target.site, target.version
    wanted = {}
    if not os.path.lexists(locate(target.root, config)):
        wanted[config] = files.config_text(target.config_values), 0o644
    for key in files.HOOKS:
        own = chained_program(key, site, version, target.slurm_conf)
        text = files.hook_text(key, target.python, config, own)
        wanted[files.hook_path(key, config)] = text, 0o755
    for name in files.UNITS:
        wanted[target.units / name] = files.unit_text(name, target.python, config), 0o644
    if not target.has_cached_conf:
        wanted[target.slurm_conf.with_name(FRAGMENT)] = fragment_text(site, version, config), 0o644
    return wanted


def _change(path: Path, text: str, mode: int) -> Change:
    old = path.read_text("utf-8", "surrogateescape") if path.exists() else None
    return Change(path, old, text, mode)


def _is_made(change: Change) -> bool:
    return change.old == change.new and change.path.stat().st_mode & change.mode == change.mode
