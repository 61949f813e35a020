"""The agent's HTTP endpoints: /metrics for Prometheus, and /alerts for the controller.

The controller relays Alertmanager's alerts in batches. A batch is signed with the token and does
not contain it: while an agent is down, any user of its node can listen on its port.
"""

import hmac
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import AlertAction, AlertConfig, Config, NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.files import read_secret
from slurm_hooks.core.findings import Action, Finding, Verdict
from slurm_hooks.core.http import HttpError, HttpRequest, metrics_route, serve
from slurm_hooks.health.gpus import gpu_label
from slurm_hooks.node.job_channel import request_check
from slurm_hooks.node.state import NodeStatus, locked_state, read_state

if TYPE_CHECKING:
    from slurm_hooks.node.agent import AgentStats

_MIN_TOKEN_LENGTH = 16
_CLOCK_SKEW_SECONDS = 300  # as munge allows
_ALERT_TTL_SECONDS = 3600  # in case the message that resolves an alert is lost


class Alert(msgspec.Struct, frozen=True):
    """An Alertmanager alert, with the action that alerts.actions gives it."""

    name: str
    action: AlertAction
    is_firing: bool
    # As dcgm-exporter's labels have them
    pci_bus_id: str = ""
    gpu: str = ""


class AlertBatch(msgspec.Struct):
    """The body of POST /alerts."""

    node: str
    time: float
    alerts: list[Alert]


def read_token(config: AlertConfig) -> bytes:
    """Return the token that the controller and the agents share."""
    token = read_secret(config.token_file, "alerts.token_file")
    if len(token) < _MIN_TOKEN_LENGTH:
        raise ResurgeError(
            f"the token in {config.token_file} has under {_MIN_TOKEN_LENGTH} characters; "
            "make one with `openssl rand -hex 32`"
        )
    return token.encode()


def signature(token: bytes, body: bytes) -> bytes:
    """Return the HMAC of a request's body."""
    return hmac.digest(token, body, "sha256").hex().encode()


def require_bearer(request: HttpRequest, expected: bytes) -> None:
    """Raise an HttpError unless the request has the expected bearer token."""
    if not hmac.compare_digest(request.bearer, expected):
        raise HttpError(HTTPStatus.UNAUTHORIZED, "the token is not that of alerts.token_file")


def receive_alerts(config: Config, request: HttpRequest) -> str:
    """Store a batch's alerts in the node's state, where checks find them, and request a check."""
    require_bearer(request, signature(read_token(config.alerts), request.body))
    batch, now = msgspec.json.decode(request.body, type=AlertBatch), time.time()
    if batch.node != config.node.slurm_name:
        raise HttpError(HTTPStatus.MISDIRECTED_REQUEST, f"this is {config.node.slurm_name}")
    if abs(now - batch.time) > _CLOCK_SKEW_SECONDS:
        raise HttpError(HTTPStatus.FORBIDDEN, "the message is stale; check both hosts' clocks")
    faults = [alert for alert in batch.alerts if alert.action != "check"]
    with locked_state(config.node) as state:
        # Several can be about one GPU, and one that fires outweighs one that has ended.
        for alert in sorted(faults, key=lambda alert: alert.is_firing):
            fault = _as_fault(alert, state.bus_ids)
            state.alerts[fault.key] = fault, (now + _ALERT_TTL_SECONDS if alert.is_firing else 0)
    request_check(config.node)
    return "taken\n"


def _as_fault(alert: Alert, bus_ids: list[str]) -> Finding:
    labelled = alert.pci_bus_id.lower().partition(".")[0][-10:]  # from 00000000:1B:00.0
    by_number = {str(number): bus_id for number, bus_id in enumerate(bus_ids)}
    bus_id = labelled or by_number.get(alert.gpu)
    gpu = bus_id if bus_id and bus_id in bus_ids else ""
    return Finding(
        Verdict.FAULTY,
        gpu_label(gpu, bus_ids) if gpu else "node",
        f"alert {alert.name}",
        "firing",
        action=Action(alert.action),
        cause=Cause.GPU_FAULT if gpu else Cause.NODE_FAILURE,
        gpu=gpu,
    )


def serve_agent(config: Config, stats: "AgentStats") -> None:
    """Start serving in a background thread."""
    routes = dict(metrics_route([_NodeMetrics(config.node, stats)]))
    if config.alerts.token_file:
        routes["POST /alerts"] = partial(receive_alerts, config)
    serve(config.metrics.host, config.metrics.agent_port, routes)


class _NodeMetrics(Collector):
    """Exports the node's metrics. Counters are in its state, so that hooks add to them too."""

    def __init__(self, node: NodeConfig, stats: "AgentStats") -> None:
        self._node, self._stats = node, stats

    def collect(self) -> Iterator[Metric]:
        state, stats = read_state(self._node), self._stats
        is_drained = state.status is NodeStatus.DRAINED
        is_tripped = state.status is NodeStatus.BREAKER_TRIPPED
        gauges: list[tuple[str, str, float]] = [
            ("agent_last_check_timestamp_seconds", "When a check last ended", stats.last_check),
            ("agent_check_seconds", "How long the last check took", stats.check_seconds),
            ("agent_config_broken", "1 while an older config is used", bool(stats.config_error)),
            ("node_drained", "1 while Resurge keeps it drained", is_drained),
            ("node_breaker_tripped", "1 while it is faulty, but kept in service", is_tripped),
        ]
        counters = [
            ("agent_failed_checks", "Checks that could not be finished", stats.failed_checks),
            ("node_drains", "Drains by Resurge since the boot", state.drains),
            ("node_breaker_refusals", "Drains that the breaker refused", state.breaker_refusals),
        ]
        for name, help_text, value in gauges:
            yield GaugeMetricFamily(f"resurge_{name}", help_text, value)
        for name, help_text, value in counters:
            yield CounterMetricFamily(f"resurge_{name}", help_text, value)

        counts = Counter(finding.verdict for finding in stats.findings)
        checks = GaugeMetricFamily("resurge_node_checks", "The last findings", labels=["verdict"])
        for verdict in Verdict:
            checks.add_metric([verdict.value], counts[verdict])
        xids = CounterMetricFamily("resurge_node_xids", "XIDs since the boot", labels=["xid"])
        for xid, count in state.xids.items():
            xids.add_metric([xid], count)
        yield from (checks, xids)
