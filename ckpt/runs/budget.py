"""How often a run may come back without getting anywhere."""

from ckpt.runs.history import History
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Kind

MAX_STALLED_COMEBACKS = 3


def budget_objection(history: History, cause: Cause) -> str | None:
    """Why the run should not come back again, if it should not. Preemption is free."""
    if cause is Cause.PREEMPTED:
        return None
    step = history.saved_step or 0
    stalled = [
        event
        for event in history.all(Kind.RESUBMITTED, Kind.REQUEUED)
        if event.cause is not Cause.PREEMPTED and event.figures["step"] == step
    ]
    if len(stalled) < MAX_STALLED_COMEBACKS:
        return None
    return f"it came back {len(stalled)} times without a checkpoint past step {step}"
