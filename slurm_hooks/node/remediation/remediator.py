"""Taking a node that Resurge has drained through its remedy and the deep checks, and back."""

import math
import shlex
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.findings import Finding, Remedy, Verdict
from slurm_hooks.health.probes import Meanwhile, Probe, Reading, collect, run_program
from slurm_hooks.node.check import CheckResult, check_node, close_case, observe_only_reason
from slurm_hooks.node.drain import update_drain
from slurm_hooks.node.drill import DRILL, end_drill
from slurm_hooks.node.evaluate import faults_among
from slurm_hooks.node.probe_sets import deep_probes, gpu_probe, routine_probes
from slurm_hooks.node.remediation.policy import (
    NextAction,
    NodeContext,
    RemediationDecision,
    blockers,
    decide_remediation,
)
from slurm_hooks.node.remediation.support_bundle import write_support_bundle
from slurm_hooks.node.state import node_state, record_event, run_dir
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import DRAIN_PREFIX, DrainRecord, Node, with_drain_record

_REMEDY_SECONDS = 300
_SECONDS_BETWEEN_LOOKS_AT_SLURM = 2
_SECONDS_UNTIL_TESTING_AGAIN = 600
_SECONDS_TO_COMPLETE = 60
# Slurm writes this over our reason when a lost GPU keeps a process from dying.
_SLURMS_OWN = "Kill task failed"


class Remediator:
    """For one stay out of service. What must outlive a reboot is in the node's case."""

    def __init__(self, on_idle: Meanwhile) -> None:
        self._meanwhile = on_idle
        self._calm_since = math.inf
        self._next_test = 0.0
        self._said = ""
        self._documented: set[str] = set()

    def advance(self, config: Config, result: CheckResult) -> float:
        """Take one step, and return within how many seconds another could follow."""
        slurm = Slurm(config.slurm)
        self._config, self._slurm = config, slurm
        node, state, now = slurm.node(config.node.slurm_name), result.state, time.monotonic()
        is_overwritten = node.reason.startswith(_SLURMS_OWN) and state.handled_faults
        if is_overwritten and not observe_only_reason(config, slurm):
            update_drain(
                slurm, config, node, faults_among(state.handled_faults)[0], node.drain_record
            )
            return 0
        if not node.drained_by_resurge:
            return math.inf
        if node.fault == DRILL.reason:
            if time.time() > node.drain_record.drill_until:
                end_drill(config, slurm, node)
            return _SECONDS_BETWEEN_LOOKS_AT_SLURM
        if self._document(result, node):
            return 0  # that can take long, and the node may have changed hands
        is_calm = not blockers(result.findings, state.latched_faults)
        self._calm_since = min(self._calm_since, now) if is_calm else math.inf
        probes = deep_probes(config, state.bus_ids, node.drain_record.cause)
        jobs = slurm.jobs_on(node.name)
        seen = result.findings, state.latched_faults, state.handled_faults
        situation = NodeContext(node, *seen, not jobs, bool(probes), now - self._calm_since)
        step = decide_remediation(situation, config.recovery)

        if step.action in (NextAction.WAIT, NextAction.WAIT_FOR_A_PERSON):
            self._say(Kind.NOTED, step.reason)
            until_calm = self._calm_since + config.recovery.calm - now
            if jobs and all(0 <= time.time() - job.end_time < _SECONDS_TO_COMPLETE for job in jobs):
                return _SECONDS_BETWEEN_LOOKS_AT_SLURM
            return until_calm if until_calm > 0 else math.inf
        if why := observe_only_reason(config, slurm):
            what = step.remedy.value if step.action is NextAction.REMEDY else "test and return"
            self._say(Kind.OBSERVED, f"would {what} it, but {why}")
        elif step.action is NextAction.REMEDY:
            self._apply(step, node)
            return 0
        elif now >= self._next_test:
            return self._test_and_return(probes, node)
        return math.inf

    def _apply(self, step: RemediationDecision, node: Node) -> None:
        """It counts as tried from the start, in case that it takes the node down."""
        config, remedy, self._next_test = self._config, step.remedy, 0
        self._update(node, msgspec.structs.replace(node.drain_record, tried=remedy))
        if remedy is Remedy.REBOOT:
            record_event(config.node, Kind.REMEDIED, f"asking Slurm for a reboot: {step.reason}")
            self._slurm.reboot(node.name, DRAIN_PREFIX + node.fault)
            return
        for gpu in step.gpus:
            template = getattr(config.recovery, f"{remedy.value}_command")
            command = template.replace("{gpu}", shlex.quote(f"{gpu}.0"))
            if problem := self._run(command):
                record_event(
                    config.node, Kind.TROUBLE, f"`{command}` failed: {problem}", is_bad=True
                )
                continue
            record_event(config.node, Kind.REMEDIED, f"ran `{command}`: {step.reason}")
            if remedy is Remedy.RESET:
                with node_state(config.node) as state:
                    state.latched_faults = [
                        found for found in state.latched_faults if found.gpu != gpu
                    ]
                    state.seen_times = {}  # its links need time to come up

    def _run(self, command: str) -> str:
        """Return what went wrong."""

        def run() -> list[Finding]:
            code, output = run_program(command, self._config.node.slurm_name)
            problem = one_line(output) or f"exit code {code}"
            return [Finding(Verdict.WARNING, "remedy", "command", problem)] * bool(code)

        # Under the name of the GPUs' probe, which would keep a GPU busy.
        probe = gpu_probe(self._config)._replace(read=run, timeout=_REMEDY_SECONDS)
        found = collect([probe], run_dir(self._config.node), self._meanwhile)
        return next((finding.reading for finding in found if isinstance(finding, Finding)), "")

    def _test_and_return(self, probes: list[Probe], node: Node) -> float:
        config, directory, results = self._config, run_dir(self._config.node), list[Reading]()
        is_still_ours = self._watch(node.name)
        self._next_test = time.monotonic() + _SECONDS_UNTIL_TESTING_AGAIN
        for probe in probes:
            self._say(Kind.NOTED, f"running {probe.subject} {probe.check}")
            results += collect([probe], directory, lambda: self._meanwhile() and is_still_ours())
            if not self._slurm.node(node.name).drained_by_resurge:
                return 0
        with node_state(config.node) as state:  # the deep checks have the last word on these
            state.latched_faults = [
                i for i in state.latched_faults if i.action.remedy is not Remedy.NONE
            ]
        readings = collect(routine_probes(config, is_quick=False), directory, self._meanwhile)
        result = check_node(config, readings, results)
        node = self._slurm.node(node.name)
        if not node.drained_by_resurge or observe_only_reason(config, self._slurm):
            return 0
        if faults := faults_among(result.findings):
            case = msgspec.structs.replace(node.drain_record, faults=node.drain_record.faults + 1)
            update_drain(self._slurm, config, node, faults[0], case)
            record_event(
                config.node, Kind.DRAINED, f"failed its test: {faults[0].reason}", faults[0].cause
            )
        elif blocking := blockers(result.findings, ()):
            self._say(Kind.TROUBLE, f"not returned, and will be tested again: {blocking[0].reason}")
        else:
            self._return(node, len(probes))
        return 0

    def _return(self, node: Node, deep_checks: int) -> None:
        config, probation = self._config, self._config.recovery.probation
        case = msgspec.structs.replace(
            node.drain_record, probation_ends=int(time.time() + probation)
        )
        with node_state(config.node) as state:  # or a hook would take this for an admin's resume
            if state.latched_faults:
                return
            self._update(node, case, State="RESUME" if "down" in node.states else "UNDRAIN")
            close_case(config, state)
        self._next_test, self._documented = 0, set()
        passed = "its checks" + ", the deep ones too" * bool(deep_checks)
        reason = f"passed {passed}, and is back on probation for {probation / 3600:g} h"
        record_event(config.node, Kind.RETURNED, reason)

    def _watch(self, name: str) -> Callable[[], bool]:
        """An admin may resume the node in the middle of a test, and a job then gets its GPUs."""
        looked_at = time.monotonic()

        def is_still_ours() -> bool:
            nonlocal looked_at
            if time.monotonic() - looked_at < _SECONDS_BETWEEN_LOOKS_AT_SLURM:
                return True
            looked_at = time.monotonic()
            with suppress(SlurmError):
                return self._slurm.node(name).drained_by_resurge
            return True

        return is_still_ours

    def _document(self, result: CheckResult, node: Node) -> bool:
        """Before any remedy, which would wipe the traces."""
        keys = {fault.key for fault in faults_among(result.findings)}
        if is_new := bool(keys - self._documented):
            self._documented |= keys
            self._say(Kind.NOTED, write_support_bundle(self._config, result, node, self._meanwhile))
        return is_new

    def _update(self, node: Node, case: DrainRecord, **changes: str) -> None:
        self._slurm.update_node(node.name, Comment=with_drain_record(node.comment, case), **changes)

    def _say(self, kind: Kind, reason: str) -> None:
        if reason != self._said:
            self._said = reason
            record_event(self._config.node, kind, reason)
