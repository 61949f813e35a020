"""The cause of a live exception: by its type, errno and status, and only then by its text."""

import errno
import http.client
import socket
import ssl
import traceback
import urllib.error
from collections.abc import Iterator

from ckpt.diagnosis.errors import Clue, Weight, diagnose
from ckpt.diagnosis.rules import SCRIPTS_ERROR
from slurm_hooks.core.causes import Cause
from slurm_hooks.core.errors import ResurgeError

_MAX_CHAIN = 100
_MAX_TEXT = 20_000
_CAUSES = "\nThe above exception was the direct cause of the following exception:\n"
_BUGS = (AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError)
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


def classify(error: BaseException) -> Clue:
    """Return the cause of an exception, looking along the exceptions that led to it.

    The outermost one whose type tells a cause decides. If nothing tells, it is the script's own.
    """
    chain = list(_chain(error))
    # Clients wrap this one in their error for a lost connection, but it never passes.
    if any(isinstance(link, ssl.SSLCertVerificationError) for link in chain):
        return SCRIPTS_ERROR
    by_type, by_text = next(filter(None, map(_clue_by_type, chain)), None), _clue_in_text(chain)
    # A DataLoader, for one, raises "killed by signal" from the connection that was reset by it.
    is_deeper = by_text.weight is Weight.PRECISE and by_text.cause in _BEHIND_A_RESET
    return by_type if by_type and not (is_deeper and by_type.cause is Cause.NETWORK) else by_text


def cause_to_carry(error: BaseException) -> Cause:
    """For a ResurgeError that stands in for this exception, and must get the same response."""
    clue = classify(error)
    return Cause.USER_ERROR if clue.is_permanent else clue.cause


def describe(error: BaseException) -> str:
    """The type and the message. For an exception that only holds others, those of the first."""
    inner = next(iter(_members(error)), error)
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
        is_bug = isinstance(link, _BUGS)
        is_hidden = link.__suppress_context__ and not isinstance(link, ResurgeError)
        context = None if is_hidden or is_bug else link.__context__
        inner = [*_members(link), link.__cause__, context, _attribute(link, "reason")]
        waiting += [found for found in inner if isinstance(found, BaseException)]


def _members(error: BaseException) -> list[BaseException]:
    """Those of an ExceptionGroup, or of DCP's CheckpointException, which has one for each rank."""
    by_rank, group = _attribute(error, "failures"), _attribute(error, "exceptions")
    if isinstance(by_rank, dict):
        group = [pair[0] for pair in by_rank.values() if isinstance(pair, tuple) and pair]
    members = group if isinstance(group, list | tuple) else []
    return [member for member in members if isinstance(member, BaseException)]


def _clue_by_type(error: BaseException) -> Clue | None:
    if isinstance(error, OSError) and error.errno == errno.EROFS:  # far more often a wrong path
        return Clue(Cause.STORAGE, Weight.ERROR, is_permanent=True)
    return Clue(cause, Weight.ERROR) if (cause := _cause_by_type(error)) else None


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


def _clue_in_text(chain: list[BaseException]) -> Clue:
    """torch, NCCL and a DataLoader's workers hand on nothing but text. Ours may quote anything."""
    theirs = (
        link for link in chain[::-1] if not (isinstance(link, ResurgeError) or _members(link))
    )
    return diagnose(_CAUSES.join(describe(link)[-_MAX_TEXT:] for link in theirs))
