"""Stores each agent's fingerprint in its node's Extra field in Slurm, for `resurge doctor`.

Nodes that are alike have the same fingerprint, so one sinfo shows them all in a few rows.
"""

import re
from typing import NamedTuple

from slurm_hooks.slurm.client import Slurm

# JSON, which Slurm demands of the field once extra_constraints is set
_FINGERPRINT = re.compile(r'\{"resurge":"1 (\S+) (\S+) (\S+)"\}')


class NodeFingerprint(NamedTuple):
    """The version, config and hook scripts that a node runs."""

    release: str
    config: str  # a digest, as is the next
    hooks: str

    def __str__(self) -> str:
        return f'{{"resurge":"1 {self.release} {self.config} {self.hooks}"}}'


def parse_fingerprint(extra: str) -> NodeFingerprint | None:
    """Return the fingerprint in an Extra field, or None if it holds something else."""
    match = _FINGERPRINT.fullmatch(extra)
    return NodeFingerprint(*match.groups()) if match else None


def read_extras(slurm: Slurm, *options: str) -> dict[str, str]:
    """Return the nodes' Extra fields, by host list. `options` go to sinfo."""
    text = slurm.run("sinfo", "--all", "--noheader", "--Format=NodeList:|,Extra:|", *options)
    rows = re.findall(r"(?m)^([^\s|]+) *\|(.*)\|$", text)
    return {nodes: "" if extra == "(null)" else extra for nodes, extra in rows}


def publish_fingerprint(slurm: Slurm, node: str, fingerprint: NodeFingerprint | None) -> None:
    """Set or clear a node's fingerprint, unless the site uses the field for something else."""
    extra = read_extras(slurm, "--Node", f"--nodes={node}").get(node)
    if extra is None:
        return
    current = parse_fingerprint(extra)
    if current != fingerprint and (current or not extra):
        slurm.update_node(node, Extra=str(fingerprint or ""))
