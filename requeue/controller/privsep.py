"""Separates privileges: runs `reconcile` as the job's owner, and validates its untrusted output."""

import json
import time
from collections.abc import Iterator

import msgspec

from ckpt.runs.record import RESUBMISSIONS, History, predecessor_of
from requeue.controller.policy import WorkItem
from requeue.controller.reconcile import MAX_EVENTS, ReconcileRequest, ReconcileResult
from requeue.resubmit.owner import run_as_owner
from slurm_hooks.core import payloads
from slurm_hooks.core.config import Config, ControllerConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job

_LEDGER_PAYLOADS = (
    *(payloads.JobInfo, payloads.Resources, payloads.CheckpointInfo, payloads.Progress),
    *(payloads.StepTime, payloads.Detection, payloads.RetryInfo, payloads.Resubmission),
)
_RECORD_ONLY_FIELDS = ("directory", "exception", "ran")  # no reader of the ledger needs them
# The type of each field that may reach the ledger, by its stored name.
_LEDGER_FIELDS = {
    field.encode_name: str if field.type in (str, str | None) else float
    for payload in _LEDGER_PAYLOADS
    for field in msgspec.structs.fields(payload)
    if field.encode_name not in _RECORD_ONLY_FIELDS
}
_MAX_NUMBER = 2**63  # what SQLite can hold
_CLOCK_SKEW_SECONDS = 3600


def run_batch(config: Config, items: list[WorkItem], lemons: list[str]) -> list[ReconcileResult]:
    """Reconcile one owner's items in a child process, and return one validated result for each."""
    slurm = Slurm(config.slurm)
    request = ReconcileRequest(config.slurm, config.controller, items, config.retry, lemons)
    try:
        results = _run_child(slurm, request)
    except ResurgeError as error:
        return [ReconcileResult(error=str(error))] * len(items)
    validated = []
    for item, result in zip(items, results, strict=True):
        events = [sanitize(e) for e in result.events[-MAX_EVENTS:] if _is_credible(e, item)]
        resubmission = History(events).last(*RESUBMISSIONS, attempt=item.attempt)
        # Not after an error, since each retry could name another job.
        if resubmission and item.is_urgent and not result.error:
            events += _boost(slurm, config.controller, item, resubmission)
        validated.append(ReconcileResult(events, one_line(result.error)))
    return validated


def sanitize(event: Event) -> Event:
    """Return an owner's event without a node or unknown fields, and with bounded values."""
    fields: payloads.Attributes = {}
    for name, value in event.attributes.items():
        expected = _LEDGER_FIELDS.get(name)
        if expected is str and isinstance(value, str):
            fields[name] = one_line(value)[:64]
        elif expected is float and not isinstance(value, str) and 0 <= value < _MAX_NUMBER:
            fields[name] = value
    return Event(
        time=event.time,
        sequence=event.sequence if 0 < (event.sequence or 0) < _MAX_NUMBER else msgspec.UNSET,
        run=one_line(event.run)[:64] if event.run else None,
        attempt=event.attempt,
        kind=event.kind,
        cause=event.cause,
        reason=one_line(event.reason),
        attributes=fields,
    )


def _run_child(slurm: Slurm, request: ReconcileRequest) -> list[ReconcileResult]:
    # The standard library's JSON can carry paths that are not UTF-8; msgspec's cannot.
    text, job = json.dumps(msgspec.to_builtins(request)), request.items[0].job
    exit_code, output = run_as_owner(slurm, job, ["requeue.controller.reconcile"], text.encode())
    last_line = output.strip().rpartition(b"\n")[2]
    child = f"the process that reads the run records of uid {job.uid}"
    if exit_code:
        message = one_line(last_line.decode(errors="replace"))
        raise ResurgeError(message or f"{child} was killed or timed out; look for a hung mount")
    try:
        results = msgspec.json.decode(last_line, type=list[ReconcileResult])
    except (msgspec.DecodeError, UnicodeError):
        results = []
    if len(results) != len(request.items):
        raise ResurgeError(f"{child} returned malformed output")
    return results


def _is_credible(event: Event, item: WorkItem) -> bool:
    is_about_job = event.attempt is not None and event.attempt.job == item.job.id
    is_timely = 0 <= event.time < time.time() + _CLOCK_SKEW_SECONDS
    return is_about_job and is_timely and event.kind is not Kind.TESTED


def deserves_boost(item: WorkItem, successor: Job) -> bool:
    """Return whether `successor` replaces a job that the hardware has failed.

    Only what Slurm shows counts, since the owner can name any job as the successor.
    """
    failed = item.job
    is_alike = successor.uid == failed.uid and successor.node_count <= failed.node_count
    is_hardware = item.fault is not None or failed.state == "NODE_FAIL"
    _, predecessor = predecessor_of(successor) or ("", None)
    is_successor = successor.id == failed.id or predecessor == item.attempt
    is_waiting = successor.pending and "[" not in successor.handle
    return is_hardware and failed.state != "CANCELLED" and is_alike and is_successor and is_waiting


def _boost(
    slurm: Slurm, config: ControllerConfig, item: WorkItem, resubmission: Event
) -> Iterator[Event]:
    """Give a resubmitted job the site's recovery QOS, priority and reservation. Only root can."""

    def event(kind: Kind, reason: str) -> Event:
        # It keeps the resubmission's time, so that the ledger stores a repeated boost once.
        return msgspec.structs.replace(
            resubmission, kind=kind, reason=one_line(reason), attributes={}
        )

    settings = {
        "QOS": config.recovery_qos,
        "Nice": f"-{config.priority_boost}" if config.priority_boost else "",
        "ReservationName": config.spare_reservation,  # last, since the job may then start at once
    }
    job_id = resubmission.payload(payloads.Resubmission).successor or item.job.id
    for name, value in settings.items():
        try:
            if value and (job := slurm.job(job_id)) and deserves_boost(item, job):
                slurm.update_job(job, **{name: value})
                reason = f"gave job {job.handle} {name}={value}, after a node's fault"
                yield event(Kind.BOOSTED, reason)
        except SlurmError as error:
            yield event(Kind.TROUBLE, f"cannot give job {job_id} {name}={value}: {error}")
