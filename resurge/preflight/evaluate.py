"""Judging what all nodes did together, against the run that is to come. Pure.

Judging each node, by its own readings and beside the others. Pure.

Finding the node that spoils an all-reduce. Pure.

A group is as bad as its worst node, so nodes are tried in pairs. One that does well with any
partner is cleared, and one that does badly even with a cleared partner is named.

How findings name nodes and figures. Pure.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from ckpt.diagnosis.stragglers import MOVING_RATIO, WARNING_RATIO
from ckpt.storage.save_interval import Interval
from requeue.reports.format import duration
from requeue.reports.why import runbook_for_fault
from resurge.preflight.protocol import Check
from resurge.preflight.results import GroupResult, PreflightOptions, Results
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import Config
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.hostlist import host_list
from slurm_hooks.health.rules import AS_SEEN_BEFORE


def name_nodes(nodes: Iterable[str]) -> str:
    nodes = list(nodes)
    return f"node{'s' * (len(nodes) > 1)} {host_list(nodes)}"


def amount(number: float, unit: str) -> str:
    """Such as "1.5 GB/s"."""
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5:
            return f"{number:.3g} {prefix}{unit}"
        number /= 1000
    return f"{number:.3g} P{unit}"


_ROUNDS_FOR_ALL = 3
ROUNDS = _ROUNDS_FOR_ALL + 2  # then twice those in doubt, in case that cleared partners are few


def choose_pairs(
    number: int, nodes: Sequence[str], so_far: Sequence[GroupResult]
) -> list[Sequence[str]]:
    if number < _ROUNDS_FOR_ALL:
        return list(_round_robin(number, nodes))
    best = best_speeds(so_far)
    least = max(best.values(), default=0) / MOVING_RATIO  # the median may still be a slow node's
    cleared = sorted((n for n in nodes if best.get(n, 0) > least), key=lambda node: -best[node])
    # One that is named has had its chances, unless it was only slow, which may have been noise.
    done = {node for node, outcome in bad_nodes(so_far).items() if not outcome.speed}
    doubted = [node for node in nodes if node not in cleared and node not in done]
    return list(zip(cleared, doubted[:: -1 if number % 2 else 1], strict=False))


def best_speeds(outcomes: Sequence[GroupResult]) -> dict[str, float]:
    """Each node's, of the sums that were right."""
    right = sorted((o for o in outcomes if not (o.error or o.wrong)), key=lambda o: o.speed)
    return {node: outcome.speed for outcome in right for node in outcome.nodes}


def median_speed(outcomes: Sequence[GroupResult]) -> float:
    return statistics.median_high(best_speeds(outcomes).values() or [0])


def bad_nodes(outcomes: Sequence[GroupResult]) -> dict[str, GroupResult]:
    """Each with its best try beside a cleared partner."""
    least = median_speed(outcomes) / MOVING_RATIO
    cleared = {node for node, speed in best_speeds(outcomes).items() if speed > least}
    tries = sorted(outcomes, key=lambda outcome: (bool(outcome.wrong), outcome.speed))
    return {
        node: outcome
        for outcome in tries
        for node in set(outcome.nodes) - cleared
        if cleared.intersection(outcome.nodes)
    }


def _round_robin(number: int, nodes: Sequence[str]) -> Iterator[Sequence[str]]:
    """Each meets a new partner in each round. Of an odd number, one sits out."""
    count = len(nodes) + len(nodes) % 2
    if number >= count - 1:
        return
    turning = [(seat + number) % (count - 1) for seat in range(count - 1)]
    seats = [*turning, count - 1]
    for first, second in zip(seats[: count // 2], reversed(seats), strict=False):
        if second < len(nodes):
            yield nodes[first], nodes[second]


HEALTHY, WARNING, FAULTY, COULD_NOT_CHECK = Verdict
_SECOND_LOOK = "Run preflight again, and if it stays so, tell an admin."


class NodeFinding(NamedTuple):
    """A finding on one node. Its subject is a part of the node, or empty."""

    node: str
    finding: Finding
    # A fault that most nodes share is then the job's or the site's, and excludes none.
    may_be_the_setup: bool = False


def judge_nodes(results: Results) -> Iterator[NodeFinding]:
    for judge in (_answers, _hardware, _nvlinks, _ports, _folder, _torch, _products, _all_reduces):
        yield from judge(results)


def tell_an_admin(runbook: str | None) -> str:
    return "Leave the node out, and tell an admin." + f" Runbook: {runbook}.md" * bool(runbook)


def _answers(results: Results) -> Iterator[NodeFinding]:
    advice = (
        "Try `srun --nodelist=NODE hostname`. If the node is only slow, give a longer --timeout."
    )
    for node, how in results.lost.items():
        found = Finding(FAULTY, "", "answer", how, advice=advice)
        yield NodeFinding(node, found, may_be_the_setup=len(results.lost) == len(results.nodes))


def _hardware(results: Results) -> Iterator[NodeFinding]:
    """Of two readings, before and after the load, the worse stands."""
    findings: dict[tuple[str, str], Finding] = {}
    for trial in (Check.HARDWARE, Check.DCGM, Check.MATMUL):
        for node, reply in results.replies(trial).items():
            for found in (f for f in reply.findings if f.check != Check.MATMUL.value):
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
        yield NodeFinding(node, judged, may_be_the_setup=found.cause is Cause.STORAGE)


def _nvlinks(results: Results) -> Iterator[NodeFinding]:
    """A node's own past shows nothing where a link was never seen up, or there are no hooks."""
    links = {
        (n, gpu): up for n, s in results.environments().items() for gpu, up in s.nvlinks.items()
    }
    usual = _commonest((results.model(node), up) for (node, _), up in links.items())
    for (node, gpu), up in links.items():
        wanted, verdict, advice = usual[results.model(node)], HEALTHY, ""
        if up < wanted:
            verdict, advice = FAULTY, tell_an_admin("nvlink")
        elif not up:
            verdict, advice = WARNING, "PCIe cards without a bridge have none. Else tell an admin."
        what = gpu, "NVLinks", f"{up} up", f"{wanted}, as most have"
        yield NodeFinding(node, Finding(verdict, *what, advice=advice))


def _ports(results: Results) -> Iterator[NodeFinding]:
    ports = {node: found.ports for node, found in results.environments().items()}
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
        yield NodeFinding(node, Finding(verdict, "", "InfiniBand", reading, limit, advice=advice))


def _folder(results: Results) -> Iterator[NodeFinding]:
    advice = f"Every node must be able to write in {results.folder}. Choose a shared file system."
    for node, reply in results.replies(Check.DIRECTORY).items():
        found = Finding(HEALTHY, "", Check.DIRECTORY.value, "writable")
        for failure in reply.findings:
            found = Finding(FAULTY, "", found.check, failure.reading, advice=advice)
        yield NodeFinding(node, found, may_be_the_setup=True)


def _torch(results: Results) -> Iterator[NodeFinding]:
    check, surroundings = Check.TORCH.value, results.environments()
    counts = {node: results.gpus_seen(node) for node in results.passed(Check.TORCH)}
    some_see_gpus = any(counts.values())
    some_see_all = any(count >= surroundings[node].gpus for node, count in counts.items())
    for node, reply in results.replies(Check.TORCH).items():
        for failure in reply.findings:
            advice = "Run preflight in the training's own environment, which has PyTorch."
            found = Finding(FAULTY, "", check, failure.reading, advice=advice)
            yield NodeFinding(node, found, may_be_the_setup=True)
        for measurement in reply.measurements:
            seen, wanted = counts[node], surroundings[node].gpus
            verdict, reading, advice = HEALTHY, f"{measurement.subject} on {measurement.model}", ""
            if seen < wanted or (some_see_gpus and not seen):
                verdict = FAULTY if some_see_gpus else COULD_NOT_CHECK
                reading = f"{measurement.subject} sees {seen} of the job's {wanted} GPUs"
                reading += ", so the trials ran on the CPU" * (not some_see_gpus)
                advice = "Install a PyTorch that fits the driver, and check CUDA_VISIBLE_DEVICES."
            found = Finding(verdict, "", check, reading, advice=advice)
            yield NodeFinding(node, found, may_be_the_setup=not some_see_all)


def _products(results: Results) -> Iterator[NodeFinding]:
    check, replies = Check.MATMUL.value, results.replies(Check.MATMUL)
    speeds: dict[str, list[float]] = defaultdict(list)
    for node, reply in replies.items():
        speeds[results.model(node)] += [m.values["speed"] for m in reply.measurements]
    for node, reply in replies.items():
        for failure in (found for found in reply.findings if found.check == check):
            advice = "If other nodes pass, leave this one out. Else mend what the error names."
            found = Finding(FAULTY, failure.subject, check, failure.reading, advice=advice)
            yield NodeFinding(node, found, may_be_the_setup=not results.passed(Check.MATMUL))
        for device, values in ((m.subject, m.values) for m in reply.measurements):
            found = Finding(HEALTHY, device, check, "right")
            if wrong := int(values["wrong"]):
                advice = "It computes wrongly without any error. " + tell_an_admin(None)
                found = Finding(FAULTY, device, check, f"{wrong:,} wrong numbers", advice=advice)
            yield NodeFinding(node, found)
            peers = speeds[results.model(node)]
            usual = statistics.median_high(peers) if peers[1:] else 0
            yield NodeFinding(
                node, _speed(device, "matrix speed", values["speed"], usual, "FLOP/s")
            )


def _all_reduces(results: Results) -> Iterator[NodeFinding]:
    check, best = Check.ALL_REDUCE.value, best_speeds(results.pairs)
    named = bad_nodes(results.pairs)
    for node, outcome in named.items():
        if outcome.error or outcome.wrong:
            partner = host_list(set(outcome.nodes) - {node})
            how = outcome.error or f"{outcome.wrong:,} wrong numbers"
            reading = f"fails with {partner}, which passes with others: {how}"
            advice = tell_an_admin("collective-timeout")
            yield NodeFinding(node, Finding(FAULTY, "", check, reading, advice=advice))
    usual = median_speed(results.pairs) if len(best) > 2 else 0
    for node, speed in best.items():
        yield NodeFinding(node, _speed("", "all-reduce in pairs", speed, usual, "B/s"))


def unexplained_pairs(results: Results) -> Iterator[Finding]:
    """Those that failed, though neither node is named. It may be the path between them."""
    named = bad_nodes(results.pairs)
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


_NOTICE_SECONDS = 120  # that `resurge sbatch` asks Slurm for
_CHECKPOINTS_ON_DISK = 4  # three are kept, and one is being written
_MEND_THE_REST = "Mend the other findings, and run preflight again."


def judge_run(results: Results, wishes: PreflightOptions, config: Config) -> Iterator[Finding]:
    yield _group(
        Check.ALL_REDUCE,
        results.all_reduce,
        "right",
        "Run it again with NCCL_DEBUG_FILE set.",
    )
    advice = f"Check the quota and the room in {results.folder}, or choose another file system."
    yield _group(Check.CHECKPOINT, results.checkpoint, "written and restored", advice)

    speed, size = results.checkpoint.speed if results.checkpoint else 0, wishes.state_bytes
    save = size / speed if size and speed else None
    interval = wishes.every
    if save and not interval:
        gpus = sum(found.gpus or 1 for found in results.environments().values())
        between_failures = config.checkpoint.gpu_hours_between_failures * 3600 / gpus
        interval = max(Interval().seconds_until_due(save, between_failures), save)
    yield _storage_speed(save, interval, wishes)
    yield from _room(results, size)
    yield _watchdog(interval, wishes)


def _group(trial: Check, outcome: GroupResult | None, success: str, advice: str) -> Finding:
    if not outcome:
        what = "run", trial.value, "no node got that far"
        return Finding(COULD_NOT_CHECK, *what, advice=_MEND_THE_REST)
    subject = name_nodes(outcome.nodes)
    if outcome.error or outcome.wrong:
        reading = outcome.error or f"{outcome.wrong:,} wrong numbers"
        return Finding(FAULTY, subject, trial.value, reading, advice=advice)
    is_alone = trial is Check.ALL_REDUCE and not outcome.nodes[1:]  # maybe with a single rank
    reading = success + f", at {amount(outcome.speed, 'B/s')}" * (not is_alone)
    return Finding(HEALTHY, subject, trial.value, reading)


def _storage_speed(save: float | None, interval: float | None, wishes: PreflightOptions) -> Finding:
    check = "storage speed"
    if not wishes.state_bytes:
        advice = "Give --state-size. With Adam, a checkpoint takes 10 to 14 bytes a parameter."
        return Finding(COULD_NOT_CHECK, "run", check, "the state's size is unknown", advice=advice)
    if not (save and interval):
        return Finding(COULD_NOT_CHECK, "run", check, "nothing was saved", advice=_MEND_THE_REST)
    reading = f"a save of {amount(wishes.state_bytes, 'B')} takes {duration(save)}"
    if save > interval:
        advice = "Save less often, or choose a faster file system."
        return Finding(FAULTY, "run", check, reading, duration(interval), advice=advice)
    limit = duration(min(interval, _NOTICE_SECONDS))
    if save > _NOTICE_SECONDS:
        advice = f"For the last save before the time limit: #SBATCH --signal=USR1@{2 * save:.0f}"
        return Finding(WARNING, "run", check, reading, limit, advice=advice)
    return Finding(HEALTHY, "run", check, reading, limit)


def _room(results: Results, size: float | None) -> Iterator[Finding]:
    replies = results.replies(Check.DIRECTORY).values()
    free = min((m.values["free"] for reply in replies for m in reply.measurements), default=None)
    if size and free is not None:
        wanted = size * _CHECKPOINTS_ON_DISK
        verdict = HEALTHY if free >= wanted else WARNING if free >= 2 * size else FAULTY
        advice = "Make room for keep= checkpoints and one more." * (verdict is not HEALTHY)
        reading = f"{amount(free, 'B')} free in {results.folder}"
        yield Finding(verdict, "run", "storage room", reading, amount(wanted, "B"), advice=advice)


def _watchdog(interval: float | None, wishes: PreflightOptions) -> Finding:
    """A hang that is noticed late costs more than the work since the last checkpoint."""
    if not interval:
        reading, advice = "the checkpoint interval is unknown", "Give --every, or --state-size."
        return Finding(COULD_NOT_CHECK, "run", "watchdog", reading, advice=advice)
    limit = f"{'' if wishes.every else 'about '}{duration(interval)}, the interval"
    what = "run", "watchdog", duration(wishes.watchdog), limit
    if wishes.watchdog < interval:
        return Finding(HEALTHY, *what)
    advice = "Lower --hang-timeout of `resurge run`, or timeout= of init_process_group()."
    return Finding(FAULTY if wishes.every else WARNING, *what, advice=advice)
