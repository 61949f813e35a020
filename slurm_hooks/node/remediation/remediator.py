"""Takes a node that Resurge has drained through its remedy and the deep checks, and returns it."""

import math
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.findings import Finding, Remedy, Verdict
from slurm_hooks.health.probes import OnIdle, Probe, Reading, collect, run_program
from slurm_hooks.node.breaker import has_open_record, is_overwritten, is_unconfirmed
from slurm_hooks.node.check import CheckResult, check_node, observe_only_reason, return_on_probation
from slurm_hooks.node.drain import update_drain
from slurm_hooks.node.drain_record import read_node, write_record
from slurm_hooks.node.evaluate import faults_among
from slurm_hooks.node.probe_sets import deep_probes, gpu_probe, routine_probes, site_check_probes
from slurm_hooks.node.remediation import policy
from slurm_hooks.node.remediation.node_tests import is_under_burn_in, retest_probes
from slurm_hooks.node.remediation.policy import NextAction, NodeContext, RemediationDecision
from slurm_hooks.node.remediation.support_bundle import write_support_bundle
from slurm_hooks.node.state import NodeState, locked_state, record_event, run_dir
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import DRAIN_PREFIX, Node

_REMEDY_TIMEOUT_SECONDS = 300
_SLURM_POLL_SECONDS = 2
_RETEST_SECONDS = 600
_MAX_JOB_POLL_SECONDS = 300
_RESET_SCRIPT = Path(__file__).with_name("gpu-reset.sh")


class Remediator:
    """Carries out the policy's decisions for one drain, on the agent's main thread."""

    def __init__(self, on_idle: OnIdle) -> None:
        self._on_idle = on_idle
        self._healthy_since = math.inf
        self._next_test = 0.0
        self._last_reason = ""
        self._bundled_faults: set[str] = set()
        self._local_jobs: set[int] = set()
        self._next_job_poll, self._job_poll_delay = 0.0, _SLURM_POLL_SECONDS

    def advance(self, config: Config, result: CheckResult, node: Node) -> float:
        """Take one step after a check, and return within how many seconds another could follow."""
        self._config = config
        self._slurm = slurm = Slurm(config.slurm)
        state, now = result.state, time.monotonic()
        if not node.drained_by_resurge:
            return self._handle_other_reason(state, node)
        if node.evacuation and has_open_record(node) and not observe_only_reason(config, slurm):
            self._leave_to_admin(node)
        if self._write_bundle_for_new_faults(result, node):
            return 0  # that can take long, and an admin may have taken the node over
        if is_under_burn_in(config.node):
            self._record_once(Kind.NOTED, "waiting for its burn-in to end")
            return math.inf
        is_healthy = not policy.blockers(result.findings, state.latched_faults)
        self._healthy_since = min(self._healthy_since, now) if is_healthy else math.inf
        probes = deep_probes(config, state.bus_ids, node.drain_record.cause)
        probes += retest_probes(config, node.drain_record)
        healthy_seconds = now - self._healthy_since
        known = result.findings, state.latched_faults, state.handled_faults
        contexts = (
            NodeContext(node, *known, e, bool(probes), healthy_seconds) for e in (True, False)
        )
        # Slurm is asked for the node's jobs only if they make a difference.
        decision, if_busy = (policy.decide_remediation(c, config.recovery) for c in contexts)

        is_remedy = decision.action is NextAction.REMEDY
        if decision.action is NextAction.WAIT:
            self._record_once(Kind.NOTED, decision.reason)
            remaining = config.recovery.calm - healthy_seconds
            return remaining if remaining > 0 else math.inf
        if not is_remedy and now < self._next_test:
            return math.inf
        if why := observe_only_reason(config, slurm):
            what = decision.remedy.value if is_remedy else "test and return"
            self._record_once(Kind.OBSERVED, f"would {what} it, but {why}")
            return math.inf
        if if_busy != decision and not self._is_empty(state, node):
            self._record_once(Kind.NOTED, if_busy.reason)
            return self._next_job_poll - time.monotonic()
        if is_remedy:
            self._apply_remedy(decision, node)
            return 0
        if not self._passes_site_check():
            return math.inf
        self._test_and_return(probes, node)
        return 0

    def _handle_other_reason(self, state: NodeState, node: Node) -> float:
        """Put our Reason back if Slurm has overwritten it, and give the node up to an admin's."""
        config, slurm, record = self._config, self._slurm, node.drain_record
        is_taken = node.out_of_service and has_open_record(node) and not is_unconfirmed(node)
        if not is_taken or observe_only_reason(config, slurm):
            return math.inf
        if not is_overwritten(node):
            self._leave_to_admin(node)
            return math.inf
        slurms = Finding(Verdict.FAULTY, "Slurm's", "reason", node.reason)
        update_drain(slurm, config, node, [*faults_among(state.handled_faults), slurms][0], record)
        return 0

    def _leave_to_admin(self, node: Node) -> None:
        """End our drain's record, so that the node stays out if Slurm overwrites their Reason."""
        record = replace(node.drain_record, probation_ends=int(time.time()))
        write_record(self._slurm, self._config.node, node, record)

    def _is_empty(self, state: NodeState, node: Node) -> bool:
        """Return whether Slurm shows no job on the node. Asking lists all jobs, so it is rare.

        The hooks know when the last job ends, but can have missed a start or an end.
        """
        now = time.monotonic()
        if state.jobs.keys() != self._local_jobs:
            self._local_jobs = set(state.jobs)
            self._job_poll_delay = _MAX_JOB_POLL_SECONDS if state.jobs else _SLURM_POLL_SECONDS
            self._next_job_poll = now + _MAX_JOB_POLL_SECONDS if state.jobs else now
        if now < self._next_job_poll:
            return False
        if not self._slurm.jobs_on(node.name):
            return True
        self._next_job_poll = now + self._job_poll_delay
        self._job_poll_delay = min(2 * self._job_poll_delay, _MAX_JOB_POLL_SECONDS)
        return False

    def _passes_site_check(self) -> bool:
        """Run the site's own HealthCheckProgram, which does not drain a node that is drained."""
        probes = site_check_probes(self._config)
        for found in collect(probes, run_dir(self._config.node), self._on_idle):
            if isinstance(found, Finding) and found.verdict is not Verdict.HEALTHY:
                remedy = f"if its exit code means nothing, add {found.check} to node.ignore"
                self._record_once(Kind.NOTED, f"waiting for {found.reason}; {remedy}")
                return False
        return True

    def _write_bundle_for_new_faults(self, result: CheckResult, node: Node) -> bool:
        """Return whether there were any. It comes before a remedy, which would wipe the traces."""
        new = {fault.key for fault in faults_among(result.findings)} - self._bundled_faults
        if new:
            self._bundled_faults |= new
            where = write_support_bundle(self._config, result, node, self._on_idle)
            self._record_once(Kind.NOTED, where)
        return bool(new)

    def _apply_remedy(self, decision: RemediationDecision, node: Node) -> None:
        config, remedy = self._config, decision.remedy
        self._next_test = 0
        # It counts as tried from the start, in case it takes the node down.
        write_record(self._slurm, config.node, node, replace(node.drain_record, tried=remedy))
        if remedy is Remedy.REBOOT:
            reason = f"asking Slurm for a reboot: {decision.reason}"
            record_event(config.node, Kind.REMEDIED, reason)
            self._slurm.reboot(node.name, DRAIN_PREFIX + node.fault)
            return
        for gpu in decision.gpus:
            template = getattr(config.recovery, f"{remedy.value}_command")
            command = template.replace("{gpu}", shlex.quote(f"{gpu}.0"))
            if failures := self._run_command(with_gpu_released(command, remedy, f"{gpu}.0")):
                reason = f"`{command}` failed: {failures[0].reading}"
                record_event(config.node, Kind.TROUBLE, reason, is_error=True)
                continue
            record_event(config.node, Kind.REMEDIED, f"ran `{command}`: {decision.reason}")
            if remedy is Remedy.RESET:
                with locked_state(config.node) as state:
                    state.latched_faults = [f for f in state.latched_faults if f.gpu != gpu]
                    state.seen_times = {}  # its links need time to come up

    def _run_command(self, command: str) -> list[Finding]:
        """Run a remedy's command in a probe. Return a finding if it fails or times out."""

        def run() -> list[Finding]:
            code, output = run_program(command, self._config.node.slurm_name)
            problem = one_line(output) or f"exit code {code}"
            return [Finding(Verdict.WARNING, "remedy", "command", problem)] if code else []

        # It takes the lock of the GPU probe, which would otherwise keep a GPU busy.
        probe = gpu_probe(self._config)._replace(read=run, timeout=_REMEDY_TIMEOUT_SECONDS)
        readings = collect([probe], run_dir(self._config.node), self._on_idle)
        return [reading for reading in readings if isinstance(reading, Finding)]

    def _test_and_return(self, probes: list[Probe], node: Node) -> None:
        """Run the deep checks and a routine one, and return the node if it passes them all."""
        config, lock_dir = self._config, run_dir(self._config.node)
        is_still_ours = self._watch_drain(node.name)

        def may_go_on() -> bool:
            return self._on_idle() and is_still_ours() and not is_under_burn_in(config.node)

        self._next_test = time.monotonic() + _RETEST_SECONDS
        diagnostics: list[Reading] = []
        for probe in probes:
            self._record_once(Kind.NOTED, f"running {probe.subject} {probe.check}")
            diagnostics += collect([probe], lock_dir, may_go_on)
            if is_under_burn_in(config.node) or not _may_return(self._slurm.node(node.name)):
                return
        with locked_state(config.node) as state:  # the deep checks overrule those with no remedy
            latched = state.latched_faults
            state.latched_faults = [f for f in latched if f.action.remedy is not Remedy.NONE]
        readings = collect(routine_probes(config, is_quick=False), lock_dir, self._on_idle)
        findings = check_node(config, readings, diagnostics).findings
        passes_site_check = not probes or self._passes_site_check()  # again, if they took long
        node = read_node(self._slurm, config.node)
        if not _may_return(node) or observe_only_reason(config, self._slurm):
            return
        if faults := faults_among(findings):
            record = replace(node.drain_record, faults=node.drain_record.faults + 1)
            update_drain(self._slurm, config, node, faults[0], record)
            reason = f"failed its test: {faults[0].reason}"
            record_event(config.node, Kind.DRAINED, reason, faults[0].cause)
        elif blocking := policy.blockers(findings, ()):
            reason = f"not returned, and will be tested again: {blocking[0].reason}"
            self._record_once(Kind.TROUBLE, reason)
        elif passes_site_check:
            self._return_to_service(node, ran_deep_checks=bool(probes))

    def _return_to_service(self, node: Node, *, ran_deep_checks: bool) -> None:
        config, probation = self._config, self._config.recovery.probation
        with locked_state(config.node) as state:
            if state.latched_faults:
                return
            return_on_probation(config, state, node, node.drain_record)
        self._next_test = 0
        self._bundled_faults.clear()
        checks = "routine and deep checks" if ran_deep_checks else "checks"
        reason = f"passed its {checks}, and is back on probation for {probation / 3600:g} h"
        record_event(config.node, Kind.RETURNED, reason)

    def _watch_drain(self, name: str) -> Callable[[], bool]:
        """Return a rate-limited test for an admin's resume, after which a job may get the GPUs."""
        polled_at = time.monotonic()

        def is_still_ours() -> bool:
            nonlocal polled_at
            if time.monotonic() - polled_at >= _SLURM_POLL_SECONDS:
                polled_at = time.monotonic()
                with suppress(SlurmError):
                    return _may_return(self._slurm.node(name))
            return True

        return is_still_ours

    def _record_once(self, kind: Kind, reason: str) -> None:
        if reason != self._last_reason:
            self._last_reason = reason
            record_event(self._config.node, kind, reason)


def _may_return(node: Node) -> bool:
    return node.drained_by_resurge and not node.evacuation


def with_gpu_released(command: str, remedy: Remedy, gpu: str) -> str:
    """Return a remedy's command. nvidia-smi's reset is wrapped, so that nothing holds the GPU."""
    if remedy is Remedy.RESET and Path(shlex.split(command)[0]).name == "nvidia-smi":
        return f"{shlex.join(['/bin/sh', str(_RESET_SCRIPT), gpu])} {command}"
    return command
