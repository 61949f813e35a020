"""`resurge install --undo`. It removes only what it knows to be Resurge's, file by file."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from requeue.ledger.ledger import ledger_path
from resurge.site.daemons import agent_pids, controller_pids, node_config, stop_command
from resurge.site.files import HOOKS, UNITS, hook_path
from resurge.site.install import InstallReceipt, ManualStep, receipt_path, require_writable
from resurge.site.slurm_conf import remove_include_command
from resurge.site.target import HOST_ROOT, find_slurm_conf, locate
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.node.config_drift import local_nodes
from slurm_hooks.slurm.client import Slurm, SlurmError, is_paused, unpause
from slurm_hooks.slurm.model import parse_drain_record, with_drain_record
from slurm_hooks.slurm.node_fingerprint import parse_fingerprint, read_extras

_IN_RUN_DIR = ("state.json", "state.lock", "check-please", "agent-missed", "leave-*", "probe-*")
_IN_STATE_DIR = ("baseline.json", "events*.jsonl", "last-sent.json", "evidence/*.tar.gz")


@dataclass
class RemovalPlan:
    files: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # each goes only if it is empty by then


def uninstall_blockers(config: Config, root: Path) -> Iterator[ManualStep]:
    """Slurm does not start without an included file, and drains a node whose prolog is gone."""
    includer = None
    with suppress(ResurgeError):  # Slurm itself may have been removed
        includer = find_slurm_conf(config, root)[1].including_file
    if includer and locate(root, includer).exists():
        commands = [remove_include_command(locate(root, includer))]
        commands += ["scontrol reconfigure"] * (root == HOST_ROOT)
        yield ManualStep(
            "Take the Include line out of slurm.conf (if configless, slurmctld's):", commands
        )
    if root != HOST_ROOT:
        return
    if not includer and _slurm_runs_hooks(config):
        yield ManualStep("Slurm still runs the hooks:", ["scontrol reconfigure"])
    running = {"agent": agent_pids(config, _nodes(config)), "controller": controller_pids(config)}
    if commands := [stop_command(daemon, pids) for daemon, pids in running.items() if pids]:
        yield ManualStep("Stop the daemons:", commands)


def plan_removal(config: Config, root: Path, receipt: InstallReceipt) -> RemovalPlan:
    """The config and the receipt go last, so that an undo that is broken off can be run again."""
    own = _written_by_daemons(config) if root == HOST_ROOT else RemovalPlan()
    units = locate(root, Path(receipt.units))
    own.files += [link for name in UNITS for link in units.glob(f"*.wants/{name}")]
    installed = sorted(map(Path, receipt.files), key=lambda path: path == config_path())
    installed.append(receipt_path(config_path()))
    own.files += [locate(root, path.parent) / path.name for path in installed]
    own.folders += [locate(root, Path(folder)) for folder in receipt.folders]
    return RemovalPlan(
        [path for path in dict.fromkeys(own.files) if os.path.lexists(path)],
        sorted({folder for folder in own.folders if folder.is_dir()}, reverse=True),
    )


def remove(config: Config, root: Path, removal: RemovalPlan) -> list[ManualStep]:
    """Return what is left to the admin."""
    require_writable(removal.files)
    left = list(_clear_slurm(Slurm(config.slurm))) if root == HOST_ROOT else []
    for path in removal.files:
        path.unlink(missing_ok=True)
    for folder in removal.folders:
        with suppress(OSError):
            folder.rmdir()
    kept = [folder for folder in removal.folders if folder.name == "resurge" and folder.exists()]
    return left + [ManualStep(f"{folder} stays, since it holds other files.") for folder in kept]


def _nodes(config: Config) -> list[str]:
    return local_nodes(config) or [config.node.slurm_name]


def _slurm_runs_hooks(config: Config) -> bool:
    with suppress(SlurmError):
        settings = Slurm(config.slurm).settings()
        return any(str(hook_path(key, config_path())) in settings.all(key) for key in HOOKS)
    return False


def _written_by_daemons(config: Config) -> RemovalPlan:
    ledger = ledger_path(config.controller)
    files = [Path(f"{ledger}{end}") for end in ("", "-wal", "-shm")]
    folders = []
    for node in (node_config(config, name) for name in _nodes(config)):
        run, state = node.path(node.run_dir), node.path(node.state_dir)
        for folder, patterns in ((run, _IN_RUN_DIR), (state, _IN_STATE_DIR)):
            files += [path for pattern in patterns for path in sorted(folder.glob(pattern))]
        folders += [run, state, state / "evidence"]
    above = {parent for path in (ledger, *folders) for parent in path.parents}
    return RemovalPlan(files, folders + [folder for folder in above if folder.name == "resurge"])


def _clear_slurm(slurm: Slurm) -> Iterator[ManualStep]:
    """For all nodes, since no undo runs on one that boots from an image."""
    try:
        for names, extra in read_extras(slurm).items():
            if parse_fingerprint(extra):
                slurm.update_node(names, Extra="")
        if is_paused(slurm):
            unpause(slurm)
        for node in slurm.nodes().values():
            if parse_drain_record(node.comment):
                slurm.update_node(node.name, Comment=with_drain_record(node.comment, None))
            if node.drained_by_resurge:
                resume = f"scontrol update NodeName={node.name} State=RESUME"
                yield ManualStep(
                    f"{node.name} stays drained ({node.fault}). Once it is well:", [resume]
                )
    except SlurmError as error:
        yield ManualStep(f"Resurge's notes may be left in the nodes' Extra and Comment: {error}")
