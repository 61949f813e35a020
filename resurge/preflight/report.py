"""From all that was collected to one list of findings, and the nodes to exclude. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from resurge.preflight import settings
from resurge.preflight.evaluate import (
    FAULTY,
    HEALTHY,
    NodeFinding,
    judge_nodes,
    judge_run,
    name_nodes,
    unexplained_pairs,
)
from resurge.preflight.results import PreflightOptions, Results
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Finding
from slurm_hooks.core.hostlist import host_list


class PreflightReport(NamedTuple):
    findings: list[Finding]
    nodes: str
    exclude: str


def make_report(
    results: Results,
    wishes: PreflightOptions,
    config: Config,
    beside: Sequence[Finding] = (),
) -> PreflightReport:
    """`beside` are findings that were made without the scouts."""
    abouts = [*judge_nodes(results), *settings.judge_environments(results)]
    findings = [*_fold(abouts), *unexplained_pairs(results), *judge_run(results, wishes, config)]
    findings += [*beside, *settings.advise(results, wishes, config)]
    unfit = _unfit(abouts, len(results.nodes))
    if unfit and len(results.nodes) > 1:
        reading = f"{len(unfit)} of {len(results.nodes)}: {host_list(unfit)}"
        advice = f"#SBATCH --exclude={host_list(unfit)}"
        findings.append(Finding(FAULTY, "nodes", "to leave out", reading, advice=advice))
    return PreflightReport(findings, host_list(results.nodes), host_list(unfit))


def _unfit(abouts: Sequence[NodeFinding], count: int) -> set[str]:
    faulty = defaultdict(set)
    for about in (about for about in abouts if about.finding.is_fault):
        faulty[about.finding.check, about.may_be_the_setup].add(about.node)
    return {
        node
        for (_, may_be_the_setup), nodes in faulty.items()
        if not may_be_the_setup or 2 * len(nodes) < count
        for node in nodes
    }


def _fold(abouts: Sequence[NodeFinding]) -> Iterator[Finding]:
    """Nodes with the same trouble share a finding. The table folds healthy ones by itself."""
    groups: dict[tuple[Finding, str], list[str]] = defaultdict(list)
    for node, found, _ in abouts:
        groups[found, node if found.verdict is HEALTHY else ""].append(node)
    for (found, _), nodes in groups.items():
        subject, check = name_nodes(nodes), found.check
        if " " in found.subject and not found.subject.startswith("/"):  # one device of several
            subject = f"{found.subject} on {host_list(nodes)}"
        else:
            check = f"{found.subject} {check}".strip()
        yield msgspec.structs.replace(found, subject=subject, check=check)
