"""Judges the settings of the planned run and of the site, with pure functions."""

import ipaddress
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ckpt.storage.save_interval import Interval
from requeue.reports.plan import poisson_bound
from resurge.preflight.protocol import Check, NodeEnvironment
from resurge.preflight.results import NodeFinding, PreflightOptions, Results, format_si
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.units import format_duration
from slurm_hooks.health.file_systems import LOCAL_FS_TYPES

HEALTHY, WARNING, FAULTY, COULD_NOT_CHECK = Verdict
FIX_THE_REST = "Fix the other findings, and run preflight again."

_DAY, _WEEK = 86400, 7 * 86400
_IFNAME = "NCCL_SOCKET_IFNAME"
_SIGNAL_SECONDS = 120  # `resurge sbatch` asks for a signal this long before the time limit
_CHECKPOINTS_ON_DISK = 4  # three are kept, and one is being written


def judge_run(results: Results, options: PreflightOptions, config: Config) -> Iterator[Finding]:
    """Judge the storage and the hang timeout against the checkpoint's size and interval."""
    speed = results.checkpoint.speed if results.checkpoint else 0
    save_seconds = options.state_bytes / speed if options.state_bytes and speed else None
    interval = options.every
    if save_seconds and not interval:
        mtbf = config.checkpoint.gpu_hours_between_failures * 3600 / results.device_count()
        interval = max(Interval().seconds_until_due(save_seconds, mtbf), save_seconds)
    yield _storage_speed(options.state_bytes, save_seconds, interval)
    yield from _disk_space(results, options.state_bytes)
    yield _watchdog(interval, options)


def _storage_speed(size: float | None, seconds: float | None, interval: float | None) -> Finding:
    check = "storage speed"
    if not size:
        advice = "Give --state-size. With Adam, a checkpoint takes 10 to 14 bytes a parameter."
        return Finding(COULD_NOT_CHECK, "run", check, "the state's size is unknown", advice=advice)
    if not (seconds and interval):
        return Finding(COULD_NOT_CHECK, "run", check, "nothing was saved", advice=FIX_THE_REST)
    reading = f"a save of {format_si(size, 'B')} takes {format_duration(seconds)}"
    if seconds > interval:
        advice = "Save less often, or choose a faster file system."
        return Finding(FAULTY, "run", check, reading, format_duration(interval), advice=advice)
    limit = format_duration(min(interval, _SIGNAL_SECONDS))
    if seconds > _SIGNAL_SECONDS:
        advice = f"For the last save before the time limit: #SBATCH --signal=USR1@{2 * seconds:.0f}"
        return Finding(WARNING, "run", check, reading, limit, advice=advice)
    return Finding(HEALTHY, "run", check, reading, limit)


def _disk_space(results: Results, size: float | None) -> Iterator[Finding]:
    replies = results.replies(Check.DIRECTORY).values()
    free = min((m.values["free"] for reply in replies for m in reply.measurements), default=None)
    if size and free is not None:
        needed = size * _CHECKPOINTS_ON_DISK
        verdict = HEALTHY if free >= needed else WARNING if free >= 2 * size else FAULTY
        advice = "" if verdict is HEALTHY else "Free disk space for keep= checkpoints and one more."
        reading = f"{format_si(free, 'B')} free in {results.directory}"
        limit = format_si(needed, "B")
        yield Finding(verdict, "run", "storage room", reading, limit, advice=advice)


def _watchdog(interval: float | None, options: PreflightOptions) -> Finding:
    """Require that a hang costs less time than the work since the last checkpoint."""
    if not interval:
        reading, advice = "the checkpoint interval is unknown", "Give --every, or --state-size."
        return Finding(COULD_NOT_CHECK, "run", "watchdog", reading, advice=advice)
    limit = f"{'' if options.every else 'about '}{format_duration(interval)}, the save interval"
    row = "run", "watchdog", format_duration(options.watchdog), limit
    if options.watchdog < interval:
        return Finding(HEALTHY, *row)
    advice = "Lower --hang-timeout of `resurge run`, or timeout= of init_process_group()."
    return Finding(FAULTY if options.every else WARNING, *row, advice=advice)


def judge_nccl(results: Results) -> Iterator[NodeFinding]:
    """Judge NCCL's environment variables on each node."""
    for node, env in results.environments().items():
        yield NodeFinding(node, _nccl_timeouts(env.variables))
        yield NodeFinding(node, _socket_ifname(env, len(results.nodes)), may_be_global=True)


def nccl_interfaces(env: NodeEnvironment) -> list[str]:
    """Apply NCCL_SOCKET_IFNAME as NCCL does: prefixes, exact names after =, exclusions after ^."""
    text = env.variables.get(_IFNAME) or "^docker,lo"
    is_negated, text = text.startswith("^"), text.removeprefix("^")
    is_exact, text = text.startswith("="), text.removeprefix("=")
    names = tuple(item.partition(":")[0] for item in text.split(",") if item)
    return [
        name
        for name in env.interfaces
        if (name in names if is_exact else name.startswith(names)) != is_negated
    ]


def _nccl_timeouts(variables: Mapping[str, str]) -> Finding:
    check = "NCCL timeouts"
    if "NCCL_TIMEOUT" in variables:
        advice = "Unset it, and pass timeout= to init_process_group()."
        return Finding(WARNING, "", check, "PyTorch does not read NCCL_TIMEOUT", advice=advice)
    for name in ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"):
        if variables.get(name) in ("0", "2"):
            reading = f"with {name}={variables[name]}, a rank does not exit after a timeout"
            return Finding(WARNING, "", check, reading, advice=f"Unset {name}.")
    return Finding(HEALTHY, "", check, "as PyTorch expects")


def _socket_ifname(env: NodeEnvironment, node_count: int) -> Finding:
    if not (value := env.variables.get(_IFNAME)):
        return Finding(HEALTHY, "", _IFNAME, "unset, so NCCL chooses")
    chosen = nccl_interfaces(env)
    if chosen and (node_count == 1 or chosen != ["lo"]):
        return Finding(HEALTHY, "", _IFNAME, ", ".join(chosen))
    what = "only the loopback" if chosen else "no interface that is up"
    advice = f"Unset {_IFNAME}, or choose from: {', '.join(env.interfaces)}"
    return Finding(FAULTY, "", _IFNAME, f"{value!r} names {what}", advice=advice)


def judge_alert_routing(config: Config, urls_error: str) -> Finding:
    """Warn if no alert would reach a person. `urls_error` is from reading notify.urls_file."""
    keys = {
        "notify.urls_file": config.notify.urls_file,
        "alerts.token_file": config.alerts.token_file,
    }
    given = " and ".join(key for key, value in keys.items() if value)
    if given and not urls_error:
        return Finding(HEALTHY, "site", "alert routing set up", f"by {given}")
    reading = urls_error or "nobody is notified of a fault"
    advice = "Ask an admin to set notify.urls_file, and to try it with `resurge notify --test`."
    return Finding(WARNING, "site", "alert routing set up", reading, advice=advice)


def advise(results: Results, options: PreflightOptions, config: Config) -> Iterator[Finding]:
    """Advise on the storage network, spares and a standby controller. None of it is a fault."""
    environments = list(results.environments().values())
    if environments and len(results.nodes) > 1:
        yield _storage_network(environments[0])
        yield _spares(results.device_count(), options.duration, config)
    yield _standby_controller(config)


def _storage_network(env: NodeEnvironment) -> Finding:
    """Warn if saves may share NCCL's network: InfiniBand where there is any, else its sockets."""
    kind, check = env.mount.kind, "checkpoint network"
    mount = f"{env.mount.source} {env.mount.options}"
    if kind in LOCAL_FS_TYPES:
        return Finding(HEALTHY, "advice", check, f"none: {kind} is local")
    if env.ib_rates and re.search(r"@o2ib|proto=rdma", mount):
        routes = ["InfiniBand"]
    else:
        routes = _interfaces_to_servers(mount, env.interfaces)
    fabric = [name for name in routes if name.lower().startswith(("ib", "infiniband"))]
    shared = fabric if env.ib_rates else [name for name in routes if name in nccl_interfaces(env)]
    if routes and not shared:
        return Finding(HEALTHY, "advice", check, f"{kind} over {routes[0]}, apart from NCCL")
    reading = f"cannot tell whether {kind} shares the training's network"
    if shared:
        reading = f"{kind} goes over {shared[0]}, as NCCL does"
    advice = "Saves can slow collectives. Ask whether there is storage on another network."
    return Finding(WARNING, "advice", check, reading, advice=advice)


def _interfaces_to_servers(mount: str, interfaces: Mapping[str, list[str]]) -> list[str]:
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
        return Finding(HEALTHY, "advice", "spares", "a run of up to a week needs none")
    per_second = gpus / (config.checkpoint.gpu_hours_between_failures * 3600)
    spares = max(1, poisson_bound(per_second * _DAY))  # a failed node is out for about a day
    advice = f"Give `resurge run` --spares={spares} or --nnodes=MIN:MAX. See `resurge plan`."
    if duration is None:
        reading = "a run of over a week needs spare nodes or an elastic size; give --duration"
    else:
        reading = f"expect {per_second * duration:.2g} failures in {duration / _DAY:.3g} days"
    return Finding(WARNING, "advice", "spares", reading, advice=advice)


def _standby_controller(config: Config) -> Finding:
    check = "standby controller"
    if not config.controller.enabled:
        reading = "there is no controller, so a job that is killed outright is not resubmitted"
        advice = "Ask an admin to start one, or run `resurge controller` yourself."
    elif not config.redis.url:
        reading = "none, since there is no Redis"
        advice = "Ask an admin to set redis.url, and to start a controller on a second host."
    else:
        return Finding(HEALTHY, "advice", f"{check} possible", "redis.url is set")
    return Finding(WARNING, "advice", check, reading, advice=advice)
