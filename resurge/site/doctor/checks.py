"""Runs the doctor's checks in order. One that cannot be made does not stop the others."""

import shlex
import socket
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from resurge.site.daemons import controller_pids
from resurge.site.doctor import cluster, installation
from resurge.site.doctor.rules import Site, judge_site
from resurge.site.doctor.settings import judge_fragment, judge_grace
from resurge.site.doctor.verdicts import finding, unchecked
from resurge.site.install import read_receipt
from resurge.site.slurm_conf import read_site_conf
from resurge.site.target import (
    HOST_ROOT,
    current_config,
    find_slurm_conf,
    find_target,
    resurge_command,
)
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.slurm.client import Slurm, SlurmError, is_paused
from slurm_hooks.slurm.model import Node, SlurmSettings
from slurm_hooks.slurm.settings import read_partitions, read_preemptibles


def check_site() -> Iterator[Finding]:
    """Yield the findings on the config, this host's files, the daemons and Slurm's settings."""
    try:
        config = current_config()
    except ResurgeError as error:
        yield finding("config", "file", "is invalid, so the hooks do nothing", False, str(error))
        return
    yield _judge_mode(config)
    yield from _guarded("install", "files", lambda: _check_installation(config))
    yield from installation.check_secrets(config, bool(controller_pids(config)))
    yield from _guarded("config", "node_tests", lambda: installation.check_test_python(config))
    yield from _guarded("controller", "daemon", lambda: cluster.check_controller(config))
    slurm = Slurm(config.slurm)
    try:
        settings, nodes = slurm.settings(), slurm.nodes().values()
    except SlurmError as error:
        yield unchecked("Slurm", "settings and nodes", error)
        return
    yield from judge_fragment(settings, config_path())
    yield from _guarded("Slurm", "settings", lambda: _check_rules(config, slurm, settings, nodes))
    yield from _guarded(
        "Slurm", "GraceTime", lambda: judge_grace(read_preemptibles(slurm, settings))
    )
    yield from _guarded("config", "names", lambda: _check_names(config, slurm, nodes))
    yield from _guarded("nodes", "agent", lambda: cluster.check_agents(config, slurm, nodes))


def _guarded(subject: str, name: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except (ResurgeError, OSError) as error:
        yield unchecked(subject, name, error)


def _judge_mode(config: Config) -> Finding:
    line = shlex.join(["sed", "-i", "s/^mode:.*/mode: enforce/", str(config_path())])
    advice = ""
    if config.mode == "observe" and config_path().exists():
        advice = f"Observe mode drains no node. When you are ready, run on all hosts:\n{line}"
    return Finding(Verdict.HEALTHY, "config", "mode", config.mode, advice=advice)


def _check_installation(config: Config) -> Iterator[Finding]:
    if not (receipt := read_receipt(HOST_ROOT, config_path())):
        reading = f"not installed in {config_path().parent}"
        yield finding("install", "files", reading, False, resurge_command("install"))
        return
    target = find_target(config, HOST_ROOT, Path(receipt.units), None)
    target = replace(target, python=Path(receipt.python))
    yield from installation.check_files(target)
    yield installation.judge_include(target)
    yield from installation.try_hooks(target)
    yield from installation.check_permissions(target)


def _check_rules(
    config: Config, slurm: Slurm, settings: SlurmSettings, nodes: Collection[Node]
) -> Iterator[Finding]:
    site = Site(settings, config, read_partitions(slurm), nodes)
    if controller_pids(config):
        site = replace(site, controller_host=socket.gethostname().partition(".")[0])
    with suppress(ResurgeError):  # Slurm does without that file
        cgroup_conf = find_slurm_conf(config, HOST_ROOT)[0].with_name("cgroup.conf")
        site = replace(site, cgroup_conf=read_site_conf(cgroup_conf))
    return judge_site(site)


def _check_names(config: Config, slurm: Slurm, nodes: Collection[Node]) -> Iterator[Finding]:
    """Check that Slurm has what the config names, and that Resurge is not paused."""
    partitions = {name for node in nodes for name in node.partitions}
    named = {
        "controller.partitions": config.controller.partitions,
        "controller.opt_in_partitions": config.controller.opt_in_partitions,
        "node_tests.partition": config.node_tests.partition.split(),
    }
    for key, names in named.items():
        if unknown := sorted(set(names) - partitions):
            advice = f"Choose among: {', '.join(sorted(partitions))}"
            reading = f"Slurm has no partition {', '.join(unknown)}"
            yield finding("config", key, reading, False, advice)
    if name := config.controller.spare_reservation:
        exists = slurm.has_reservation(name)
        advice = (
            f"scontrol create reservation ReservationName={shlex.quote(name)} NodeCnt=1 "
            "Users=-daemon Flags=FLEX StartTime=now Duration=infinite"
        )
        reading = name if exists else f"{name} does not exist"
        yield finding("config", "controller.spare_reservation", reading, exists, advice)
    if name := config.controller.recovery_qos:
        listed = slurm.run("sacctmgr", "-nP", "show", "qos", "format=Name").split()
        exists = name.lower() in listed
        advice = f"sacctmgr add qos {shlex.quote(name)}"
        reading = name if exists else f"{name} does not exist"
        yield finding("config", "controller.recovery_qos", reading, exists, advice)
    if is_paused(slurm):
        reading, advice = "paused: no node is drained or resumed", resurge_command("unpause")
        yield finding("cluster", "pause", reading, False, advice, Verdict.WARNING)
