"""What a node remembers until it reboots, shared by its hooks and its agent.

The node's own log of what was found and done.
"""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from slurm_hooks.core.causes import Cause
from slurm_hooks.core.config import NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Event, Kind, decode_event, one_line
from slurm_hooks.core.files import atomic_write, with_io_timeout
from slurm_hooks.core.findings import Finding
from slurm_hooks.core.log import log
from slurm_hooks.health.gpus import GpuIdentity
from slurm_hooks.health.kernel_log import Cursor
from slurm_hooks.health.rules import Baseline, SeenTimes
from slurm_hooks.node.jobs import LocalJob, XidHistory

_MAX_JOURNAL_BYTES = 1 << 20


def record_event(
    node: NodeConfig, kind: Kind, reason: str, cause: Cause | None = None, *, is_bad: bool = False
) -> None:
    event = Event(node=node.slurm_name, kind=kind, cause=cause, reason=one_line(reason))
    append_to_journal(node, event, logging.ERROR if is_bad else logging.WARNING)


def append_to_journal(node: NodeConfig, event: Event, level: int = logging.WARNING) -> None:
    log.log(level, "%s: %s", node.slurm_name, event.reason)
    older, newer = journal_files(node, node.slurm_name)

    def append() -> None:
        newer.parent.mkdir(parents=True, exist_ok=True)
        with newer.open("ab") as file:
            file.write(msgspec.json.encode(event) + b"\n")
            if file.tell() > _MAX_JOURNAL_BYTES:
                newer.replace(older)

    with_io_timeout(append)


def read_journal(node: NodeConfig, name: str) -> list[Event]:
    """Empty where that node's state_dir cannot be seen."""
    events = []
    for path in journal_files(node, name):
        for line in (with_io_timeout(path.read_bytes) or b"").splitlines():
            with suppress(ValueError, ResurgeError):
                events.append(decode_event(line))
    return [event for event in events if event.node == name]


def journal_files(node: NodeConfig, name: str) -> tuple[Path, Path]:
    directory = node.path(node.state_dir, name)
    return directory / "events.older.jsonl", directory / "events.jsonl"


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
}


class NodeState(msgspec.Struct, rename=_STORED_NAMES):
    boot_id: str
    cursor: Cursor = Cursor()
    gpus: list[GpuIdentity] = []
    gpus_in_slurm: int = 0
    baseline: Baseline = msgspec.field(default_factory=Baseline)
    seen_times: SeenTimes = {}
    jobs: dict[int, LocalJob] = {}  # by job id
    xid_history: XidHistory = {}
    orphan_pids: set[int] = set()
    # Faults that are seen once, such as an XID. They hold until a remedy or an admin's resume.
    latched_faults: list[Finding] = []
    out_by: Literal["", "resurge", "someone else"] = ""
    handled_faults: list[Finding] = []  # those that have been acted on since it went out
    acknowledged: set[str] = set()  # by an admin's resume, until they read as healthy
    logged_once: set[str] = set()
    alerts: dict[str, tuple[Finding, float]] = {}  # each is a fault until that time
    # For the metrics
    is_refused: bool = False  # by the breaker
    breaker_refusals: int = 0
    drains: int = 0
    xids: dict[str, int] = {}

    past = property(lambda self: self.baseline)  # former name

    @property
    def bus_ids(self) -> list[str]:
        return [gpu.bus_id for gpu in self.gpus]


class _StoredBaseline(msgspec.Struct):
    """The part that outlives a reboot, so that a link that does not come up again is missed."""

    version: Literal[1]
    best: dict[str, dict[str, int]]


def read_state(node: NodeConfig) -> NodeState:
    boot_id = node.path(node.boot_id).read_text().strip()
    with suppress(OSError, msgspec.DecodeError):
        stored = msgspec.json.decode(_state_file(node).read_bytes(), type=NodeState)
        if stored.boot_id == boot_id:
            return stored
    with suppress(msgspec.DecodeError):
        text = with_io_timeout(_baseline_file(node).read_bytes) or b""
        return NodeState(
            boot_id, baseline=Baseline(msgspec.json.decode(text, type=_StoredBaseline).best)
        )
    return NodeState(boot_id)


@contextmanager
def node_state(node: NodeConfig) -> Iterator[NodeState]:
    """Lock and load the state, and store it again even if the caller fails midway."""
    flags = os.O_CREAT | os.O_WRONLY
    with os.fdopen(os.open(run_dir(node) / "state.lock", flags, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        state = read_state(node)
        best = state.baseline.best
        try:
            yield state
        finally:
            atomic_write(_state_file(node), msgspec.json.encode(state))
            if state.baseline.best != best:
                with_io_timeout(lambda: _write_baseline(node, state.baseline))


def run_dir(node: NodeConfig) -> Path:
    directory = node.path(node.run_dir)
    if not directory.is_dir():
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o755)
    return directory


def _write_baseline(node: NodeConfig, past: Baseline) -> None:
    _baseline_file(node).parent.mkdir(parents=True, exist_ok=True)
    atomic_write(_baseline_file(node), msgspec.json.encode(_StoredBaseline(1, past.best)))


def _state_file(node: NodeConfig) -> Path:
    return node.path(node.run_dir) / "state.json"


def _baseline_file(node: NodeConfig) -> Path:
    return node.path(node.state_dir) / "baseline.json"
