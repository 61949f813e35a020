"""What the agent tells Prometheus. The counts are in the node's state, so the hooks add to them."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from slurm_hooks.core.config import Config, NodeConfig
from slurm_hooks.core.findings import Verdict
from slurm_hooks.core.web import metrics_route, serve
from slurm_hooks.node.alerts import receive_alerts
from slurm_hooks.node.state import read_state

if TYPE_CHECKING:
    from slurm_hooks.node.agent import AgentStats


def serve_agent(config: Config, vitals: "AgentStats") -> None:
    routes = dict(metrics_route([_NodeMetrics(config.node, vitals)]))
    if config.alerts.token_file:
        routes["POST /alerts"] = partial(receive_alerts, config)
    serve(config.metrics.host, config.metrics.agent_port, routes)


class _NodeMetrics(Collector):
    def __init__(self, node: NodeConfig, vitals: "AgentStats") -> None:
        self._node, self._vitals = node, vitals

    def collect(self) -> Iterator[Metric]:
        state, vitals = read_state(self._node), self._vitals
        gauges: list[tuple[str, str, float]] = [
            ("agent_last_check_timestamp_seconds", "When a check last ended", vitals.last_check),
            ("agent_check_seconds", "How long it took", vitals.check_seconds),
            ("agent_config_broken", "1 while an older config is used", bool(vitals.config_error)),
            ("node_drained", "1 while Resurge keeps it drained", state.out_by == "resurge"),
            ("node_breaker_tripped", "1 while it is faulty, but kept in service", state.is_refused),
        ]
        counters = [
            ("agent_failed_checks", "Checks that could not be finished", vitals.failed_checks),
            ("node_drains", "Drains by Resurge since the boot", state.drains),
            ("node_breaker_refusals", "Faults that the breaker has turned away", state.refusals),
        ]
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"resurge_{name}", meaning, value)
        for name, meaning, value in counters:
            yield CounterMetricFamily(f"resurge_{name}", meaning, value)

        counts = Counter(finding.verdict for finding in vitals.findings)
        checks = GaugeMetricFamily("resurge_node_checks", "The last findings", labels=["verdict"])
        for verdict in Verdict:
            checks.add_metric([verdict.value], counts[verdict])
        xids = CounterMetricFamily("resurge_node_xids", "XIDs since the boot", labels=["xid"])
        for xid, count in state.xids.items():
            xids.add_metric([xid], count)
        yield from (checks, xids)
