"""A node's case, kept at the end of its Comment in Slurm, where no reboot can make it forget."""

import re

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.findings import Remedy

_TAG = re.compile(r" ?\[resurge/1 ([^\]]*)\]")


class DrainRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    faults: int = 0  # in a row, each within the probation after the one before
    cause: Cause = Cause.GPU_FAULT
    drained: int = 0
    tried: Remedy = Remedy.NONE
    probation_ends: int = 0  # set once Resurge has returned the node
    drill: int = 0  # until when `resurge drill` wants it to count as faulty
    mild: int = 0  # 1 if the drain left the node's jobs to finish
    evicted: int = 0  # when a later fault had them asked to leave after all
    # The job that had the faulty GPU
    work: str = ""
    attempt: str = ""


def parse_drain_record(comment: str) -> DrainRecord | None:
    if not (tag := _TAG.search(comment)):
        return None
    try:
        return msgspec.convert(dict(re.findall(r"(\w+)=(\S+)", tag[1])), DrainRecord, strict=False)
    except msgspec.ValidationError:
        return None


def with_drain_record(comment: str, case: DrainRecord | None) -> str:
    """What someone else has written there stays."""
    fields = " ".join(f"{name}={value}" for name, value in msgspec.to_builtins(case or {}).items())
    return (_TAG.sub("", comment) + f" [resurge/1 {fields}]" * bool(case)).strip()
