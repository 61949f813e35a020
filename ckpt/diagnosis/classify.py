"""Classifies a failure: from a live exception, or from the text of an error.

An exception is classified by its type, errno and HTTP status, and only then by its text.
"""

import errno
import re
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from typing import AnyStr, NamedTuple

from ckpt.diagnosis.rules import RULES, SCRIPT_ERROR, Classification, LogRule, Priority
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError

_MAX_CHAIN = 100
_MAX_TEXT = 20_000
_CHAIN_SEPARATOR = "\nThe above exception was the direct cause of the following exception:\n"
_BUG_TYPES = (AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError)
_CAUSES_OF_A_RESET = (Cause.GPU_FAULT, Cause.GPU_OOM, Cause.HOST_OOM)

_ERRNO_NAMES = {
    Cause.STORAGE: "EIO ESTALE ENOTCONN ESHUTDOWN EREMOTEIO ENOSPC EDQUOT ENOLCK ENOLINK ECOMM",
    Cause.NETWORK: "ETIMEDOUT ECONNRESET ECONNREFUSED ECONNABORTED ENETDOWN ENETUNREACH ENETRESET "
    "EHOSTDOWN EHOSTUNREACH",
    Cause.HOST_OOM: "ENOMEM",
}
_ERRNOS = {
    getattr(errno, name): cause for cause, names in _ERRNO_NAMES.items() for name in names.split()
}
_TRANSIENT_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505}
# Where urllib, requests, httpx, aiohttp, botocore and the clouds' clients keep an HTTP status
_STATUS_PATHS = (
    "status", "status_code", "code", "response.status_code", "response.status", "resp.status",
    "response.ResponseMetadata.HTTPStatusCode",
)  # fmt: skip
# Base classes by package and name, so that none has to be imported
_NETWORK_TYPES = {
    "aiohttp": "ClientConnectionError ClientPayloadError",
    "asyncio": "TimeoutError",
    "azure": "ServiceRequestError ServiceResponseError",
    "botocore": "ConnectionError HTTPClientError IncompleteReadError",
    "builtins": "ConnectionAbortedError ConnectionRefusedError ConnectionResetError TimeoutError",
    "http": "IncompleteRead BadStatusLine",
    "httpx": "TimeoutException NetworkError RemoteProtocolError",
    "httpx2": "TimeoutException NetworkError RemoteProtocolError",
    "redis": "ConnectionError TimeoutError",
    "requests": "ConnectionError Timeout ChunkedEncodingError RetryError",
    "socket": "gaierror",
    "ssl": "SSLEOFError",
    "urllib": "ContentTooShortError",
    "urllib3": "TimeoutError ProtocolError",
}

_MAX_LINE = 2000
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


def classify(error: BaseException) -> Classification:
    """Return the cause of an exception, looking along the exceptions that led to it.

    The outermost one whose type tells a cause decides. If nothing tells, it is the script's own.
    """
    chain = list(_chain(error))
    # Clients wrap this one in their error for a lost connection, but it never passes.
    if any(("ssl", "SSLCertVerificationError") in _type_names(link) for link in chain):
        return SCRIPT_ERROR
    by_type = next(filter(None, map(_classify_by_type, chain)), None)
    by_text = _classify_by_text(chain)
    # A DataLoader, for one, raises "killed by signal" from the connection that was reset by it.
    is_deeper = by_text.priority is Priority.PRECISE and by_text.cause in _CAUSES_OF_A_RESET
    return by_type if by_type and not (is_deeper and by_type.cause is Cause.NETWORK) else by_text


def cause_to_propagate(error: BaseException) -> Cause:
    """Return the cause for a ResurgeError that replaces this one, so that it is retried alike."""
    found = classify(error)
    return Cause.USER_ERROR if found.is_permanent else found.cause


def describe(error: BaseException) -> str:
    """Return an exception's type and message, or for a group those of its first member."""
    inner = next(iter(_grouped_exceptions(error)), error)
    return "".join(traceback.format_exception_only(inner)).strip()


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the exceptions that Python would print, and those that our own errors hide."""
    waiting, seen = [error], set[int]()
    while waiting and len(seen) < _MAX_CHAIN:
        if id(link := waiting.pop(0)) in seen:
            continue
        seen.add(id(link))
        yield link
        # A KeyError in the code that handles an outage is a bug all the same.
        is_bug = isinstance(link, _BUG_TYPES)
        is_hidden = link.__suppress_context__ and not isinstance(link, ResurgeError)
        context = None if is_hidden or is_bug else link.__context__
        inner = [*_grouped_exceptions(link), link.__cause__, context, _attribute(link, "reason")]
        waiting += [found for found in inner if isinstance(found, BaseException)]


def _grouped_exceptions(error: BaseException) -> list[BaseException]:
    """Return the members of an ExceptionGroup, or each rank's in DCP's CheckpointException."""
    by_rank, group = _attribute(error, "failures"), _attribute(error, "exceptions")
    if isinstance(by_rank, dict):
        group = [pair[0] for pair in by_rank.values() if isinstance(pair, tuple) and pair]
    members = group if isinstance(group, list | tuple) else []
    return [member for member in members if isinstance(member, BaseException)]


def _classify_by_type(error: BaseException) -> Classification | None:
    if isinstance(error, OSError) and error.errno == errno.EROFS:  # far more often a wrong path
        return Classification(Cause.STORAGE, Priority.ERROR, is_permanent=True)
    return Classification(cause, Priority.ERROR) if (cause := _cause_by_type(error)) else None


def _cause_by_type(error: BaseException) -> Cause | None:
    if isinstance(error, ResurgeError):
        return error.cause
    if status := _http_status(error):
        return Cause.NETWORK if status in _TRANSIENT_STATUSES else Cause.USER_ERROR
    types = _type_names(error)
    is_ssl = ("ssl", "SSLError") in types  # whose errno is OpenSSL's own code
    if isinstance(error, OSError) and not is_ssl and (cause := _ERRNOS.get(error.errno)):
        return Cause.STORAGE if cause is Cause.NETWORK and error.filename else cause
    is_network = any(name in _NETWORK_TYPES.get(package, "").split() for package, name in types)
    return Cause.NETWORK if is_network else None


def _type_names(error: BaseException) -> set[tuple[str, str]]:
    return {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}


def _http_status(error: BaseException) -> int | None:
    if isinstance(error, SystemExit):
        return None
    values = (_attribute(error, path) for path in _STATUS_PATHS)
    return next((value for value in values if isinstance(value, int) and 400 <= value < 600), None)


def _attribute(value: object, path: str) -> object:
    try:
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    except Exception:  # from another library's property
        return None
    return value


def _classify_by_text(chain: list[BaseException]) -> Classification:
    """Classify by text, which is all that torch, NCCL and DataLoader workers pass on."""
    # Resurge's own errors may quote anything.
    theirs = (e for e in chain[::-1] if not (isinstance(e, ResurgeError) or _grouped_exceptions(e)))
    return classify_text(_CHAIN_SEPARATOR.join(describe(link)[-_MAX_TEXT:] for link in theirs))


class Evidence(NamedTuple):
    """The classification of one line, and its place among chained exceptions."""

    classification: Classification
    chain: int  # the same for exceptions that cause or wrap one another
    is_generic: bool = False  # only its type is known, so the rest of its chain may say more

    def outranks(self, earlier: "Evidence") -> bool:
        """Return whether this names the cause better than an earlier line does."""
        if self.classification.cause is earlier.classification.cause:
            return self.classification.priority > earlier.classification.priority
        if earlier.is_generic and earlier.chain == self.chain:
            return self._priority >= earlier._priority
        return self._priority > earlier._priority

    @property
    def _priority(self) -> Priority:
        found = self.classification
        return Priority.ENDING if found.may_be_secondary else found.priority


class LineClassifier:
    """Classifies the lines of one text in order, since a line's meaning depends on earlier ones."""

    def __init__(self) -> None:
        self._chain = 0
        self._last_error = ""
        self._chained_until = self._ignored_until = -1  # line numbers
        self._has_ignored = False

    def read(self, line: str, number: int) -> Evidence | None:
        """Return what the next line says about the cause, if it reports a failure."""
        line = shorten(line)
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
        if rule and rule.classification.cause in _OUTAGES and _ABOUT_A_VALUE.search(head):
            rule = None
        found = rule.classification if rule else SCRIPT_ERROR
        if number > self._chained_until:
            self._chain += 1
        self._chained_until = number + _TRACEBACK_LINES if wraps else -1
        if found.priority >= Priority.ENDING and not (rule and rule.after):
            self._last_error = lower
        return Evidence(found, self._chain, rule is None or rule.is_generic)


@cache
def _compiled_rules() -> list[tuple[Callable[[str], object], LogRule]]:
    """Compile on first use, since every worker imports this module, and few of them fail."""
    return [(re.compile(pattern).search, rule) for rule in RULES for pattern in rule.patterns]


def find_rule(line: str, last_error: str = "") -> LogRule | None:
    """Return the first rule that matches. Both texts are in lower case."""
    for search, rule in _compiled_rules():
        if search(line) and (not rule.after or re.search(rule.after[0], last_error)):
            return rule
    return None


def classify_line(line: str) -> Classification | None:
    """Classify one line by itself, if it reports a failure."""
    return found.classification if (found := LineClassifier().read(line, 0)) else None


def find_cause_line(text: str) -> tuple[Classification, str] | None:
    """Return the classification that best names the cause in a text, and its line."""
    classifier = LineClassifier()
    best: tuple[Evidence, str] | None = None
    for number, line in enumerate(text.splitlines()):
        found = classifier.read(line.rstrip(), number)
        if found and (best is None or found.outranks(best[0])):
            best = found, line
    return (best[0].classification, best[1]) if best else None


def classify_text(error: str) -> Classification:
    """Classify the text of one exception, whatever its type is called."""
    return found[0] if (found := find_cause_line(error)) else SCRIPT_ERROR


def shorten(line: AnyStr) -> AnyStr:
    """Drop the middle of a line that is too long to search."""
    return line if len(line) <= _MAX_LINE else line[: _MAX_LINE // 2] + line[-_MAX_LINE // 2 :]
