"""Finding the node that spoils an all-reduce. Pure.

A group is as bad as its worst node, so nodes are tried in pairs. One that does well with any
partner is cleared, and one that does badly even with a cleared partner is named.
"""

import statistics
from collections.abc import Iterator, Sequence

from ckpt.diagnosis.pace import MOVING_RATIO
from resurge.site.preflight.results import Outcome

_ROUNDS_FOR_ALL = 3
ROUNDS = _ROUNDS_FOR_ALL + 2  # then twice those in doubt, in case that cleared partners are few


def pairs_for(number: int, nodes: Sequence[str], so_far: Sequence[Outcome]) -> list[Sequence[str]]:
    if number < _ROUNDS_FOR_ALL:
        return list(_round_robin(number, nodes))
    best = best_speeds(so_far)
    least = max(best.values(), default=0) / MOVING_RATIO  # the median may still be a slow node's
    cleared = sorted((n for n in nodes if best.get(n, 0) > least), key=lambda node: -best[node])
    # One that is named has had its chances, unless it was only slow, which may have been noise.
    done = {node for node, outcome in culprits(so_far).items() if not outcome.speed}
    doubted = [node for node in nodes if node not in cleared and node not in done]
    return list(zip(cleared, doubted[:: -1 if number % 2 else 1], strict=False))


def best_speeds(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Each node's, of the sums that were right."""
    right = sorted((o for o in outcomes if not (o.error or o.wrong)), key=lambda o: o.speed)
    return {node: outcome.speed for outcome in right for node in outcome.nodes}


def usual_speed(outcomes: Sequence[Outcome]) -> float:
    return statistics.median_high(best_speeds(outcomes).values() or [0])


def culprits(outcomes: Sequence[Outcome]) -> dict[str, Outcome]:
    """Each with its best try beside a cleared partner."""
    least = usual_speed(outcomes) / MOVING_RATIO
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
