"""Exports the controller's own health and the states of the nodes to Prometheus."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from requeue.controller.event_sink import EventSink
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Kind
from slurm_hooks.slurm.model import Node

_NODE_STATES = (
    "in_service",
    "on_probation",
    "drained_by_resurge",
    "evacuating",
    "out_by_others",
    "down",
)


class ControllerMetrics(Collector):
    """Collects the metrics. The main thread writes to it, and the server's threads read it."""

    def __init__(self, sink: EventSink) -> None:
        self._sink = sink
        self.slurm_is_failing = False
        self.failed_fleet_parts: set[str] = set()  # since the controller started
        self.lemon_scores: dict[str, float] = {}
        self._last_pass = self._pass_seconds = 0.0
        self._open_items = 0
        self._nodes = Counter[str]()

    def count_nodes(self, nodes: Iterable[Node], now: float) -> None:
        """Count the nodes in each state."""
        self._nodes = Counter(_state_of(node, now) for node in nodes)

    def end_pass(self, seconds: float, open_items: int) -> None:
        """Record a pass that has succeeded."""
        self._last_pass, self._pass_seconds = time.time(), seconds
        self._open_items, self.slurm_is_failing = open_items, False

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics for one scrape."""
        sink, is_leader = self._sink, self._sink.is_leader()
        gauges: list[tuple[str, str, float]] = [
            ("last_pass_timestamp_seconds", "When a pass last ended", self._last_pass),
            ("pass_seconds", "How long the last pass took", self._pass_seconds),
            ("leader", "1 for the leader, and 0 for a standby", is_leader),
            ("open_incidents", "Jobs that await a decision", self._open_items),
        ]
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"resurge_controller_{name}", meaning, value)

        parts = {
            "ledger": sink.last_error,
            "redis": sink.election and sink.election.redis.last_error,
            "slurm": self.slurm_is_failing,
            "notifications": sink.notifier and sink.notifier.last_error,
            "fleet": self.failed_fleet_parts,
        }
        trouble = GaugeMetricFamily("resurge_trouble", "1 while a part fails", labels=["part"])
        for part, failure in parts.items():
            trouble.add_metric([part], bool(failure))

        nodes = GaugeMetricFamily("resurge_nodes", "Slurm's nodes", labels=["state"])
        for state in _NODE_STATES if is_leader else ():  # a standby does not poll Slurm
            nodes.add_metric([state], self._nodes[state])

        lemons = GaugeMetricFamily("resurge_lemon_score", "Of each lemon", labels=["node"])
        for name, score in self.lemon_scores.items() if is_leader else ():
            lemons.add_metric([name], score)

        # With the zeros, since increase() overlooks the event that brings a series into being.
        events = CounterMetricFamily("resurge_events", "New events", labels=["kind", "cause"])
        for kind in Kind:
            for cause in (None, *Cause):
                labels = [kind.value, cause.value if cause else ""]
                events.add_metric(labels, sink.counts[kind, cause])
        yield from (trouble, nodes, lemons, events)


def _state_of(node: Node, now: float) -> str:
    if node.drained_by_resurge:
        return "drained_by_resurge"
    if node.evacuation:
        return "evacuating"
    if "down" in node.states:
        return "down"
    if node.out_of_service:
        return "out_by_others"
    return "on_probation" if node.comment and node.is_on_probation(now) else "in_service"
