"""Checks of the agents on all nodes, and of the controller."""

import shlex
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from requeue.controller.work_queue import ControllerCursor
from requeue.ledger.leader_election import LeaderElection
from requeue.ledger.ledger import Ledger, ledger_path
from resurge.site.daemons import controller_pids, node_config, start_command
from resurge.site.doctor.verdicts import finding, unchecked
from resurge.site.install import enable_controller_command
from resurge.site.target import resurge_command
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.hostlist import expand, host_list
from slurm_hooks.node.config_drift import BROKEN, local_fingerprint
from slurm_hooks.node.job_channel import agent_listens, ask_for_check
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Node
from slurm_hooks.slurm.node_fingerprint import NodeFingerprint, parse_fingerprint, read_extras

_SECONDS_FOR_AN_AGENT = 8  # it heeds a request within five
_SECONDS_FOR_A_PASS = 60
_ASLEEP = {"down", "future", "not_responding", "powered_down", "powering_down", "powering_up"}


def check_agents(
    config: Config, slurm: Slurm, nodes: Collection[Node], local: Sequence[str]
) -> Iterator[Finding]:
    """This host's are asked directly. The others are known by the marks that they have posted."""
    several, own = local if len(local) > 1 else [], local_fingerprint(config)
    if several:
        advice = f"Under `node` in the config:\nrun_dir: {config.node.run_dir}/{{node}}"
        is_apart = "{node}" in config.node.run_dir
        yield finding("config", "node.run_dir", config.node.run_dir, is_apart, advice)
    dead = [name for name in local if not agent_listens(node_config(config, name))]
    if dead:
        advice = start_command("agent", dead if several else [])
        yield finding(host_list(dead), "agent", "does not run", False, advice)

    extras = _fresh_extras(config, slurm, [name for name in local if name not in dead], own)
    groups = defaultdict(list)
    for node in nodes:
        if node.name not in dead and node.states.isdisjoint(_ASLEEP):
            extra = extras.get(node.name, "")
            groups[parse_fingerprint(extra) or bool(extra)].append(node.name)
    for mark, names in groups.items():
        yield from judge_fingerprint(host_list(names), mark, own)


def judge_fingerprint(
    nodes: str, mark: NodeFingerprint | bool, own: NodeFingerprint
) -> Iterator[Finding]:
    """In the place of a mark, whether the site uses the nodes' Extra for something else."""
    install, path = resurge_command("install"), shlex.quote(str(config_path()))
    on_each = f"for n in $(scontrol show hostnames {shlex.quote(nodes)}); do"
    copy = f"{on_each} scp {path} $n:{path}; done\nAgents report anew within a minute."
    if mark is True:
        yield unchecked(nodes, "agent", "their Extra in Slurm is in other use", "Run this there.")
    elif mark is False:
        advice = f"On each of them:\n{install}\n{start_command('agent')}"
        yield finding(nodes, "agent", "none has reported", False, advice)
    elif mark.release != own.release:
        advice = f"Install one release everywhere, and then:\n{install}\n"
        advice += "systemctl restart resurge-agent"
        reading = f"{mark.release}, and here {own.release}"
        yield finding(nodes, "release", reading, False, advice, Verdict.WARNING)
    elif mark == own:
        yield finding(nodes, "agent", f"runs {own.release}, with this config and hooks", True, "")
    else:
        if mark.config == BROKEN:
            yield finding(nodes, "config", "cannot be read, so the hooks do nothing", False, copy)
        elif mark.config != own.config:
            yield finding(nodes, "config", "differs from this host's", False, copy, Verdict.WARNING)
        if mark.hooks != own.hooks:
            advice = f"On each of them, with the same Python as here:\n{install}"
            yield finding(nodes, "hooks", "differ from this host's", False, advice, Verdict.WARNING)


def check_controller(config: Config) -> Iterator[Finding]:
    ledger, is_elsewhere = ledger_path(config.controller), False
    if config.redis.url:
        peers = LeaderElection(config.redis)
        is_elsewhere = bool(peers.other_leader())
        yield from _judge_redis(peers)
    is_enabled, start = config.controller.enabled, start_command("controller")
    if controller_pids(config):
        book = Ledger.if_readable(ledger)
        bookmark = ControllerCursor.from_text(book.note("bookmark")) if book else None
        age = time.time() - bookmark.time if bookmark else 0
        is_well = age < _SECONDS_FOR_A_PASS + config.controller.poll_interval
        reading = "runs here" if is_well else f"has finished no pass for {age:.0f} s"
        advice = "journalctl -u resurge-controller\nsystemctl restart resurge-controller"
        yield finding("controller", "daemon", reading, is_well, advice)
    elif is_elsewhere:
        yield finding("controller", "daemon", "holds its lease in Redis", True, "")
    else:
        if not is_enabled:
            reading = "none here; without one, a job that dies without a word stays down"
            yield finding("controller", "daemon", reading, False, start, Verdict.WARNING)
        elif Ledger.if_readable(ledger) or (config.redis.url and not peers.server.trouble):
            yield finding(
                "controller", "daemon", "does not run, so no job comes back", False, start
            )
        else:
            advice = f"Run this as root on the controller's host. If there is none:\n{start}"
            yield unchecked("controller", "daemon", "not to be seen from here", advice)
        return
    advice = f"On all hosts:\n{enable_controller_command(str(config_path()))}"
    reading = "true" if is_enabled else "false, so jobs also bring themselves back"
    yield finding("config", "controller.enabled", reading, is_enabled, advice, Verdict.WARNING)


def _judge_redis(peers: LeaderElection) -> Iterator[Finding]:
    trouble, advice = peers.server.trouble, "Start it, or mend redis.url and redis.password_file."
    yield finding("Redis", "server", trouble or "answers", not trouble, advice, Verdict.WARNING)
    if not trouble and peers.server.is_open_to_all():
        advice = "Set requirepass in redis.conf, and put that password in redis.password_file."
        yield finding("Redis", "password", "any user can write to it", False, advice)


def _fresh_extras(
    config: Config, slurm: Slurm, local: list[str], own: NodeFingerprint
) -> Mapping[str, str]:
    """An admin who has just edited the config should not hear that this very host differs."""
    deadline = time.monotonic() + _SECONDS_FOR_AN_AGENT
    while True:
        extras = {n: extra for names, extra in read_extras(slurm).items() for n in expand(names)}
        ours = (name for name in local if not extras.get(name) or parse_fingerprint(extras[name]))
        behind = [name for name in ours if extras.get(name) != str(own)]
        if not behind or time.monotonic() > deadline:
            return extras
        for name in behind:
            ask_for_check(node_config(config, name))
        time.sleep(0.5)
