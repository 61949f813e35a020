"""Which events an admin is told of, and the one message that they share. Pure."""

from collections import Counter
from typing import NamedTuple

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Event, Kind, one_line

MAX_LINES = 20
_MAX_AGE_SECONDS = 3600  # a new ledger is handed all that Redis still holds
_HEADLINES = {
    Kind.DRAINED: "drained",
    Kind.OBSERVED: "only observed",
    Kind.HELD: "held",
    Kind.INTERRUPTED: "interrupted",
    Kind.RESUBMITTED: "brought back",
    Kind.REQUEUED: "brought back",
    Kind.SLURM_REQUEUED: "brought back",
    Kind.STOPPED: "not brought back",
    Kind.TROUBLE: "in trouble",
}
# Not a job's own errors, and not the scheduler's daily business.
_FAILURES = (
    *(Cause.GPU_FAULT, Cause.NODE_FAILURE, Cause.NETWORK, Cause.STORAGE, Cause.STRAGGLER),
    *(Cause.COLLECTIVE_TIMEOUT, Cause.HANG, Cause.PEER_DIED, Cause.RENDEZVOUS),
)
# Chat services take these for mentions and links, and a reason can hold a user's text.
_DEFUSED = str.maketrans("<>@[]", "\u2039\u203a\uff20()")


class Message(NamedTuple):
    title: str
    body: str


def is_news(event: Event, now: float) -> bool:
    if event.kind not in _HEADLINES or event.time < now - _MAX_AGE_SECONDS:
        return False
    if event.kind is Kind.TROUBLE:  # the controller's own, or a fault that stays in service
        return event.cause is not None if event.node else event.run is None
    return bool(event.node) or event.cause in _FAILURES


def subject_of(event: Event) -> str:
    return event.node or (f"job {event.attempt}" if event.attempt else "controller")


class Digest:
    """Its size is bounded, however many events it is given."""

    def __init__(self) -> None:
        self._first: list[Event] = []
        self._counts = Counter[str]()

    def add(self, event: Event) -> None:
        self._counts[_HEADLINES[event.kind]] += 1
        if len(self._first) < MAX_LINES:
            self._first.append(event)

    def message(self) -> Message:
        events = sorted(self._first, key=lambda event: event.time)
        lines = [f"{subject_of(event)}: {event.reason}" for event in events]
        if left_out := self._counts.total() - len(events):
            lines.append(f"and {left_out} more; see `resurge status`")
        subjects = {_HEADLINES[event.kind]: subject_of(event) for event in events}
        title = ", ".join(
            f"{subjects[what] if count == 1 and what in subjects else count} {what}"
            for what, count in self._counts.items()
        )
        return Message(_as_text(f"Resurge: {title}"), "\n".join(map(_as_text, lines)))


def _as_text(line: str) -> str:
    return one_line(line).translate(_DEFUSED)
