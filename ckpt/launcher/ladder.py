"""Whether to restart the workers in place, which is the cheapest way to go on. Pure."""

from ckpt.launcher.verdict import Scope, Verdict
from ckpt.runs.budget import MAX_STALLED_COMEBACKS, stalled_comebacks
from ckpt.runs.history import History
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import Kind


def final_verdict(
    verdict: Verdict,
    history: History,
    *,
    has_nodes: bool,
    restarts_left: int | None,
    can_come_back: bool,
) -> Verdict | None:
    """What ends the attempt, or None to restart. `restarts_left` is None without --max-restarts."""
    if verdict.scope is Scope.JOB or not has_nodes:
        return verdict
    earlier = [event.figures.get("exception") for event in history.all(Kind.RESTARTED)]
    if verdict.exception and verdict.exception in earlier:
        return verdict._replace(reason=f"twice at the same step, {verdict.reason}")
    if verdict.scope is Scope.WORKERS:
        if restarts_left is not None:
            return None if restarts_left > 0 else verdict
        if verdict.kind is Kind.FAILED and not verdict.exception:
            return verdict
    # The last try is kept for a new job, which may get other nodes.
    is_for_slurm = can_come_back and verdict.kind is Kind.INTERRUPTED
    stalled = stalled_comebacks(history, verdict.cause or Cause.UNKNOWN)
    return None if stalled + is_for_slurm < MAX_STALLED_COMEBACKS else verdict
