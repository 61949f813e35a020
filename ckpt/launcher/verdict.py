"""From how each worker ended to one verdict on the attempt. Pure."""

import signal
from collections.abc import Sequence

import msgspec

from ckpt.diagnosis.errors import diagnose
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.events import EXIT_INTERRUPTED, Attempt, Kind
from slurm_hooks.slurm.model import Job

# A warning signal this close to the time limit is taken for Slurm's --signal.
_NEAR_TIME_LIMIT_SECONDS = 15 * 60


class Request(msgspec.Struct, frozen=True):
    """Why the job was asked to leave."""

    cause: Cause
    reason: str
    signal: int = signal.SIGUSR1.value


class WorkerEnd(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    exit_code: int | None  # negative for a signal; None while it runs, or if we killed it
    saved_step: int | None = None  # set once it has saved in order to leave
    error: str = ""
    is_final: bool = False
    time: float = 0

    @property
    def failed(self) -> bool:
        return self.saved_step is None and self.exit_code not in (None, 0, EXIT_INTERRUPTED)


class NodeEnd(msgspec.Struct, frozen=True):
    node: str
    workers: list[WorkerEnd]
    drained: Request | None = None
    stopped: Request | None = None  # by a person, as with Ctrl-C


class Verdict(msgspec.Struct, frozen=True):
    kind: Kind
    cause: Cause | None
    reason: str
    exit_code: int


def interrupted(cause: Cause, reason: str) -> Verdict:
    return Verdict(Kind.INTERRUPTED, cause, reason, EXIT_INTERRUPTED)


def stopped(request: Request) -> Verdict:
    return Verdict(Kind.FAILED, Cause.CANCELLED, request.reason, 128 + request.signal)


def judge(ends: Sequence[NodeEnd], lost_nodes: Sequence[str], request: Request | None) -> Verdict:
    workers = [worker for end in ends for worker in end.workers]
    if not lost_nodes and all(
        worker.exit_code == 0 and worker.saved_step is None for worker in workers
    ):
        return Verdict(Kind.FINISHED, None, "all ranks finished", 0)
    if stop := next((end.stopped for end in ends if end.stopped), None):
        return stopped(stop)

    failure = _first_failure(ends)
    # A drain explains whatever else went wrong, and any request excuses the failures after it.
    if request := next((end.drained for end in ends if end.drained), request):
        saved = [worker.saved_step for worker in workers if worker.saved_step is not None]
        unsaved = failure.reason if failure else "left without a new checkpoint"
        outcome = f"saved step {saved[0]}" if saved else unsaved
        return interrupted(request.cause, f"{request.reason}; {outcome}")
    if lost_nodes:
        return interrupted(Cause.NODE_FAILURE, f"lost contact with {', '.join(lost_nodes)}")
    return failure or interrupted(Cause.UNKNOWN, "the workers were ended")


def explain_signal(request: Request, attempt: Attempt, job: Job, now: float) -> Request:
    """Learn from the job's state what a signal meant. The signal itself does not say."""
    seconds_left = job.end_time - now
    if job.preempted:
        cause, reason = Cause.PREEMPTED, "preempted"
    elif job.reason == "TimeLimit":
        cause, reason = Cause.TIME_LIMIT, "the time limit was reached"
    elif job.restarts > attempt.restarts:
        cause, reason = Cause.SIGNAL, "Slurm requeued the job"
    elif job.running and job.end_time and seconds_left < _NEAR_TIME_LIMIT_SECONDS:
        cause, reason = Cause.TIME_LIMIT, f"{max(seconds_left, 0):.0f} s from the time limit"
    else:
        return request
    return Request(cause, f"{reason} ({request.reason})", request.signal)


def signal_request(number: int) -> Request:
    return Request(Cause.SIGNAL, f"received {_signal_name(number)}", number)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _first_failure(ends: Sequence[NodeEnd]) -> Verdict | None:
    failures = [
        (worker.time, _failure(worker, end.node))
        for end in ends
        for worker in end.workers
        if worker.failed or worker.error
    ]
    # A rank that lost its peer is never the cause, whatever the nodes' clocks say.
    failures.sort(key=lambda failure: (failure[1].cause is Cause.PEER_DIED, failure[0]))
    return failures[0][1] if failures else None


def _failure(worker: WorkerEnd, node: str) -> Verdict:
    who, code = f"rank {worker.rank} on {node}", worker.exit_code or 1
    if worker.error:
        cause, reason = diagnose(worker.error), f"{who} failed: {worker.error}"
    elif code < 0:
        cause, reason = Cause.UNKNOWN, f"{who} was killed by {_signal_name(-code)}"
    else:
        cause, reason = Cause.USER_ERROR, f"{who} exited with {code}"
    if cause.worth_retrying and not worker.is_final:
        return interrupted(cause, reason)
    return Verdict(Kind.FAILED, cause, reason, 1 if worker.error else code)
