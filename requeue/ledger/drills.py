"""Recognises the events of `resurge drill`, which reports and metrics leave out."""

from slurm_hooks.core.events import Event
from slurm_hooks.node.drill import DRILL

_REASON = DRILL.reason


def is_drill(event: Event) -> bool:
    """Return whether the event is the drill's drain, or the interruption that followed from it."""
    return _REASON in event.reason
