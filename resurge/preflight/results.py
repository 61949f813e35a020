"""What the researcher has asked for, and all that the scouts have brought back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from resurge.preflight.protocol import Check, NodeEnvironment, RunnerReply


class PreflightOptions(NamedTuple):
    """Times are in seconds."""

    directory: str = "."
    state_bytes: float | None = None
    every: float | None = None  # None for "auto"
    watchdog: float = 60
    duration: float | None = None
    with_dcgm: bool = True
    timeout: float = 120


class GroupResult(NamedTuple):
    """Of a trial by a group of nodes."""

    nodes: tuple[str, ...]
    speed: float = 0  # in bytes a second
    wrong: int = 0  # numbers
    error: str = ""


@dataclass
class Results:
    nodes: list[str]
    folder: str = ""
    lost: dict[str, str] = field(default_factory=dict)  # with how
    node_replies: dict[Check, dict[str, RunnerReply]] = field(default_factory=dict)
    pairs: list[GroupResult] = field(default_factory=list)
    all_reduce: GroupResult | None = None
    checkpoint: GroupResult | None = None

    def replies(self, trial: Check) -> dict[str, RunnerReply]:
        return self.node_replies.get(trial, {})

    def passed(self, trial: Check) -> list[str]:
        """The nodes that got to its end, with whatever figures."""
        replies = self.replies(trial).items()
        return [n for n, reply in replies if all(f.check != trial.value for f in reply.findings)]

    def environments(self) -> dict[str, NodeEnvironment]:
        replies = self.replies(Check.HARDWARE).items()
        return {node: reply.environment for node, reply in replies if reply.environment}

    def gpus_seen(self, node: str) -> int:
        """By torch."""
        return int(self.replies(Check.TORCH)[node].measurements[0].values["gpus"])

    def model(self, node: str) -> str:
        reply = self.replies(Check.TORCH).get(node, RunnerReply())
        return next((measurement.model for measurement in reply.measurements), "")

    def able(self) -> list[str]:
        """Those that can be in one group, where gloo and NCCL cannot meet."""
        nodes = self.passed(Check.TORCH)
        return [node for node in nodes if self.gpus_seen(node)] or nodes


def group_result(replies: Mapping[str, RunnerReply]) -> GroupResult:
    errors = [(f.reading, node) for node, reply in replies.items() for f in reply.findings]
    if errors:  # a rank's own error says more than the silence of those that waited for it
        error, node = min(errors, key=lambda error: error[0].startswith("no answer"))
        is_silence = error.startswith("no answer")
        return GroupResult(tuple(replies), error=error if is_silence else f"on {node}, {error}")
    values = [m.values for reply in replies.values() for m in reply.measurements]
    wrong = max(int(value["wrong"]) for value in values)
    return GroupResult(tuple(replies), min(value["speed"] for value in values), wrong)
