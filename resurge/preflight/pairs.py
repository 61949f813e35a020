"""Finds the nodes that slow down or break an all-reduce, with pure functions.

A group is as bad as its worst node, so nodes are tested in pairs. A node that does well with any
partner is good, and one that does badly even with a good partner is bad.
"""

import statistics
from collections.abc import Iterator, Sequence

from ckpt.launcher.detectors import REPLACE_RATIO
from resurge.preflight.results import GroupResult

_ROUND_ROBIN_ROUNDS = 3
ROUNDS = _ROUND_ROBIN_ROUNDS + 2  # suspects are retested twice, in case good partners are few


def choose_pairs(turn: int, nodes: list[str], so_far: list[GroupResult]) -> list[Sequence[str]]:
    """Return the pairs of round `turn`: first a round robin, and then suspects with good nodes."""
    if turn < _ROUND_ROBIN_ROUNDS:
        return list(_round_robin(turn, nodes))
    best = best_speeds(so_far)
    threshold = max(best.values(), default=0) / REPLACE_RATIO  # the median may be a slow node's
    good = sorted((n for n in nodes if best.get(n, 0) > threshold), key=lambda node: -best[node])
    # A bad node is retested only if it was merely slow, which may have been noise.
    failed = {node for node, result in bad_nodes(so_far).items() if not result.speed}
    suspects = [node for node in nodes if node not in good and node not in failed]
    return list(zip(good, reversed(suspects) if turn % 2 else suspects, strict=False))


def best_speeds(results: Sequence[GroupResult]) -> dict[str, float]:
    """Return each node's best speed in an all-reduce that gave the right answer."""
    passed = sorted((r for r in results if not r.failure), key=lambda result: result.speed)
    return {node: result.speed for result in passed for node in result.nodes}


def median_speed(results: Sequence[GroupResult]) -> float:
    """Return the median of the nodes' best speeds, or 0 if no pair has passed."""
    return statistics.median_high(best_speeds(results).values() or [0])


def bad_nodes(results: Sequence[GroupResult]) -> dict[str, GroupResult]:
    """Return each bad node, with its best result beside a good partner, or its wrong one."""
    threshold = median_speed(results) / REPLACE_RATIO
    good = {node for node, speed in best_speeds(results).items() if speed > threshold}
    return {
        node: result
        for result in sorted(results, key=lambda result: (bool(result.wrong), result.speed))
        for node in set(result.nodes) - good
        if good.intersection(result.nodes)
    }


def _round_robin(turn: int, nodes: Sequence[str]) -> Iterator[Sequence[str]]:
    """Give each node a new partner in each round. Of an odd number of nodes, one sits out."""
    count = len(nodes) + len(nodes) % 2
    if turn >= count - 1:
        return
    order = [*((index + turn) % (count - 1) for index in range(count - 1)), count - 1]
    for first, second in zip(order[: count // 2], reversed(order), strict=False):
        if second < len(nodes):
            yield nodes[first], nodes[second]
