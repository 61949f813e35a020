"""Exports the nodes' verdicts, their would-be drains and their drift to Prometheus."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NoReturn

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from requeue.fleet.nodes import DRIFT, NodeSummary, summarize_nodes
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Verdict
from slurm_hooks.health.inventory import CHECKS
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.node_extra import read_extras


class FleetMetrics(Collector):
    """Reads Slurm in a thread of its own, so that a slow slurmctld fails no scrape."""

    def __init__(self, config: Config) -> None:
        self._slurm, self._interval = Slurm(config.slurm), 2 * config.node.check_interval
        self._gauges: list[GaugeMetricFamily] = []
        if config.metrics.controller_port:
            threading.Thread(target=self._run, daemon=True).start()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the metrics for one scrape."""
        yield from self._gauges

    def _run(self) -> NoReturn:
        while True:
            try:
                nodes, extras = self._slurm.nodes().values(), read_extras(self._slurm)
                self._gauges = list(_gauges(summarize_nodes(nodes, extras, time.time()).values()))
            except SlurmError:  # which the controller's own pass reports
                self._gauges = []
            time.sleep(self._interval)


def _gauges(nodes: Collection[NodeSummary]) -> Iterator[GaugeMetricFamily]:
    verdicts = Counter(node.verdict for node in nodes)
    gauge = GaugeMetricFamily("resurge_fleet_nodes", "Nodes by their health", labels=["verdict"])
    for verdict in Verdict:
        gauge.add_metric([verdict.value], verdicts[verdict])
    yield gauge

    drift = Counter(f.check for node in nodes for f in node.findings if f.subject == DRIFT)
    meaning = "Nodes that differ from most like nodes"
    gauge = GaugeMetricFamily("resurge_fleet_drifted_nodes", meaning, labels=["check"])
    for check in CHECKS[1:]:
        gauge.add_metric([check], drift[check])
    yield gauge

    drains = sum(seen.count for node in nodes for seen in node.observed if seen.is_drain)
    yield GaugeMetricFamily("resurge_fleet_would_be_drains", "Only observed, last 7 days", drains)
    unseen = sum(node.not_seen is not None for node in nodes)
    yield GaugeMetricFamily("resurge_fleet_unseen_nodes", "Nodes with no current report", unseen)
