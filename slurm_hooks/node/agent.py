"""The node's daemon: it acts on a fault as it happens, and brings the node back afterwards."""

import math
import os
import random
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding
from slurm_hooks.core.log import log
from slurm_hooks.core.processes import reap_children
from slurm_hooks.health.kernel_log import KernelLog, judge_kernel_log
from slurm_hooks.health.probes import collect
from slurm_hooks.node.check import CheckResult, check_node, observe_only_reason, sync_with_slurm
from slurm_hooks.node.config_drift import local_fingerprint, local_nodes
from slurm_hooks.node.job_channel import CheckTrigger
from slurm_hooks.node.probe_sets import routine_probes
from slurm_hooks.node.remediation.remediator import Remediator
from slurm_hooks.node.state import journal_files, node_state, read_state, run_dir
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.model import parse_drain_record, with_drain_record
from slurm_hooks.slurm.node_fingerprint import NodeFingerprint, publish_fingerprint

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 5
_SECONDS_BETWEEN_REQUESTS = 5  # anyone on the node can make one
_SECONDS_BETWEEN_CALLS = 3600  # to Slurm, from a node in service


@dataclass
class AgentStats:
    """How the agent itself is doing."""

    last_check: float = 0
    check_seconds: float = 0
    findings: Sequence[Finding] = ()
    failed_checks: int = 0
    config_error: str = ""


class NodeAgent:
    def __init__(self, config: Config) -> None:
        self._config, node = config, config.node
        _learn_name(config)
        path = node.path(node.kernel_log)
        try:
            self._kernel_log = KernelLog(path)
        except OSError as error:
            raise ResurgeError(
                f"cannot read {path}: {error.strerror}; run as root, or set node.kernel_log"
            ) from None
        log.info("the agent of %s follows %s; mode is %s", node.slurm_name, path, config.mode)
        run_dir(node)
        self._requests, self._recovery = CheckTrigger(node), Remediator(self._follow_kernel)
        self._next_check = self._next_call = self._next_request = 0.0
        self._is_wanted = False
        self._heard: set[Finding] = set()  # since the last check, so that a flood is one event
        self._boot_id, self._vitals = "", AgentStats()
        self._posted: NodeFingerprint | None = None

    def run(self) -> NoReturn:
        if self._config.redis.url:
            threading.Thread(target=_stream_journal, args=(self._config,), daemon=True).start()
        if self._config.metrics.agent_port:
            from slurm_hooks.node.api import serve_agent  # others need not load its libraries

            serve_agent(self._config, self._vitals)
        while True:
            try:
                self._follow_kernel()
                if self._is_asked() or time.monotonic() >= self._next_check:
                    self._next_check = self._check() + time.monotonic()
            except (ResurgeError, OSError) as error:
                log.error("the check failed, and will be repeated: %s", error)
                self._vitals.failed_checks += 1
                self._next_check = time.monotonic() + _RETRY_SECONDS
            time.sleep(_POLL_SECONDS)
            reap_children()  # its probes, which nobody waits for

    def _follow_kernel(self) -> bool:
        """The line only wakes us. The check reads it again, by the cursor that hooks share."""
        try:
            lines = self._kernel_log.new_lines()
            events = judge_kernel_log(lines, self._config.kernel)
        except OSError:
            return True  # the next check says so
        faults = {event for event in events if event.is_fault}
        if faults - self._heard:
            self._heard |= faults
            with suppress(SlurmError):  # the next check tries again, and says so
                check_node(self._reread_config())
        self._is_wanted |= bool(events)
        return True

    def _is_asked(self) -> bool:
        if time.monotonic() < self._next_request:
            return False
        if is_requested := self._requests.take():
            log.info("a check was asked for")
            self._next_call = 0  # it may be a drill
        if is_asked := is_requested or self._is_wanted:
            self._is_wanted = False
            self._next_request = time.monotonic() + _SECONDS_BETWEEN_REQUESTS
        return is_asked

    def _check(self) -> float:
        """Return the seconds until the next."""
        self._heard, vitals, started = set(), self._vitals, time.monotonic()
        config = self._reread_config()
        self._call_slurm()
        self._post_mark()
        probes = routine_probes(config, is_quick=False)
        outcome = check_node(config, collect(probes, run_dir(config.node), self._follow_kernel))
        vitals.last_check, vitals.check_seconds = time.time(), time.monotonic() - started
        vitals.findings = outcome.findings
        # Nodes that the breaker has turned away together should not try again together.
        interval = config.node.check_interval * random.uniform(0.8, 1)
        pause = min(interval, _until_patience_ends(outcome))
        if outcome.state.out_by == "resurge":
            return min(pause, self._recovery.advance(config, outcome))
        self._recovery = Remediator(self._follow_kernel)
        return pause

    def _reread_config(self) -> Config:
        try:
            self._config, self._vitals.config_error = load_config(), ""
        except ResurgeError as error:
            if str(error) != self._vitals.config_error:
                log.error("going on with the config as it was: %s", error)
            self._vitals.config_error = str(error)
        return self._config

    def _call_slurm(self) -> None:
        """To learn how many GPUs it hands out, and whether a reboot has made us forget a drain."""
        config, slurm = self._config, Slurm(self._config.slurm)
        boot_id = read_state(config.node).boot_id
        if boot_id == self._boot_id and time.monotonic() < self._next_call:
            return
        if boot_id != self._boot_id:
            self._boot_id, self._recovery = boot_id, Remediator(self._follow_kernel)
        self._next_call = time.monotonic() + config.node.check_interval / 2
        try:
            node = slurm.node(config.node.slurm_name)
        except SlurmError as error:
            log.error("%s", error)
            return
        self._next_call = time.monotonic() + _SECONDS_BETWEEN_CALLS * random.uniform(0.5, 1)
        self._posted = None  # Slurm may have lost it
        with node_state(config.node) as state:
            if not state.out_by:  # else each check asks, and under the lock
                sync_with_slurm(config, state, node)
        if not (case := parse_drain_record(node.comment)):
            return
        ends = max(
            case.probation_ends or case.drained + config.recovery.probation, case.drill_until
        )
        if time.time() > ends and not (node.out_of_service or observe_only_reason(config, slurm)):
            slurm.update_node(node.name, Comment=with_drain_record(node.comment, None))

    def _post_mark(self) -> None:
        """Only once for each change, and again after each call that Slurm has answered."""
        config = self._config
        mark = local_fingerprint(None if self._vitals.config_error else config)
        if mark == self._posted:
            return
        self._posted = mark
        try:
            publish_fingerprint(Slurm(config.slurm), config.node.slurm_name, mark)
        except Unreachable:
            self._next_call = 0
        except SlurmError as error:
            log.error("`resurge doctor` will not hear of this agent: %s", error)


def _learn_name(config: Config) -> None:
    """Slurm tells the hooks their node's name, which need not be the host's, but not the agent."""
    names = local_nodes(config)
    if len(names) > 1 and config.node.slurm_name not in names:
        raise ResurgeError(
            f"this host is {len(names)} nodes; start an agent for each, "
            f"as in `SLURMD_NODENAME={names[0]} resurge agent`"
        )
    if len(names) == 1:
        os.environ["SLURMD_NODENAME"] = names[0]


def _stream_journal(config: Config) -> None:
    # Here, because redis would only take memory in an agent that has no use for it.
    from slurm_hooks.stream.outbox import Outbox
    from slurm_hooks.stream.redis_client import RedisClient

    Outbox(RedisClient(config.redis), journal_files(config.node, config.node.slurm_name)).run()


def _until_patience_ends(outcome: CheckResult) -> float:
    sightings = outcome.state.seen_times
    waiting = (f for f in outcome.findings if f.key in sightings and not f.is_fault)
    ends = (sightings[found.key][0] + found.min_duration - time.time() for found in waiting)
    return min((seconds for seconds in ends if seconds > -1), default=math.inf)
