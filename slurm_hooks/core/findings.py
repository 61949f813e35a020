"""What a health check concludes, and what is to be done about it."""

from collections.abc import Iterable
from enum import Enum

import msgspec

from slurm_hooks.core.causes import Cause


class Verdict(str, Enum):
    """The result of one check."""

    HEALTHY = "healthy"
    WARNING = "warning"
    FAULTY = "faulty"
    COULD_NOT_CHECK = "could_not_check"

    @property
    def severity(self) -> int:
        """Return its position from the best to the worst. Not knowing is worse than a warning."""
        return ("healthy", "warning", "could_not_check", "faulty").index(self)

    @property
    def label(self) -> str:
        """Return it as words."""
        return self.replace("_", " ")


class Remedy(str, Enum):
    """What can repair a fault, from the mildest to the strongest."""

    NONE = "none"  # it may pass by itself
    CAP = "cap"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"  # which needs an admin


class Action(str, Enum):
    """What a finding calls for, from the mildest to the most severe."""

    IGNORE = "ignore"
    WARN = "warn"
    APPLICATION = "application"  # a fault only if it hits several users
    RESTART = "restart"  # the job is hit, and the node is not
    # The node takes no new jobs, and those that run may finish.
    DRAIN = "drain"
    CAP = "cap"
    RESET_LATER = "reset_later"
    REBOOT_LATER = "reboot_later"
    REPLACE = "replace"
    # Its jobs must checkpoint and exit now.
    EVACUATE = "evacuate"
    RESET = "reset"
    REBOOT = "reboot"

    @property
    def severity(self) -> int:
        """Return its position in that order."""
        return _SEVERITY[self]

    @property
    def drains(self) -> bool:
        """Whether the node must take no new jobs."""
        return self.severity >= Action.DRAIN.severity

    @property
    def is_urgent(self) -> bool:
        """Whether running jobs must be evicted too."""
        return self.severity >= Action.EVACUATE.severity

    @property
    def remedy(self) -> Remedy:
        """Return the remedy that it names, if any."""
        name = self.value.removesuffix("_later")
        return next((remedy for remedy in Remedy if remedy.value == name), Remedy.NONE)


_SEVERITY = {action: severity for severity, action in enumerate(Action)}


class Finding(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """The result of one check on one subject, such as "temperature" on "GPU 3"."""

    verdict: Verdict
    subject: str
    check: str
    reading: str
    limit: str = ""
    action: Action = Action.IGNORE
    # The seconds for which it must last before it is a fault
    min_duration: float = msgspec.field(default=0, name="patience")
    cause: Cause = Cause.GPU_FAULT
    gpu: str = ""  # its bus id, if the finding is about one GPU
    advice: str = ""  # what a person can do about it
    # Of a fault that a node test has found: the trial to pass, and its usual speed, as matmul:7000
    retest: str = ""

    @property
    def key(self) -> str:
        """Return what identifies it from one check to the next."""
        return f"{self.subject} {self.check}"

    @property
    def reason(self) -> str:
        """Return it as text, for a drain's Reason or an event."""
        limit = "" if self.limit in ("", "0", "no") else f" (limit {self.limit})"
        return f"{self.key}: {self.reading}{limit}"

    @property
    def is_fault(self) -> bool:
        """Whether its verdict is FAULTY."""
        return self.verdict is Verdict.FAULTY

    def as_json(self) -> dict[str, str]:
        """Return the fields that commands print with --json."""
        names = "subject", "check", "reading", "limit", "verdict", "action", "advice"
        return {name: getattr(self, name) for name in names}


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Sort findings by their verdicts, and then by their actions."""
    return sorted(findings, key=lambda found: (-found.verdict.severity, -found.action.severity))


def worst_verdict(findings: Iterable[Finding]) -> Verdict:
    """Return the verdict on all of them together."""
    verdicts = (found.verdict for found in findings)
    return max(verdicts, key=lambda verdict: verdict.severity, default=Verdict.HEALTHY)


def verdict_of(action: Action, min_duration: float = 0) -> Verdict:
    """Return a new finding's verdict. One that must last is a warning at first."""
    if action is Action.IGNORE:
        return Verdict.HEALTHY
    return Verdict.FAULTY if action.drains and not min_duration else Verdict.WARNING
