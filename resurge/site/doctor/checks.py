"""The doctor's list. A check that cannot be made does not keep the others from it."""

import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from resurge.site.daemons import controller_pids
from resurge.site.doctor import cluster, installation
from resurge.site.doctor.settings import judge_fragment, judge_grace, judge_settings
from resurge.site.doctor.verdicts import finding, unchecked
from resurge.site.install import read_receipt
from resurge.site.target import HOST_ROOT, current_config, find_target, resurge_command
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.node.config_drift import local_nodes
from slurm_hooks.slurm.client import Slurm, SlurmError, is_paused
from slurm_hooks.slurm.model import Node
from slurm_hooks.slurm.settings import read_preemptibles


def check_site() -> Iterator[Finding]:
    try:
        config = current_config()
    except ResurgeError as error:
        yield finding("config", "file", "cannot be used, so hooks do nothing", False, str(error))
        return
    yield _judge_mode(config)
    yield from _attempt("install", "files", lambda: _check_installation(config))
    yield from installation.check_secrets(config, bool(controller_pids(config)))
    yield from _attempt("controller", "daemon", lambda: cluster.check_controller(config))
    slurm = Slurm(config.slurm)
    try:
        settings, nodes = slurm.settings(), slurm.nodes().values()
    except SlurmError as error:
        yield unchecked("Slurm", "settings and nodes", error)
        return
    yield from judge_fragment(settings, config_path())
    yield from judge_settings(settings, config)
    yield from _attempt(
        "Slurm", "GraceTime", lambda: judge_grace(read_preemptibles(slurm, settings))
    )
    yield from _attempt("config", "names", lambda: _check_names(config, slurm, nodes))
    yield from _attempt(
        "nodes", "agent", lambda: cluster.check_agents(config, slurm, nodes, local_nodes(config))
    )


def _attempt(subject: str, name: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except (ResurgeError, OSError) as error:
        yield unchecked(subject, name, error)


def _judge_mode(config: Config) -> Finding:
    line = shlex.join(["sed", "-i", "s/^mode:.*/mode: enforce/", str(config_path())])
    is_on_trial = config.mode == "observe" and config_path().exists()
    advice = f"No node is drained. When you are ready, on all hosts:\n{line}" * is_on_trial
    return Finding(Verdict.HEALTHY, "config", "mode", config.mode, advice=advice)


def _check_installation(config: Config) -> Iterator[Finding]:
    if not (receipt := read_receipt(HOST_ROOT, config_path())):
        reading = f"there are none in {config_path().parent}"
        yield finding("install", "files", reading, False, resurge_command("install"))
        return
    target = find_target(config, HOST_ROOT, Path(receipt.units), None)
    target = replace(target, python=Path(receipt.python))
    yield from installation.check_files(target)
    yield installation.judge_include(target)
    yield from installation.try_hooks(target)
    yield from installation.check_permissions(target)


def _check_names(config: Config, slurm: Slurm, nodes: Collection[Node]) -> Iterator[Finding]:
    """Whether Slurm has what the config names, and whether it holds a pause."""
    rules, partitions = config.controller, {name for node in nodes for name in node.partitions}
    for key in ("partitions", "opt_in_partitions"):
        if unknown := sorted(set(getattr(rules, key)) - partitions):
            advice = f"Choose among: {', '.join(sorted(partitions))}"
            yield finding("config", f"controller.{key}", f"no {', '.join(unknown)}", False, advice)
    if name := rules.spare_reservation:
        is_there = slurm.has_reservation(name)
        advice = (
            f"scontrol create reservation ReservationName={shlex.quote(name)} NodeCnt=1 "
            "Users=-daemon Flags=FLEX StartTime=now Duration=infinite"
        )
        reading = name if is_there else f"no {name}"
        yield finding("config", "controller.spare_reservation", reading, is_there, advice)
    if name := rules.recovery_qos:
        listed = slurm.run("sacctmgr", "-nP", "show", "qos", "format=Name").split()
        is_there, advice = name.lower() in listed, f"sacctmgr add qos {shlex.quote(name)}"
        reading = name if is_there else f"no {name}"
        yield finding("config", "controller.recovery_qos", reading, is_there, advice)
    if is_paused(slurm):
        reading, advice = "no node is drained or returned", resurge_command("unpause")
        yield finding("cluster", "pause", reading, False, advice, Verdict.WARNING)
