"""Judging the run's and the site's settings. Pure."""

import ipaddress
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from requeue.reports.plan import poisson_bound
from resurge.preflight.evaluate import FAULTY, HEALTHY, WARNING, NodeFinding
from resurge.preflight.protocol import NodeEnvironment
from resurge.preflight.results import PreflightOptions, Results
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Finding
from slurm_hooks.health.file_systems import LOCAL_KINDS

_DAY, _WEEK = 86400, 7 * 86400
_IFNAME = "NCCL_SOCKET_IFNAME"


def judge_environments(results: Results) -> Iterator[NodeFinding]:
    for node, found in results.environments().items():
        yield NodeFinding(node, _timeouts(found.variables))
        yield NodeFinding(node, _interface(found, len(results.nodes)), may_be_the_setup=True)


def chosen_interfaces(found: NodeEnvironment) -> list[str]:
    """As NCCL reads it: prefixes, whole names after "=", and those to leave out after "^"."""
    text = found.variables.get(_IFNAME) or "^docker,lo"
    is_negated, text = text.startswith("^"), text.removeprefix("^")
    is_exact, text = text.startswith("="), text.removeprefix("=")
    names = tuple(item.partition(":")[0] for item in text.split(",") if item)
    return [
        name
        for name in found.interfaces
        if (name in names if is_exact else name.startswith(names)) != is_negated
    ]


def judge_alert_routing(config: Config, trouble: str) -> Finding:
    """`trouble` is with notify.urls_file, where the user may read it."""
    keys = {
        "notify.urls_file": config.notify.urls_file,
        "alerts.token_file": config.alerts.token_file,
    }
    given = " and ".join(key for key, value in keys.items() if value)
    if given and not trouble:
        return Finding(HEALTHY, "site", "alert routing set up", f"by {given}")
    reading = trouble or "nobody would hear of a fault at night"
    advice = "Ask an admin to set notify.urls_file, and to try it with `resurge notify --test`."
    return Finding(WARNING, "site", "alert routing set up", reading, advice=advice)


def advise(results: Results, wishes: PreflightOptions, config: Config) -> Iterator[Finding]:
    """None of this can fail a preflight."""
    surroundings = list(results.environments().values())
    if surroundings and len(results.nodes) > 1:
        yield _storage_network(surroundings[0])
        yield _spares(sum(found.gpus or 1 for found in surroundings), wishes.duration, config)
    yield _standby(config)


def _timeouts(variables: Mapping[str, str]) -> Finding:
    check = "NCCL timeouts"
    if "NCCL_TIMEOUT" in variables:
        advice = "Unset it, and pass timeout= to init_process_group()."
        return Finding(WARNING, "", check, "PyTorch does not read NCCL_TIMEOUT", advice=advice)
    for name in ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"):
        if variables.get(name) in ("0", "2"):
            reading = f"with {name}={variables[name]}, a collective that times out ends nothing"
            return Finding(WARNING, "", check, reading, advice=f"Unset {name}.")
    return Finding(HEALTHY, "", check, "as PyTorch expects")


def _interface(found: NodeEnvironment, nodes: int) -> Finding:
    if not (given := found.variables.get(_IFNAME)):
        return Finding(HEALTHY, "", _IFNAME, "unset, so NCCL chooses")
    chosen = chosen_interfaces(found)
    if chosen and (nodes == 1 or chosen != ["lo"]):
        return Finding(HEALTHY, "", _IFNAME, ", ".join(chosen))
    what = "only the loopback" if chosen else "no interface that is up"
    advice = f"Unset {_IFNAME}, or choose from: {', '.join(found.interfaces)}"
    return Finding(FAULTY, "", _IFNAME, f"{given!r} names {what}", advice=advice)


def _storage_network(found: NodeEnvironment) -> Finding:
    """NCCL's data goes over InfiniBand where there is any, and else over its sockets."""
    storage, check = found.storage, "checkpoint network"
    mount = f"{storage.source} {storage.options}"
    if storage.kind in LOCAL_KINDS:
        return Finding(HEALTHY, "advice", check, f"none: {storage.kind} is local")
    if found.ports and re.search(r"@o2ib|proto=rdma", mount):
        ways = ["InfiniBand"]
    else:
        ways = _interfaces_towards(mount, found.interfaces)
    fabric = [name for name in ways if name.lower().startswith(("ib", "infiniband"))]
    shared = fabric if found.ports else [name for name in ways if name in chosen_interfaces(found)]
    if ways and not shared:
        return Finding(HEALTHY, "advice", check, f"{storage.kind} over {ways[0]}, apart from NCCL")
    reading = f"cannot tell whether {storage.kind} shares the training's network"
    if shared:
        reading = f"{storage.kind} goes over {shared[0]}, as NCCL does"
    advice = "Saves can slow collectives. Ask whether there is storage on another network."
    return Finding(WARNING, "advice", check, reading, advice=advice)


def _interfaces_towards(mount: str, interfaces: Mapping[str, list[str]]) -> list[str]:
    """Those in whose subnet a mount's server lies."""
    servers = []
    for text in re.findall(r"(?<!clientaddr=)(?<![\d.])\d+(?:\.\d+){3}", mount):
        with suppress(ValueError):
            servers.append(ipaddress.ip_address(text))
    return [
        name
        for name, addresses in interfaces.items()
        if any(s in ipaddress.ip_interface(own).network for own in addresses for s in servers)
    ]


def _spares(gpus: int, duration: float | None, config: Config) -> Finding:
    if duration is not None and duration <= _WEEK:
        return Finding(HEALTHY, "advice", "spares", "a run of up to a week can do without")
    per_second = gpus / (config.checkpoint.gpu_hours_between_failures * 3600)
    spares = max(1, poisson_bound(per_second * _DAY))  # a failed node is out for about a day
    advice = (
        f"Give `resurge run` --spares={spares}, or --nnodes=MIN:MAX. `resurge plan` tells more."
    )
    if duration is None:
        reading = "a run of over a week wants spares or elasticity; --duration tells its length"
    else:
        reading = f"expect {per_second * duration:.2g} failures in {duration / _DAY:.3g} days"
    return Finding(WARNING, "advice", "spares", reading, advice=advice)


def _standby(config: Config) -> Finding:
    check = "standby controller"
    if not config.controller.enabled:
        reading = "there is no controller, so a job that dies without a word stays dead"
        advice = "Ask an admin for one, or run `resurge controller` yourself."
    elif not config.redis.url:
        reading = "none, since there is no Redis"
        advice = "Ask an admin to set redis.url, and to start a controller on a second host."
    else:
        return Finding(HEALTHY, "advice", f"{check} possible", "redis.url is set")
    return Finding(WARNING, "advice", check, reading, advice=advice)
