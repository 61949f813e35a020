"""Plans and applies the file changes of `resurge install`, and lists what the admin must do."""

import difflib
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from resurge.site import files
from resurge.site.daemons import agent_pids, controller_pids, start_command
from resurge.site.slurm_conf import FRAGMENT, add_include_command, chained_program, fragment_text
from resurge.site.target import HOST_ROOT, InstallTarget, format_version, locate, resurge_command
from slurm_hooks.core.config import DEFAULT_PATH, Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.files import atomic_write, decode_versioned

_RECEIPT_VERSION = 1


class ManualStep(msgspec.Struct):
    """Describes something that the admin must do by hand, with the commands to paste."""

    what: str
    commands: list[str] = []


class InstallReceipt(msgspec.Struct):
    """Records what has been installed, so that --undo removes exactly that."""

    python: str
    units: str
    files: list[str]
    directories: list[str] = msgspec.field(name="folders")  # those that the install created
    version: int = _RECEIPT_VERSION


class FileChange(NamedTuple):
    """Describes a change to one file. A text of None means that the file does not exist."""

    path: Path  # on this host
    old: str | None
    new: str | None
    mode: int = 0o644

    @property
    def action(self) -> Literal["create", "replace", "remove"]:
        """What happens to the file."""
        return "remove" if self.new is None else "create" if self.old is None else "replace"

    @property
    def diff(self) -> str:
        """The change as a unified diff."""
        old, new = ((text or "").splitlines() for text in (self.old, self.new))
        return "\n".join(list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:])


def receipt_path(config: Path) -> Path:
    """Return the path of the receipt, which lies beside the config file."""
    return config.with_name("installed.json")


def read_receipt(root: Path, config: Path) -> InstallReceipt | None:
    """Return the receipt of the installation under `root`, or None if there is none."""
    path = locate(root, receipt_path(config))
    try:
        return decode_versioned(path.read_bytes(), InstallReceipt, _RECEIPT_VERSION, path)
    except FileNotFoundError:
        return None
    except ValueError:
        raise ResurgeError(f"{path} is corrupt; delete it, and run `resurge install`") from None


def plan_install(target: InstallTarget) -> list[FileChange]:
    """List the changes in a safe order: the receipt first, and resurge.conf after its hooks."""
    root, wanted = target.root, _wanted_files(target)
    previous = read_receipt(root, target.config) or InstallReceipt("", "", [], [])
    changes = [_planned_change(locate(root, path), *wanted[path]) for path in wanted]
    for change in changes:
        is_listed = str("/" / change.path.relative_to(root)) in previous.files
        if not (change.old is None or is_listed or files.SIGNATURE in change.old):
            raise ResurgeError(f"{change.path} is not from `resurge install`; move it away first")

    parents = {parent for path in wanted for parent in path.parents}
    created = [str(parent) for parent in parents if not locate(root, parent).exists()]
    paths = sorted({*previous.files, *map(str, wanted)})
    directories = sorted({*previous.directories, *created})
    receipt = InstallReceipt(str(target.python), str(target.units), paths, directories)
    text = msgspec.json.format(msgspec.json.encode(receipt)).decode() + "\n"
    changes.insert(0, _planned_change(locate(root, receipt_path(target.config)), text, 0o644))
    return [change for change in changes if not _is_applied(change)]


def apply_changes(changes: Sequence[FileChange]) -> None:
    """Write each file atomically, so that a running hook goes on with its old text."""
    require_writable(change.path for change in changes)
    for change in changes:
        for directory in reversed(change.path.parents):
            if not directory.exists():
                directory.mkdir()
                directory.chmod(0o755)  # whatever root's umask
        data = (change.new or "").encode("utf-8", "surrogateescape")
        atomic_write(change.path, data, change.mode)


def require_writable(paths: Iterable[Path]) -> None:
    """Raise a ResurgeError unless all of these files can be created or removed."""
    for path in paths:
        directory = next(directory for directory in path.parents if directory.exists())
        if not (directory.is_dir() and os.access(directory, os.W_OK)):
            raise ResurgeError(
                f"cannot write in {directory}, so nothing was changed; "
                "run this as root, or choose other paths with --root, --config and --units"
            )


def _wanted_files(target: InstallTarget) -> dict[Path, tuple[str, int]]:
    """Return each file's text and mode. An existing config is the admin's, and is left out."""
    config, site, version = target.config, target.site, target.version
    wanted = {}
    if not os.path.lexists(locate(target.root, config)):
        wanted[config] = files.config_text(target.config_values), 0o644
    for key in files.HOOKS:
        program = chained_program(key, site, version, target.slurm_conf)
        text = files.hook_text(key, target.python, config, program)
        wanted[files.hook_path(key, config)] = text, 0o755
    for name in files.UNITS:
        wanted[target.units / name] = files.unit_text(name, target.python, config), 0o644
    if not target.has_cached_conf:
        wanted[target.slurm_conf.with_name(FRAGMENT)] = fragment_text(site, version, config), 0o644
    return wanted


def _planned_change(path: Path, text: str, mode: int) -> FileChange:
    old = path.read_text("utf-8", "surrogateescape") if path.exists() else None
    return FileChange(path, old, text, mode)


def _is_applied(change: FileChange) -> bool:
    return change.old == change.new and change.path.stat().st_mode & change.mode == change.mode


def install_notes(target: InstallTarget, config: Config) -> Iterator[str]:
    """Yield what the admin should know before confirming the changes."""
    site, conf = target.site, target.slurm_conf
    yield f"Installing for Slurm {format_version(target.version)}, with {conf} and {target.python}."
    if not site.values:
        yield "No slurm.conf was found: if you have a prolog, epilog or NHC, set SLURM_CONF first."
    if target.has_cached_conf:
        yield f"Slurm is configless, so {FRAGMENT} comes from the install on slurmctld's host."
    for key in files.HOOKS:
        if program := chained_program(key, site, target.version, conf):
            yield f"Your {key} will still run, called by Resurge's hook: {program}"
    if locate(target.root, target.config).exists():
        yield f"{target.config} stays as it is. Its mode is {config.mode}."
    else:
        yield "The mode will be observe, in which no node is drained."


def next_steps(target: InstallTarget, config: Config) -> Iterator[ManualStep]:
    """Yield what the admin must still do once the files are in place."""
    yield from _host_steps(target, config) if target.root == HOST_ROOT else _image_steps(target)
    if target.config != DEFAULT_PATH:
        line = f"export RESURGE_CONFIG={shlex.quote(str(target.config))}"
        yield ManualStep("Jobs must find the config, so put this in every user's profile:", [line])
    if not (target.site.including_file or target.has_cached_conf):
        where = "slurmctld's slurm.conf" if target.site.is_configless else "each copy of slurm.conf"
        yield ManualStep(
            f"Once EVERY node has the hooks (Slurm drains any that does not), edit {where}:",
            [add_include_command(target.slurm_conf), "scontrol reconfigure"],
        )
    else:
        yield ManualStep(f"If {FRAGMENT} has changed, let Slurm read it:", ["scontrol reconfigure"])
    yield ManualStep("Check the installation:", [resurge_command("doctor")])


def _host_steps(target: InstallTarget, config: Config) -> Iterator[ManualStep]:
    yield ManualStep("Run this install on every other node, and on the hosts that submit jobs.")
    if agent_pids(config, target.local_nodes) or controller_pids(config):
        yield ManualStep("After an upgrade, restart the daemons.")
        return
    nodes = target.local_nodes if len(target.local_nodes) > 1 else []
    yield ManualStep("Start the agent on each node:", [start_command("agent", nodes)])
    yield ManualStep(
        "Start the controller on one submit host, and then set controller.enabled to true in the "
        "config of all hosts:",
        [start_command("controller"), enable_controller_command(str(target.config))],
    )


def _image_steps(target: InstallTarget) -> Iterator[ManualStep]:
    if not (target.root / target.python.relative_to("/")).parent.exists():
        yield ManualStep(f"Copy or mount Resurge's Python at {target.python} on the nodes.")
    enable = shlex.join(["systemctl", f"--root={target.root}", "enable", "resurge-agent"])
    yield ManualStep("Have the agent start at boot, and then deploy the image:", [enable])


def enable_controller_command(config: str) -> str:
    """Return the shell command that sets controller.enabled in a config file."""
    edit = "/^controller:/,/^[a-z]/s/^  enabled:.*/  enabled: true/"
    return shlex.join(["sed", "-i", edit, config])
