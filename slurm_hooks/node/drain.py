"""The one function that drains a node, and the breaker that limits it."""

import time
from collections.abc import Collection

from slurm_hooks.core.config import BreakerConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.log import log
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import DRAIN_PREFIX, Node


def breaker_objection(
    name: str, nodes: Collection[Node], limits: BreakerConfig, now: float
) -> str | None:
    """Why the node called `name` may not be drained as well, if it may not."""
    others = [node for node in nodes if node.drained_by_resurge and node.name != name]
    if len(others) >= max(1, int(limits.max_share * len(nodes))):
        return f"{len(others)} of {len(nodes)} nodes are drained already (breaker.max_share)"
    recent = sum(now - node.reason_time < limits.window for node in others)
    if recent >= limits.max_drains:
        return f"{recent} nodes were drained within {limits.window:g} s (breaker.max_drains)"
    return None


def find_node(nodes: dict[str, Node], name: str) -> Node:
    if name not in nodes:
        raise ResurgeError(f"Slurm has no node called {name!r}; set node.name in the config")
    return nodes[name]


def drain(slurm: Slurm, name: str, fault: str, limits: BreakerConfig) -> bool:
    """Take a node out of service, and return whether it is out now."""
    nodes = slurm.nodes()
    if find_node(nodes, name).out_of_service:
        return True  # a second drain would overwrite the first one's reason
    objection = breaker_objection(name, nodes.values(), limits, time.time())
    if not objection:
        slurm.update_node(name, State="DRAIN", Reason=DRAIN_PREFIX + fault)
        # Nodes that raise the same false alarm at once all pass the first look. Not the second.
        nodes = slurm.nodes()
        objection = breaker_objection(name, nodes.values(), limits, time.time())
        if not objection or not nodes[name].drained_by_resurge:
            log.warning("drained %s: %s", name, fault)
            return True
        slurm.update_node(name, State="UNDRAIN")
    log.error("%s is faulty (%s) but stays in service: %s", name, fault, objection)
    return False
