"""Receives Alertmanager's webhook and forwards each alert to its node, which decides on a drain."""

import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Literal

import msgspec

from slurm_hooks.core.config import AlertAction, Config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import one_line
from slurm_hooks.core.http import HttpError, HttpRequest, serve
from slurm_hooks.core.log import log
from slurm_hooks.node.api import Alert, AlertBatch, read_token, require_bearer, signature
from slurm_hooks.slurm.client import Slurm, node_addresses

MAX_NODES = 64
_HOST_LABELS = ("node", "hostname", "Hostname")  # dcgm-exporter has used both of the last two
_AGENT_TIMEOUT_SECONDS = 5


class _WebhookAlert(msgspec.Struct):
    status: Literal["firing", "resolved"]
    labels: dict[str, str]


class _Webhook(msgspec.Struct):
    alerts: list[_WebhookAlert]


def serve_webhook(config: Config) -> None:
    """Start to serve POST /alerts in background threads."""
    try:
        read_token(config.alerts)
        _require_agent_port(config)
    except ResurgeError as error:
        log.error("alerts will be refused: %s", error)
    serve(config.alerts.host, config.alerts.port, {"POST /alerts": partial(_receive, config)})


def _require_agent_port(config: Config) -> None:
    if not config.metrics.agent_port:
        raise ResurgeError(
            "the node agents have no port to receive alerts on; set metrics.agent_port"
        )


def _receive(config: Config, request: HttpRequest) -> str:
    """Forward one call's alerts. An error is answered with 503, and Alertmanager then retries."""
    token = read_token(config.alerts)
    require_bearer(request, token)
    _require_agent_port(config)
    by_host = _alerts_by_host(request.body, config.alerts.actions)
    names = {host: (host, host.partition(".")[0]) for host in by_host}
    addresses = node_addresses(Slurm(config.slurm), (n for both in names.values() for n in both))
    by_node = defaultdict[str, list[Alert]](list)
    for host, alerts in by_host.items():
        if node := next((name for name in names[host] if name in addresses), None):
            by_node[node] += alerts
        else:
            log.error("ignoring alert %s: Slurm has no node %r", alerts[0].name, one_line(host))

    def forward(node: str) -> str:
        batch = AlertBatch(node, time.time(), by_node[node])
        return _deliver(batch, addresses[node], config.metrics.agent_port, token)

    with ThreadPoolExecutor(MAX_NODES) as pool:
        if problems := list(filter(None, pool.map(forward, by_node))):
            raise ResurgeError(one_line("; ".join(problems)))
    return f"passed on to: {', '.join(by_node) or 'no node'}\n"


def _alerts_by_host(body: bytes, actions: Mapping[str, AlertAction]) -> dict[str, list[Alert]]:
    """Parse the alerts that have an action in the config, and group them by their host label."""
    try:
        alerts = msgspec.json.decode(body, type=_Webhook).alerts
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"not Alertmanager's webhook: {error}") from None
    by_host = defaultdict(list)
    for alert in alerts:
        labels, name = alert.labels, alert.labels.get("alertname", "")
        if name in actions:
            host = next(filter(None, map(labels.get, _HOST_LABELS)), "")
            gpu = labels.get("pci_bus_id", ""), labels.get("gpu", "")
            by_host[host].append(Alert(name, actions[name], alert.status == "firing", *gpu))
    if len(by_host) > MAX_NODES:
        reason = f"alerts of over {MAX_NODES} nodes at once; let Alertmanager group them by node"
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
    return by_host


def _deliver(batch: AlertBatch, address: str, port: int, token: bytes) -> str:
    """Post a batch to its node's agent, and return the error, if any."""
    body = msgspec.json.encode(batch)
    headers = {"Authorization": b"Bearer " + signature(token, body)}
    try:  # http.client follows no redirect and uses no proxy
        with closing(HTTPConnection(address, port, timeout=_AGENT_TIMEOUT_SECONDS)) as connection:
            connection.request("POST", "/alerts", body, headers)
            answer = connection.getresponse()
            if answer.status == HTTPStatus.OK:
                return ""
            problem = answer.read(300).decode(errors="replace").strip()
    except (OSError, HTTPException) as error:
        problem = f"{error}; check that it runs, and metrics.host"
    return f"the agent of {batch.node} at {address}:{port} did not take its alerts: {problem}"
