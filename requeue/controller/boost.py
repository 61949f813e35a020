"""Putting a job that the hardware has failed ahead of lesser work. Only root can."""

from collections.abc import Iterator

import msgspec

from ckpt.runs.history import COMEBACKS, History
from ckpt.runs.record import predecessor_of
from requeue.controller.incidents import WorkItem
from slurm_hooks.core.config import ControllerConfig
from slurm_hooks.core.events import Event, Kind, one_line
from slurm_hooks.slurm.client import Slurm, SlurmError
from slurm_hooks.slurm.model import Job


def deserves_boost(incident: WorkItem, successor: Job) -> bool:
    """By what Slurm shows alone, since the owner can name any job as the successor."""
    failed = incident.job
    is_alike = successor.uid == failed.uid and successor.node_count <= failed.node_count
    is_hardware = incident.fault is not None or failed.state == "NODE_FAIL"
    _, predecessor = predecessor_of(successor) or ("", None)
    is_heir = successor.id == failed.id or predecessor == incident.attempt
    is_waiting = successor.state == "PENDING" and "[" not in successor.handle
    return is_hardware and failed.state != "CANCELLED" and is_alike and is_heir and is_waiting


def boost(
    slurm: Slurm, rules: ControllerConfig, incident: WorkItem, events: list[Event]
) -> list[Event]:
    comeback = History(events).last(*COMEBACKS, attempt=incident.attempt)
    if comeback is None:
        return []
    # With the comeback's time, so that a boost that is repeated is one event.
    return [
        msgspec.structs.replace(comeback, kind=kind, reason=one_line(reason), figures={})
        for kind, reason in _apply(slurm, rules, incident, comeback)
    ]


def _apply(
    slurm: Slurm, rules: ControllerConfig, incident: WorkItem, comeback: Event
) -> Iterator[tuple[Kind, str]]:
    settings = {
        "QOS": rules.recovery_qos,
        "Nice": f"-{rules.priority_boost}" if rules.priority_boost else "",
        "ReservationName": rules.spare_reservation,  # last, since the job may then start at once
    }
    job_id = int(comeback.figures.get("successor", incident.job.id))
    for name, value in settings.items():
        try:
            if value and (job := slurm.job(job_id)) and deserves_boost(incident, job):
                slurm.update_job(job, **{name: value})
                yield Kind.BOOSTED, f"gave job {job.handle} {name}={value}, after a node's fault"
        except SlurmError as error:
            yield Kind.TROUBLE, f"cannot give job {job_id} {name}={value}: {error}"
