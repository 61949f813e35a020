"""What a node remembers until it reboots, shared by its hooks and its agent."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from slurm_hooks.core.config import NodeConfig
from slurm_hooks.core.findings import Finding
from slurm_hooks.core.stuck import with_io_timeout
from slurm_hooks.health.gpus import Identity
from slurm_hooks.health.kernel_log import Cursor
from slurm_hooks.health.rules import Baseline, Sightings
from slurm_hooks.node.tenants import LocalJob, Suspects


class NodeState(msgspec.Struct):
    boot_id: str
    cursor: Cursor = Cursor()
    gpus: list[Identity] = []
    gpus_in_slurm: int = 0
    past: Baseline = msgspec.field(default_factory=Baseline)
    sightings: Sightings = {}
    tenants: dict[int, LocalJob] = {}  # by job id
    suspects: Suspects = {}
    leftovers: set[int] = set()
    # Faults that are seen once, such as an XID. They hold until a remedy or an admin's resume.
    incidents: list[Finding] = []
    out_by: Literal["", "resurge", "someone else"] = ""
    charges: list[Finding] = []  # those that have been acted on since it went out
    pardoned: set[str] = set()  # by an admin's resume, until they read as healthy
    said: set[str] = set()
    alerts: dict[str, tuple[Finding, float]] = {}  # each is a fault until that time
    # For the metrics
    is_refused: bool = False  # by the breaker
    refusals: int = 0
    drains: int = 0
    xids: dict[str, int] = {}

    @property
    def bus_ids(self) -> list[str]:
        return [gpu.bus_id for gpu in self.gpus]


class _Baseline(msgspec.Struct):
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
        return NodeState(boot_id, past=Baseline(msgspec.json.decode(text, type=_Baseline).best))
    return NodeState(boot_id)


@contextmanager
def node_state(node: NodeConfig) -> Iterator[NodeState]:
    """Lock and load the state, and store it again even if the caller fails midway."""
    flags = os.O_CREAT | os.O_WRONLY
    with os.fdopen(os.open(run_dir(node) / "state.lock", flags, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        state = read_state(node)
        best = state.past.best
        try:
            yield state
        finally:
            replace_file(_state_file(node), msgspec.json.encode(state))
            if state.past.best != best:
                with_io_timeout(lambda: _write_baseline(node, state.past))


def run_dir(node: NodeConfig) -> Path:
    folder = node.path(node.run_dir)
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o755)
    return folder


def replace_file(path: Path, content: bytes) -> None:
    """Write a file that anyone may read, and that is never seen half written."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(path)


def _write_baseline(node: NodeConfig, past: Baseline) -> None:
    _baseline_file(node).parent.mkdir(parents=True, exist_ok=True)
    replace_file(_baseline_file(node), msgspec.json.encode(_Baseline(1, past.best)))


def _state_file(node: NodeConfig) -> Path:
    return node.path(node.run_dir) / "state.json"


def _baseline_file(node: NodeConfig) -> Path:
    return node.path(node.state_dir) / "baseline.json"
