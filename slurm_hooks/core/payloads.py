"""The typed payloads of events.

An event stores the fields of its payloads side by side in one flat object, its `attributes`. So the
field names are a stored format, and a field that is None is left out.
"""

from typing import TypeVar

import msgspec

Attributes = dict[str, int | float | str]


class Payload(msgspec.Struct, frozen=True):
    """The base class. Every field has a default, which a reader gets if the event lacks it."""


class JobInfo(Payload, frozen=True):
    """In STARTED: the Slurm job."""

    name: str = ""
    since: float | None = None  # its start time


class Resources(Payload, frozen=True):
    """In STARTED and RESTARTED: the size of the job."""

    ranks: int = 0
    gpus: float = 0
    spare_gpus: float = 0


class CheckpointInfo(Payload, frozen=True):
    """In SAVED and RESTORED, and without a directory in TRAINING."""

    step: int = 0
    directory: str | None = None
    by_hand: int | None = None  # 1 for a rollback that the user has asked for


class Progress(Payload, frozen=True):
    """In PACE, and when workers have ended: how far training had got."""

    reached: int | None = None  # the last step
    stepped: float = 0  # when that step ended
    saving: float = 0  # seconds for which saves have stalled training


class StepTime(Payload, frozen=True):
    """In PACE: the speed of training."""

    seconds: float = 0
    mfu: float | None = None
    save_cost: float | None = None  # seconds of training lost to one save


class Detection(Payload, frozen=True):
    """When workers have ended: the time at which that was noticed, and the node at fault."""

    noticed: float | None = None
    node: str | None = None


class RetryInfo(Payload, frozen=True):
    """What the retry policy reads back about a failure and the start that followed it."""

    step: int | None = None  # of the checkpoint that the run resumed from
    ran: float | None = None  # seconds before the failure
    delay: float | None = None  # seconds before the next start
    exception: str | None = None  # by type, line and step
    node: str | None = None


class ExitInfo(Payload, frozen=True):
    """In FINISHED, INTERRUPTED and FAILED: what whoever resubmits the job needs to know."""

    upset_srun: int | None = None  # 1 if srun will report a failure that the run has survived
    suspect: str | None = None  # a node to exclude
    slurm_step: str | None = None  # the srun step that should end with the launcher


class Resubmission(Payload, frozen=True):
    """In RESUBMITTED and REQUEUED."""

    successor: int | None = None  # the new job
    by_hand: int | None = None  # 1 after `resurge resume`


class DependantJob(Payload, frozen=True):
    """In HELD and NOTED: a job that waits for the run to succeed."""

    dependant: int | None = None
    clauses: str = ""  # of its dependency, as they were
    was_held: int | None = None  # 1 if its owner had held it already


class SlowRank(Payload, frozen=True):
    """In TROUBLE: a straggler, and its time for a step over the median."""

    rank: int = 0
    ratio: float = 0


class SpikeInfo(Payload, frozen=True):
    """In TROUBLE: a loss spike, the batches that were left out for one, or the rank at fault."""

    spike_step: int | None = None
    rank: int | None = None
    loss: float | None = None  # unless it is NaN or infinite
    skipped: int | None = None  # how many batches, from that of `spike_step` on


class NodeTestInfo(Payload, frozen=True):
    """In TESTED: the outcome of a node's test."""

    verdict: str = ""  # a value of `Verdict`
    test: str = ""  # "idle" or "burn-in"
    model: str | None = None  # what like nodes share, such as "8 x NVIDIA H100"
    partner: str | None = None  # in the first of two tests
    suspected: str | None = None  # the trials with a bad result that is yet to be confirmed
    # The speed in each trial, of the node's slowest GPU, in FLOP or bytes a second
    matmul: float | None = None
    host_copy: float | None = None
    local_all_reduce: float | None = None
    all_reduce: float | None = None


class OutageInfo(Payload, frozen=True):
    """In OUTAGE and OUTAGE_ENDED, which name no single node."""

    nodes: str = ""  # a host list


class LostLauncher(Payload, frozen=True):
    """In TROUBLE: a launcher that the leader has given up on."""

    launcher: int | None = None


P = TypeVar("P", bound=Payload)


def to_attributes(*payloads: Payload) -> Attributes:
    """Flatten payloads for an event. Of two fields with one name, the later is kept."""
    fields = (item for payload in payloads for item in msgspec.structs.asdict(payload).items())
    return {name: value for name, value in fields if value is not None}


def from_attributes(attributes: Attributes, kind: type[P]) -> P:
    """Read one payload. Users can edit their records, so a value of a wrong type is ignored."""
    try:
        return msgspec.convert(attributes, kind)
    except msgspec.ValidationError:
        valid = {name: value for name, value in attributes.items() if _fits(name, value, kind)}
        return msgspec.convert(valid, kind, strict=False)


def _fits(name: str, value: object, kind: type[Payload]) -> bool:
    try:
        msgspec.convert({name: value}, kind, strict=False)
    except msgspec.ValidationError:
        return False
    return True
