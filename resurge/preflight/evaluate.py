"""Turns a preflight's results into findings and a list of nodes to exclude, with pure functions."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from ckpt.launcher.detectors import REPLACE_RATIO, WARNING_RATIO
from requeue.reports.why import runbook_for_fault
from resurge.preflight import pairs, settings
from resurge.preflight.protocol import Check
from resurge.preflight.results import GroupResult, NodeFinding, PreflightOptions, Results, format_si
from resurge.preflight.settings import COULD_NOT_CHECK, FAULTY, FIX_THE_REST, HEALTHY, WARNING
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Finding
from slurm_hooks.core.hostlist import format_host_list
from slurm_hooks.core.units import plural
from slurm_hooks.health.rules import AS_SEEN_BEFORE

# What each check of a single device calls its speed
_SPEEDS = {
    Check.MATMUL: ("matrix speed", "FLOP/s"),
    Check.HOST_COPY: ("host-to-device speed", "B/s"),
    Check.LOCAL_ALL_REDUCE: ("all-reduce speed within the node", "B/s"),
}
PAIRS = "all-reduce in pairs"


class PreflightReport(NamedTuple):
    """Holds what `resurge preflight` prints. `nodes` and `exclude` are Slurm host lists."""

    findings: list[Finding]
    nodes: str
    exclude: str


def make_report(
    results: Results, options: PreflightOptions, config: Config, extra: Sequence[Finding] = ()
) -> PreflightReport:
    """Judge the nodes, the groups and the settings. `extra` are findings that need no runner."""
    judges = (judge_hardware, _directory, judge_trials, settings.judge_nccl)
    by_node = [found for judge in judges for found in judge(results)]
    findings = [*_merge_alike(by_node), *_unexplained_pairs(results), *_full_groups(results)]
    findings += settings.judge_run(results, options, config)
    findings += [*extra, *settings.advise(results, options, config)]
    excluded = _nodes_to_exclude(by_node, len(results.nodes))
    if excluded and len(results.nodes) > 1:
        reading = f"{len(excluded)} of {len(results.nodes)}: {format_host_list(excluded)}"
        advice = f"#SBATCH --exclude={format_host_list(excluded)}"
        findings.append(Finding(FAULTY, "nodes", "to leave out", reading, advice=advice))
    return PreflightReport(findings, format_host_list(results.nodes), format_host_list(excluded))


def judge_hardware(results: Results) -> list[NodeFinding]:
    """Judge the health probes, DCGM and the links."""
    return [*_hardware(results), *_nvlinks(results), *_infiniband(results)]


def judge_trials(results: Results) -> list[NodeFinding]:
    """Judge whether each node could run the checks that need torch, and what they measured."""
    devices = (found for check in _SPEEDS for found in _devices(results, check))
    return [*_lost_nodes(results), *judge_torch(results), *devices, *_pairs(results)]


def _nodes_to_exclude(findings: Sequence[NodeFinding], node_count: int) -> set[str]:
    faulty = defaultdict(set)
    for node, found, may_be_global, _ in findings:
        if found.is_fault:
            faulty[found.check, may_be_global].add(node)
    return {
        node
        for (_, may_be_global), nodes in faulty.items()
        if not may_be_global or 2 * len(nodes) < node_count
        for node in nodes
    }


def _merge_alike(findings: Sequence[NodeFinding]) -> Iterator[Finding]:
    """Give nodes with the same problem one finding. The table merges the healthy ones itself."""
    groups: dict[tuple[Finding, str], list[str]] = defaultdict(list)
    for node, found, *_ in findings:
        groups[found, node if found.verdict is HEALTHY else ""].append(node)
    for (found, _), nodes in groups.items():
        subject, check = _name_nodes(nodes), found.check
        if " " in found.subject and not found.subject.startswith("/"):  # one device of several
            subject = f"{found.subject} on {format_host_list(nodes)}"
        else:
            check = f"{found.subject} {check}".strip()
        yield msgspec.structs.replace(found, subject=subject, check=check)


def _lost_nodes(results: Results) -> Iterator[NodeFinding]:
    advice = "Try `srun --nodelist=NODE hostname`. If the node is only slow, raise --timeout."
    for node, reason in results.lost.items():
        found = Finding(FAULTY, "", "answer", reason, advice=advice)
        yield NodeFinding(node, found, may_be_global=len(results.lost) == len(results.nodes))


def _hardware(results: Results) -> Iterator[NodeFinding]:
    """Judge the health probes. Of the readings before and after the load, the worse one counts."""
    findings: dict[tuple[str, str], Finding] = {}
    dcgm = results.replies(Check.DCGM)
    for check in (Check.HARDWARE, Check.DCGM, Check.MATMUL):
        for node, reply in results.replies(check).items():
            for found in (f for f in reply.findings if f.check != Check.MATMUL.value):
                earlier = findings.setdefault((node, found.key), found)
                if found.action.severity >= earlier.action.severity:
                    findings[node, found.key] = found
    for (node, _), found in findings.items():
        verdict, advice = found.verdict, found.advice
        if verdict is HEALTHY and found.limit.endswith(AS_SEEN_BEFORE):
            continue  # without the hooks there is no baseline, and a device only equals itself
        if found.action.drains:  # the node's agent would wait for it to last, but a run need not
            verdict, advice = FAULTY, _exclude_advice(runbook_for_fault(found.cause, found.reason))
        elif verdict is not HEALTHY and not advice:
            advice = "Ask an admin to run `resurge check` on that node."
        judged = msgspec.structs.replace(found, verdict=verdict, advice=advice)
        trial = Check.DCGM if node in dcgm and found in dcgm[node].findings else None
        yield NodeFinding(node, judged, found.cause is Cause.STORAGE, trial)


def _nvlinks(results: Results) -> Iterator[NodeFinding]:
    """Compare GPUs with their peers: a node's baseline, if any, lacks links that were never up."""
    environments = results.environments().items()
    links = {(node, gpu): up for node, env in environments for gpu, up in env.nvlinks.items()}
    usual = _most_common((results.gpu_model(node), up) for (node, _), up in links.items())
    for (node, gpu), up in links.items():
        expected, verdict, advice = usual[results.gpu_model(node)], HEALTHY, ""
        if up < expected:
            verdict, advice = FAULTY, _exclude_advice("nvlink")
        elif not up:
            verdict, advice = WARNING, "Tell an admin, unless these are PCIe cards with no bridge."
        limit = f"{expected}, as most have"
        yield NodeFinding(node, Finding(verdict, gpu, "NVLinks", f"{up} up", limit, advice=advice))


def _infiniband(results: Results) -> Iterator[NodeFinding]:
    """Compare the nodes' total link rates, or their numbers of EFA devices.

    EFA reports a nominal rate, which changes with the driver's release.
    """
    environments = results.environments()
    is_efa = any(env.has_efa for env in environments.values())
    sizes = {
        n: len(env.ib_rates) if is_efa else sum(env.ib_rates) for n, env in environments.items()
    }
    usual = _most_common((results.gpu_model(node), size) for node, size in sizes.items())
    for node, size in sizes.items() if len(results.nodes) > 1 else ():
        rates, expected = environments[node].ib_rates, usual[results.gpu_model(node)]
        verdict, advice = HEALTHY, ""
        if size < expected:
            verdict, advice = FAULTY, _exclude_advice(runbook_for_fault(Cause.NETWORK, ""))
        elif not rates:
            verdict = WARNING
            advice = "NCCL may fall back on TCP. If the nodes have InfiniBand, tell an admin."
        reading = f"{sum(rates)} Gb/s over {plural(len(rates), 'active port')}"
        most = plural(expected, "port") if is_efa else f"{expected} Gb/s"
        limit = f"{most}, as most have" if expected else ""
        yield NodeFinding(node, Finding(verdict, "", "InfiniBand", reading, limit, advice=advice))


def _directory(results: Results) -> Iterator[NodeFinding]:
    advice = f"Every node must be able to write in {results.directory}. Use a shared file system."
    for node, reply in results.replies(Check.DIRECTORY).items():
        found = Finding(HEALTHY, "", Check.DIRECTORY.value, "writable")
        for failure in reply.findings:
            found = Finding(FAULTY, "", found.check, failure.reading, advice=advice)
        yield NodeFinding(node, found, may_be_global=True)


def judge_torch(results: Results) -> Iterator[NodeFinding]:
    """Judge whether each node has a PyTorch that sees its GPUs."""
    check, environments = Check.TORCH.value, results.environments()
    counts = {node: results.torch_gpus(node) for node in results.completed(Check.TORCH)}
    some_see_gpus = any(counts.values())
    some_see_all = any(count >= environments[node].gpus for node, count in counts.items())
    for node, reply in results.replies(Check.TORCH).items():
        for failure in reply.findings:
            advice = "Run preflight in the training's own Python environment, which has PyTorch."
            found = Finding(FAULTY, "", check, failure.reading, advice=advice)
            yield NodeFinding(node, found, may_be_global=True)
        for measurement in reply.measurements:
            seen, expected = counts[node], environments[node].gpus
            found = Finding(HEALTHY, "", check, f"{measurement.subject} on {measurement.model}")
            if seen < expected or (some_see_gpus and not seen):
                verdict = FAULTY if some_see_gpus else COULD_NOT_CHECK
                reading = f"{measurement.subject} sees {seen} of the job's {expected} GPUs"
                reading += "" if some_see_gpus else ", so the checks ran on the CPU"
                advice = "Install a PyTorch that fits the driver, and check CUDA_VISIBLE_DEVICES."
                found = Finding(verdict, "", check, reading, advice=advice)
            yield NodeFinding(node, found, may_be_global=not some_see_all)


def _devices(results: Results, check: Check) -> Iterator[NodeFinding]:
    name, replies, (speed_name, unit) = check.value, results.replies(check), _SPEEDS[check]
    # A node's GPUs share its buses, so there their number matters too.
    model = results.gpu_model if check is Check.MATMUL else results.node_model
    speeds: dict[str, list[float]] = defaultdict(list)
    for node, reply in replies.items():
        speeds[model(node)] += [m.values["speed"] for m in reply.measurements]
    medians = {key: statistics.median_high(all_) for key, all_ in speeds.items() if len(all_) > 1}
    for node, reply in replies.items():
        for failure in (found for found in reply.findings if found.check == name):
            advice = "If other nodes pass, exclude this one. Otherwise fix what the error names."
            found = Finding(FAULTY, failure.subject, name, failure.reading, advice=advice)
            yield NodeFinding(node, found, may_be_global=not results.completed(check))
        known = medians.get(model(node), 0), results.usual_speeds.get((node, check.trial), 0)
        for device, values in ((m.subject, m.values) for m in reply.measurements):
            found = Finding(HEALTHY, device, name, "correct")
            if wrong := int(values["wrong"]):
                advice = f"The device silently computes wrong results. {_exclude_advice(None)}"
                found = Finding(FAULTY, device, name, f"{wrong:,} wrong values", advice=advice)
            yield NodeFinding(node, found, trial=check)
            found = _compare_speed(device, speed_name, values["speed"], *known, unit)
            yield NodeFinding(node, found, trial=check)


def _pairs(results: Results) -> Iterator[NodeFinding]:
    for node, result in pairs.bad_nodes(results.pairs).items():
        if result.failure:
            partner = format_host_list(set(result.nodes) - {node})
            reading = f"fails with {partner}, which passes with others: {result.failure}"
            advice = _exclude_advice("collective-timeout")
            found = Finding(FAULTY, "", Check.ALL_REDUCE.value, reading, advice=advice)
            yield NodeFinding(node, found, trial=Check.ALL_REDUCE if result.wrong else None)
    best = pairs.best_speeds(results.pairs)
    median = pairs.median_speed(results.pairs) if len(best) > 2 else 0
    for node, speed in best.items():
        usual = results.usual_speeds.get((node, Check.ALL_REDUCE.trial), 0)
        found = _compare_speed("", PAIRS, speed, median, usual, "B/s")
        yield NodeFinding(node, found, trial=Check.ALL_REDUCE)


def _unexplained_pairs(results: Results) -> Iterator[Finding]:
    """Report pairs that failed though neither node is bad. The path between them may be."""
    bad = pairs.bad_nodes(results.pairs)
    if failed := [r for r in results.pairs if r.failure and bad.keys().isdisjoint(r.nodes)]:
        subject, reading = _name_nodes(failed[0].nodes), failed[0].failure
        if len(failed) > 1:
            reading += f"; {plural(len(failed) - 1, 'other pair')} failed too"
        advice = "It takes three or more nodes to tell which one is at fault."
        if len(results.nodes) > 2:
            advice = "No single node is to blame. Check NCCL's settings, and ask about the network."
        yield Finding(FAULTY, subject, PAIRS, reading, advice=advice)


def _full_groups(results: Results) -> Iterator[Finding]:
    """Judge the all-reduce and the checkpoint that all good nodes ran together."""
    advice = "Run preflight again with NCCL_DEBUG_FILE set."
    yield _group(Check.ALL_REDUCE, results.all_reduce, "correct", advice)
    advice = f"Check the quota and free space in {results.directory}, or use another file system."
    yield _group(Check.CHECKPOINT, results.checkpoint, "written and restored", advice)


def _group(check: Check, result: GroupResult | None, reading: str, advice: str) -> Finding:
    if not result:
        reading = "no node got that far"
        return Finding(COULD_NOT_CHECK, "run", check.value, reading, advice=FIX_THE_REST)
    subject = _name_nodes(result.nodes)
    if result.failure:
        return Finding(FAULTY, subject, check.value, result.failure, advice=advice)
    if check is Check.CHECKPOINT or len(result.nodes) > 1:  # a lone node may have a single rank
        reading += f", at {format_si(result.speed, 'B/s')}"
    return Finding(HEALTHY, subject, check.value, reading)


def _compare_speed(
    subject: str, check: str, speed: float, median: float, usual: float, unit: str
) -> Finding:
    """Compare a speed with the median or the usual one, by the thresholds for a straggler."""
    reading, expected = format_si(speed, unit), max(median, usual)
    if not expected:
        advice = "A slow node shows only in comparison with others. Allocate three or more."
        return Finding(WARNING, subject, check, f"{reading}; nothing to compare", advice=advice)
    limit = format_si(expected / WARNING_RATIO, unit)
    if speed * WARNING_RATIO > expected:
        return Finding(HEALTHY, subject, check, reading, limit)
    reading += (
        f", {expected / speed:.1f} times slower than {'usual' if usual > median else 'the median'}"
    )
    if speed * REPLACE_RATIO > expected:
        advice = "Run preflight again, and tell an admin if the node is still slow."
        return Finding(WARNING, subject, check, reading, limit, advice=advice)
    return Finding(FAULTY, subject, check, reading, limit, advice=_exclude_advice("straggler"))


def _most_common(values: Iterable[tuple[str, int]]) -> Mapping[str, int]:
    """Return the most common value for each GPU model, and of a tie the higher."""
    ascending = sorted(Counter(values).items(), key=lambda item: (item[1], item[0][1]))
    return dict(pair for pair, _ in ascending)


def _name_nodes(nodes: Sequence[str]) -> str:
    return f"{'nodes' if len(nodes) > 1 else 'node'} {format_host_list(nodes)}"


def _exclude_advice(runbook: str | None) -> str:
    return "Exclude the node, and tell an admin." + (f" Runbook: {runbook}.md" if runbook else "")
