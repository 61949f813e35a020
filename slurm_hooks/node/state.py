"""What a node keeps in files: its state until the next reboot, its baseline and its journal.

The hooks and the agent share the state, and change it only inside `locked_state`.
"""

import fcntl
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Literal

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, decode_event, one_line
from slurm_hooks.core.files import atomic_write, require_known_version, with_io_timeout
from slurm_hooks.core.findings import Finding
from slurm_hooks.core.log import log
from slurm_hooks.health.gpus import GpuIdentity
from slurm_hooks.health.kernel_log import Cursor
from slurm_hooks.health.rules import Baseline, SeenTimes
from slurm_hooks.node.jobs import LocalJob, XidHistory

_STATE_VERSION = 1
_MAX_JOURNAL_BYTES = 1 << 20
# The names in state.json
_STORED_NAMES = {
    "baseline": "past",
    "seen_times": "sightings",
    "jobs": "tenants",
    "xid_history": "suspects",
    "orphan_pids": "leftovers",
    "latched_faults": "incidents",
    "handled_faults": "charges",
    "acknowledged": "pardoned",
    "logged_once": "said",
    "breaker_refusals": "refusals",
    "_out_by": "out_by",
    "_is_refused": "is_refused",
}


class NodeStatus(Enum):
    """Whether the node takes jobs, as far as it knows. Each value is its stored form."""

    IN_SERVICE = "", False
    BREAKER_TRIPPED = "", True  # faulty, but the breaker keeps it in service
    DRAINED = "resurge", False  # the agent remediates it and returns it
    DRAINED_BY_OTHER = "someone else", False  # faulty, and Resurge leaves that drain alone


class Trigger(Enum):
    """What can change a node's status."""

    BREAKER_REFUSED = auto()  # a fault calls for a drain, and the breaker refuses it
    FAULTS_CLEARED = auto()  # a check with fresh readings finds no fault
    OWN_DRAIN_SEEN = auto()  # Slurm shows the node out of service, with Resurge's reason
    OTHER_DRAIN_SEEN = auto()  # it has a fault, and Slurm shows it out with another reason
    RETURNED = auto()  # by the agent, by an admin's resume, or at the end of a drill


# A trigger that is not listed for a status leaves it as it is.
TRANSITIONS = {
    (NodeStatus.IN_SERVICE, Trigger.BREAKER_REFUSED): NodeStatus.BREAKER_TRIPPED,
    (NodeStatus.IN_SERVICE, Trigger.OWN_DRAIN_SEEN): NodeStatus.DRAINED,
    (NodeStatus.IN_SERVICE, Trigger.OTHER_DRAIN_SEEN): NodeStatus.DRAINED_BY_OTHER,
    (NodeStatus.BREAKER_TRIPPED, Trigger.FAULTS_CLEARED): NodeStatus.IN_SERVICE,
    (NodeStatus.BREAKER_TRIPPED, Trigger.OWN_DRAIN_SEEN): NodeStatus.DRAINED,
    (NodeStatus.BREAKER_TRIPPED, Trigger.OTHER_DRAIN_SEEN): NodeStatus.DRAINED_BY_OTHER,
    (NodeStatus.DRAINED, Trigger.RETURNED): NodeStatus.IN_SERVICE,
    (NodeStatus.DRAINED_BY_OTHER, Trigger.OWN_DRAIN_SEEN): NodeStatus.DRAINED,
    (NodeStatus.DRAINED_BY_OTHER, Trigger.RETURNED): NodeStatus.IN_SERVICE,
}


class Refusal(msgspec.Struct, frozen=True):
    """The breaker's last refusal, which stands for a while, since asking lists all nodes."""

    reason: str = ""
    until: float = 0  # by the monotonic clock
    backoff: float = 0  # the seconds for which it was to stand, before jitter


class NodeState(msgspec.Struct, rename=_STORED_NAMES):
    """The content of state.json. What must outlive a reboot is in Slurm, in a `DrainRecord`."""

    boot_id: str
    version: int = 1  # of a file that names none
    cursor: Cursor = Cursor()  # in the kernel log
    gpus: list[GpuIdentity] = []
    gpus_in_slurm: int = 0
    baseline: Baseline = msgspec.field(default_factory=Baseline)
    seen_times: SeenTimes = {}
    jobs: dict[int, LocalJob] = {}  # by job id
    xid_history: XidHistory = {}
    orphan_pids: set[int] = set()  # GPU processes that survived the epilog's SIGKILL
    # Faults that are seen once, such as an XID. They hold until a remedy or an admin's resume.
    latched_faults: list[Finding] = []
    handled_faults: list[Finding] = []  # acted on since the node was drained
    acknowledged: set[str] = set()  # keys accepted by an admin's resume, until they read healthy
    logged_once: set[str] = set()
    alerts: dict[str, tuple[Finding, float]] = {}  # each is a fault until that time
    may_be_unconfirmed: bool = False  # Slurm may show a drain to be confirmed or withdrawn
    refusal: Refusal = Refusal()
    # The stored form of `status`
    _out_by: Literal["", "resurge", "someone else"] = ""
    _is_refused: bool = False
    # Counters for the metrics
    breaker_refusals: int = 0
    drains: int = 0
    xids: dict[str, int] = {}

    @property
    def status(self) -> NodeStatus:
        """Return the node's status."""
        return NodeStatus((self._out_by, self._is_refused and not self._out_by))

    @property
    def is_drained(self) -> bool:
        """Whether the node is known to be out of service, by anyone's drain."""
        return self.status in (NodeStatus.DRAINED, NodeStatus.DRAINED_BY_OTHER)

    @property
    def bus_ids(self) -> list[str]:
        """Return the PCI addresses of the GPUs, by index."""
        return [gpu.bus_id for gpu in self.gpus]

    def transition(self, trigger: Trigger) -> None:
        """Change the status as `TRANSITIONS` says."""
        self._out_by, self._is_refused = TRANSITIONS.get((self.status, trigger), self.status).value


class _StoredBaseline(msgspec.Struct):
    """The part that outlives a reboot, so that a link that does not come up again is noticed."""

    version: Literal[1]
    best: dict[str, dict[str, int]]


def read_state(node: NodeConfig) -> NodeState:
    """Return the state of this boot. A corrupt file is reported, but must not fail a hook."""
    boot_id, path = node.path(node.boot_id).read_text().strip(), _state_file(node)
    try:
        with suppress(OSError):
            stored = msgspec.json.decode(path.read_bytes(), type=NodeState)
            require_known_version(stored.version, _STATE_VERSION, "it")
            if stored.boot_id == boot_id:
                return stored
    except (msgspec.DecodeError, ResurgeError) as error:
        log.error("cannot decode %s (%s); rebuilding it from the kernel log", path, error)
    return NodeState(boot_id, _STATE_VERSION, baseline=_read_baseline(node))


@contextmanager
def locked_state(node: NodeConfig) -> Iterator[NodeState]:
    """Lock and load the state, and store it again even if the caller fails midway."""
    flags = os.O_CREAT | os.O_WRONLY
    with os.fdopen(os.open(run_dir(node) / "state.lock", flags, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        state = read_state(node)
        best = state.baseline.best
        try:
            yield state
        finally:
            store_state(node, state)
            if state.baseline.best != best:
                content = msgspec.json.encode(_StoredBaseline(1, state.baseline.best))
                write_in_state_dir(_baseline_file(node), lambda path: atomic_write(path, content))


def store_state(node: NodeConfig, state: NodeState) -> None:
    """Store the state now, from within `locked_state`, so that it outlives a SIGKILL."""
    atomic_write(_state_file(node), msgspec.json.encode(state))


def write_in_state_dir(path: Path, write: Callable[[Path], None]) -> None:
    """Call `write` on a file in node.state_dir. If that fails or hangs, log it and go on."""

    def attempt() -> str:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)
        except OSError as error:
            return error.strerror or str(error)
        return ""

    if (problem := with_io_timeout(attempt)) != "":
        remedy = "node.state_dir must be writable by root, so not under root_squash"
        log.error("cannot write %s: %s; %s", path, problem or "it does not answer", remedy)


def run_dir(node: NodeConfig) -> Path:
    """Return node.run_dir, after creating it so that jobs can read it."""
    directory = node.path(node.run_dir)
    if not directory.is_dir():
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o755)
    return directory


def record_event(
    node: NodeConfig, kind: Kind, reason: str, cause: Cause | None = None, *, is_error: bool = False
) -> None:
    """Make an event about this node, log it and append it to the journal."""
    event = Event(node=node.slurm_name, kind=kind, cause=cause, reason=one_line(reason))
    append_to_journal(node, event, is_error=is_error)


def append_to_journal(node: NodeConfig, event: Event, *, is_error: bool = False) -> None:
    """Log an event and append it to the journal."""
    log.log(logging.ERROR if is_error else event.log_level, "%s: %s", node.slurm_name, event.reason)
    older, newer = journal_files(node, node.slurm_name)

    def append(path: Path) -> None:
        with path.open("ab") as file:
            file.write(msgspec.json.encode(event) + b"\n")
            if file.tell() > _MAX_JOURNAL_BYTES:
                path.replace(older)

    write_in_state_dir(newer, append)


def read_journal(node: NodeConfig, name: str) -> list[Event]:
    """Return the events of the node `name`, or none if its state_dir cannot be seen from here."""
    events = []
    for path in journal_files(node, name):
        for line in (with_io_timeout(path.read_bytes) or b"").splitlines():
            with suppress(ValueError, ResurgeError):
                events.append(decode_event(line))
    return [event for event in events if event.node == name]


def journal_files(node: NodeConfig, name: str) -> tuple[Path, Path]:
    """Return the rotated and the current journal file of the node `name`."""
    directory = node.path(node.state_dir, name)
    return directory / "events.older.jsonl", directory / "events.jsonl"


def _read_baseline(node: NodeConfig) -> Baseline:
    path = _baseline_file(node)
    try:
        if content := with_io_timeout(path.read_bytes):
            return Baseline(msgspec.json.decode(content, type=_StoredBaseline).best)
    except msgspec.DecodeError as error:
        log.error("cannot decode %s (%s); the next readings become the baseline", path, error)
    return Baseline()


def _state_file(node: NodeConfig) -> Path:
    return node.path(node.run_dir) / "state.json"


def _baseline_file(node: NodeConfig) -> Path:
    return node.path(node.state_dir) / "baseline.json"
