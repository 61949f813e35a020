"""What the lines of a log, or of an exception, say about the cause of a failure."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ckpt.diagnosis.clues import Classification, Priority
from ckpt.diagnosis.logs import MAX_LINE
from ckpt.diagnosis.rules import KEYWORDS, RULES, SCRIPTS_ERROR, SLURMS_WORD, LogRule
from slurm_hooks.core.causes import Cause

__all__ = ["KEYWORDS", "Classification", "Priority", "diagnose", "read_clue", "weigh"]

_TRACEBACK_LINES = 300  # the most that lie between a traceback's heading and its exception
_EXCEPTION = re.compile(
    r"(?:^|[\s:\]])(?!LustreError|LNetError)"
    r"(?:\w+\.)*(?:[A-Z]\w*)?(?:[A-Za-z]Error|Exception)(?:: |$)"
)
# Their text is about a value, so a network error that they quote is not one that they met.
_ABOUT_A_VALUE = re.compile(r"(?:^|[\s:\]])(?:Value|Type|Index|Assertion)Error: ")
_OUTAGES = (Cause.NETWORK, Cause.RENDEZVOUS)
# These count only before the name of an exception, whose own text may hold anything.
_NOT_A_FAILURE = re.compile(
    r"Warning: |\bWARNING\b|\bW\d{3,4} \d\d:|\[W |NCCL INFO|HTTP Request: |resurge: attempt \d"
    r"|failed call to cuInit|(?:^|:)\s{3}\s*(?:raise|except|#) "
)
_WAS_HANDLED = re.compile(
    r"retrying (?:in \d|\(|after conn)|retrying\.\.\.|entering retry loop|thrown while requesting"
    r"|trying to resume download|net/ib.{0,80}(?:non-fatal|not fatal|ignoring)"
)
_IGNORES_THE_NEXT = re.compile(r"Exception ignored (?:in|while|on)|--- Logging error ---")
_CHAINS = re.compile(r"During handling of the above exception|exception was the direct cause")
_WRAPS_THE_NEXT = re.compile(
    r"Error: Caught \w+ in |BackendCompilerFailed: |CheckpointException ranks"
    r"|exceptions\.RayTaskError\b|raised in its creation task"
)
_SLURMS_WORD = re.compile(SLURMS_WORD)


class Evidence(NamedTuple):
    clue: Classification
    chain: int  # the same for exceptions that cause or wrap one another
    is_generic: bool = False  # only its type is known, so the rest of its chain may say more

    def outweighs(self, earlier: "Evidence") -> bool:
        """Whether this names the cause better than an earlier line does."""
        if self.clue.cause is earlier.clue.cause:
            return self.clue.weight > earlier.clue.weight
        if earlier.is_generic and earlier.chain == self.chain:
            return self._weight >= earlier._weight
        return self._weight > earlier._weight

    @property
    def _weight(self) -> Priority:
        return Priority.ENDING if self.clue.may_be_echo else self.clue.weight


class ClueReader:
    """Reads the lines of one text in order, since what a line means can depend on earlier ones."""

    def __init__(self) -> None:
        self._chain = 0
        self._last_error = ""
        self._chained_until = self._ignored_until = -1  # line numbers
        self._has_ignored = False

    def read(self, line: str, number: int) -> Evidence | None:
        if len(line) > MAX_LINE:
            line = line[: MAX_LINE // 2] + line[-MAX_LINE // 2 :]
        lower = line.lower()
        if "exception" in lower or "error" in lower:
            if _IGNORES_THE_NEXT.search(line):
                self._ignored_until = number + _TRACEBACK_LINES
                return None
            if _CHAINS.search(line):
                self._chained_until = number + _TRACEBACK_LINES
                self._ignored_until = self._chained_until if self._has_ignored else -1
                return None
        rule = find_rule(lower, self._last_error)
        if not (rule or "error" in lower or "exception" in lower or "failed" in lower):
            return None
        exception, wraps = _EXCEPTION.search(line), _WRAPS_THE_NEXT.search(line)
        if not (rule or exception or wraps):
            return None
        head = line[: exception.end()] if exception else line
        if _NOT_A_FAILURE.search(head) or _WAS_HANDLED.search(lower):
            return None
        is_raised = bool(exception) or line.endswith("KeyboardInterrupt")
        self._has_ignored = is_raised and number <= self._ignored_until
        if self._has_ignored:
            self._ignored_until = -1
            return None
        if rule and rule.clue.cause in _OUTAGES and _ABOUT_A_VALUE.search(head):
            rule = None
        clue = rule.clue if rule else SCRIPTS_ERROR
        self._chain += number > self._chained_until
        self._chained_until = number + _TRACEBACK_LINES if wraps else -1
        if clue.weight >= Priority.ENDING and not (rule and rule.after):
            self._last_error = lower
        return Evidence(clue, self._chain, rule is None or rule.is_generic)


@cache
def _searches() -> list[tuple[Callable[[str], object], LogRule]]:
    """Compiled on first use: every worker imports this module, and few of them fail."""
    return [(re.compile(pattern).search, rule) for rule in RULES for pattern in rule.wordings]


def find_rule(line: str, last_error: str = "") -> LogRule | None:
    """The first rule that matches. Both texts are in lower case."""
    for search, rule in _searches():
        if search(line) and (not rule.after or re.search(rule.after[0], last_error)):
            return rule
    return None


def read_clue(line: str) -> Classification | None:
    """What one line says by itself."""
    return found.clue if (found := ClueReader().read(line, 0)) else None


def is_slurms_word(line: str) -> bool:
    """From here on, errors come from the job's being killed."""
    return bool(_SLURMS_WORD.search(line.lower()))


def weigh(text: str) -> tuple[Classification, str] | None:
    """The clue that names the cause, and its line."""
    reader = ClueReader()
    best: tuple[Evidence, str] | None = None
    for number, line in enumerate(text.splitlines()):
        found = reader.read(line.rstrip(), number)
        if found and (best is None or found.outweighs(best[0])):
            best = found, line
    return (best[0].clue, best[1]) if best else None


def diagnose(error: str) -> Classification:
    """For the text of one exception, whatever its type is called."""
    return found[0] if (found := weigh(error)) else Classification(Cause.USER_ERROR, Priority.ERROR)
