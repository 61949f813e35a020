"""Events: the entries of a run's record, a node's journal and the ledger."""

import logging
import time
from enum import Enum
from typing import Annotated, NamedTuple

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.files import decode_versioned
from slurm_hooks.core.payloads import Attributes, P, from_attributes

VERSION = 1
MAX_REASON = 500

# The exit code that means "interrupted, so resubmit or requeue me" (EX_TEMPFAIL in sysexits.h).
EXIT_INTERRUPTED = 75

_STEP_TIME_BUCKET_SECONDS = 6 * 3600


class Attempt(NamedTuple):
    """One start of a job. A requeue keeps the job's id and raises its restart count."""

    job: int
    restarts: Annotated[int, msgspec.Meta(ge=0)] = 0

    def __str__(self) -> str:
        return f"{self.job}.{self.restarts}"


class Kind(str, Enum):
    """What an event reports. The values are stored."""

    SUBMITTED = "submitted"
    STARTED = "started"
    RESTORED = "restored"
    TRAINING = "training"  # the attempt's first step is done
    SAVED = "saved"
    PACE = "pace"  # the step time
    RESTARTED = "restarted"  # the workers, within the attempt
    WAITING = "waiting"  # for an outage to pass, before such a restart
    # The launcher's results
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    # Decisions about an attempt that has ended
    RESUBMITTED = "resubmitted"
    REQUEUED = "requeued"
    SLURM_REQUEUED = "slurm_requeued"
    STOPPED = "stopped"
    CANCELLED = "cancelled"
    BOOSTED = "boosted"
    # Nodes, and Resurge itself
    DRAINED = "drained"
    NOTED = "noted"  # progress of a drained node, or of a job that depends on a run
    REMEDIED = "remedied"
    RETURNED = "returned"
    OUTAGE = "outage"  # nodes are down, or someone else has drained them
    OUTAGE_ENDED = "outage_ended"
    HELD = "held"  # a job under which GPUs keep failing, or one that depends on a run
    TESTED = "tested"  # a node, while it was idle or in a burn-in
    OBSERVED = "observed"  # what would have been done
    TROUBLE = "trouble"  # a warning or an error

    __hash__ = str.__hash__  # Enum's own is slow


_WARNINGS = {Kind.DRAINED, Kind.OUTAGE, Kind.HELD, Kind.OBSERVED, Kind.TROUBLE, Kind.STOPPED}


class Event(msgspec.Struct, frozen=True, kw_only=True):
    """Something that happened to a run or a node, with a `reason` for people to read."""

    version: int = VERSION
    time: float = msgspec.field(default_factory=time.time)
    # Its position in a run's record, whatever the clocks say. Other logs have none.
    sequence: int | msgspec.UnsetType = msgspec.UNSET
    run: str | None = None
    attempt: Attempt | None = None
    node: str | None = None
    kind: Kind
    cause: Cause | None = None
    reason: str
    attributes: Attributes = msgspec.field(default_factory=dict, name="figures")  # of its payloads

    def payload(self, kind: type[P]) -> P:
        """Return the payload of that type, with defaults for the fields that the event lacks."""
        return from_attributes(self.attributes, kind)

    @property
    def log_level(self) -> int:
        """Return the level at which a daemon or a hook logs it."""
        return logging.WARNING if self.kind in _WARNINGS else logging.INFO

    @property
    def dedup_key(self) -> tuple[object, ...] | None:
        """Return a key for the frequent kinds: of events with one key, only the newest is kept."""
        if self.kind is Kind.SAVED:
            return self.run, self.attempt, self.kind
        if self.kind is Kind.PACE:
            return self.run, self.attempt, self.kind, self.time // _STEP_TIME_BUCKET_SECONDS
        return None


class LedgerEntry(NamedTuple):
    """An event in the ledger or the stream, with the uid of its job's owner."""

    event: Event
    owner: int | None


_decode = msgspec.json.Decoder(Event).decode


def decode_event(data: bytes | str) -> Event:
    """Parse an event. Raise ValueError if it is corrupt, ResurgeError if its format is newer."""
    try:
        if (event := _decode(data)).version <= VERSION:  # the fast path: a report reads millions
            return event
    except msgspec.DecodeError:
        pass
    return decode_versioned(data, Event, VERSION, "an event")


def one_line(text: str) -> str:
    """Return untrusted text as one short line that is harmless on a terminal."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * MAX_REASON]).split())
    return line if len(line) <= MAX_REASON else line[: MAX_REASON - 3] + "..."
