"""The next step for a node that Resurge has drained. Pure."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from slurm_hooks.core.config import RecoveryConfig
from slurm_hooks.core.findings import Finding, Remedy, Verdict
from slurm_hooks.slurm.model import Node

# A reboot does all that a reset does.
_LADDERS = {
    Remedy.CAP: [Remedy.CAP],
    Remedy.RESET: [Remedy.RESET, Remedy.REBOOT],
    Remedy.REBOOT: [Remedy.REBOOT],
}
_RANK = list(Remedy).index


class NextAction(Enum):
    WAIT = auto()  # for what will pass by itself
    WAIT_FOR_A_PERSON = auto()
    REMEDY = auto()
    TEST_AND_RETURN = auto()


class RemediationDecision(NamedTuple):
    action: NextAction
    reason: str
    remedy: Remedy = Remedy.NONE
    gpus: tuple[str, ...] = ()


class NodeContext(NamedTuple):
    node: Node
    findings: Sequence[Finding]
    latched_faults: Sequence[Finding]
    handled_faults: Sequence[Finding]
    is_empty: bool
    has_deep_checks: bool
    calm_seconds: float


def blockers(findings: Sequence[Finding], incidents: Sequence[Finding]) -> list[Finding]:
    """An incident that has no remedy is left to the deep checks."""
    return [
        found
        for found in findings
        if (found.action.drains or found.verdict is Verdict.COULD_NOT_CHECK)
        and not (found in incidents and found.action.remedy is Remedy.NONE)
    ]


def decide_remediation(situation: NodeContext, config: RecoveryConfig) -> RemediationDecision:
    node, case = situation.node, situation.node.drain_record
    if node.is_rebooting:
        return RemediationDecision(NextAction.WAIT, "waiting for Slurm to reboot it")
    if case.faults >= config.max_faults:
        return RemediationDecision(
            NextAction.WAIT_FOR_A_PERSON, f"stays out after {case.faults} faults in a row"
        )
    if not config.enabled:
        return RemediationDecision(
            NextAction.WAIT_FOR_A_PERSON, "stays out, since recovery.enabled is false"
        )

    blocking = blockers(situation.findings, situation.latched_faults)
    # A GPU that was too hot has cooled by the time that it is idle.
    hot = [charge for charge in situation.handled_faults if charge.action.remedy is Remedy.CAP]
    ailments = [found for found in blocking if found.is_fault] + hot
    worst = max(ailments, key=lambda found: _RANK(found.action.remedy), default=None)
    wanted = worst.action.remedy if worst else Remedy.NONE
    for remedy in _LADDERS.get(wanted, ()):
        gpus = tuple(sorted({found.gpu for found in ailments if found.action.remedy is wanted}))
        is_possible = remedy is Remedy.REBOOT or all(gpus)
        if getattr(config, remedy.value) and is_possible and _RANK(remedy) > _RANK(case.tried):
            if not situation.is_empty:
                return RemediationDecision(
                    NextAction.WAIT, f"waiting for its jobs to end, for a {remedy.value}"
                )
            return RemediationDecision(
                NextAction.REMEDY, worst.reason if worst else "", remedy, gpus
            )

    if worst and worst in blocking and wanted not in (Remedy.NONE, Remedy.CAP):
        need = "a repair" if wanted is Remedy.REPLACE or case.tried is Remedy.REBOOT else "a reboot"
        return RemediationDecision(
            NextAction.WAIT_FOR_A_PERSON, f"waiting for {need}, or for an admin: {worst.key}"
        )
    if blocking:
        return RemediationDecision(
            NextAction.WAIT, f"waiting for a healthy reading of {blocking[0].key}"
        )
    if situation.calm_seconds < config.calm:
        return RemediationDecision(
            NextAction.WAIT, f"reads as healthy, which must last for {config.calm:g} s"
        )
    if situation.has_deep_checks and not situation.is_empty:
        return RemediationDecision(
            NextAction.WAIT, "waiting for its jobs to end, for the deep checks"
        )
    return RemediationDecision(NextAction.TEST_AND_RETURN, "its readings are healthy")
