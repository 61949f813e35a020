"""The node's daemon: it acts on a fault as it happens, and remediates the node afterwards."""

import faulthandler
import math
import os
import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding
from slurm_hooks.core.log import log
from slurm_hooks.core.processes import reap_children
from slurm_hooks.core.systemd import notify_systemd
from slurm_hooks.health.kernel_log import KernelLog, judge_kernel_log
from slurm_hooks.health.probes import collect
from slurm_hooks.node.check import (
    CheckResult,
    check_node,
    follow_evacuation,
    observe_only_reason,
    sync_with_slurm,
)
from slurm_hooks.node.drain_record import read_copy, read_node, write_record
from slurm_hooks.node.drill import end_drill_if_due, is_drained_for_drill, start_drill_if_requested
from slurm_hooks.node.job_channel import CheckTrigger
from slurm_hooks.node.node_name import with_node_name
from slurm_hooks.node.probe_sets import routine_probes
from slurm_hooks.node.remediation.remediator import Remediator
from slurm_hooks.node.self_report import Publisher, local_fingerprint
from slurm_hooks.node.state import NodeStatus, journal_files, locked_state, read_state, run_dir
from slurm_hooks.slurm.client import Slurm, SlurmError, Unreachable
from slurm_hooks.slurm.model import DrainRecord

_POLL_SECONDS = 0.1
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 5, 60
_MIN_REQUEST_INTERVAL_SECONDS = 5  # any user on the node can request a check
_SLURM_POLL_SECONDS = 3600  # for a node in service


@dataclass
class AgentStats:
    """The agent's own metrics. Its main thread writes them, and the HTTP server reads them."""

    last_check: float = 0
    check_seconds: float = 0
    findings: Sequence[Finding] = ()
    failed_checks: int = 0
    config_error: str = ""


class NodeAgent:
    """Follows the kernel log, checks the node at intervals, and remediates it when it is drained.

    The main thread does all of that. Other threads only serve HTTP and send the journal to Redis.
    """

    def __init__(self, config: Config) -> None:
        self._watchdog = _Watchdog()
        self._config = config = self._await_node_name(config)
        node = config.node
        path = node.path(node.kernel_log)
        try:
            self._kernel_log = KernelLog(path)
        except OSError as error:
            raise ResurgeError(
                f"cannot read {path}: {error.strerror}; run as root, or set node.kernel_log"
            ) from None
        log.info("the agent of %s follows %s; mode is %s", node.slurm_name, path, config.mode)
        run_dir(node)
        self._trigger = CheckTrigger(node)
        self._remediator = Remediator(self._follow_kernel_log)
        self._next_check = self._next_slurm_poll = self._next_request = 0.0
        self._has_kernel_events = False
        self._kernel_faults: set[Finding] = set()  # since the last check, so a flood is one event
        self._boot_id = ""
        self._stats = AgentStats()
        self._publisher = Publisher()

    def run(self) -> NoReturn:
        """Run until the process is killed."""
        if self._config.redis.url:
            threading.Thread(target=_stream_journal, args=(self._config,), daemon=True).start()
        if self._config.metrics.agent_port:
            from slurm_hooks.node.api import serve_agent  # others need not load its libraries

            serve_agent(self._config, self._stats)
        retry_delays = _retry_delays()
        while True:
            try:
                self._follow_kernel_log()
                if self._is_check_requested() or time.monotonic() >= self._next_check:
                    self._next_check = self._check() + time.monotonic()
                    retry_delays = _retry_delays()
            except (ResurgeError, OSError) as error:
                log.error("the check failed, and will be repeated: %s", error)
                self._stats.failed_checks += 1
                self._next_check = time.monotonic() + next(retry_delays)
            time.sleep(_POLL_SECONDS)
            reap_children()  # probes, which nobody else waits for

    def _await_node_name(self, config: Config) -> Config:
        """Return this node's config, once Slurm can tell its name, as when slurmd has started."""
        delays = _retry_delays()
        while True:
            try:
                return with_node_name(config, Slurm(config.slurm), "agent")
            except SlurmError as error:
                log.error("waiting to learn this node's name: %s", error)
            self._watchdog.reset()
            time.sleep(next(delays))
            self._watchdog.reset()
            config = load_config()

    def _follow_kernel_log(self) -> bool:
        """Check the node at once if a new fault is logged. Return True, to serve as an `OnIdle`.

        The line only wakes the agent. The check reads it again, by the cursor that hooks share.
        """
        self._watchdog.reset()
        try:
            events = judge_kernel_log(self._kernel_log.new_lines(), self._config.kernel)
        except OSError:
            return True  # the next check reports it
        faults = {event for event in events if event.is_fault}
        if faults - self._kernel_faults:
            self._kernel_faults |= faults
            with suppress(SlurmError):  # the next check tries again, and reports it
                check_node(self._reload_config())
        self._has_kernel_events |= bool(events)
        return True

    def _is_check_requested(self) -> bool:
        """Return whether a job, a hook or a kernel message wants an early check. Rate-limited."""
        if time.monotonic() < self._next_request:
            return False
        if request := self._trigger.take():
            if request.may_ask_slurm:
                log.info("a check was asked for")
                self._next_slurm_poll = 0
        elif not self._has_kernel_events:
            return False
        self._has_kernel_events = False
        self._next_request = time.monotonic() + _MIN_REQUEST_INTERVAL_SECONDS
        return True

    def _check(self) -> float:
        """Run a full check and one step of remediation. Return the seconds until the next."""
        self._kernel_faults.clear()
        started, config = time.monotonic(), self._reload_config()
        self._poll_slurm()
        self._publish()  # the fingerprint need not wait for the probes
        probes = routine_probes(config, is_quick=False)
        readings = collect(probes, run_dir(config.node), self._follow_kernel_log)
        result = check_node(config, readings)
        self._publisher.see_check(config.node, result, readings)
        self._publish()
        self._stats.last_check = time.time()
        self._stats.check_seconds = time.monotonic() - started
        self._stats.findings = result.findings
        # With jitter, so that nodes that the breaker refused together do not retry together
        interval = config.node.check_interval * random.uniform(0.8, 1)
        delay = min(interval, _until_debounce_ends(result))
        if result.state.status is not NodeStatus.DRAINED:
            self._remediator = Remediator(self._follow_kernel_log)
            return delay
        node = read_node(Slurm(config.slurm), config.node)
        if is_drained_for_drill(node):
            return min(delay, end_drill_if_due(config, node))
        return min(delay, self._remediator.advance(config, result, node))

    def _reload_config(self) -> Config:
        try:
            self._config = load_config()
            self._stats.config_error = ""
        except ResurgeError as error:
            if str(error) != self._stats.config_error:
                log.error("keeping the last valid config: %s", error)
            self._stats.config_error = str(error)
        return self._config

    def _poll_slurm(self) -> None:
        """When it is due, sync the state with Slurm, and remove a drain record that has expired.

        On probation it is due at each check, so that an edited Comment soon has its record again.
        """
        config, slurm = self._config, Slurm(self._config.slurm)
        if (boot_id := read_state(config.node).boot_id) != self._boot_id:
            self._boot_id, self._next_slurm_poll = boot_id, 0
            self._remediator = Remediator(self._follow_kernel_log)
        if is_due := time.monotonic() >= self._next_slurm_poll:
            self._next_slurm_poll = time.monotonic() + config.node.check_interval / 2
        elif time.time() >= (read_copy(config.node) or DrainRecord()).probation_ends:
            return
        try:
            node = read_node(slurm, config.node)
        except SlurmError as error:
            log.error("%s", error)
            return
        with locked_state(config.node) as state:
            start_drill_if_requested(state, node)
            if not state.is_drained:  # else each check asks Slurm, and under the lock
                sync_with_slurm(config, state, node)
            follow_evacuation(config, state, node)
        if is_due:
            self._next_slurm_poll = time.monotonic() + _SLURM_POLL_SECONDS * random.uniform(0.5, 1)
            self._publisher.doubt()
        record, probation = node.drain_record, config.recovery.probation
        has_expired = record != DrainRecord() and time.time() > record.expiry(probation)
        if has_expired and not (node.out_of_service or observe_only_reason(config, slurm)):
            write_record(slurm, config.node, node, None)

    def _publish(self) -> None:
        """Publish each change, and all of it again after each poll that Slurm has answered."""
        config = self._config
        try:
            self._publisher.publish(
                config, local_fingerprint(None if self._stats.config_error else config)
            )
        except Unreachable:
            self._next_slurm_poll = 0
        except SlurmError as error:
            log.error("cannot set the node's Extra field, which `resurge nodes` reads: %s", error)


class _Watchdog:
    """Tells systemd that the main thread is not stuck, if the unit sets WatchdogSec."""

    def __init__(self) -> None:
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        self._interval = int(microseconds) / 1e6 / 20 if microseconds.isdecimal() else 0
        self._next_reset = 0.0
        if self._interval:
            faulthandler.enable()  # so that systemd's SIGABRT logs where it was stuck

    def reset(self) -> None:
        """Restart systemd's timer. Calling this often costs nothing."""
        if self._interval and time.monotonic() >= self._next_reset:
            self._next_reset = time.monotonic() + self._interval
            notify_systemd("WATCHDOG=1")


def _retry_delays() -> Iterator[float]:
    """Yield growing delays with jitter, so that nodes that failed together do not retry so."""
    delay = _FIRST_RETRY_SECONDS
    while True:
        yield delay * random.uniform(0.5, 1)
        delay = min(2 * delay, _MAX_RETRY_SECONDS)


def _stream_journal(config: Config) -> None:
    # Imported here, since redis would only take memory in an agent that has no use for it.
    from slurm_hooks.stream.outbox import Outbox
    from slurm_hooks.stream.redis_client import RedisClient

    Outbox(RedisClient(config.redis), journal_files(config.node, config.node.slurm_name)).run()


def _until_debounce_ends(result: CheckResult) -> float:
    """Return the seconds until the first warning that persists would become a fault."""
    seen = result.state.seen_times
    pending = (found for found in result.findings if found.key in seen and not found.is_fault)
    ends = (seen[found.key][0] + found.min_duration - time.time() for found in pending)
    return min((seconds for seconds in ends if seconds > -1), default=math.inf)
