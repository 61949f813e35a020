"""How a node asks a job to save and leave: a file that the job's launcher watches for.

A signal would kill the jobs that do not expect one. Nothing flows back from the job.
"""

from pathlib import Path

import msgspec

from slurm_hooks.core.config import NodeConfig
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Attempt, Event, Kind, decode_event
from slurm_hooks.core.findings import Finding
from slurm_hooks.node.state import replace_file


def post_eviction(node: NodeConfig, attempt: Attempt, fault: Finding) -> None:
    notice = Event(
        attempt=attempt,
        node=node.slurm_name,
        kind=Kind.DRAINED,
        cause=fault.cause,
        reason=f"{node.slurm_name} was drained: {fault.reason}",
    )
    replace_file(_path(node, attempt), msgspec.json.encode(notice))


def read_eviction(node: NodeConfig, attempt: Attempt) -> Event | None:
    try:
        return decode_event(_path(node, attempt).read_bytes())
    except (OSError, ValueError, ResurgeError):
        return None


def withdraw_evictions(node: NodeConfig) -> None:
    for path in node.path(node.run_dir).glob("leave-*"):
        path.unlink(missing_ok=True)


def _path(node: NodeConfig, attempt: Attempt) -> Path:
    return node.path(node.run_dir) / f"leave-{attempt}"
