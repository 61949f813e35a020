"""The circuit breaker, which stops a false alarm from draining the cluster. Pure.

Nodes share no lock, so each first drains itself with an unconfirmed Reason, and then looks at the
others. It confirms its drain only if the limits hold with all their unconfirmed drains counted.
If they do not, the later drains are withdrawn, and the earlier ones wait for that.
"""

from collections.abc import Collection
from typing import NamedTuple

from slurm_hooks.core.config import BreakerConfig
from slurm_hooks.slurm.model import Node

# Not DRAIN_PREFIX, so that the controller and the reports take no notice of it
UNCONFIRMED_PREFIX = "resurge (unconfirmed): "
# After this long, whoever made an unconfirmed drain may have died, and is not waited for.
_CONFIRM_SECONDS = 60
# Slurm writes this over our Reason when a lost GPU keeps a process from dying.
_KILL_TASK_FAILED = "Kill task failed"


class BreakerDecision(NamedTuple):
    """Whether an unconfirmed drain must be withdrawn, must wait, or else may be confirmed."""

    refusal: str | None = None
    must_wait: bool = False


def is_unconfirmed(node: Node) -> bool:
    """Return whether Resurge has drained the node, and the breaker has yet to confirm that."""
    return node.out_of_service and node.reason.startswith(UNCONFIRMED_PREFIX)


def is_overwritten(node: Node) -> bool:
    """Return whether Slurm has put a Reason of its own on a node that Resurge has drained."""
    if not node.out_of_service or node.drained_by_resurge or is_unconfirmed(node):
        return False
    # From 23.11, a slurmd that registers with a GPU missing replaces any Reason.
    is_slurms = "invalid_reg" in node.states or node.reason.startswith(_KILL_TASK_FAILED)
    return is_slurms and has_open_record(node)


def has_open_record(node: Node) -> bool:
    """Return whether its drain record shows a drain that Resurge has not ended."""
    record = node.drain_record
    return bool(record.drained_at) and not record.probation_ends


def decide_confirmation(
    node: Node, nodes: Collection[Node], limits: BreakerConfig, now: float
) -> BreakerDecision:
    """Decide what becomes of the unconfirmed drain of `node`."""

    def is_behind(other: Node) -> bool:
        is_later = (other.reason_time, other.name) > (node.reason_time, node.name)
        return is_later and is_unconfirmed(other) and now - other.reason_time < _CONFIRM_SECONDS

    behind = {other.name for other in nodes if is_behind(other)}
    if refusal := breaker_refusal(node, nodes, limits, now, without=behind):
        return BreakerDecision(refusal)
    return BreakerDecision(must_wait=bool(behind and breaker_refusal(node, nodes, limits, now)))


def breaker_refusal(
    node: Node,
    nodes: Collection[Node],
    limits: BreakerConfig,
    now: float,
    without: Collection[str] = (),
) -> str | None:
    """Return the limit that draining `node` would exceed, not counting the drains of `without`."""
    ours = (n for n in nodes if n.drained_by_resurge or is_unconfirmed(n) or is_overwritten(n))
    others = [other for other in ours if other.name != node.name and other.name not in without]
    for partition in sorted(node.partitions):
        size = sum(partition in other.partitions for other in nodes)
        out = [other for other in others if partition in other.partitions]
        if len(out) >= max(1, int(limits.max_share * size)):
            share = f"{len(out)} of {size} nodes in {partition}"
            return f"{share} are drained already (breaker.max_share){_power_saving_advice(out)}"
    times = (other.reason_time if is_unconfirmed(other) else other.drained_at for other in others)
    if (recent := sum(now - at < limits.window for at in times)) >= limits.max_drains:
        return f"{recent} nodes were drained within {limits.window:g} s (breaker.max_drains)"
    return None


def _power_saving_advice(drained: Collection[Node]) -> str:
    if count := sum("powered_down" in node.states for node in drained):
        return f"; {count} cannot return while powered down, so set SuspendExcStates=DRAIN"
    return ""
