"""The node's part in `resurge drill`.

The admin's command sets `drill_until` in the node's drain record in Slurm, which no job can do.
Until then the node has a fault like any other, except that it needs no remedy and no probation.
The agent starts and ends the drill, and each check calls `apply_drill`.
"""

import time

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.node.drain import changes_to_undrain, update_drain
from slurm_hooks.node.drain_record import read_node, write_record
from slurm_hooks.node.evaluate import faults_among
from slurm_hooks.node.job_channel import withdraw_evictions
from slurm_hooks.node.state import NodeState, Trigger, locked_state, record_event
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Node

_POLL_SECONDS = 2
# Its text is the Reason in Slurm, by which a drill's drain is recognised.
DRILL = Finding(
    Verdict.FAULTY,
    "drill",
    "fault",
    "rehearsed, and nothing is wrong",
    action=Action.EVACUATE,
    cause=Cause.NODE_FAILURE,
)


def start_drill_if_requested(state: NodeState, node: Node) -> None:
    """Raise the drill's fault as an alert, which each check then finds."""
    if until := node.drain_record.drill_until:
        state.alerts[DRILL.key] = DRILL, until


def apply_drill(
    config: Config, state: NodeState, faults: list[Finding]
) -> tuple[Config, list[Finding]]:
    """Return the config and the faults that a check acts on. Only a drill changes them."""
    if DRILL.key not in state.alerts:
        return config, faults
    until = read_node(Slurm(config.slurm), config.node).drain_record.drill_until
    state.alerts[DRILL.key] = DRILL, until
    if time.time() >= until:  # it was ended early
        return config, [fault for fault in faults if fault != DRILL]
    # An admin asked for it, so a node that only observes acts on it, and on nothing else.
    if config.mode == "observe" and DRILL in faults:
        return msgspec.structs.replace(config, mode="enforce"), [DRILL]
    return config, faults


def is_drained_for_drill(node: Node) -> bool:
    """Return whether the node's Reason in Slurm is the drill's."""
    return node.drained_by_resurge and node.fault == DRILL.reason


def end_drill_if_due(config: Config, node: Node) -> float:
    """Undrain the node once the drill is over. Return the seconds until the next check."""
    if time.time() <= node.drain_record.drill_until:
        return _POLL_SECONDS
    slurm = Slurm(config.slurm)
    with locked_state(config.node) as state:
        state.handled_faults = [fault for fault in state.handled_faults if fault != DRILL]
        if faults := faults_among(state.handled_faults):  # a real one keeps the node drained
            update_drain(slurm, config, node, faults[0], node.drain_record)
            return _POLL_SECONDS
        write_record(slurm, config.node, node, None, **changes_to_undrain(node))
        state.transition(Trigger.RETURNED)
        withdraw_evictions(config.node)
    record_event(config.node, Kind.RETURNED, "the drill is over")
    return _POLL_SECONDS
