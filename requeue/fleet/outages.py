"""Keeps account of outages: the times when a node is down, or drained by anyone but Resurge.

Nodes that go out together for one reason share one event, so a rack costs no more than a node.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.core.hostlist import expand, format_host_list
from slurm_hooks.core.payloads import OutageInfo, to_attributes
from slurm_hooks.node.breaker import is_unconfirmed
from slurm_hooks.slurm.model import Node

OUTAGE_KINDS = Kind.OUTAGE, Kind.OUTAGE_ENDED
MAX_EVENTS = 20  # of one pass
_TOGETHER_SECONDS = 600
# After this many passes with news, as when nodes flap, changes are recorded once in an interval.
BURST, _INTERVAL_SECONDS = 20, 60


def is_in_outage(node: Node) -> bool:
    """Return whether the node takes no jobs, and Resurge has neither drained nor evacuated it."""
    is_out = node.out_of_service or "down" in node.states
    return is_out and not (node.drained_by_resurge or is_unconfirmed(node) or node.evacuation)


def outage_reason(node: Node) -> str:
    """Return Slurm's account of an outage."""
    return f"{'down' if 'down' in node.states else 'drained'}: {node.reason or 'no reason given'}"


def nodes_of(event: Event) -> list[str]:
    """Return the nodes of an outage's event."""
    return expand(event.payload(OutageInfo).nodes)


def for_each_node(events: Iterable[Event], names: Collection[str]) -> Iterator[Event]:
    """Yield a copy of each outage's event for each of `names` that it covers."""
    for event in events:
        yield from (replace(event, node=name) for name in nodes_of(event) if name in names)


class OutageTracker:
    """Turns Slurm's nodes into events, given the outages' events so far. It does no I/O."""

    def __init__(self, history: Iterable[Event] = ()) -> None:
        self._out: set[str] = set()
        self._last_event, self._next_allowed = 0.0, 0.0
        for event in history:
            self._apply(event)

    def update(self, nodes: Iterable[Node], now: float) -> list[Event]:
        """Return an event for each group that has gone out, and one for all that are back."""
        if now < self._next_allowed:
            return []
        out = {node.name: node for node in nodes if is_in_outage(node)}
        groups = defaultdict(list)
        for node in (node for name, node in out.items() if name not in self._out):
            groups[outage_reason(node), node.reason_time // _TOGETHER_SECONDS].append(node)
        began = [(reason, group) for (reason, _), group in groups.items()]
        began.sort(key=lambda pair: -len(pair[1]))
        if len(began) > MAX_EVENTS:
            rest = [node for _, group in began[MAX_EVENTS - 1 :] for node in group]
            began[MAX_EVENTS - 1 :] = [("down or drained, for various reasons", rest)]
        events = []
        for reason, group in began:
            # Slurm's time is in whole seconds, and must not come before an earlier outage's end.
            since = min(node.reason_time or now for node in group)
            since = max(since, math.nextafter(self._last_event, math.inf))
            events.append(_event(Kind.OUTAGE, since, reason, [node.name for node in group]))
        if back := self._out - out.keys():
            events.append(_event(Kind.OUTAGE_ENDED, now, "the outage is over", back))
        for event in events:
            self._apply(event)
        if events:
            earliest = now - BURST * _INTERVAL_SECONDS
            self._next_allowed = max(self._next_allowed, earliest) + _INTERVAL_SECONDS
        return events

    def _apply(self, event: Event) -> None:
        change = self._out.update if event.kind is Kind.OUTAGE else self._out.difference_update
        change(nodes_of(event))
        self._last_event = max(self._last_event, event.time)


def _event(kind: Kind, time: float, reason: str, names: Collection[str]) -> Event:
    info = OutageInfo(format_host_list(names))
    return Event(
        time=float(time), kind=kind, reason=one_line(reason), attributes=to_attributes(info)
    )
