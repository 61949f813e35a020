"""How often a run may start again without getting anywhere, in place or as another job."""

from ckpt.runs.history import History
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Kind

MAX_STALLED_COMEBACKS = 3
FREE_CAUSES = (Cause.PREEMPTED, Cause.RESIZED, Cause.STRAGGLER)


def stalled_comebacks(history: History, cause: Cause) -> int:
    """Those for this cause that went on from the checkpoint that is still the newest."""
    step = history.saved_step or 0
    comebacks = history.all(Kind.RESTARTED, Kind.RESUBMITTED, Kind.REQUEUED)
    stalled = sum(event.cause is cause and event.figures["step"] == step for event in comebacks)
    return 0 if cause in FREE_CAUSES else stalled


def budget_objection(history: History, cause: Cause) -> str | None:
    """Why the run should not come back again, if it should not."""
    if (stalled := stalled_comebacks(history, cause)) < MAX_STALLED_COMEBACKS:
        return None
    return f"it came back {stalled} times without a checkpoint past step {history.saved_step or 0}"
