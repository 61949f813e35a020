"""Adds the recent failures to `resurge nodes`, and formats it with equal nodes folded."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec

from requeue.fleet.nodes import NOT_SEEN, NodeSummary
from requeue.ledger.ledger import Ledger
from requeue.reports.report import Period
from slurm_hooks.core.events import one_line
from slurm_hooks.core.findings import Finding, Verdict, worst_first
from slurm_hooks.core.hostlist import format_host_list
from slurm_hooks.core.units import plural
from slurm_hooks.slurm.model import DRAIN_PREFIX
from slurm_hooks.slurm.node_extra import Observation

_FAILURE_SECONDS = 7 * 86400
_COLUMNS = "VERDICT", "STATE", "LAST TEST", "FAILURES", "COUNT", "NODES"


def add_failures(nodes: Iterable[NodeSummary], ledger: Ledger) -> None:
    """Count the last week's failures of runs that were attributed to each node."""
    now = time.time()
    since = now - _FAILURE_SECONDS
    period = Period(ledger.since(since, only_runs=True), since, now)
    counts = Counter(failure.node for failure in period.unplanned)
    for node in nodes:
        node.failures = counts[node.node]


def as_json(node: msgspec.Struct) -> dict[str, Any]:
    """Return a struct's fields for --json, with any findings as `resurge check` prints them."""
    fields = msgspec.structs.asdict(node)
    if "findings" in fields:
        fields["findings"] = [found.as_json() for found in fields["findings"]]
    return fields


def table(nodes: Collection[NodeSummary]) -> Iterator[str]:
    """Yield a row for each group of equal nodes, the worst last, with its details below it."""
    groups = defaultdict(list)
    for node in sorted(nodes, key=lambda node: node.verdict.severity):
        test = node.last_test
        cells = (
            NOT_SEEN
            if node.not_seen and node.verdict is not Verdict.FAULTY
            else node.verdict.label,
            node.state,
            f"{_day(test.time)} {test.verdict.replace('_', ' ')}" if test else "-",
            "-" if node.failures is None else str(node.failures),
        )
        groups[cells, tuple(_details(node))].append(node.node)
    rows = [(_COLUMNS, tuple[str, ...]())] + [
        ((*cells, str(len(names)), format_host_list(names)), details)
        for (cells, details), names in groups.items()
    ]
    widths = [max(len(cells[i]) for cells, _ in rows) for i in range(len(_COLUMNS) - 1)]
    for row, details in rows:
        yield "  ".join([*map(str.ljust, row, widths), row[-1]])
        yield from (f"    {one_line(line)}" for line in details)


def totals(nodes: Collection[NodeSummary]) -> Iterator[str]:
    """Yield the sentences below the table."""
    counts = Counter(node.verdict for node in nodes)
    parts = (f"{counts[verdict]} {verdict.label}" for verdict in Verdict if counts[verdict])
    yield f"{plural(len(nodes), 'node')}: {', '.join(parts)}."
    if unseen := [node.node for node in nodes if node.not_seen]:
        yield f"Not seen: {format_host_list(unseen)}"
    drains = {n.node: sum(seen.count for seen in n.observed if seen.is_drain) for n in nodes}
    if names := [name for name, count in drains.items() if count]:
        total = plural(sum(drains.values()), "would-be drain")
        yield f"{total} in the last 7 days: {format_host_list(names)}"
    if lemons := [node.node for node in nodes if node.lemon]:
        yield f"Lemons: {format_host_list(lemons)}"


def folded_findings(nodes: Iterable[NodeSummary]) -> list[Finding]:
    """Return each distinct finding once, with the host list of its nodes before its subject."""
    healthy = Finding(Verdict.HEALTHY, "", "all checks", "pass")
    groups = defaultdict(list)
    for node in nodes:
        for found in node.findings or [healthy]:
            groups[found].append(node.node)
    return worst_first(
        msgspec.structs.replace(found, subject=f"{format_host_list(names)} {found.subject}".strip())
        for found, names in groups.items()
    )


def describe_finding(found: Finding) -> str:
    """Return a finding as one line, with its verdict."""
    if found.check == NOT_SEEN:
        return f"{NOT_SEEN}: {found.reading}"
    return f"{found.verdict.label}: {found.reason}"


def describe_observation(seen: Observation) -> str:
    """Return what observe mode would have done as one line."""
    return f"{plural(seen.count, 'time')}, last on {_day(seen.last)}: {seen.reason}"


def _details(node: NodeSummary) -> Iterator[str]:
    if node.reason and not node.reason.startswith(DRAIN_PREFIX):
        yield f"reason in Slurm: {node.reason}"
    yield from map(describe_finding, node.findings)
    yield from map(describe_observation, node.observed)


def _day(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(seconds))
