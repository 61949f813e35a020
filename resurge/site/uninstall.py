"""Implements `resurge install --undo`, which removes only files that it knows to be Resurge's."""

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
from slurm_hooks.core.hostlist import format_host_list
from slurm_hooks.node.self_report import local_nodes
from slurm_hooks.slurm.client import Slurm, SlurmError, is_paused, unpause
from slurm_hooks.slurm.model import parse_drain_record, with_drain_record
from slurm_hooks.slurm.node_extra import parse_fingerprint, read_extras

_RUN_DIR_FILES = (
    *("state.json", "state.lock", "burn-in.lock", "check-please", "agent-missed"),
    *("leave-*", "probe-*"),
)
_STATE_DIR_FILES = (
    "baseline.json",
    "drain-record.json",
    "events*.jsonl",
    "last-sent.json",
    "evidence/*.tar.gz",
)


@dataclass
class RemovalPlan:
    """Lists what to remove. A directory is removed only if it is empty by then."""

    files: list[Path] = field(default_factory=list)
    directories: list[Path] = field(default_factory=list)


def uninstall_blockers(config: Config, root: Path) -> Iterator[ManualStep]:
    """Yield what the admin must do before Resurge's files can be removed safely."""
    # Slurm does not start without an included file, and drains a node whose prolog is gone.
    including_file = None
    with suppress(ResurgeError):  # Slurm itself may have been removed
        including_file = find_slurm_conf(config, root)[1].including_file
    if including_file and locate(root, including_file).exists():
        commands = [remove_include_command(locate(root, including_file))]
        commands += ["scontrol reconfigure"] if root == HOST_ROOT else []
        yield ManualStep("Remove the Include line (if configless, on slurmctld's host):", commands)
    if root != HOST_ROOT:
        return
    if not including_file and _slurm_runs_hooks(config):
        yield ManualStep("Slurm still runs the hooks:", ["scontrol reconfigure"])
    agents = agent_pids(config, _node_names(config))
    running = {"agent": agents, "controller": controller_pids(config)}
    if commands := [stop_command(daemon, pids) for daemon, pids in running.items() if pids]:
        yield ManualStep("Stop the daemons:", commands)


def plan_removal(config: Config, root: Path, receipt: InstallReceipt) -> RemovalPlan:
    """List the files, with the config and the receipt last, so an interrupted undo can rerun."""
    plan = _written_by_daemons(config) if root == HOST_ROOT else RemovalPlan()
    units = locate(root, Path(receipt.units))
    plan.files += [link for name in UNITS for link in units.glob(f"*.wants/{name}")]
    installed = sorted(map(Path, receipt.files), key=lambda path: path == config_path())
    installed.append(receipt_path(config_path()))
    plan.files += [locate(root, path.parent) / path.name for path in installed]
    plan.directories += [locate(root, Path(directory)) for directory in receipt.directories]
    return RemovalPlan(
        [path for path in dict.fromkeys(plan.files) if os.path.lexists(path)],
        sorted({directory for directory in plan.directories if directory.is_dir()}, reverse=True),
    )


def uninstall(config: Config, root: Path, plan: RemovalPlan) -> list[ManualStep]:
    """Remove the files and Resurge's state in Slurm, and return what is left to the admin."""
    require_writable(plan.files)
    steps = list(_clear_slurm(Slurm(config.slurm))) if root == HOST_ROOT else []
    for path in plan.files:
        path.unlink(missing_ok=True)
    for directory in plan.directories:
        with suppress(OSError):
            directory.rmdir()
    kept = [path for path in plan.directories if path.name == "resurge" and path.exists()]
    return steps + [ManualStep(f"{path} stays, since it holds other files.") for path in kept]


def _node_names(config: Config) -> list[str]:
    return local_nodes(config) or [config.node.slurm_name]


def _slurm_runs_hooks(config: Config) -> bool:
    with suppress(SlurmError):
        settings = Slurm(config.slurm).settings()
        return any(str(hook_path(key, config_path())) in settings.all(key) for key in HOOKS)
    return False


def _written_by_daemons(config: Config) -> RemovalPlan:
    ledger = ledger_path(config.controller)
    files = [Path(f"{ledger}{end}") for end in ("", "-wal", "-shm")]
    directories = []
    for node in (node_config(config, name) for name in _node_names(config)):
        run, state = node.path(node.run_dir), node.path(node.state_dir)
        for directory, patterns in ((run, _RUN_DIR_FILES), (state, _STATE_DIR_FILES)):
            files += [path for pattern in patterns for path in sorted(directory.glob(pattern))]
        directories += [run, state, state / "evidence"]
    parents = {parent for path in (ledger, *directories) for parent in path.parents}
    return RemovalPlan(files, directories + [path for path in parents if path.name == "resurge"])


def _clear_slurm(slurm: Slurm) -> Iterator[ManualStep]:
    """Clear Resurge's state from all nodes, since no undo runs on one that boots an image."""
    try:
        if ours := [name for name, extra in read_extras(slurm).items() if parse_fingerprint(extra)]:
            slurm.update_node(format_host_list(ours), Extra="")
        if is_paused(slurm):
            unpause(slurm)
        for node in slurm.nodes().values():
            if parse_drain_record(node.comment):
                slurm.update_node(node.name, Comment=with_drain_record(node.comment, None))
            if node.drained_by_resurge or node.evacuation:
                why = "; ".join(filter(None, (node.fault, node.evacuation)))
                resume = f"scontrol update NodeName={node.name} State=RESUME"
                yield ManualStep(f"{node.name} stays drained ({why}). Once fixed:", [resume])
        for job in slurm.jobs(owner=os.geteuid()):
            if job.is_node_test and not job.ended:  # one that holds results would wait for ever
                slurm.cancel(job)
    except SlurmError as error:
        yield ManualStep(f"Resurge's data may be left in the nodes' Extra and Comment: {error}")
