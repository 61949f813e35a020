"""Checks the agents on all nodes, and the controller."""

import shlex
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from requeue.controller.work_queue import ControllerCursor
from requeue.ledger.leader_election import LeaderElection
from requeue.ledger.ledger import Ledger, ledger_path
from resurge.site.daemons import controller_pids, node_config, start_command
from resurge.site.doctor.rules import judge_redis_version
from resurge.site.doctor.verdicts import finding, unchecked
from resurge.site.install import enable_controller_command
from resurge.site.target import resurge_command
from slurm_hooks.core.config import Config, config_path
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.hostlist import format_host_list
from slurm_hooks.node.job_channel import is_agent_listening, request_check
from slurm_hooks.node.self_report import BROKEN_CONFIG, local_fingerprint, local_nodes
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Node
from slurm_hooks.slurm.node_extra import NodeFingerprint, parse_fingerprint, read_extras

_AGENT_TIMEOUT = 8  # an agent answers a request for a check within 5 s
_CONTROLLER_PASS_TIMEOUT = 60
_OFFLINE = {"down", "future", "not_responding", "powered_down", "powering_down", "powering_up"}


def check_agents(config: Config, slurm: Slurm, nodes: Collection[Node]) -> Iterator[Finding]:
    """Check this host's agents directly, and the others by the fingerprints in Slurm's Extra."""
    local = local_nodes(config)
    own = local_fingerprint(config)
    if is_shared_host := len(local) > 1:
        advice = f"Under `node` in the config:\nrun_dir: {config.node.run_dir}/{{node}}"
        is_per_node = "{node}" in config.node.run_dir
        yield finding("config", "node.run_dir", config.node.run_dir, is_per_node, advice)
    dead = [name for name in local if not is_agent_listening(node_config(config, name))]
    if dead:
        advice = start_command("agent", dead if is_shared_host else [])
        yield finding(format_host_list(dead), "agent", "is not running", False, advice)

    extras = _fresh_extras(config, slurm, [name for name in local if name not in dead], own)
    groups = defaultdict(list)
    for node in nodes:
        if node.name not in dead and node.states.isdisjoint(_OFFLINE):
            extra = extras.get(node.name, "")
            groups[parse_fingerprint(extra), bool(extra)].append(node.name)
    for (theirs, has_extra), names in groups.items():
        yield from judge_fingerprint(format_host_list(names), theirs, own, has_extra)


def judge_fingerprint(
    nodes: str, theirs: NodeFingerprint | None, own: NodeFingerprint, has_extra: bool
) -> Iterator[Finding]:
    """Compare some nodes' release, config and hooks with this host's."""
    install, path = resurge_command("install"), shlex.quote(str(config_path()))
    on_each = f"for n in $(scontrol show hostnames {shlex.quote(nodes)}); do"
    copy = f"{on_each} scp {path} $n:{path}; done\nAgents report again within a minute."
    if not theirs and has_extra:
        advice = "Run `resurge doctor` on those nodes."
        yield unchecked(nodes, "agent", "the site uses their Extra field in Slurm", advice)
    elif not theirs:
        advice = f"On each of them:\n{install}\n{start_command('agent')}"
        yield finding(nodes, "agent", "no agent has reported", False, advice)
    elif theirs.release != own.release:
        advice = f"Install one release everywhere, and then:\n{install}\n"
        advice += "systemctl restart resurge-agent"
        reading = f"{theirs.release}, but this host has {own.release}"
        yield finding(nodes, "release", reading, False, advice, Verdict.WARNING)
    elif theirs == own:
        yield finding(nodes, "agent", f"runs {own.release}, with this config and hooks", True, "")
    else:
        if theirs.config == BROKEN_CONFIG:
            yield finding(nodes, "config", "cannot be read, so the hooks do nothing", False, copy)
        elif theirs.config != own.config:
            yield finding(nodes, "config", "differs from this host's", False, copy, Verdict.WARNING)
        if theirs.hooks != own.hooks:
            advice = f"On each of them, with the same Python as here:\n{install}"
            yield finding(nodes, "hooks", "differ from this host's", False, advice, Verdict.WARNING)


def check_controller(config: Config) -> Iterator[Finding]:
    """Check that a controller runs, on this host or, according to Redis, on another."""
    ledger_file, start = ledger_path(config.controller), start_command("controller")
    is_enabled = config.controller.enabled
    has_lease = has_redis = False
    if config.redis.url:
        election = LeaderElection(config.redis)
        has_lease = bool(election.other_leader())
        yield from _judge_redis(election)
        has_redis = not election.redis.last_error
    if controller_pids(config):
        ledger = Ledger.if_readable(ledger_file)
        cursor = ControllerCursor.from_text(ledger.metadata("bookmark")) if ledger else None
        age = time.time() - cursor.time if cursor else 0
        is_ok = age < _CONTROLLER_PASS_TIMEOUT + config.controller.poll_interval
        reading = "runs here" if is_ok else f"has not finished a polling pass for {age:.0f} s"
        advice = "journalctl -u resurge-controller\nsystemctl restart resurge-controller"
        yield finding("controller", "daemon", reading, is_ok, advice)
    elif has_lease:
        yield finding("controller", "daemon", "holds its lease in Redis", True, "")
    else:
        if not is_enabled:
            reading = "none here; without one, a job that is killed outright is not resubmitted"
            yield finding("controller", "daemon", reading, False, start, Verdict.WARNING)
        elif has_redis or Ledger.if_readable(ledger_file):
            reading = "is not running, so no job is resubmitted"
            yield finding("controller", "daemon", reading, False, start)
        else:
            advice = f"Run this as root on the controller's host. If there is none:\n{start}"
            yield unchecked("controller", "daemon", "cannot be seen from this host", advice)
        return
    advice = f"On all hosts:\n{enable_controller_command(str(config_path()))}"
    reading = "true" if is_enabled else "false, so jobs also resubmit themselves"
    yield finding("config", "controller.enabled", reading, is_enabled, advice, Verdict.WARNING)


def _judge_redis(election: LeaderElection) -> Iterator[Finding]:
    error = election.redis.last_error
    advice = "Start it, or fix redis.url and redis.password_file."
    yield finding("Redis", "server", error or "answers", not error, advice, Verdict.WARNING)
    if not error and (server := election.redis.call(lambda client: client.info("server"))):
        yield judge_redis_version(str(server.get("redis_version", "")))
    if not error and election.redis.allows_anonymous():
        advice = "Set requirepass in redis.conf, and put that password in redis.password_file."
        yield finding("Redis", "password", "any user can write to it", False, advice)


def _fresh_extras(
    config: Config, slurm: Slurm, local: list[str], own: NodeFingerprint
) -> Mapping[str, str]:
    """Read each node's Extra, once this host's agents have caught up with any config edit."""
    deadline = time.monotonic() + _AGENT_TIMEOUT
    while True:
        extras = read_extras(slurm)
        ours = (name for name in local if not extras.get(name) or parse_fingerprint(extras[name]))
        behind = [name for name in ours if parse_fingerprint(extras.get(name, "")) != own]
        if not behind or time.monotonic() > deadline:
            return extras
        for name in behind:
            request_check(node_config(config, name))
        time.sleep(0.5)
