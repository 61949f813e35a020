"""Judging each node, by its own readings and beside the others. Pure."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from ckpt.diagnosis.pace import MOVING_RATIO, WARNING_RATIO
from ckpt.preflight.messages import Trial
from requeue.reports.runbooks import runbook_for_fault
from resurge.site.preflight import pairs
from resurge.site.preflight.results import Results
from resurge.site.preflight.wording import amount, name_nodes
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.health.rules import AS_SEEN_BEFORE
from slurm_hooks.slurm.hostlist import host_list

HEALTHY, WARNING, FAULTY, COULD_NOT_CHECK = Verdict
_SECOND_LOOK = "Run preflight again, and if it stays so, tell an admin."


class About(NamedTuple):
    """A finding on one node. Its subject is a part of the node, or empty."""

    node: str
    finding: Finding
    # A fault that most nodes share is then the job's or the site's, and excludes none.
    may_be_the_setup: bool = False


def judge_nodes(results: Results) -> Iterator[About]:
    for judge in (_answers, _hardware, _nvlinks, _ports, _folder, _torch, _products, _all_reduces):
        yield from judge(results)


def tell_an_admin(runbook: str | None) -> str:
    return "Leave the node out, and tell an admin." + f" Runbook: {runbook}.md" * bool(runbook)


def _answers(results: Results) -> Iterator[About]:
    advice = (
        "Try `srun --nodelist=NODE hostname`. If the node is only slow, give a longer --timeout."
    )
    for node, how in results.lost.items():
        found = Finding(FAULTY, "", "answer", how, advice=advice)
        yield About(node, found, may_be_the_setup=len(results.lost) == len(results.nodes))


def _hardware(results: Results) -> Iterator[About]:
    """Of two readings, before and after the load, the worse stands."""
    findings: dict[tuple[str, str], Finding] = {}
    for trial in (Trial.HARDWARE, Trial.DIAGNOSIS, Trial.PRODUCT):
        for node, reply in results.replies(trial).items():
            for found in (f for f in reply.findings if f.check != Trial.PRODUCT.value):
                earlier = findings.setdefault((node, found.key), found)
                if found.action.gravity >= earlier.action.gravity:
                    findings[node, found.key] = found
    for (node, _), found in findings.items():
        verdict, advice = found.verdict, found.advice
        if verdict is HEALTHY and found.limit.endswith(AS_SEEN_BEFORE):
            continue  # without the hooks there is no past, and a device only equals itself
        runbook = runbook_for_fault(found.cause, found.reason)
        if found.action.drains:  # the node's agent would wait and see, but a run need not
            verdict, advice = FAULTY, tell_an_admin(runbook)
        elif verdict is not HEALTHY and not advice:
            advice = "Ask an admin to run `resurge check` there."
        judged = msgspec.structs.replace(found, verdict=verdict, advice=advice)
        yield About(node, judged, may_be_the_setup=found.cause is Cause.STORAGE)


def _nvlinks(results: Results) -> Iterator[About]:
    """A node's own past shows nothing where a link was never seen up, or there are no hooks."""
    links = {
        (n, gpu): up for n, s in results.surroundings().items() for gpu, up in s.nvlinks.items()
    }
    usual = _commonest((results.model(node), up) for (node, _), up in links.items())
    for (node, gpu), up in links.items():
        wanted, verdict, advice = usual[results.model(node)], HEALTHY, ""
        if up < wanted:
            verdict, advice = FAULTY, tell_an_admin("nvlink")
        elif not up:
            verdict, advice = WARNING, "PCIe cards without a bridge have none. Else tell an admin."
        what = gpu, "NVLinks", f"{up} up", f"{wanted}, as most have"
        yield About(node, Finding(verdict, *what, advice=advice))


def _ports(results: Results) -> Iterator[About]:
    ports = {node: found.ports for node, found in results.surroundings().items()}
    usual = _commonest((results.model(node), sum(rates)) for node, rates in ports.items())
    for node, rates in ports.items() if len(results.nodes) > 1 else ():
        wanted, verdict, advice = usual[results.model(node)], HEALTHY, ""
        if sum(rates) < wanted:
            verdict, advice = FAULTY, tell_an_admin(runbook_for_fault(Cause.NETWORK, ""))
        elif not rates:
            verdict = WARNING
            advice = "NCCL may fall back on TCP. If the nodes have InfiniBand, tell an admin."
        reading = f"{sum(rates)} Gb/s over {len(rates)} active port{'s' * (len(rates) != 1)}"
        limit = f"{wanted} Gb/s, as most have" * bool(wanted)
        yield About(node, Finding(verdict, "", "InfiniBand", reading, limit, advice=advice))


def _folder(results: Results) -> Iterator[About]:
    advice = f"Every node must be able to write in {results.folder}. Choose a shared file system."
    for node, reply in results.replies(Trial.FOLDER).items():
        found = Finding(HEALTHY, "", Trial.FOLDER.value, "writable")
        for failure in reply.findings:
            found = Finding(FAULTY, "", found.check, failure.reading, advice=advice)
        yield About(node, found, may_be_the_setup=True)


def _torch(results: Results) -> Iterator[About]:
    check, surroundings = Trial.TORCH.value, results.surroundings()
    counts = {node: results.gpus_seen(node) for node in results.passed(Trial.TORCH)}
    some_see_gpus = any(counts.values())
    some_see_all = any(count >= surroundings[node].gpus for node, count in counts.items())
    for node, reply in results.replies(Trial.TORCH).items():
        for failure in reply.findings:
            advice = "Run preflight in the training's own environment, which has PyTorch."
            found = Finding(FAULTY, "", check, failure.reading, advice=advice)
            yield About(node, found, may_be_the_setup=True)
        for measurement in reply.measurements:
            seen, wanted = counts[node], surroundings[node].gpus
            verdict, reading, advice = HEALTHY, f"{measurement.subject} on {measurement.model}", ""
            if seen < wanted or (some_see_gpus and not seen):
                verdict = FAULTY if some_see_gpus else COULD_NOT_CHECK
                reading = f"{measurement.subject} sees {seen} of the job's {wanted} GPUs"
                reading += ", so the trials ran on the CPU" * (not some_see_gpus)
                advice = "Install a PyTorch that fits the driver, and check CUDA_VISIBLE_DEVICES."
            found = Finding(verdict, "", check, reading, advice=advice)
            yield About(node, found, may_be_the_setup=not some_see_all)


def _products(results: Results) -> Iterator[About]:
    check, replies = Trial.PRODUCT.value, results.replies(Trial.PRODUCT)
    speeds: dict[str, list[float]] = defaultdict(list)
    for node, reply in replies.items():
        speeds[results.model(node)] += [m.values["speed"] for m in reply.measurements]
    for node, reply in replies.items():
        for failure in (found for found in reply.findings if found.check == check):
            advice = "If other nodes pass, leave this one out. Else mend what the error names."
            found = Finding(FAULTY, failure.subject, check, failure.reading, advice=advice)
            yield About(node, found, may_be_the_setup=not results.passed(Trial.PRODUCT))
        for device, values in ((m.subject, m.values) for m in reply.measurements):
            found = Finding(HEALTHY, device, check, "right")
            if wrong := int(values["wrong"]):
                advice = "It computes wrongly without any error. " + tell_an_admin(None)
                found = Finding(FAULTY, device, check, f"{wrong:,} wrong numbers", advice=advice)
            yield About(node, found)
            peers = speeds[results.model(node)]
            usual = statistics.median_high(peers) if peers[1:] else 0
            yield About(node, _speed(device, "matrix speed", values["speed"], usual, "FLOP/s"))


def _all_reduces(results: Results) -> Iterator[About]:
    check, best = Trial.ALL_REDUCE.value, pairs.best_speeds(results.pairs)
    named = pairs.culprits(results.pairs)
    for node, outcome in named.items():
        if outcome.error or outcome.wrong:
            partner = host_list(set(outcome.nodes) - {node})
            how = outcome.error or f"{outcome.wrong:,} wrong numbers"
            reading = f"fails with {partner}, which passes with others: {how}"
            advice = tell_an_admin("collective-timeout")
            yield About(node, Finding(FAULTY, "", check, reading, advice=advice))
    usual = pairs.usual_speed(results.pairs) if len(best) > 2 else 0
    for node, speed in best.items():
        yield About(node, _speed("", "all-reduce in pairs", speed, usual, "B/s"))


def unexplained_pairs(results: Results) -> Iterator[Finding]:
    """Those that failed, though neither node is named. It may be the path between them."""
    named = pairs.culprits(results.pairs)
    failed = [o for o in results.pairs if (o.error or o.wrong) and named.keys().isdisjoint(o.nodes)]
    if failed:
        first, others = failed[0], len(failed) - 1
        reading = first.error or f"{first.wrong:,} wrong numbers"
        reading += f"; {others} other pair{'s' * (others > 1)} failed too" * bool(others)
        advice = "No single node is to blame. With three or more, one would be named."
        if len(results.nodes) > 2:
            advice = "No single node is to blame. Check NCCL's settings, and ask about the network."
        yield Finding(
            FAULTY, name_nodes(first.nodes), "all-reduce in pairs", reading, advice=advice
        )


def _speed(subject: str, check: str, speed: float, usual: float, unit: str) -> Finding:
    """By the launcher's measure of a slow rank."""
    reading = amount(speed, unit)
    if not usual:
        advice = "A slow node shows only beside others. Take three or more."
        return Finding(WARNING, subject, check, f"{reading}; nothing to compare", advice=advice)
    limit = amount(usual / WARNING_RATIO, unit)
    if speed * WARNING_RATIO > usual:
        return Finding(HEALTHY, subject, check, reading, limit)
    reading += f", {usual / speed:.1f} times slower than the median"
    if speed * MOVING_RATIO > usual:
        return Finding(WARNING, subject, check, reading, limit, advice=_SECOND_LOOK)
    return Finding(FAULTY, subject, check, reading, limit, advice=tell_an_admin("straggler"))


def _commonest(values: Iterable[tuple[str, int]]) -> Mapping[str, int]:
    """For each model. Of two that are as common, the higher."""
    ascending = sorted(Counter(values).items(), key=lambda item: (item[1], item[0][1]))
    return dict(pair for pair, _ in ascending)
