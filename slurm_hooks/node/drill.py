"""The node's part in `resurge drill`.

The admin marks the node's case in Slurm, which no job can do. Until the mark's time the node has a
fault like any other, except that it calls for no remedy and leaves no probation.
"""

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.events import Kind
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.node.drain import update_drain
from slurm_hooks.node.evaluate import faults_among
from slurm_hooks.node.job_channel import withdraw_evictions
from slurm_hooks.node.state import node_state, record_event
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Node, with_drain_record

DRILL = Finding(
    Verdict.FAULTY,
    "drill",
    "fault",
    "rehearsed, and nothing is wrong",
    action=Action.EVACUATE,
    cause=Cause.NODE_FAILURE,
)


def admit_drill(config: Config, faults: list[Finding]) -> tuple[Config, list[Finding]]:
    """An admin has asked for it, so a node that only observes acts on it, and on nothing else."""
    if config.mode == "observe" and DRILL in faults:
        return msgspec.structs.replace(config, mode="enforce"), [DRILL]
    return config, faults


def end_drill(config: Config, slurm: Slurm, node: Node) -> None:
    """A real fault that has come on_idle keeps the node out."""
    with node_state(config.node) as state:
        state.handled_faults = [charge for charge in state.handled_faults if charge != DRILL]
        if faults := faults_among(state.handled_faults):
            update_drain(slurm, config, node, faults[0], node.drain_record)
            return
        slurm.update_node(node.name, State="UNDRAIN", Comment=with_drain_record(node.comment, None))
        state.out_by = ""
        withdraw_evictions(config.node)
    record_event(config.node, Kind.RETURNED, "the drill is over")
