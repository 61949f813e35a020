"""Computes and publishes what this node says of itself: its fingerprint and its health report.

The fingerprint is what `resurge doctor` expects to be the same on all hosts. Each write is a call
to slurmctld, so the report leaves out all that changes without meaning anything.
"""

import functools
import math
import os
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from slurm_hooks.core.config import Config, NodeConfig, config_path
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.core.files import with_io_timeout
from slurm_hooks.core.findings import Finding, Verdict, worst_first
from slurm_hooks.health.gpus import GpuReading
from slurm_hooks.health.inventory import CHECKS, read_inventory
from slurm_hooks.health.probes import Reading
from slurm_hooks.node.check import CheckResult
from slurm_hooks.node.job_channel import is_agent_listening
from slurm_hooks.node.state import NodeStatus, journal_files, read_journal, run_dir
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.node_extra import HealthReport, NodeFingerprint, Observation, publish

OBSERVED_SECONDS = 7 * 86400
BREAKER = "breaker"  # the subject of the finding that it keeps a faulty node in service
MAX_LISTED, _MAX_TEXT = 8, 200  # findings or observations, and the characters of each
# In check intervals: for how long a warning stays after it has cleared, and the time between two
# writes once there has been a burst of them
_HOLD_CHECKS, _WRITE_CHECKS = 20, 10
BURST = 10
BROKEN_CONFIG = "broken"
_MAY_DIFFER = {
    "slurm": ("backend", "bin_dir", "conf"),
    "node": ("name", "address", "gpus", "ignore", "run_dir"),
    "infiniband": ("ports",),
    "controller": ("ledger",),
}


def local_nodes(config: Config) -> list[str]:
    """Return the Slurm nodes on this host, as far as is known: none, one, or one per slurmd."""
    from slurm_hooks.slurm.settings import nodes_of_this_host  # hooks must start quickly

    if name := config.node.name or os.environ.get("SLURMD_NODENAME"):
        return [name]
    with suppress(SlurmError):
        return nodes_of_this_host(Slurm(config.slurm))
    return []


def local_fingerprint(config: Config | None) -> NodeFingerprint:
    """Return this host's fingerprint. `config` is None if the file cannot be read."""
    hooks = 0
    with suppress(OSError):
        for hook in sorted(config_path().with_name("hooks").glob("resurge-*")):
            hooks = zlib.crc32(hook.read_bytes(), hooks)
    return NodeFingerprint(_release(), _digest(config) if config else BROKEN_CONFIG, f"{hooks:08x}")


def clear_stale_fingerprint(config: Config) -> None:
    """Withdraw a dead agent's fingerprint at the second miss: at the first it may be starting."""
    missed = run_dir(config.node) / "agent-missed"
    if is_agent_listening(config.node):
        missed.unlink(missing_ok=True)
    elif not missed.exists():
        missed.touch()
    elif not missed.read_text():
        with suppress(SlurmError):  # the next check tries again
            publish(Slurm(config.slurm), config.node.slurm_name, None)
            missed.write_text("withdrawn")


class Publisher:
    """Keeps the node's Extra field up to date, for the agent's main thread."""

    def __init__(self) -> None:
        self._health: HealthReport | None = None
        self._published: tuple[NodeFingerprint, HealthReport | None] | None = None
        self._is_in_doubt = False
        self._next_write = -math.inf
        self._open: dict[str, tuple[Finding, float]] = {}  # by key, with when it was last found
        self._observed: list[Event] = []
        self._journal_size: int | None = None

    def see_check(
        self, config: NodeConfig, result: CheckResult, readings: Iterable[Reading]
    ) -> None:
        """Make the report of a full check."""
        findings = [found for found in result.findings if found.verdict is not Verdict.HEALTHY]
        if result.state.status is NodeStatus.BREAKER_TRIPPED:
            refusal = result.state.refusal.reason
            findings.append(Finding(Verdict.FAULTY, BREAKER, "keeps it in service", refusal))
        self._update_findings(findings, _HOLD_CHECKS * config.check_interval)
        size = with_io_timeout(lambda: journal_files(config, config.slurm_name)[1].stat().st_size)
        if self._health is None or size != self._journal_size:
            events = read_journal(config, config.slurm_name)
            self._observed = [event for event in events if event.kind is Kind.OBSERVED]
            self._journal_size = size
        gpus = next((each for each in readings if isinstance(each, GpuReading)), GpuReading())
        inventory = zip(CHECKS, read_inventory(gpus, config.path(config.sysfs)), strict=True)
        self._health = HealthReport(
            findings=_summarize_findings(found for found, _ in self._open.values()),
            observed=summarize_observed(self._observed, time.time()),
            inventory=tuple("" if name in config.ignore else _short(v) for name, v in inventory),
        )

    def doubt(self) -> None:
        """Compare with Slurm at the next `publish`, since Slurm may have lost the field."""
        self._is_in_doubt = True

    def publish(self, config: Config, fingerprint: NodeFingerprint) -> None:
        """Write what has changed. Only a new fingerprint or a first fault passes the rate limit."""
        now, last = time.monotonic(), self._published
        is_urgent = (
            not last or last[0] != fingerprint or _is_faulty(self._health) > _is_faulty(last[1])
        )
        is_due = (fingerprint, self._health) != last and now >= self._next_write
        if not (is_urgent or is_due or self._is_in_doubt):
            return
        if (fingerprint, self._health) != last:
            interval = _WRITE_CHECKS * config.node.check_interval
            self._next_write = min(max(self._next_write, now - BURST * interval), now) + interval
        self._published, self._is_in_doubt = (fingerprint, self._health), False
        publish(Slurm(config.slurm), config.node.slurm_name, fingerprint, self._health)

    def _update_findings(self, findings: list[Finding], hold_seconds: float) -> None:
        """Keep each finding's first reading, and each warning for a while after it has cleared."""
        now, before = time.monotonic(), self._open
        self._open = {
            key: (found, seen)
            for key, (found, seen) in before.items()
            if not found.is_fault and now - seen < hold_seconds
        }
        for found in reversed(worst_first(findings)):
            first, _ = before.get(found.key, (found, now))
            is_same = (first.verdict, first.action) == (found.verdict, found.action)
            self._open[found.key] = first if is_same else found, now


def summarize_observed(events: Iterable[Event], now: float) -> tuple[Observation, ...]:
    """Group the last week's OBSERVED events by what they are about, the drains first."""
    groups = defaultdict(list)
    for event in (event for event in events if event.time > now - OBSERVED_SECONDS):
        groups[topic_of(event.reason)].append(event)
    observed = [
        Observation(_short(group[-1].reason), len(group), int(group[-1].time // 3600 * 3600))
        for group in groups.values()
    ]
    observed.sort(key=lambda seen: (not seen.is_drain, -seen.last, seen.reason))
    return (*observed[:MAX_LISTED], *_sum_up(observed[MAX_LISTED:]))


def topic_of(reason: str) -> str:
    """Return what an OBSERVED event is about, without its readings and job ids."""
    drain = re.match("would drain.*?: (.*?): ", reason)
    return drain[1] if drain else re.sub("[0-9, ]", "", reason[:_MAX_TEXT])


def _sum_up(rest: list[Observation]) -> Iterator[Observation]:
    for is_drain, reason in ((True, "would drain it for other faults"), (False, "other actions")):
        if some := [seen for seen in rest if seen.is_drain is is_drain]:
            yield Observation(reason, sum(s.count for s in some), max(s.last for s in some))


def _summarize_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Return the worst few. GPUs with the same warning share one, so that they hide no other."""
    groups = defaultdict(list)
    for found in worst_first(sorted(findings, key=lambda found: found.key)):
        is_shared = found.gpu and not found.is_fault
        groups[(found.verdict, found.check, found.reading) if is_shared else found].append(found)
    listed = [
        Finding(
            first.verdict,
            f"{len(others) + 1} GPUs" if others else _short(first.subject),
            _short(first.check),
            _short(first.reading),
            _short(first.limit),
            action=first.action,
            cause=first.cause,
        )
        for first, *others in groups.values()
    ]
    if rest := listed[MAX_LISTED:]:
        more = f"{len(rest)}, which `resurge check` on the node shows"
        listed[MAX_LISTED:] = [Finding(rest[0].verdict, "node", "has more findings", more)]
    return tuple(listed)


def _is_faulty(health: HealthReport | None) -> bool:
    return health is not None and any(found.is_fault for found in health.findings)


def _short(text: str) -> str:
    return one_line(text)[:_MAX_TEXT]


@functools.cache
def _release() -> str:
    """Return the version that this process started with, whatever is installed later."""
    from importlib.metadata import version  # hooks must start quickly

    return version("resurge")


def _digest(config: Config) -> str:
    """Hash the config's values, so that comments and spellings do not count."""
    values = msgspec.to_builtins(config, order="deterministic")
    for section, keys in _MAY_DIFFER.items():
        values[section] = {key: value for key, value in values[section].items() if key not in keys}
    return f"{zlib.crc32(msgspec.json.encode(values)):08x}"
