"""What a check concludes."""

from enum import Enum

import msgspec


class Verdict(str, Enum):
    HEALTHY = "healthy"
    WARNING = "warning"
    FAULTY = "faulty"
    COULD_NOT_CHECK = "could_not_check"


class Finding(msgspec.Struct, frozen=True):
    verdict: Verdict
    reason: str
