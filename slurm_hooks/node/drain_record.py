"""Keeps this node's drain record in two places: its Comment in Slurm, and a copy in state_dir.

The Comment shows the record to the whole cluster, and outlives a diskless node's reboot. The copy
outlives an edit of the Comment, and is the only place where another program keeps JSON there.
"""

from pathlib import Path
from typing import Literal

import msgspec

from slurm_hooks.core.config import NodeConfig
from slurm_hooks.core.files import atomic_write, with_io_timeout
from slurm_hooks.core.log import log
from slurm_hooks.node.state import write_in_state_dir
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.model import DrainRecord, Node, is_json_object, parse_drain_record


class _StoredRecord(msgspec.Struct):
    version: Literal[1]
    record: DrainRecord


class _NodeWithCopy(Node, frozen=True):
    """A node whose drain record is not taken from its Comment."""

    copy: DrainRecord = DrainRecord()

    @property
    def drain_record(self) -> DrainRecord:
        """Return the copy."""
        return self.copy


def read_node(slurm: Slurm, config: NodeConfig) -> Node:
    """Return this node as Slurm shows it, with its drain record from either place."""
    return with_copied_record(config, slurm.node(config.slurm_name))


def with_copied_record(config: NodeConfig, node: Node) -> Node:
    """Return this node with the copy of its drain record, if its Comment has none."""
    if parse_drain_record(node.comment) or not (copy := read_copy(config)):
        return node
    return with_record(node, copy)


def with_record(node: Node, record: DrainRecord) -> Node:
    """Return the node with this drain record, whatever its Comment says."""
    fields = msgspec.structs.asdict(node)
    fields["copy"] = record
    return _NodeWithCopy(**fields)


def write_record(
    slurm: Slurm, config: NodeConfig, node: Node, record: DrainRecord | None, **changes: str
) -> None:
    """Replace or remove the drain record in both places, along with other changes in Slurm."""
    # In an order that never leaves a copy of a record that Slurm has not taken, or has dropped
    if not record:
        _write_copy(config, None)
    if not is_json_object(node.comment):
        slurm.set_drain_record(node, record, **changes)
    elif changes:
        slurm.update_node(node.name, **changes)
    if record:
        _write_copy(config, record)


def restore_record(slurm: Slurm, config: NodeConfig, node: Node) -> None:
    """Put the record back in the place that lacks it. The caller holds the state's lock."""
    record = node.drain_record
    if isinstance(node, _NodeWithCopy):
        if not is_json_object(node.comment):
            slurm.set_drain_record(node, record)
    # `resurge drill` removes its record from the Comment alone.
    elif record.drained_at and not record.drill_until and record != read_copy(config):
        _write_copy(config, record)


def read_copy(config: NodeConfig) -> DrainRecord | None:
    """Return the copy of the drain record, if there is one."""
    path = _copy_file(config)
    try:
        if content := with_io_timeout(path.read_bytes):
            return msgspec.json.decode(content, type=_StoredRecord).record
    except msgspec.DecodeError as error:
        log.error("ignoring %s, which cannot be decoded (%s); delete it", path, error)
    return None


def _write_copy(config: NodeConfig, record: DrainRecord | None) -> None:
    def write(path: Path) -> None:
        if record:
            atomic_write(path, msgspec.json.encode(_StoredRecord(1, record)), fsync=True)
        else:
            path.unlink(missing_ok=True)

    write_in_state_dir(_copy_file(config), write)


def _copy_file(config: NodeConfig) -> Path:
    return config.path(config.state_dir) / "drain-record.json"
