"""The part of the controller that runs as a job's owner: read the record, decide, act, report.

`send_errand` is root's side, and `python -m` this module the owner's.
"""

import json
import sys
from typing import TypeGuard

import msgspec

from ckpt.runs.record import RunRecord
from requeue.controller.policy import Action, decide
from requeue.resubmit.owner import run_as_owner
from requeue.resubmit.resume import CannotResume, resume
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import SlurmConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import Job, Node

_MAX_EVENTS = 20
_LATEST_TIME = 2**33  # a later one could not be shown as a date


def send_errand(slurm: Slurm, job: Job, drained: list[Node]) -> list[Event]:
    """Return the job's latest events: none if it has no record."""
    # The standard library's JSON can carry paths that are not UTF-8; msgspec's cannot.
    request = json.dumps([msgspec.structs.asdict(job), msgspec.to_builtins(drained)])
    exit_code, output = run_as_owner(slurm, job, ["requeue.controller.errand"], request.encode())
    last_line = output.strip().rpartition(b"\n")[2]
    if exit_code:
        raise ResurgeError(one_line(last_line.decode(errors="replace")) or f"exit code {exit_code}")
    try:
        events = msgspec.json.decode(last_line, type=list[Event])
    except (msgspec.DecodeError, UnicodeError):
        raise ResurgeError("the answer about its record was not understood") from None
    return [_bounded(event) for event in events[-_MAX_EVENTS:] if _is_about(event, job)]


def _is_about(event: Event, job: Job) -> bool:
    return event.attempt is not None and event.attempt.job == job.id


def _is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 0 <= value < 2**63  # what SQLite can hold


def _bounded(event: Event) -> Event:
    """The owner can put anything in an event. It may speak of their job, briefly, and no more."""
    figures = {name: event.figures.get(name) for name in ("step", "successor")}
    return Event(
        time=min(max(event.time, 0), _LATEST_TIME),
        run=one_line(event.run or "")[:64],
        attempt=event.attempt,
        kind=event.kind,
        cause=event.cause,
        reason=one_line(event.reason),
        figures={name: value for name, value in figures.items() if _is_count(value)},
    )


def _run(slurm: Slurm, job: Job, drained: list[Node]) -> list[Event]:
    record = RunRecord.of(job)
    if record is None:
        return []
    names = job.hosts if drained else []
    decision = decide(job, record.history(), [node for node in drained if node.name in names])
    attempt = job.waiting_after or job.attempt
    if decision.action is Action.RESUME:
        try:
            resume(slurm, record, attempt, decision.cause, decision.reason)
        except CannotResume as error:
            record.append(Kind.STOPPED, attempt, f"not brought back: {error}", decision.cause)
    elif decision.cause is Cause.CANCELLED:
        record.append(Kind.CANCELLED, attempt, decision.reason, decision.cause)
    elif decision.action is Action.STOP:
        record.append(Kind.STOPPED, attempt, f"not brought back: {decision.reason}", decision.cause)
    history = record.history()
    last_save = history.last(Kind.SAVED, attempt=attempt)
    events = [e for e in history.events if e.kind is not Kind.SAVED or e is last_save]
    return [event for event in events if _is_about(event, job)][-_MAX_EVENTS:]


def main() -> None:
    job, drained = json.load(sys.stdin)
    try:
        events = _run(Slurm(SlurmConfig()), Job(**job), msgspec.convert(drained, list[Node]))
    except (ResurgeError, OSError) as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(events))


if __name__ == "__main__":
    main()
