"""Holds a preflight's options and what it has collected, for evaluate.py and settings.py."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from resurge.preflight.protocol import Check, NodeEnvironment, RunnerReply
from slurm_hooks.core.findings import Finding


class PreflightOptions(NamedTuple):
    """Holds the flags of `resurge preflight`. Times are in seconds."""

    directory: str = "."
    state_bytes: float | None = None
    every: float | None = None  # None for "auto"
    watchdog: float = 60
    duration: float | None = None
    dcgm_level: int = 2  # the lowest that tests memory and PCIe; 0 for none
    dcgm_timeout: float = 900
    timeout: float = 120


class GroupResult(NamedTuple):
    """Sums up a collective check on a group of nodes."""

    nodes: tuple[str, ...]
    speed: float = 0  # in bytes a second, of the slowest rank
    wrong: int = 0  # the number of wrong values
    error: str = ""

    @property
    def failure(self) -> str:
        """Say what went wrong, or return "" if the check passed."""
        return self.error or (f"{self.wrong:,} wrong values" if self.wrong else "")


class NodeFinding(NamedTuple):
    """Ties a finding to a node. The finding's subject is a part of the node, or empty."""

    node: str
    finding: Finding
    # If most nodes share such a fault, it is the job's or the site's, and excludes no node.
    may_be_global: bool = False
    trial: Check | None = None  # the check that has measured it, if one ran to its end


@dataclass
class Results:
    """Accumulates the results of all checks on all nodes."""

    nodes: list[str]
    directory: str = ""
    lost: dict[str, str] = field(default_factory=dict)  # the reason, by node
    node_replies: dict[Check, dict[str, RunnerReply]] = field(default_factory=dict)
    pairs: list[GroupResult] = field(default_factory=list)
    all_reduce: GroupResult | None = None
    checkpoint: GroupResult | None = None
    # From earlier tests, by node and trial. A node must keep up with these, too.
    usual_speeds: dict[tuple[str, str], float] = field(default_factory=dict)

    def replies(self, check: Check) -> dict[str, RunnerReply]:
        """Return the replies to a single-node check, by node."""
        return self.node_replies.get(check, {})

    def completed(self, check: Check) -> list[str]:
        """Return the nodes that ran a check to its end, whatever they measured."""
        replies = self.replies(check).items()
        return [n for n, reply in replies if all(f.check != check.value for f in reply.findings)]

    def environments(self) -> dict[str, NodeEnvironment]:
        """Return the environment of each node that has answered."""
        replies = self.replies(Check.HARDWARE).items()
        return {node: reply.environment for node, reply in replies if reply.environment}

    def device_count(self) -> int:
        """Count the job's GPUs. A node without any counts as one."""
        return sum(environment.gpus or 1 for environment in self.environments().values())

    def torch_gpus(self, node: str) -> int:
        """Return the number of GPUs that torch sees on a node."""
        return int(self.replies(Check.TORCH)[node].measurements[0].values["gpus"])

    def gpu_model(self, node: str) -> str:
        """Return torch's name for a node's GPUs, "CPU", or "" if torch has not run there."""
        reply = self.replies(Check.TORCH).get(node, RunnerReply())
        return next((measurement.model for measurement in reply.measurements), "")

    def node_model(self, node: str) -> str:
        """Return what like nodes share, such as "8 x NVIDIA H100", or "" as `gpu_model` does."""
        model = self.gpu_model(node)
        return model and f"{self.torch_gpus(node) or 1} x {model}"

    def compatible_nodes(self) -> list[str]:
        """Return the nodes that can form one process group, which cannot mix NCCL and gloo."""
        nodes = self.completed(Check.TORCH)
        return [node for node in nodes if self.torch_gpus(node)] or nodes


def group_result(replies: Mapping[str, RunnerReply]) -> GroupResult:
    """Combine the replies of a group's nodes."""
    errors = [(f.reading, node) for node, reply in replies.items() for f in reply.findings]
    if errors:  # a rank's own error says more than the timeouts of those that waited for it
        error, node = min(errors, key=lambda error: error[0].startswith("no answer"))
        is_timeout = error.startswith("no answer")
        return GroupResult(tuple(replies), error=error if is_timeout else f"on {node}, {error}")
    values = [m.values for reply in replies.values() for m in reply.measurements]
    wrong = max(int(value["wrong"]) for value in values)
    return GroupResult(tuple(replies), min(value["speed"] for value in values), wrong)


def format_si(number: float, unit: str) -> str:
    """Format a number with an SI prefix, such as "1.5 GB/s"."""
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5:
            return f"{number:.3g} {prefix}{unit}"
        number /= 1000
    return f"{number:.3g} P{unit}"
