"""The cause of a live exception: by its type, errno and status, and only then by its text.

What the lines of a log, or of an exception, say about the cause of a failure.

Finding the lines that matter in a log of any size and encoding, in constant memory.
"""

import codecs
import errno
import gzip
import http.client
import io
import re
import socket
import ssl
import traceback
import urllib.error
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from ckpt.diagnosis.rules import (
    RULES,
    SCRIPT_ERROR,
    SLURM_CANCELLATION,
    Classification,
    LogRule,
    Priority,
)
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.scan import spans

MAX_LINE = 2000  # characters; the middle of a longer one is dropped
_CHUNK_BYTES = 1 << 18
_CONTEXT_BYTES = 4000  # bytes
COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# UTF-32's marks begin with UTF-16's.
_BYTE_ORDER_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]
# By which of every four bytes are mostly zero.
_ENCODINGS_BY_ZERO_BYTES = {
    "0111": "utf-32-le",
    "1110": "utf-32-be",
    "0101": "utf-16-le",
    "1010": "utf-16-be",
}


class MatchedLine(NamedTuple):
    number: int
    passed: int  # how many lines without a keyword came before it
    text: str
    before: bytes = b""  # the last lines since the previous one found, in lower case


def lines_with(keywords: Iterable[str], file: io.BufferedReader) -> Iterator[MatchedLine]:
    """A carriage return ends a line too, but `number` counts as an editor does."""
    passed, before = 0, b""
    needles, number, rest = [keyword.encode() for keyword in keywords], 1, b""
    for chunk in _as_utf8(file):
        text = rest + chunk
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 if chunk else len(text)
        text, rest = text[:cut], _shortened(text[cut:])
        counted = seen = 0
        rows = text.lower().replace(b"\r\n", b" \n").replace(b"\r", b"\n")
        for start, end in spans(rows + b"\n", needles):
            number, counted = number + text.count(b"\n", counted, start), start
            line = _shortened(text[start:end]).decode(errors="replace")
            before += rows[max(seen, start - _CONTEXT_BYTES) : start]
            passed, seen = passed + rows.count(b"\n", seen, start), end + 1
            yield MatchedLine(number, passed, COLOUR_CODE.sub("", line).rstrip(), before)
            before = b""
        passed += rows.count(b"\n", seen)
        before = (before + rows[max(seen, len(rows) - _CONTEXT_BYTES) :])[-_CONTEXT_BYTES:]
        number += text.count(b"\n", counted)


def _shortened(line: bytes) -> bytes:
    return line if len(line) <= MAX_LINE else line[: MAX_LINE // 2] + line[-MAX_LINE // 2 :]


def _as_utf8(file: io.BufferedReader) -> Iterator[bytes]:
    """In chunks, of which only the last is empty."""
    source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    chunk = source.read(_CHUNK_BYTES)
    encoding = _wide_encoding(chunk)
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace") if encoding else None
    while chunk:
        yield (decoder.decode(chunk).encode() or b" ") if decoder else chunk
        chunk = source.read(_CHUNK_BYTES)
    yield b""


def _wide_encoding(head: bytes) -> str | None:
    """Any other writes the words that we look for as ASCII does."""
    zeros = "".join(str(int(head[i::4].count(0) > len(head) / 8)) for i in range(4))
    return next(
        (name for marks, name in _BYTE_ORDER_MARKS if head.startswith(marks)),
        _ENCODINGS_BY_ZERO_BYTES.get(zeros),
    )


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
_SLURM_CANCELLATION = re.compile(SLURM_CANCELLATION)


class Evidence(NamedTuple):
    classification: Classification
    chain: int  # the same for exceptions that cause or wrap one another
    is_generic: bool = False  # only its type is known, so the rest of its chain may say more

    def outranks(self, earlier: "Evidence") -> bool:
        """Whether this names the cause better than an earlier line does."""
        if self.classification.cause is earlier.classification.cause:
            return self.classification.priority > earlier.classification.priority
        if earlier.is_generic and earlier.chain == self.chain:
            return self._priority >= earlier._priority
        return self._priority > earlier._priority

    @property
    def _priority(self) -> Priority:
        return (
            Priority.ENDING
            if self.classification.may_be_secondary
            else self.classification.priority
        )


class LineClassifier:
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
        if rule and rule.classification.cause in _OUTAGES and _ABOUT_A_VALUE.search(head):
            rule = None
        clue = rule.classification if rule else SCRIPT_ERROR
        self._chain += number > self._chained_until
        self._chained_until = number + _TRACEBACK_LINES if wraps else -1
        if clue.priority >= Priority.ENDING and not (rule and rule.after):
            self._last_error = lower
        return Evidence(clue, self._chain, rule is None or rule.is_generic)


@cache
def _compiled_rules() -> list[tuple[Callable[[str], object], LogRule]]:
    """Compiled on first use: every worker imports this module, and few of them fail."""
    return [(re.compile(pattern).search, rule) for rule in RULES for pattern in rule.patterns]


def find_rule(line: str, last_error: str = "") -> LogRule | None:
    """The first rule that matches. Both texts are in lower case."""
    for search, rule in _compiled_rules():
        if search(line) and (not rule.after or re.search(rule.after[0], last_error)):
            return rule
    return None


def classify_line(line: str) -> Classification | None:
    """What one line says by itself."""
    return found.classification if (found := LineClassifier().read(line, 0)) else None


def is_slurm_cancellation(line: str) -> bool:
    """From here on, errors come from the job's being killed."""
    return bool(_SLURM_CANCELLATION.search(line.lower()))


def find_cause_line(text: str) -> tuple[Classification, str] | None:
    """The clue that names the cause, and its line."""
    reader = LineClassifier()
    best: tuple[Evidence, str] | None = None
    for number, line in enumerate(text.splitlines()):
        found = reader.read(line.rstrip(), number)
        if found and (best is None or found.outranks(best[0])):
            best = found, line
    return (best[0].classification, best[1]) if best else None


def classify_text(error: str) -> Classification:
    """For the text of one exception, whatever its type is called."""
    return (
        found[0]
        if (found := find_cause_line(error))
        else Classification(Cause.USER_ERROR, Priority.ERROR)
    )


_MAX_CHAIN = 100
_MAX_TEXT = 20_000
_CHAIN_SEPARATOR = "\nThe above exception was the direct cause of the following exception:\n"
_BUG_TYPES = (AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError)
_BEHIND_A_RESET = (Cause.GPU_FAULT, Cause.GPU_OOM, Cause.HOST_OOM)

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
_NETWORK_TYPES = (
    ConnectionAbortedError, ConnectionRefusedError, ConnectionResetError, TimeoutError,
    socket.gaierror, http.client.IncompleteRead, http.client.BadStatusLine, ssl.SSLEOFError,
    urllib.error.ContentTooShortError,
)  # fmt: skip
# Base classes by package and name, so that none has to be imported
_NETWORK_TYPE_NAMES = {
    "aiohttp": "ClientConnectionError ClientPayloadError",
    "asyncio": "TimeoutError",
    "azure": "ServiceRequestError ServiceResponseError",
    "botocore": "ConnectionError HTTPClientError IncompleteReadError",
    "httpx": "TimeoutException NetworkError RemoteProtocolError",
    "httpx2": "TimeoutException NetworkError RemoteProtocolError",
    "redis": "ConnectionError TimeoutError",
    "requests": "ConnectionError Timeout ChunkedEncodingError RetryError",
    "urllib3": "TimeoutError ProtocolError",
}


def classify(error: BaseException) -> Classification:
    """Return the cause of an exception, looking along the exceptions that led to it.

    The outermost one whose type tells a cause decides. If nothing tells, it is the script's own.
    """
    chain = list(_chain(error))
    # Clients wrap this one in their error for a lost connection, but it never passes.
    if any(isinstance(link, ssl.SSLCertVerificationError) for link in chain):
        return SCRIPT_ERROR
    by_type, by_text = (
        next(filter(None, map(_classify_by_type, chain)), None),
        _classify_by_text(chain),
    )
    # A DataLoader, for one, raises "killed by signal" from the connection that was reset by it.
    is_deeper = by_text.priority is Priority.PRECISE and by_text.cause in _BEHIND_A_RESET
    return by_type if by_type and not (is_deeper and by_type.cause is Cause.NETWORK) else by_text


def cause_to_carry(error: BaseException) -> Cause:
    """For a ResurgeError that stands in for this exception, and must get the same response."""
    clue = classify(error)
    return Cause.USER_ERROR if clue.is_permanent else clue.cause


def describe(error: BaseException) -> str:
    """The type and the message. For an exception that only holds others, those of the first."""
    inner = next(iter(_grouped_exceptions(error)), error)
    return "".join(traceback.format_exception_only(inner)).strip()


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The exceptions that Python would print, and those that ours hide to spare a traceback."""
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
    """Those of an ExceptionGroup, or of DCP's CheckpointException, which has one for each rank."""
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
    if (
        isinstance(error, OSError)
        and error.errno in _ERRNOS
        and not isinstance(error, ssl.SSLError)
    ):
        cause = _ERRNOS[error.errno]
        return Cause.STORAGE if cause is Cause.NETWORK and error.filename else cause
    names = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__)
    if isinstance(error, _NETWORK_TYPES) or any(
        name in _NETWORK_TYPE_NAMES.get(package, "").split() for package, name in names
    ):
        return Cause.NETWORK
    return None


def _http_status(error: BaseException) -> int | None:
    if isinstance(error, SystemExit):
        return None
    values = (_attribute(error, path) for path in _STATUS_PATHS)
    return next((value for value in values if isinstance(value, int) and 400 <= value < 600), None)


def _attribute(value: object, path: str) -> object:
    try:
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    except Exception:  # a property of someone else's
        return None
    return value


def _classify_by_text(chain: list[BaseException]) -> Classification:
    """torch, NCCL and a DataLoader's workers hand on nothing but text. Ours may quote anything."""
    theirs = (
        link
        for link in chain[::-1]
        if not (isinstance(link, ResurgeError) or _grouped_exceptions(link))
    )
    return classify_text(_CHAIN_SEPARATOR.join(describe(link)[-_MAX_TEXT:] for link in theirs))
