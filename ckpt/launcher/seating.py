"""Which launchers get workers, and which ranks. Pure."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ckpt.launcher.messages import AgentStatus, RankAssignment
from ckpt.launcher.options import Size


def whole_nodes(launchers: Iterable[AgentStatus]) -> dict[str, list[AgentStatus]]:
    """Those whose launchers are all there, in the order that they have asked for."""
    nodes = defaultdict(list)
    for status in sorted(launchers, key=lambda s: math.inf if s.position is None else s.position):
        nodes[status.unit].append(status)
    return {
        unit: found[: found[0].siblings]
        for unit, found in nodes.items()
        if len(found) >= found[0].siblings
    }


def assign_ranks(
    launchers: Iterable[AgentStatus],
    before: Sequence[RankAssignment],
    size: Size,
    suspects: Collection[str] = (),
) -> list[RankAssignment]:
    """Empty if too few nodes are left. A node keeps its ranks, whose state is in its memory."""
    nodes = whole_nodes(status for status in launchers if not (status.drained or status.signalled))
    seated = dict.fromkeys(seat.unit for seat in before)
    free = sorted((unit for unit in nodes if unit not in seated), key=suspects.__contains__)
    chosen = []
    for unit in seated:
        has_better = unit in suspects and free and free[0] not in suspects
        if unit in nodes and not has_better:
            chosen.append(unit)
        elif free:
            chosen.append(free.pop(0))
            free += [unit] * (unit in nodes)
    chosen = (chosen + free)[: size.most]
    if len(chosen) < size.least:
        return []
    seats, rank = [], 0
    for node_rank, unit in enumerate(chosen):
        first, local_size = rank, sum(status.capacity for status in nodes[unit])
        for status in nodes[unit]:
            seats.append(RankAssignment(status.id, unit, node_rank, rank, rank - first, local_size))
            rank += status.capacity
    return seats
