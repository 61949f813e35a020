"""From how each worker ended to one verdict on them all. Pure."""

import signal
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ckpt.diagnosis.errors import Clue, Weight, diagnose
from ckpt.launcher.messages import Failure, Request, Status, WorkerState
from ckpt.training.slot import Activity
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED, Figures, Kind

# These mean that a person wants the run ended, not saved and brought back.
STOP_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Scope(Enum):
    """What would have to change for the run to go on."""

    WORKERS = auto()
    NODES = auto()
    JOB = auto()


class Verdict(NamedTuple):
    kind: Kind
    cause: Cause | None
    reason: str
    exit_code: int
    scope: Scope = Scope.JOB
    culprit: Status | None = None
    exception: str = ""  # the script's own, by type, line and step
    traceback: str = ""
    figures: Figures | None = None  # how far the workers had got

    @property
    def is_optional(self) -> bool:
        """The workers could as well have gone on."""
        return self.cause in (Cause.RESIZED, Cause.STRAGGLER)


class Ended(Exception):
    """The launcher can go no further."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def interrupted(
    cause: Cause, reason: str, scope: Scope = Scope.JOB, culprit: Status | None = None
) -> Verdict:
    return Verdict(Kind.INTERRUPTED, cause, reason, EXIT_INTERRUPTED, scope, culprit)


def signalled(request: Request, scope: Scope = Scope.JOB) -> Verdict:
    if request.signal in STOP_SIGNALS:
        return Verdict(Kind.FAILED, Cause.CANCELLED, request.reason, 128 + request.signal, scope)
    return interrupted(request.cause, request.reason, scope)


def signal_request(number: int) -> Request:
    return Request(Cause.SIGNAL, f"received {_signal_name(number)}", number)


def judge(
    seated: Sequence[Status], lost: Sequence[Status], asked: Verdict | None, hang: Verdict | None
) -> Verdict:
    """`asked` is why the workers were asked to leave, if they were."""
    workers = [worker for status in seated for worker in status.workers]
    saved = [worker.step for worker in workers if worker.activity is Activity.LEFT]
    # A script with a handler of its own, and no Checkpointer, may answer a signal with exit code 0.
    has_answered = asked and all(w.activity is Activity.UNKNOWN and not w.signal for w in workers)
    has_left = saved or (has_answered and asked and not asked.is_optional)
    if not (lost or has_left) and all(worker.exit_code == 0 for worker in workers):
        return Verdict(Kind.FINISHED, None, "all ranks finished", 0)
    if asked and asked.kind is Kind.FAILED:
        return asked
    failure = hang or first_failure(seated)  # ending a hang makes the others lose their peers
    if lost:
        names = ", ".join(dict.fromkeys(status.node for status in lost))
        failure = interrupted(Cause.NODE_FAILURE, f"lost contact with {names}", Scope.NODES)
    # A drain explains whatever else went wrong, and a signal excuses the failures after it.
    if asked and not (asked.is_optional and failure and failure.cause is not Cause.PEER_DIED):
        unsaved = failure.reason if failure else "left without a new checkpoint"
        outcome = f"saved step {saved[0]}" if saved else unsaved
        return asked._replace(reason=f"{asked.reason}; {outcome}")
    return failure or interrupted(Cause.UNKNOWN, "the workers were ended", Scope.NODES)


def first_failure(seated: Sequence[Status]) -> Verdict | None:
    pairs = [(status, worker) for status in seated for worker in status.workers]
    failures = [(worker.failure, status, worker) for status, worker in pairs if worker.failure]
    if not failures:
        return None

    def precedence(failure: Failure) -> tuple[int, float]:
        # What a rank sees once its peer is gone is never the cause, whatever the clocks say.
        return -min(_clue(failure).weight, Weight.ERROR), failure.time

    verdict = _failure(*min(failures, key=lambda found: precedence(found[0])))
    early = next(((status, worker) for status, worker in pairs if worker.exit_code == 0), None)
    if early and verdict.cause is Cause.PEER_DIED:
        reason = f"rank {early[1].rank} on {early[0].node} exited with 0 while others needed it"
        return Verdict(Kind.FAILED, Cause.USER_ERROR, reason, 1, Scope.WORKERS)
    return verdict


def _clue(failure: Failure) -> Clue:
    return diagnose(failure.error) if failure.error else Clue(Cause.UNKNOWN, Weight.ERROR)


def _failure(failure: Failure, status: Status, worker: WorkerState) -> Verdict:
    who, code = f"rank {worker.rank} on {status.node}", worker.exit_code or 1
    cause = _clue(failure).cause
    if failure.error:
        reason = f"{who} failed: {failure.error}"
    elif code < 0:
        reason = f"{who} was killed by {_signal_name(-code)}"
    else:
        cause, reason = Cause.USER_ERROR, f"{who} exited with {code}"
    if cause.worth_retrying and not failure.is_final:
        return interrupted(cause, reason, Scope.WORKERS, status)._replace(
            traceback=failure.traceback
        )
    # Without a Checkpointer there is no step to compare, and a retry might repeat days of work.
    can_compare = failure.origin and worker.activity is not Activity.UNKNOWN
    return Verdict(
        Kind.FAILED,
        cause,
        reason,
        code if code > 0 else 1,
        Scope.JOB if failure.is_final else Scope.WORKERS,
        status,
        f"{failure.origin} in step {worker.step + 1}" if can_compare else "",
        failure.traceback,
    )


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
