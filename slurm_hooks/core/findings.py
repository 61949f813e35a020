"""What a check concludes, and what is to be done about it."""

from enum import Enum

import msgspec

from slurm_hooks.core.causes import Cause


class Verdict(str, Enum):
    HEALTHY = "healthy"
    WARNING = "warning"
    FAULTY = "faulty"
    COULD_NOT_CHECK = "could_not_check"


class Remedy(str, Enum):
    NONE = "none"  # it may pass by itself
    CAP = "cap"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"  # a person's work


class Action(str, Enum):
    """From the mildest to the gravest."""

    IGNORE = "ignore"
    WARN = "warn"
    APPLICATION = "application"  # a fault only if it befalls several users
    RESTART = "restart"  # the job is hit, and the node is not
    # The node takes no new jobs, and those that run may finish.
    DRAIN = "drain"
    CAP = "cap"
    RESET_LATER = "reset_later"
    REBOOT_LATER = "reboot_later"
    REPLACE = "replace"
    # Jobs must leave now.
    EVACUATE = "evacuate"
    RESET = "reset"
    REBOOT = "reboot"

    @property
    def severity(self) -> int:
        return _SEVERITY[self]

    gravity = severity  # former name

    @property
    def drains(self) -> bool:
        return self.severity >= Action.DRAIN.severity

    @property
    def is_urgent(self) -> bool:
        return self.severity >= Action.EVACUATE.severity

    @property
    def remedy(self) -> Remedy:
        name = self.value.removesuffix("_later")
        return next((remedy for remedy in Remedy if remedy.value == name), Remedy.NONE)


_SEVERITY = {action: severity for severity, action in enumerate(Action)}


class Finding(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    verdict: Verdict
    subject: str
    check: str
    reading: str
    limit: str = ""
    action: Action = Action.IGNORE
    # The seconds for which it must last before it is a fault
    min_duration: float = msgspec.field(default=0, name="patience")
    cause: Cause = Cause.GPU_FAULT
    gpu: str = ""  # its bus id, where the trouble is one GPU's alone
    advice: str = ""  # what a person can do about it

    patience = property(lambda self: self.min_duration)  # former name

    @property
    def key(self) -> str:
        return f"{self.subject} {self.check}"

    @property
    def reason(self) -> str:
        is_telling = self.limit not in ("", "0", "no")
        return f"{self.key}: {self.reading}" + f" (limit {self.limit})" * is_telling

    @property
    def is_fault(self) -> bool:
        return self.verdict is Verdict.FAULTY


def verdict_of(action: Action, min_duration: float = 0) -> Verdict:
    if action is Action.IGNORE:
        return Verdict.HEALTHY
    return Verdict.FAULTY if action.drains and not min_duration else Verdict.WARNING
