"""Decides the next step for a node that Resurge has drained. Pure."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from slurm_hooks.core.config import RecoveryConfig
from slurm_hooks.core.findings import Finding, Remedy, Verdict
from slurm_hooks.slurm.model import Node

# The remedies to try for a fault, in order. A reboot does all that a reset does.
_ESCALATION = {
    Remedy.CAP: [Remedy.CAP],
    Remedy.RESET: [Remedy.RESET, Remedy.REBOOT],
    Remedy.REBOOT: [Remedy.REBOOT],
}
PAIRED_TRIAL = "all_reduce"  # the one trial of a node test that takes a second node
_strength = list(Remedy).index


class NextAction(Enum):
    """What the remediator does next."""

    WAIT = auto()  # for jobs, for healthy readings or for an admin, as the reason says
    REMEDY = auto()
    TEST_AND_RETURN = auto()


class RemediationDecision(NamedTuple):
    """The next action, and for REMEDY what to apply to which GPUs."""

    action: NextAction
    reason: str
    remedy: Remedy = Remedy.NONE
    gpus: tuple[str, ...] = ()


class NodeContext(NamedTuple):
    """All that the decision depends on."""

    node: Node
    findings: Sequence[Finding]
    latched_faults: Sequence[Finding]
    handled_faults: Sequence[Finding]
    is_empty: bool
    has_deep_checks: bool
    healthy_seconds: float  # for which nothing has blocked its return


def blockers(findings: Sequence[Finding], latched_faults: Sequence[Finding]) -> list[Finding]:
    """Return what keeps the node drained. The deep checks judge a latched fault with no remedy."""
    return [
        found
        for found in findings
        if (found.action.drains or found.verdict is Verdict.COULD_NOT_CHECK)
        and not (found in latched_faults and found.action.remedy is Remedy.NONE)
    ]


def decide_remediation(context: NodeContext, config: RecoveryConfig) -> RemediationDecision:
    """Return the next step: the mildest remedy not yet tried, a wait, or the test to return."""
    record = context.node.drain_record
    if context.node.is_rebooting:
        return _wait("waiting for Slurm to reboot it")
    if context.node.evacuation:
        return _wait(f"stays out until an admin resumes it, for {context.node.evacuation}")
    if record.faults >= config.max_faults:
        return _wait(f"stays out after {record.faults} faults in a row, until an admin resumes it")
    if not config.enabled:
        return _wait("stays out until an admin resumes it, since recovery.enabled is false")

    blocking = blockers(context.findings, context.latched_faults)
    # A GPU that was too hot has cooled by the time that it is idle.
    hot = [fault for fault in context.handled_faults if fault.action.remedy is Remedy.CAP]
    faults = [found for found in blocking if found.is_fault] + hot
    if worst := max(faults, key=lambda fault: _strength(fault.action.remedy), default=None):
        needed = worst.action.remedy
        gpus = tuple(sorted({fault.gpu for fault in faults if fault.action.remedy is needed}))
        for remedy in _ESCALATION.get(needed, ()):
            is_possible = getattr(config, remedy.value) and (remedy is Remedy.REBOOT or all(gpus))
            if is_possible and _strength(remedy) > _strength(record.tried):
                if not context.is_empty:
                    return _wait(f"waiting for its jobs to end, for a {remedy.value}")
                return RemediationDecision(NextAction.REMEDY, worst.reason, remedy, gpus)
        if worst in blocking and needed not in (Remedy.NONE, Remedy.CAP):
            needs_repair = needed is Remedy.REPLACE or record.tried is Remedy.REBOOT
            need = "a repair" if needs_repair else "a reboot"
            return _wait(f"waiting for {need}, or for an admin to resume it: {worst.key}")

    if blocking:
        return _wait(f"waiting for a healthy reading of {blocking[0].key}")
    if PAIRED_TRIAL in record.required_trials:
        command = f"resurge burn-in {context.node.name},OTHER --resume"
        return _wait(f"only a test with a partner can see its fault; after a repair: `{command}`")
    if "invalid_reg" in context.node.states:
        return _wait("waiting for slurmd to register with all its resources; restart slurmd")
    if context.healthy_seconds < config.calm:
        return _wait(
            f"its readings are healthy; it is tested after {config.calm:g} s without a fault"
        )
    if context.has_deep_checks and not context.is_empty:
        return _wait("waiting for its jobs to end, for the deep checks")
    return RemediationDecision(NextAction.TEST_AND_RETURN, "its readings are healthy")


def _wait(reason: str) -> RemediationDecision:
    return RemediationDecision(NextAction.WAIT, reason)
